"""The weighted sum of normalized results over disjoint sets of keys."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from attnc.dialects import warp
from attnc.dialects.control import for_loop
from attnc.dialects.layout import WARP_LANES
from attnc.dialects.values import Val, broadcast, constant, fma, select

from .online_softmax import Statistics

# The time goes in waiting for memory, so a thread has many reads in flight.
READS_AT_ONCE, FEW_PARTS = WARP_LANES, 4


def combine_parts(
    count: Val,
    statistics_of: Callable[[Val], Statistics],
    read: Callable[[Val, Val], Val],
    columns: Sequence[Val],
) -> tuple[Statistics, list[Val]]:
    """Return the joint statistics, and for each vector of `columns` the parts' sum, weighted by their totals.

    `read(part, columns)` gives a part's elements. The lanes of a warp must be on the same row.
    """

    zero, last = constant(0.0), count - 1

    def add(at_once: int, first: Val, peak: Val, total: Val, *earlier: Val) -> list[Val]:
        """Each lane weighs one part."""
        lane = warp.lane_id()
        own = statistics_of((first + lane).min(last))
        parts = [(first + ahead).min(last) for ahead in range(at_once)]
        rows = [[read(part, vector) for vector in columns] for part in parts]
        own = Statistics(select(lane < (count - first).min(at_once), own.peak, -math.inf), own.total)
        top = peak.max(warp.across_lanes(Val.max, own.peak))
        weight, kept = own.total * own.share_of(top), Statistics(peak, total).share_of(top)
        parts_with_keys = warp.ballot(own.peak.ne(-math.inf))  # an empty part's row may hold anything
        sums = [each * kept for each in earlier]
        for ahead, row in enumerate(rows):
            has_keys, its_weight = ((parts_with_keys >> ahead) & 1).ne(0), warp.from_lane(weight, ahead)
            sums = [
                fma(select(has_keys, x, zero), its_weight, each) for each, x in zip(sums, row, strict=True)
            ]
        return [top, total * kept + warp.across_lanes(Val.__add__, weight), *sums]

    state = [constant(-math.inf), zero, *(broadcast(zero, vector.shape) for vector in columns)]
    bulk, at_once = constant(0), READS_AT_ONCE // len(columns)
    if at_once == READS_AT_ONCE:  # so long a round would be wasted on the last few parts
        bulk = (count + (at_once - FEW_PARTS - 1)) // at_once * at_once
        state, at_once = for_loop(0, bulk, state, partial(add, at_once), step=at_once), FEW_PARTS
    peak, total, *sums = for_loop(bulk, count, state, partial(add, at_once), step=at_once)
    return Statistics(peak, total), sums
