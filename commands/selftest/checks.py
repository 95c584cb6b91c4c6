"""What the self-test checks. Together the checks reach every kind of kernel."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from attnc import attention, merge, mla_decode
from attnc._targets import target_for
from attnc.runtime.frameworks import describe

from ..verify.accuracy import judge
from ..verify.latent_scenario import LatentScenario
from ..verify.scenario import Scenario, expected_for, placed
from .device_array import DeviceArray, Memory
from .gradient_checks import GRADIENT_CHECKS, GradientCheck

REPEATS = 3
MOST_ROWS_CHECKED = 300


@dataclass(frozen=True)
class Check:
    scenario: Scenario | LatentScenario
    num_splits: int | None = None
    target: str | None = None  # otherwise the GPU's best
    merged: bool = False  # judge the merge of the call's partial results

    def run(self, memory: Memory, **options: Any) -> tuple[bool, str]:
        """Return whether the check passed, and a line about it."""
        arguments = self.scenario.arguments()
        on_device = placed(arguments, lambda values: DeviceArray(values, memory))
        on_device |= {"num_splits": self.num_splits, "target": self.target, **options}
        results = [[array.to_numpy() for array in self._call(on_device, memory)] for _ in range(REPEATS)]

        longest = max(self.scenario.q_lens)
        step = (longest // MOST_ROWS_CHECKED) | 1  # odd, so that the rows fall at every place in a tile
        target = target_for(describe("q", on_device["q"]).device, on_device["target"]).name
        expected = expected_for(arguments, target, rows=range((longest - 1) % step, longest, step))
        verdict = judge(expected, *results[0])
        if verdict.passed and len({b"".join(x.tobytes() for x in result) for result in results}) > 1:
            return False, f"{verdict}, but {REPEATS} equal calls gave different bits"
        return verdict.passed, str(verdict)

    def _call(self, arguments: dict[str, Any], memory: Memory) -> Any:
        if isinstance(self.scenario, LatentScenario):
            return mla_decode(**arguments, return_lse=True)
        if not self.merged:
            return attention(**arguments, return_lse=True)
        out, partials = attention(**arguments, return_partials=True)
        with np.errstate(divide="ignore"):
            lses = DeviceArray(partials.max.to_numpy() + np.log(partials.sum.to_numpy()), memory)
        return merge(
            partials.out, lses, arguments.get("sinks"), out_dtype=out.dtype, target=arguments["target"]
        )


def _prefill(**fields: Any) -> Check:
    return Check(Scenario([531] * 2, [900] * 2, **{"heads": 4, "kv_heads": 2, "depth": 128, **fields}))


def _serving(q_lens: list[int], num_splits: int | None = None, **fields: Any) -> Check:
    common: dict[str, Any] = {"heads": 8, "kv_heads": 2, "depth": 128, "mask": "causal", "page_size": 16}
    return Check(Scenario(q_lens, [3000, 129, 0, 517], **(common | fields)), num_splits)


def _mla(q_lens: list[int], num_splits: int | None = None, **fields: Any) -> Check:
    return Check(LatentScenario(q_lens, [3000, 129, 0, 517], **{"mask": "causal", **fields}), num_splits)


CHECKS: dict[str, Check | GradientCheck] = {
    "one tile": Check(Scenario([128], [128], heads=1, depth=128)),
    "no mask, FP16": _prefill(dtype="f16"),
    "causal, BF16": _prefill(mask="causal"),
    "more queries than keys": Check(Scenario([700], [130], heads=4, kv_heads=2, depth=128, mask="causal")),
    "more tiles than SMs": Check(Scenario([1100] * 6, [1100] * 6, heads=16, kv_heads=4, mask="causal")),
    "depth 72, groups of 3": _prefill(depth=72, heads=6, mask="user-per-head"),
    "depth 192, values of 128": _prefill(depth=192, v_depth=128, mask="causal"),
    "window, soft cap, sinks": _prefill(mask="window", score="softcap", sinks=True),
    "documents, ALiBi": _prefill(mask="user-documents", score="alibi"),
    "mask with a hole, bias": _prefill(mask="any-of", score="bias"),
    "depth 256": _prefill(depth=256, mask="causal"),
    "depth 512": _prefill(depth=512, mask="causal"),
    "ragged prefill": _serving([300, 129, 7, 0], ragged=True, page_size=None),
    "paged prefill": _serving([200] * 4),
    "paged decode": _serving([1] * 4),
    "decode in 5 splits, sinks": _serving([1] * 4, num_splits=5, sinks=True),
    "tree decode, pages of 1": _serving([6, 6, 0, 6], ragged=True, mask="tree", page_size=1),
    "decode, FP8 cache": _serving([1] * 4, fp8_scales="head"),
    "decode, depth 512": _serving([1] * 4, depth=512),
    "prefill and decode at once": _serving([1, 129, 0, 300], ragged=True),
    "padded prefill, FP32 output": _serving([300, 129, 7, 0], sinks=True, out_dtype="f32"),
    "depth 512, FP8 pages, sinks": _serving(
        [200] * 4, depth=512, fp8_scales="head", sinks=True, mask="user-per-head"
    ),
    "FP8 Q, K and V": _prefill(dtype="e4m3", fp8_scales="head", mask="causal"),
    "FP8 MMAs": _prefill(dtype="e4m3", fp8_scales="sequence", fp8_mma=True, mask="causal"),
    "decode, NVFP4 cache": _serving([1] * 4, fp8_scales="head", kv_format="nvfp4_trtllm"),
    "prefill, NVFP4 cache": _prefill(fp8_scales="head", kv_format="nvfp4", mask="causal"),
    "decode, depth 512, pages of 1": _serving([1] * 4, depth=512, page_size=1),
    "mask with an exact map": _prefill(mask="user-stripes"),
    "lists of blocks": _prefill(block_size=(128, 64), mask="causal"),
    "decode over lists of blocks": _serving([1] * 4, block_size=(1, 16), listed=20),
    "FP32 prefill": _prefill(dtype="f32", mask="causal"),
    "FP32 decode": _serving([1] * 4, dtype="f32"),
    "merge of partial results": replace(_serving([2] * 4, num_splits=5, sinks=True), merged=True),
    "decode for sm_80": replace(_serving([1] * 4, sinks=True), target="sm_80"),
    "MLA for sm_80": replace(_mla([1] * 4), target="sm_80"),
    "MLA, 16 heads": _mla([1] * 4),
    "MLA, 128 heads, unsplit": _mla([2] * 4, num_splits=1, heads=128, sinks=True),
    "MLA, ragged, pages of 5": _mla([8, 1, 0, 3], heads=48, ragged=True, page_size=5, score="softcap"),
    "MLA, FP8 with one scale": _mla([1] * 4, cache="fp8", sinks=True),
    "MLA, FP8 block scales": _mla([2] * 4, cache="fp8_block32", heads=48),
    "MLA, native FP8": _mla([1] * 4, cache="fp8_native", heads=128),
    "MLA, native FP8, 16 heads": _mla([2] * 4, cache="fp8_native", sinks=True),
    "MLA, FP8 token scales": _mla([1] * 4, cache="fp8_token", heads=64),
    "MLA, 656-byte tokens": _mla([1] * 4, cache="fp8_flashmla", heads=128),
    "MLA, 656 bytes, 16 heads": _mla([1] * 4, cache="fp8_flashmla"),
    "MLA, 640-byte queries": _mla([2] * 4, cache="fp8_token", heads=128, quantized_q=True),
    "MLA, lists of tokens": _mla([2] * 4, heads=128, indices="slots", listed=500, mask=None),
    "MLA, lists in two caches": _mla(
        [1] * 4, cache="fp8_flashmla_v4", heads=64, indices="slots", extra_page_size=2, mask=None
    ),
    "MLA, lists, 16 heads": _mla([1] * 4, cache="fp8_flashmla", indices="positions", listed=300),
    **GRADIENT_CHECKS,
}
