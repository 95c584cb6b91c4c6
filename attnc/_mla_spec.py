"""The description of an MLA decode, and the entries that are compiled from it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from attnc.compiler.graph import KEYS, QUERIES
from attnc.compiler.lang.operands import dequantized, operand
from attnc.compiler.lang.tracing import Trace, trace_operands
from attnc.compiler.lang.value import Value
from attnc.compiler.schedule import Schedule
from attnc.compiler.targets import Target
from attnc.kernels.latent import DEPTH, FORMATS, ROTARY, find_format
from attnc.kernels.programs import latent_attention

from ._entries import Entries
from ._spec import Attention, check_count
from .errors import ArgumentError

MOST_HEADS = 128


@dataclass(frozen=True, kw_only=True)
class MLADecode:
    """What is compiled into an MLA decode kernel. Batch, lengths and scales are given at each call."""

    heads: int = 128
    cache: str = "bf16"
    page_size: int = 64
    ragged: bool = False
    max_q_len: int | None = 1
    mask: Callable[..., Any] | None = None
    score: Callable[..., Any] | None = None
    sinks: bool = False
    batch_invariant: bool = False

    def __post_init__(self) -> None:
        check_count(self, "heads", optional=False)
        check_count(self, "page_size", optional=False)
        if self.heads > MOST_HEADS:
            raise ArgumentError(
                f"heads is {self.heads}, and MLA decode takes at most {MOST_HEADS}; make a call for each "
                "part of them (q is [batch, tokens, heads, 576])"
            )
        checked = _as_attention(self)
        for name in ("ragged", "max_q_len", "sinks", "batch_invariant"):
            object.__setattr__(self, name, getattr(checked, name))


def _as_attention(spec: MLADecode) -> Attention:
    form = find_format(spec.cache)
    return Attention(
        q_heads=spec.heads,
        kv_heads=1,
        head_dim=DEPTH,
        dtype=form.q_dtype,
        kv_dtype=form.dtype,
        page_size=spec.page_size,
        ragged=spec.ragged,
        max_q_len=spec.max_q_len,
        mask=spec.mask,
        score=spec.score,
        sinks=spec.sinks,
        batch_invariant=spec.batch_invariant,
        program=latent_attention,
    )


def trace_mla(spec: MLADecode) -> Trace:
    form = FORMATS[spec.cache]

    def operands() -> tuple[Value | None, ...]:
        def scaled(value: Value, block: int | None) -> Value:
            return value * operand("kv_scales", KEYS, value.node.columns, "f32", block) if block else value  # type: ignore[no-any-return]

        q, k = operand("q", QUERIES, DEPTH, form.q_dtype), operand("k", KEYS, form.depth, form.dtype)
        rotary = scaled(operand("k_rope", KEYS, ROTARY, "bf16"), ROTARY if form.rotary_is_scaled else None)
        latent = scaled(k, form.block) if form.block else dequantized(k)
        return dequantized(q), latent, None if form.rotary_at is None else rotary

    return trace_operands(latent_attention, operands, form.q_dtype, spec.mask, spec.score, spec.sinks)


class LatentEntries(Entries):
    def __init__(self, spec: MLADecode, trace: Trace, target: Target, schedule: Schedule | None) -> None:
        super().__init__(_as_attention(spec), trace, target, schedule, FORMATS[spec.cache])
