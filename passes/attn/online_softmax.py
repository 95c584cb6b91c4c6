"""Softmax one key tile at a time, with a running maximum and sum for each row."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce

from ...dialects import tile
from ...dialects.control import if_else, unlikely
from ...dialects.values import Val, broadcast, constant, fma, select

LOG2_E = math.log2(math.e)
# An exponent's fused multiply-add is off by 2^-24 of its terms. Past this size, subtract the maximum first.
LARGE_EXPONENT = 1024.0


def finite_or_zero(peak: Val) -> Val:
    """A row with no visible key has a maximum of -inf, and -inf minus itself is NaN."""
    return select(peak.eq(-math.inf), 0.0, peak)


@dataclass(frozen=True)
class OnlineSoftmax:
    factor: Val
    rescale_threshold: float  # in log2 units: how far the maximum may rise before the sums follow it
    polynomial_share: float
    partial_sums: int  # kept for each row, one in each lane that shares it

    @property
    def is_lazy(self) -> bool:
        return self.rescale_threshold > 0

    def initial(self, rows: int) -> list[Val]:
        return [broadcast(-math.inf, (rows, 1)), broadcast(0.0, (rows, self.partial_sums))]

    def weigh(self, scores: Val, old_peak: Val) -> tuple[Val, Val, Val]:
        """Return the unnormalized weights, the new maximum, and what earlier sums must be multiplied by."""
        to_log2 = self.factor * LOG2_E
        peak = old_peak.max(tile.reduce_rows("max", scores))
        if self.is_lazy:
            peak = select((peak - old_peak) * to_log2 > self.rescale_threshold, peak, old_peak)
        shift = finite_or_zero(peak)
        correction = ((old_peak - shift) * to_log2).apply("math.exp2")

        offset = shift * -to_log2
        large = offset.apply("math.absf") > LARGE_EXPONENT
        rare = unlikely(tile.any_row(large))
        (scores,) = if_else(rare, lambda: [scores - select(large, shift, 0.0)], [scores])
        exponent = fma(scores, to_log2, select(large, 0.0, offset))
        return (
            tile.Exp2.emit(exponent.type, exponent, polynomial_share=self.polynomial_share),
            peak,
            correction,
        )

    def add(self, total: Val, weights: Val, correction: Val) -> Val:
        return fma(total, correction, tile.reduce_rows("sum", weights, self.partial_sums))

    def statistics(self, peak: Val, partial_totals: Val) -> Statistics:
        return Statistics(peak * self.factor, tile.reduce_rows("sum", partial_totals))


@dataclass(frozen=True)
class Statistics:
    """The exponentials of some rows' scores add up to total * exp(peak)."""

    peak: Val
    total: Val

    def share_of(self, top: Val) -> Val:
        return (self.peak - finite_or_zero(top)).apply("math.exp")

    def finish(self, sink: Val | None) -> tuple[Val, Val]:
        """Return what sums relative to `peak` must be multiplied by, and the LSE."""
        joint, share = self, constant(1.0)
        if sink is not None:
            joint = join_statistics([self, Statistics(sink, constant(1.0))])[0]
            share = self.share_of(joint.peak)
        return select(joint.total.eq(0.0), 0.0, share / joint.total), joint.peak + joint.total.apply(
            "math.log"
        )


def join_statistics(parts: list[Statistics]) -> tuple[Statistics, list[Val]]:
    """Return the statistics of all the parts' keys together, and what each part adds to that total."""
    peak = reduce(Val.max, (part.peak for part in parts))
    weights = [part.total * part.share_of(peak) for part in parts]
    return Statistics(peak, reduce(Val.__add__, weights)), weights
