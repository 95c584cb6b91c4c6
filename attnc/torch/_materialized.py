"""Masks and biases that come as whole tensors, and the functions through which the kernels read them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnc.compiler.lang import table
from attnc.compiler.lang.tables import broadcasting
from attnc.compiler.lang.tracing import self_contained

from ..errors import ArgumentError
from ._operators import Options

_KEYS = table(name="visible_keys", dtype="bool", ndim=2)
_PAIRS = table(name="visible_pairs", dtype="bool", ndim=4)


@self_contained
def _by_key(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    return _KEYS[b, kv_idx]


@self_contained
def _by_pair(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    return _PAIRS[b, h, q_idx, kv_idx]


def _adding(dtype: torch.dtype) -> Callable[..., Any]:
    """An expanded bias would have a gradient of the expanded size."""
    bias = broadcasting(table(name="bias", dtype=dtype, ndim=4))
    return self_contained(lambda s, b, h, q_idx, kv_idx: s + bias[b, h, q_idx, kv_idx])


_ADDING = {dtype: _adding(dtype) for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)}


def options_for(tensor: Tensor, heads: int, queries: int, keys: int) -> Options:
    """Apply `[batch, heads, queries, keys]`: booleans keep, and floats are added. The last three may be 1."""
    if tensor.dtype != torch.bool:
        return {"score": _ADDING[tensor.dtype], "tables": {"bias": tensor}, "q_offset": 0}
    if tensor.shape[1] == 1 and tensor.shape[2] == 1:  # the kernel then skips the tiles that it hides
        return {"mask": _by_key, "tables": {"visible_keys": tensor[:, 0, 0].expand(-1, keys)}}
    pairs = tensor.expand(-1, heads, queries, keys)
    return {"mask": _by_pair, "tables": {"visible_pairs": pairs}, "q_offset": 0}


def extents(visible: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return where each row's visible keys start, where their last unbroken run starts, and where they end.

    From these numbers the kernel can tell empty and full
    tiles apart, which it cannot from a read that depends on both the query and the key.
    """
    ends = torch.arange(1, visible.shape[-1] + 1, dtype=torch.int32, device=visible.device)
    start = torch.where(visible, ends, visible.shape[-1] + 1).amin(-1) - 1
    end = (visible * ends).amax(-1)
    return start, ((~visible & (ends <= end[..., None])) * ends).amax(-1), end


def check_broadcasts(name: str, tensor: Any, shape: tuple[int, ...]) -> None:
    if not isinstance(tensor, Tensor) or not (tensor.dtype == torch.bool or tensor.dtype in _ADDING):
        kind = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise ArgumentError(
            f"{name} is a {kind}; give a tensor of booleans, True to keep, or of floats to add"
        )
    sizes = zip(reversed(tensor.shape), reversed(shape))
    if tensor.ndim > len(shape) or any(size != 1 and size != wanted for size, wanted in sizes):
        raise ArgumentError(
            f"{name} has shape {list(tensor.shape)}; give one that broadcasts to the scores, {list(shape)}"
        )
