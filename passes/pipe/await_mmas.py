"""Wait for each wgmma as late as possible.

Ensures: a result is used only through pipe.wgmma_result, after a pipe.wgmma_wait that leaves later groups
         in flight. A slot is released only after the wgmmas that read it. None is in flight across the
         edge of a block.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from mlir import ir

from attnc.dialects import pipe
from attnc.dialects.control import ForLoop
from attnc.dialects.creation import before
from attnc.dialects.traversal import blocks_of, definer, inputs, last_in, ops_in, users, walk
from attnc.dialects.types import is_tile

from ..analysis.slots import whole_slot
from ..registry import Kernel, register_pass
from ..rewrite import TERMINATORS


@dataclass
class _InFlight:
    mma: pipe.Wgmma
    releases: list[ir.Operation] = field(default_factory=list)


@register_pass("await-mmas")
def await_mmas(kernel: Kernel) -> None:
    for block in dict.fromkeys(mma.op.block for mma in kernel.find(pipe.Wgmma)):
        _await_in(block)


def _await_in(block: ir.Block) -> None:
    flying: list[_InFlight] = []
    for op in ops_in(block):
        if release := pipe.Release.match(op):
            readers = [f for f in flying if release.slot in map(whole_slot, (f.mma.a, f.mma.b))]
            if readers:
                readers[-1].releases.append(op)
            continue
        finished = max((count for count, f in enumerate(flying, 1) if _must_follow(op, f.mma)), default=0)
        if finished:
            _wait(op, flying[:finished], len(flying) - finished, {f.mma.op for f in flying})
            flying = flying[finished:]
        if mma := pipe.Wgmma.match(op):
            flying.append(_InFlight(mma))


def _must_follow(op: ir.Operation, mma: pipe.Wgmma) -> bool:
    if follower := pipe.Wgmma.match(op):
        return mma.value in (follower.a, follower.b)  # wgmmas on one accumulator are ordered by the hardware
    nested = {inner.name for inner in walk(op)} & {pipe.Wgmma.op_name, pipe.Release.op_name}
    if op.name in TERMINATORS or nested or mma.value in inputs(op):
        return True
    return _overwrites_operand(op, mma)


def _overwrites_operand(op: ir.Operation, mma: pipe.Wgmma) -> bool:
    """A carried operand and its next value share registers, so that must not be made while it is read.

    A copy after the wait would not help: ptxas 13.0 removes it, and overwrites the operand in flight.
    """
    held = mma.b if mma.swapped else mma.a
    if not is_tile(held.type) or op.parent.name != "scf.for":
        return False
    loop = ForLoop(op.parent)
    return held in loop.carried and op in _makers(loop.yielded[loop.carried.index(held)])


def _makers(value: ir.Value) -> list[ir.Operation]:
    """Return the op that defines `value`, and those whose results may become it with no instruction."""
    op = definer(value)
    if op is None:
        return []
    sources = list(op.operands) if op.name == "arith.bitcast" else []
    if op.name == "scf.if":
        sources = [last_in(block).operands[value.result_number] for block in blocks_of(op)]
    return [op, *(maker for source in sources for maker in _makers(source))]


def _wait(op: ir.Operation, finished: list[_InFlight], pending: int, issued: set[ir.Operation]) -> None:
    with before(op):
        pipe.WgmmaWait.build(pending=pending)
        for flight in finished:
            value = flight.mma.value
            if later := [user for user in users(value) if user not in issued]:
                ready = pipe.WgmmaResult.emit(value.type, value).ssa
                for user in later:
                    user.replace_uses_of_with(value, ready)
            for release in flight.releases:
                release.move_before(op)
