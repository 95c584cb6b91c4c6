"""Softmax one key tile at a time, with a running maximum and sum for each row."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from mlir import ir

from attnc.dialects import tile
from attnc.dialects.control import if_else, unlikely
from attnc.dialects.creation import in_step
from attnc.dialects.values import Val, broadcast, constant, fma, select, undefined

from .merging import Statistics, finite_or_zero

LOG2_E = math.log2(math.e)
# An exponent's fused multiply-add is off by 2^-24 of its terms. Past this size, subtract the maximum first.
LARGE_EXPONENT = 1024.0
MOST_HEADROOM = 1e30  # in scores, under a tiny scale. Added to any finite score, it leaves that finite
STEEP_RISE = 3.0  # in log2 units. A maximum that rose so far in one tile will likely go on.
CALM, CLOSE, WARY = range(3)  # a warp's caution. Only a calm one guesses


class Weighed(NamedTuple):
    weights: Val  # not normalized. After a guess, they are already in the MMA's type
    correction: Val  # what earlier sums must be multiplied by
    state: list[Val]


@dataclass(frozen=True)
class OnlineSoftmax:
    """Its state is each row's maximum and partial sums. If it guesses, also the warp's caution."""

    factor: Val
    rescale_threshold: float  # in log2 units: how far the maximum may rise before the sums follow it
    polynomial_share: float
    partial_sums: int  # kept for each row, one in each thread that shares it
    rows_span_warps: bool
    guesses: bool
    headroom: float = 0.0  # in log2 units: how far above the scores seen so far a guess lies
    gain: int = 0  # the weights and their sums are 2^gain too large. It must not be lazy

    @property
    def is_lazy(self) -> bool:
        return self.rescale_threshold > 0

    @staticmethod
    def initial(rows: int, partial_sums: int, guesses: bool) -> list[Val]:
        caution = [constant(WARY)] if guesses else []
        return [broadcast(-math.inf, (rows, 1)), broadcast(0.0, (rows, partial_sums)), *caution]

    def weigh(self, scores: Val, state: list[Val], narrow_type: ir.Type | None, sum_step: str) -> Weighed:
        peak, total, *caution = state
        if self.guesses:
            weights, sums, peak, correction, *caution = self._guess(scores, peak, caution[0], narrow_type)
        else:
            scores, peak, offset, correction = self._follow_if_needed(scores, peak)
            weights = self._exponentials(scores, offset)
        with in_step(sum_step):
            total = fma(total, correction, sums if self.guesses else self._sums(weights))
        return Weighed(weights, correction, [peak, total, *caution])

    @property
    def _to_log2(self) -> Val:
        return self.factor * LOG2_E

    def _exponentials(self, scores: Val, offset: Val) -> Val:
        exponent = fma(scores, self._to_log2, offset)
        return tile.Exp2.emit(exponent.type, exponent, polynomial_share=self.polynomial_share)

    def _sums(self, weights: Val) -> Val:
        return tile.reduce_rows("sum", weights, self.partial_sums)

    def _follow(self, scores: Val, highest: Val, old_peak: Val, threshold: float) -> list[Val]:
        """Move the maximum up to `highest`. Return scores, the maximum, an offset and the correction.

        A NaN score makes the maximum NaN, and through it the row's sums.
        """
        top = tile.reduce_rows("max", highest)
        if self.headroom:
            top += (constant(float(self.headroom)) / self._to_log2).min(MOST_HEADROOM)
        peak, to_log2 = old_peak.max_or_nan(top), self._to_log2
        if threshold:
            peak = select((peak - old_peak) * to_log2 <= threshold, old_peak, peak)
        shift = finite_or_zero(peak)
        correction = ((old_peak - shift) * to_log2).apply("math.exp2")
        offset = shift * -to_log2
        large = _is_large(offset)
        rare = unlikely(tile.any_row(large))
        (scores,) = if_else(rare, lambda: [scores - select(large, shift, 0.0)], [scores])
        return [scores, peak, select(large, 0.0, offset) + self.gain, correction]

    def _follow_if_needed(self, scores: Val, peak: Val) -> list[Val]:
        """While no thread's own scores pass the threshold, the threads of a row need not compare theirs."""
        if not self.is_lazy or self.rows_span_warps:
            return self._follow(scores, scores, peak, self.rescale_threshold)
        highest, offset = tile.reduce_rows("max", scores, self.partial_sums), peak * -self._to_log2
        needed = ~(fma(highest, self._to_log2, offset) <= self.rescale_threshold) | _is_large(offset)
        return if_else(
            unlikely(tile.any_row(needed)),
            lambda: self._follow(scores, highest, peak, self.rescale_threshold),
            [scores, peak, offset, broadcast(1.0, peak.shape)],
        )

    def _guess(self, scores: Val, old_peak: Val, caution: Val, narrow_type: ir.Type) -> list[Val]:
        """Take the old maximum to be good enough, and never look for the tile's own.

        No weight is more than its sum, so small sums prove the guess. If they do not, the warp does the tile
        again. A wary warp, whose maximum is not known yet or has just risen, does not guess.

        With headroom, the "maximum" is higher than any score. Small weights are as exact as large ones, so
        that costs nothing, and the scores can rise so much further before a guess fails. If they rise
        slowly it never does: once they are close to it, the next tile finds its maximum.
        """
        sums_shape = (scores.shape[0], self.partial_sums)
        unweighed = [undefined(narrow_type, scores.shape), undefined(scores.element, sums_shape)]

        def attempt() -> list[Val]:
            weights = self._exponentials(scores, old_peak * -self._to_log2)
            narrow, sums = weights.to(narrow_type), self._sums(weights)
            is_close = tile.any_row(sums > 1.0) if self.headroom else constant(False)
            failed = tile.any_row(~(sums <= 2.0**self.rescale_threshold))
            return [narrow, sums, failed, select(is_close, CLOSE, CALM)]

        def with_care() -> list[Val]:
            shifted, peak, offset, correction = self._follow(scores, scores, old_peak, 0)
            correction = select(old_peak.eq(-math.inf), 1.0, correction)  # spares a rescale of zeros
            weights = self._exponentials(shifted, offset)
            # A close guess was reached over many tiles, so its rise says nothing about the next one.
            is_steep = (correction < 2.0 ** -(STEEP_RISE + self.headroom / 2)) & caution.ne(CLOSE)
            unsettled = select(tile.any_row(is_steep | _is_large(peak * self._to_log2)), WARY, CALM)
            return [weights.to(narrow_type), self._sums(weights), peak, correction, unsettled]

        narrow, sums, failed, ahead = if_else(~unlikely(caution.ne(CALM)), attempt, [*unweighed, True, CALM])
        return if_else(
            unlikely(failed), with_care, [narrow, sums, old_peak, broadcast(1.0, old_peak.shape), ahead]
        )


def statistics_of(state: list[Val], factor: Val, gain: int) -> Statistics:
    return Statistics(state[0] * factor, without_gain(tile.reduce_rows("sum", state[1]), gain))


def without_gain(value: Val, gain: int) -> Val:
    return value * 2.0**-gain if gain else value


def _is_large(offset: Val) -> Val:
    """The offset of a row that has seen no key is infinite, so that counts too."""
    return offset.apply("math.absf") > LARGE_EXPONENT
