"""Arrays that traced functions index. Only an array's type and rank are compiled in."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from attnc.dtypes import dtype_name
from attnc.errors import ArgumentError, shown

from ..graph import STORED_DTYPES
from .lines import trace_error
from .value import Value, as_value, broadcast_shape, cast, constant, make

SCALAR_OF_STORED = dict.fromkeys(STORED_DTYPES, "f32") | {
    **dict.fromkeys(("i8", "u8", "i16", "i32"), "i32"),
    "bool": "bool",
    "i64": "i64",
}


class Table:
    """An array for mask and score functions to index: given now, or by name at each call."""

    def __init__(
        self, array: Any = None, *, name: str | None = None, dtype: Any = None, ndim: int | None = None
    ) -> None:
        if array is not None:
            if not (name is None and dtype is None and ndim is None):
                raise ArgumentError(
                    "table got both an array and name=, dtype= or ndim=; give one or the other"
                )
            array = _as_array(array)
            dtype, ndim = array.dtype, len(array.shape)
        elif not (isinstance(name, str) and name and dtype is not None and type(ndim) is int and ndim >= 0):
            raise ArgumentError(
                f"table got name={shown(name)}, dtype={shown(dtype)}, ndim={shown(ndim)}; "
                "give an array, or a name, a dtype and a rank that is at least 0"
            )
        assert ndim is not None
        self._array, self._name, self._dtype, self.ndim = array, name, dtype_name(dtype), ndim
        self._broadcasts = False
        if self._dtype not in STORED_DTYPES:
            raise ArgumentError(f"a table cannot hold {self._dtype}; use one of {', '.join(STORED_DTYPES)}")

    @property
    def shape(self) -> tuple[Any, ...]:
        """The sizes, as traced values: the kernel reads them when it runs."""
        if recorded_sources.get(None) is None and self._array is not None:
            return tuple(self._array.shape)
        return tuple(lookup(_record(self, axis), "i32", ()) for axis in range(self.ndim))

    def __getitem__(self, index: Any) -> Any:
        if recorded_sources.get(None) is None and self._array is not None:
            return self._array[index]  # so that the same function also runs eagerly
        return _Row(self, ())[index]

    def __iter__(self) -> Any:
        raise trace_error("a table's size is not known while tracing, so it cannot be iterated", "index it")


@dataclass(frozen=True)
class Source:
    """Where a call finds the array behind a lookup's name."""

    array: Any  # None if it is bound by name
    name: str | None
    dtype: str
    ndim: int
    broadcasts: bool  # any index is valid on an axis of size 1
    size_of_axis: int | None  # if set, the lookup reads this size instead of the contents

    @property
    def label(self) -> str:
        return "a function's table" if self.name is None else f"tables[{self.name!r}]"


# The arrays that the running trace has read, by their lookups' names.
recorded_sources: ContextVar[dict[str, Source]] = ContextVar("recorded_sources")


def table(array: Any = None, *, name: str | None = None, dtype: Any = None, ndim: int | None = None) -> Table:
    """Wrap `array` for mask and score functions to index, or declare one that `tables=` binds by name."""
    if isinstance(array, Table) and name is None and dtype is None and ndim is None:
        return array
    return Table(array, name=name, dtype=dtype, ndim=ndim)


def broadcasting(array: Any) -> Table:
    """Return a table whose axes of size 1 accept any index."""
    copy = Table.__new__(Table)
    copy.__dict__.update(table(array).__dict__, _broadcasts=True)
    return copy


def per_sequence(what: str, array: Any, axes: tuple[str, ...], integers: bool = False) -> Callable[..., Any]:
    """Return `read(b, *indices)` for an array with `axes`, and perhaps a batch axis before them."""
    source = table(array)
    if source.ndim not in (len(axes), len(axes) + 1) or (
        integers and SCALAR_OF_STORED[source._dtype] == "f32"
    ):
        raise ArgumentError(
            f"{what} is a {source.ndim}-d array of {source._dtype}; "
            f"give {'integers' if integers else 'numbers'} "
            f"of shape [{', '.join(axes)}] or [{', '.join(('batch', *axes))}]"
        )
    return lambda b, *indices: source[(b, *indices) if source.ndim > len(axes) else indices]


def _as_array(array: Any) -> Any:
    if isinstance(array, (list, tuple, range, int, float)):
        import numpy as np

        try:
            return np.asarray(array)
        except ValueError as error:
            raise ArgumentError(f"table got a list that is not rectangular: {error}") from None
    if not (hasattr(array, "dtype") and hasattr(array, "shape")):
        raise ArgumentError(f"table got a {type(array).__name__}; give a NumPy, PyTorch, JAX or CuPy array")
    return array


def _record(table: Table, size_of_axis: int | None = None) -> str:
    sources = recorded_sources.get(None)
    if sources is None:
        raise trace_error("a named table has no contents yet", "index it inside a mask or score function")
    for name, known in sources.items():
        if known.array is table._array and known.name == table._name:
            if (known.dtype, known.ndim) != (table._dtype, table.ndim):
                raise trace_error(
                    f"table {table._name!r} is declared as both {known.ndim}-d {known.dtype} "
                    f"and {table.ndim}-d {table._dtype}",
                    "give the two tables different names",
                )
            if (known.size_of_axis, known.broadcasts) == (size_of_axis, table._broadcasts):
                return name
    name = f"table{len(sources)}"
    sources[name] = Source(
        table._array, table._name, table._dtype, table.ndim, table._broadcasts, size_of_axis
    )
    return name


def lookup(array: str, stored: str, indices: tuple[Value, ...]) -> Value:
    shape = broadcast_shape(indices)
    return make("lookup", indices, SCALAR_OF_STORED[stored], shape, array=array, stored=stored)


def _as_index(thing: Any) -> Value:
    if thing is None or thing is Ellipsis or isinstance(thing, slice):
        raise trace_error(f"a table cannot be indexed by {shown(thing)}", "give one integer for each axis")
    index = as_value(thing)
    if index.node.dtype == "f32":
        raise trace_error("a table cannot be indexed by a float", "divide with //, or convert with .int()")
    return cast(index, "i32") if index.node.dtype == "bool" else index


class _Row:
    """A table with some of its leading indices given, as in the first half of `t[b][q]`."""

    def __init__(self, table: Table, indices: tuple[Value, ...]) -> None:
        self.table, self.indices = table, indices

    def __getitem__(self, index: Any) -> Any:
        indices = (*self.indices, *map(_as_index, index if isinstance(index, tuple) else (index,)))
        if len(indices) > self.table.ndim:
            raise _wrong_index_count(self.table, len(indices))
        if len(indices) < self.table.ndim:
            return _Row(self.table, indices)
        return lookup(_record(self.table), self.table._dtype, indices)

    def _incomplete(self, *_: Any) -> Any:
        raise _wrong_index_count(self.table, len(self.indices))

    # Without these, comparing two rows would quietly give False, and iterating would never end.
    __eq__ = __ne__ = __bool__ = __iter__ = _incomplete


def _wrong_index_count(table: Table, count: int) -> Exception:
    return trace_error(
        f"an array with {table.ndim} axes is used with {count} indices", "give one index for each axis"
    )


def scalar_from(thing: Any) -> Value:
    """Trace something that is neither a traced value nor a Python number."""
    if isinstance(thing, _Row):
        raise _wrong_index_count(thing.table, len(thing.indices))
    if type(thing).__module__.partition(".")[0] in ("numpy", "ml_dtypes") and getattr(thing, "ndim", 1) == 0:
        return constant(thing.item())
    if not (isinstance(thing, Table) or hasattr(type(thing), "shape")):
        raise trace_error(
            f"{shown(thing)} is used as a number",
            "use numbers, traced values and indexed tables; return the result",
        )
    source = table(thing)
    if source.ndim and (isinstance(thing, Table) or set(thing.shape) != {1}):
        raise _wrong_index_count(source, 0)
    return lookup(_record(source), source._dtype, (constant(0),) * source.ndim)
