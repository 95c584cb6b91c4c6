"""The attention of `generate_batch`, whose cache and sequences Transformers manages."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import masks, scores
from ..torch import _conventions
from ..torch._append import append
from ._attention import BY_QUERY, refuse_keywords


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    cache: Any,
    cu_seq_lens_q: Tensor,
    cu_seq_lens_k: Tensor | dict[str, Tensor],
    block_table: Tensor | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    dropout: float = 0.0,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """The tensors are `[1, heads, tokens, depth]`, with the sequences end to end."""
    refuse_keywords(module, keywords)
    for name in BY_QUERY:
        if keywords.get(name) is not None:
            raise _conventions.refuse(name, "takes none in continuous batching", "use generate")
    window = cache.sliding_windows[module.layer_idx]  # 1 if there is none
    if isinstance(cu_seq_lens_k, dict):
        cu_seq_lens_k = cu_seq_lens_k["full_attention" if window == 1 else "sliding_attention"]
    options = {
        "mask": masks.sliding_window(None if window == 1 else window - 1),
        "scale": scaling,
        "sinks": s_aux,
    }
    options["score"] = scores.softcap(softcap) if softcap else None
    if block_table is None:
        k, v = cache.update(key, value, module.layer_idx, keywords["read_index"], keywords["write_index"])
        options.update(cu_seqlens_q=cu_seq_lens_q, cu_seqlens_k=cu_seq_lens_k)
        return _conventions.attend_any_depth(query[0].transpose(0, 1), k, v, options)[None], None

    # Every sequence has one new token, and the cache is read where it lies.
    group, layer = cache.layer_index_to_group_indices[module.layer_idx]
    q, k, v = (tensor.permute(2, 0, 1, 3) for tensor in (query, key, value))
    k_cache, v_cache = (
        each[layer].unflatten(0, (-1, cache.block_size)) for each in (cache.key_cache, cache.value_cache)
    )
    lengths, pages = cu_seq_lens_k[: q.shape[0] + 1].diff(), block_table[group]
    arrays = {"new_k": k, "new_v": v, "k_cache": k_cache, "v_cache": v_cache, "page_table": pages}
    append({**arrays, "cache_lens": lengths - 1}, False, False)  # a GPU skips the requests that pad a graph
    options.update(kv_lens=lengths, page_table=pages)
    return _conventions.attend_any_depth(q, k_cache, v_cache, options).transpose(0, 1), None
