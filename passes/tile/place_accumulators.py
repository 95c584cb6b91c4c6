"""Move the accumulators that a key loop carries into tensor memory, on a target that has it.

Requires: a loop that counts from 0 and runs at least once, with accumulators that start at zero.
Ensures:  each lives in a one-slot channel. If it is rescaled, the slot goes back and forth between the
          rescale and the MMA on every iteration; if not, the MMA keeps it until the loop ends.
Rejects:  a rescale and a final reader in different roles.
"""

from __future__ import annotations

from mlir import ir

from attnc.dialects import pipe, tile
from attnc.dialects.control import ForLoop, only_if
from attnc.dialects.creation import after, before, in_step, step_of
from attnc.dialects.diagnostics import error_at
from attnc.dialects.traversal import ancestor_in, ancestors, blocks_of, ops_in, users
from attnc.dialects.types import Slot, f32, shape_of
from attnc.dialects.values import Val, constant_of

from ..analysis.steps import Steps, streaming_loops
from ..registry import Kernel, register_pass
from ..rewrite import erase_dead_code, replace


@register_pass("place-accumulators")
def place_accumulators(kernel: Kernel) -> None:
    if kernel.mma != "tcgen05":
        return
    for loop in streaming_loops(kernel.module.operation):
        for position, value in enumerate(loop.yielded):
            if dot := tile.Dot.defining(value):
                _place(Steps(kernel.schedule), loop, position, dot)
    erase_dead_code(kernel.module.operation)


def _place(steps: Steps, loop: ForLoop, position: int, dot: tile.Dot) -> None:
    rescale = tile.Rescale.defining(dot.accumulator) if dot.accumulator else None
    carried, final = loop.carried[position], loop.op.results[position]
    if (rescale.source if rescale else dot.accumulator) != carried or constant_of(
        loop.initial[position]
    ) != 0:
        raise error_at(dot.op, "an accumulator in tensor memory must start at zero and only be rescaled")
    reader = min((ancestor_in(loop.op.block, user) for user in users(final)), key=ops_in(loop.op.block).index)
    if rescale and steps.role(rescale.op) != steps.role(reader):
        raise error_at(
            reader,
            f"{step_of(rescale.op)} and {step_of(reader)} take turns with the MMA on one accumulator",
            "help: give both to the same role",
        )
    name, tile_type = str(step_of(dot.op)), carried.type
    slot_type = Slot(name, "tmem").holding(shape_of(tile_type), f32())
    function = next(op for op in ancestors(loop.op) if op.name == "func.func")
    with ir.InsertionPoint.at_block_begin(blocks_of(function)[0]), dot.op.location:
        pipe.Channel.build(name=name, space="tmem", depth=1)

    if rescale:
        _rescale_in_place(loop, rescale, slot_type)
        with before(dot.op):
            slot = pipe.Wait.emit(slot_type)
        with after(dot.op):
            pipe.Release.build(slot)
    else:
        with before(loop.op), in_step(name):
            slot = pipe.Acquire.emit(slot_type)
        with after(loop.op), in_step(name):
            pipe.Commit.build(slot)
    with before(dot.op):
        pipe.DotInto.build(dot.a, dot.b, slot, Val(loop.index) > 0, transposed=dot.transposed, ctas=dot.ctas)
    replace(dot.op, [carried])

    with before(reader):
        slot = pipe.Acquire.emit(slot_type, peek=True) if rescale else pipe.Wait.emit(slot_type)
        value = pipe.Read.emit(tile_type, slot, streamed=True)
    final.replace_all_uses_with(value.ssa)
    if not rescale:
        with after(_last_dependent(value.ssa)):
            pipe.Release.build(slot)


def _rescale_in_place(loop: ForLoop, rescale: tile.Rescale, slot_type: ir.Type) -> None:
    with before(rescale.op):
        slot, factor = pipe.Acquire.emit(slot_type), Val(rescale.factor)
        needed = Val(loop.index) > 0
        with only_if(needed & tile.any_row(factor.ne(1.0)) if rescale.rarely else needed):
            pipe.Write.build(slot, pipe.Read.emit(rescale.source.type, slot, streamed=True) * factor)
        pipe.Commit.build(slot)


def _last_dependent(value: ir.Value) -> ir.Operation:
    """A streamed read goes on until the last op that is computed from it."""
    last = value.owner.operation
    for user in filter(None, (ancestor_in(last.block, user) for user in users(value))):
        for candidate in [user, *map(_last_dependent, user.results)]:
            last = candidate if last.is_before_in_block(candidate) else last
    return last
