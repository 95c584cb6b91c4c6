"""Sets of a warp's 32 lanes."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

WARP_SIZE = 32
ALL_LANES = 0xFFFFFFFF
LANE_IDS = np.arange(WARP_SIZE)


class Lanes:
    """One set of lanes, in each form that instructions need. Get one from `lanes_of`."""

    __slots__ = ("bits", "count", "first", "full", "ids", "index", "mask")

    def __init__(self, bits: int) -> None:
        self.bits = bits
        self.full = bits == ALL_LANES
        self.mask: Array = (bits >> LANE_IDS & 1).astype(bool)
        self.ids: list[int] = np.flatnonzero(self.mask).tolist()
        self.index: Array | slice = slice(None) if self.full else np.flatnonzero(self.mask)
        self.count = len(self.ids)
        self.first = self.ids[0] if bits else 0


@lru_cache(maxsize=4096)
def lanes_of(bits: int) -> Lanes:
    return Lanes(bits)


def true_lanes(predicate: Array) -> int:
    """The lanes in which a predicate row is set, as bits."""
    return _pack(predicate.tobytes())


@lru_cache(maxsize=4096)
def _pack(row: bytes) -> int:
    return int.from_bytes(
        np.packbits(np.frombuffer(row, np.uint32) != 0, bitorder="little").tobytes(), "little"
    )
