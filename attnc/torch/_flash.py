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
from ..errors import ArgumentError
from . import _kv_cache
from ._conventions import attend_any_depth, check_rank, lse_with_infinity, refuse_dropout
from ._operators import Options

_DENSE = "[batch, tokens, heads, depth]"
_SLOPES = table(name="alibi_slopes", dtype="f32", ndim=2)
_LEFT_PADDING = table(name="cache_leftpad", dtype="i32", ndim=1)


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
    refuse_dropout("dropout_p", dropout_p)
    check_rank(4, _DENSE, q=q, k=k, v=v)
    options = _options(q.shape[0], q.shape[2], softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(q, k, v, options, return_attn_probs)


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
    refuse_dropout("dropout_p", dropout_p)
    check_rank(3, "[total, heads, depth]", q=q)
    check_rank(1, "[batch + 1] offsets", cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    batch = cu_seqlens_q.shape[0] - 1
    options = _options(batch, q.shape[1], softmax_scale, causal, window_size, softcap, alibi_slopes)
    options["cu_seqlens_q"] = cu_seqlens_q
    if block_table is None:
        check_rank(3, "[total, heads, depth], or pages and a block_table", k=k, v=v)
        options["cu_seqlens_k"] = cu_seqlens_k
    else:
        check_rank(4, "[pages, page_size, heads, depth] with a block_table", k=k, v=v)
        options.update(page_table=block_table, kv_lens=cu_seqlens_k[1:] - cu_seqlens_k[:-1])
    return _attend(q, k, v, options, return_attn_probs)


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
    check_rank(4, _DENSE, q=q, k_cache=k_cache, v_cache=v_cache)
    batch = q.shape[0]
    options = _options(
        batch, q.shape[2], softmax_scale, causal, window_size, softcap, alibi_slopes, cache_leftpad
    )
    if block_table is not None and cache_batch_idx is not None:
        raise ArgumentError("block_table and cache_batch_idx were both given; index the table's rows instead")
    if block_table is not None:
        _kv_cache.check_integers("block_table", block_table, 2, q)
    elif cache_batch_idx is not None:
        _kv_cache.check_integers("cache_batch_idx", cache_batch_idx, 1, q)
        block_table = cache_batch_idx[:, None]  # each row of the cache is a page
    if isinstance(cache_seqlens, int):
        cache_seqlens = torch.full((batch,), cache_seqlens, dtype=torch.int32, device=q.device)
    elif cache_seqlens is not None:
        _kv_cache.check_integers("cache_seqlens", cache_seqlens, 1, q)

    rotates = rotary_cos is not None or rotary_sin is not None
    if k is not None or v is not None:
        positions = _kv_cache.new_positions(q, k_cache, v_cache, k, v, cache_seqlens, block_table)
        assert k is not None and cache_seqlens is not None
        if rotates:
            rotation = (rotary_cos, rotary_sin, rotary_interleaved)
            k = _kv_cache.rotated(k, positions, *rotation)
            # With no mask, every query counts as the first new token.
            count = q.shape[1] if causal or max(window_size) >= 0 else 1
            q = _kv_cache.rotated(q, _kv_cache.counting_from(cache_seqlens, count), *rotation)
        _kv_cache.write(k_cache, v_cache, k, v, positions, block_table)
        cache_seqlens = cache_seqlens + k.shape[1]
    elif rotates:
        raise ArgumentError("rotary_cos and rotary_sin apply only with new keys; give k and v, or drop them")

    if block_table is None and k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    options.update(kv_lens=cache_seqlens, page_table=block_table, num_splits=num_splits)
    if not return_softmax_lse:
        return attend_any_depth(q, k_cache, v_cache, options)
    return _attend(q, k_cache, v_cache, options, True)[:2]


def _attend(q: Tensor, k: Tensor, v: Tensor, options: Options, return_attn_probs: bool) -> Any:
    if not return_attn_probs:
        return attend_any_depth(q, k, v, options)
    out, lse = attend_any_depth(q, k, v, {**options, "return_lse": True})
    # Without dropout, FlashAttention's probabilities are empty too.
    return out, lse_with_infinity(lse), out.new_empty(0)


def _options(
    batch: int,
    heads: int,
    scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    slopes: Tensor | None,
    left_padding: Tensor | None = None,
) -> Options:
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise ArgumentError("window_size is not a pair; give (left, right), with -1 for no limit")
    left = window_size[0] if window_size[0] >= 0 else None
    right = 0 if causal else window_size[1] if window_size[1] >= 0 else None
    mask = None if left is None and right is None else masks.sliding_window(left, right)
    score = scores.softcap(softcap) if softcap > 0 else None
    tables = {}
    if slopes is not None:
        if not isinstance(slopes, Tensor) or slopes.shape not in ((heads,), (batch, heads)):
            raise ArgumentError(f"alibi_slopes has the wrong shape; give [{heads}] or [{batch}, {heads}]")
        score, tables["alibi_slopes"] = _then_alibi(score), slopes.float().expand(batch, heads)
    if left_padding is not None:
        if not isinstance(left_padding, Tensor) or left_padding.shape != (batch,):
            raise ArgumentError(f"cache_leftpad has the wrong shape; give [{batch}] integers")
        mask = _past_padding if mask is None else masks.all_of(mask, _past_padding)
        tables["cache_leftpad"] = left_padding.int()
    return {"mask": mask, "score": score, "scale": scale, "tables": tables or None}


@self_contained
def _past_padding(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    return kv_idx >= _LEFT_PADDING[b]


@lru_cache(maxsize=256)
def _then_alibi(cap: Callable[..., Any] | None) -> Callable[..., Any]:
    def score(s: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return (s if cap is None else cap(s, b, h, q_idx, kv_idx)) - _SLOPES[b, h] * abs(q_idx - kv_idx)

    return self_contained(score)
