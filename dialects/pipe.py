"""The pipe dialect: warp roles that run side by side, joined by channels.

A channel is a ring of slots. Its producer acquires a slot, fills it and commits it; each consumer waits for
it, reads it and releases it. A slot's memref type names its channel.
"""

from __future__ import annotations

from typing import Any

from mlir import ir

from .declare import ANY, INTEGER, SLOT, TILE, Dialect, Op, attribute, operand, region, result
from .layout import TMEM_LANES, in_shared_memory, in_tensor_memory
from .tile import Product, TileSource
from .types import Slot, element_bytes, element_of, is_slot, shape_of

dialect = Dialect("pipe")


@dialect.op("role")
class Role(Op):
    """The program of some consecutive warps."""

    name = attribute()
    first_warp = attribute()
    warps = attribute()
    registers = attribute(None)
    exchange = attribute(None)  # SMEM offset and named barrier, for reductions across its warps
    staging = attribute(None)  # SMEM offset of a buffer for each warp, through which it transposes its stores
    body = region()

    def verify(self) -> None:
        self.require(self.warps >= 1, "needs at least one warp")


@dialect.op("send")
class Send(Op):
    """Give one tile, or some i32 scalars, to the roles that receive `link`."""

    values = operand(ANY, "variadic")
    link = attribute()


@dialect.op("receive")
class Receive(Op):
    link = attribute()
    values = result(ANY, "variadic")


@dialect.op("channel")
class Channel(Op):
    name = attribute()
    space = attribute()
    depth = attribute()
    self_timed = attribute(
        False
    )  # other ordering frees a slot before its next use, so nothing waits for that
    column_run = attribute(None)  # if its TMEM lanes hold columns, their order: see layout.columns_on_rows
    offset = attribute(None)  # of the first slot: bytes of SMEM, or columns of TMEM
    stride = attribute(None)
    barriers = attribute(None)  # SMEM offset of `depth` full barriers, then as many empty ones

    def verify(self) -> None:
        self.require(self.space in ("smem", "tmem"), 'space must be "smem" or "tmem"')
        self.require(self.depth >= 1, "needs at least one slot")


class SlotOp(Op):
    slot: Any

    @property
    def channel(self) -> str:
        return Slot.of(self.slot.type).channel

    @property
    def space(self) -> str:
        return Slot.of(self.slot.type).space


@dialect.op("acquire")
class Acquire(SlotOp):
    """Wait until the next slot is free, then own it. With `peek`, the next acquire takes the same slot."""

    peek = attribute(False)
    item = attribute(None)  # in a shared ring, what the slot is for
    slot = result(SLOT)


@dialect.op("commit")
class Commit(SlotOp):
    """Hand a slot to the consumers once everything that fills it has finished."""

    slot = operand(SLOT)


@dialect.op("wait")
class Wait(SlotOp):
    """Wait until the next slot is committed."""

    item = attribute(None)
    slot = result(SLOT)


@dialect.op("release")
class Release(SlotOp):
    """Hand a slot back once everything that reads it has finished."""

    slot = operand(SLOT)


@dialect.op("read", pure=True)
class Read(SlotOp):
    """Copy a slot to registers: one tile, or its scalars. If `streamed`, piece by piece as they are used."""

    slot = operand(SLOT)
    streamed = attribute(False)
    finds_maximum = attribute(False)  # of each thread's values, so that reducing them costs almost nothing
    adds_halves = attribute(False)  # the slot has twice the columns, and its two halves are added
    values = result(ANY, "variadic")

    def verify(self) -> None:
        fits = _fits(self.slot, self.values, 1 + self.adds_halves)
        self.require(fits, "the values must be what the slot holds")


@dialect.op("write")
class Write(SlotOp):
    slot = operand(SLOT)
    values = operand(ANY, "variadic")

    def verify(self) -> None:
        self.require(_fits(self.slot, self.values), "the values must be what the slot holds")


@dialect.op("fill")
class Fill(TileSource):
    """tile.load into a slot."""

    slot = operand(SLOT)
    batch = operand(INTEGER)
    head = operand(INTEGER)
    token = operand(INTEGER)
    count = operand(INTEGER)
    column = operand(INTEGER)
    evict_first = operand(INTEGER, "optional")


@dialect.op("gather")
class Gather(SlotOp):
    """Copy array[indices], from `column` on, to each valid row of the slot, and zeros to the others."""

    slot = operand(SLOT)
    column = operand(INTEGER)
    valid = operand(TILE)
    indices = operand(TILE, "variadic")
    array = attribute()
    second = attribute(None)  # this and the next are as in tile.gather
    evict_first = attribute(None)
    by_lanes = attribute(False)  # one lane may find a row for all that copy it
    depth = attribute()


@dialect.op("copy_transposed")
class CopyTransposed(SlotOp):
    """tile.transpose_bytes from one slot into another."""

    slot = operand(SLOT)
    source = operand(SLOT)


@dialect.op("expect_bytes")
class ExpectBytes(SlotOp):
    """Commit a slot in advance: it counts as full once TMA has delivered `size` bytes."""

    slot = operand(SLOT)
    size = attribute()


@dialect.op("tma_load")
class TmaLoad(SlotOp):
    """Each lane for which `issue` holds copies one box to (row, column) of the slot."""

    slot = operand(SLOT)
    issue = operand(INTEGER)
    row = operand(INTEGER)
    column = operand(INTEGER)
    evict_first = operand(INTEGER)
    coordinates = operand(INTEGER, "variadic")
    tensor_map = attribute()
    to = attribute(
        "own"
    )  # "all": to every CTA of the cluster; "leader": here, but counted at the first's barrier

    def verify(self) -> None:
        self.require(len(self.coordinates) == len(self.tensor_map["box"]), "needs one coordinate a dimension")


@dialect.op("multicast")
class Multicast(SlotOp):
    """The first CTA writes a scalar to this slot in each, where it is counted as TMA's bytes are."""

    slot = operand(SLOT)
    value = operand(INTEGER)

    def verify(self) -> None:
        self.require(_fits(self.slot, [self.value]), "the value must be what the slot holds")


@dialect.op("tma_add")
class TmaAdd(SlotOp):
    """Add a whole slot to memory, one box for each of its blocks of columns, and wait until it is read."""

    slot = operand(SLOT)
    coordinates = operand(INTEGER, "variadic")
    tensor_map = attribute()


@dialect.op("elect", pure=True)
class Elect(Op):
    """True in one lane of the warp, always the same."""

    value = result(INTEGER)


class ProductInto(Product):
    a = operand()
    b = operand()
    slot = operand(SLOT)
    accumulate = operand(INTEGER)

    def verify(self) -> None:
        self.check_shapes(self.a, self.b, self.slot)
        self.require(Slot.of(self.slot.type).space == "tmem", "the result must be in tensor memory")


@dialect.op("dot_into")
class DotInto(ProductInto):
    """tile.dot into a slot, on top of its contents if `accumulate`."""


@dialect.op("tcgen05_mma")
class Tcgen05Mma(ProductInto):
    """dot_into as asynchronous instructions of `shape` [m, n, k]. They run in the order of issue."""

    shape = attribute()
    weight_stationary = attribute(False)
    swapped = attribute(False)  # they compute the transpose, so b is their left operand


class ProductInRegisters(Product):
    a = operand()
    b = operand()
    accumulator = operand(TILE, "optional")
    shape = attribute()
    swapped = attribute(False)  # they compute the transpose, so b is their left operand, and may be a tile
    value = result(TILE)

    def verify(self) -> None:
        self.check_shapes(self.a, self.b, self.value)
        self.require(is_slot((self.a if self.swapped else self.b).type), "needs its right operand in a slot")


@dialect.op("wgmma")
class Wgmma(ProductInRegisters):
    """tile.dot as one asynchronous group of instructions of `shape` [m, n, k].

    If `swapped`, a slot of e4m3 may meet one of FP16: it is read into registers, and widened.
    """


@dialect.op("mma_sync", pure=True)
class MmaSync(ProductInRegisters):
    """tile.dot as instructions of `shape` [m, n, k] that each warp runs by itself."""


@dialect.op("wgmma_wait")
class WgmmaWait(Op):
    """Wait until only the last `pending` groups are in flight."""

    pending = attribute()


@dialect.op("wgmma_result")
class WgmmaResult(Op):
    """The value of a wgmma that has been waited for."""

    source = operand(TILE)
    value = result(TILE)


@dialect.op("turn")
class Turn(Op):
    """A token that goes round a role's warpgroups, by the named barriers from `barrier` on."""

    action = attribute()
    barrier = attribute()

    def verify(self) -> None:
        self.require(
            self.action in ("start", "take", "pass", "end"), "action must be start, take, pass or end"
        )


@dialect.op("slot", pure=True)
class SlotAt(SlotOp):
    index = operand(INTEGER)
    slot = result(SLOT)


class BarrierOp(Op):
    """An op on the full or empty mbarrier of a slot."""

    slot = operand(SLOT)
    side = attribute()

    def verify(self) -> None:
        self.require(self.side in ("full", "empty"), 'side must be "full" or "empty"')


@dialect.op("barrier_wait")
class BarrierWait(BarrierOp):
    parity = operand(INTEGER)


@dialect.op("barrier_arrive")
class BarrierArrive(BarrierOp):
    """Arrive once for each warp, unless `after` is given.

    After "mma": once, when the role's tcgen05 MMAs have finished.
    After "copies": once for each thread, when its cp.asyncs have finished.
    """

    after = attribute(None)
    to = attribute("own")  # this CTA's barrier, the cluster's "leader"'s, or those of "all"


@dialect.op("barrier_init")
class BarrierInit(Op):
    channel = attribute()
    side = attribute()
    arrivals = attribute()


@dialect.op("fence")
class Fence(Op):
    kind = attribute()

    def verify(self) -> None:
        kinds = ("async_proxy", "tmem_before_sync", "tmem_after_sync")
        self.require(self.kind in kinds, f"kind must be one of {', '.join(kinds)}")


def _fits(slot: ir.Value, values: list[ir.Value], times: int = 1) -> bool:
    rows, columns = shape_of(values[0].type) if len(values) == 1 else (1, len(values))
    is_alike = element_of(values[0].type) == element_of(slot.type)
    return is_alike and (rows, columns * times) == shape_of(slot.type)


def slot_size(type_: ir.Type) -> int:
    """Bytes of SMEM, or columns of TMEM."""
    assert is_slot(type_)
    shape, width = shape_of(type_), element_bytes(type_)
    if Slot.of(type_).space == "tmem":
        rows = TMEM_LANES if Slot.of(type_).plain else shape[0]
        return int(in_tensor_memory(width).offset(0, shape[1] * rows // TMEM_LANES))
    return in_shared_memory(shape, width, Slot.of(type_).plain).size
