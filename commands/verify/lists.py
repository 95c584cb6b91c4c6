"""Lists of keys: random ones for a scenario, and what the reference reads off them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

PAST_THE_END = 2**31 - 5


class Meeting(NamedTuple):
    """Some queries of some heads, and the keys that their lists name, each as often as it is named."""

    queries: np.ndarray
    heads: slice
    keys: np.ndarray
    in_second: np.ndarray  # for each of `keys`


@dataclass(frozen=True)
class Listed:
    """Each list is `[batch, heads, query blocks, n]`, and is followed by its counts or by None."""

    arrays: tuple[Any, ...]
    block_size: tuple[int, int]

    @staticmethod
    def of(key_blocks: Any, block_size: tuple[int, int]) -> Listed:
        arrays = key_blocks if isinstance(key_blocks, tuple) else (key_blocks, None)
        return Listed(tuple(x.cpu().numpy() if hasattr(x, "cpu") else x for x in arrays), block_size)

    def _keys(self, number: int, place: tuple[int, int, int], length: int) -> np.ndarray:
        lists, counts = self.arrays[2 * number : 2 * number + 2]
        place = (place[0] % len(lists), *place[1:])
        entries = lists[place][: None if counts is None else max(counts[place], 0)].astype(np.int64)
        keys = (entries[entries >= 0, None] * self.block_size[1] + np.arange(self.block_size[1])).ravel()
        return keys[keys < length]  # type: ignore[no-any-return]

    def meetings(
        self, b: int, queries: np.ndarray, heads: int, lengths: tuple[int, int]
    ) -> Iterator[Meeting]:
        """`lengths` has the keys that each list may name. A query block's meetings come together."""
        blocks, list_heads = queries // self.block_size[0], self.arrays[0].shape[1]
        for block in np.unique(blocks):
            for head in range(list_heads):
                found = [self._keys(n, (b, head, block), lengths[n]) for n in range(len(self.arrays) // 2)]
                keys, own = np.concatenate(found), slice(*(x * heads // list_heads for x in (head, head + 1)))
                yield Meeting(queries[blocks == block], own, keys, np.arange(len(keys)) >= len(found[0]))

    def times(self, b: int, queries: np.ndarray, heads: int, length: int) -> np.ndarray:
        """Return how often each of the two lists names each key: `[2, heads, queries, keys]`."""
        times = np.zeros((2, heads, len(queries), length))
        for meeting in self.meetings(b, queries, heads, (length, length)):
            for number, own in enumerate(times):
                named = np.bincount(meeting.keys[meeting.in_second == number], minlength=length)
                own[meeting.heads, np.isin(queries, meeting.queries)] = named
        return times


def random_lists(
    random: np.random.Generator, shape: tuple[int, ...], blocks: np.ndarray, traps: bool
) -> np.ndarray:
    """Return `shape`, whose first axis is that of `blocks`: how many each list may choose from.

    With `traps`, a third of the blocks are in no list, and lists have holes, repeats and wild entries.
    """
    lists = np.full(shape, -1, np.int32)
    for own, count in zip(lists, blocks.tolist(), strict=True):
        usable = random.permutation(count)[: count - count // 3 * traps]
        rows, taken = own.reshape(-1, shape[-1]), min(shape[-1], len(usable))
        for row in rows:
            row[:taken] = random.choice(usable, taken, replace=traps)
            if traps:
                row[random.random(len(row)) < random.choice([0, 0, 0.2, 0.6])] = -1
                row[random.random(len(row)) < 0.03] = random.choice([count, PAST_THE_END, -7])
                row[random.integers(2 * len(row) + 1) :] = -1
    return lists


def is_listed(lists: np.ndarray, block: int, length: int) -> np.ndarray:
    """Return, for each of a sequence's keys, whether some list names it."""
    return np.isin(np.arange(length) // block, lists)
