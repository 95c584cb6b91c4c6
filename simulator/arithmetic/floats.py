"""Floating-point instructions. The `.approx` forms return the correctly rounded result."""

from __future__ import annotations

from functools import reduce
from typing import Any

import numpy as np

from ..errors import Unsupported
from ..lanes import Array
from ..operands import Qualifiers
from .formula import Function, Signature, numpy_type, typed
from .integers import COMPARISONS

ROUNDINGS = ("rn", "rz", "rm", "rp")
_SMALLEST_NORMAL = {"f32": np.float32(2.0**-126), "bf16": np.float32(2.0**-126), "f16": np.float32(2.0**-14)}
_NATIVE: dict[str, Function] = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
_FUNCTIONS: dict[str, Function] = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "sqrt": np.sqrt,
    "rcp": np.reciprocal,
    "rsqrt": lambda a: 1 / np.sqrt(a),
}
FLOAT_COMPARISONS: dict[str, Function] = {
    **{name: COMPARISONS[name] for name in ("eq", "lt", "le", "gt", "ge")},
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": lambda a, b: a != b,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}


def flush(values: Array, kind: str = "f32") -> Array:
    """Subnormals become zeros of the same sign."""
    flushed: Array = values * (np.abs(values) >= _SMALLEST_NORMAL[kind])
    return flushed


def saturate(values: Array) -> Array:
    clamped: Array = np.fmin(np.fmax(values, 0), 1)
    return clamped


def round_towards(value: Array, dtype: np.dtype[Any], rounding: str, residue: Array | float = 0.0) -> Array:
    """Round `value + residue`, where the residue is what an f64 `value` had no room for."""
    nearest = value.astype(dtype)
    if rounding == "rn":
        return nearest
    widened = nearest.astype(np.float64)
    excess = np.where(widened == value, -residue, widened - value)
    if rounding == "rz":
        wrong, towards = excess * np.sign(widened) > 0, 0.0
    else:
        wrong, towards = (excess > 0, -np.inf) if rounding == "rm" else (excess < 0, np.inf)
    return np.where(wrong, np.nextafter(nearest, np.array(towards, dtype)), nearest)


def _rounded_sum(a: Array, b: Array, dtype: np.dtype[Any], rounding: str) -> Array:
    total = a + b
    if rounding == "rn":
        rounded: Array = total.astype(dtype)
        return rounded
    # Knuth's two-sum: exp2's range reduction adds a tiny number to a huge one and rounds down.
    part = total - a
    return round_towards(total, dtype, rounding, (a - (total - part)) + (b - part))


def _rounded(name: str, element: str, rounding: str) -> tuple[Function, int]:
    dtype = numpy_type(element)
    if element == "f64" and rounding != "rn":
        raise Unsupported("f64 arithmetic is modelled only with rounding to nearest")
    if name in _NATIVE and rounding == "rn" and element in ("f32", "f64"):
        return _NATIVE[name], 2
    # A product of two f32 values is exact in f64.
    wide = np.longdouble if element == "f64" else np.float64
    if name in ("fma", "mad"):
        return lambda a, b, c: _rounded_sum(
            a.astype(wide) * b.astype(wide), c.astype(wide), dtype, rounding
        ), 3
    if name in ("add", "sub"):
        sign = 1 if name == "add" else -1
        return lambda a, b: _rounded_sum(a.astype(wide), sign * b.astype(wide), dtype, rounding), 2
    if name in _NATIVE:
        return lambda a, b: round_towards(_NATIVE[name](a.astype(wide), b), dtype, rounding), 2
    return lambda a: round_towards(_FUNCTIONS[name](a.astype(np.float64)), dtype, rounding), 1


def _extremum(qualifiers: Qualifiers) -> Function:
    smaller = qualifiers.name == "min"
    choose: Function = (np.fmax, np.fmin)[smaller]
    if qualifiers.flag("NaN"):
        choose = (np.maximum, np.minimum)[smaller]
    if qualifiers.flag("abs"):
        return lambda *values: reduce(choose, map(np.abs, values))
    return lambda *values: reduce(choose, values)


def _property_test(qualifiers: Qualifiers, kind: str) -> Signature:
    tiny = np.finfo(numpy_type(kind)).tiny
    tests: dict[str, Function] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda a: ~np.isnan(a),
        "notanumber": np.isnan,
        "normal": lambda a: np.isfinite(a) & ((np.abs(a) >= tiny) | (a == 0)),
        "subnormal": lambda a: (np.abs(a) < tiny) & (a != 0),
    }
    return typed(tests[qualifiers.need(*tests)], "pred", kind)


def decode_float(qualifiers: Qualifiers, kind: str, operand_count: int) -> Signature:
    name, element = qualifiers.name, kind.removesuffix("x2")
    function: Function
    if name == "testp":
        return _property_test(qualifiers, kind)
    if name in ("min", "max"):
        function, arity = _extremum(qualifiers), 3 if operand_count == 3 else 2
    elif name in ("neg", "abs"):
        function, arity = np.negative if name == "neg" else np.abs, 1
    elif name == "copysign":
        function, arity = lambda sign, magnitude: np.copysign(magnitude, sign), 2
    elif name in (*_NATIVE, *_FUNCTIONS, "fma", "mad"):
        qualifiers.take("approx", "full")
        function, arity = _rounded(name, element, qualifiers.take(*ROUNDINGS) or "rn")
    else:
        raise Unsupported(f"the simulator does not know '{name}' on type {kind}")
    if qualifiers.flag("ftz") and element != "f64":
        function = _flushing(function, element)
    if qualifiers.flag("sat"):
        function = _then(function, saturate)
    if qualifiers.flag("relu"):
        function = _then(function, lambda values: np.maximum(values, 0))
    if kind == "f32x2":
        return Signature(typed(function, "f32", *["f32"] * arity).formula, kind, (kind,) * arity, halves=True)
    # In mixed precision, as in `fma.rn.f32.f16`, all operands but the addend are narrow.
    narrow = qualifiers.take("f16", "bf16") if kind == "f32" and name in ("add", "sub", "fma") else None
    return typed(function, kind, *[narrow or kind] * (arity - 1), kind)


def _flushing(function: Function, element: str) -> Function:
    return lambda *values: flush(function(*[flush(value, element) for value in values]), element)


def _then(function: Function, after: Function) -> Function:
    return lambda *values: after(function(*values))
