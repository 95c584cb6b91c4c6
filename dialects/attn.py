"""The attn dialect: whole-sequence mathematics. A `?` extent counts all queries (rows) or all keys."""

from __future__ import annotations

from .declare import TILE, Dialect, Op, attribute, operand, result
from .types import WHOLE_SEQUENCE, f32, shape_of

dialect = Dialect("attn")
SCORES_SHAPE = (WHOLE_SEQUENCE, WHOLE_SEQUENCE)
INDEX_SHAPES = {
    **dict.fromkeys(("batch", "kv_head", "q_len", "kv_len", "q_offset", "kv_offset"), (1, 1)),
    **dict.fromkeys(("head", "query"), (WHOLE_SEQUENCE, 1)),
    "key": (1, WHOLE_SEQUENCE),
}


@dialect.op("operand", pure=True)
class Operand(Op):
    """Columns from `start` of an array `depth` wide, with one row for each query or each key."""

    array = attribute()
    axis = attribute()
    depth = attribute()
    start = attribute(0)
    stored = attribute(None)  # the array's element type, if the result is wider
    scales = attribute(None)  # an f32 array laid out like this one: one factor for each `block` columns
    block = attribute(None)
    value = result(TILE)

    def verify(self) -> None:
        self.require((self.scales is None) == (self.block is None), "scales and block go together")
        self.require(self.axis in ("query", "key"), 'axis must be "query" or "key"')
        end = self.start + shape_of(self.value.type)[1]
        self.require(end <= self.depth, f"reads up to column {end} of {self.depth}")


@dialect.op("index", pure=True)
class Index(Op):
    """A position, or a fact about the sequence."""

    of = attribute()
    value = result()

    def verify(self) -> None:
        self.require(self.of in INDEX_SHAPES, f"`of` must be one of {', '.join(INDEX_SHAPES)}")
        self.require(shape_of(self.value.type) == INDEX_SHAPES[self.of], f"wrong shape for {self.of}")


@dialect.op("contract", pure=True)
class Contract(Op):
    """queries @ keys.T"""

    queries = operand(TILE)
    keys = operand(TILE)
    scores = result(TILE)

    def verify(self) -> None:
        self.require(self.queries.type == self.keys.type, "operands must have one depth and element type")
        self.require(shape_of(self.scores.type) == SCORES_SHAPE, "the result must be queries by keys")


@dialect.op("mask", pure=True)
class Mask(Op):
    """Scores where `keep` holds. Elsewhere, the value that makes the user of the result ignore the key."""

    scores = operand(TILE)
    keep = operand(TILE)
    masked = result(TILE)

    def verify(self) -> None:
        self.require(shape_of(self.keep.type) == SCORES_SHAPE, "the condition must be queries by keys")


@dialect.op("softmax", pure=True)
class Softmax(Op):
    """Softmax over the keys of scores * factor, where factor > 0. exp(sink) joins the denominator."""

    scores = operand(TILE)
    factor = operand()
    sink = operand(TILE, "optional")
    weights = result(TILE)

    def verify(self) -> None:
        self.require(shape_of(self.scores.type) == SCORES_SHAPE, "scores must be queries by keys")
        self.require(self.factor.type == f32(), "the factor must be an f32 scalar")


@dialect.op("mix", pure=True)
class Mix(Op):
    """weights @ values"""

    weights = operand(TILE)
    values = operand(TILE)
    mixed = result(TILE)

    def verify(self) -> None:
        self.require(shape_of(self.weights.type) == SCORES_SHAPE, "weights must be queries by keys")
        self.require(shape_of(self.mixed.type) == shape_of(self.values.type), "the depth must be the values'")


@dialect.op("output")
class Output(Op):
    """Write the result to `out`, rounded to `stored`, and the softmax's LSE to `lse` if the call has one."""

    value = operand(TILE)
    stored = attribute()
