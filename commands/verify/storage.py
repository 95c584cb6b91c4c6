"""How sequences lie in an array: dense, ragged or paged."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .arrays import Arrays

JUNK_PAGE = 2**31 - 5
PADDING_TOKENS = 3


@dataclass(frozen=True)
class Storage:
    shape: tuple[int, ...]  # the axes before the heads
    slots: np.ndarray  # where each token is, with those axes flattened
    page_table: np.ndarray | None = None

    def holding(self, tokens: Any, arrays: Arrays, stale: float) -> Any:
        """Lay out FP32 `[tokens, heads, depth]`, with `stale` in the slots that are left over."""
        count, row = math.prod(self.shape), tuple(tokens.shape[1:])
        if self.page_table is not None or count != len(tokens):
            stored = arrays.full((count, *row), stale)
            stored[arrays.put(self.slots)] = tokens
            tokens = stored
        return tokens.reshape(*self.shape, *row)


def offsets(lengths: np.ndarray) -> np.ndarray:
    return np.cumsum([0, *lengths], dtype=np.int32)


def positions(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each token's sequence, and its place there."""
    sequence = np.repeat(np.arange(len(lengths)), lengths)
    return sequence, np.arange(len(sequence)) - offsets(lengths)[sequence]


def ragged(lengths: np.ndarray) -> Storage:
    return Storage((int(lengths.sum()),), np.arange(lengths.sum()))


def dense(lengths: np.ndarray, spare: bool) -> Storage:
    """With `spare`, even the longest of unequal sequences is padded."""
    tokens = int(lengths.max()) + (PADDING_TOKENS if spare and lengths.min() != lengths.max() else 0)
    sequence, place = positions(lengths)
    return Storage((len(lengths), tokens), sequence * tokens + place)


def paged(lengths: np.ndarray, page_size: int, random: np.random.Generator, spare: bool) -> Storage:
    """Shuffle the pages. With `spare`, the table ends in junk, and the pool's first and last pages are
    unused: they are where a zeroed or clamped id points.
    """
    counts = -(-lengths // page_size)
    table = np.zeros((len(counts), counts.max() + 2 * spare), np.int32)
    if spare:
        table[:, :-1], table[:, -1] = JUNK_PAGE, -7
    table[np.arange(table.shape[1]) < counts[:, None]] = spare + random.permutation(counts.sum())
    sequence, place = positions(lengths)
    slots = table[sequence, place // page_size].astype(np.int64) * page_size + place % page_size
    return Storage((int(counts.sum()) + 2 * spare, page_size), slots, table)
