"""An entry's roles, channels, memory maps and work on one tile, read from its IR as plain data."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import pairwise

from mlir import ir

from attnc.compiler.schedule import Schedule
from attnc.dialects import pipe, tile
from attnc.dialects.attributes import get_attribute
from attnc.dialects.creation import step_of
from attnc.dialects.steps import covers
from attnc.dialects.traversal import blocks_of, ops_in, walk
from attnc.dialects.types import Slot, element_bytes, element_of, is_slot, shape_of
from attnc.passes.analysis.slots import slot_sizes
from attnc.passes.analysis.steps import streaming_loops
from attnc.passes.pipe.allocate_smem import BARRIER_BYTES
from attnc.passes.registry import channels_of, find, roles_of

from .stages import Inputs, lowering


@dataclass(frozen=True)
class Role:
    name: str
    warps: range
    registers: int | None  # None: what the launch gives
    steps: tuple[str, ...]
    waits: int  # on barriers, in one trip of its key loop


@dataclass(frozen=True)
class Channel:
    name: str
    space: str
    depth: int
    holds: str
    producers: tuple[str, ...]
    consumers: tuple[str, ...]
    each_tile: bool  # it is filled in the key loop, and not once a work item


@dataclass(frozen=True)
class Region:
    """Bytes of SMEM, or columns of TMEM. Regions overlap where the schedule lets one lie over another."""

    name: str
    start: int
    size: int
    slots: int = 1

    @property
    def end(self) -> int:
        return self.start + self.size


@dataclass(frozen=True)
class Product:
    """One SM's share of a matrix product."""

    rows: int
    columns: int
    depth: int
    element_bytes: int
    smem_bytes: int  # that its instructions read by themselves


@dataclass(frozen=True)
class Trip:
    """What one SM does in one trip of the loop."""

    rows: int
    keys: int  # or queries, if the rows are keys
    products: tuple[Product, ...]
    loaded_bytes: int  # that copies write to shared memory, or read there
    copies: int  # that TMA starts


@dataclass(frozen=True)
class Work:
    """How a sequence is cut into work items."""

    tokens: int
    head_blocks: int
    ctas: int
    key_bytes: int  # of one streamed token in one head: a key with its value, say
    repeats: int  # streamed heads that take turns in an item's loop


@dataclass(frozen=True)
class Structure:
    roles: tuple[Role, ...]
    channels: tuple[Channel, ...]
    smem: tuple[Region, ...]
    tmem: tuple[Region, ...]
    work: Work
    trip: Trip


def structure_of(inputs: Inputs) -> Structure:
    with lowering(inputs) as stages:
        (item,) = find(function := stages.run_until("schedule-work"), tile.Work)
        facts = get_attribute(streaming_loops(function)[0].op, tile.STREAM)
        repeats = facts.get("repeats", 1)
        work = Work(item.tokens, item.head_blocks, item.ctas, item.streamed_bytes // repeats, repeats)
        function = stages.run_until("lower-channels")
        ops = [op for loop in streaming_loops(function) for op in _executed(loop.body)]
        fills = (pipe.ExpectBytes.match(op) or pipe.Gather.match(op) or pipe.TmaAdd.match(op) for op in ops)
        loaded = sum(pipe.slot_size(fill.slot.type) for fill in fills if fill)
        rows = getattr(inputs.schedule, f"{inputs.problem.resident}_rows") * inputs.schedule.row_tiles
        trip = Trip(rows, facts["rows"], _products(ops), loaded, _copies(ops, work.ctas))
        roles = tuple(_role(role, channels_of(function), inputs.schedule) for role in roles_of(function))
        return Structure(roles, _channels(function), _smem(function), _rings(function, "tmem"), work, trip)


def _executed(block: ir.Block) -> list[ir.Operation]:
    """Of the two sides of a branch, take the one that multiplies more."""
    ops = []
    for op in ops_in(block):
        ops += [op, *max(map(_executed, blocks_of(op)), key=_multiplications, default=[])]
    return ops


def _copies(ops: list[ir.Operation], ctas: int) -> int:
    """Several lanes may issue one op, so count the boxes that fill each slot."""
    total = 0
    copies = (pipe.TmaLoad.match(op) or pipe.TmaAdd.match(op) for op in ops)
    for copy in {copy.slot: copy for copy in copies if copy}.values():
        box_bytes = math.prod(copy.tensor_map["box"]) * copy.tensor_map["element_bytes"]
        sharers = ctas if get_attribute(copy.op, "to") == "all" else 1
        total += pipe.slot_size(copy.slot.type) // box_bytes // sharers
    return total


def _multiplications(ops: list[ir.Operation]) -> int:
    return sum(product.rows * product.columns * product.depth for product in _products(ops))


def _products(ops: list[ir.Operation]) -> tuple[Product, ...]:
    matches = (pipe.Tcgen05Mma.match(op) or pipe.Wgmma.match(op) or pipe.MmaSync.match(op) for op in ops)
    return tuple(_product(mma) for mma in matches if mma)


def _product(mma: pipe.Tcgen05Mma | pipe.Wgmma | pipe.MmaSync) -> Product:
    """Each instruction reads its own pieces of the operands, but for those that were loaded to registers."""
    (rows, depth), width = shape_of(mma.a.type), element_bytes(mma.a.type)
    own_columns = shape_of(mma.b.type)[0 if mma.transposed else 1]
    columns, (m, n, _) = own_columns * mma.ctas, mma.shape
    if isinstance(mma, pipe.MmaSync):
        vectors = 0
    elif mma.swapped:
        is_read = (
            is_slot(mma.b.type) and Slot.of(mma.b.type).space == "smem" and element_bytes(mma.b.type) == width
        )
        vectors = rows * (columns // m) + is_read * columns
    else:
        a_in_smem = is_slot(mma.a.type) and Slot.of(mma.a.type).space == "smem"
        vectors = a_in_smem * rows * (columns // n) + own_columns * (rows * mma.ctas // m)
    return Product(rows, columns, depth, width, vectors * depth * width)


def _role(role: pipe.Role, channels: dict[str, pipe.Channel], schedule: Schedule) -> Role:
    in_loop = [op for loop in streaming_loops(role.op) for op in _executed(loop.body)]
    acquires = filter(None, map(pipe.Acquire.match, in_loop))
    waits = sum(op.name == pipe.Wait.op_name for op in in_loop)
    waits += sum(not channels[acquire.channel].self_timed for acquire in acquires)
    present = set(filter(None, map(step_of, walk(role.op))))
    listed = (name for each in schedule.roles if each.name == role.name for name in each.steps)
    steps = (name for name in listed if any(covers(name, step) for step in present))
    warps = range(role.first_warp, role.first_warp + role.warps)
    return Role(role.name, warps, role.registers, tuple(steps), waits)


def _channels(function: ir.Operation) -> tuple[Channel, ...]:
    def roles_that(kind: type[pipe.SlotOp], name: str) -> tuple[str, ...]:
        roles = roles_of(function)
        return tuple(role.name for role in roles if any(op.channel == name for op in find(role.op, kind)))

    types = {acquire.channel: acquire.slot.type for acquire in find(function, pipe.Acquire)}
    in_loop = {
        acquire.channel for loop in streaming_loops(function) for acquire in find(loop.op, pipe.Acquire)
    }
    return tuple(
        Channel(
            name,
            channel.space,
            channel.depth,
            "{} x {} {}".format(*shape_of(types[name]), element_of(types[name])),
            roles_that(pipe.Acquire, name),
            roles_that(pipe.Wait, name),
            name in in_loop,
        )
        for name, channel in channels_of(function).items()
    )


def _rings(function: ir.Operation, space: str) -> tuple[Region, ...]:
    rings = (channel for channel in channels_of(function).values() if channel.space == space)
    regions = (Region(ring.name, ring.offset, ring.stride * ring.depth, ring.depth) for ring in rings)
    # Of two rings in one place, the one that fills it comes first.
    sizes = slot_sizes(function)
    return tuple(sorted(regions, key=lambda region: (region.start, -sizes[region.name])))


def _smem(function: ir.Operation) -> tuple[Region, ...]:
    channels = channels_of(function).values()
    barrier_bytes = sum(2 * channel.depth * BARRIER_BYTES for channel in channels)
    barriers = Region("barriers", min(channel.barriers for channel in channels), barrier_bytes)
    sized = {region.start: region for region in (*_rings(function, "smem"), barriers)}
    # The rest have only an offset, and reach to whatever comes next.
    names = {get_attribute(function, "tmem_address"): "tmem address"}
    for role in roles_of(function):
        names[role.exchange and role.exchange["offset"]] = f"exchange of {role.name}"
        names[get_attribute(role.op, "staging")] = f"staging of {role.name}"
    edges = {0, get_attribute(function, "smem_bytes"), *sized, *(region.end for region in sized.values())}
    places = pairwise(sorted(edges | names.keys() - {None}))
    return tuple(
        sized.get(start, Region(names.get(start, "other"), start, end - start)) for start, end in places
    )
