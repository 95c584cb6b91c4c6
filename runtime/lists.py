"""Reads a call's lists of keys on the host."""

from __future__ import annotations

from typing import Any

import numpy as np

from attnc.errors import ArgumentError

from .call import Call
from .sequences import Read, Sequences


def check_lists(call: Call, sequences: Sequences) -> None:
    lists = call.signature.axes["key"].lists
    if lists and not lists.follow_rows:
        name, longest = lists.entries[0], int(sequences.q_len.max(initial=0))
        if (needed := -(-longest // lists.other_block)) > call.layouts[name].shape[2]:
            raise ArgumentError(
                f"{call.label(name)} is {call.given[name]}; {longest} queries are {needed} blocks of "
                f"{lists.other_block}: give a list for each"
            )


def listed_tokens(call: Call, read: Read) -> float:
    """Return how many keys a query's lists name, on average."""
    lists, total = call.signature.axes["key"].lists, 0.0
    assert lists is not None
    for name, counts in zip(lists.entries, lists.counts, strict=True):
        entries = read(name)
        lengths = read(counts)[..., None] if counts in call.layouts else entries.shape[3]
        is_used = (np.arange(entries.shape[3]) < lengths) & (entries >= 0)
        total += is_used.sum() * lists.block / max(1, np.prod(entries.shape[:3]))
    return total


def are_listed(call: Call, read: Read, batch: int, queries: Any, keys: int) -> list[Any]:
    """For each list, return [heads, queries, keys]: whether it names the key. `queries` count from 0."""
    axis, lists, found = call.signature.axes["query"], call.signature.axes["key"].lists, []
    assert lists is not None
    rows, blocks = queries // lists.other_block, -(-keys // lists.block)
    if lists.follow_rows and axis.starts:
        batch, rows = 0, rows + read(axis.starts)[batch]
    for name, counts in zip(lists.entries, lists.counts, strict=True):
        entries = read(name)[batch][:, rows]
        lengths = read(counts)[batch][:, rows, None] if counts in call.layouts else entries.shape[2]
        is_used = (np.arange(entries.shape[2]) < lengths) & (entries >= 0) & (entries < blocks)
        named = np.zeros((*entries.shape[:2], blocks + 1), bool)
        np.put_along_axis(named, np.where(is_used, entries, blocks), True, 2)
        by_head = named[np.arange(axis.heads) * len(named) // axis.heads]
        found.append(by_head[..., np.arange(keys) // lists.block])
    return found
