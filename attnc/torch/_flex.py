"""A drop-in for PyTorch's `flex_attention`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask

from ..errors import ArgumentError
from ._conventions import attend_heads_first, autocast, check_rank, memory_order, refuse
from ._materialized import extents
from ._scalars import flag, optional_number

_WHOLE = 1 << 30  # the block size of PyTorch's mask for any lengths
_UNLISTED, _PARTIAL, _FULL = 0, 1, 2
# Up to this depth, the default schedules' tiles of keys divide this many tokens, and those of queries span at
# most two such blocks. The kernel then reads each tile's class off the blocks' kinds.
_ALIGNED_DEPTH, _ALIGNED_TOKENS = 128, 128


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
    order = memory_order(query, expanded_inside=True)
    query, key, value = autocast(query, key, value)
    out_dtype = query.dtype
    query, key, value = _in_kernel_types(query, key, value)

    mask = None
    if block_mask is not None:
        mask, value = _apply_lists(block_mask, query, value)
    if key.shape[0] == 1 and value.shape[0] == 1:
        key, value = key.expand(query.shape[0], -1, -1, -1), value.expand(query.shape[0], -1, -1, -1)
    wants_lse = return_lse or (return_aux is not None and flag("return_aux.lse", return_aux.lse))
    options = {"mask": mask, "score": score_mod, "scale": scale, "q_offset": 0, "return_lse": wants_lse}
    result = attend_heads_first(query, key, value, options, order)
    out, lse = result if wants_lse else (result, None)
    out = out.to(out_dtype)
    if return_aux is not None:
        return out, AuxOutput(lse=lse)
    return (out, lse) if return_lse else out


def _in_kernel_types(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """PyTorch converts keys and values to the query's type. The kernels do that themselves only for e4m3."""
    e4m3 = torch.float8_e4m3fn
    if key.dtype == e4m3 and value.dtype == e4m3 and query.dtype in (torch.float16, torch.bfloat16, e4m3):
        return query, key, value
    dtype = torch.float16 if query.dtype in (e4m3, torch.float8_e5m2) else query.dtype
    return query.to(dtype), key.to(dtype), value.to(dtype)


def _apply_lists(block_mask: BlockMask, query: Tensor, value: Tensor) -> tuple[Callable[..., Any], Tensor]:
    """Return the mask, and values of which those that no row lists cannot reach the output."""
    if not isinstance(block_mask, BlockMask):
        raise ArgumentError(
            f"block_mask is a {type(block_mask).__name__}; make one with PyTorch's create_block_mask, "
            "or give the function to attnc.torch.attention as mask="
        )
    rows, columns = block_mask.BLOCK_SIZE
    if rows == _WHOLE and columns == _WHOLE:
        return block_mask.mask_mod, value
    (batch, heads, queries, depth), keys = query.shape, value.shape[2]
    kinds = _kinds_of_blocks(block_mask, (keys + columns - 1) // columns)
    is_covered = kinds.shape[2] * rows >= queries and kinds.shape[0] > 0 and kinds.shape[1] > 0
    if not is_covered or tuple(block_mask.seq_lengths) != (queries, keys) or kinds.device != query.device:
        raise ArgumentError(
            f"block_mask has shape {list(block_mask.shape)} on {kinds.device}; "
            f"make it for {[batch, heads, queries, keys]} on {query.device}"
        )
    for axis, size in enumerate((batch, heads)):
        if kinds.shape[axis] != 1 and kinds.shape[axis] != size:  # PyTorch's kernels wrap these indices
            kinds = kinds.index_select(axis, torch.arange(size, device=kinds.device) % kinds.shape[axis])

    is_aligned = (
        rows % _ALIGNED_TOKENS == 0
        and columns % _ALIGNED_TOKENS == 0
        and max(depth, value.shape[3]) <= _ALIGNED_DEPTH
        and kinds.shape[1] == 1  # a tile may hold several heads
    )
    mask = _mask_of(block_mask, kinds, batch, is_aligned)
    return mask, value if is_aligned else _without_unlisted(value, kinds, columns)


def _mask_of(block_mask: BlockMask, kinds: Tensor, batch: int, is_aligned: bool) -> Callable[..., Any]:
    """Keep the full blocks, and what `mask_mod` keeps of the partial ones. The extents only save time."""
    mask_mod, (rows, columns) = block_mask.mask_mod, block_mask.BLOCK_SIZE
    start, run, end = [bound.expand(batch, -1, -1) for bound in extents(kinds != _UNLISTED, columns)]
    kinds = kinds.expand(batch, -1, -1, -1)

    def mask(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        row = (b, h if kinds.shape[1] > 1 else 0, q_idx // rows)
        kind = kinds[(*row, kv_idx // columns)]
        is_listed = kind != _UNLISTED if is_aligned else (kv_idx >= run[row]) | (kind != _UNLISTED)
        is_kept = (kind == _FULL) | (is_listed & mask_mod(b, h, q_idx, kv_idx))
        return (kv_idx >= start[row]) & (kv_idx < end[row]) & is_kept

    return mask


def _kinds_of_blocks(block_mask: BlockMask, columns: int) -> Tensor:
    """Return `[batch, heads, rows, columns]`, each `_UNLISTED`, `_PARTIAL` or `_FULL`."""
    lists = [(_PARTIAL, block_mask.kv_num_blocks, block_mask.kv_indices)]
    if block_mask.full_kv_num_blocks is not None:
        lists.append((_FULL, block_mask.full_kv_num_blocks, block_mask.full_kv_indices))
    # Entries past a row's count go to a spare column.
    kinds = block_mask.kv_num_blocks.new_zeros(
        (*block_mask.kv_num_blocks.shape, columns + 1), dtype=torch.int8
    )
    for kind, counts, indices in lists:
        used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
        kinds = kinds.scatter(-1, torch.where(used, indices, columns).clamp(0, columns).long(), kind)
    return kinds[(None,) * (4 - kinds.ndim)][..., :columns]


def _without_unlisted(value: Tensor, kinds: Tensor, columns: int) -> Tensor:
    """Zero the blocks that PyTorch never reads. They may hold NaN, and a weight of 0 times NaN is NaN."""
    used = (kinds != _UNLISTED).any(2)
    if value.shape[0] != used.shape[0]:
        used = used.any(0, keepdim=True)
    if used.shape[1] % value.shape[1] == 0:
        used = used.unflatten(1, (value.shape[1], -1)).any(2)
    else:
        used = used.any(1, keepdim=True)
    by_key = used.repeat_interleave(columns, -1)[..., : value.shape[2], None]
    return torch.where(by_key, value, value.new_zeros(()))
