"""`cvt`, in all its forms."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

import ml_dtypes
import numpy as np

from ..errors import Unsupported
from ..lanes import Array
from ..operands import Qualifiers
from .floats import ROUNDINGS, flush, round_towards, saturate
from .formula import Function, Signature, numpy_type, typed

_TO_INTEGRAL: dict[str, Function] = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_TF32_DROPPED_BITS = 13
# If set, it gets the FP32 values of each conversion to a float, with that type, and returns those to convert.
before_rounding: ContextVar[Callable[[Array, str], Array] | None] = ContextVar(
    "before_rounding", default=None
)


def decode_conversion(qualifiers: Qualifiers) -> Signature:
    result, source = qualifiers.type(), qualifiers.type()
    if result[0] in "su" and source[0] in "su":
        return _between_integers(result, source, qualifiers.flag("sat"))
    stages: list[Function] = []
    flushes = qualifiers.flag("ftz")
    if flushes and source == "f32":
        stages.append(flush)
    if integral := qualifiers.take(*_TO_INTEGRAL):
        stages.append(_TO_INTEGRAL[integral])
    if result[0] in "su":
        qualifiers.flag("sat")  # Conversion from a float always saturates.
        stages.append(lambda values: _to_integer(values, result))
    else:
        element = result.removesuffix("x2")
        if source == "f32":
            stages.append(
                lambda values: watch(values, element) if (watch := before_rounding.get()) else values
            )
        stages += _to_float(qualifiers, element)
        if flushes and result == "f32":
            stages.append(flush)

    def convert(values: Array) -> Array:
        for stage in stages:
            values = stage(values)
        return values

    if result.endswith("x2") and not source.endswith("x2"):
        return typed(lambda high, low: convert(_interleave(low, high)), result, source, source)
    return typed(convert, result, source)


def _interleave(low: Array, high: Array) -> Array:
    shape = max(low.shape, high.shape, key=len)
    pairs = np.empty((*shape[:-1], 2 * shape[-1]), low.dtype)
    pairs[..., 0::2], pairs[..., 1::2] = low, high
    return pairs


def _between_integers(result: str, source: str, saturating: bool) -> Signature:
    dtype = numpy_type(result)
    if not saturating:
        return typed(lambda values: values.astype(dtype), result, source)
    into, of = np.iinfo(dtype), np.iinfo(numpy_type(source))
    low, high = max(into.min, of.min), min(into.max, of.max)
    return typed(lambda values: np.clip(values, low, high).astype(dtype), result, source)


def _to_integer(values: Array, kind: str) -> Array:
    dtype = numpy_type(kind)
    limits = np.iinfo(dtype)
    wide = np.where(np.isnan(values), 0, values.astype(np.float64))
    too_large = wide >= float(limits.max)
    inside = np.maximum(np.where(too_large, 0, wide), float(limits.min)).astype(dtype)
    return np.where(too_large, dtype.type(limits.max), inside)


def _to_float(qualifiers: Qualifiers, element: str) -> list[Function]:
    stages: list[Function] = []
    if qualifiers.flag("sat"):
        stages.append(saturate)
    if qualifiers.flag("relu"):
        stages.append(lambda values: np.maximum(values, 0))
    if element == "tf32":
        rounding = qualifiers.need("rna", "rn", "rz")
        return [*stages, lambda values: _to_tf32(values, rounding)]
    dtype = numpy_type(element)
    if qualifiers.flag("satfinite"):
        largest = float(ml_dtypes.finfo(dtype).max)
        stages.append(lambda values: np.clip(values, -largest, largest))
    rounding = qualifiers.take(*ROUNDINGS) or "rn"
    if rounding != "rn" and dtype.itemsize == 1:
        raise Unsupported("conversion to an 8-bit float rounds only to nearest")
    return [*stages, lambda values: round_towards(values, dtype, rounding)]


def _to_tf32(values: Array, rounding: str) -> Array:
    bits = values.view(np.uint32)
    half = 1 << (_TF32_DROPPED_BITS - 1)
    nudge = half - 1 + (bits >> _TF32_DROPPED_BITS & 1) if rounding == "rn" else half * (rounding == "rna")
    return np.where(np.isnan(values), 0x7FFFE000, (bits + nudge) >> _TF32_DROPPED_BITS << _TF32_DROPPED_BITS)
