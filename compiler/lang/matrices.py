"""What only a program can do: products, softmax, reductions, and cutting and joining columns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from attnc.dialects.axes import shape_over
from attnc.errors import shown

from ..graph import KEYS, QUERIES, Node, in_order, unsliced
from . import functions, rows, streaming
from .lines import trace_error
from .sources import has_matrices, running
from .value import (
    Value,
    apply,
    as_value,
    cast,
    common_dtype,
    constant,
    describe_shape,
    known_columns,
    make,
    where,
    with_columns,
)

COLUMN_MULTIPLE = 8  # one block of an MMA's layout, so that cutting there moves nothing between threads
# An MMA reads a slice where it lies if it starts at a multiple of these. Any other is copied first.
CONTRACTED_MULTIPLE, MIXED_MULTIPLE = 16, 64
LONGEST_UNROLLED = 32  # a table's row up to this long is reduced entry by entry, so that masks can use it


def _matrix(thing: Any) -> Value:
    if not has_matrices():
        raise trace_error("a mask or score function sees one score at a time", "write a program instead")
    return as_value(rows.as_columns(thing))


def _upright(value: Value, doing: str) -> Value:
    if value.transposed:
        raise trace_error(f"a transposed matrix cannot be {doing}", "transpose it last, as in q @ x.T")
    return value


def transpose(thing: Any) -> Value:
    value = _matrix(thing)
    return Value(value.node, not value.transposed)


def shape(thing: Any) -> tuple[Any, ...]:
    value = _matrix(thing)
    known_columns(value)
    lengths = {QUERIES: functions.q_len, KEYS: functions.kv_len}
    sizes = [lengths[extent]() if extent in lengths else extent for extent in value.node.shape]
    return tuple(reversed(sizes) if value.transposed else sizes)


def subscript(thing: Any, index: Any) -> Any:
    parts = index if isinstance(index, tuple) else (index,)
    if not (parts and isinstance(parts[-1], slice)) and type(thing) is not Value:
        return rows.subscript(thing, index)
    if type(thing) is Value:
        if all(
            part is None or part is Ellipsis or (type(part) is slice and part == slice(None))
            for part in parts
        ):
            return thing  # axes are named, so none has to be added to broadcast
        if rows.is_from_tables(thing) and type(parts[-1]) is int:
            return rows.entries_of(thing)[parts[-1]]
        return _sliced(thing, parts)
    leading = tuple(part for part in parts[:-1] if part is not Ellipsis)
    if leading and type(leading[0]) is slice and rows.is_row(thing):  # as in table[at.query][:, :64]
        leading = leading[1:]
    row = rows.subscript(thing, leading) if leading else thing
    whole = rows.as_columns(row) if rows.is_row(row) and type(row) is not rows.ShortRow else None
    if type(whole) is Value and whole.node.columns != 1:
        if parts[-1] == slice(None):
            return whole
        if _is_aligned(*parts[-1].indices(known_columns(whole))):
            return _sliced(whole, (Ellipsis, parts[-1]))
    return rows.subscript(thing, (*leading, parts[-1]))


def _is_aligned(start: int, stop: int, step: int) -> bool:
    return step == 1 and stop > start and not (start % COLUMN_MULTIPLE or stop % COLUMN_MULTIPLE)


def _sliced(value: Value, parts: tuple[Any, ...]) -> Value:
    is_by_columns = isinstance(parts[-1], slice) and (
        len(parts) == 2 and (parts[0] is Ellipsis or (type(parts[0]) is slice and parts[0] == slice(None)))
    )
    if not is_by_columns or value.node.columns == 1:
        raise trace_error(
            f"{value!r} can be sliced only by columns", "write x[:, start:stop], on what has them"
        )
    start, stop, step = parts[1].indices(known_columns(_upright(value, "sliced")))
    if not _is_aligned(start, stop, step):
        raise trace_error(
            f"columns {start}:{stop}:{step} of {value!r} cannot be taken",
            f"take adjacent columns, from and to multiples of {COLUMN_MULTIPLE}; to rotate pairs of columns, "
            "reorder them into two halves",
        )
    if stop - start == value.node.columns:
        return value
    whole, first = unsliced(value.node)
    return make("slice", [Value(whole)], whole.dtype, (whole.shape[0], stop - start), start=first + start)


def concat(tensors: Sequence[Any], axis: int = -1, *, dim: int | None = None) -> Value:
    if not isinstance(tensors, (list, tuple)) or not tensors or (axis if dim is None else dim) not in (-1, 1):
        raise trace_error("concat takes a list of matrices, and joins their columns", "write concat([a, b])")
    parts = [_upright(_matrix(each), "joined") for each in tensors]
    if narrow := [part for part in parts if known_columns(part) == 1]:
        raise trace_error(f"{narrow[0]!r} has no columns to join", "return it as an output of its own")
    extents = {part.node.shape[0] for part in parts}
    if extents >= {QUERIES, KEYS}:
        raise trace_error("concat got rows of queries and rows of keys", "join matrices with the same rows")
    dtype, columns = common_dtype(parts), sum(part.node.columns for part in parts)
    return make("concat", [cast(part, dtype) for part in parts], dtype, shape_over(extents, columns))


def _factored(value: Value, may_have: int | None) -> tuple[Value, list[tuple[str, Value]]]:
    """Split an array from what it is only multiplied or divided by, so that an MMA reads it as it lies."""
    (node, start), factors = unsliced(value.node), []

    def is_factor(factor: Node) -> bool:
        allowed = set(factor.shape) <= {1, may_have}
        return allowed and not any(each.op in ("operand", "row") for each in in_order(factor))

    def is_stored(node: Node) -> bool:
        """An array, or one times its block scales."""
        return all(map(is_stored, node.args)) if node.op == "mul" else node.op in ("operand", "constant")

    while node.op in ("mul", "div") and (
        is_factor(node.args[1]) or (node.op == "mul" and is_factor(node.args[0]))
    ):
        inner, factor = node.args if is_factor(node.args[1]) else node.args[::-1]
        factors.append((node.op, Value(factor)))
        node, further = unsliced(inner)
        start += further
    if not (is_stored(node) and factors):
        return Value(value.node), []
    return _sliced(Value(node), (Ellipsis, slice(start, start + value.node.columns))), factors[::-1]


def _placed(value: Value, start_multiple: int, end_multiple: int) -> Value:
    whole, start = unsliced(value.node)
    end = start + value.node.columns
    if start % start_multiple or (end % end_multiple and end != whole.columns):
        return make("concat", [value], "f32", value.node.shape)
    return value


def _suits_fp8(value: Value, start_multiple: int, end_multiple: int) -> bool:
    whole = unsliced(value.node)[0]
    is_e4m3 = whole.op == "operand" and whole.attrs["stored"] == "e4m3"
    return running().fp8_mma and is_e4m3 and _placed(value, start_multiple, end_multiple) is value


def _scaled(product: Value, factors: list[tuple[str, Value]]) -> Value:
    for op, factor in factors:
        product = apply(op, product, factor)
    return product


def product(left: Any, right: Any) -> Value:
    if any(type(each) is not Value and getattr(each, "ndim", 0) > 1 for each in (left, right)):
        raise trace_error(
            "a program cannot multiply by a whole table",
            "project the arrays before the call, or the output after it",
        )
    a, b = (cast(_matrix(each), "f32") for each in (left, right))
    if b.node.shape[0] == KEYS and not (a.transposed or b.transposed) and a.node.shape[1] == KEYS:
        return mix(a, b)
    if (
        {a.node.shape[0], b.node.shape[0]} != {QUERIES, KEYS}
        or 1 in (a.node.columns, b.node.columns)
        or (a.transposed or not b.transposed)
    ):
        raise trace_error(
            f"cannot multiply {a!r} by {b!r}",
            "write q @ k.T, or weights @ v; for a product with one row, (x * w).sum(-1, keepdims=True)",
        )
    a = with_columns(a, b.node.columns)
    b = with_columns(b, known_columns(a))
    if a.node.columns != b.node.columns:
        raise trace_error(f"cannot multiply {a!r} by {b!r}", "slice them to one depth")
    queries, keys = (a, b) if a.node.shape[0] == QUERIES else (b, a)
    streaming.require_early(queries, "the left side of q @ k.T")
    (queries, by_query), (keys, by_key) = _factored(queries, QUERIES), _factored(keys, None)
    sides = [_placed(side, CONTRACTED_MULTIPLE, CONTRACTED_MULTIPLE) for side in (queries, keys)]
    in_fp8 = all(_suits_fp8(side, 2 * CONTRACTED_MULTIPLE, 2 * CONTRACTED_MULTIPLE) for side in sides)
    scores = make("contract", sides, "f32", (QUERIES, KEYS), rounded="e4m3" if in_fp8 else running().rounded)
    return Value(_scaled(scores, by_key + by_query).node, transposed=a.node.shape[0] == KEYS)


def mix(weights: Value, values: Value) -> Value:
    columns = known_columns(values)
    values, factors = _factored(values, None)
    values = _placed(values, MIXED_MULTIPLE, 1)

    def mixed(term: Value) -> Value:
        # Only a softmax's weights have a known range, which e4m3 needs.
        in_fp8 = term.node.op == "softmax" and _suits_fp8(values, 2 * MIXED_MULTIPLE, 1)
        return make(
            "mix", (term, values), "f32", (QUERIES, columns), rounded="e4m3" if in_fp8 else running().rounded
        )

    return _scaled(streaming.summed(weights, mixed), factors)


def softmax(scores: Any, sink: Any = None) -> Value:
    """Normalize over the keys. `sink` is one more logit in the denominator, or None."""
    value = _upright(cast(_matrix(scores), "f32"), "normalized")
    if value.node.shape[1] != KEYS:
        raise trace_error(
            f"the scores have shape {describe_shape(value.node.shape)}, not [queries, keys]",
            "compute them from q @ k.T",
        )
    logit = None if sink is None else cast(sink, "f32")
    if logit is not None and logit.node.shape[1] != 1:
        raise trace_error("the sink depends on the key", "give one logit for each query, such as at.sink")
    weights = streaming.softmax(value, logit)
    running().softmaxes.append(weights.node)
    return weights


def detach(thing: Any) -> Value:
    """Return the same value, through which no gradient flows. What products look at stays outermost."""
    value = as_value(thing)
    node, inner = value.node, map(detach, map(Value, value.node.args))
    if node.dtype != "f32" or node.op == "constant":
        return value
    if node.op == "softmax":
        return Value(softmax(*inner).node, value.transposed)
    if node.op == "slice":
        return Value(make("slice", inner, "f32", node.shape, **node.attrs).node, value.transposed)
    return make("detach", [value], "f32", node.shape)


def is_short(thing: Any) -> bool:
    """Whether a reduction of it is written out entry by entry."""
    value = thing if type(thing) is rows.ShortRow else rows.as_columns(thing)
    if type(value) is not Value:
        return True
    return value.node.columns <= LONGEST_UNROLLED and rows.is_from_tables(value)


def reduction(
    reduce: Callable[[Value, str], Value],
    x: Any,
    axis: Any = None,
    keepdim: bool = False,
    *,
    dim: Any = None,
    keepdims: bool = False,
) -> Value:
    """Axes are named, so the result broadcasts in the same way whether or not it keeps the one reduced."""
    value, axis = _matrix(x), axis if dim is None else dim
    known_columns(value)
    axis = axis[0] if isinstance(axis, (tuple, list)) and len(axis) == 1 else axis
    if type(axis) is not int or not -2 <= axis <= 1:
        raise trace_error(f"a matrix cannot be reduced over the axis {shown(axis)}", "give -1")
    extent = value.node.shape[(axis + value.transposed) % 2]
    if extent in (1, QUERIES):
        raise trace_error(
            f"{value!r} cannot be reduced over axis {axis}",
            "reduce over keys or over columns, usually with -1; a query cannot see the others",
        )
    return reduce(Value(cast(value, "f32").node), "key" if extent == KEYS else "column")


def reduced(kind: str, value: Value, over: str) -> Value:
    kept = (QUERIES, 1) if over == "key" else shape_over(value.node.shape)
    return make("reduce", [value], "f32", kept, kind=kind, over=over)


def total(value: Value, over: str) -> Value:
    if over == "column":
        return reduced("sum", value, over)
    if value.node.columns != 1:
        return mix(constant(1.0), value)
    return streaming.summed(value, lambda term: reduced("sum", term, over))


def mean(value: Value, over: str) -> Value:
    count = value.node.columns if over == "column" else functions.maximum(functions.kv_len(), 1)
    return apply("div", total(value, over), count)


def largest(value: Value, over: str) -> Value:
    if over == "key" and value.node.op == "softmax":
        highest, lse = largest(Value(value.node.args[0]), over), streaming.lse(value)
        return where(highest == -float("inf"), 0.0, functions.exp(highest - lse))
    if over == "key":
        if value.node.columns != 1:
            raise trace_error("only a sum can be taken of each column over the keys", "write weights @ v")
        streaming.require_early(value, "what a maximum or minimum is taken of")
    return reduced("max", value, over)


def log_sum_exp(value: Value, over: str) -> Value:
    if over == "key" and value.node.columns == 1:
        return streaming.lse(streaming.softmax(value, None))
    highest = largest(value, over)
    return highest + functions.log(total(functions.exp(value - highest), over))  # type: ignore[no-any-return]
