"""A drop-in for PyTorch's `flex_attention`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask

from ..errors import ArgumentError
from . import _direct
from ._conventions import attend_heads_first, autocast, check_rank, memory_order, refuse
from ._operators import Options
from ._scalars import flag, optional_number

_WHOLE = 1 << 30  # the block size of PyTorch's mask for any lengths


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """Attention over `[batch, heads, tokens, depth]`, as PyTorch's compiled `flex_attention` computes it.

    `kernel_options` tune Triton's kernels and change no result, so they are ignored.
    """
    check_rank(4, "[batch, heads, tokens, depth]", query=query, key=key, value=value)
    return_lse, scale = flag("return_lse", return_lse), optional_number("scale", scale)
    if return_aux is not None and return_lse:
        raise ArgumentError("return_lse and return_aux were both given; use return_aux=AuxRequest(lse=True)")
    if return_aux is not None and return_aux.max_scores:
        raise refuse(
            "return_aux.max_scores", "does not keep each row's exact maximum", "ask only for the lse"
        )
    if not flag("enable_gqa", enable_gqa) and query.shape[1] != key.shape[1]:
        raise ArgumentError(
            f"query has {query.shape[1]} heads and key has {key.shape[1]}; set enable_gqa=True"
        )
    given = query
    query, key, value = autocast(query, key, value)
    out_dtype = query.dtype
    query, key, value = _in_kernel_types(query, key, value)

    options = {} if block_mask is None else _options_for(block_mask, query, value.shape[2])
    if key.shape[0] == 1 and value.shape[0] == 1 and query.shape[0] != 1:
        key, value = key.expand(query.shape[0], -1, -1, -1), value.expand(query.shape[0], -1, -1, -1)
    wants_lse = return_lse or (return_aux is not None and flag("return_aux.lse", return_aux.lse))
    options = {**options, "score": score_mod, "scale": scale, "q_offset": 0, "return_lse": wants_lse}
    is_plain = query is given and not wants_lse and return_aux is None and out_dtype != torch.float8_e4m3fn
    if is_plain and (out := _direct.flex(query, key, value, options)) is not None:
        return out
    result = attend_heads_first(query, key, value, options, memory_order(given, expanded_inside=True))
    out, lse = result if wants_lse else (result, None)
    out = out.to(out_dtype)
    if return_aux is not None:
        return out, AuxOutput(lse=lse)
    return (out, lse) if return_lse else out


def _in_kernel_types(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """PyTorch converts keys and values to the query's type. The kernels do that themselves only for e4m3."""
    e4m3 = torch.float8_e4m3fn
    if query.dtype == key.dtype == value.dtype != torch.float8_e5m2:
        return query, key, value
    if key.dtype == e4m3 and value.dtype == e4m3 and query.dtype in (torch.float16, torch.bfloat16, e4m3):
        return query, key, value
    dtype = torch.float16 if query.dtype in (e4m3, torch.float8_e5m2) else query.dtype
    return query.to(dtype), key.to(dtype), value.to(dtype)


def _options_for(block_mask: BlockMask, query: Tensor, keys: int) -> Options:
    """The kernel walks the mask's own lists, and applies `mask_mod` to the partial blocks."""
    if not isinstance(block_mask, BlockMask):
        raise ArgumentError(
            f"block_mask is a {type(block_mask).__name__}; make one with PyTorch's create_block_mask, "
            "or give the function to attnc.torch.attention as mask="
        )
    rows, columns = block_mask.BLOCK_SIZE
    if rows == _WHOLE and columns == _WHOLE:
        return {"mask": block_mask.mask_mod}
    lists = [block_mask.kv_indices, block_mask.kv_num_blocks]
    if block_mask.full_kv_num_blocks is not None:
        lists += [block_mask.full_kv_indices, block_mask.full_kv_num_blocks]
    if lists[0].ndim < 4:
        lists = [each[(None,) * (4 - lists[0].ndim)] for each in lists]
    (batch, heads, queries, _), shape, device = query.shape, lists[0].shape, lists[0].device
    is_covered = shape[2] * rows >= queries and shape[0] > 0 and shape[1] > 0
    if not is_covered or tuple(block_mask.seq_lengths) != (queries, keys) or device != query.device:
        raise ArgumentError(
            f"block_mask has shape {list(block_mask.shape)} on {device}; "
            f"make it for {[batch, heads, queries, keys]} on {query.device}"
        )
    for axis, size in enumerate((batch, heads)):
        if shape[axis] != 1 and shape[axis] != size:  # PyTorch's kernels wrap these indices
            wrapped = torch.arange(size, device=device) % shape[axis]
            lists = [each.index_select(axis, wrapped) for each in lists]
    return {"mask": block_mask.mask_mod, "key_blocks": tuple(lists), "block_size": (rows, columns)}
