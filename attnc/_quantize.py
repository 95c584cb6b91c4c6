"""Writes each format of a cache, in the arrays' own framework and on their device."""

from __future__ import annotations

import sys
from dataclasses import replace
from itertools import pairwise
from numbers import Real
from typing import Any

from attnc.dialects.scale_order import INTERLEAVED_TOKENS, interleaved
from attnc.dtypes import FLOAT_DTYPES, LARGEST_QUANTIZED
from attnc.kernels.formats import KVFormat, find_kv_format
from attnc.kernels.latent import CacheFormat, find_format
from attnc.runtime.arrays import numpy_dtype

from .dtypes import LONG_NAMES, dtype_name
from .errors import ArgumentError, shown

E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
SMALLEST_F32, LARGEST_F32 = 2.0**-126, 2.0**128 - 2.0**104  # of its normal numbers
NEGLIGIBLE = 1e-20  # a block below this keeps a scale of 1, so that dividing by its scale cannot overflow


class _Arrays:
    """What NumPy and PyTorch spell differently."""

    def __init__(self, values: Any, name: str = "values") -> None:
        packages = {base.__module__.partition(".")[0] for base in type(values).__mro__} & {"numpy", "torch"}
        if not packages or not hasattr(values, "shape"):
            raise ArgumentError(
                f"{name} is a {type(values).__name__}; give a NumPy array or a PyTorch tensor"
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

    def fitting_scale(self, magnitudes: Any, top: float = LARGEST_QUANTIZED["e4m3"]) -> Any:
        """Return what brings the largest along the last axis to `top`."""
        largest = self.module.amax(magnitudes, -1)
        return self.cast(self.module.where(largest > NEGLIGIBLE, largest / top, 1.0), "f32")

    def exponent_of(self, scale: Any) -> Any:
        """Return the e8m0 byte of the least power of two that is no smaller, as an integer."""
        return ((scale.view(self.module.int32) + (2**23 - 1)) >> 23).clip(1, 254)

    def in_pages(self, first: Any, last: Any) -> Any:
        """Take bytes, `[..., page_size, n]`. Each page has all of `first`, and starts at a multiple of 16."""
        pages, size, width = first.shape[:-2], first.shape[-2], first.shape[-1] + last.shape[-1]
        parts = [part.reshape(*pages, size * part.shape[-1]) for part in (first, last)]
        padding = self.module.zeros_like(parts[0][..., : -size * width % 16])
        return self.joined([*parts, padding])[..., : size * width].reshape(*pages, size, width)

    def magnitudes(self, values: Any) -> Any:
        """Unused slots may hold NaN or infinity, which must not spoil a shared scale."""
        return self.module.where(self.module.isfinite(values), abs(values), 0.0)

    def whole_scale(self, values: Any, top: float) -> Any:
        return 1.0 if 0 in values.shape else self.fitting_scale(self.magnitudes(values).reshape(-1), top)

    def quantized(self, values: Any, scale: Any, dtype: str = "e4m3") -> Any:
        return self.cast((values / scale).clip(-LARGEST_QUANTIZED[dtype], LARGEST_QUANTIZED[dtype]), dtype)

    def e2m1_blocks(self, values: Any, block: int) -> tuple[Any, Any]:
        """Return bytes of two codes, and e4m3 scales. e2m1 has no NaN, so a block with one has that scale."""
        xp, rows, depth = self.module, values.shape[:-1], values.shape[-1]
        blocks = values.reshape(*rows, depth // block, block)
        scales = self.quantized(xp.amax(abs(blocks), -1), LARGEST_QUANTIZED["e2m1"])
        divisors = self.cast(scales, "f32")[..., None]
        sizes = xp.where(divisors > 0, abs(blocks) / xp.where(divisors > 0, divisors, 1.0), 0.0)
        codes = self.cast(blocks < 0, "u8") * 8
        for code, (low, high) in enumerate(pairwise(E2M1_MAGNITUDES)):  # a tie goes to the even code
            codes += sizes >= (low + high) / 2 if code % 2 else sizes > (low + high) / 2
        codes = codes.reshape(*rows, depth)
        return self.cast(codes[..., ::2] | codes[..., 1::2] << 4, "u8"), scales


def quantize(
    cache: str,
    *,
    q: Any = None,
    k: Any = None,
    v: Any = None,
    kv_cache: Any = None,
    q_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    kv_scale: Any = None,
) -> dict[str, Any]:
    """Return the keywords with which `attention`, or with a `kv_cache` `mla_decode`, reads these floats.

    K and V, or `kv_cache`, are written in the format `cache`, and Q in e4m3. A scale that is given is kept.
    """
    given = {"q": (q, q_scale), "k": (k, k_scale), "v": (v, v_scale), "kv_cache": (kv_cache, kv_scale)}
    if kv_cache is not None and (k is not None or v is not None):
        raise ArgumentError(
            "kv_cache was given, and so was k or v; quantize an MLA cache in a call of its own"
        )
    form = find_kv_format(cache) if kv_cache is None else find_format(cache)
    results = {"cache": cache}
    for name, (values, scale) in given.items():
        if values is None and scale is not None:
            raise ArgumentError(f"{name.removesuffix('_cache')}_scale was given without {name}; drop it")
        if values is None:
            continue
        if name == "kv_cache":
            results |= zip((name, "kv_scale"), pack_mla_cache(values, cache, kv_scale=scale))
        elif name == "q" and isinstance(form, CacheFormat) and form.rotary_is_scaled:
            if scale is not None:
                raise ArgumentError(f"q_scale was given, but the {cache!r} format finds each row's; drop it")
            results["q"], scales = pack_mla_cache(values, cache)
            results["q_scale"] = scales[..., 0]
        elif name == "q" and isinstance(form, CacheFormat) and form.q_dtype != "e4m3":
            raise ArgumentError(f"q was given, but the {cache!r} format takes it in {form.q_dtype}; drop it")
        else:
            results |= _in_format(name, values, scale, find_kv_format("e4m3" if name == "q" else cache))
    return {name: result for name, result in results.items() if result is not None}


def _in_format(name: str, values: Any, scale: Any, form: KVFormat) -> dict[str, Any]:
    arrays = _Arrays(values, name)
    _check_shape(name, values, form)
    values = arrays.cast(values, "f32")
    if scale is None:
        top = LARGEST_QUANTIZED[form.dtype] * (LARGEST_QUANTIZED["e4m3"] if form.block else 1)
        scale = arrays.whole_scale(values, top)
    else:
        by_head = [(values.shape[-2],), *([(len(values), values.shape[-2])] if values.ndim == 4 else [])]
        _check_scale(scale, values, f"{name}_scale", by_head)
    divisor = scale[..., None, :, None] if getattr(scale, "ndim", 0) else scale
    if not form.block:
        return {name: arrays.quantized(values, divisor, form.dtype), f"{name}_scale": scale}
    codes, scales = arrays.e2m1_blocks(values / divisor, form.block)
    if form.interleaves and name == "v":
        scales = _interleaved(arrays, scales)
    if not form.holds_scales:
        return {name: codes, f"{name}_block_scale": scales, f"{name}_scale": scale}
    pages, tokens, heads, depth = values.shape
    by_heads = (part.view(codes.dtype).swapaxes(1, 2) for part in (codes, scales))
    joined = arrays.joined([part.reshape(pages, heads * tokens * part.shape[-1]) for part in by_heads])
    return {
        name: joined.reshape(pages, heads, tokens, form.width(depth)).swapaxes(1, 2),
        f"{name}_scale": scale,
    }


def _check_shape(name: str, values: Any, form: KVFormat) -> None:
    dtype, shape = dtype_name(values.dtype), tuple(values.shape)
    has_pages = form.holds_scales or (form.interleaves and name == "v")
    group = INTERLEAVED_TOKENS if form.interleaves else 1
    fits = dtype in FLOAT_DTYPES and len(shape) in ((4,) if has_pages else (3, 4))
    unit = form.block * max(2, group) if form.block else 1
    if not fits or shape[-1] % unit or (has_pages and shape[1] % group):
        rows = f"pages, a multiple of {group} tokens" if group > 1 else "pages, page_size"
        depth = f"a depth that is a multiple of {unit}" if unit > 1 else "depth"
        raise ArgumentError(
            f"{name} is {dtype}{list(shape)}; for the {form.name!r} format, give floats of shape "
            f"[{rows if has_pages else '..., tokens'}, heads, {depth}]"
        )


def _interleaved(arrays: _Arrays, scales: Any) -> Any:
    import numpy as np

    (_, tokens, _, count), as_bytes = scales.shape, scales.view(arrays.module.uint8).swapaxes(1, 2)
    token, entry = interleaved(np.arange(tokens)[:, None], np.arange(count), count)
    moved = arrays.module.empty_like(as_bytes)
    moved[:, :, token, entry] = as_bytes
    return moved.swapaxes(1, 2).view(scales.dtype)


def pack_mla_cache(values: Any, cache: str, *, kv_scale: Any = None) -> tuple[Any, Any]:
    """Return `(kv_cache, kv_scale)` for `attnc.mla_decode`, from tokens of shape `[..., depth]`.

    A format with one scale uses `kv_scale` if it is given, so that new tokens can join an existing cache.
    """
    form, arrays = find_format(cache), _Arrays(values)
    dtype = dtype_name(values.dtype)
    wanted = f"{'page_size, ' * form.scales_end_page}{form.head_dim if form.is_bytes else 'depth'}"
    has_axes = len(values.shape) > form.scales_end_page and values.shape[-1] > 0
    if not has_axes or (form.is_bytes and values.shape[-1] != form.head_dim) or dtype not in FLOAT_DTYPES:
        raise ArgumentError(
            f"values is {dtype}{list(values.shape)}; "
            f"give floats of shape [..., {wanted}], latent values first"
        )
    form = replace(form, head_dim=values.shape[-1])
    if kv_scale is not None and not form.has_one_scale:
        raise ArgumentError(f"kv_scale was given, but the {cache!r} format has no single scale; drop it")
    if form.dtype not in LARGEST_QUANTIZED:
        return arrays.cast(values, form.dtype), None
    values = arrays.cast(values, "f32")
    if form.block is not None and form.dtype == "e2m1":
        parts = [arrays.joined([part]) for part in arrays.e2m1_blocks(values, form.block)]
        return arrays.in_pages(*parts) if form.scales_end_page else arrays.joined(parts), None
    if form.block is not None:
        return _with_token_scales(arrays, values, form, form.block)
    if kv_scale is not None:
        _check_scale(kv_scale, values, "kv_scale", [])
    else:
        kv_scale = arrays.whole_scale(values, LARGEST_QUANTIZED["e4m3"])
    return arrays.quantized(values, kv_scale), kv_scale


def _check_scale(scale: Any, values: Any, name: str, shapes: list[tuple[int, ...]]) -> None:
    """`shapes` are those that it may have, apart from one number's."""
    if isinstance(scale, Real):  # NumPy would round the limits to the scale's own type
        numbers = [scale if isinstance(scale, int) else float(scale)]
    else:
        fits = isinstance(scale, type(values)) and tuple(scale.shape) in ((), (1,), *shapes)
        if not fits or scale.device != values.device:
            others = "".join(f", or of shape {list(shape)}" for shape in shapes) + "," * bool(shapes)
            raise ArgumentError(
                f"{name} is {shown(scale)}; give a number, or an array of one{others} beside the values"
            )
        numbers = scale.reshape(-1).tolist() if _can_read(scale) else []
    for number in numbers:
        if not SMALLEST_F32 <= abs(number) <= LARGEST_F32:
            raise ArgumentError(
                f"{name} is {shown(number)}, which FP32 cannot divide by; "
                f"give a number from {SMALLEST_F32:.3g} to {LARGEST_F32:.2g} in size"
            )


def _can_read(array: Any) -> bool:
    """Reading a GPU's memory would wait for it, and a graph that is being traced has no values."""
    is_traced = "torch" in sys.modules and sys.modules["torch"].compiler.is_compiling()
    return str(array.device) == "cpu" and not is_traced


def _with_token_scales(arrays: _Arrays, values: Any, form: CacheFormat, block: int) -> tuple[Any, Any]:
    blocks = [values[..., start : min(start + block, form.depth)] for start in range(0, form.depth, block)]
    each = [arrays.fitting_scale(arrays.magnitudes(part))[..., None] for part in blocks]
    scales = arrays.module.concatenate(each, -1)
    stored = [scales]
    if form.scale_dtype == "e8m0":
        exponents = arrays.exponent_of(scales)
        scales, stored = (exponents << 23).view(scales.dtype), [arrays.cast(exponents, "u8")]
        stored.append(arrays.module.zeros_like(stored[0][..., : -form.token_scales % 8]))
    parts = [arrays.quantized(part, scales[..., n : n + 1]) for n, part in enumerate(blocks)]
    if not form.is_bytes:
        return arrays.joined(parts).view(parts[0].dtype), scales
    rotary = [arrays.cast(values[..., form.depth :] / (scales if form.rotary_is_scaled else 1.0), "bf16")]
    rotary = [] if form.rotary_at is None else rotary
    if form.scales_at is None:
        return arrays.joined([*parts, *rotary]), scales
    if form.scales_end_page:
        return arrays.in_pages(arrays.joined([*parts, *rotary]), arrays.joined(stored)), None
    return arrays.joined([*parts, *stored, *rotary]), None
