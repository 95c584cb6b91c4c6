"""Let a read of tensor memory find the maximum of what it reads, on a target whose loads can.

Requires: channels.
Ensures:  a pipe.read whose rows' maxima are wanted `finds_maximum`. If a branch may mask the tile first, only
          the masked tile is reduced by arithmetic.
"""

from __future__ import annotations

from mlir import ir

from attnc.dialects import pipe, tile
from attnc.dialects.control import if_else
from attnc.dialects.creation import before
from attnc.dialects.layout import TMEM_LANES
from attnc.dialects.traversal import blocks_of, definer, last_in
from attnc.dialects.types import f32, is_tile
from attnc.dialects.values import Val

from ..registry import Kernel, register_pass
from ..rewrite import replace


@register_pass("reduce-in-reads")
def reduce_in_reads(kernel: Kernel) -> None:
    if "tcgen05.ld.red" not in kernel.target.get("instructions", ()) or kernel.schedule.get("swap_operands"):
        return
    for reduction in kernel.find(tile.Reduce):
        read = pipe.Read.defining(_otherwise(reduction.source))
        if reduction.kind == "max" and is_tile(reduction.value.type) and read and _can_reduce(read):
            read.finds_maximum = True
            if read.values[0] != reduction.source:
                _reduce_on_each_side(reduction, Val(read.values[0]))


def _otherwise(value: ir.Value) -> ir.Value:
    """Return what a branch's result is if the branch is not taken, and any other value as it is."""
    op = definer(value)
    if op is None or op.name != "scf.if":
        return value
    untaken = last_in(blocks_of(op)[1]).operands[value.result_number]
    return value if (origin := definer(untaken)) and origin.parent == op else untaken


def _can_reduce(read: pipe.Read) -> bool:
    is_as_stored = not (read.streamed or read.adds_halves)
    return read.space == "tmem" and is_as_stored and Val(read.values[0]).element == f32()


def _reduce_on_each_side(reduction: tile.Reduce, unmasked: Val) -> None:
    """The threads that share a row meet after the branch."""
    masked, sharers = Val(reduction.source), TMEM_LANES // unmasked.shape[0]
    with before(reduction.op):
        (own,) = if_else(
            masked.ssa.owner.operands[0],
            lambda: [tile.reduce_rows("max", masked, sharers)],
            [tile.reduce_rows("max", unmasked, sharers)],
        )
        replace(reduction.op, [tile.reduce_rows("max", own, Val(reduction.value).shape[1])])
