"""Make a role's warpgroups issue their wgmmas in turn.

Left alone, warpgroups fall into step: all wait for the tensor cores, then all leave them idle. In turn,
one's softmax runs under the others' MMAs.

Ensures: each run of wgmmas with no wait between them stands between a take and a pass of the turn. A flush
         is too short to give the turn away for.
"""

from __future__ import annotations

from mlir import ir

from attnc.dialects import pipe
from attnc.dialects.creation import after, before, step_of
from attnc.dialects.layout import WARPGROUP_WARPS
from attnc.dialects.steps import covers
from attnc.dialects.traversal import last_in, ops_in

from ..registry import Kernel, find, register_pass

FIRST_FREE_BARRIER = 1  # barrier 0 is the whole CTA's


@register_pass("take-turns")
def take_turns(kernel: Kernel) -> None:
    if not kernel.schedule.get("take_turns"):
        return
    barrier = FIRST_FREE_BARRIER
    for role in kernel.roles:
        mmas, warpgroups = find(role.op, pipe.Wgmma), role.warps // WARPGROUP_WARPS
        if not mmas or warpgroups < 2:
            continue
        for block in dict.fromkeys(mma.op.block for mma in mmas):
            for run in _runs(block):
                with before(run[0]):
                    pipe.Turn.build(action="take", barrier=barrier)
                with after(run[-1]):
                    pipe.Turn.build(action="pass", barrier=barrier)
        for action, place in (("start", ops_in(role.body)[0]), ("end", last_in(role.body))):
            with before(place):
                pipe.Turn.build(action=action, barrier=barrier)
        barrier += warpgroups


def _runs(block: ir.Block) -> list[list[ir.Operation]]:
    runs: list[list[ir.Operation]] = [[]]
    for op in ops_in(block):
        if pipe.Wgmma.match(op):
            runs[-1].append(op)
        elif pipe.WgmmaWait.match(op) and not covers("flush", step_of(op) or ""):
            runs.append([])
    return [run for run in runs if run]
