"""Writes a bundle's C header and launcher: the fixed code in c/, and tables that describe it."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path

from attnc.compiler.compiled import without_lines
from attnc.compiler.lang.sources import Source
from attnc.compiler.targets import TARGETS
from attnc.errors import ArgumentError
from attnc.runtime.plan import Launch, Plan, Scalar, TensorMap

from .c_formulas import LARGEST_RANK, Nodes
from .c_signature import REAL_NAMES, Declarations
from .c_text import braces, prefix, string
from .contents import Build, Bundle, StoredEntry

_FIXED = Path(__file__).with_name("c")
_LAUNCHER = (
    "launcher_errors.c",
    "launcher_formulas.c",
    "launcher_arguments.c",
    "launcher_driver.c",
    "launcher.c",
)
_WORDS_PER_LINE = 16
# What the tables below carry, or need not. A field that is added to a plan must be added to the launcher.
_CARRIED = {
    Plan: {"workspace_bytes", "launches"},
    Launch: {"function", "grid", "threads", "shared_bytes", "parameters", "roles", "cluster", "overlaps"},
    Scalar: {"kind", "value"},
    TensorMap: {"address", "element_bytes", "dims", "strides", "box", "swizzle"},
}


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
    header += [_fixed("launcher_backward.h", name)] if bundle.backward else []
    source = [
        f"/* The launcher of {string(bundle.name)}, with its GPU code. Written by attnc; do not edit. */\n",
        f'#include "{name}.h"\n',
        _fixed("launcher_tables.h"),
        _Tables(bundle).text(),
        *(_fixed(part, name) for part in _LAUNCHER),
        *([_fixed("launcher_backward.c", name)] if bundle.backward else []),
    ]
    return {f"{name}.h": "\n".join(header).encode(), f"{name}.c": "\n".join(source).encode()}


def _fixed(file: str, name: str = "") -> str:
    return (_FIXED / file).read_text().replace("attnc_NAME", name)


def _directions(bundle: Bundle) -> list[Bundle]:
    return [bundle, bundle.backward] if bundle.backward else [bundle]


def _declarations(bundle: Bundle) -> Declarations:
    tables = {name: source.name or "" for name, source in bundle.trace.sources.items()}
    return Declarations([each.signature for each in _directions(bundle)], tables)


def _summary(bundle: Bundle) -> str:
    title = (
        f"The kernel {string(bundle.name)}, for {' and '.join(bundle.builds)}. Written by attnc; do not edit."
    )
    declared, arrays = _declarations(bundle), bundle.signature.arrays
    lines = list(declared.summary(arrays))
    lines += [f"k is an MLA cache in the format {bundle.cache_format}"] if bundle.cache_format else []
    parts = [f"/* {title}", " *", *(f" *   {line}" for line in lines)]
    if bundle.backward:
        known = {array.argument for array in arrays}
        lines = list(declared.summary(x for x in bundle.backward.signature.arrays if x.argument not in known))
        parts += [" *", " * Its backward pass also takes:", " *", *(f" *   {line}" for line in lines)]
    return "\n".join([*parts, " */\n"])


class _Tables:
    """Initializes the types of launcher_tables.h."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle, self._nodes = bundle, Nodes(REAL_NAMES)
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
        return braces(map(self._nodes.add, formulas))

    def _parameter(self, each: Scalar | TensorMap) -> str:
        if isinstance(each, Scalar):
            return braces([f"KIND_{each.kind.upper()}", self._nodes.add(each.value), "NULL"])
        extents = (self._formulas(each.dims), self._formulas(each.strides), braces(each.box))
        shape = self._array(
            "struct map", [braces([each.element_bytes, each.swizzle, len(each.dims), *extents])]
        )
        return braces(["KIND_MAP", self._nodes.add(each.address), shape])

    def _launch(self, launch: Launch) -> str:
        sizes = (launch.threads, launch.shared_bytes, launch.cluster, int(bool(launch.overlaps)))
        parameters = self._array("struct parameter", [self._parameter(each) for each in launch.parameters])
        grid = self._formulas((*launch.grid, "1", "1")[:3])
        return braces([string(launch.function), grid, *sizes, len(launch.parameters), parameters])

    def _entry(self, direction: int, entry: StoredEntry, is_portable: bool) -> str:
        compiled, plan = entry.compiled, entry.compiled.plan
        flags = sum(flag << bit for bit, flag in enumerate(entry.flags))
        ptx = self._image(without_lines(compiled.ptx).encode()) if is_portable else "NULL"
        launches = self._array("struct launch", [self._launch(launch) for launch in plan.launches])
        code, workspace = (self._image(compiled.cubin), ptx), self._nodes.add(plan.workspace_bytes)
        return braces(
            [("FORWARD", "BACKWARD")[direction], flags, *code, workspace, len(plan.launches), launches]
        )

    def _counted(self, kind: str, items: Iterable[object]) -> tuple[int, str]:
        texts = list(map(str, items))
        return len(texts), self._array(kind, texts)

    def _target(self, name: str, builds: list[Build]) -> str:
        """It has a build for each direction."""
        target = TARGETS[name]
        entries = [
            self._entry(n, x, target.is_portable) for n, build in enumerate(builds) for x in build.entries
        ]
        rules = braces(braces(self._counted("int", map(self._nodes.add, x.rules.values()))) for x in builds)
        head = string(name), *target.capability, int(target.is_portable)
        return braces([*head, rules, *self._counted("struct entry", entries)])

    def text(self) -> str:
        directions, declared = _directions(self._bundle), _declarations(self._bundle)
        builds = {name: [each.builds[name] for each in directions] for name in self._bundle.builds}
        arguments = list(declared.arguments(self._nodes))
        signatures = braces(
            braces(self._counted("struct declaration", declared.declarations(each.signature, self._nodes)))
            for each in directions
        )
        targets = self._array("struct target", [self._target(*each) for each in builds.items()])
        description = {
            "name": string(self._bundle.name),
            "arguments": self._array("struct argument", arguments),
            "signatures": signatures,
            "target_names": string(" or ".join(builds)),
            "target_count": len(builds),
            "targets": targets,
            "nodes": self._array("struct node", self._nodes.initializers),
        }
        entries = [[entry for build in each for entry in build.entries] for each in builds.values()]
        plans = [entry.compiled.plan for each in entries for entry in each]
        parameters = [[each for launch in plan.launches for each in launch.parameters] for plan in plans]
        limits = {
            "NODE_COUNT": len(self._nodes.initializers),
            "NAME_COUNT": len(self._nodes.names),
            "ARGUMENT_COUNT": len(arguments),
            "MOST_ENTRIES": max(map(len, entries)),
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
