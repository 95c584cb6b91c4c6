"""Drop-ins for FlashAttention-3's `flash_attn_interface`.

`pack_gqa`, `sm_margin` and `scheduler_metadata` tune its kernels and change no result, so they are ignored.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import masks
from ..errors import ArgumentError
from . import _flash_later, _kv_cache, _ragged_append
from ._conventions import check_rank
from ._merge import merge
from ._operators import Options, check_tensors
from ._scalars import flag, integer

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]

_NAMES = {f"{side}_scale": f"{side}_descale" for side in "qkv"}


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over `[batch, tokens, heads, depth]`. `return_attn_probs` adds the LSE."""
    options = _options(q, softmax_scale, causal, window_size, attention_chunk, softcap, num_splits)
    options.update(_flash_later.descales(q, k, (q_descale, k_descale, v_descale)))
    options.update(_flags(deterministic, return_attn_probs))
    return _flash_later.attend(q, k, v, qv, options, **_NAMES)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is `[batch, tokens, 3, heads, depth]`, or with `num_heads_q`, has all the heads on one axis."""
    check_tensors(qkv=qkv)
    heads = 0 if num_heads_q is None else integer("num_heads_q", num_heads_q)
    if qkv.ndim == 5 and qkv.shape[2] == 3:
        q, k, v = qkv.unbind(2)
    elif qkv.ndim == 4 and 0 < heads < qkv.shape[2] and (qkv.shape[2] - heads) % 2 == 0:
        q, k, v = qkv.split([heads, *[(qkv.shape[2] - heads) // 2] * 2], 2)
    else:
        raise ArgumentError(
            f"qkv has shape {list(qkv.shape)}; give [batch, tokens, 3, heads, depth], "
            "or [batch, tokens, num_heads_q + 2 * kv_heads, depth] with num_heads_q"
        )
    others = (q_descale, k_descale, v_descale, window_size, attention_chunk, softcap, 1, None, deterministic)
    return flash_attn_func(q, k, v, softmax_scale, causal, None, *others, sm_margin, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over `[total, heads, depth]`. `return_attn_probs` adds the LSE."""
    options = _options(q, softmax_scale, causal, window_size, attention_chunk, softcap, num_splits)
    options.update(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, q_lens=seqused_q, kv_lens=seqused_k)
    options.update(_flash_later.descales(q, k, (q_descale, k_descale, v_descale)))
    options.update(_flash_later.bound(max_seqlen_q), **_flags(deterministic, return_attn_probs))
    return _flash_later.attend(q, k, v, qv, options, **_NAMES)


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Any = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write `k` and `v` into the caches in place, then attend.

    With `return_softmax_lse`, the LSE is followed by two Nones, where the original has its splits' buffers.
    """
    options = _options(q, softmax_scale, causal, window_size, attention_chunk, softcap, num_splits)
    check_rank(4, "[batch or pages, tokens, heads, depth]", k_cache=k_cache, v_cache=v_cache)
    if cu_seqlens_q is not None:
        check_rank(1, "[batch + 1] offsets", cu_seqlens_q=cu_seqlens_q)
    each = q if cu_seqlens_q is None else cu_seqlens_q[1:]  # has an entry for each sequence
    if page_table is not None:
        _kv_cache.check_integers("page_table", page_table, 2, each if cache_batch_idx is None else page_table)
    pages = _kv_cache.page_table(each, None, cache_batch_idx)
    if page_table is not None:
        pages = page_table if pages is None else page_table[pages[:, 0]]
    lengths = _kv_cache.lengths_of(each, cache_seqlens)
    _kv_cache.check_caches(each, k_cache, v_cache, pages)
    for name, entries in (("cache_leftpad", cache_leftpad), ("rotary_seqlens", rotary_seqlens)):
        if entries is not None:
            _kv_cache.check_integers(name, entries, 1, each)

    table = "page_table" if cache_batch_idx is None else "cache_batch_idx"
    if k is not None or v is not None:
        arrays = {"new_k": k, "new_v": v, "k_cache": k_cache, "v_cache": v_cache, "q": q}
        rotation = (rotary_cos, rotary_sin, flag("rotary_interleaved", rotary_interleaved))
        place = (lengths, pages, arrays, rotation, options["mask"] is None)
        if cu_seqlens_q is None and cu_seqlens_k_new is None and rotary_seqlens is None:
            q = _kv_cache.append_after(*place, table)
        else:
            q = _ragged_append.append_after(*place, cu_seqlens_q, cu_seqlens_k_new, rotary_seqlens)
        assert k is not None and lengths is not None
        lengths = lengths + (k.shape[1] if cu_seqlens_k_new is None else cu_seqlens_k_new.diff())
    elif rotary_cos is not None or rotary_sin is not None:
        raise ArgumentError("rotary_cos and rotary_sin apply only with new keys; give k and v, or drop them")

    k_cache, v_cache, pages, lengths = _kv_cache.visible(
        each, k_cache, v_cache, pages, lengths, cache_leftpad
    )
    options.update(cu_seqlens_q=cu_seqlens_q, kv_lens=lengths, page_table=pages)
    options.update(_flash_later.descales(q, k_cache, (q_descale, k_descale, v_descale)))
    options.update(
        _flash_later.bound(max_seqlen_q), return_lse=flag("return_softmax_lse", return_softmax_lse)
    )
    names = {**_NAMES, "k": "k_cache", "v": "v_cache", "kv_lens": "cache_seqlens", "page_table": table}
    result = _flash_later.attend(q, k_cache, v_cache, qv, options, **names)
    return (*result, None, None) if options["return_lse"] else result


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merge `[splits, batch, tokens, heads, depth]`. Here the LSEs have their heads last."""
    check_rank(5, "[splits, batch, tokens, heads, depth]", out_partial=out_partial)
    check_rank(4, "[splits, batch, tokens, heads]", lse_partial=lse_partial)
    merged, lse = merge(out_partial, lse_partial.transpose(2, 3), out_dtype=out_dtype)
    return merged if out is None else out.copy_(merged), lse.transpose(1, 2)


def get_scheduler_metadata(*args: Any, **kwargs: Any) -> None:
    """attnc's kernels divide their work on the device, so there is nothing to plan."""


def _options(
    q: Any, scale: Any, causal: Any, window_size: Any, chunk: Any, softcap: Any, num_splits: Any
) -> Options:
    options = _flash_later.options_for(q, scale, causal, window_size, softcap, num_splits)
    if (chunk := integer("attention_chunk", chunk)) > 0:
        window = options["mask"]
        options["mask"] = (
            masks.chunked(chunk) if window is None else masks.all_of(window, masks.chunked(chunk))
        )
    return options


def _flags(deterministic: Any, return_attn_probs: Any) -> Options:
    return {
        "deterministic": flag("deterministic", deterministic),
        "return_lse": flag("return_attn_probs", return_attn_probs),
    }
