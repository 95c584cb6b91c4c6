"""The attn dialect: whole-sequence mathematics.

A `?` extent counts all of a sequence's queries or keys, and the type's encoding says which:
`tensor<?x?xf32, "query,key">`, `tensor<?x64xf32, "key">`. Axes broadcast by name.
"""

from __future__ import annotations

from .axes import EXTENTS, KEYS, QUERIES, columns_of, shape_over
from .declare import ANY, TILE, Dialect, Op, attribute, operand, result
from .types import element_of, f32, shape_of

dialect = Dialect("attn")
PAIRS = (QUERIES, KEYS)
INDEX_SHAPES = {
    **dict.fromkeys(("batch", "kv_head", "q_len", "kv_len", "q_offset", "kv_offset"), (1, 1)),
    **dict.fromkeys(("head", "query"), (QUERIES, 1)),
    "query_start": (1, 1),  # where the sequence's queries start in their arrays
    "key": (1, KEYS),
    "in_second_list": PAIRS,
    **dict.fromkeys(("key_pool", "key_page", "key_slot"), (1, KEYS)),  # where a listed key's row lies
}


@dialect.op("operand", pure=True)
class Operand(Op):
    """An array with a row of `stored` values for each query or each key, which is loaded in tiles."""

    array = attribute()
    stored = attribute()
    block = attribute(None)  # if set, it holds scales, and each fills so many columns
    interleaved = attribute(False)  # the scales are in the order that scale_order.py gives
    value = result(TILE)

    def verify(self) -> None:
        rows, columns = shape_of(self.value.type)
        self.require(rows in (QUERIES, KEYS) and columns > 1, "the result must have tokens and columns")


@dialect.op("vector", pure=True)
class Vector(Op):
    """An FP32 array with one number for each query or each key."""

    array = attribute()
    heads_first = attribute(False)  # it is [batch, heads, tokens], and not [batch, tokens, heads]
    optional = attribute(False)  # it is zeros if the call does not give it
    part = attribute(None)  # the index on a fourth axis
    value = result(TILE)

    def verify(self) -> None:
        self.require(shape_of(self.value.type) in ((QUERIES, 1), (1, KEYS)), "the result must have one axis")


@dialect.op("row", pure=True)
class Row(Op):
    """array[indices], whose last axis is the columns. The indices are treated as by tile.lookup."""

    indices = operand(ANY, "variadic")
    array = attribute()
    stored = attribute()
    value = result(TILE)


@dialect.op("index", pure=True)
class Index(Op):
    """A position, or a fact about the sequence."""

    of = attribute()
    value = result()

    def verify(self) -> None:
        self.require(self.of in INDEX_SHAPES, f"`of` must be one of {', '.join(INDEX_SHAPES)}")
        self.require(shape_of(self.value.type) == INDEX_SHAPES[self.of], f"wrong shape for {self.of}")


class Rounded(Op):
    """A product on the tensor cores, which first rounds its operands."""

    rounded = attribute()


@dialect.op("contract", pure=True)
class Contract(Rounded):
    """queries @ keys.T"""

    queries = operand(TILE)
    keys = operand(TILE)
    scores = result(TILE)

    def verify(self) -> None:
        queries, keys = shape_of(self.queries.type), shape_of(self.keys.type)
        self.require((queries[0], keys[0]) == PAIRS, "the operands' rows must be queries, then keys")
        self.require(queries[1] == keys[1], "operands must have one depth")
        self.require(shape_of(self.scores.type) == PAIRS, "the result must be queries by keys")


@dialect.op("mask", pure=True)
class Mask(Op):
    """Scores where `keep` holds. Elsewhere, the value that makes the users of the result ignore the pair."""

    scores = operand(TILE)
    keep = operand(TILE)
    masked = result(TILE)

    def verify(self) -> None:
        self.require(shape_of(self.keep.type) == PAIRS, "the condition must be queries by keys")


@dialect.op("mapped", pure=True)
class Mapped(Op):
    """A `condition` on positions, whose tiles are classed by an exact map."""

    condition = operand(TILE)
    value = result(TILE)


@dialect.op("softmax", pure=True)
class Softmax(Op):
    """Softmax over the keys of scores * factor, where factor > 0. exp(sink) joins the denominator."""

    scores = operand(TILE)
    factor = operand()
    sink = operand(TILE, "optional")
    weights = result(TILE)

    def verify(self) -> None:
        self.require(shape_of(self.scores.type) == PAIRS, "scores must be queries by keys")
        is_by_row = shape_of(self.factor.type) in ((1, 1), (QUERIES, 1))
        self.require(is_by_row and element_of(self.factor.type) == f32(), "needs one f32 factor a row")


@dialect.op("lse", pure=True)
class Lse(Op):
    """The log of a softmax's denominator."""

    weights = operand(TILE)
    value = result(TILE)

    def verify(self) -> None:
        self.require(Softmax.defining(self.weights), "the operand must be a softmax")


@dialect.op("mix", pure=True)
class Mix(Rounded):
    """The sum of weights * values over the axis of the values' rows."""

    weights = operand(TILE)
    values = operand(TILE)
    values_rounded = attribute(None)  # if the values have another type than the weights
    mixed = result(TILE)

    def verify(self) -> None:
        (summed, columns), mixed = shape_of(self.values.type), shape_of(self.mixed.type)
        self.require(shape_of(self.weights.type) == PAIRS, "weights must be queries by keys")
        self.require(mixed[1] == columns, "the depth must be the values'")
        self.require({summed, mixed[0]} == set(PAIRS), "the result must have the axis that the values lack")


@dialect.op("reduce", pure=True)
class Reduce(Op):
    """The sum or the maximum over an axis: "query", "key" or "column"."""

    source = operand(TILE)
    kind = attribute()
    over = attribute()
    value = result()

    def verify(self) -> None:
        source = shape_of(self.source.type)
        self.require(self.kind in ("sum", "max"), "kind must be sum or max")
        has_axis = (
            columns_of(source) > 1 if self.over == "column" else self.over in EXTENTS and source == PAIRS
        )
        self.require(has_axis, "the source must have columns, or be queries by keys")
        kept = shape_over(set(source) - {EXTENTS.get(self.over, 0)})
        self.require(shape_of(self.value.type) == kept, f"the result must lack only the axis {self.over}")


@dialect.op("output")
class Output(Op):
    """Write `value` to array[batch, token, head], rounded to `stored`."""

    value = operand(TILE)
    array = attribute()
    stored = attribute()
    heads_first = attribute(False)  # the array is [batch, heads, tokens]
    padding = attribute(0.0)  # for rows past a sequence's length
    # If the value is linear in one softmax's one mix: the arrays for each split's value, maximum and sum.
    partials = attribute(None)
    start = attribute(0)  # the array's column for the value's first
    optional = attribute(False)  # a call may leave the array out
    adds = attribute(False)  # the value is a mix over the resident axis, and each work item adds its share


@dialect.op("scatter")
class Scatter(Op):
    """Combine each element of `value` into array[indices], in any order. The kind is "sum" or "max"."""

    value = operand(TILE)
    indices = operand(ANY, "variadic")
    array = attribute()
    kind = attribute("sum")
    by_rows = attribute(False)  # the value's column is one more index
