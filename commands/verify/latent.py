"""MLA decode in float64. It reads each format from its documented bytes, apart from the writer's code."""

from __future__ import annotations

from typing import Any

import numpy as np

from attnc.compiler.targets import TARGETS

from .arithmetic import Arithmetic, arithmetic_for
from .formats import e2m1_values
from .reference import Expected, reference

BLOCKS = {"fp8_block32": 32, "fp8_block64": 64, "fp8_block128": 128}
# Of each token, in each page.
VALUE_BYTES_FIRST = {"fp8_flashmla_v4": 576, "fp8_flashmla_v41_split": 512, "nvfp4_flashmla_v41_split": 256}


def _scaled(arithmetic: Arithmetic, values: Any, scales: Any, block: int) -> Any:
    columns = arithmetic.indices([column // block for column in range(values.shape[-1])])
    return values * arithmetic.wide(scales)[..., columns]


def dequantized(kv_cache: Any, cache: str, kv_scale: Any = None) -> Any:
    """Return the tokens that a cache holds, as float64 [..., depth]."""
    arithmetic = arithmetic_for(kv_cache)

    def field(start: int, stop: int, dtype: str) -> Any:
        return arithmetic.wide(arithmetic.reinterpreted(kv_cache[..., start:stop], dtype))

    def powers(start: int, stop: int) -> Any:
        return 2.0 ** (field(start, stop, "uint8") - 127)

    if first := VALUE_BYTES_FIRST.get(cache):
        *pages, size, width = kv_cache.shape
        flat = kv_cache.reshape(*pages, size * width)
        parts = [flat[..., : size * first].reshape(*pages, size, first)]
        parts.append(flat[..., size * first :].reshape(*pages, size, width - first))
        kv_cache = arithmetic.module.concatenate([arithmetic.reinterpreted(x, "uint8") for x in parts], -1)
    if cache == "fp8_flashmla_v4":
        latent = _scaled(arithmetic, field(0, 448, "float8_e4m3fn"), powers(576, 583), 64)
        return arithmetic.module.concatenate([latent, field(448, 576, "bfloat16")], -1)
    if cache in ("fp8_flashmla_v41", "fp8_flashmla_v41_split"):
        return _scaled(arithmetic, field(0, 512, "float8_e4m3fn"), powers(512, 528), 32)
    if cache in ("nvfp4_flashmla_v41", "nvfp4_flashmla_v41_split"):
        rows = arithmetic.reinterpreted(kv_cache, "uint8")
        return e2m1_values(rows[..., :256], rows[..., 256:])
    if cache == "fp8_flashmla_nope":
        return _scaled(arithmetic, field(0, 512, "float8_e4m3fn"), field(512, 528, "float32"), 128)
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


def unscaled_queries(q: Any) -> Any:
    """Return rows of 640 bytes as BF16, which holds each of their values."""
    arithmetic = arithmetic_for(q)
    parts = (q[..., :512], "float8_e4m3fn"), (q[..., 512:], "bfloat16")
    values = [arithmetic.wide(arithmetic.reinterpreted(*part)) for part in parts]
    return arithmetic.stored(arithmetic.module.concatenate(values, -1), "bfloat16")


def has_fp8_mmas(cache: str, target: str) -> bool:
    return cache == "fp8_native" and target in TARGETS and TARGETS[target].mma == "tcgen05"


def as_blocks(lists: Any, lengths: Any, offsets: Any) -> list[np.ndarray]:
    """Return a list of tokens and its lengths as the reference's `key_blocks` take them."""
    lists = np.array(lists.tolist(), np.int64).reshape(tuple(lists.shape))
    lengths = np.array(lists.shape[-1] if lengths is None else lengths.tolist())
    lengths = np.broadcast_to(
        lengths[:, None] if lengths.ndim == 1 and offsets is None else lengths, lists.shape[:-1]
    )
    if offsets is not None:
        starts = np.array(offsets.tolist())
        rows = np.minimum(starts[:-1, None] + np.arange(np.diff(starts).max(initial=0)), len(lists) - 1)
        lists, lengths = lists[rows], lengths[rows]
    return [lists[:, None], lengths[:, None]]


def mla_reference(
    q: Any,
    kv_cache: Any,
    *,
    cache: str,
    kv_scale: Any = None,
    v_head_dim: int = 512,
    indices: Any = None,
    index_lens: Any = None,
    extra_kv_cache: Any = None,
    extra_cache: str | None = None,
    extra_kv_scale: Any = None,
    extra_indices: Any = None,
    extra_index_lens: Any = None,
    **arguments: Any,
) -> Expected:
    """Compute what `attnc.mla_decode` should return. The other arguments are those of `reference`."""

    def tokens(rows: Any, scale: Any, name: str | None = None) -> Any:
        return dequantized(rows[:, :, 0] if rows.ndim == 4 else rows, name or cache, scale)[:, :, None]

    if cache == "fp8_token" and q.shape[-1] == kv_cache.shape[-1]:
        scales = arguments.pop("q_scale")
        arguments["q_row_scale"] = scales[(..., *[None] * (q.ndim - scales.ndim))]
        q = unscaled_queries(q)
    keys, depth = tokens(kv_cache, kv_scale), q.shape[-1]
    if indices is not None:
        lists = as_blocks(indices, index_lens, offsets := arguments.get("cu_seqlens_q"))
        if arguments.get("page_table") is None:
            pool = keys.reshape(1, len(keys) * keys.shape[1], 1, depth)
            keys = arithmetic_for(q).module.broadcast_to(pool, (len(lists[0]), *pool.shape[1:]))
        if extra_kv_cache is not None:
            lists += as_blocks(extra_indices, extra_index_lens, offsets)
            extra = tokens(
                extra_kv_cache, kv_scale if extra_kv_scale is None else extra_kv_scale, extra_cache
            )
            arguments["extra_keys"] = extra.reshape(len(extra) * extra.shape[1], depth)
        arguments["key_blocks"] = tuple(lists)
    return reference(q, keys, keys[..., :v_head_dim], **arguments)
