"""MLA decode in float64. It reads each format from its documented bytes, apart from the writer's code."""

from __future__ import annotations

from typing import Any

from attnc.compiler.targets import TARGETS

from .arithmetic import Arithmetic, arithmetic_for
from .reference import Expected, reference

BLOCKS = {"fp8_block32": 32, "fp8_block64": 64, "fp8_block128": 128}


def _scaled(arithmetic: Arithmetic, values: Any, scales: Any, block: int) -> Any:
    columns = arithmetic.indices([column // block for column in range(values.shape[-1])])
    return values * arithmetic.wide(scales)[..., columns]


def dequantized(kv_cache: Any, cache: str, kv_scale: Any = None) -> Any:
    """Return the tokens that a cache holds, as float64 [..., 576]."""
    arithmetic = arithmetic_for(kv_cache)

    def field(start: int, stop: int, dtype: str) -> Any:
        return arithmetic.wide(arithmetic.reinterpreted(kv_cache[..., start:stop], dtype))

    if cache == "fp8_flashmla":
        latent = _scaled(arithmetic, field(0, 512, "float8_e4m3fn"), field(512, 528, "float32"), 128)
        return arithmetic.module.concatenate([latent, field(528, 656, "bfloat16")], -1)
    if cache == "fp8_token":
        parts = [field(0, 512, "float8_e4m3fn"), field(512, 640, "bfloat16")]
        return arithmetic.module.concatenate(parts, -1) * arithmetic.wide(kv_scale)
    values = arithmetic.wide(kv_cache)
    if cache in BLOCKS:
        return _scaled(arithmetic, values, kv_scale, BLOCKS[cache])
    return values if kv_scale is None else values * arithmetic.wide(kv_scale)


def has_fp8_mmas(cache: str, target: str) -> bool:
    return cache == "fp8_native" and target in TARGETS and TARGETS[target].mma == "tcgen05"


def mla_reference(q: Any, kv_cache: Any, *, cache: str, kv_scale: Any = None, **arguments: Any) -> Expected:
    """Compute what `attnc.mla_decode` should return. The other arguments are those of `reference`."""
    rows = kv_cache[:, :, 0] if kv_cache.ndim == 4 else kv_cache
    keys = dequantized(rows, cache, kv_scale)[:, :, None]
    return reference(q, keys, keys[..., :512], **arguments)
