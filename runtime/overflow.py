"""Finds whether a value that was too large for a narrower type reached a simulated call's output.

Kernels round many values that they then discard: padding, and weights from a guessed maximum. So an overflow
alone proves nothing. The call runs again with each such value replaced, and its output must not change.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from attnc.errors import ArgumentError


class _Range(NamedTuple):
    name: str
    largest: float
    overflows_from: float  # half a unit in the last place further


_RANGES = {
    "f16": _Range("FP16", 65504.0, 65520.0),
    "bf16": _Range("BF16", 2.0**128 - 2.0**120, 2.0**128 - 2.0**119),
    "tf32": _Range("TF32", 2.0**128 - 2.0**117, 2.0**128 - 2.0**116),
}
_NEGATIVE_ZERO = 0x8000  # in FP16 and BF16


class Overflows:
    """Watches the FP32 values that the simulator rounds."""

    def __init__(self) -> None:
        self.largest: dict[str, float] = {}  # by the type that could not hold it
        self.replaces = False

    def __call__(self, values: Any, element: str) -> Any:
        if element not in _RANGES:
            return values
        too_large = np.abs(values) >= _RANGES[element].overflows_from
        if not too_large.any() or not (too_large := too_large & np.isfinite(values)).any():
            return values
        self.largest[element] = max(self.largest.get(element, 0.0), float(np.abs(values[too_large]).max()))
        # A sum turns -0 into +0, so only the output's own rounding leaves -0 there.
        return np.where(too_large, np.float32(-0.0), values) if self.replaces else values

    def check(self, output: bytes, with_replacements: bytes) -> None:
        if output == with_replacements:
            return
        first, second = (np.frombuffer(data, np.uint16) for data in (output, with_replacements))
        element = max(self.largest, key=self.largest.__getitem__)
        name, largest, _ = _RANGES[element]
        sizes = f"{name}, which ends at {largest:.5g}, and values reach {self.largest[element]:.3g}"
        if (second[first != second] == _NEGATIVE_ZERO).all():
            raise ArgumentError(
                f"the output overflows {sizes}; "
                "give out_dtype='f32' where the call takes it, or scale the values down"
            )
        wider = ", or give BF16 inputs, which have FP32's range" if element == "f16" else ""
        raise ArgumentError(
            f"the weights, or another factor of a product, overflow when they are rounded to {sizes}; "
            f"scale them down before the product, as in (weights / 1e4) @ v{wider}"
        )
