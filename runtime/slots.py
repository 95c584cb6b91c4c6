"""Reads where an append's tokens go, on the host, and refuses places that its arrays lack."""

from __future__ import annotations

from typing import Any

import numpy as np

from attnc.errors import ArgumentError

from .call import Call
from .sequences import Read


def _refuse_first(call: Call, name: str, wrong: Any, what: str, values: Any, remedy: str) -> None:
    if wrong.any():
        batch, token = (int(index) for index in np.argwhere(wrong)[0])
        which = f"token {token}" + (f" of sequence {batch}" if "batch" in call.names else "")
        raise ArgumentError(
            f"{call.label(name)} makes {values[batch, token]} the {what} of {which}; {remedy}. "
            "The cache is unchanged"
        )


def check_slots(call: Call, read: Read) -> None:
    pages, size = call.layouts["k"].shape[:2]
    if "slots" in call.layouts:
        name, slots = "slots", read("slots").astype(np.int64)
        _refuse_first(call, name, slots >= pages * size, "slot", slots, f"the cache has {pages * size}")
    else:
        name = "page_table" if "page_table" in call.layouts else "cache_lens"
        slots = _slots_after_lengths(call, read, pages, size)
    repeated = np.ones(slots.size, bool)
    repeated[np.unique(slots, return_index=True)[1]] = False
    wrong = repeated.reshape(slots.shape) & (slots >= 0)
    _refuse_first(call, name, wrong, "slot", slots, "an earlier token has it too: give each its own")
    if "cos" in call.layouts:
        _check_angles(call, read, slots >= 0)


def _positions(call: Call, read: Read, tokens: int) -> Any:
    return read("cache_lens").astype(np.int64)[:, None] + np.arange(tokens)


def _slots_after_lengths(call: Call, read: Read, pages: int, size: int) -> Any:
    positions = _positions(call, read, call.names["tokens"])
    table = read("page_table") if "page_table" in call.layouts else np.arange(len(positions))[:, None]
    most = table.shape[1] * size
    wrong = (positions < 0) | (positions >= most)
    _refuse_first(call, "cache_lens", wrong, "position", positions, f"a sequence has room for {most} tokens")
    used = np.take_along_axis(table, positions // max(size, 1), 1).astype(np.int64)
    _refuse_first(call, "page_table", (used < 0) | (used >= pages), "page", used, f"the cache has {pages}")
    return used * size + positions % max(size, 1)


def _check_angles(call: Call, read: Read, is_written: Any) -> None:
    rows = call.layouts["cos"].shape[0]
    if "positions" in call.layouts:
        name, positions = "positions", np.where(is_written, read("positions"), 0)
    else:
        queries = call.names.get("q_tokens", 0)
        tokens = max(call.names["tokens"], min(queries, 1) if call.names.get("queries_stay") else queries)
        name, positions = "cache_lens", _positions(call, read, tokens)
    wrong = (positions < 0) | (positions >= rows)
    _refuse_first(call, name, wrong, "position", positions, f"rotary_cos has {rows} rows")
