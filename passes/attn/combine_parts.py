"""The weighted sum of normalized results over disjoint sets of keys."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from ...dialects import warp
from ...dialects.control import for_loop
from ...dialects.layout import WARP_LANES
from ...dialects.values import Val, broadcast, select
from .online_softmax import Statistics


class Rounds(NamedTuple):
    """How many parts are read at once, as the time goes in waiting for memory. Short rounds finish."""

    long: int = WARP_LANES
    short: int = 4


def combine_parts(
    count: Val,
    statistics_of: Callable[[Val], Statistics],
    read: Callable[[Val, Val], Val],
    columns: Sequence[Val],
    rounds: Rounds,
) -> tuple[Statistics, list[Val]]:
    """Return the joint statistics, and for each vector of `columns` the parts' sum, weighted by their totals.

    `read(part, columns)` gives a part's elements. The lanes of a warp must be on the same row.
    """

    def add(at_once: int, first: Val, peak: Val, total: Val, *earlier: Val) -> list[Val]:
        """Each lane weighs one part."""
        lane = warp.lane_id()
        own = statistics_of((first + lane).min(count - 1))
        parts = [(first + ahead).min(count - 1) for ahead in range(at_once)]
        rows = [[read(part, vector) for vector in columns] for part in parts]
        own = Statistics(select(lane < (count - first).min(at_once), own.peak, -math.inf), own.total)
        top = peak.max(warp.across_lanes(Val.max, own.peak))
        weight, kept = own.total * own.share_of(top), Statistics(peak, total).share_of(top)
        parts_with_keys = warp.ballot(own.peak.ne(-math.inf))  # an empty part's row may hold anything
        sums = [each * kept for each in earlier]
        for ahead, row in enumerate(rows):
            has_keys, its_weight = ((parts_with_keys >> ahead) & 1).ne(0), warp.from_lane(weight, ahead)
            sums = [each + select(has_keys, x, 0.0) * its_weight for each, x in zip(sums, row, strict=True)]
        return [top, total * kept + warp.across_lanes(Val.__add__, weight), *sums]

    initial = [-math.inf, 0.0, *(broadcast(0.0, vector.shape) for vector in columns)]
    bulk = (count + (rounds.long - rounds.short - 1)) // rounds.long * rounds.long
    state = for_loop(0, bulk, initial, partial(add, rounds.long), step=rounds.long)
    peak, total, *sums = for_loop(bulk, count, state, partial(add, rounds.short), step=rounds.short)
    return Statistics(peak, total), sums
