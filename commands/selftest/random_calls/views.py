"""Ways to put an array inside a larger one. Each gives that one's shape, and the view of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ...verify.latent_scenario import NAN_BYTE

Shape = tuple[int, ...]
View = tuple[Shape, Callable[[Any], Any]]


def _columns(first: int, spare: int, step: int = 1) -> Callable[[Shape], View]:
    def view(shape: Shape) -> View:
        stop = first + step * shape[-1]
        return (*shape[:-1], stop + spare), lambda memory: memory[..., first:stop:step]

    return view


VIEWS: dict[str, Callable[[Shape], View]] = {
    "contiguous": lambda shape: ((3, *shape), lambda memory: memory[1]),
    "heads first": lambda shape: (
        (*shape[:-3], shape[-2], shape[-3], shape[-1]),
        lambda memory: memory.swapaxes(-2, -3),
    ),
    "fused": lambda shape: ((*shape[:-2], shape[-2] + 3, shape[-1]), lambda memory: memory[..., 1:-2, :]),
    "columns": _columns(16, 32),
    "misaligned": _columns(1, 2),
    "strided depth": _columns(0, 0, step=2),
}


def viewed(array: np.ndarray, way: str) -> np.ndarray:
    """Return the same values in such a view, with NaN around them."""
    shape, view = VIEWS[way](array.shape)
    memory = np.empty(shape, array.dtype)
    memory.view(np.uint8)[...] = NAN_BYTE
    view(memory)[...] = array
    return np.asarray(view(memory))
