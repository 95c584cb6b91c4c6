"""Arrays that traced functions index."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from dataclasses import replace
from numbers import Number
from typing import Any

from attnc.errors import ArgumentError, shown

from .lines import trace_error
from .protocols import Operators, Traced, call
from .rows import Indexable
from .sources import SCALAR_OF_STORED, Source, current_recording, record, stored_dtype
from .value import Value, is_array, lookup


class Table(Indexable, Operators):
    """An array for mask and score functions to index: given now, or by name at each call.

    Outside a trace it stands for its array, so that the same function also runs on real positions.
    """

    def __init__(
        self,
        array: Any = None,
        *,
        name: str | None = None,
        dtype: Any = None,
        ndim: int | None = None,
        row_length: int | None = None,
    ) -> None:
        if array is not None:
            if not (name is None and dtype is None and ndim is None and row_length is None):
                raise ArgumentError(
                    "table got both an array and name=, dtype=, ndim= or row_length=; give one or the other"
                )
            array = _as_array(array)
            dtype, ndim = array.dtype, len(array.shape)
        elif not (isinstance(name, str) and name and dtype is not None and type(ndim) is int and ndim >= 0):
            raise ArgumentError(
                f"table got name={shown(name)}, dtype={shown(dtype)}, ndim={shown(ndim)}; "
                "give an array, or a name, a dtype and a rank that is at least 0"
            )
        elif row_length is not None and not (ndim and type(row_length) is int and 0 < row_length < 2**31):
            raise ArgumentError(
                f"table got row_length={shown(row_length)} and ndim={ndim}; "
                f"give the size of its last axis, from 1 to {2**31 - 1}"
            )
        assert ndim is not None
        self._array, self._name, self._dtype, self.ndim = array, name, stored_dtype(dtype), ndim
        self._row_length, self._broadcasts = row_length, False

    def _place(self) -> tuple[Source, tuple[Value, ...]]:
        source = Source(
            self._array, self._name, self._dtype, self.ndim, self._broadcasts, None, self._row_length
        )
        return source, ()

    def _is_real(self) -> bool:
        return current_recording() is None and self._array is not None

    @property
    def shape(self) -> tuple[Any, ...]:
        """The sizes, as traced values: the kernel reads them when it runs."""
        if self._is_real():
            return tuple(self._array.shape)
        sizes = (replace(self._place()[0], size_of_axis=axis, row_length=None) for axis in range(self.ndim))
        return tuple(lookup(record(size), "i32", ()) for size in sizes)

    def __getitem__(self, index: Any) -> Any:
        if not self._is_real():
            return call("getitem", self, index)
        return _beside(self._array, index if isinstance(index, tuple) else (index,))[index]

    def _operate(self, name: str, operands: tuple[Any, ...]) -> Any:
        is_tracing = current_recording() is not None
        for other in operands:
            is_number = isinstance(other, (Number, Traced)) or is_array(other)
            is_same_kind = isinstance(other, Table) and (
                is_tracing or other is self or name not in ("eq", "ne")
            )
            if not (is_number or is_same_kind):
                return NotImplemented
        if not self._is_real():
            return call(name, *operands)
        return getattr(operator, f"__{name}__")(*real_arrays(operands))

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if self._is_real():
            return getattr(ufunc, method)(*real_arrays(args), **kwargs)
        return call(ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}", *args, **kwargs)

    def __hash__(self) -> int:
        is_number = self.ndim == 0 and current_recording() is not None
        return hash(self._as_number()) if is_number else id(self)

    def __bool__(self) -> bool:
        if current_recording() is None:
            return True
        raise trace_error(
            "a table's contents are read when the kernel runs, so it has no truth value",
            "write where(table[i], a, b), or `table is not None`",
        )

    def __iter__(self) -> Any:
        raise trace_error(
            "a table's size is not known while tracing, so it has no length and cannot be iterated",
            "index it; table.shape has its sizes, as traced values",
        )

    def __repr__(self) -> str:
        return f"<a {self.ndim}-d table of {self._dtype}>"


def real_arrays(things: tuple[Any, ...]) -> list[Any]:
    return [_beside(thing._array, things) if isinstance(thing, Table) else thing for thing in things]


def _beside(array: Any, others: tuple[Any, ...]) -> Any:
    """Return `array` as a tensor if it meets one, as NumPy and PyTorch do not mix."""
    if torch := sys.modules.get("torch"):
        for other in others:
            if isinstance(other, torch.Tensor) and not isinstance(array, torch.Tensor):
                return torch.tensor(array, device=other.device)
    return array


def table(
    array: Any = None,
    *,
    name: str | None = None,
    dtype: Any = None,
    ndim: int | None = None,
    row_length: int | None = None,
) -> Table:
    """Wrap `array` for mask and score functions to index, or declare one that `tables=` binds by name."""
    if isinstance(array, Table) and name is None and dtype is None and ndim is None and row_length is None:
        return array
    return Table(array, name=name, dtype=dtype, ndim=ndim, row_length=row_length)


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
