"""Reads a call's lengths, offsets and page ids on the host, and refuses those outside its arrays."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from attnc.errors import ArgumentError

from .arguments import Binding
from .call import LARGEST_COUNT

Read = Callable[[str], Any]  # an array's name to its contents


@dataclass(frozen=True)
class Sequences:
    """int64 arrays with one entry for each sequence."""

    q_len: Any
    kv_len: Any
    q_offset: Any
    kv_offset: Any


def _refuse_first(name: str, values: Any, wrong: Any, remedy: str) -> None:
    if wrong.any():
        index = [int(i) for i in np.argwhere(wrong)[0]]
        raise ArgumentError(f"{name}{index} is {values[tuple(index)]}; {remedy}")


def _lengths(call: Binding, read: Read, array: str, offsets: str, lengths: str, most: int) -> Any:
    if offsets in call.layouts:
        starts, total = read(offsets).astype(np.int64), call.given[array].shape[0]
        _refuse_first(offsets, starts, (starts < 0) | (starts > total), f"{array} has {total} tokens")
        _refuse_first(offsets, starts, np.diff(starts, prepend=0) < 0, "offsets must not decrease")
        too_long = np.diff(starts, prepend=starts[0]) > most
        _refuse_first(offsets, starts, too_long, f"this kernel takes at most {most} tokens a sequence")
        return np.diff(starts)
    if lengths in call.layouts:
        values = read(lengths).astype(np.int64)
        holder = "page_table" if array == "k" and "page_table" in call.given else array
        wrong = (values < 0) | (values > most)
        _refuse_first(call.label(lengths), values, wrong, f"{holder} holds 0 to {most} tokens")
        return values
    return np.full(call.batch, most, np.int64)


def _offsets(call: Binding, read: Read, name: str, default: Any, lengths: Any) -> Any:
    number = getattr(call.numbers, name)
    given = read(f"{name}s") if f"{name}s" in call.layouts else default if number is None else number
    values = np.broadcast_to(np.asarray(given, np.int64), (call.batch,))
    wrong = (values < -LARGEST_COUNT) | (values > LARGEST_COUNT - lengths)
    _refuse_first(name, values, wrong, "positions must fit in 32 bits")
    return values


def read_sequences(call: Binding, read: Read) -> Sequences:
    q_len = _lengths(call, read, "q", "cu_seqlens_q", "q_lens", call.max_q_len)
    kv_len = _lengths(call, read, "k", "cu_seqlens_k", "kv_lens", call.max_kv_len)
    if call.numbers.adds_new_keys:
        remedy = f"with the new tokens, that is more than the {call.max_kv_len} that the cache holds"
        _refuse_first("cache_lens", kv_len, kv_len + q_len > call.max_kv_len, remedy)
        kv_len = kv_len + q_len
    if call.signature.page_size is not None:
        pages, pool = read("page_table"), call.given["k"].shape[0]
        used = np.arange(pages.shape[1]) * call.signature.page_size < kv_len[:, None]
        outside = used & ((pages < 0) | (pages >= pool))
        _refuse_first("page_table", pages, outside, f"{call.label('k')} has {pool} pages")
    q_offset = _offsets(call, read, "q_offset", kv_len - q_len, q_len)
    return Sequences(q_len, kv_len, q_offset, _offsets(call, read, "kv_offset", 0, kv_len))
