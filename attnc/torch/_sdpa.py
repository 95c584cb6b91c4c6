"""A drop-in for PyTorch's `scaled_dot_product_attention`."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant

from .. import masks
from ..errors import ArgumentError
from . import _direct
from ._conventions import attend_heads_first, autocast, memory_order
from ._materialized import check_broadcasts, options_for
from ._operators import Options, check_tensors, dropout
from ._scalars import flag, optional_number


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention over `[..., heads, tokens, depth]`, as `torch.nn.functional`'s function computes it."""
    if attn_mask is None and type(dropout_p) is float and not dropout_p:
        out = _direct.sdpa(query, key, value, is_causal, scale, enable_gqa)
        if out is not None:
            return out
    check_tensors(query=query, key=key, value=value)
    is_causal, enable_gqa = flag("is_causal", is_causal), flag("enable_gqa", enable_gqa)
    scale = optional_number("scale", scale)
    if min(query.ndim, key.ndim, value.ndim) < 2:
        raise _mismatch(query, key, value, "give each at least the axes [tokens, depth]")
    rank = max(query.ndim, key.ndim, value.ndim)
    q, k, v = [_with_rank(tensor, max(rank, 4)) for tensor in autocast(query, key, value)]

    heads = q.shape[-3] if enable_gqa or q.shape[-3] != 1 else max(k.shape[-3], v.shape[-3])
    for tensor in (q, k, v):
        count = tensor.shape[-3]
        if count != heads and (count == 0 or heads % count if enable_gqa else count != 1):
            remedy = (
                "make the query's heads a multiple of the others'" if enable_gqa else "set enable_gqa=True"
            )
            raise _mismatch(query, key, value, remedy)
    if k.shape[-3] != v.shape[-3]:
        shared = math.lcm(k.shape[-3], v.shape[-3])
        k, v = k.repeat_interleave(shared // k.shape[-3], -3), v.repeat_interleave(shared // v.shape[-3], -3)
    batch = q.shape[:-3]
    if k.shape[:-3] != batch or v.shape[:-3] != batch:
        try:
            batch = torch.broadcast_shapes(batch, k.shape[:-3], v.shape[:-3])
        except RuntimeError:
            raise _mismatch(query, key, value, "give batch axes that broadcast") from None
    scores = (*batch, heads, q.shape[-2], k.shape[-2])
    q, k, v = _batched(q, batch, heads), _batched(k, batch, k.shape[-3]), _batched(v, batch, v.shape[-3])

    shape = (*scores[:-1], v.shape[-1])[-rank:]
    if heads == 0 or v.shape[-1] == 0:
        return q.new_empty(shape)

    if is_causal:  # no query sees the keys after its own, which in a cache may hold NaN
        k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
    options: Options = {}
    if isinstance(attn_mask, CausalBias):
        if is_causal:
            raise ArgumentError("attn_mask is a CausalBias, and is_causal is set too; drop one of them")
        options = _causal_bias(attn_mask, q.shape[2], k.shape[2])
    elif attn_mask is not None:
        check_broadcasts("attn_mask", attn_mask, scores[-rank:])
        attn_mask = _with_rank(autocast(attn_mask)[0], len(scores))[..., : max(k.shape[2], 1)]
        is_shared = attn_mask.dtype != torch.bool and math.prod(attn_mask.shape[:-3]) == 1
        attn_mask = _batched(attn_mask, attn_mask.shape[:-3] if is_shared else batch, attn_mask.shape[-3])
        options = options_for(attn_mask, heads, q.shape[2], k.shape[2])
    if is_causal:
        mask = masks.all_of(masks.causal(), options["mask"]) if "mask" in options else masks.causal()
        options = {**options, "mask": mask, "q_offset": 0}
    order = memory_order(query) if _is_fused(query, key, value, enable_gqa) else [0, 1, 2]
    out = attend_heads_first(
        q, k, v, {**options, **dropout(q, "dropout_p", dropout_p), "scale": scale}, order
    )
    return out if rank == 4 else out.reshape(shape)


def _is_fused(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    """Whether PyTorch has a fused kernel for these, whose output is laid out as the query."""
    same = 1 if enable_gqa else 2
    for tensor in (query, key, value):
        if tensor.ndim != 4 or tensor.stride(-1) != 1 or tensor.shape[:same] != query.shape[:same]:
            return False
    return bool(query.is_cuda or value.shape[-1] == query.shape[-1])


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.ndim == rank else tensor[(None,) * (rank - tensor.ndim)]


def _batched(tensor: Tensor, batch: Any, heads: int) -> Tensor:
    """Broadcast to `[*batch, heads, rows, columns]`, and join the batch axes."""
    if tensor.shape[:-2] != (*batch, heads):
        tensor = tensor.expand(*batch, heads, -1, -1)
    return tensor.flatten(0, -4) if tensor.ndim > 4 else tensor


def _causal_bias(bias: CausalBias, queries: int, keys: int) -> Options:
    if (bias.seq_len_q, bias.seq_len_kv) != (queries, keys):
        raise ArgumentError(
            f"attn_mask is for {bias.seq_len_q} queries and {bias.seq_len_kv} keys; "
            f"make it for {queries} and {keys}"
        )
    return {"mask": masks.causal(), "q_offset": 0 if bias.variant == CausalVariant.UPPER_LEFT else None}


def _mismatch(query: Tensor, key: Tensor, value: Tensor, remedy: str) -> ArgumentError:
    return ArgumentError(
        f"query, key and value have shapes {list(query.shape)}, {list(key.shape)} and {list(value.shape)}; "
        f"{remedy}"
    )
