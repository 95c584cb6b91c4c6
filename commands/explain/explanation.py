"""Everything that `attnc explain` shows of one entry, gathered once for both the text and the page."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from attnc._entries import Entries, Variant
from attnc._kernel import compile
from attnc._mla_spec import MLADecode
from attnc._spec import Attention
from attnc.compiler.compiled import Report
from attnc.compiler.graph import Node
from attnc.errors import ArgumentError, Error
from attnc.runtime.choice import Situation

from . import cycles, sass
from .mixes import mixes_of
from .stages import Inputs
from .structure import Role, Structure, structure_of
from .tables import Tables
from .tiles import Tiles, classify

DEFAULT_LENGTH, MOST_TOKENS = 8192, 2**22
_LARGE_BATCH, _SM_COUNT = 256, 148


@dataclass(frozen=True)
class Request:
    target: str
    entry: str | None = None
    q_len: int | None = None
    kv_len: int | None = None
    head: int = 0
    tables: Mapping[str, Any] = field(default_factory=dict)


@dataclass
class Explanation:
    """A part that could not be made is None, and `missing` says why under its name."""

    name: str
    spec: str
    entry: str
    entries: list[str]
    inputs: Inputs
    report: Report
    structure: Structure
    q_len: int
    kv_len: int
    head: int
    mask: Node
    whole_mix: sass.Mix | None = None
    mixes: dict[str, sass.Mix] | None = None
    estimate: cycles.Estimate | None = None
    tiles: Tiles | None = None
    table_shapes: list[tuple[int, ...]] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)

    def registers(self, role: Role) -> int:
        return role.registers or self.report.registers


def explain(name: str, spec: Attention | MLADecode, request: Request) -> Explanation:
    _check(spec, request)
    kernel = compile(spec, request.target)
    entries, tables = kernel._entries, Tables(kernel._trace.sources, request.tables)
    kv_len = request.kv_len or max(request.q_len or 0, DEFAULT_LENGTH)
    q_len = request.q_len or min(spec.max_q_len or kv_len, kv_len)
    variant = _choose(entries, request.entry, q_len, kv_len)
    if request.q_len is None and request.entry and variant.short_queries and spec.max_q_len is None:
        q_len = 1
    inputs, compiled = Inputs(*entries.inputs(variant)), entries.compiled(variant)
    structure = structure_of(inputs)
    found = Explanation(
        name, _describe(spec), variant.name, list(entries), inputs, compiled.report, structure,
        q_len, kv_len, request.head, kernel._trace.mask,
    )  # fmt: skip
    try:
        code = sass.code_of(compiled.cubin)
        found.whole_mix = Counter(instruction.opcode for instruction in code)
        found.mixes = mixes_of(code, structure.roles)
        card = cycles.card_for(inputs.target)
        found.estimate = cycles.estimate_from(inputs.problem, structure, found.mixes, q_len, card)
    except Error as error:
        found.missing |= {part: str(error) for part in ("mixes", "estimate") if getattr(found, part) is None}
    try:
        found.tiles = classify(inputs, q_len, kv_len, request.head, tables)
        found.table_shapes = [shape for shape in tables.shapes.values() if shape]
    except Error as error:
        found.missing["tiles"] = str(error)
    return found


def _check(spec: Attention | MLADecode, request: Request) -> None:
    heads = spec.heads if isinstance(spec, MLADecode) else spec.q_heads
    for option, value, least, most in (
        ("--q-len", request.q_len, 1, min(spec.max_q_len or MOST_TOKENS, MOST_TOKENS)),
        ("--kv-len", request.kv_len, 1, MOST_TOKENS),
        ("--head", request.head, 0, heads - 1),
    ):
        if value is not None and not least <= value <= most:
            raise ArgumentError(f"{option} is {value}; for this spec, give a number from {least} to {most}")


def _choose(entries: Entries, name: str | None, q_len: int, kv_len: int) -> Variant:
    """With no name, take the entry that a large batch of such sequences would get."""
    if name is None:
        situation = Situation(_LARGE_BATCH, q_len, _LARGE_BATCH * q_len, kv_len, _SM_COUNT)
        return entries.choose(situation._replace(ragged_keys=entries.main.ragged_keys))
    if name not in entries:
        raise ArgumentError(f"--entry is {name!r}; this kernel has {', '.join(entries)}")
    return entries._variants[name]


def _describe(spec: Attention | MLADecode) -> str:
    values = ((item.name, getattr(spec, item.name)) for item in dataclasses.fields(spec))
    given = (f"{name}={_name(value)}" for name, value in values if value is not None and value is not False)
    return f"{type(spec).__name__}({', '.join(given)})"


def _name(value: Any) -> str:
    if not callable(value):
        return repr(value)
    if str(getattr(value, "__module__", "")).startswith("attnc."):
        return "<built-in>"
    return str(getattr(value, "__name__", type(value).__name__))
