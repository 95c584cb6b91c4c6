"""The keys that a layer's indexer chose: tokens in `indices`, or blocks in `block_indices`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import lang
from ..errors import ArgumentError
from ..torch._conventions import check_rank
from ..torch._operators import Options

TILE_ROWS = 64  # of which a query's list serves only as many as its group has heads


def options_for(module: Any, keywords: dict[str, Any], query: Tensor, key: Tensor, score: Any) -> Options:
    """Return the options with which `score` applies to the chosen keys alone."""
    tokens, blocks = keywords.get("indices"), keywords.get("block_indices")
    if tokens is None and blocks is None:
        return {"score": score}
    if tokens is not None:
        check_rank(3, "[batch, queries, n]", indices=tokens)
        lists, size = tokens[:, None], 1
    else:
        check_rank(4, "[batch, heads, queries, n]", block_indices=blocks)
        lists, size = blocks, getattr(getattr(module, "config", None), "index_block_size", 0)
        if not size:
            raise ArgumentError(
                "block_indices was given, and the layer's config has no index_block_size to say what they "
                'count; use attn_implementation="eager"'
            )
    (_, heads, queries, _), (_, kv_heads, keys, _) = query.shape, key.shape
    is_cheaper = queries == 1 or lists.shape[3] * size * TILE_ROWS < keys * (heads // kv_heads)
    is_trained = torch.is_grad_enabled() and (query.requires_grad or key.requires_grad)
    if is_cheaper and not is_trained and lists.shape[1] in (1, kv_heads, heads):
        return {"score": score, "key_blocks": lists, "block_size": (1, size)}
    return {"score": _hiding_others(lists, size, heads, keys, score)}


def _hiding_others(lists: Tensor, size: int, heads: int, keys: int, inner: Any) -> Callable[..., Any]:
    """Many queries then share each tile of keys."""
    blocks, group = -(-keys // size), heads // lists.shape[1]
    chosen = lists.new_zeros((*lists.shape[:3], blocks + 1), dtype=torch.bool)
    chosen = chosen.scatter(3, torch.where(lists < 0, blocks, lists).long(), True)

    def score(s: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        is_chosen = chosen[b, h // group, q_idx - lang.q_offset(), (kv_idx - lang.kv_offset()) // size]
        return lang.where(is_chosen, s if inner is None else inner(s, b, h, q_idx, kv_idx), -lang.inf)

    return score
