"""Traced values: constants, reads of arrays, type promotion and broadcasting."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from attnc.dialects.axes import joint_shape
from attnc.dtypes import ELEMENT_BYTES
from attnc.errors import TraceError, shown

from ..graph import (
    BIT_OPS,
    COMPARISONS,
    FLOAT_OPS,
    KEYS,
    QUERIES,
    SCALAR_DTYPES,
    SHIFT_OPS,
    Node,
    in_order,
    rebuilt,
)
from .lines import current_line, trace_error
from .protocols import Traced
from .sources import SCALAR_OF_STORED, Source, current_recording, record, running, source_of, unknown_length

MOST_OPERATIONS = 4096  # in a kernel, constants aside
_MOST_TRACED = 8 * MOST_OPERATIONS  # with the constants, and with what the result does not use
_RANK = {dtype: rank for rank, dtype in enumerate(SCALAR_DTYPES)}
# On booleans NumPy and PyTorch read these as logic.
_AS_LOGIC = {"add": "or", "max": "or", "mul": "and", "min": "and"}


OPEN = 0  # the columns of a named table's row, until it meets something whose width is known


class Value(Traced):
    """A number for each query, key or column, known only when the kernel runs."""

    __slots__ = ("node", "transposed")

    def __init__(self, node: Node, transposed: bool = False) -> None:
        self.node, self.transposed = node, transposed and 1 not in node.shape

    def _scalar_dtype(self) -> str:
        return self.node.dtype

    def __repr__(self) -> str:
        return f"<traced {self.node.dtype} {describe_shape(self.node.shape, self.transposed)}>"


def make(op: str, args: Iterable[Value], dtype: str, shape: tuple[int, int] = (1, 1), **attrs: Any) -> Value:
    if recorded := current_recording():
        recorded.operations += 1
        if recorded.operations > _MOST_TRACED:
            raise too_long(f"{_MOST_TRACED:,} values, and more follow")
    nodes, transposed = [], False
    for arg in args:
        nodes.append(with_columns(arg, shape[1]).node if arg.node.shape[1] == OPEN else arg.node)
        transposed |= arg.transposed
    return Value(Node(op, tuple(nodes), dtype, shape, attrs, current_line()), transposed)


def too_long(amount: str, line: tuple[str, int] | None = None) -> TraceError:
    return trace_error(
        f"the functions compute {amount}; a kernel's limit is {MOST_OPERATIONS:,} operations",
        "compute the pattern beforehand, and index it: attnc.table(pattern)[q_idx // 64, kv_idx // 64]",
        line,
    )


def describe_shape(shape: tuple[int, int], transposed: bool = False) -> str:
    names = {QUERIES: "queries", KEYS: "keys", OPEN: "columns"}
    return f"[{', '.join(names.get(extent, str(extent)) for extent in shape[:: -1 if transposed else 1])}]"


def broadcast_shape(values: Iterable[Value]) -> tuple[int, int]:
    shapes = {value.node.shape for value in values}
    if len(shapes) == 1:
        return shapes.pop()
    width = max((columns for _, columns in shapes if columns > 1), default=OPEN)
    if joint := joint_shape((rows, width if columns == OPEN else columns) for rows, columns in shapes):
        return joint
    listed = " and ".join(describe_shape(shape) for shape in sorted(shapes - {(1, 1)}))
    remedy = "slice them to one width"
    if {QUERIES, KEYS} <= {extent for shape in shapes for extent in shape}:
        remedy = (
            "what has columns is for queries or for keys: join the two with @, and index keys by at.kv_head; "
            "a sum over the keys has a row for each query, so compute one that keys need before the call"
        )
    raise trace_error(f"shapes {listed} do not broadcast", remedy)


def with_columns(value: Value, columns: int) -> Value:
    """Settle the width of the named tables' rows that `value` is computed from."""
    if value.node.shape[1] != OPEN or columns == OPEN:
        return value

    def settle(node: Node) -> Node:
        if node.op == "row":
            record(readable_by_rows(replace(running().sources[node.attrs["array"]], row_length=columns)))
        return replace(node, shape=(node.shape[0], columns))

    return Value(rebuilt(value.node, settle, stop=lambda node: node.shape[1] != OPEN), value.transposed)


def known_columns(value: Value) -> int:
    if value.node.shape[1] == OPEN:
        row = next(node for node in in_order(value.node) if node.shape[1] == OPEN)
        raise unknown_length(running().sources[row.attrs["array"]])
    return value.node.columns


def column_multiple(stored: str) -> int:
    """Columns come in whole vectors of 16 bytes, and in whole blocks of an MMA's layout."""
    return max(8, 16 // ELEMENT_BYTES[stored])


def readable_by_rows(source: Source) -> Source:
    if (source.row_length or 0) % (multiple := column_multiple(source.dtype)):
        raise trace_error(
            f"rows of {source.row_length} {source.dtype} values cannot be read whole",
            f"pad them to a multiple of {multiple}, or use a wider type",
        )
    return replace(source, by_rows=True)


def _nearest_f32(number: float) -> float:
    try:
        return float(struct.unpack("f", struct.pack("f", number))[0])
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def constant(number: float, dtype: str | None = None) -> Value:
    if dtype is None:
        dtype = "bool" if isinstance(number, bool) else "f32" if isinstance(number, float) else "i32"
        if dtype == "i32" and not -(2**31) <= number < 2**31:
            dtype = "i64"
    if dtype in ("i32", "i64"):
        half = 2 ** (int(dtype[1:]) - 1)
        if not -half <= number < half:
            raise trace_error(f"{number} does not fit in {dtype}", "write it as a float")
    value = _nearest_f32(number) if dtype == "f32" else bool(number) if dtype == "bool" else int(number)
    return make("constant", (), dtype, value=value)


def constant_of(value: Value) -> Any:
    """Return the number that `value` is known to be, or None."""
    return value.node.attrs["value"] if value.node.op == "constant" else None


def as_value(thing: Any) -> Value:
    if type(thing) is Value:
        return thing
    if isinstance(thing, (int, float)):
        return constant(thing)
    if hasattr(type(thing), "_as_number"):  # a table or a row
        number: Value = thing._as_number()
        return number
    if type(thing).__module__.partition(".")[0] in ("numpy", "ml_dtypes") and getattr(thing, "ndim", 1) == 0:
        return constant(thing.item())
    if not is_array(thing):
        raise trace_error(
            f"{shown(thing)} is used as a number",
            "use numbers, traced values and indexed tables; return the result",
        )
    is_single = all(size == 1 for size in thing.shape)
    return read(source_of(thing), (constant(0),) * len(thing.shape) if is_single else ())


def is_array(thing: Any) -> bool:
    return hasattr(type(thing), "shape") and hasattr(thing, "dtype")


def lookup(array: str, stored: str, indices: tuple[Value, ...]) -> Value:
    shape = broadcast_shape(indices) if indices else (1, 1)
    return make("lookup", indices, SCALAR_OF_STORED[stored], shape, array=array, stored=stored)


def read(source: Source, indices: tuple[Value, ...]) -> Value:
    name = record(source)
    if len(indices) != source.ndim:
        raise trace_error(
            f"an array with {source.ndim} axes is used with {len(indices)} indices",
            "give one index for each axis, or reduce the last with .any(-1), .all(-1), .sum(-1) or dot",
        )
    return lookup(name, source.dtype, indices)


def cast(thing: Any, dtype: str) -> Value:
    value = as_value(thing)
    if value.node.dtype == dtype:
        return value
    if value.node.op == "constant":
        return constant(constant_of(value), dtype)
    if dtype == "bool":
        return apply("ne", value, 0)
    return make("cast", (value,), dtype, value.node.shape)


def common_dtype(values: Iterable[Value]) -> str:
    return max([value.node.dtype for value in values], key=_RANK.__getitem__)


def apply(op: str, *things: Any) -> Value:
    """Trace one of the graph's elementwise ops, promoting its arguments to one type."""
    values = [as_value(thing) for thing in things]
    dtype, shape = common_dtype(values), broadcast_shape(values)
    if dtype == "bool":
        op = _AS_LOGIC.get(op, op)
    if op in FLOAT_OPS:
        dtype = "f32"
    elif dtype == "f32" and (op in BIT_OPS or op in SHIFT_OPS):
        raise trace_error(
            f"bitwise `{op}` needs booleans or integers, and got a float",
            "put comparisons in parentheses, as in (a < b) & (c < d), or convert with .int()",
        )
    elif dtype == "bool" and op not in BIT_OPS:
        dtype = "i32"
    if dtype == "bool" and op in ("and", "or"):
        for value, other in (values, values[::-1]):
            if constant_of(value) is (op == "and"):
                return other
    if op in ("floordiv", "mod") and dtype != "f32" and constant_of(values[1]) == 0:
        raise trace_error("integer division by zero", "divide by a number that is not 0")
    return make(op, [cast(value, dtype) for value in values], "bool" if op in COMPARISONS else dtype, shape)


def where(condition: Any, chosen: Any, other: Any) -> Value:
    """Return `chosen` where `condition` holds, and `other` elsewhere."""
    test, branches = cast(condition, "bool"), [as_value(chosen), as_value(other)]
    dtype, shape = common_dtype(branches), broadcast_shape([test, *branches])
    branches = [cast(branch, dtype) for branch in branches]
    if constant_of(test) is True and branches[0].node.shape == shape:
        return branches[0]
    return make("where", (test, *branches), dtype, shape)
