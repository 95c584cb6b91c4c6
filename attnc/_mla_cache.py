"""Writes each format of an MLA cache, in the arrays' own framework and on their device."""

from __future__ import annotations

import sys
from numbers import Real
from typing import Any

from attnc.dtypes import FLOAT_DTYPES
from attnc.kernels.latent import DEPTH, LATENT, CacheFormat, find_format
from attnc.runtime.arrays import numpy_dtype

from .dtypes import LONG_NAMES, dtype_name
from .errors import ArgumentError, shown

LARGEST_E4M3 = 448.0
SMALLEST_F32, LARGEST_F32 = 2.0**-126, 2.0**128 - 2.0**104  # of its normal numbers
NEGLIGIBLE = 1e-20  # a block below this keeps a scale of 1, so that dividing by its scale cannot overflow


class _Arrays:
    """What NumPy and PyTorch spell differently."""

    def __init__(self, values: Any) -> None:
        packages = {base.__module__.partition(".")[0] for base in type(values).__mro__} & {"numpy", "torch"}
        if not packages or not hasattr(values, "shape"):
            raise ArgumentError(
                f"values is a {type(values).__name__}; give a NumPy array or a PyTorch tensor"
            )
        self._is_torch = "torch" in packages
        self.module: Any = sys.modules["torch" if self._is_torch else "numpy"]

    def cast(self, array: Any, dtype: str) -> Any:
        if self._is_torch:
            return array.to(getattr(self.module, LONG_NAMES[dtype])).contiguous()
        return self.module.asarray(array).astype(numpy_dtype(dtype), order="C")

    def joined(self, parts: list[Any]) -> Any:
        """Return the bytes of each part's rows, side by side."""
        return self.module.concatenate([part.view(self.module.uint8) for part in parts], -1)

    def fitting_scale(self, magnitudes: Any) -> Any:
        """Return what brings the largest along the last axis to the top of e4m3's range."""
        largest = self.module.amax(magnitudes, -1)
        return self.cast(self.module.where(largest > NEGLIGIBLE, largest / LARGEST_E4M3, 1.0), "f32")

    def magnitudes(self, values: Any) -> Any:
        """Unused slots may hold NaN or infinity, which must not spoil a shared scale."""
        return self.module.where(self.module.isfinite(values), abs(values), 0.0)

    def quantized(self, values: Any, scale: Any) -> Any:
        return self.cast((values / scale).clip(-LARGEST_E4M3, LARGEST_E4M3), "e4m3")


def pack_mla_cache(values: Any, cache: str, *, kv_scale: Any = None) -> tuple[Any, Any]:
    """Return `(kv_cache, kv_scale)` for `attnc.mla_decode`, from tokens of shape `[..., 576]`.

    A format with one scale uses `kv_scale` if it is given, so that new tokens can join an existing cache.
    """
    form, arrays = find_format(cache), _Arrays(values)
    dtype = dtype_name(values.dtype)
    if tuple(values.shape[-1:]) != (DEPTH,) or dtype not in FLOAT_DTYPES:
        raise ArgumentError(
            f"values is {dtype}{list(values.shape)}; give floats of shape [..., {DEPTH}], latent values first"
        )
    if kv_scale is not None and not form.has_one_scale:
        raise ArgumentError(f"kv_scale was given, but the {cache!r} format has no single scale; drop it")
    if form.dtype != "e4m3":
        return arrays.cast(values, form.dtype), None
    values = arrays.cast(values, "f32")
    if form.block is not None:
        return _with_token_scales(arrays, values, form, form.block)
    if kv_scale is not None:
        _check_scale(kv_scale, values)
    elif 0 in values.shape:
        kv_scale = 1.0
    else:
        kv_scale = arrays.fitting_scale(arrays.magnitudes(values).reshape(-1))
    return arrays.quantized(values, kv_scale), kv_scale


def _check_scale(scale: Any, values: Any) -> None:
    number: Any = scale
    if not isinstance(scale, Real):
        fits = isinstance(scale, type(values)) and tuple(scale.shape) in ((), (1,))
        if not fits or scale.device != values.device:
            raise ArgumentError(
                f"kv_scale is {shown(scale)}; give a number, or an array of one beside the values"
            )
        if not _can_read(scale):
            return
        number = scale.item()
    elif not isinstance(scale, int):
        number = float(scale)  # NumPy would round the limits to the scale's own type
    if not SMALLEST_F32 <= abs(number) <= LARGEST_F32:
        raise ArgumentError(
            f"kv_scale is {shown(number)}, which FP32 cannot divide by; "
            f"give a number from {SMALLEST_F32:.3g} to {LARGEST_F32:.2g} in size"
        )


def _can_read(array: Any) -> bool:
    """Reading a GPU's memory would wait for it, and a graph that is being traced has no values."""
    is_traced = "torch" in sys.modules and sys.modules["torch"].compiler.is_compiling()
    return str(array.device) == "cpu" and not is_traced


def _with_token_scales(arrays: _Arrays, values: Any, form: CacheFormat, block: int) -> tuple[Any, Any]:
    blocks = [values[..., start : min(start + block, form.depth)] for start in range(0, form.depth, block)]
    each = [arrays.fitting_scale(arrays.magnitudes(part))[..., None] for part in blocks]
    parts = [arrays.quantized(part, scale) for part, scale in zip(blocks, each, strict=True)]
    scales = arrays.module.concatenate(each, -1)
    if form.rotary_at is None:
        return arrays.joined(parts).view(parts[0].dtype), scales
    rotary = arrays.cast(values[..., LATENT:] / (scales if form.rotary_is_scaled else 1.0), "bf16")
    if form.scales_at is None:
        return arrays.joined([*parts, rotary]), scales
    return arrays.joined([*parts, scales, rotary]), None
