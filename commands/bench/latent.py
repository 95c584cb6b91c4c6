"""The MLA cases' inputs, and how attnc and each peer run them."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch

from attnc import pack_mla_cache

from ..verify.accuracy import judge
from ..verify.latent import has_fp8_mmas, mla_reference
from ..verify.reference import Expected
from .contenders import FLASHINFER_WORKSPACE_BYTES, Call, UnsupportedError, device_target, import_peer
from .workload import Workload


class LatentWorkload(Workload):
    """`arrays` and `arguments` are what `attnc.mla_decode` takes, the mask aside."""

    def _make_arrays(self, queries: tuple[int, ...], keys: tuple[int, ...]) -> tuple[Any, ...]:
        case = self.case
        assert case.cache is not None
        q = self._normal(*queries, case.q_heads, case.depth)
        kv_cache, kv_scale = pack_mla_cache(self._normal(*keys, case.depth), case.cache)
        self.arguments.update(scale=case.depth**-0.5, kv_scale=kv_scale)
        if case.cache == "fp8_native":
            q, self.arguments["q_scale"] = pack_mla_cache(q, case.cache)
        return q, kv_cache

    def _reference(self, fp8_mmas: bool) -> Expected:
        assert self.case.cache is not None
        return mla_reference(
            *self.arrays, cache=self.case.cache, mask=self.mask, fp8_mmas=fp8_mmas, **self.arguments
        )

    @cached_property
    def expected(self) -> Expected:
        target = "" if self.device == "cpu" else device_target()
        return self._reference(has_fp8_mmas(self.case.cache or "", target))

    def problem_with_peer(self, out: Any) -> str | None:
        if self.case.cache != "fp8_native":
            return self.problem_with(out)
        verdict = judge(self._reference(fp8_mmas=True), out)  # FlashMLA multiplies in FP8 on Hopper too
        return None if verdict.passed else str(verdict)


def flashmla_call(work: Workload) -> Call:
    flash_mla, case = import_peer("flash_mla"), work.case
    (q, kv_cache), table, lengths = work.arrays, work.arguments["page_table"], work.arguments["kv_lens"]
    options = {"softmax_scale": work.arguments["scale"], "causal": case.variant == "causal"}
    # The first call fills this plan and later ones reuse it, so FlashMLA's time leaves planning out.
    plan, _ = flash_mla.get_mla_metadata()
    if case.cache == "fp8_native":
        plan.tile_scheduler_metadata, plan.num_splits = flash_mla.get_mla_decoding_metadata(
            lengths, case.q_len * case.q_heads, 1, is_fp8_kvcache=True, use_legacy=True
        )
        q_scale, kv_scale = (work.arguments[name].reshape(1) for name in ("q_scale", "kv_scale"))
        options.update(is_fp8_kvcache=True, descale_q=q_scale, descale_k=kv_scale)
    elif case.cache != "bf16":
        raise UnsupportedError("reads this format only in sparse decode")
    keys = kv_cache[:, :, None]
    return lambda: flash_mla.flash_mla_with_kvcache(
        q, keys, table, lengths, case.v_depth, plan, use_legacy=True, **options
    )[0]


def flashinfer_mla_call(work: Workload) -> Call:
    mla, case = import_peer("flashinfer.mla"), work.case
    (q, kv_cache), table, lengths = work.arrays, work.arguments["page_table"], work.arguments["kv_lens"]
    page_size, latent = kv_cache.shape[1], case.v_depth
    counts = (lengths + page_size - 1) // page_size
    workspace = torch.zeros(FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8, device=work.device)
    wrapper = mla.BatchMLAPagedAttentionWrapper(workspace)
    wrapper.plan(
        torch.arange(case.batch + 1, dtype=torch.int32, device=work.device) * case.q_len,
        torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int(),
        table[torch.arange(table.shape[1], device=work.device) < counts[:, None]],
        lengths,
        case.q_heads,
        latent,
        case.depth - latent,
        page_size,
        case.variant == "causal",
        work.arguments["scale"],
        q.dtype,
        kv_cache.dtype,
    )
    rows = q.flatten(0, 1)
    parts = (rows[..., :latent].contiguous(), rows[..., latent:].contiguous())
    keys = (kv_cache[..., :latent], kv_cache[..., latent:])
    return lambda: wrapper.run(*parts, *keys).view(*q.shape[:-1], latent)


LATENT_PEER_CALLS = {"flashmla": flashmla_call, "flashinfer": flashinfer_mla_call}
