"""Drop-ins for FlashAttention-2's functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from attnc.compiler.lang import table
from attnc.compiler.lang.tracing import self_contained

from .. import masks, scores
from .._spec import DEPTH_MULTIPLE
from ..errors import ArgumentError
from . import _direct, _kv_cache
from ._conventions import (
    attend_any_depth,
    check_rank,
    in_terms_of,
    lse_with_infinity,
    memory_order,
)
from ._flash_weights import signed_weights
from ._operators import Options, dropout
from ._scalars import flag, integer, number, optional_number

_DENSE = "[batch, tokens, heads, depth]"
_SLOPES = table(name="alibi_slopes", dtype="f32", ndim=2)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over `[batch, tokens, heads, depth]`, as `flash_attn.flash_attn_func` computes it."""
    check_rank(4, _DENSE, q=q, k=k, v=v)
    options = flash_options(q, q.shape[0], softmax_scale, causal, window_size, softcap, alibi_slopes)
    options.update(dropout(q, "dropout_p", dropout_p), deterministic=flag("deterministic", deterministic))
    result = _attend(q, k, v, options, shows := flag("return_attn_probs", return_attn_probs))
    if shows and "dropout_p" in options:
        return *result[:2], signed_weights(q, k, options, number("softcap", softcap))
    return result


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention over `[total, heads, depth]`, as `flash_attn.flash_attn_varlen_func` computes it.

    The kernel reads the lengths on the device, so it needs neither maximum.
    """
    check_rank(3, "[total, heads, depth]", q=q)
    check_rank(1, "[batch + 1] offsets", cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    batch = cu_seqlens_q.shape[0] - 1
    options = flash_options(q, batch, softmax_scale, causal, window_size, softcap, alibi_slopes)
    options["cu_seqlens_q"] = cu_seqlens_q
    options.update(dropout(q, "dropout_p", dropout_p), deterministic=flag("deterministic", deterministic))
    if block_table is None:
        check_rank(3, "[total, heads, depth], or pages and a block_table", k=k, v=v)
        options["cu_seqlens_k"] = cu_seqlens_k
    else:
        check_rank(4, "[pages, page_size, heads, depth] with a block_table", k=k, v=v)
        options.update(page_table=block_table, kv_lens=cu_seqlens_k[1:] - cu_seqlens_k[:-1])
    names = {"kv_lens": "diff(cu_seqlens_k)", "page_table": "block_table"}
    result = _attend(q, k, v, options, shows := flag("return_attn_probs", return_attn_probs), **names)
    if shows and "dropout_p" in options and block_table is None:
        longest = integer("max_seqlen_q", max_seqlen_q), integer("max_seqlen_k", max_seqlen_k)
        return *result[:2], signed_weights(q, k, options, number("softcap", softcap), longest)
    return result


@torch.no_grad()  # FlashAttention's is invisible to autograd, and so leaves no history on the caches
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write `k` and `v` into the caches in place, then attend, as FlashAttention's function does."""
    is_usual = cache_batch_idx is cache_leftpad is alibi_slopes is None and return_softmax_lse is False
    if is_usual and type(num_splits) is int and not num_splits:
        arrays = {"new_k": k, "new_v": v, "k_cache": k_cache, "v_cache": v_cache, "cos": rotary_cos}
        arrays.update(sin=rotary_sin, cache_lens=cache_seqlens, page_table=block_table)
        out = _direct.flash_step(q, arrays, causal, window_size, softcap, rotary_interleaved, softmax_scale)
        if out is not None:
            return out
    check_rank(4, _DENSE, q=q, k_cache=k_cache, v_cache=v_cache)
    batch = q.shape[0]
    options = flash_options(q, batch, softmax_scale, causal, window_size, softcap, alibi_slopes)
    options["num_splits"] = max(integer("num_splits", num_splits or 0), 0)
    returns_lse = flag("return_softmax_lse", return_softmax_lse)
    pages = _kv_cache.page_table(q, block_table, cache_batch_idx)
    lengths = _kv_cache.lengths_of(q, cache_seqlens)
    _kv_cache.check_caches(q, k_cache, v_cache, pages)
    if cache_leftpad is not None:
        _kv_cache.check_integers("cache_leftpad", cache_leftpad, 1, q)

    table = "block_table" if cache_batch_idx is None else "cache_batch_idx"
    counted = "kv_lens"
    if k is not None or v is not None:
        arrays = {"new_k": k, "new_v": v, "k_cache": k_cache, "v_cache": v_cache, "q": q}
        rotation = (rotary_cos, rotary_sin, flag("rotary_interleaved", rotary_interleaved))
        # With no mask, every query counts as the first new token.
        q = _kv_cache.append_after(lengths, pages, arrays, rotation, options["mask"] is None, table)
        assert k is not None and lengths is not None
        if cache_leftpad is None and k.shape[1] == q.shape[1]:
            counted = "cache_lens"  # the kernel adds the new tokens, which saves a launch
        else:
            lengths = lengths + k.shape[1]
    elif rotary_cos is not None or rotary_sin is not None:
        raise ArgumentError("rotary_cos and rotary_sin apply only with new keys; give k and v, or drop them")

    k_cache, v_cache, pages, lengths = _kv_cache.visible(q, k_cache, v_cache, pages, lengths, cache_leftpad)
    options[counted], options["page_table"] = lengths, pages
    names = {"k": "k_cache", "v": "v_cache", counted: "cache_seqlens", "page_table": table}
    result = _attend(q, k_cache, v_cache, options, returns_lse, **names)
    return result[:2] if returns_lse else result


def _attend(
    q: Tensor, k: Tensor, v: Tensor, options: Options, return_attn_probs: bool, /, **names: str
) -> Any:
    names["scale"] = "softmax_scale"
    if not return_attn_probs:
        return in_terms_of(names, attend_any_depth, q, k, v, options)
    out, lse = in_terms_of(names, attend_any_depth, q, k, v, {**options, "return_lse": True})
    # Without dropout, FlashAttention's probabilities are empty too.
    return out, lse_with_infinity(lse), out.new_empty(0)


def flash_options(
    q: Tensor, batch: int, scale: Any, causal: Any, window_size: Any, softcap: Any, slopes: Tensor | None
) -> Options:
    left, right = _reaches(window_size)
    right = 0 if flag("causal", causal) else right
    mask = None if left is None and right is None else masks.sliding_window(left, right)
    softcap = number("softcap", softcap)
    score = scores.softcap(softcap) if softcap > 0 else None
    options = {"mask": mask, "score": score, "scale": optional_number("softmax_scale", scale)}
    if slopes is not None:
        heads = q.shape[-2]
        if not isinstance(slopes, Tensor) or slopes.shape not in ((heads,), (batch, heads)):
            raise ArgumentError(f"alibi_slopes has the wrong shape; give [{heads}] or [{batch}, {heads}]")
        options.update(score=_then_alibi(score), tables={"alibi_slopes": slopes.float().expand(batch, heads)})
    # FlashAttention lays its output out as q, unless it must copy q to pad or gather the depth.
    if not q.is_contiguous() and q.stride(-1) == 1 and q.shape[-1] % DEPTH_MULTIPLE == 0:
        options["out_order"] = memory_order(q)
    return options


def _reaches(window_size: Any) -> tuple[int | None, int | None]:
    try:
        left, right = window_size[0], window_size[1]
    except (TypeError, LookupError):
        raise ArgumentError("window_size is not a pair; give (left, right), with -1 for no limit") from None
    left, right = integer("window_size[0]", left), integer("window_size[1]", right)
    return left if left >= 0 else None, right if right >= 0 else None


@lru_cache(maxsize=256)
def _then_alibi(cap: Callable[..., Any] | None) -> Callable[..., Any]:
    def score(s: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return (s if cap is None else cap(s, b, h, q_idx, kv_idx)) - _SLOPES[b, h] * abs(q_idx - kv_idx)

    return self_contained(score)
