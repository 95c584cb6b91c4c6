"""A case's inputs on the GPU, its mask and score functions, and the check of its result."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

from ..verify.accuracy import judge
from ..verify.reference import Expected, reference
from .cases import Case

WINDOW = 1024
SOFTCAP = 50.0
DOCUMENT_TOKENS = 1500
FP8_SCALE = 0.013  # spreads a normal distribution over e4m3's range, and is no power of two
CHECKED_ROW_STEP = 29  # odd, so that the rows fall at every place in a tile

Function = Callable[..., Any]


class Workload:
    """`arrays` and `arguments` are what `attnc.attention` takes, the mask and score aside."""

    def __init__(self, case: Case, device: str = "cuda") -> None:
        self.case = case
        self.device = device
        self.generator = torch.Generator(device).manual_seed(0)
        self.mask, self.score = _functions(case, device)
        self.arguments: dict[str, Any] = {}

        queries: tuple[int, ...] = (case.batch, case.q_len)
        keys: tuple[int, ...] = (case.batch, case.kv_lens[0])
        if case.ragged:
            queries, keys = (case.batch * case.q_len,), (sum(case.kv_lens),)
            self.arguments["cu_seqlens_q"] = self._offsets([case.q_len] * case.batch)
            self.arguments["cu_seqlens_k"] = self._offsets(list(case.kv_lens))
        if case.page_size:
            counts = [-(-length // case.page_size) for length in case.kv_lens]
            keys = (sum(counts), case.page_size)
            self.arguments["page_table"] = self._shuffled_pages(counts)
            self.arguments["kv_lens"] = torch.tensor(case.kv_lens, dtype=torch.int32, device=device)
        self.arrays = self._make_arrays(queries, keys)

    def _make_arrays(self, queries: tuple[int, ...], keys: tuple[int, ...]) -> tuple[Any, ...]:
        case = self.case
        q = self._normal(*queries, case.q_heads, case.depth)
        k = self._normal(*keys, case.kv_heads, case.depth)
        v = self._normal(*keys, case.kv_heads, case.v_depth)
        if case.fp8_cache:
            k, v = ((x / FP8_SCALE).clamp_(-448, 448).to(torch.float8_e4m3fn) for x in (k, v))
            scale = torch.tensor([FP8_SCALE], device=self.device)
            self.arguments.update(k_scale=scale, v_scale=scale)
        return q, k, v

    def _normal(self, *shape: int) -> Any:
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device, generator=self.generator)

    def _offsets(self, lengths: list[int]) -> Any:
        return torch.tensor([0, *lengths], device=self.device).cumsum(0).int()

    def _shuffled_pages(self, counts: list[int]) -> Any:
        pages = torch.randperm(sum(counts), device=self.device, generator=self.generator).int()
        return torch.nn.utils.rnn.pad_sequence(list(pages.split(counts)), batch_first=True).contiguous()

    @cached_property
    def heads_first(self) -> tuple[Any, ...]:
        """Q, K and V as [batch, heads, tokens, depth], out of their pages. Lengths must be equal."""
        q, k, v = self.arrays
        if self.case.page_size:
            pages = self.arguments["page_table"].long()
            k, v = (x[pages].flatten(1, 2)[:, : self.case.kv_lens[0]] for x in (k, v))
        return tuple(x.transpose(1, 2) for x in (q, k, v))

    @cached_property
    def flops(self) -> int:
        """Count visible pairs only. No mask here depends on the head."""
        case, pairs = self.case, 0
        for b, kv_len in enumerate(case.kv_lens):
            if self.mask is None:
                pairs += case.q_len * kv_len
                continue
            queries = torch.arange(kv_len - case.q_len, kv_len, device=self.device)[:, None]
            pairs += int(self.mask(b, 0, queries, torch.arange(kv_len, device=self.device)[None, :]).sum())
        return 2 * pairs * case.q_heads * (case.depth + case.v_depth)

    @cached_property
    def expected(self) -> Expected:
        rows = sorted({*range(0, self.case.q_len, CHECKED_ROW_STEP), self.case.q_len - 1})
        return reference(*self.arrays, mask=self.mask, score=self.score, rows=rows, **self.arguments)

    def problem_with(self, out: Any) -> str | None:
        """Say what is wrong with a result, if anything is."""
        if not bool(torch.isfinite(out).all()):
            return "the output is not finite everywhere"
        # Under a causal mask the first rows are large, and their tolerance would hide errors in the rest.
        early = self.expected.tokens % self.case.q_len < self.case.q_len // 8
        verdicts = [judge(self.expected.only(rows), out) for rows in (early, ~early)]
        return next((str(verdict) for verdict in verdicts if not verdict.passed), None)

    def problem_with_peer(self, out: Any) -> str | None:
        return self.problem_with(out)


def _functions(case: Case, device: str) -> tuple[Function | None, Function | None]:
    """Return the mask and score, written once for attnc, FlexAttention and the reference."""
    slopes = torch.exp2(-8 * torch.arange(1, case.q_heads + 1, device=device) / case.q_heads)
    ids = torch.arange(case.q_len, device=device, dtype=torch.int32).repeat(case.batch, 1) // DOCUMENT_TOKENS

    def causal(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return kv_idx <= q_idx

    def window(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return (kv_idx <= q_idx) & (q_idx - kv_idx < WINDOW)

    def documents(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return (kv_idx <= q_idx) & (ids[b, q_idx] == ids[b, kv_idx])

    def softcap(s: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return SOFTCAP * torch.tanh(s / SOFTCAP)

    def alibi(s: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return s + slopes[h] * (kv_idx - q_idx)

    variants: dict[str, tuple[Function | None, Function | None]] = {
        "full": (None, None),
        "causal": (causal, None),
        "window": (window, None),
        "softcap": (causal, softcap),
        "alibi": (causal, alibi),
        "documents": (documents, None),
    }
    return variants[case.variant]
