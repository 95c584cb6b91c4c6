"""A bundle as a manifest and the files that it names. Every later release must read what this writes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import PurePath
from typing import Any

from attnc.compiler.compiled import Compiled, Report, without_lines
from attnc.compiler.graph import Node, in_order
from attnc.compiler.lang.sources import Source
from attnc.compiler.lang.tracing import Trace
from attnc.compiler.targets import TARGETS
from attnc.dtypes import ELEMENT_BYTES
from attnc.errors import CompileError, Error
from attnc.kernels.latent import find_format
from attnc.runtime.formulas import NAME, parse
from attnc.runtime.plan import Launch, Plan, Scalar
from attnc.runtime.signature import HAS_WORK, Array, Number, Refusal, Signature

from . import format_1
from .contents import Build, Bundle, StoredEntry
from .folder import FORMAT_KEY

Data = dict[str, Any]


def encode(bundle: Bundle) -> tuple[Data, dict[str, bytes]]:
    """Return the manifest, and the contents of the files that it names."""
    paths: dict[bytes, str] = {}  # entries with the same code share a file

    def entry_data(target: str, entry: StoredEntry) -> Data:
        compiled, stem = entry.compiled, f"{target}/{entry.name}"
        report = asdict(compiled.report)
        del report["schedule"]  # its fields are free to change
        return {
            "name": entry.name,
            "flags": entry.flags,
            "cubin": paths.setdefault(compiled.cubin, f"{stem}.cubin"),
            "ptx": paths.setdefault(without_lines(compiled.ptx).encode(), f"{stem}.ptx"),
            "report": report,
            "plan": asdict(compiled.plan),
        }

    def call_data(each: Bundle) -> Data:
        targets = [
            {
                "name": target,
                "rules": list(build.rules.items()),
                "entries": [entry_data(target, entry) for entry in build.entries],
            }
            for target, build in each.builds.items()
        ]
        return {"signature": each.signature.to_data(), "targets": targets}

    manifest = {
        "name": bundle.name,
        "cache_format": bundle.cache_format,
        "program": _trace_data(bundle.trace),
        **call_data(bundle),
        "backward": bundle.backward and call_data(bundle.backward),
    }
    return manifest, {path: contents for contents, path in paths.items()}


def decode(manifest: Data, files: Mapping[str, bytes]) -> Bundle:
    """Invert `encode`. Raise ValueError, with the reason, if the manifest is not one that it writes."""
    try:
        manifest = format_1.upgrade(manifest) if manifest[FORMAT_KEY] == 1 else manifest
        cache_format = (
            None if manifest["cache_format"] is None else find_format(manifest["cache_format"]).name
        )
        signature, builds = _call(manifest, files)
        bundle = Bundle(str(manifest["name"]), signature, cache_format, _trace(manifest["program"]), builds)
        if manifest["backward"] is None:
            return bundle
        signature, builds = _call(manifest["backward"], files)
        _require(list(builds) == list(bundle.builds), "its backward pass is for other targets")
        return replace(bundle, backward=replace(bundle, signature=signature, builds=builds))
    except CompileError as error:
        raise ValueError(str(error).rpartition(";")[0]) from error
    except (LookupError, TypeError, AttributeError, Error) as error:
        raise ValueError(f"{type(error).__name__}: {error}") from error


def _call(data: Data, files: Mapping[str, bytes]) -> tuple[Signature, dict[str, Build]]:
    signature = _checked(Signature.from_data(data["signature"]))
    _require(bool(data["targets"]), "it has no target")
    return signature, {target["name"]: _build(target, files) for target in data["targets"]}


def _require(holds: bool, reason: str) -> None:
    if not holds:
        raise ValueError(reason)


def _are_counts(*values: object, least: int = 1) -> bool:
    return all(type(value) is int and least <= value < 2**31 for value in values)


def _checked(signature: Signature) -> Signature:
    """Its names and numbers go into C as they are."""
    for formula in signature.formulas():
        parse(formula)
    for each in signature.declarations:
        if isinstance(each, Refusal):
            _require(isinstance(each.message, str) and len(each.values) <= 4, "a refusal is malformed")
        else:
            is_whole = NAME.fullmatch(each.name) and (isinstance(each, Number) or _is_declared_well(each))
            _require(bool(is_whole), f"its signature's {each.name!r} has a bad name, size or type")
    numbers = [each.name for each in signature.declarations if isinstance(each, Number)]
    axes_fit = all(_are_counts(axis.heads, axis.page_size or 1) for axis in signature.axes.values())
    _require(
        HAS_WORK in numbers and axes_fit and set(signature.axes) == {"query", "key"}, "its signature is cut"
    )
    return signature


def _is_declared_well(array: Array) -> bool:
    extents_fit = all(
        (
            NAME.fullmatch(each.size)
            if isinstance(each.size, str)
            else each.size is None or _are_counts(each.size, least=0)
        )
        and _are_counts(each.extra, least=0)
        and each.given in ("always", "never", "optional", "broadcast")
        for each in array.extents
    )
    types_fit = bool(array.dtypes) and set(array.dtypes) <= ELEMENT_BYTES.keys()
    is_named = array.argument is None or bool(NAME.fullmatch(array.argument))
    return extents_fit and types_fit and is_named and array.access in ("read", "write", "shape")


def _build(data: Data, files: Mapping[str, bytes]) -> Build:
    _require(data["name"] in TARGETS, f"this attnc knows no target {data['name']!r}")
    build = Build(dict(data["rules"]), tuple(_entry(entry, files) for entry in data["entries"]))
    _require(bool(build.entries), f"it has no entry for {data['name']}")
    for rule in build.rules.values():
        parse(rule)
    return build


def _entry(data: Data, files: Mapping[str, bytes]) -> StoredEntry:
    _require(bool(re.fullmatch(r"[\w+]+", data["name"], re.ASCII)), f"an entry is named {data['name']!r}")
    plan = Plan.from_data(data["plan"])
    for formula in plan.formulas():
        parse(formula)
    for launch in plan.launches:
        _require(_is_whole(launch), f"the launch of {launch.function!r} is malformed")
    report = Report.from_data({**data["report"], "schedule": None})
    compiled = Compiled(files[data["ptx"]].decode(), files[data["cubin"]], plan, report)
    return StoredEntry(data["name"], tuple(map(bool, data["flags"])), compiled)


def _is_whole(launch: Launch) -> bool:
    """The driver is handed these numbers and lengths as they are."""
    parameters_fit = all(
        each.kind in ("i32", "i64", "f32", "pointer")
        if isinstance(each, Scalar)
        else len(each.dims) == len(each.box) == len(each.strides) + 1 <= 5
        and _are_counts(*each.box)
        and each.element_bytes in (1, 2, 4, 8)
        and each.swizzle in (0, 32, 64, 128)
        for each in launch.parameters
    )
    sizes_fit = _are_counts(launch.threads, launch.cluster) and _are_counts(launch.shared_bytes, least=0)
    return parameters_fit and sizes_fit and isinstance(launch.function, str) and 1 <= len(launch.grid) <= 3


def _trace_data(trace: Trace) -> Data:
    numbers: dict[Node, int] = {}
    for node in in_order(*trace.outputs, trace.mask):
        numbers.setdefault(node, len(numbers))
    nodes = [
        {
            "op": node.op,
            "args": [numbers[arg] for arg in node.args],
            "dtype": node.dtype,
            "shape": node.shape,
            # JSON has no infinity.
            "attrs": {k: {"float": repr(v)} if isinstance(v, float) else v for k, v in node.attrs.items()},
            "line": _place(*node.line)
            if node.op in ("lookup", "row")
            else ("", 0),  # for an index that is refused
        }
        for node in numbers
    ]
    return {
        "tables": [
            {"array": name, **{k: v for k, v in vars(source).items() if k != "array"}}
            for name, source in trace.sources.items()
        ],
        "nodes": nodes,
        "outputs": [numbers[output] for output in trace.outputs],
        "mask": numbers[trace.mask],
    }


def _place(file: str, line: int) -> tuple[str, int]:
    """The brackets say that there is no such file to quote from."""
    return f"<{PurePath(file).name.strip('<>')}>", line


def _trace(data: Data) -> Trace:
    nodes: list[Node] = []
    for node in data["nodes"]:
        attrs = {k: float(v["float"]) if isinstance(v, dict) else v for k, v in node["attrs"].items()}
        args, (rows, columns), (file, line) = (
            (nodes[arg] for arg in node["args"]),
            node["shape"],
            node["line"],
        )
        nodes.append(Node(node["op"], tuple(args), node["dtype"], (rows, columns), attrs, (file, line)))
    sources = {table["array"]: replace(Source(**table), array=None) for table in data["tables"]}
    for name, source in sources.items():
        is_whole = isinstance(source.name, str) and _are_counts(
            source.ndim, source.size_of_axis or 0, source.row_length or 0, least=0
        )
        _require(is_whole and bool(re.fullmatch(r"table[0-9]+", name)), f"its table {name!r} is malformed")
    return Trace(tuple(nodes[output] for output in data["outputs"]), nodes[data["mask"]], sources)
