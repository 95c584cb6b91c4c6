"""Writes each format of an MLA cache, in the arrays' own framework and on their device."""

from __future__ import annotations

import math
import sys
from numbers import Real
from typing import Any

from attnc.runtime.arrays import numpy_dtype
from attnc.runtime.call import FLOATS
from attnc.runtime.latent import DEPTH, LATENT, CacheFormat, find_format

from .dtypes import LONG_NAMES, dtype_name
from .errors import ArgumentError

LARGEST_E4M3 = 448.0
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
    if tuple(values.shape[-1:]) != (DEPTH,) or dtype not in FLOATS:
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
    if isinstance(scale, Real):
        usable = math.isfinite(scale) and scale != 0
    else:
        usable = isinstance(scale, type(values)) and tuple(scale.shape) in ((), (1,))
        usable = usable and getattr(scale, "device", None) == getattr(values, "device", None)
    if not usable:
        shown = (
            scale
            if isinstance(scale, Real)
            else f"a {type(scale).__name__}{list(getattr(scale, 'shape', ()))}"
        )
        raise ArgumentError(
            f"kv_scale is {shown}; give a finite number that is not 0, or an array of one beside the values"
        )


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
