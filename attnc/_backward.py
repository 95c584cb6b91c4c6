"""A kernel's backward pass: its entries, and the call that runs one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple, TypeVar

from attnc.bundles.contents import Build, StoredEntry
from attnc.compiler import cache
from attnc.compiler.chain import Chain
from attnc.compiler.compiled import Compiled
from attnc.compiler.gradients.pools import check_plain_keys
from attnc.compiler.gradients.sweep import gradient_name
from attnc.compiler.gradients.tables import Table
from attnc.compiler.graph import Problem
from attnc.compiler.lang.sources import Source
from attnc.compiler.schedule import Schedule
from attnc.compiler.targets import Target
from attnc.kernels.backward import (
    Flags,
    Wanted,
    backward_chain,
    backward_rules,
    backward_signature,
    is_pooled,
)
from attnc.kernels.lists import EXTRA
from attnc.kernels.signatures import output_name
from attnc.runtime.call import Call
from attnc.runtime.choice import Choice
from attnc.runtime.entry import Entry
from attnc.runtime.formulas import Names
from attnc.runtime.signature import Signature
from attnc.tunings.store import tuned_chain

from ._entry_set import AnyInputs, EntrySet
from .errors import ArgumentError, shown

_OPERANDS = {"q": "q", "k": "k", "v": "v", f"{EXTRA}k": "k"}  # arrays, and what the program reads them as
_OWN = (*_OPERANDS, "sinks")
_FLOATS = ("f16", "bf16", "f32", "f64")


class Gradients(NamedTuple):
    """Each has its input's shape and type, but that of `sinks` is FP32. Those not computed are None."""

    q: Any
    k: Any
    v: Any
    sinks: Any
    tables: dict[str, Any]


class LatentGradients(NamedTuple):
    """The same, for an MLA kernel."""

    q: Any
    kv_cache: Any
    extra_kv_cache: Any
    sinks: Any
    tables: dict[str, Any]


_Gradients = TypeVar("_Gradients", Gradients, LatentGradients)


def check_differentiable(problem: Problem, signature: Signature) -> None:
    if problem.page_size and not is_pooled(problem):
        raise ArgumentError(
            "a paged cache has no gradients; give the keys as a dense or a ragged batch, or list a latent "
            "cache's with indices"
        )
    if any(output.stored not in _FLOATS for output in problem.outputs):
        raise ArgumentError(
            "out_dtype is e4m3, and a quantized output has no gradients; give bf16, f16 or f32"
        )
    for node in problem.nodes:
        if node.op == "operand" and node.attrs["stored"] not in _FLOATS:
            raise ArgumentError(
                f"{signature.label(node.attrs['array'])} is quantized ({node.attrs['stored']}), and has no "
                f"gradients; give {'bf16 or f16' if is_pooled(problem) else 'bf16, f16 or f32'}"
            )
    if is_pooled(problem):
        check_plain_keys(problem.nodes)


def gradient_arrays(signature: Signature, sources: Mapping[str, Source]) -> dict[str, str]:
    """Return each input that can have a gradient, by what users call it, and the array that holds it."""
    declared = {array.name for array in signature.arrays}
    arrays = {signature.label(name): name for name in _OWN if name in declared}
    for array, source in sources.items():
        if source.name and source.size_of_axis is None and source.dtype in _FLOATS:
            if source.name in ("q", "k", "v", "sinks", *map(signature.label, declared.intersection(_OWN))):
                raise ArgumentError(f"a table is named {source.name!r}, as another gradient is; rename it")
            arrays.setdefault(source.name, array)
    return arrays


def checked_names(wanted: Any, known: Collection[str]) -> frozenset[str]:
    if wanted is None:
        return frozenset(known)
    if isinstance(wanted, str) or not isinstance(wanted, Collection) or not wanted:
        raise ArgumentError(f"wanted is {shown(wanted)}; give a list of some of {', '.join(known)}")
    for name in wanted:
        if not isinstance(name, str) or name not in known:
            raise ArgumentError(
                f"wanted has {shown(name)}, and the inputs that have gradients are {', '.join(known)}; "
                "a table has one if it is floating and declared by name"
            )
    return frozenset(wanted)


def _wanted(
    forward: Problem, signature: Signature, sources: Mapping[str, Source], names: Collection[str]
) -> Wanted:
    arrays = {name: array for name, array in gradient_arrays(signature, sources).items() if name in names}
    values = {node.attrs["array"]: node for node in forward.nodes if node.op == "operand"}
    tables = {
        array: Table(gradient_name(arrays[source.name]), source.dtype, source.ndim)
        for array, source in sources.items()
        if source.size_of_axis is None and source.name in arrays
    }
    sinks = {"sinks": Table("d_sinks", "f32", 1)} if "sinks" in arrays else {}
    read = {array: name for array, name in _OPERANDS.items() if array in arrays.values() and name in values}
    return Wanted({array: values[name] for array, name in read.items()}, sinks | tables)


class BackwardEntries(EntrySet):
    """The entries that compute some of a program's gradients. Looking one up compiles it."""

    def __init__(
        self,
        forward: Problem,
        signature: Signature,
        sources: Mapping[str, Source],
        names: Collection[str],
        target: Target,
        deterministic: bool,
    ) -> None:
        check_differentiable(forward, signature)
        self.forward, self._target, self._deterministic = forward, target, deterministic
        self._wanted = _wanted(forward, signature, sources, names)
        self._defaults, self._chains = dict[Flags, Chain](), dict[Flags, Chain]()
        self._compiled: dict[Flags, Compiled] = {}
        self._runnable: dict[Flags, Entry] = {}
        self.rules = backward_rules(forward, target, deterministic)
        self._choice = Choice(list(self.rules.values()))
        fused, by_head = (self.rules[flag] != "0" for flag in ("fused", "by_head"))
        self.main = Flags(fused, by_head, bool(forward.queries.starts and forward.keys.starts))
        nodes = (node for stage in self.default_chain(self.main).stages for node in stage.problem.nodes)
        read = {node.attrs["array"] for node in nodes if "array" in node.attrs}
        super().__init__(backward_signature(signature, forward.outputs, self._wanted, read), None, target)

    def default_chain(self, flags: Flags) -> Chain:
        if flags not in self._defaults:
            options = self._target, self._deterministic, flags
            self._defaults[flags] = backward_chain(self.forward, self._wanted, *options)
        return self._defaults[flags]

    def chain(self, flags: Flags) -> Chain:
        if flags not in self._chains:
            with cache.compiling:
                self._chains[flags] = tuned_chain(
                    self.forward, self._target, flags.name, self.default_chain(flags)
                )
        return self._chains[flags]

    def insist_on(self, flags: Flags, schedules: Mapping[str, Schedule]) -> None:
        """For the tuner: every call gets this entry, with these schedules for the launches of their names."""
        self._choice = Choice([str(int(flag)) for flag in flags])
        self._chains[flags] = self.default_chain(flags).scheduled(schedules)

    def compiled(self, flags: Flags) -> Compiled:
        if flags not in self._compiled:
            chain = self.chain(flags)
            with cache.compiling:
                self._compiled[flags] = cache.load_or_compile_chain(chain, self._target)
        return self._compiled[flags]

    def main_entry(self) -> Compiled:
        return self.compiled(self.main)

    def pipeline_inputs(self) -> list[AnyInputs]:
        return [(self.chain(flags), self._target) for flags in self.variants.values()]

    def builds(self, compiled: Callable[[AnyInputs], Compiled]) -> dict[str, Build]:
        entries = (
            StoredEntry(name, tuple(flags), compiled((self.chain(flags), self._target)))
            for name, flags in self.variants.items()
        )
        return {self._target.name: Build(self.rules, tuple(entries))}

    def choose(self, names: Names) -> Flags:
        return Flags(*self._choice.flags(names))

    def _runnable_for(self, call: Call, names: Names) -> Entry:
        flags = self.choose(names)
        if flags not in self._runnable:
            compiled = self.compiled(flags)
            self._runnable[flags] = Entry(
                compiled.ptx, compiled.cubin, compiled.plan, self.signature, self._target
            )
        return self._runnable[flags]

    @property
    def variants(self) -> dict[str, Flags]:
        """The main one first."""
        values = (
            dict.fromkeys([flag, self.rules[name] == "1"]) for name, flag in self.main._asdict().items()
        )
        every = (Flags(*each) for each in product(*values))
        return {flags.name: flags for flags in every if flags.by_head == self.main.by_head or not flags.fused}

    def __getitem__(self, name: str) -> Compiled:
        return self.compiled(self.variants[name])

    def __contains__(self, name: object) -> bool:
        return name in self.variants

    def __iter__(self) -> Iterator[str]:
        return iter(self.variants)

    def __len__(self) -> int:
        return len(self.variants)


def given_arrays(d_out: Any, out: Any, lse: Any, d_lse: Any) -> dict[str, Any]:
    """Return a backward call's own arguments, by the names that its signature has for them."""
    arrays = {"lse": lse, "d_lse": d_lse}
    for prefix, results in (("", out), ("d_", d_out)):
        each = results if isinstance(results, (tuple, list)) else [results]
        arrays |= {prefix + output_name(number): array for number, array in enumerate(each)}
    return {name: array for name, array in arrays.items() if array is not None}


def as_gradients(
    kind: type[_Gradients],
    signature: Signature,
    results: Any,
    arrays: Mapping[str, str],
    names: Collection[str],
) -> _Gradients:
    written = dict.fromkeys(array.name for array in signature.arrays if array.access == "write")
    found = dict(zip(written, results if isinstance(results, tuple) else (results,), strict=True))
    by_name = {name: found.get(gradient_name(array)) for name, array in arrays.items() if name in names}
    return kind(**{name: by_name.pop(name, None) for name in kind._fields[:-1]}, tables=by_name)
