"""Elementwise functions. Those that the graph lacks are composed from those that it has."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from .value import Value, apply, as_value, cast, constant, constant_of, make, where

_LARGEST_UNROLLED_POWER = 64


def _unary(op: str) -> Callable[[Any], Value]:
    def function(x: Any) -> Value:
        return apply(op, x)

    function.__name__ = op
    return function


def _rounding(op: str) -> Callable[[Any], Value]:
    def function(x: Any) -> Value:
        value = as_value(x)
        return apply(op, value) if value.node.dtype == "f32" else value

    function.__name__ = op
    return function


exp, exp2, log, log2 = _unary("exp"), _unary("exp2"), _unary("log"), _unary("log2")
tanh, sin, cos = _unary("tanh"), _unary("sin"), _unary("cos")
sqrt, rsqrt = _unary("sqrt"), _unary("rsqrt")
floor, ceil, nearest = _rounding("floor"), _rounding("ceil"), _rounding("round")


def minimum(a: Any, b: Any) -> Value:
    return apply("min", a, b)


def maximum(a: Any, b: Any) -> Value:
    return apply("max", a, b)


def clamp(x: Any, min: Any = None, max: Any = None) -> Value:
    value = as_value(x) if min is None else maximum(x, min)
    return value if max is None else minimum(value, max)


def power(base: Any, exponent: Any) -> Value:
    base, exponent = as_value(base), as_value(exponent)
    known = constant_of(exponent)
    if known is None:
        return exp2(exponent) if constant_of(base) == 2 else apply("pow", base, exponent)
    if known in (0.5, -0.5):
        return sqrt(base) if known > 0 else rsqrt(base)
    if not abs(known) <= _LARGEST_UNROLLED_POWER or known != int(known):
        return apply("pow", base, exponent)
    if known < 0 or exponent.node.dtype == "f32":
        base = cast(base, "f32")
    product = _repeated_product(base, abs(int(known)))
    return 1.0 / product if known < 0 else product


def _repeated_product(base: Value, count: int) -> Value:
    if count <= 1:
        return base if count else constant(1, base.node.dtype)
    root = _repeated_product(base, count // 2)
    return root * root * base if count % 2 else root * root


def sigmoid(x: Any) -> Value:
    return 1.0 / (1.0 + exp(-cast(x, "f32")))


def relu(x: Any) -> Value:
    return maximum(x, 0)


def sign(x: Any) -> Value:
    value = as_value(x)
    return cast(where(value > 0, 1, where(value < 0, -1, 0)), value.node.dtype)


def trunc(x: Any) -> Value:
    value = as_value(x)
    return where(value < 0, ceil(value), floor(value)) if value.node.dtype == "f32" else value


def fmod(a: Any, b: Any) -> Value:
    """Return the remainder that has the sign of `a`, as in C."""
    value = as_value(a)
    magnitude = abs(value) % abs(as_value(b))
    return where(value < 0, -magnitude, magnitude)


def divide(a: Any, b: Any, rounding_mode: str | None = None) -> Value:
    value = as_value(a)
    if rounding_mode is None:
        return apply("div", value, b)
    if rounding_mode == "floor":
        return value // b
    if rounding_mode == "trunc":
        return (value - fmod(value, b)) // b
    raise ValueError(f"rounding_mode is {rounding_mode!r}, not None, 'floor' or 'trunc'")


def log1p(x: Any) -> Value:
    value = cast(x, "f32")
    # 1 + x drops the low bits of a small x, and the series keeps them.
    return where(abs(value) < 0.02, value * (1.0 + value * (value * (1 / 3) - 0.5)), log(1.0 + value))


def expm1(x: Any) -> Value:
    value = cast(x, "f32")
    return where(abs(value) < 0.02, value * (1.0 + value * (value * (1 / 6) + 0.5)), exp(value) - 1.0)


def softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Value:
    value = cast(x, "f32")
    return where(value * beta > threshold, value, log1p(exp(value * beta)) * (1 / beta))


def logaddexp(a: Any, b: Any) -> Value:
    larger, smaller = cast(maximum(a, b), "f32"), minimum(a, b)
    return where(larger == -math.inf, larger, larger + log1p(exp(smaller - larger)))


def erf(x: Any) -> Value:
    # Abramowitz and Stegun, formula 7.1.26: the absolute error is under 1.5e-7.
    value = cast(x, "f32")
    t = 1.0 / (1.0 + 0.3275911 * abs(value))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    return sign(value) * (1.0 - series * exp(-(value * value)))


def gelu(x: Any, approximate: str = "none") -> Value:
    value = cast(x, "f32")
    if approximate == "tanh":
        return 0.5 * value * (1.0 + tanh(math.sqrt(2 / math.pi) * (value + 0.044715 * value**3)))
    return 0.5 * value * (1.0 + erf(value * math.sqrt(0.5)))


def q_len() -> Value:
    """Return the number of queries in this sequence."""
    return make("q_len", (), "i32")


def kv_len() -> Value:
    """Return the number of keys in this sequence."""
    return make("kv_len", (), "i32")


def q_offset() -> Value:
    """Return the `q_idx` of this sequence's first query."""
    return make("q_offset", (), "i32")


def kv_offset() -> Value:
    """Return the `kv_idx` of this sequence's first key."""
    return make("kv_offset", (), "i32")
