"""Everything that `attnc explain` shows of one entry, gathered once for both the text and the page."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from attnc._entries import Entries, Variant
from attnc._kernel import compile, uncompiled
from attnc._mla_spec import MLADecode
from attnc._spec import Attention
from attnc.compiler.compiled import Report
from attnc.compiler.graph import Node
from attnc.compiler.importer import MAIN_FUNCTION
from attnc.errors import ArgumentError, Error
from attnc.runtime.choice import Situation

from ..backward import chosen_stages, with_backward
from . import cycles, sass
from .launches import Launch, launches_of, report_of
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
    launch: str | None = None  # of a backward entry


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
    launch: str | None = None  # which of a backward entry's this is
    launches: list[Launch] = field(default_factory=list)
    whole_mix: sass.Mix | None = None
    mixes: dict[str, sass.Mix] | None = None
    estimate: cycles.Estimate | None = None
    tiles: Tiles | None = None
    table_shapes: list[tuple[int, ...]] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)

    @property
    def held_length(self) -> int:
        return self.q_len if self.inputs.problem.resident == "query" else self.kv_len

    def registers(self, role: Role) -> int:
        return role.registers or self.report.registers


def explain(name: str, spec: Attention | MLADecode, request: Request) -> Explanation:
    _check(spec, request)
    kernel = compile(spec, request.target)
    entries, (q_len, kv_len) = kernel._entries, _lengths(spec, request)
    variant = _choose(entries, request.entry, q_len, kv_len)
    if request.q_len is None and request.entry and variant.short_queries and spec.max_q_len is None:
        q_len = 1
    inputs, compiled = Inputs(*entries.inputs(variant)), entries.compiled(variant)
    found = Explanation(
        name, _describe(spec), variant.name, list(entries), inputs, compiled.report, structure_of(inputs),
        q_len, kv_len, request.head, kernel._trace.mask,
    )  # fmt: skip
    return _completed(found, compiled.cubin, Tables(kernel._trace.sources, request.tables))


def explain_backward(name: str, spec: Attention | MLADecode, request: Request) -> Iterator[Explanation]:
    """Yield each launch that visits pairs, in order, or the one that was asked for."""
    _check(spec, request)
    kernel = uncompiled(with_backward(name, spec), request.target)
    entries, target = kernel._entries.backward(), kernel._entries.target
    q_len, kv_len = _lengths(spec, request)
    if request.entry is None:
        keys = kv_len * (_LARGE_BATCH if entries.main.ragged_keys else 1)
        situation = Situation(_LARGE_BATCH, q_len, _LARGE_BATCH * q_len, keys, _SM_COUNT)
        flags = entries.choose(situation._replace(ragged_keys=entries.main.ragged_keys)._asdict())
    elif request.entry in entries:
        flags = entries.variants[request.entry]
    else:
        raise ArgumentError(f"--entry is {request.entry!r}; this backward pass has {', '.join(entries)}")
    chain = entries.chain(flags)
    stages, compiled = chosen_stages(chain, request.launch), entries.compiled(flags)
    launches = {each.name: each for each in launches_of(chain, compiled, target)}
    for stage in stages:
        structure = structure_of(inputs := Inputs(stage.problem, target, stage.schedule))
        report = report_of(stage, launches[stage.name], structure, compiled.report)
        found = Explanation(
            name, _describe(spec), flags.name, list(entries), inputs, report, structure,
            q_len, kv_len, request.head, kernel._trace.mask, stage.name, list(launches.values()),
        )  # fmt: skip
        yield _completed(found, compiled.cubin, Tables(kernel._trace.sources, request.tables))


def _lengths(spec: Attention | MLADecode, request: Request) -> tuple[int, int]:
    kv_len = request.kv_len or max(request.q_len or 0, DEFAULT_LENGTH)
    return request.q_len or min(spec.max_q_len or kv_len, kv_len), kv_len


def _completed(found: Explanation, cubin: bytes, tables: Tables) -> Explanation:
    inputs, structure = found.inputs, found.structure
    try:
        code = sass.code_of(cubin, found.launch or MAIN_FUNCTION)
        found.whole_mix = Counter(instruction.opcode for instruction in code)
        found.mixes = mixes_of(code, structure.roles)
        card = cycles.card_for(inputs.target)
        found.estimate = cycles.estimate_from(inputs.problem, structure, found.mixes, found.held_length, card)
    except Error as error:
        found.missing |= {part: str(error) for part in ("mixes", "estimate") if getattr(found, part) is None}
    try:
        found.tiles = classify(inputs, found.q_len, found.kv_len, found.head, tables)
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
