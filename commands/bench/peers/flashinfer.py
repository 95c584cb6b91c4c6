"""FlashInfer. It plans on the host, which a CUDA graph cannot hold, so its time leaves planning out."""

from __future__ import annotations

from typing import Any

import torch

from ..cases import SOFTCAP
from ..workload import Workload
from . import Call, import_peer

WORKSPACE_BYTES = 512 << 20


def flashinfer_call(work: Workload) -> Call:
    library, case = import_peer("flashinfer"), work.case
    workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=work.device)
    if case.cache:
        return _latent_call(import_peer("flashinfer.mla").BatchMLAPagedAttentionWrapper(workspace), work)

    (q, k, v), (q_starts, kv_starts, _, _) = work.arrays, work.offsets()
    q, sizes = q.flatten(0, -3), (case.q_heads, case.kv_heads, case.depth)
    options = {
        "window_left": case.window - 1,
        "logits_soft_cap": SOFTCAP if case.variant == "softcap" else None,
        "q_data_type": q.dtype,
        "kv_data_type": k.dtype,
    }
    of_prefill = {"head_dim_vo": case.v_depth, "causal": case.variant != "full", **options}
    if not case.page_size:
        wrapper = library.BatchPrefillWithRaggedKVCacheWrapper(workspace, "NHD")
        wrapper.plan(q_starts, kv_starts, *sizes, **of_prefill)
        arrays = work.packed
        return lambda: wrapper.run(*arrays)

    pages = (*_page_lists(work), (work.arguments["kv_lens"] - 1) % case.page_size + 1)
    if case.q_len == 1:
        wrapper = library.BatchDecodeWithPagedKVCacheWrapper(workspace, "NHD", use_tensor_cores=True)
        wrapper.plan(*pages, *sizes, case.page_size, **options)
    else:
        backend = "fa2" if case.is_decode else "auto"  # the one that its decode takes too
        wrapper = library.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend=backend)
        wrapper.plan(q_starts, *pages, *sizes, case.page_size, **of_prefill)
    scales = {name: work.arguments[name] for name in ("k_scale", "v_scale") if name in work.arguments}
    return lambda: wrapper.run(q, (k, v), **scales)


def _page_lists(work: Workload) -> tuple[Any, Any]:
    """Return where each sequence's page ids start, and the ids."""
    table, counts = work.arguments["page_table"], -(-work.arguments["kv_lens"] // work.case.page_size)
    used = torch.arange(table.shape[1], device=work.device) < counts[:, None]
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int(), table[used]


def _latent_call(wrapper: Any, work: Workload) -> Call:
    case, (q, kv_cache), latent = work.case, work.arrays, work.case.v_depth
    wrapper.plan(
        work.offsets()[0],
        *_page_lists(work),
        work.arguments["kv_lens"],
        case.q_heads,
        latent,
        case.depth - latent,
        case.page_size,
        case.variant == "causal",
        work.arguments["scale"],
        q.dtype,
        kv_cache.dtype,
    )
    rows = q.flatten(0, 1)
    parts = (rows[..., :latent].contiguous(), rows[..., latent:].contiguous())
    keys = (kv_cache[..., :latent], kv_cache[..., latent:])
    return lambda: wrapper.run(*parts, *keys)
