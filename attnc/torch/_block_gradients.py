"""The backward pass of a `BlockMask`. It walks each key's queries, which the lists do not give."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from attnc.compiler.lang.tables import broadcasting, table
from attnc.compiler.lang.tracing import self_contained

from ._operators import Options

_UNLISTED, _PARTIAL, _FULL = 0, 1, 2
_KINDS = broadcasting(table(name="kinds of blocks", dtype="i8", ndim=4))


def without_lists(k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor, Options]:
    """Return the call as one whose mask reads a table of the blocks. As in PyTorch, each counts once."""
    options = dict(options)
    lists, (rows, columns) = options.pop("key_blocks"), options.pop("block_size")
    kinds = _kinds_of_blocks(lists, -(-k.shape[1] // columns))
    options["mask"] = _mask_of(options["mask"], rows, columns)
    options["tables"] = {**options.get("tables", {}), "kinds of blocks": kinds}
    # Blocks that no list names may hold NaN, and a weight of 0 times NaN is NaN.
    listed = (kinds != _UNLISTED).any(2)
    listed = listed if listed.shape[1] == 1 else listed.unflatten(1, (k.shape[2], -1)).any(2)
    by_key = listed.repeat_interleave(columns, -1)[..., : k.shape[1]].mT[..., None]
    return torch.where(by_key, k, 0), torch.where(by_key, v, 0), options


def _kinds_of_blocks(lists: tuple[Tensor, ...], blocks: int) -> Tensor:
    """Return `[batch, heads, query blocks, blocks]`. What names no block goes to a spare column."""
    kinds = lists[1].new_zeros((*lists[1].shape, blocks + 1), dtype=torch.int8)
    for kind, entries, counts in zip((_PARTIAL, _FULL), lists[::2], lists[1::2]):
        counted = torch.arange(entries.shape[-1], device=entries.device) < counts[..., None]
        kinds.scatter_(
            -1, torch.where(counted & (entries >= 0), entries.clamp(max=blocks), blocks).long(), kind
        )
    return kinds[..., :blocks]


@lru_cache(maxsize=256)
def _mask_of(mask_mod: Callable[..., Any], rows: int, columns: int) -> Callable[..., Any]:
    def mask(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        kind = _KINDS[b, h, q_idx // rows, kv_idx // columns]
        return (kind == _FULL) | ((kind != _UNLISTED) & mask_mod(b, h, q_idx, kv_idx))

    return self_contained(mask)
