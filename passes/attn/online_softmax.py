"""Softmax one key tile at a time, with a running maximum and sum for each row."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ...dialects import tile
from ...dialects.control import if_else, unlikely
from ...dialects.values import Val, broadcast, fma, select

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

    def initial(self, rows: int) -> list[Val]:
        return [broadcast(-math.inf, (rows, 1)), broadcast(0.0, (rows, self.partial_sums))]

    def weigh(self, scores: Val, old_peak: Val) -> tuple[Val, Val, Val]:
        """Return the unnormalized weights, the new maximum, and what earlier sums must be multiplied by."""
        to_log2 = self.factor * LOG2_E
        peak = old_peak.max(tile.reduce_rows("max", scores))
        if self.rescale_threshold:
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

    def finish(self, peak: Val, partial_totals: Val, sink: Val | None) -> tuple[Val, Val]:
        """Return what each row's output must be multiplied by, and its LSE."""
        total, peak = tile.reduce_rows("sum", partial_totals), peak * self.factor
        share = broadcast(1.0, peak.shape)
        if sink is not None:
            top = peak.max(sink)
            share, sink_share = ((x - finite_or_zero(top)).apply("math.exp") for x in (peak, sink))
            total, peak = fma(total, share, sink_share), top
        return select(total.eq(0.0), 0.0, share / total), peak + total.apply("math.log")
