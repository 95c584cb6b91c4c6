"""Reads a 4-bit cache from its documented bytes, apart from the writer's code."""

from __future__ import annotations

from typing import Any

from .arithmetic import E4M3, arithmetic_for

E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
PAGES_AT_ONCE = 4096


def e2m1_values(codes: Any, scales: Any) -> Any:
    """Return [..., depth] in float64, from bytes of codes and an e4m3 scale for each 16 columns."""
    arithmetic = arithmetic_for(codes)
    both = arithmetic.indices(codes)
    values = arithmetic.wide(E2M1)[arithmetic.module.stack([both & 15, both >> 4], -1)]
    by_block = (
        values.reshape(*scales.shape, 16) * arithmetic.wide(arithmetic.reinterpreted(scales, E4M3))[..., None]
    )
    return by_block.reshape(*codes.shape[:-1], 2 * codes.shape[-1])


def _parted(pages: Any) -> tuple[Any, Any]:
    """Take [pages, tokens, heads, bytes], whose strides say whether a page goes by heads or by tokens."""
    strides = pages.stride() if hasattr(pages, "stride") else pages.strides
    in_memory = pages.swapaxes(1, 2) if strides[2] > strides[1] else pages
    count, outer, inner, width = in_memory.shape
    flat, end = in_memory.reshape(count, outer * inner * width), outer * inner * width // 9 * 8
    parts = (
        flat[:, :end].reshape(count, outer, inner, width // 9 * 8),
        flat[:, end:].reshape(count, outer, inner, width // 9),
    )
    return parts if in_memory is pages else (parts[0].swapaxes(1, 2), parts[1].swapaxes(1, 2))


def _in_token_order(scales: Any) -> Any:
    """In each head's page, token t's scale s is entry 4S·(t // 4) + 4s + t % 4."""
    pages, tokens, heads, count = scales.shape
    grouped = scales.swapaxes(1, 2).reshape(pages, heads, tokens // 4, count, 4)
    return grouped.swapaxes(3, 4).reshape(pages, heads, tokens, count).swapaxes(1, 2)


def block_scaled(name: str, array: Any, scales: Any, cache: str) -> Any:
    """Return the tokens of `name`, which is k or v, before its own scale. BF16 holds them exactly."""
    arithmetic = arithmetic_for(array)
    if cache.startswith("nvfp4_vllm"):
        array, scales = _parted(array)
    scales = arithmetic.reinterpreted(scales, "uint8")
    if name == "v" and cache in ("nvfp4_trtllm", "nvfp4_vllm"):
        scales = _in_token_order(scales)
    starts = range(0, max(1, len(array)), PAGES_AT_ONCE)
    parts = (e2m1_values(array[at : at + PAGES_AT_ONCE], scales[at : at + PAGES_AT_ONCE]) for at in starts)
    return arithmetic.module.concatenate([arithmetic.stored(part, "bfloat16") for part in parts])
