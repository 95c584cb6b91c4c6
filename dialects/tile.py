"""The tile dialect: with scf, arith and math, loops over tiles that have value semantics."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mlir import ir

from .axes import EXTENTS, Shape, joint_shape, other_axis
from .creation import in_step
from .declare import ANY, INTEGER, TILE, Dialect, Op, attribute, operand, region, result
from .types import element_bits, element_of, i32, integer, scalar, shape_of, tile_type
from .values import Val, broadcast, common_shape, lift, lift_all
from .warp import special_register

dialect = Dialect("tile")

# On an scf.for: its iterations are tiles of `rows` streamed tokens, and one whose masks keep nothing changes
# nothing. Unless `masked`, no tile is worth testing for that. With `repeats`, each tile comes so many times
# running, once for each head of a group. If it is `listed`, its index is a place in some lists, and place -1
# has no tokens.
STREAM = "tile.stream"
SEQUENCE_FIELDS = ("length", "rows", "start", "offset")
COMBINE: dict[str, Callable[[Val, Val], Val]] = {"sum": Val.__add__, "max": Val.max_or_nan, "min": Val.min}


@dialect.op("argument", pure=True)
class Argument(Op):
    """A number that the host computes for each launch. runtime/plan.py defines formulas."""

    formula = attribute()
    positive = attribute(False)
    value = result()


@dialect.op("scratch")
class Scratch(Op):
    """An array in the call's workspace. `sizes` are formulas.

    With `in_cluster`, each CTA has one in its shared memory, and `sizes` are numbers. A lookup reads its
    own, and a store's first index is the rank of the CTA that it writes to.
    """

    array = attribute()
    stored = attribute()
    sizes = attribute()
    may_be_given = attribute(False)  # the call may bring an array of this name, which is used instead
    needed_if = attribute(None)  # a formula: other calls leave the array out
    in_cluster = attribute(False)
    offset = attribute(None)  # in shared memory, once that is laid out


@dialect.op("work")
class Work(Op):
    """Run the body once for each (batch, head block, resident tile), in any order and in parallel.

    With six more arguments, it runs once for each split of the streamed axis: (split, splits, first partial
    row, start, end, sections). If that axis is cut into `sections`, the split has those from `start` to
    before `end`.
    """

    resident = attribute("query")
    head_blocks = attribute()
    tokens = attribute()  # in a resident tile
    block = attribute(None)  # if set, a new tile starts at each multiple of so many tokens
    streamed_bytes = attribute()  # read for each streamed token by the blocks of one of its heads
    ctas = attribute(1)  # that run each item together
    cluster_splits = attribute(1)  # if more, an item's splits are the CTAs of a cluster of at most so many
    ctas_per_sm = attribute(1)
    body = region()

    @property
    def streamed(self) -> str:
        return other_axis(self.resident)

    @property
    def is_split(self) -> bool:
        return len(self.body.arguments) > 3

    @property
    def is_split_in_memory(self) -> bool:
        return self.is_split and self.cluster_splits == 1

    @property
    def items_at_once(self) -> str:
        """A formula."""
        return f"sm_count{f' * {self.ctas_per_sm}' * (self.ctas_per_sm > 1)} // {self.ctas}"

    def verify(self) -> None:
        self.require(len(self.body.arguments) in (3, 9), "the body takes 3 arguments, or 9 if it is split")


@dialect.op("await_launch")
class AwaitLaunch(Op):
    """Wait for the previous function's end and its writes. One that `overlaps` starts without them."""


@dialect.op("await_cluster")
class AwaitCluster(Op):
    """Wait for the cluster's other roles to end, and for their writes. A CTA with peers runs it once."""


@dialect.op("rows_in_use")
class RowsInUse(Op):
    """The rest of the block stores nothing for the resident rows from `count` on."""

    count = operand(INTEGER)


@dialect.op("claim")
class Claim(Op):
    """Take the next number from a counter that all CTAs share. The whole warp gets that number."""

    array = attribute()
    value = result(INTEGER)


@dialect.op("sequence", pure=True)
class Sequence(Op):
    """A length, start or offset of one sequence's queries or keys. `rows` counts its padding too."""

    batch = operand(INTEGER)
    axis = attribute()
    field = attribute()
    value = result(INTEGER)

    def verify(self) -> None:
        self.require(self.axis in EXTENTS, 'axis must be "query" or "key"')
        self.require(self.field in SEQUENCE_FIELDS, f"field must be one of {', '.join(SEQUENCE_FIELDS)}")


@dialect.op("iota", pure=True)
class Iota(Op):
    """0, 1, 2, ... along a vector. With `ctas`, each CTA of the cluster goes on from the one before."""

    ctas = attribute(1)
    repeat = attribute(1)  # how many times each number comes
    value = result(TILE)

    def verify(self) -> None:
        self.require(1 in shape_of(self.value.type), "the result must be a vector")


@dialect.op("broadcast", pure=True)
class Broadcast(Op):
    source = operand()
    value = result(TILE)

    def verify(self) -> None:
        source, whole = shape_of(self.source.type), shape_of(self.value.type)
        grows = (
            joint_shape([source, whole]) == whole
            if min(whole) < 0
            else all(old in (1, new) for old, new in zip(source, whole))
        )
        self.require(grows, "only extents of 1 can grow")


@dialect.op("slice", pure=True)
class Slice(Op):
    """The columns from `start`."""

    source = operand()
    start = attribute(0)
    value = result()

    def verify(self) -> None:
        (rows, width), (all_rows, depth) = shape_of(self.value.type), shape_of(self.source.type)
        self.require(rows == all_rows and self.start + width <= depth, "the slice must lie inside its source")


@dialect.op("concat", pure=True)
class Concat(Op):
    """The columns of `left`, then those of `right`. IRDL would give variadic operands one type."""

    left = operand(TILE)
    right = operand(TILE, "optional")
    value = result(TILE)

    def verify(self) -> None:
        columns = sum(shape_of(part.type)[1] for part in self.op.operands)
        self.require(columns == shape_of(self.value.type)[1], f"the result must have {columns} columns")


@dialect.op("transpose", pure=True)
class Transpose(Op):
    """A vector's source must come from another role, through a slot. A product's can only go to one."""

    source = operand()
    value = result()

    def verify(self) -> None:
        self.require(shape_of(self.value.type) == shape_of(self.source.type)[::-1], "must swap the extents")


@dialect.op("transpose_bytes", pure=True)
class TransposeBytes(Op):
    """The transpose of a loaded tile of 8-bit values, as the right operand of a product in another role.

    In memory, each 16 of its columns are in the order in which four lanes hold an accumulator's:
    0 1 8 9, 2 3 10 11, and so on. So the left operand must be in registers, where it needs no shuffle.
    """

    source = operand()
    value = result(TILE)

    def verify(self) -> None:
        is_flipped = shape_of(self.source.type)[::-1] == shape_of(self.value.type)
        self.require(is_flipped and element_bits(self.value.type) == 8, "needs m x n bytes, and gives n x m")


@dialect.op("unpack", pure=True)
class Unpack(Op):
    """A loaded tile of bytes as narrower values. A byte's low bits are its first column."""

    source = operand()
    value = result()

    def verify(self) -> None:
        sizes = {shape_of(x.type)[1] * element_bits(x.type) for x in (self.source, self.value)}
        self.require(len(sizes) == 1, "a row must keep its number of bits")


@dialect.op("scale_nibbles", pure=True)
class ScaleNibbles(Op):
    """e2m1 `codes` times `scales` times 2^-8. The scales have e4m3's values, so 16 bits hold that exactly."""

    codes = operand()
    scales = operand(TILE)
    value = result(TILE)


@dialect.op("pick", pure=True)
class Pick(Op):
    """source[row, column], elementwise, or zero where not `valid`. The source is loaded `by_words`."""

    source = operand()
    row = operand(TILE)
    column = operand(TILE)
    valid = operand(TILE, "optional")
    value = result(TILE)


@dialect.op("row", pure=True)
class Row(Op):
    """array[indices] for each row, from column `start`. Columns from `depth` on are unspecified.

    The indices are treated as a lookup's. The last axis is contiguous, and each row is aligned to 16 bytes.
    """

    indices = operand(TILE, "variadic")
    array = attribute()
    stored = attribute()
    start = attribute(0)
    depth = attribute()
    value = result(TILE)


@dialect.op("lookup", pure=True)
class Lookup(Op):
    """array[indices], elementwise. Negative indices count from the end, and the rest are clamped."""

    indices = operand(ANY, "variadic")
    array = attribute()
    stored = attribute()
    in_range = attribute(False)  # no index is negative or too large
    eager = attribute(False)  # it is read here, and not put off until its first use
    value = result()


@dialect.op("prefetch")
class Prefetch(Op):
    """Start to bring the line that holds the word array[indices] into L2. The indices are clamped."""

    indices = operand(INTEGER, "variadic")
    array = attribute()


class TileSource(Op):
    """`array` from `token` and `column` on: `heads` rows a token, and zeros after `count` tokens."""

    array = attribute()
    depth = attribute()
    heads = attribute(1)
    multicast = attribute(False)  # every CTA of the cluster wants this same tile
    page_table = attribute(None)  # if set, `token` is a position in the sequence's pages
    page_size = attribute(None)
    by_words = attribute(False)  # its rows are too short for vectors, and are whole aligned words


@dialect.op("load", pure=True)
class Load(TileSource):
    batch = operand(INTEGER)
    head = operand(INTEGER)
    token = operand(INTEGER)
    count = operand(INTEGER)
    column = operand(INTEGER)
    evict_first = operand(INTEGER, "optional")  # whether L2 should drop these bytes before others
    value = result(TILE)


@dialect.op("gather", pure=True)
class Gather(Op):
    """array[indices] from column `start` for each valid row, and zeros for the others.

    With a `second` array, the first index says whether a row is in that one.
    """

    valid = operand(TILE)
    indices = operand(TILE, "variadic")
    array = attribute()
    second = attribute(None)
    start = attribute(0)
    apart = attribute(0)  # how much later a cluster's second CTA starts. Neither starts before column 0
    depth = attribute()
    by_words = attribute(False)  # as in tile.load
    evict_first = attribute(None)  # a formula: whether L2 should let go of these rows before any other
    value = result(TILE)


@dialect.op("add")
class Add(TileSource):
    """Atomically add an FP32 tile to the rows that a load would read. It is a slot once channels are in."""

    value = operand()
    batch = operand(INTEGER)
    head = operand(INTEGER)
    token = operand(INTEGER)
    count = operand(INTEGER)
    column = operand(INTEGER)


@dialect.op("store")
class Store(Op):
    """Write each valid row to array[indices]; a row of several columns goes to the array's last axis."""

    value = operand()
    valid = operand()
    indices = operand(ANY, "variadic")
    array = attribute()
    start = attribute(0)
    depth = attribute(None)  # of the array: later columns are padding
    contiguous = attribute(False)  # the last index's stride is 1, so addresses differ by immediates

    def verify(self) -> None:
        rows = (shape_of(self.value.type)[0], 1)
        self.require(
            all(shape_of(v.type) == rows for v in (self.valid, *self.indices)), "needs one index a row"
        )


@dialect.op("scatter")
class Scatter(Op):
    """Atomically add each element but the zeros to array[indices], or raise that to it if the kind is "max".

    The indices are treated as a lookup's. They broadcast, and elements that share them are combined first.
    """

    value = operand(TILE)
    indices = operand(TILE, "variadic")
    array = attribute()
    kind = attribute("sum")


class Product(Op):
    """a @ b, or a @ b.T. Either operand may be a slot. If a is FP16, b may be e4m3."""

    transposed = attribute(False)
    left_transposed = attribute(False)  # a.T in place of a. Both operands are then read from shared memory
    ctas = attribute(1)  # that share the product: each has its own rows of a, and half of b's columns

    def check_shapes(self, a: ir.Value, b: ir.Value, product: ir.Value, halved: bool = False) -> None:
        (rows, inner), (b_inner, columns) = (
            shape_of(a.type)[:: -1 if self.left_transposed else 1],
            shape_of(b.type)[:: -1 if self.transposed else 1],
        )
        b_inner, columns = (b_inner * self.ctas, columns) if halved else (b_inner, columns * self.ctas)
        self.require(inner == b_inner, f"contracts {inner} columns with {b_inner}")
        self.require(shape_of(product.type) == (rows, columns), f"the result must be {rows}x{columns}")
        types = element_of(a.type), element_of(b.type)
        widens = types == (scalar("f16"), scalar("e4m3"))
        self.require(types[0] == types[1] or widens, "operands must have one element type")


@dialect.op("dot", pure=True)
class Dot(Product):
    a = operand()
    b = operand()
    accumulator = operand(TILE, "optional")
    halved = attribute(False)  # each CTA has all of b's columns, and half of what is contracted
    value = result(TILE)

    def verify(self) -> None:
        self.check_shapes(self.a, self.b, self.value, self.halved)


@dialect.op("mask", pure=True)
class Mask(Op):
    """`source` where `keep` holds, and `fill` elsewhere."""

    source = operand(TILE)
    keep = operand(TILE)
    fill = operand()
    needed = operand(INTEGER, "optional")  # if it is given and false, `keep` holds everywhere
    ends_apart = attribute(
        False
    )  # `keep` is an `and`, whose first side fails so seldom that it has its own test
    value = result(TILE)

    def verify(self) -> None:
        self.require(shape_of(self.keep.type) == shape_of(self.source.type), "needs one condition an element")


@dialect.op("bounded", pure=True)
class Bounded(Op):
    """`source`, whose elements lie in [low, high]. The limits of i32 stand for no bound."""

    source = operand(TILE)
    low = operand(INTEGER)
    high = operand(INTEGER)
    value = result(TILE)


@dialect.op("classed", pure=True)
class Classed(Op):
    """`source`: false where `kinds` is 0, and true where it is 2. Only bounds on `kinds` are computed."""

    source = operand(TILE)
    kinds = operand(TILE)
    value = result(TILE)


@dialect.op("reduce", pure=True)
class Reduce(Op):
    """Combine a row into as many values as the result has columns, or a whole vector into a scalar.

    Which columns go into which value is left to the layout, so partial results cost no shuffles.
    A maximum of floats is NaN if any of them is.
    """

    source = operand(TILE)
    kind = attribute()
    value = result()

    def verify(self) -> None:
        self.require(self.kind in ("sum", "max", "min"), "kind must be sum, max or min")


@dialect.op("any", pure=True)
class AnyRow(Op):
    """Whether the condition holds in a row that this warp has some of. Other rows ignore what it guards."""

    condition = operand(TILE)
    value = result(INTEGER)


@dialect.op("exp2", pure=True)
class Exp2(Op):
    """2^x for x below 127, with a fraction of them by polynomial to spare the special-function unit.

    The polynomial makes 0 of NaN.
    """

    source = operand(TILE)
    polynomial_share = attribute(0.0)
    value = result(TILE)


@dialect.op("rescale", pure=True)
class Rescale(Op):
    """Multiply each row by its factor. If `rarely`, most factors are 1, and a warp with no other skips it."""

    source = operand(TILE)
    factor = operand(TILE)
    rarely = attribute(False)
    value = result(TILE)

    def verify(self) -> None:
        self.require(
            shape_of(self.factor.type) == (shape_of(self.source.type)[0], 1), "needs one factor a row"
        )


@dialect.op("flush", pure=True)
class Flush(Op):
    """total * factor + part, with a factor for each row. It is done at once, to free `part`'s registers."""

    total = operand(TILE)
    factor = operand(TILE)
    part = operand(TILE)
    value = result(TILE)


def argument(formula: str, type_: ir.Type | None = None) -> Val:
    with in_step(None):
        return Argument.emit(type_ or i32(), formula=formula)


def sequence(batch: Any, axis: str, field: str = "length") -> Val:
    return Sequence.emit(i32(), batch, axis=axis, field=field)


def iota(rows: int, columns: int, ctas: int = 1, repeat: int = 1) -> Val:
    with in_step(None):
        return Iota.emit(tile_type((rows, columns), i32()), ctas=ctas, repeat=repeat)


def cta_rank() -> Val:
    with in_step(None):
        return special_register("cluster.ctarank")


def lookup(array: str, stored: str, element: ir.Type, indices: list[Any], in_range: bool = False) -> Val:
    values = lift_all(indices)
    shape = common_shape(values)
    type_ = element if shape == (1, 1) else tile_type(shape, element)
    spread = (broadcast(value, shape) for value in values)
    return Lookup.emit(type_, *spread, array=array, stored=stored, in_range=in_range)


def row(
    array: str, stored: str, element: ir.Type, shape: Shape, indices: list[Val], start: int, depth: int
) -> Val:
    spread = (broadcast(index, (shape[0], 1)) for index in indices)
    return Row.emit(tile_type(shape, element), *spread, array=array, stored=stored, start=start, depth=depth)


def columns(source: Val, wanted: range) -> Val:
    if len(wanted) == source.shape[1]:
        return source
    return Slice.emit(tile_type((source.shape[0], len(wanted)), source.element), source, start=wanted.start)


def transpose(source: Val) -> Val:
    return Transpose.emit(tile_type(source.shape[::-1], source.element), source)


def concat(parts: list[Val]) -> Val:
    if len(parts) == 1:
        return parts[0]
    left, right = concat(parts[: len(parts) // 2]), concat(parts[len(parts) // 2 :])
    rows = right.shape[0] if left.shape[0] == 1 else left.shape[0]
    return Concat.emit(tile_type((rows, left.shape[1] + right.shape[1]), left.element), left, right)


def store(array: str, value: Val, valid: Any, indices: list[Any], **options: Any) -> None:
    rows = (value.shape[0], 1)
    Store.build(value, *(broadcast(lift(x), rows) for x in (valid, *indices)), array=array, **options)


def scatter(array: str, kind: str, value: Val, indices: list[Val]) -> None:
    shape = common_shape([value, *indices])
    spread = (broadcast(each, shape) for each in (value, *indices))
    Scatter.build(*spread, array=array, kind=kind)


def reduce_rows(kind: str, source: Val, partials: int = 1) -> Val:
    if source.shape[1] == partials:
        return source
    return Reduce.emit(tile_type((source.shape[0], partials), source.element), source, kind=kind)


def any_row(condition: Val) -> Val:
    return AnyRow.emit(integer(1), condition)
