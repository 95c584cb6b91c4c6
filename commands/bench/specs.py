"""The spec of each case, and its compilation ahead of a run. Nothing here needs PyTorch or a GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from attnc import Attention, MLADecode, compile, masks
from attnc.errors import ArgumentError
from attnc.runtime.choice import Situation

from .cases import CASES, HOST, Case, select

Function = Callable[..., Any]


def spec_of(case: Case, mask: Function | None = None, score: Function | None = None) -> Attention | MLADecode:
    """`mask` and `score` are the workload's, which the V cases need."""
    mask = masks.causal() if case.variant == "causal" else mask
    if case.cache is not None:
        assert case.page_size is not None
        return MLADecode(
            heads=case.q_heads, cache=case.cache, page_size=case.page_size, max_q_len=case.q_len, mask=mask
        )
    return Attention(
        q_heads=case.q_heads,
        kv_heads=case.kv_heads,
        head_dim=case.depth,
        v_head_dim=case.v_depth,
        dtype="bf16",
        kv_dtype="e4m3" if case.fp8_cache else None,
        page_size=case.page_size,
        ragged=case.ragged,
        max_q_len=1 if case.is_decode else None,
        mask=mask,
        score=score,
    )


def precompile(
    cases: Sequence[str] = ("D", "M"), target: str = "sm_90a", sm_count: int = 132, schedule: Any = None
) -> None:
    """Put in the kernel cache each entry that `cases` will ask for on a GPU with `sm_count` SMs."""
    for case in (CASES[name] for name in select(cases) if name != HOST):
        if case.variant not in ("full", "causal"):
            raise ArgumentError(f"{case.name}'s functions capture tensors of the GPU; leave it out")
        entries = compile(spec_of(case), target, schedule)._entries
        keys = max(case.kv_lens) + -max(case.kv_lens) % (case.page_size or 1)
        situation = Situation(case.batch, case.q_len, case.batch * case.q_len, keys, sm_count)
        entries.compiled(entries.choose(situation._replace(ragged_keys=case.ragged)))
