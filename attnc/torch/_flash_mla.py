"""Drop-ins for FlashMLA's dense decoding."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from attnc.kernels.latent import LATENT

from .. import masks
from .._mla_spec import MOST_HEADS
from ..errors import ArgumentError
from ._conventions import check_rank, in_terms_of, lse_with_infinity, refuse
from ._operators import check_tensors, mla_decode
from ._scalars import flag, integer, number

_NAMES = {
    "kv_cache": "k_cache",
    "page_table": "block_table",
    "kv_lens": "cache_seqlens",
    "scale": "softmax_scale",
}


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[None, None]:
    """Return placeholders: attnc's kernels divide the keys on the device, so there is nothing to plan."""
    return None, None


@torch.no_grad()  # FlashMLA's is invisible to autograd
def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: Any,
    num_splits: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the output and LSE of MLA decode, as `flash_mla.flash_mla_with_kvcache` computes them."""
    sparse = {
        "indices": indices,
        "extra_k_cache": extra_k_cache,
        "extra_indices_in_kvcache": extra_indices_in_kvcache,
        "topk_length": topk_length,
        "extra_topk_length": extra_topk_length,
    }
    for name, value in sparse.items():
        if value is not None:
            raise refuse(name, "has no top-k sparse MLA", "attend to the whole cache, through block_table")
    if integer("head_dim_v", head_dim_v) != LATENT:
        raise ArgumentError(f"head_dim_v is {head_dim_v}; give {LATENT}, the depth of MLA's values")
    check_rank(4, "[batch, tokens, heads, 576]", q=q)
    check_rank(2, "[batch, max_pages]", block_table=block_table)
    check_rank(1, "[batch]", cache_seqlens=cache_seqlens)
    if attn_sink is not None and getattr(attn_sink, "shape", None) != (q.shape[2],):
        raise ArgumentError(f"attn_sink has the wrong shape; give a logit for each of {q.shape[2]} heads")
    plain_format = "f16" if q.dtype == torch.float16 else "bf16"
    options = {
        "scale": q.shape[-1] ** -0.5 if softmax_scale is None else number("softmax_scale", softmax_scale),
        "mask": masks.causal() if flag("causal", causal) else None,
        "cache": "fp8_flashmla" if flag("is_fp8_kvcache", is_fp8_kvcache) else plain_format,
        "return_lse": True,
    }
    parts = [
        in_terms_of(_NAMES, mla_decode, *part, block_table, cache_seqlens, **options)
        for part in _by_kv_head(q, k_cache)
    ]
    out, lse = parts[0]
    if len(parts) > 1:
        out, lse = torch.cat([part[0] for part in parts], 2), torch.cat([part[1] for part in parts], 1)
    if attn_sink is not None:
        # FlashMLA leaves its sink out of the LSE, which the kernel's own sinks cannot.
        kept = torch.where(lse == -torch.inf, 0.0, torch.sigmoid(lse - attn_sink[:, None]))
        out = (out * kept.transpose(1, 2)[..., None]).to(out.dtype)
    return out, lse_with_infinity(lse)


def _by_kv_head(q: Tensor, k_cache: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return views of the queries and their cache, each of which one MLA kernel takes."""
    check_tensors(k_cache=k_cache)
    heads, kv_heads = q.shape[2], k_cache.shape[2] if k_cache.ndim == 4 else 1
    if kv_heads == 0 or heads % kv_heads:
        raise ArgumentError(
            f"q has {heads} heads and k_cache has {kv_heads}; make the first a multiple of the second"
        )
    if kv_heads == 1 and heads <= MOST_HEADS:
        return [(q, k_cache)]
    caches = k_cache.unbind(2) if k_cache.ndim == 4 else [k_cache]
    groups = zip(q.chunk(kv_heads, 2), caches)
    return [(queries, cache) for group, cache in groups for queries in group.split(MOST_HEADS, 2)]
