"""Drop-ins for FlashMLA's decoding, and its sparse prefill."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from attnc.kernels.latent import LATENT
from attnc.kernels.programs import sink_outside_lse, with_row_statistics

from .. import masks
from .._mla_spec import MOST_HEADS
from ..errors import ArgumentError
from ._conventions import check_rank, in_terms_of, lse_with_infinity
from ._operators import check_tensors, mla_decode
from ._scalars import flag, integer, number

_NAMES = {
    "kv_cache": "k_cache",
    "page_table": "block_table",
    "kv_lens": "cache_seqlens",
    "scale": "softmax_scale",
    "sinks": "attn_sink",
    "index_lens": "topk_length",
    "extra_kv_cache": "extra_k_cache",
    "extra_indices": "extra_indices_in_kvcache",
    "extra_index_lens": "extra_topk_length",
}
_FP4_BYTES = 288  # of a token
_FP8_FORMATS = {584: "fp8_flashmla_v4", 528: "fp8_flashmla_v41", _FP4_BYTES: "nvfp4_flashmla_v41"}
_FP4_BESIDE = {f"fp8_flashmla_{name}": f"nvfp4_flashmla_{name}" for name in ("v41", "v41_split")}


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
    enable_batch_invariant: bool = False,
    *,
    cache: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the output and LSE of MLA decode, as `flash_mla.flash_mla_with_kvcache` computes them.

    `cache` names the format where FlashMLA's releases differ, as they do for 528 bytes.
    """
    if integer("head_dim_v", head_dim_v) != LATENT:
        raise ArgumentError(f"head_dim_v is {head_dim_v}; give {LATENT}, the depth of MLA's values")
    check_rank(4, "[batch, tokens, heads, depth]", q=q)
    check_tensors(k_cache=k_cache)
    if attn_sink is not None and getattr(attn_sink, "shape", None) != (q.shape[2],):
        raise ArgumentError(f"attn_sink has the wrong shape; give a logit for each of {q.shape[2]} heads")
    by_type = "f16" if q.dtype == torch.float16 else "bf16"
    if flag("is_fp8_kvcache", is_fp8_kvcache):
        by_type = _FP8_FORMATS.get(k_cache.shape[-1], "fp8_flashmla")
    options = {
        "scale": q.shape[-1] ** -0.5 if softmax_scale is None else number("softmax_scale", softmax_scale),
        "mask": masks.causal() if flag("causal", causal) else None,
        "cache": by_type if cache is None else cache,
        "batch_invariant": flag("enable_batch_invariant", enable_batch_invariant),
        "return_lse": True,
    }
    lists = {
        "index_lens": topk_length,
        "extra_kv_cache": extra_k_cache,
        "extra_indices": extra_indices_in_kvcache,
        "extra_index_lens": extra_topk_length,
    }
    if indices is not None:
        if causal:
            raise ArgumentError(
                "causal is set, and indices has slots, which have no order; list only earlier keys"
            )
        if options["cache"] in _FP4_BESIDE and getattr(extra_k_cache, "shape", ())[-1:] == (_FP4_BYTES,):
            return _finished(*_in_two_formats(q, k_cache, indices, lists, options), attn_sink)
        sink = {} if attn_sink is None else {"sinks": attn_sink, "program": sink_outside_lse}
        out, lse = in_terms_of(
            _NAMES, mla_decode, q, k_cache, None, None, indices=indices, **lists, **sink, **options
        )
        return out, lse_with_infinity(lse)
    for name, value in lists.items():
        if value is not None:
            raise ArgumentError(
                f"{_NAMES[name]} was given, but it goes with indices; give those too, or drop it"
            )
    check_rank(2, "[batch, max_pages]", block_table=block_table)
    check_rank(1, "[batch]", cache_seqlens=cache_seqlens)
    parts = [
        in_terms_of(_NAMES, mla_decode, *part, block_table, cache_seqlens, **options)
        for part in _by_kv_head(q, k_cache)
    ]
    out, lse = parts[0]
    if len(parts) > 1:
        out, lse = torch.cat([part[0] for part in parts], 2), torch.cat([part[1] for part in parts], 1)
    return _finished(out, lse, attn_sink)


def _in_two_formats(
    q: Tensor, k_cache: Tensor, indices: Tensor, lists: dict[str, Any], options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """A kernel reads one format, so each cache gets a call, and the two are merged."""
    if lists["extra_indices"] is None:
        raise ArgumentError("extra_k_cache was given without extra_indices_in_kvcache; give both, or neither")

    def part(names: dict[str, str], rows: Tensor, slots: Tensor, lengths: Any, **changes: Any) -> Any:
        return in_terms_of(
            names, mla_decode, q, rows, None, None, indices=slots, index_lens=lengths, **options | changes
        )

    extra = {name: f"extra_{name}" for name in ("kv_cache", "indices", "index_lens")}
    first = part(_NAMES, k_cache, indices, lists["index_lens"])
    second = part(
        _NAMES | {name: _NAMES[own] for name, own in extra.items()},
        lists["extra_kv_cache"],
        lists["extra_indices"],
        lists["extra_index_lens"],
        cache=_FP4_BESIDE[options["cache"]],
    )
    lse = torch.logaddexp(first[1], second[1])
    share = torch.where(lse == -torch.inf, 0.0, torch.exp(second[1] - lse)).transpose(1, 2)[..., None]
    return torch.lerp(first[0].float(), second[0].float(), share).to(first[0].dtype), lse


def _finished(out: Tensor, lse: Tensor, attn_sink: Tensor | None) -> tuple[Tensor, Tensor]:
    if attn_sink is not None:
        # FlashMLA leaves its sink out of the LSE, which the kernel's own sinks cannot.
        kept = torch.where(lse == -torch.inf, 0.0, torch.sigmoid(lse - attn_sink[:, None]))
        out = (out * kept.transpose(1, 2)[..., None]).to(out.dtype)
    return out, lse_with_infinity(lse)


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, the highest score and the LSE, as `flash_mla.flash_mla_sparse_fwd` computes them.

    Unlike the original's, the output and the LSE have gradients.
    """
    check_rank(3, "[tokens, heads, depth]", q=q, kv=kv)
    check_rank(3, "[tokens, 1, n]", indices=indices)
    if kv.shape[1] != 1 or tuple(indices.shape[:2]) != (q.shape[0], 1):
        raise ArgumentError(
            f"kv has shape {list(kv.shape)} and indices {list(indices.shape)}; "
            f"give [keys, 1, depth] and [{q.shape[0]}, 1, n]"
        )
    if topk_length is not None:
        check_rank(1, "[tokens]", topk_length=topk_length)
    options = {
        "scale": number("sm_scale", sm_scale),
        "v_head_dim": integer("d_v", d_v),
        "indices": indices.transpose(0, 1),
        "index_lens": None if topk_length is None else topk_length[None],
        "sinks": attn_sink,
        "program": with_row_statistics,
    }
    names = {**_NAMES, "kv_cache": "kv", "scale": "sm_scale", "v_head_dim": "d_v"}
    out, highest, lse = in_terms_of(names, mla_decode, q[None], kv, None, None, **options)
    return out[0], highest[0, ..., 0].detach(), lse[0, ..., 0]


def _by_kv_head(q: Tensor, k_cache: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return views of the queries and their cache, each of which one MLA kernel takes."""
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
