"""The accuracy rule for gradients.

Against float64, each may be wrong by twice the baseline's largest error (three times with a score function
or a program), plus one unit in its own last place. The baseline is plain attention differentiated in the
MMAs' type, from an output that was rounded to that type.

Two floors keep it from being right by luck. Sinks and tables are a few long sums, so its error there counts
as at least twice what its terms' errors would give at random. And where a gradient cancels, FP32's error
remains. An input on which no result depends must get exactly 0, or no gradient.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from .accuracy import BASELINE_FACTOR, BASELINE_FACTOR_WITH_SCORE, PROVE_NOTHING, Verdict, _last_place
from .arithmetic import arithmetic_for, dtype_name
from .gradients import OPERANDS, ExpectedGradient, ExpectedGradients

DEVIATIONS = 2
CANCELLED = 2.0**-15  # of the largest of dQ, dK and dV
FP32_SUM = 2.0**-20


def by_name(gradients: Any) -> dict[str, Any]:
    """Return those that `kernel.backward` computed."""
    found = {name: getattr(gradients, name, None) for name in (*OPERANDS, "sinks")} | dict(
        gradients.tables or {}
    )
    return {name: gradient for name, gradient in found.items() if gradient is not None}


def judge_gradients(
    expected: ExpectedGradients, actual: dict[str, Any], wanted: Collection[str] | None = None
) -> Verdict:
    """The verdict's numbers are those of the gradient that comes nearest to its limit."""
    wanted = set(expected.of if wanted is None else wanted)
    missing = [name for name in sorted(wanted - actual.keys()) if expected.of[name].matters.any()]
    problems = [f"d_{name} is missing" for name in missing]
    problems += [f"d_{name} was not asked for" for name in sorted(actual.keys() - wanted)]
    sizes = [
        float(abs(gradient.exact).max())
        for name in OPERANDS
        if name in expected.of and 0 not in (gradient := expected.of[name]).exact.shape
    ]
    floor, worst, shows_something = CANCELLED * max(sizes, default=0), (0.0, 0.0), False
    for name in sorted(wanted & actual.keys()):
        right, gradient = _on_host(expected.of[name]), actual[name]
        if (tuple(gradient.shape), dtype_name(gradient)) != (right.exact.shape, expected.dtypes[name]):
            problems.append(f"d_{name} is {dtype_name(gradient)}{list(gradient.shape)}, unlike {name}")
            continue
        least = floor
        if name not in OPERANDS:  # with no keys, only the sinks have a gradient: an FP32 sum
            summed = FP32_SUM * abs(right.exact).max(initial=0)
            least = max(floor, summed, DEVIATIONS * right.variance.max(initial=0) ** 0.5)
        factor = BASELINE_FACTOR_WITH_SCORE if expected.has_score else BASELINE_FACTOR
        allowed = factor * float((abs(right.baseline - right.exact) + abs(right.stray)).max(initial=least))
        if not np.isfinite(allowed):
            problems.append(f"{PROVE_NOTHING}: the baseline of d_{name} is not finite")
        tolerance = np.where(right.matters, allowed + _last_place(right.exact, dtype_name(gradient)), 0)
        shows_something |= not right.exact.any() or bool((np.abs(right.exact) > tolerance).any())
        arithmetic = arithmetic_for(gradient)
        values = arithmetic.to_numpy(arithmetic.wide(gradient))
        errors = np.nan_to_num(np.abs(values - right.exact), nan=np.inf, posinf=np.inf)
        if errors.max(initial=0) * worst[1] >= worst[0] * allowed:
            worst = float(errors.max(initial=0)), allowed
        if (wrong := errors > tolerance).any():
            at = np.unravel_index(np.argmax(np.where(wrong, errors, 0)), errors.shape)
            problems.append(
                f"d_{name} is wrong in {wrong.sum()} of {wrong.size} places; "
                f"{list(map(int, at))} has {values[at]:.6g} for {right.exact[at]:.6g} +- {tolerance[at]:.2g}"
            )
    if wanted and not (shows_something or problems):
        problems.append(f"{PROVE_NOTHING}: gradients of zeros would pass")
    return Verdict(*worst, None, tuple(problems))


def _on_host(gradient: ExpectedGradient) -> ExpectedGradient:
    return ExpectedGradient(*map(arithmetic_for(gradient.exact).to_numpy, vars(gradient).values()))
