"""A case's inputs, in attnc's form and in those that peers take, and the check of its result."""

from __future__ import annotations

from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch.nn.attention.flex_attention import create_block_mask

from attnc._targets import target_for

from ..verify import storage
from ..verify.accuracy import judge
from ..verify.arrays import TorchArrays
from ..verify.latent import has_fp8_mmas, mla_reference
from ..verify.latent_scenario import LatentScenario
from ..verify.reference import Expected, reference
from ..verify.scenario import Scenario
from .cases import DOCUMENT_TOKENS, Case
from .specs import functions_of

CHECKED_ROWS = 300


def device_target() -> str:
    return target_for(torch.cuda.current_device(), None).name


def scenario_of(case: Case) -> Scenario | LatentScenario:
    """Without traps, as not every peer ignores what lies past a sequence's end."""
    common: dict[str, Any] = {"heads": case.q_heads, "page_size": case.page_size, "ragged": case.ragged}
    common |= {"q_lens": case.q_lens, "kv_lens": case.kv_lens, "spread": case.spread, "traps": False}
    if case.cache:
        common |= {"indices": "slots", "listed": case.listed} if case.listed else {}
        return LatentScenario(**common, cache=case.cache)
    common |= {"dtype": "e4m3" if case.fp8_mma else "bf16", "kv_format": case.kv_format}
    return Scenario(**common, kv_heads=case.kv_heads, depth=case.depth, v_depth=case.v_depth)


class Workload:
    """`arrays` and `arguments` are what attnc's kernel takes."""

    def __init__(self, case: Case, device: str = "cuda") -> None:
        self.case, self.device, self.put = case, device, partial(torch.tensor, device=device)
        self.mask, self.score = functions_of(case, self.put, torch.tanh)
        self.arguments = scenario_of(case).arguments(TorchArrays(device)) | {"scale": case.depth**-0.5}
        self.arguments.pop("cache", None)
        self.arrays = [self.arguments.pop(name) for name in (("q", "kv_cache") if case.cache else "qkv")]
        self._expected: dict[bool, Expected] = {}

    @cached_property
    def packed(self) -> list[Any]:
        """The arrays as [tokens, heads, depth], with the cache copied out of its pages."""
        (q, *cache), page_size = self.arrays, self.case.page_size
        if page_size:
            sequence, place = map(self.put, storage.positions(np.array(self.case.kv_lens)))
            pages = self.arguments["page_table"][sequence, place // page_size].long()
            cache = [array[pages, place % page_size] for array in cache]
        if self.case.cache:
            cache = [array[:, None] for array in cache]
        return [array.flatten(0, -3) for array in (q, *cache)]

    @property
    def dense(self) -> list[Any]:
        """The same as [batch, tokens, heads, depth]. Lengths must be equal."""
        return [array.unflatten(0, (self.case.batch, -1)) for array in self.packed]

    @cached_property
    def block_mask(self) -> Any:
        batch = self.case.batch if self.case.variant == "documents" else None
        return create_block_mask(self.mask, batch, None, self.case.q_len, self.case.q_len, device=self.device)

    def offsets(self) -> tuple[Any, Any, int, int]:
        """Where `packed`'s queries and keys start, and the most of each. A document counts as a sequence."""
        both = [np.array(self.case.q_lens), np.array(self.case.kv_lens)]
        if self.case.variant == "documents":
            documents = np.bincount(np.arange(self.case.q_len) // DOCUMENT_TOKENS)
            both = [np.tile(documents, self.case.batch)] * 2
        q_starts, kv_starts = (self.put(storage.offsets(lengths)) for lengths in both)
        return q_starts, kv_starts, int(both[0].max()), int(both[1].max())

    def expected(self, fp8_mmas: bool = False) -> Expected:
        if fp8_mmas not in self._expected:
            case = self.case
            step = sum(case.q_lens) // CHECKED_ROWS | 1  # odd, so that rows fall at every place in a tile
            rows = (
                range(case.q_len) if case.is_decode else sorted({*range(0, case.q_len, step), case.q_len - 1})
            )
            options = {"mask": self.mask, "score": self.score, "rows": rows, **self.arguments}
            self._expected[fp8_mmas] = (
                mla_reference(*self.arrays, cache=case.cache, fp8_mmas=fp8_mmas, **options)
                if case.cache
                else reference(*self.arrays, cache=case.kv_format, fp8_mma=case.fp8_mma, **options)
            )
        return self._expected[fp8_mmas]

    def problem_with(self, out: Any, is_peer: bool = False) -> str | None:
        """Say what is wrong with a result, if anything is."""
        if not bool(torch.isfinite(out).all()):
            return "the output is not finite everywhere"
        case, target = self.case, "" if self.device == "cpu" else device_target()
        # FlashMLA multiplies in FP8 on Hopper too.
        expected = self.expected(case.cache == "fp8_native" and (is_peer or has_fp8_mmas(case.cache, target)))
        out = out.reshape(*self.arrays[0].shape[:-1], case.v_depth)
        # Under a causal mask the first rows are large, and their tolerance would hide errors in the rest.
        starts = storage.offsets(np.array(case.q_lens))[expected.sequences] if case.ragged else 0
        early = expected.tokens - starts < case.q_len // 8
        verdicts = (judge(expected.only(rows), out) for rows in (early, ~early))
        return next((str(verdict) for verdict in verdicts if not verdict.passed), None)
