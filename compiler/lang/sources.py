"""The user's arrays that a trace reads. Their types and ranks are compiled in, and their sizes are not."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from attnc.dtypes import dtype_name
from attnc.errors import ArgumentError

from ..graph import STORED_DTYPES, Node
from .lines import trace_error

SCALAR_OF_STORED = dict.fromkeys(STORED_DTYPES, "f32") | {
    **dict.fromkeys(("i8", "u8", "i16", "i32"), "i32"),
    "bool": "bool",
    "i64": "i64",
}


@dataclass(frozen=True)
class Source:
    """Where a call finds the array behind a lookup's name."""

    array: Any  # None if it is bound by name
    name: str | None
    dtype: str
    ndim: int
    broadcasts: bool = False  # any index is valid on an axis of size 1
    size_of_axis: int | None = None  # if set, the lookup reads this size instead of the contents
    row_length: int | None = None  # if set, the last axis is compiled in, and calls must keep it
    by_rows: bool = False  # it is read in vectors, so its rows must be contiguous and aligned

    @property
    def label(self) -> str:
        return "a function's table" if self.name is None else f"tables[{self.name!r}]"

    def check_row_length(self, shape: tuple[int, ...]) -> None:
        if self.row_length is not None and tuple(shape[-1:]) != (self.row_length,):
            raise ArgumentError(
                f"{self.label} has shape {list(shape)}, and the kernel was compiled for rows of "
                f"{self.row_length}; give a last axis of that size, or compile for this one"
            )


def stored_dtype(dtype: Any) -> str:
    name = dtype_name(dtype)
    if name not in STORED_DTYPES:
        raise ArgumentError(f"a table cannot hold {name}; use one of {', '.join(STORED_DTYPES)}")
    return name


def source_of(array: Any) -> Source:
    return Source(array, None, stored_dtype(array.dtype), len(array.shape))


@dataclass
class Recording:
    """What the running trace has seen."""

    sources: dict[str, Source] = field(default_factory=dict)  # by their lookups' names
    operations: int = 0
    rounded: str = "bf16"  # the type in which products are taken
    fp8_mma: bool = False  # but those of e4m3 arrays and a softmax's weights are taken in e4m3
    has_matrices: bool = False  # a program's own code is running, and not a mask or a score function
    softmaxes: list[Node] = field(default_factory=list)  # those that the program wrote


_recording: ContextVar[Recording | None] = ContextVar("recording", default=None)
_given: ContextVar[Any] = ContextVar("given", default=None)
current_recording = _recording.get


@contextmanager
def recording(rounded: str = "bf16") -> Iterator[Recording]:
    token = _recording.set(started := Recording(rounded=rounded))
    try:
        yield started
    finally:
        _recording.reset(token)


def running() -> Recording:
    if (found := current_recording()) is None:
        raise trace_error(
            "a traced value or a named table meets an array outside attnc, where neither has contents",
            "to run on real arrays, give attnc.table its array, and write numbers for q_len() and its like",
        )
    return found


def has_matrices() -> bool:
    return (found := current_recording()) is not None and found.has_matrices


@contextmanager
def tables_given(tables: Any) -> Iterator[None]:
    """Tell the traces inside the block of a call's `tables=`, so that they know the lengths of its rows."""
    token = _given.set(tables)
    try:
        yield
    finally:
        _given.reset(token)


def given_shape(tables: Any, name: str | None) -> tuple[int, ...]:
    return tuple(getattr(tables.get(name), "shape", ())) if isinstance(tables, Mapping) else ()


def with_row_length(source: Source, may_wait: bool = False) -> Source:
    """Return the source with the size of its last axis compiled in, or as it is if that `may_wait`."""
    shape = given_shape(_given.get(), source.name) if source.array is None else source.array.shape
    if source.row_length is not None:
        if shape:
            source.check_row_length(shape)
        return source
    if not shape and not may_wait:
        raise unknown_length(source)
    return replace(source, row_length=int(shape[-1])) if shape else source


def unknown_length(source: Source) -> Exception:
    return trace_error(
        f"a whole row of table {source.name!r} is used, and its length is not known",
        "give the size of the last axis, as in attnc.table(name=..., row_length=8)",
    )


def record(source: Source) -> str:
    """Return the name that the running trace's lookups give `source`."""
    sources = running().sources
    for name, known in sources.items():
        if known.array is not source.array or known.name != source.name:
            continue
        lengths = {known.row_length, source.row_length} - {None}
        if (known.dtype, known.ndim) != (source.dtype, source.ndim) or len(lengths) > 1:
            raise trace_error(
                f"table {source.name!r} is declared as both {_declared(known)} and {_declared(source)}",
                "give the two tables different names",
            )
        if (known.size_of_axis, known.broadcasts) == (source.size_of_axis, source.broadcasts):
            length, by_rows = next(iter(lengths), None), known.by_rows or source.by_rows
            sources[name] = replace(known, row_length=length, by_rows=by_rows)
            return name
    name = f"table{len(sources)}"
    sources[name] = source
    return name


def _declared(source: Source) -> str:
    rows = "" if source.row_length is None else f" in rows of {source.row_length}"
    return f"{source.ndim}-d {source.dtype}{rows}"
