"""How results over disjoint parts of the streamed axis merge: tiles of one work item, splits, or shards."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from attnc.dialects import warp
from attnc.dialects.control import for_loop
from attnc.dialects.layout import WARP_LANES, Shape
from attnc.dialects.values import Val, broadcast, constant, fma, select

# The time goes in waiting for memory, so a thread has many reads in flight.
READS_AT_ONCE, FEW_PARTS = WARP_LANES, 4


@dataclass(frozen=True)
class Rule:
    identity: float
    combine: Callable[[Val, Val], Val]
    scaled: Callable[[Val, Val], Val]  # a value, given the weight of its part
    merged: Callable[[Val, Val, Val], Val]  # a part's value and weight, and the earlier parts' result


SUM = Rule(0.0, Val.__add__, Val.__mul__, fma)
MAXIMUM = Rule(
    -math.inf, Val.max_or_nan, lambda value, _: value, lambda value, _, earlier: earlier.max_or_nan(value)
)


def finite_or_zero(peak: Val) -> Val:
    """A row with no visible key has a maximum of -inf, and -inf minus itself is NaN."""
    return select(peak.eq(-math.inf), 0.0, peak)


@dataclass(frozen=True)
class Statistics:
    """The exponentials of some rows' scores add up to total * exp(peak)."""

    peak: Val
    total: Val

    @staticmethod
    def unweighted() -> Statistics:
        """Of a part of a reduction that has no softmax."""
        return Statistics(constant(0.0), constant(1.0))

    def relative_to(self, top: Val) -> Val:
        return (self.peak - finite_or_zero(top)).apply("math.exp")

    def finish(self, sink: Val | None) -> tuple[Val, Val]:
        """Return what sums relative to `peak` must be multiplied by, and the LSE."""
        joint, kept = self, constant(1.0)
        if sink is not None:
            joint = join_statistics([self, Statistics(sink, constant(1.0))])[0]
            kept = self.relative_to(joint.peak)
        return select(joint.total.eq(0.0), 0.0, kept / joint.total), joint.peak + joint.total.apply(
            "math.log"
        )


def join_statistics(parts: list[Statistics]) -> tuple[Statistics, list[Val]]:
    """Return the statistics of all the parts together, and each part's weight: what it adds to that total."""
    peak = reduce(Val.max, (part.peak for part in parts))
    weights = [part.total * part.relative_to(peak) for part in parts]
    return Statistics(peak, reduce(Val.__add__, weights)), weights


def merge_in_registers(rule: Rule, values: Sequence[Val], weights: Sequence[Val]) -> Val:
    total = rule.scaled(values[0], weights[0])
    for value, weight in zip(values[1:], weights[1:], strict=True):
        total = rule.merged(value, weight, total)
    return total


def merge_from_memory(
    rule: Rule,
    count: Val,
    statistics_of: Callable[[Val], Statistics],
    reads: Sequence[Callable[[Val], Val]],
    shape: Shape = (1, 1),
    most_at_once: int = READS_AT_ONCE,
) -> tuple[Statistics, list[Val]]:
    """Return the joint statistics of `count` parts, and for each of `reads`, their values merged by weight.

    A read gives a part's elements, of `shape`. The lanes of a warp must be on the same row.
    """

    identity, last = constant(rule.identity), count - 1

    def add(at_once: int, first: Val, peak: Val, total: Val, *earlier: Val) -> list[Val]:
        """Each lane weighs one part."""
        lane = warp.lane_id()
        own = statistics_of((first + lane).min(last))
        parts = [(first + ahead).min(last) for ahead in range(at_once)]
        rows = [[read(part) for read in reads] for part in parts]
        own = Statistics(select(lane < (count - first).min(at_once), own.peak, -math.inf), own.total)
        top = peak.max(warp.across_lanes(Val.max, own.peak))
        weight, kept = own.total * own.relative_to(top), Statistics(peak, total).relative_to(top)
        parts_with_keys = warp.ballot(own.peak.ne(-math.inf))  # an empty part's row may hold anything
        sums = [rule.scaled(each, kept) for each in earlier]
        for ahead, row in enumerate(rows):
            has_keys, its_weight = ((parts_with_keys >> ahead) & 1).ne(0), warp.from_lane(weight, ahead)
            sums = [
                rule.merged(select(has_keys, x, identity), its_weight, each)
                for each, x in zip(sums, row, strict=True)
            ]
        return [top, total * kept + warp.across_lanes(Val.__add__, weight), *sums]

    state = [constant(-math.inf), constant(0.0), *(broadcast(identity, shape) for _ in reads)]
    bulk, at_once = constant(0), max(1, min(most_at_once, READS_AT_ONCE // max(1, len(reads))))
    if at_once == READS_AT_ONCE:  # so long a round would be wasted on the last few parts
        bulk = (count + (at_once - FEW_PARTS - 1)) // at_once * at_once
        state, at_once = for_loop(0, bulk, state, partial(add, at_once), step=at_once), FEW_PARTS
    peak, total, *sums = for_loop(bulk, count, state, partial(add, at_once), step=at_once)
    return Statistics(peak, total), sums
