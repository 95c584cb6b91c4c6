"""FlashMLA. The first call fills a plan and later ones reuse it, so its time leaves planning out."""

from __future__ import annotations

from typing import Any

import torch

from ..workload import Workload
from . import Call, import_peer


def _sparse_call(flash_mla: Any, work: Workload) -> Call:
    (q, kv_cache), indices, scale = work.arrays, work.arguments["indices"], work.arguments["scale"]
    if not work.case.is_decode:
        lists = indices[0, :, None]
        return lambda: flash_mla.flash_mla_sparse_fwd(q[0], kv_cache, lists, scale, use_legacy=True)[0]
    keys, (plan, _) = kv_cache[:, :, None], flash_mla.get_mla_metadata()
    options = {"softmax_scale": scale, "is_fp8_kvcache": True, "indices": indices, "use_legacy": True}
    return lambda: flash_mla.flash_mla_with_kvcache(q, keys, None, None, work.case.v_depth, plan, **options)[
        0
    ]


def flashmla_call(work: Workload) -> Call:
    flash_mla, case = import_peer("flash_mla"), work.case
    if case.listed:
        return _sparse_call(flash_mla, work)
    (q, kv_cache), table, lengths = work.arrays, work.arguments["page_table"], work.arguments["kv_lens"]
    options = {"softmax_scale": work.arguments["scale"], "causal": case.variant == "causal"}
    plan, _ = flash_mla.get_mla_metadata()
    if case.cache == "fp8_native":
        plan.tile_scheduler_metadata, plan.num_splits = flash_mla.get_mla_decoding_metadata(
            lengths, case.q_len * case.q_heads, 1, is_fp8_kvcache=True, use_legacy=True
        )
        q_scale, kv_scale = (
            torch.tensor([float(work.arguments[name])], device=work.device)
            for name in ("q_scale", "kv_scale")
        )
        options.update(is_fp8_kvcache=True, descale_q=q_scale, descale_k=kv_scale)
    keys = kv_cache[:, :, None]
    return lambda: flash_mla.flash_mla_with_kvcache(
        q, keys, table, lengths, case.v_depth, plan, use_legacy=True, **options
    )[0]
