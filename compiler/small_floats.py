"""Rounds FP32 to types of 8 bits or fewer with integer arithmetic, which every target has."""

from __future__ import annotations

from typing import NamedTuple

from attnc.dialects.types import f32, i32
from attnc.dialects.values import Val, select
from attnc.dtypes import LARGEST_QUANTIZED

_FRACTION, _BIAS = 23, 127  # of FP32


class SmallFloat(NamedTuple):
    exponent: int  # bits
    fraction: int
    largest: float
    nan: int  # its code; 0 if the type has none

    @property
    def bias(self) -> int:
        return (1 << self.exponent - 1) - 1

    def nearest(self, value: Val) -> Val:
        """Return the nearest magnitude that the type holds, with ties to even. It saturates."""
        size = value.apply("math.absf").min(self.largest)
        # Adding a power of two, whose last place is the type's last place at this size, rounds to that.
        power = size.max(2.0 ** (1 - self.bias)).bitcast(i32()) & (0xFF << _FRACTION)
        shifter = (power + (_FRACTION - self.fraction << _FRACTION)).bitcast(f32())
        return (size + shifter) - shifter

    def code(self, value: Val) -> Val:
        """Return the bits of the nearest value, in an i32."""
        # Scaled so, its exponent field is the type's, and the type's subnormals are FP32's.
        bits = (self.nearest(value) * 2.0 ** (self.bias - _BIAS)).bitcast(i32()) >> _FRACTION - self.fraction
        sign = value.bitcast(i32()) >> 31 << self.exponent + self.fraction
        return select(value.eq(value), bits | sign, self.nan)


SMALL_FLOATS = {
    "e4m3": SmallFloat(4, 3, LARGEST_QUANTIZED["e4m3"], 0x7F),
    "e5m2": SmallFloat(5, 2, LARGEST_QUANTIZED["e5m2"], 0x7F),
    "e2m1": SmallFloat(2, 1, LARGEST_QUANTIZED["e2m1"], 0),
}
