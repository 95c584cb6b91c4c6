"""The accuracy rule.

Against float64, an output may be wrong by twice the largest error of plain attention in the MMAs' type
(three times with a score function), plus one unit in its own last place. An LSE may be wrong by
1e-2 + 1e-4 |LSE|. With FP8 MMAs these are four times, and 5e-2.
A row with no visible key, or past `q_lens`, must give exactly 0 and -inf.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from .arithmetic import E4M3, TF32, arithmetic_for, dtype_name, numpy_dtype
from .reference import Expected

BASELINE_FACTOR = 2
BASELINE_FACTOR_WITH_SCORE = 3
BASELINE_FACTOR_WITH_FP8_MMAS = 4
LSE_ABSOLUTE = 1e-2
LSE_ABSOLUTE_WITH_FP8_MMAS = 5e-2
LSE_RELATIVE = 1e-4
PROVE_NOTHING = "these inputs prove nothing"


@dataclass(frozen=True)
class Verdict:
    error: float  # the largest in the output
    allowed: float  # before the unit in the last place is added
    lse_error: float | None
    problems: tuple[str, ...]

    @property
    def passed(self) -> bool:
        return not self.problems

    def __str__(self) -> str:
        lse = "" if self.lse_error is None else f", LSE error {self.lse_error:.1e}"
        return (
            "; ".join(self.problems) or f"error {self.error:.1e} of {self.allowed:.1e} + 1 ULP allowed{lse}"
        )


def judge(expected: Expected, out: Any, lse: Any = None, least_baseline_error: float = 0) -> Verdict:
    """Compare a call's result, as NumPy arrays or PyTorch tensors, with the reference."""
    factor = BASELINE_FACTOR_WITH_SCORE if expected.has_score else BASELINE_FACTOR
    lse_absolute = LSE_ABSOLUTE
    if expected.dtype == E4M3:
        factor, lse_absolute = BASELINE_FACTOR_WITH_FP8_MMAS, LSE_ABSOLUTE_WITH_FP8_MMAS
    is_exact = np.isinf(expected.out)  # as the maximum of no scores is
    right, baseline = (np.where(is_exact, 0, each) for each in (expected.out, expected.baseline))
    allowed = factor * float(np.abs(baseline - right).max(initial=least_baseline_error))
    tolerance = allowed + _last_place(right, dtype_name(out))
    tolerance[is_exact | ((expected.lse == -np.inf)[..., None] & (right == 0))] = 0

    problems = []
    if not np.isfinite(allowed):
        problems.append(f"{PROVE_NOTHING}: the baseline is not finite")
    elif expected.out.any() and (np.abs(expected.out) <= tolerance).all():
        problems.append(f"{PROVE_NOTHING}: an output of zeros would pass")

    error, problem = _compare("out", _rows(expected, out, out.ndim == 3), expected.out, tolerance, expected)
    problems += problem
    lse_error = None
    if lse is not None:
        actual = _rows(expected, lse.swapaxes(-1, -2), lse.ndim == 2)
        limit = np.where(np.isfinite(expected.lse), lse_absolute + LSE_RELATIVE * np.abs(expected.lse), 0)
        lse_error, problem = _compare("lse", actual, expected.lse, limit, expected)
        problems += problem
    return Verdict(error, allowed, lse_error, (*problems, *_padding_problems(expected, out, lse)))


def rounding_error(expected: Expected) -> float:
    """Return half a unit in the last place of the largest output, in the MMAs' type, or in BF16 for FP8.

    Over many rows a baseline errs by at least this. Over a few, it may be exact by luck, as with one key.
    """
    fraction_bits = 10 if expected.dtype in ("float16", TF32) else 7
    largest = float(np.abs(expected.out).max(initial=0))
    return float(np.exp2(np.floor(np.log2(largest)) - fraction_bits - 1)) if largest else 0.0


def _padding_problems(expected: Expected, out: Any, lse: Any) -> Iterator[str]:
    if expected.padding is None:
        return
    sequences, tokens = np.nonzero(expected.padding)
    rows = replace(expected, sequences=sequences, tokens=tokens)
    if (_rows(rows, out, False) != 0).any():
        yield "out is not 0 past q_lens"
    if lse is not None and (_rows(rows, lse.swapaxes(-1, -2), False) != -np.inf).any():
        yield "lse is not -inf past q_lens"


def _rows(expected: Expected, array: Any, ragged: bool) -> np.ndarray:
    arithmetic = arithmetic_for(array)
    sequences, tokens = arithmetic.indices(expected.sequences), arithmetic.indices(expected.tokens)
    return arithmetic.to_numpy(arithmetic.wide(array[tokens] if ragged else array[sequences, tokens]))


def _last_place(values: np.ndarray, dtype: str) -> np.ndarray:
    info = ml_dtypes.finfo(numpy_dtype(dtype))
    magnitude = np.maximum(np.abs(values), float(info.smallest_normal))
    return np.asarray(np.exp2(np.floor(np.log2(magnitude)) - info.nmant))


def _compare(
    name: str, actual: np.ndarray, right: np.ndarray, tolerance: np.ndarray, expected: Expected
) -> tuple[float, list[str]]:
    if actual.shape != right.shape:
        return np.inf, [f"{name} has rows of shape {actual.shape[1:]}, not {right.shape[1:]}"]
    with np.errstate(invalid="ignore"):
        errors = np.where(actual == right, 0, np.abs(actual - right))
    errors[np.isnan(errors)] = np.inf
    wrong = errors > tolerance
    largest = float(errors.max(initial=0))
    if not wrong.any():
        return largest, []
    worst = np.unravel_index(np.argmax(np.where(wrong, errors, 0)), errors.shape)
    tokens = expected.tokens[np.nonzero(wrong)[0]]
    return largest, [
        f"{name} is wrong in {wrong.sum()} of {wrong.size} places (tokens {tokens.min()} to {tokens.max()}); "
        f"sequence {expected.sequences[worst[0]]}, token {expected.tokens[worst[0]]}, head {worst[1]} has "
        f"{actual[worst]:.6g} for {right[worst]:.6g} +- {tolerance[worst]:.2g}"
    ]
