"""The spec of each case, and its compilation ahead of a run. Nothing here needs PyTorch or a GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from attnc import Attention, MLADecode, compile, masks, table
from attnc.runtime.choice import Situation

from . import block_masks
from .cases import CASES, DOCUMENT_TOKENS, HOST, SOFTCAP, Case, select

Function = Callable[..., Any]


def tables_of(case: Case) -> dict[str, np.ndarray]:
    if case.variant == "alibi":
        return {"slopes": np.exp2(-8 * np.arange(1, case.q_heads + 1, dtype=np.float32) / case.q_heads)}
    if case.variant == "documents":
        return {"ids": np.tile(np.arange(case.q_len, dtype=np.int32) // DOCUMENT_TOKENS, (case.batch, 1))}
    return {}


def functions_of(
    case: Case, put: Function = table, tanh: Function = np.tanh
) -> tuple[Function | None, Function | None]:
    """Return the mask and score. With PyTorch's `put` and `tanh`, Flex and the reference run them too."""

    def causal(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return kv_idx <= q_idx

    if case.has_block_mask:
        return block_masks.mask_of(case.variant, case.q_len, put), None
    if case.variant == "window":
        window = case.window
        return lambda b, h, q_idx, kv_idx: (kv_idx <= q_idx) & (q_idx - kv_idx < window), None
    if case.variant == "softcap":
        return causal, lambda s, b, h, q_idx, kv_idx: SOFTCAP * tanh(s / SOFTCAP)
    if case.variant == "alibi":
        slopes = put(tables_of(case)["slopes"])
        return causal, lambda s, b, h, q_idx, kv_idx: s + slopes[h] * (kv_idx - q_idx)
    if case.variant == "documents":
        ids = put(tables_of(case)["ids"])
        return lambda b, h, q_idx, kv_idx: (kv_idx <= q_idx) & (ids[b, q_idx] == ids[b, kv_idx]), None
    return causal if case.variant == "causal" else None, None


def spec_of(case: Case, mask: Function | None = None, score: Function | None = None) -> Attention | MLADecode:
    """`mask` and `score` take the place of the case's own, whose arrays are on the host."""
    if case.variant == "causal":
        mask = masks.causal()
    elif mask is None:
        mask, score = functions_of(case)
    if case.cache is not None:
        assert case.page_size is not None
        return MLADecode(
            heads=case.q_heads,
            cache=case.cache,
            page_size=case.page_size,
            max_q_len=case.q_len,
            mask=mask,
            indices="slots" if case.listed else None,
        )
    return Attention(
        q_heads=case.q_heads,
        kv_heads=case.kv_heads,
        head_dim=case.depth,
        v_head_dim=case.v_depth,
        dtype="e4m3" if case.fp8_mma else "bf16",
        cache=case.kv_format,
        fp8_mma=case.fp8_mma,
        page_size=case.page_size,
        ragged=case.ragged,
        max_q_len=case.q_len if case.is_decode else None,
        mask=mask,
        score=score,
        block_size=(block_masks.BLOCK,) * 2 if case.has_block_mask else None,
        full_blocks=case.has_block_mask,
    )


def situation_of(case: Case, sm_count: int) -> Situation:
    """What picks the entry. In a call, a ragged sequence is known only to be no longer than them all."""
    total_q, ragged_keys = sum(case.q_lens), case.ragged and not case.page_size
    queries = total_q if case.ragged and not case.is_decode else case.q_len
    keys = (
        sum(case.kv_lens) if ragged_keys else max(case.kv_lens) + -max(case.kv_lens) % (case.page_size or 1)
    )
    return Situation(case.batch, queries, total_q, keys, sm_count, ragged_keys=ragged_keys)


def precompile(
    cases: Sequence[str] = ("D", "M"), target: str = "sm_90a", sm_count: int = 132, schedule: Any = None
) -> None:
    """Put in the kernel cache each entry that `cases` will ask for on a GPU with `sm_count` SMs."""
    for case in (CASES[name] for name in select(cases) if name != HOST):
        entries = compile(spec_of(case), target, schedule)._entries
        entries.compiled(entries.choose(situation_of(case, sm_count)))
