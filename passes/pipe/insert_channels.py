"""Carry what crosses between roles in rings of slots.

Ensures: no pipe.send or pipe.receive is left. A load, or an MMA whose results go to tensor memory, fills
         its slot directly. MMAs read slots in place. A slot is released after its last reader.
Rejects: a load that is read in the role that issues it, and a vector or bytes that are transposed in the role
         that makes or uses them.
"""

from __future__ import annotations

from itertools import product
from typing import Any

from mlir import ir

from attnc.dialects import pipe, tile
from attnc.dialects.creation import after, before, step_of
from attnc.dialects.diagnostics import error_at
from attnc.dialects.steps import best_match, covers
from attnc.dialects.traversal import ancestor_in, ops_in, users
from attnc.dialects.types import Slot, element_bits, element_of, i32, is_slot, is_tile, shape_of, with_element
from attnc.dialects.values import Val, constant

from ..analysis.steps import Steps
from ..registry import Kernel, channels_of, find, register_pass, roles_of
from ..rewrite import TERMINATORS, erase_dead_code, is_elementwise, own_attributes, replace

# Scalars and row vectors cost almost nothing to buffer, and their sender should not have to wait.
DEFAULT_SCALAR_DEPTH = 4
DEFAULT_VECTOR_DEPTH = 2
_READ_IN_PLACE = (
    tile.Dot.op_name,
    pipe.DotInto.op_name,
    tile.Pick.op_name,
    tile.TransposeBytes.op_name,
    tile.Add.op_name,
)
_WAITING = (tile.Broadcast.op_name, tile.Lookup.op_name, tile.Exp2.op_name)


@register_pass("insert-channels")
def insert_channels(kernel: Kernel) -> None:
    for function in kernel.functions:
        for dot in (dot for dot in find(function, tile.Dot) if dot.left_transposed):
            _through_own_slots(Steps(kernel.schedule), dot)
        _widen_conditions(function)
        sends = find(function, pipe.Send)
        _check_transposed_operands(function)
        slots = {send.link: _declare(kernel, function, send) for send in sends}
        has_many_parts = kernel.schedule.get("key_tiles", 1) > 2  # whose sums would not all fit in registers
        for receive in find(function, pipe.Receive):
            _consume(receive, *slots[receive.link], has_many_parts and covers("finish", receive.link))
        for send in sends:
            _produce(send, *slots[send.link])
        erase_dead_code(function)
        for transpose in filter(_is_of_own_vector, find(function, tile.Transpose)):
            step = step_of(transpose.source.owner.operation)
            raise error_at(
                transpose.op, f"{step} must hand its vector to another role", "help: give it its own"
            )
        for flip in find(function, tile.TransposeBytes):
            raise error_at(
                flip.op,
                f"{step_of(flip.op)} transposes a tile between two other roles",
                "help: give it its own",
            )
        loads: list[tile.Load | tile.Gather] = [*find(function, tile.Load), *find(function, tile.Gather)]
        for load in loads:
            raise error_at(
                load.op, f"{load.array} is loaded and used in one role", "help: give loads their own"
            )


def _widen_conditions(function: ir.Operation) -> None:
    """Memory has no place for single bits, so a condition on each row crosses as integers."""

    def is_condition(value: ir.Value) -> bool:
        return is_tile(value.type) and element_bits(value.type) == 1

    for send in (each for each in find(function, pipe.Send) if is_condition(each.values[0])):
        with before(send.op):
            send.op.operands[0] = Val(send.values[0]).to(i32(), unsigned=True).ssa
    for receive in (each for each in find(function, pipe.Receive) if is_condition(each.values[0])):
        with before(receive.op):
            integers = pipe.Receive.emit(with_element(receive.values[0].type, i32()), link=receive.link)
            replace(receive.op, [integers.ne(0).ssa])


def _check_transposed_operands(function: ir.Operation) -> None:
    for dot in find(function, tile.Dot):
        is_mix = covers("accumulate", step_of(dot.op) or "") and element_bits(dot.a.type) == 8
        if is_mix and dot.transposed and pipe.Receive.defining(dot.a):
            problem = f"{step_of(dot.op)} needs its e4m3 weights in registers"
            raise error_at(dot.op, problem, "help: give it and narrow to one role")


def _is_of_own_vector(transpose: tile.Transpose) -> bool:
    return is_tile(transpose.source.type) and 1 in shape_of(transpose.source.type)


def _through_own_slots(steps: Steps, dot: tile.Dot) -> None:
    """Each warp needs what all the others have made, so the role sends it to itself.

    Lagging products read it there too, and then no registers hold it from trip to trip.
    """
    for value in (dot.a, dot.b):
        piece = tile.Slice.defining(value)
        maker = (piece.source if piece else value).owner.operation
        if pipe.Receive.match(maker):
            continue
        same = {value, *(maker.operands if maker.name == "arith.bitcast" else ())}
        dots = (each.op for each in map(tile.Dot.match, ops_in(dot.op.block)) if each)
        readers = [op for op in dots if same.intersection(op.operands) and (op == dot.op or steps.lag(op))]
        with after(maker):
            pipe.Send.build(value, link=step_of(maker))
        with before(readers[0]):
            received = pipe.Receive.emit(value.type, link=step_of(maker)).ssa
        for reader, each in product(readers, same):
            reader.replace_uses_of_with(each, received)


def _ring(kernel: Kernel, link: str) -> dict[str, Any]:
    rings = {name: ring for ring in kernel.schedule.get("rings", []) for name in ring["steps"]}
    return rings.get(best_match(rings, link) or "", {})


def _declare(kernel: Kernel, function: ir.Operation, send: pipe.Send) -> tuple[ir.Type, str | None]:
    """Return the type of the link's slots, and its name within the ring if it shares one."""
    ring, first = _ring(kernel, send.link), send.values[0]
    shape = shape_of(first.type) if is_tile(first.type) else (1, len(send.values))
    is_product = tile.Dot.defining(first) and kernel.mma == "tcgen05"
    is_held, is_halved = covers("hold", send.link), kernel.schedule.get("halve_depth", False)
    space = "tmem" if is_product or is_held else ring.get("space", "smem")
    shape = (shape[0], 2 * shape[1]) if is_product and tile.Dot(first.owner.operation).halved else shape
    is_plain = bool((load := tile.Load.defining(first) or tile.Gather.defining(first)) and load.by_words)
    is_small = is_plain or 1 in shape
    default_depth = (
        DEFAULT_SCALAR_DEPTH if not is_tile(first.type) else DEFAULT_VECTOR_DEPTH if is_small else 1
    )
    if is_plain and ring.get("shared"):
        raise error_at(
            send.op, f"{send.link} is copied by words, and cannot share a ring", "help: give it its own"
        )
    name = "+".join(ring["steps"]) if ring.get("shared") else send.link
    if space == "tmem" and kernel.mma != "tcgen05":
        raise error_at(
            send.op, f"{send.link} cannot be in tensor memory: the target has none", "help: use smem"
        )
    if name not in channels_of(function):
        with ir.InsertionPoint(roles_of(function)[0].op), send.op.location:
            pipe.Channel.build(name=name, space=space, depth=ring.get("depth", default_depth))
    slot_type = Slot(name, space, plain=is_plain or (is_held and not is_halved)).holding(
        shape, element_of(first.type)
    )
    return slot_type, send.link if ring.get("shared") else None


def _produce(send: pipe.Send, slot_type: ir.Type, item: str | None) -> None:
    value = send.values[0]
    transpose = tile.TransposeBytes.defining(value)
    with before(transpose.op if transpose else send.op):  # before its source is released
        slot = pipe.Acquire.emit(slot_type, item=item)
        if load := tile.Load.defining(value):
            options = {name: getattr(load, name) for name in own_attributes(load.op)}
            pipe.Fill.build(slot, *load.op.operands, **options)
        elif gather := tile.Gather.defining(value):
            source = {name: getattr(gather, name) for name in ("array", "second", "depth", "evict_first")}
            start = (tile.cta_rank() * gather.apart + gather.start).max(0) if gather.apart else None
            pipe.Gather.build(slot, start or constant(gather.start), *gather.op.operands, **source)
        elif tile.Dot.defining(value) and Slot.of(slot_type).space == "tmem":
            _multiply_into(value, slot.ssa)
        elif transpose and is_slot(transpose.source.type):
            pipe.CopyTransposed.build(slot, transpose.source)
        else:
            pipe.Write.build(slot, *send.values)
        pipe.Commit.build(slot)
    send.op.erase()


def _multiply_into(value: ir.Value, slot: ir.Value) -> None:
    """Acquire `slot` before a chain of dots, and have each add to it where it stands."""
    dot = tile.Dot.defining(value)
    if dot is None:
        raise error_at(slot.owner, "a dot into tensor memory can only add to another dot")
    with before(dot.op):
        adds = constant(dot.accumulator is not None)
        a = _as_halves(dot.a) if dot.halved else dot.a
        placed = pipe.DotInto.build(a, dot.b, slot, adds, transposed=dot.transposed, ctas=dot.ctas)
    slot.owner.move_before(placed.op)
    if dot.accumulator is not None:
        _multiply_into(dot.accumulator, slot)


def _as_halves(slot: ir.Value) -> ir.Value:
    """A pair's MMA multiplies the first 64 lanes by one CTA's operand, and the rest by the other's.

    Folded, those lanes hold the two halves of each row. So to the MMA, it is an operand of half the depth.
    """
    if not is_slot(slot.type):
        raise error_at(slot.owner, "hold runs in the role that multiplies", "help: give it to a warpgroup")
    (rows, columns), channel = shape_of(slot.type), Slot.of(slot.type).channel
    type_ = Slot(channel, "tmem", plain=True).holding((rows, columns // 2), element_of(slot.type))
    return tile.Slice.emit(type_, slot).ssa


def _consume(receive: pipe.Receive, slot_type: ir.Type, item: str | None, streamed: bool) -> None:
    block = receive.op.block
    with before(receive.op):
        slot = pipe.Wait.emit(slot_type, item=item).ssa
        if is_tile(receive.values[0].type):
            readers = _read_in_place(receive.values[0], slot, streamed)
            receive.op.erase()
        else:
            read = pipe.Read.build(slot, results=[value.type for value in receive.values])
            readers = [read.op]
            replace(receive.op, read.values)
    last = slot.owner.operation
    for reader in readers:
        outer = ancestor_in(block, reader)
        last = outer if last.is_before_in_block(outer) else last
    with after(last):
        pipe.Release.build(slot)


def _read_in_place(value: ir.Value, slot: ir.Value, streamed: bool = False) -> list[ir.Operation]:
    """Point the MMAs that use `value` at `slot`, and other users at a copy. Return what reads the slot."""
    readers = []
    for user in dict.fromkeys(users(value)):
        if piece := tile.Slice.match(user):
            whole = Slot.of(slot.type)
            place = Slot(whole.channel, whole.space, whole.column + piece.start, whole.plain)
            with before(user):
                type_ = place.holding(shape_of(piece.value.type), element_of(slot.type))
                view = tile.Slice.emit(type_, slot, start=piece.start)
            readers += _read_in_place(piece.value, view.ssa)
            user.erase()
        elif other := tile.Transpose.match(user) or tile.Unpack.match(user):
            with before(user):
                type_ = Slot.of(slot.type).holding(shape_of(other.value.type), element_of(other.value.type))
                view = type(other).emit(type_, slot)
            readers += _read_in_place(other.value, view.ssa)
            user.erase()
        elif user.name in _READ_IN_PLACE and value not in list(user.operands)[2:]:
            user.replace_uses_of_with(value, slot)
            readers.append(user)
    if users(value):
        # Every thread needs many elements of a vector that lies along the columns.
        is_streamed = streamed or shape_of(value.type)[0] == 1
        with after(slot.owner.operation):
            adds_halves = shape_of(slot.type) != shape_of(value.type)
            copy = pipe.Read.emit(value.type, slot, streamed=is_streamed, adds_halves=adds_halves).ssa
        value.replace_all_uses_with(copy)
        readers += _until_computed(copy) if is_streamed else [copy.owner.operation]
    return readers


def _until_computed(value: ir.Value) -> list[ir.Operation]:
    """Return the ops that a streamed read goes on through. An elementwise one waits until it is used."""
    block, found, pending = value.owner.operation.block, dict[ir.Operation, None](), [value]
    while pending:
        for user in filter(None, (ancestor_in(block, each) for each in users(pending.pop()))):
            if user not in found and user.name not in TERMINATORS:
                found[user] = None
                pending += user.results if is_elementwise(user) or user.name in _WAITING else []
    return list(found)
