"""Writes a bundle's C header and launcher: the fixed code in runtime/, and tables that describe it.

Text from users reaches the C only through `prefix` and `string`.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path

from attnc.compiler.compiled import without_lines
from attnc.compiler.lang.sources import Source
from attnc.compiler.targets import TARGETS
from attnc.errors import ArgumentError
from attnc.runtime.latent import ROTARY
from attnc.runtime.plan import Launch, Plan, Scalar, TensorMap

from .c_formulas import LARGEST_RANK, Nodes
from .contents import Build, Bundle

_FIXED = Path(__file__).with_name("c")
_LAUNCHER = (
    "launcher_errors.c",
    "launcher_arguments.c",
    "launcher_formulas.c",
    "launcher_driver.c",
    "launcher.c",
)
_WORDS_PER_LINE = 16
# What the tables below carry, or need not. A field that is added to a plan must be added to the launcher.
_CARRIED = {
    Plan: {"workspace_bytes", "zeroed_bytes", "launches"},
    Launch: {"function", "grid", "threads", "shared_bytes", "parameters", "roles", "cluster", "overlaps"},
    Scalar: {"kind", "value"},
    TensorMap: {"address", "element_bytes", "dims", "strides", "box", "swizzle"},
}


def prefix(name: str) -> str:
    """Return what the bundle's files and symbols start with."""
    ascii_name = re.sub(r"[^\x00-\x7f]", lambda letter: f"u{ord(letter[0]):04x}", name)
    return "attnc_" + re.sub(r"\W", "_", ascii_name)


def string(text: str) -> str:
    """Return a literal of the text's UTF-8. It also holds no trigraph, and nothing that ends a comment."""
    plain = rb"[A-Za-z0-9 _.,:;+=<>()\[\]{}-]"
    data = text.encode(errors="surrogatepass")
    return '"' + "".join(chr(b) if re.fullmatch(plain, bytes([b])) else f"\\{b:03o}" for b in data) + '"'


def check_table(source: Source) -> None:
    if source.ndim > LARGEST_RANK:
        raise ArgumentError(
            f"{source.label} has {source.ndim} axes, and a bundle allows {LARGEST_RANK}; merge some"
        )
    if "\0" in (source.name or ""):
        raise ArgumentError(f"{source.label} has a zero byte in its name, which C cannot give; rename it")


def files(bundle: Bundle) -> dict[str, bytes]:
    for kind, names in _CARRIED.items():
        assert {field.name for field in fields(kind)} == names, f"the launcher lacks a field of {kind}"
    name = prefix(bundle.name)
    header = [_summary(bundle), _fixed("launcher_interface.h"), _fixed("launcher_functions.h", name)]
    source = [
        f"/* The launcher of {string(bundle.name)}, with its GPU code. Written by attnc; do not edit. */\n",
        f'#include "{name}.h"\n',
        _fixed("launcher_tables.h"),
        _Tables(bundle).text(),
        *(_fixed(part, name) for part in _LAUNCHER),
    ]
    return {f"{name}.h": "\n".join(header).encode(), f"{name}.c": "\n".join(source).encode()}


def _fixed(file: str, name: str = "") -> str:
    return (_FIXED / file).read_text().replace("attnc_NAME", name)


def _summary(bundle: Bundle) -> str:
    kernel, form = bundle.signature, bundle.cache_format
    tokens = "total" if kernel.ragged else "batch, tokens"
    keys = f"pages, {kernel.page_size}" if kernel.page_size else "total" if kernel.ragged else "batch, keys"
    lines = [f"q    {kernel.dtype}[{tokens}, {kernel.q_heads}, {kernel.head_dim}]"]
    if form is None:
        lines.append(f"k    {kernel.kv_dtype}[{keys}, {kernel.kv_heads}, {kernel.head_dim}]")
        lines.append(f"v    {kernel.kv_dtype}[{keys}, {kernel.kv_heads}, {kernel.v_head_dim}]")
    else:
        dtype = form.dtype if form.rotary_at is None else "u8"
        lines.append(f"k    {dtype}[{keys}, {form.width}], an MLA cache in the format {form.name}")
    lines.append(f"out  {kernel.out_dtype}[{tokens}, {kernel.q_heads}, {kernel.out_depth}]")
    lines += [f"sinks  f32[{kernel.q_heads}]"] * kernel.sinks
    tables = {source.name or "": source for source in bundle.trace.sources.values()}
    lines += [f"table {string(name)}  {source.ndim}-d {source.dtype}" for name, source in tables.items()]
    title = (
        f"The kernel {string(bundle.name)}, for {' and '.join(bundle.builds)}. Written by attnc; do not edit."
    )
    return "\n".join([f"/* {title}", " *", *(f" *   {line}" for line in lines), " */\n"])


def _braces(values: Iterable[object]) -> str:
    return "{" + (", ".join(map(str, values)) or "0") + "}"


def _dtype(name: str) -> str:
    return f"ATTNC_{name.upper()}"


class _Tables:
    """Initializes the types of launcher_tables.h."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle, self._nodes = bundle, Nodes(list(bundle.trace.sources))
        self._arrays: dict[tuple[str, str], str] = {}  # each one's name, by its type and its initializer

    def _array(self, kind: str, items: Iterable[str]) -> str:
        """Define an array, unless an equal one exists, and return its name. C has no empty arrays."""
        body = "".join(f"    {item},\n" for item in items)
        return self._arrays.setdefault((kind, body), f"data{len(self._arrays)}") if body else "NULL"

    def _image(self, code: bytes) -> str:
        """Compilers read words several times faster than bytes. The last is zero, which ends PTX."""
        code += bytes(8 + -len(code) % 8)
        words = [hex(word) if word else "0" for word in struct.unpack(f"<{len(code) // 8}Q", code)]
        starts = range(0, len(words), _WORDS_PER_LINE)
        return self._array("uint64_t", (",".join(words[i : i + _WORDS_PER_LINE]) for i in starts))

    def _formulas(self, formulas: Iterable[str]) -> str:
        return _braces(map(self._nodes.add, formulas))

    def _parameter(self, each: Scalar | TensorMap) -> str:
        if isinstance(each, Scalar):
            return _braces([f"KIND_{each.kind.upper()}", self._nodes.add(each.value), "NULL"])
        extents = (self._formulas(each.dims), self._formulas(each.strides), _braces(each.box))
        shape = self._array(
            "struct map", [_braces([each.element_bytes, each.swizzle, len(each.dims), *extents])]
        )
        return _braces(["KIND_MAP", self._nodes.add(each.address), shape])

    def _launch(self, launch: Launch) -> str:
        sizes = (launch.threads, launch.shared_bytes, launch.cluster, int(bool(launch.overlaps)))
        parameters = self._array("struct parameter", [self._parameter(each) for each in launch.parameters])
        grid = self._formulas((*launch.grid, "1", "1")[:3])
        return _braces([string(launch.function), grid, *sizes, len(launch.parameters), parameters])

    def _target(self, name: str, build: Build) -> str:
        target, entries = TARGETS[name], []
        is_portable = target.runs_on((target.capability[0] + 1, 0))
        for entry in build.entries:
            compiled, plan = entry.compiled, entry.compiled.plan
            flags = sum(flag << bit for bit, flag in enumerate(entry.flags))
            ptx = self._image(without_lines(compiled.ptx).encode()) if is_portable else "NULL"
            launches = self._array("struct launch", [self._launch(launch) for launch in plan.launches])
            sizes = map(self._nodes.add, (plan.workspace_bytes, plan.zeroed_bytes))
            entries.append(
                _braces([flags, self._image(compiled.cubin), ptx, *sizes, len(plan.launches), launches])
            )
        rules = self._array("int", [str(self._nodes.add(rule)) for rule in build.rules.values()])
        counted = (len(build.rules), rules, len(entries), self._array("struct entry", entries))
        return _braces([string(name), *target.capability, int(is_portable), *counted])

    def _signature(self) -> dict[str, object]:
        bundle, kernel, form = self._bundle, self._bundle.signature, self._bundle.cache_format
        counts = ("q_heads", "kv_heads", "head_dim", "v_head_dim", "out_depth", "page_size", "max_q_len")
        tables = [
            _braces(
                [
                    string(each.name or ""),
                    _dtype(each.dtype),
                    each.ndim,
                    *map(_or_minus_one, (each.size_of_axis, each.row_length)),
                ]
            )
            for each in bundle.trace.sources.values()
        ]
        cache = []
        if form is not None:
            places = (_or_minus_one(form.rotary_at), ROTARY, _or_minus_one(form.scales_at), form.token_scales)
            cache = [_braces([string(form.name), _dtype(form.dtype), form.depth, form.width, *places])]
        return {
            "name": string(bundle.name),
            **{name: getattr(kernel, name) or 0 for name in counts},
            **{name: _dtype(getattr(kernel, name)) for name in ("dtype", "kv_dtype", "out_dtype")},
            **{name: int(bool(getattr(kernel, name))) for name in ("ragged", "sinks", "reads_v", "has_lse")},
            "default_scale": (kernel.head_dim**-0.5).hex(),
            "cache": self._array("struct cache_format", cache),
            "table_count": len(tables),
            "tables": self._array("struct table", tables),
        }

    def text(self) -> str:
        builds = self._bundle.builds
        targets = self._array("struct target", [self._target(name, build) for name, build in builds.items()])
        description = self._signature() | {
            "target_names": string(" or ".join(builds)),
            "target_count": len(builds),
            "targets": targets,
            "nodes": self._array("struct node", self._nodes.initializers),
        }
        plans = [entry.compiled.plan for build in builds.values() for entry in build.entries]
        parameters = [[each for launch in plan.launches for each in launch.parameters] for plan in plans]
        limits = {
            "NODE_COUNT": len(self._nodes.initializers),
            "MOST_TABLES": len(self._bundle.trace.sources),
            "MOST_ENTRIES": max(len(build.entries) for build in builds.values()),
            "MOST_LAUNCHES": max(len(plan.launches) for plan in plans),
            "MOST_PARAMETERS": max(map(len, parameters)),
            "MOST_MAPS": max(sum(isinstance(each, TensorMap) for each in group) for group in parameters),
        }
        lines = ["/* Parameters and maps are counted over all of an entry's launches. */"]
        lines += [f"#define {name} {max(count, 1)}" for name, count in limits.items()]
        lines += [
            f"\nstatic const {kind} {name}[] = {{\n{body}}};" for (kind, body), name in self._arrays.items()
        ]
        lines += ["\nstatic const struct bundle bundle = {"]
        lines += [f"    .{name} = {value}," for name, value in description.items()]
        return "\n".join([*lines, "};\n"])


def _or_minus_one(number: int | None) -> int:
    return -1 if number is None else int(number)
