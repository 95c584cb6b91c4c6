"""Give each split of a work item some of the tiles that its key loop would visit.

Requires: bounds that are already narrowed, so that a window is split and the keys outside it are not.
Ensures:  the loop of a tile.work that has splits runs over its split's tiles, which may be none.
          Splits are multiples of the schedule's `split_tiles`.
"""

from __future__ import annotations

from attnc.dialects.values import Val

from ..analysis.splits import Split
from ..analysis.steps import streaming_loops
from ..analysis.work import enclosing_work, planning
from ..registry import Kernel, register_pass


@register_pass("split-keys")
def split_keys(kernel: Kernel) -> None:
    unit = kernel.schedule.get("split_tiles", 1)
    for loop in streaming_loops(kernel.module.operation):
        work = enclosing_work(loop.op)
        if work.is_split:
            split = Split(*map(Val, list(work.body.arguments)[3:]))
            with planning(loop):
                units = (Val(loop.upper) - Val(loop.lower)).ceil_div(unit)
                each, longer = units // split.sections, units % split.sections
                lower, upper = (
                    (edge * each + edge.min(longer)) * unit + loop.lower for edge in (split.start, split.end)
                )
                if unit > 1:
                    lower, upper = lower.min(loop.upper), upper.min(loop.upper)
            loop.op.operands[0], loop.op.operands[1] = lower.ssa, upper.ssa
