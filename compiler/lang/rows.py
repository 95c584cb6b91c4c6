"""A table's last axis.

In a mask or score function it is short, and has a traced value for each entry. In a program it is a row of
columns, unless it meets both queries and keys, or its length is odd.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import reduce
from typing import Any

from attnc.dialects.axes import joint_shape, shape_over
from attnc.errors import shown

from ..graph import KEYS, QUERIES, Node, in_order, rebuilt
from .lines import trace_error
from .protocols import Traced
from .sources import SCALAR_OF_STORED, Source, has_matrices, record, source_of, with_row_length
from .value import (
    OPEN,
    Value,
    apply,
    as_value,
    cast,
    column_multiple,
    constant,
    is_array,
    known_columns,
    make,
    read,
    readable_by_rows,
)

LONGEST_ROW = 128


class Indexable:
    """A table with none, or only some, of its indices given."""

    __slots__ = ()

    def _place(self) -> tuple[Source, tuple[Value, ...]]:
        raise NotImplementedError

    def _as_number(self) -> Value:
        return read(*self._place())


class PartlyIndexed(Indexable, Traced):
    """The first half of `t[b][q]`. With one axis left, anything but another index reads it as a row."""

    __slots__ = ("_indices", "_source")

    def __init__(self, source: Source, indices: tuple[Value, ...]) -> None:
        self._source, self._indices = source, indices

    def _place(self) -> tuple[Source, tuple[Value, ...]]:
        return self._source, self._indices

    def _scalar_dtype(self) -> str:
        return SCALAR_OF_STORED[self._source.dtype]

    def __repr__(self) -> str:
        return f"<a table with {len(self._indices)} of its {self._source.ndim} indices>"


class ShortRow(Traced):
    """A row of one entry broadcasts, and counts as a number."""

    __slots__ = ("_entries",)

    def __init__(self, entries: Iterable[Value]) -> None:
        self._entries = tuple(entries)

    def _as_number(self) -> Value:
        if len(self._entries) != 1:
            raise trace_error(
                f"a row of {len(self._entries)} values is used as one number",
                "give one index for each axis, or reduce the last with .any(-1), .all(-1), .sum(-1) or dot",
            )
        return self._entries[0]

    def _scalar_dtype(self) -> str:
        return self._entries[0].node.dtype if self._entries else "f32"

    def __repr__(self) -> str:
        return f"<a row of {len(self._entries)} traced values>"


def is_row(thing: Any) -> bool:
    kind = type(thing)
    if kind is Value or kind is int or kind is float:
        return False
    if isinstance(thing, Indexable):
        source, indices = thing._place()
        return source.ndim == len(indices) + 1
    return kind is ShortRow or (is_array(thing) and len(thing.shape) == 1 and thing.shape[0] != 1)


def _has_last_axis(thing: Any) -> bool:
    return thing.node.columns != 1 if type(thing) is Value else is_row(thing)


def entries_of(thing: Any, part: slice = slice(None)) -> tuple[Value, ...]:
    if type(thing) is ShortRow:
        return thing._entries[part]
    if type(thing) is Value and is_from_tables(thing):
        return tuple(_column(thing, column) for column in range(_short(known_columns(thing)))[part])
    if isinstance(thing, Indexable):
        source, indices = thing._place()
    elif is_array(thing) and len(thing.shape) == 1:
        source, indices = source_of(thing), ()
    else:
        raise trace_error(
            f"{shown(thing)} has no axis to reduce",
            "reduce a table's last axis, as in attnc.table(array)[q_idx].sum(-1); "
            "compare two numbers with minimum or maximum",
        )
    if source.ndim != len(indices) + 1:
        raise trace_error(
            f"an array with {source.ndim} axes is used with {len(indices)} indices",
            "index every axis but the last, which is the only one that can be reduced or sliced",
        )
    source = with_row_length(source)
    columns = range(source.row_length or 0)[part]
    _short(len(columns))
    record(source)  # even an empty row's length is compiled in
    return tuple([read(source, (*indices, constant(column))) for column in columns])


def _short(length: int) -> int:
    if length > LONGEST_ROW:
        raise trace_error(
            f"a row of {length} values is used whole, and the limit is {LONGEST_ROW}",
            "give one index for each axis, or compute the result beforehand and index a table of it",
        )
    return length


def _has_no_columns(node: Node) -> bool:
    return node.columns == 1


def is_from_tables(value: Value) -> bool:
    """Whether it has columns, each of which is computed from the same column of some tables."""
    nodes = [node for node in in_order(value.node, stop=_has_no_columns) if node.columns != 1]
    return bool(nodes) and not any(node.op in ("operand", "mix", "slice", "concat") for node in nodes)


def _column(value: Value, column: int) -> Value:
    def pick(node: Node) -> Node:
        if node.op == "row":
            node = replace(node, op="lookup", args=(*node.args, constant(column).node))
        return replace(node, shape=shape_over(node.shape))

    return Value(rebuilt(value.node, pick, stop=_has_no_columns))


def as_columns(thing: Any) -> Any:
    """Return a table's row as a value with columns, if it can be read so, and anything else as it is."""
    if type(thing) is ShortRow:
        return thing._entries[0] if len(thing._entries) == 1 else thing
    if not is_row(thing):
        return thing
    source, indices = thing._place() if isinstance(thing, Indexable) else (source_of(thing), ())
    source = with_row_length(source, may_wait=True)
    shape = joint_shape([(1, source.row_length or OPEN), *(index.node.shape for index in indices)])
    if shape is None or source.row_length == 0 or (source.row_length or 0) % column_multiple(source.dtype):
        return read(source, (*indices, constant(0))) if source.row_length == 1 else thing
    name = record(readable_by_rows(source) if source.row_length else source)
    return make("row", indices, SCALAR_OF_STORED[source.dtype], shape, array=name, stored=source.dtype)


def _in_a_program(things: dict[Any, Any]) -> dict[Any, Any]:
    """Give the arguments of an elementwise function columns where they can all have them, else short rows."""
    extents = set()
    for thing in things.values():
        parts = (
            thing._place()[1]
            if isinstance(thing, Indexable)
            else thing._entries
            if type(thing) is ShortRow
            else (thing,)
        )
        extents |= {extent for part in parts if type(part) is Value for extent in part.node.shape}
    if not extents >= {QUERIES, KEYS}:
        things = {key: as_columns(thing) for key, thing in things.items()}
        if not any(map(is_row, things.values())):
            return things
    wide = {key: thing for key, thing in things.items() if type(thing) is Value and thing.node.columns != 1}
    if any(map(is_row, things.values())) and not all(map(is_from_tables, wide.values())):
        raise trace_error(
            "this row of a table cannot meet the columns of q, k or v",
            "give it their width, index it by queries or by keys, and keep its rows to multiples of 16 bytes",
        )
    return things | {key: ShortRow(entries_of(thing)) for key, thing in wide.items() if is_from_tables(thing)}


def over_rows(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let an elementwise function take rows too."""

    def mapped(*args: Any, **kwargs: Any) -> Any:
        if not any(map(_has_last_axis, (*args, *kwargs.values()))):
            return function(*args, **kwargs)
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        given = _in_a_program(given) if has_matrices() else given
        rows = {key: entries_of(thing) for key, thing in given.items() if is_row(thing)}
        if not rows:
            return function(*[given.pop(position) for position in range(len(args))], **given)
        lengths = sorted({len(row) for row in rows.values()} - {1}) or [1]
        if len(lengths) > 1:
            raise trace_error(
                f"rows of {lengths[0]} and {lengths[1]} values do not broadcast", "slice them to one length"
            )
        results = []
        for column in range(lengths[0]):
            here = given | {key: row[column % len(row)] for key, row in rows.items()}
            results.append(function(*[here.pop(position) for position in range(len(args))], **here))
        return ShortRow(results)

    return mapped


def _check_axis(axis: Any) -> None:
    axes = axis if isinstance(axis, (tuple, list)) else (axis,)
    if len(axes) != 1 or not (axes[0] is None or (type(axes[0]) is int and axes[0] in (0, -1))):
        raise trace_error(f"a row has one axis, and no axis {shown(axis)}", "give -1")


def reduction(combine: Callable[[tuple[Value, ...]], Value]) -> Callable[..., Any]:
    """Give `combine` both NumPy's and PyTorch's keywords."""

    def reduced(
        row: Any, axis: Any = None, keepdim: bool = False, *, dim: Any = None, keepdims: bool = False
    ) -> Any:
        entries = entries_of(row)
        _check_axis(axis if dim is None else dim)
        return ShortRow([combine(entries)]) if keepdim or keepdims else combine(entries)

    return reduced


def fold(op: str, values: Iterable[Value], empty: Any = None) -> Value:
    values = list(values)
    if not values and empty is None:
        raise trace_error(f"an empty row has no {op}", "give the table at least one column")
    return reduce(lambda a, b: apply(op, a, b), values) if values else constant(empty)


def any_of(entries: tuple[Value, ...]) -> Value:
    return fold("or", [cast(entry, "bool") for entry in entries], False)


def all_of(entries: tuple[Value, ...]) -> Value:
    return fold("and", [cast(entry, "bool") for entry in entries], True)


def total(entries: tuple[Value, ...]) -> Value:
    return fold("add", [cast(entry, "i32") if entry.node.dtype == "bool" else entry for entry in entries], 0)


def dot(a: Any, b: Any) -> Value:
    left, right = entries_of(a), entries_of(b)
    if len(left) != len(right):
        raise trace_error(
            f"rows of {len(left)} and {len(right)} values have no dot product", "slice them to one length"
        )
    return fold("add", [apply("mul", x, y) for x, y in zip(left, right, strict=True)], 0)


def isin(element: Any, test_elements: Any, *, assume_unique: bool = False, invert: bool = False) -> Any:
    if isinstance(test_elements, (set, frozenset)):
        test_elements = sorted(test_elements)
    if isinstance(test_elements, (list, tuple, range)):
        members = tuple(map(as_value, test_elements))
    else:
        members = entries_of(test_elements) if is_row(test_elements) else (as_value(test_elements),)
    found = over_rows(lambda x: any_of(tuple([apply("eq", x, member) for member in members])))(element)
    return ~found if invert else found


def unsqueeze(x: Any, axis: Any = -1, *, dim: Any = None) -> ShortRow:
    """`x[..., None]`, which a function needs to run on whole arrays of positions too."""
    _check_axis(axis if dim is None else dim)
    if is_row(x):
        raise trace_error("a row cannot get a second axis", "reduce it first, as in row.sum(-1)")
    return ShortRow([as_value(x)])


def squeeze(x: Any, axis: Any = None, *, dim: Any = None) -> Any:
    _check_axis(axis if dim is None else dim)
    entries = entries_of(x) if is_row(x) else (as_value(x),)
    return entries[0] if len(entries) == 1 else ShortRow(entries)


def subscript(thing: Any, index: Any) -> Any:
    """Return `thing[index]`, for a table, an array, a row or a value."""
    parts = index if isinstance(index, tuple) else (index,)
    if type(thing) is Value or type(thing) is ShortRow:
        return _subscript_computed(thing, [part for part in parts if part is not Ellipsis])
    source, indices = thing._place() if isinstance(thing, Indexable) else (source_of(thing), ())
    if parts and parts[-1] is Ellipsis:
        parts = parts[:-1]
    if len(parts) == 2 and parts[0] is Ellipsis and source.ndim == len(indices) + 1:
        parts = parts[1:]
    if parts and isinstance(parts[-1], slice) and len(indices) + len(parts) == source.ndim:
        row = PartlyIndexed(source, (*indices, *map(_as_index, parts[:-1])))
        return ShortRow(entries_of(row, parts[-1]))
    if len(indices) + len(parts) < source.ndim:
        return PartlyIndexed(source, (*indices, *map(_as_index, parts)))
    return over_rows(lambda *last: read(source, (*indices, *map(_as_index, last))))(*parts)


def _subscript_computed(thing: Value | ShortRow, parts: list[Any]) -> Any:
    if not parts:
        return thing
    if len(parts) == 1 and parts[0] is None:
        return unsqueeze(thing)
    if type(thing) is ShortRow and len(parts) == 1 and not isinstance(parts[0], Traced):
        chosen = thing._entries[parts[0]]
        return ShortRow(chosen) if isinstance(chosen, tuple) else chosen
    raise trace_error(
        f"{thing!r} cannot be indexed by {', '.join(map(shown, parts))}",
        "index the table first, and compute on what that gives",
    )


def _as_index(thing: Any) -> Value:
    if thing is None or thing is Ellipsis or isinstance(thing, slice):
        raise trace_error(
            f"a table cannot be indexed by {shown(thing)}",
            "give one integer for each axis; the last may be sliced",
        )
    index = as_value(thing)
    if index.node.columns != 1:
        raise trace_error("a table cannot be indexed by a row of columns", "index it by positions")
    if index.node.dtype == "f32":
        raise trace_error("a table cannot be indexed by a float", "divide with //, or convert with .int()")
    return cast(index, "i32") if index.node.dtype == "bool" else index
