"""Narrow a key loop to the range in which its masks may keep something.

Each lane tests one thirty-second of the range, and the search repeats while that halves it. So a window
over millions of keys is found in a few steps, whatever function describes it.

Ensures: the bounds are conservative; tiles inside them may still be empty.
"""

from __future__ import annotations

from functools import reduce

from attnc.dialects import tile, warp
from attnc.dialects.attributes import get_attribute
from attnc.dialects.control import ForLoop, while_loop
from attnc.dialects.layout import WARP_LANES
from attnc.dialects.values import Val, select

from ..analysis.intervals import Bounds, Interval
from ..analysis.splits import Split
from ..analysis.steps import streaming_loops
from ..analysis.work import enclosing_work, planning
from ..registry import Kernel, find, register_pass
from ..rewrite import erase_dead_code


@register_pass("bound-loops")
def bound_loops(kernel: Kernel) -> None:
    for loop in streaming_loops(kernel.module.operation):
        facts = get_attribute(loop.op, tile.STREAM)
        if facts["masked"] and not facts.get("listed"):  # lists have no order
            _bound(kernel, loop)
    erase_dead_code(kernel.module.operation)


def _widest_left_alone(kernel: Kernel, loop: ForLoop) -> Val | int:
    """One ballot classes a warp's worth of tiles, so only their splits need them narrowed."""
    if kernel.schedule.get("cluster_splits", 1) > 1:
        split = Split(*map(Val, list(enclosing_work(loop.op).body.arguments)[3:]))
        return select(split.splits > 1, 0, WARP_LANES)
    return 0 if kernel.schedule.get("split_keys") else WARP_LANES


def _bound(kernel: Kernel, loop: ForLoop) -> None:
    masks = find(loop.op, tile.Mask)

    def narrow(lower: Val, upper: Val, _: Val) -> list[Val]:
        per_lane = (upper - lower).ceil_div(WARP_LANES)
        first = lower + warp.lane_id() * per_lane
        bounds = Bounds(loop, Interval(first.min(upper - 1), (first + per_lane).min(upper) - 1))
        may_keep = reduce(Val.__or__, (bounds.of_mask(mask.keep).high for mask in masks))
        found = warp.ballot(may_keep & (first < upper))
        new_upper = upper.min(lower + warp.lanes_through_last(found) * per_lane)
        new_lower = new_upper.min(lower + warp.first_lane(found) * per_lane)
        width = new_upper - new_lower
        return [new_lower, new_upper, (per_lane > 1) & (width > 0) & (width * 2 <= upper - lower)]

    with planning(loop):
        start = [loop.lower, loop.upper, Val(loop.upper) - Val(loop.lower) > _widest_left_alone(kernel, loop)]
        lower, upper, _ = while_loop(start, lambda _lower, _upper, again: again, narrow)
    loop.op.operands[0], loop.op.operands[1] = lower.ssa, upper.ssa
