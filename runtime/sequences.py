"""Reads a call's lengths, offsets and page ids on the host, and refuses those outside its arrays."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from attnc.errors import ArgumentError

from .call import Call
from .signature import LARGEST_COUNT, Axis

Read = Callable[[str], Any]  # an array's name to its contents


@dataclass(frozen=True)
class Sequences:
    """int64 arrays with one entry for each sequence."""

    q_len: Any
    kv_len: Any
    q_offset: Any
    kv_offset: Any


def _refuse_first(label: str, values: Any, wrong: Any, remedy: str) -> None:
    if wrong.any():
        index = [int(i) for i in np.argwhere(wrong)[0]]
        raise ArgumentError(f"{label}{index} is {values[tuple(index)]}; {remedy}")


def _lengths(call: Call, read: Read, axis: Axis, other: Any) -> Any:
    most = call.evaluate(axis.longest)
    if axis.starts in call.layouts:
        starts, total = read(axis.starts).astype(np.int64), call.evaluate(axis.capacity)
        for wrong, remedy in (
            ((starts < 0) | (starts > total), f"{call.label(axis.holder)} has {total} tokens"),
            (np.diff(starts, prepend=0) < 0, "offsets must not decrease"),
            (
                np.diff(starts, prepend=starts[0]) > most,
                f"max_q_len allows at most {most} tokens a sequence",
            ),
        ):
            _refuse_first(call.label(axis.starts), starts, wrong, remedy)
        return np.diff(starts)
    if axis.lengths not in call.layouts:
        return np.full(call.names["batch"], most, np.int64)
    label, values = call.label(axis.lengths), read(axis.lengths).astype(np.int64)
    holder = call.label(axis.page_table or axis.holder)
    _refuse_first(label, values, (values < 0) | (values > most), f"{holder} holds 0 to {most} tokens")
    if not call.evaluate(axis.adds_other or "0"):
        return values
    remedy = f"with the new tokens, that is more than the {most} that the cache holds"
    _refuse_first(label, values, values + other > most, remedy)
    return values + other


def _check_pages(call: Call, read: Read, axis: Axis, lengths: Any) -> None:
    if axis.page_table and axis.page_size:
        pages, pool = read(axis.page_table), call.layouts[axis.holder].shape[0]
        used = np.arange(pages.shape[1]) * axis.page_size < lengths[:, None]
        remedy = f"{call.label(axis.holder)} has {pool} pages"
        _refuse_first(call.label(axis.page_table), pages, used & ((pages < 0) | (pages >= pool)), remedy)


def _offsets(call: Call, read: Read, axis: Axis, lengths: Any, other: Any) -> Any:
    given = other - lengths if call.evaluate(axis.aligned or "0") else call.evaluate(axis.offset)
    given = read(axis.offsets) if axis.offsets in call.layouts else given
    values = np.broadcast_to(np.asarray(given, np.int64), lengths.shape)
    wrong = (values < -LARGEST_COUNT) | (values > LARGEST_COUNT - lengths)
    _refuse_first(call.label(axis.offsets), values, wrong, "positions must fit in 32 bits")
    return values


def read_sequences(call: Call, read: Read) -> Sequences:
    queries, keys = call.signature.axes["query"], call.signature.axes["key"]
    q_len = _lengths(call, read, queries, None)
    kv_len = _lengths(call, read, keys, q_len)
    _check_pages(call, read, keys, kv_len)
    offsets = _offsets(call, read, queries, q_len, kv_len), _offsets(call, read, keys, kv_len, q_len)
    return Sequences(q_len, kv_len, *offsets)
