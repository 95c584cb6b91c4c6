"""The description of an MLA decode, and the entries that are compiled from it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from attnc.compiler.graph import KEYS, QUERIES
from attnc.compiler.lang import concat
from attnc.compiler.lang.operands import dequantized, operand, scale_of_each_query
from attnc.compiler.lang.tracing import Position, Trace, trace_operands
from attnc.compiler.lang.value import Value
from attnc.compiler.schedule import Schedule
from attnc.compiler.targets import Target
from attnc.kernels.latent import ROTARY, CacheFormat, find_format
from attnc.kernels.lists import token_lists
from attnc.kernels.programs import latent_attention, softmax_attention, weighted_latent

from ._entries import Entries, batch_of
from ._spec import Attention, check_count
from .errors import ArgumentError, shown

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
    batch_invariant: bool | str = False
    program: Callable[..., Any] | None = None
    head_dim: int | None = None
    v_head_dim: int | None = None
    indices: str | None = None
    extra_page_size: int | None = None
    quantized_q: bool = False
    backward: bool = False
    deterministic: bool = False

    def __post_init__(self) -> None:
        check_count(self, "heads", optional=False)
        check_count(self, "page_size", optional=False)
        for name in ("head_dim", "v_head_dim", "extra_page_size"):
            check_count(self, name, optional=True)
        if not (
            self.indices is None or (isinstance(self.indices, str) and self.indices in ("slots", "positions"))
        ):
            raise ArgumentError(
                f'indices is {shown(self.indices)}; say what they name: "slots" or "positions"'
            )
        if self.extra_page_size and not self.indices:
            raise ArgumentError(
                "a second cache is read only beside lists of the first's tokens; give indices too"
            )
        if self.heads > MOST_HEADS and not self.indices:
            raise ArgumentError(
                f"heads is {self.heads}, and MLA decode takes at most {MOST_HEADS}; make a call for each "
                "part of them (q is [batch, tokens, heads, 576])"
            )
        object.__setattr__(self, "quantized_q", bool(self.quantized_q))
        checked = _as_attention(self)
        for name in ("ragged", "max_q_len", "sinks", "batch_invariant", "backward", "deterministic"):
            object.__setattr__(self, name, getattr(checked, name))


def _as_attention(spec: MLADecode) -> Attention:
    form = format_of(spec)
    return Attention(
        q_heads=spec.heads,
        kv_heads=1,
        head_dim=form.head_dim,
        dtype=form.q_dtype,
        kv_dtype=None if form.dtype == "e2m1" else form.dtype,
        cache="nvfp4" if form.dtype == "e2m1" else None,
        page_size=spec.page_size,
        ragged=spec.ragged,
        max_q_len=spec.max_q_len,
        mask=spec.mask,
        score=spec.score,
        sinks=spec.sinks,
        batch_invariant=spec.batch_invariant,
        backward=spec.backward,
        deterministic=spec.deterministic,
        program=spec.program or latent_attention,
    )


def format_of(spec: MLADecode) -> CacheFormat:
    form = find_format(spec.cache).sized(spec.head_dim, spec.v_head_dim)
    return form.with_quantized_q() if spec.quantized_q else form


def trace_mla(spec: MLADecode) -> Trace:
    form = format_of(spec)

    def query_parts() -> list[Value]:
        return [operand("q", QUERIES, form.depth, "e4m3"), operand("q_rope", QUERIES, ROTARY, "bf16")]

    def operands() -> tuple[Value | None, ...]:
        def scaled(value: Value, block: int | None) -> Any:
            columns = value.node.columns
            return value * operand("kv_scales", KEYS, columns, form.scale_dtype, block) if block else value

        q, k = operand("q", QUERIES, form.head_dim, form.q_dtype), operand("k", KEYS, form.depth, form.dtype)
        rotary = scaled(operand("k_rope", KEYS, ROTARY, "bf16"), ROTARY if form.rotary_is_scaled else None)
        latent = scaled(k, form.block) if form.block else dequantized(k)
        return dequantized(q), latent, None if form.rotary_at is None else rotary

    def attend(q: Value, k: Value, k_rope: Value | None, at: Position) -> Any:
        width = form.v_head_dim
        if form.quantized_q and spec.program is None:
            assert k_rope is not None
            q, q_rope = query_parts()  # scaled after the product, they are not rounded again
            product = (q_rope @ k_rope.T + q @ k.T) * scale_of_each_query()
            return weighted_latent(product, k if width == form.depth else k[:, :width], at)
        if k_rope is not None and width == form.depth and spec.program is None:
            return latent_attention(q, k, k_rope, at)
        q = concat(query_parts()) * scale_of_each_query() if form.quantized_q else q
        key = k if k_rope is None else concat([k, k_rope])
        value, rest = (key, None) if width == form.head_dim else (key[:, :width], key[:, width:])
        # With one product, each gradient is one too, wherever the values end.
        program = spec.program or (softmax_attention if spec.backward else None)
        return program(q, key, value, at) if program else latent_attention(q, value, rest, at)

    return trace_operands(attend, operands, form.q_dtype, spec.mask, spec.score, spec.sinks)


class LatentEntries(Entries):
    def __init__(self, spec: MLADecode, trace: Trace, target: Target, schedule: Schedule | None) -> None:
        lists = token_lists(spec.extra_page_size) if spec.indices else None
        attention = _as_attention(spec)
        batch = replace(batch_of(attention), lists=lists, has_page_table=spec.indices != "slots")
        super().__init__(attention, trace, target, schedule, format_of(spec), batch)
