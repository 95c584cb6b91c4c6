"""Mathematical functions from the special-function unit.

Nothing here may make ptxas emit a subroutine call, as exact division and square roots do: a call anywhere
in a kernel serializes all its wgmmas.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from mlir import ir
from mlir.dialects import llvm

from attnc.dialects.creation import create
from attnc.dialects.types import f32, i32
from attnc.dialects.values import Val, constant, elementwise, fma, select

from .inline_ptx import approximate_tanh

# 2^f = 1 + f * (c0 + f * (c1 + f * c2)) on [-1/2, 1/2], with a relative error of 1.02e-4 (a minimax fit).
EXP2_COEFFICIENTS = (0.69328293, 0.24221098, 0.05500893)
EXPONENT_BIAS = 127
MANTISSA_BITS = 23
# Adding this rounds to an integer, and leaves it in the low bits.
ROUNDING_SUMMAND = 1.5 * 2**MANTISSA_BITS
TAU_HIGH, TAU_LOW = 6.2831854820251465, -1.7484555314695172e-07  # 2 pi, split over two floats


def _special(name: str) -> Callable[[Val], Val]:
    return lambda x: Val(llvm.call_intrinsic(f32(), f"llvm.nvvm.{name}", [x.ssa], [], []))


exp2, log2 = _special("ex2.approx.ftz.f32"), _special("lg2.approx.f")


def reciprocal(x: Val) -> Val:
    return Val(create("nvvm.rcp.approx.ftz.f", [x], [f32()]).result)


def _divide(a: Val, b: Val) -> Val:
    """One Newton step makes exact quotients exact, which floor(a / b) depends on."""
    inverse = reciprocal(b)
    rough = a * inverse
    refined = fma(fma(-b, rough, a), inverse, rough)
    return select(refined.eq(refined), refined, rough)


def _periodic(name: str) -> Callable[[Val], Val]:
    def apply(x: Val) -> Val:
        turns = (x * (1 / math.tau)).apply("math.roundeven")  # the unit is accurate only within one turn
        return _special(name)(fma(turns, -TAU_LOW, fma(turns, -TAU_HIGH, x)))

    return apply


def _power(base: Val, exponent: Val) -> Val:
    magnitude = exp2(exponent * log2(base.apply("math.absf")))
    whole, even = (x.apply("math.floor").eq(x) for x in (exponent, exponent * 0.5))
    if_negative = select(whole, select(even, magnitude, -magnitude), math.nan)
    return select(exponent.eq(0.0), 1.0, select(base < 0.0, if_negative, magnitude))


def _floor_divide(a: Val, b: Val) -> Val:
    quotient = elementwise("arith.divsi", [a, b])
    return quotient - ((quotient * b).ne(a) & ((a ^ b) < 0)).to(a.element)


FUNCTIONS: dict[str, Callable[..., Val]] = {
    "arith.floordivsi": _floor_divide,
    "arith.divf": _divide,
    "math.exp2": exp2,
    "math.exp": lambda x: exp2(x * math.log2(math.e)),
    "math.log2": log2,
    "math.log": lambda x: log2(x) * math.log(2),
    "math.tanh": lambda x: Val(approximate_tanh(x.ssa)),
    "math.sqrt": _special("sqrt.approx.f"),
    "math.rsqrt": _special("rsqrt.approx.f"),
    "math.sin": _periodic("sin.approx.f"),
    "math.cos": _periodic("cos.approx.f"),
    "math.powf": _power,
}


def polynomial_exp2(values: list[ir.Value], join: Callable[[list[Val]], Val]) -> Val:
    """2^x on the FMA units: -inf gives exactly 0, but NaN is lost. `join` packs the values side by side."""

    def spread(number: float) -> Val:
        return join([constant(number)] * len(values))

    x = join([Val(value).max(-float(EXPONENT_BIAS)) for value in values])
    rounded = x + spread(ROUNDING_SUMMAND)
    fraction = x - (rounded - spread(ROUNDING_SUMMAND))
    result = spread(EXP2_COEFFICIENTS[-1])
    for coefficient in (*EXP2_COEFFICIENTS[-2::-1], 1.0):
        result = fma(result, fraction, spread(coefficient))
    power = rounded.bitcast(i32()) << join([constant(MANTISSA_BITS)] * len(values))
    return (result.bitcast(i32()) + power).bitcast(f32())
