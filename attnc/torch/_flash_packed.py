"""Drop-ins for FlashAttention-2's functions on stacked Q, K and V, which the kernels read in place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..errors import ArgumentError
from ._conventions import check_rank
from ._flash import flash_attn_func, flash_attn_varlen_func


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on `[batch, tokens, 3, heads, depth]`."""
    q, k, v = _unstacked("qkv", qkv, "batch", "tokens")
    options = (softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_func(q, k, v, dropout_p, *options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func`, with K and V as `[batch, tokens, 2, heads, depth]`."""
    k, v = _unstacked("kv", kv, "batch", "tokens")
    options = (softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_func(q, k, v, dropout_p, *options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on `[total, 3, heads, depth]`."""
    q, k, v = _unstacked("qkv", qkv, "total")
    check_rank(1, "[batch + 1] offsets", cu_seqlens=cu_seqlens)
    leading = (q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, dropout_p)
    options = (softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_varlen_func(*leading + options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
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
) -> Any:
    """`flash_attn_varlen_func`, with K and V as `[total, 2, heads, depth]`."""
    k, v = _unstacked("kv", kv, "total")
    leading = (q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p)
    options = (softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_varlen_func(*leading + options)


def _unstacked(name: str, stacked: Tensor, *leading: str) -> list[Tensor]:
    """Return a view for each letter of `name`. Like FlashAttention, ignore any entries after those."""
    axes = f"[{', '.join(leading)}, {len(name)}, heads, depth]"
    check_rank(len(leading) + 3, axes, **{name: stacked})
    if stacked.shape[-3] < len(name):
        raise ArgumentError(f"{name} has shape {list(stacked.shape)}; give {axes}")
    return list(stacked.unbind(-3)[: len(name)])  # whose backward pass is one copy
