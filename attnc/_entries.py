"""A kernel's entries: which one a call needs, and each one's compilation on first use."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product

from attnc.bundles.contents import Build, StoredEntry
from attnc.compiler import cache
from attnc.compiler.cache import compiling
from attnc.compiler.compiled import Compiled
from attnc.compiler.graph import QUERIES, Node, Output, Problem, attached
from attnc.compiler.lang.streaming import is_mergeable
from attnc.compiler.lang.tracing import Trace
from attnc.compiler.schedule import Schedule
from attnc.compiler.targets import Target
from attnc.kernels import latent
from attnc.kernels.latent import CacheFormat
from attnc.kernels.lists import EXTRA
from attnc.kernels.schedules.clusters import cluster_limits
from attnc.kernels.schedules.entries import Variant, entry_rules
from attnc.kernels.schedules.pairs import pairs_from
from attnc.kernels.signatures import (
    PARTIALS,
    Batch,
    Written,
    attention_signature,
    output_name,
    plain_operands,
    plain_scales,
)
from attnc.runtime.call import Call
from attnc.runtime.choice import Choice, Situation
from attnc.runtime.entry import Entry
from attnc.runtime.formulas import Names
from attnc.runtime.locks import lazy_property
from attnc.runtime.signature import Signature
from attnc.tunings import store as tuned

from ._backward import BackwardEntries, check_differentiable, gradient_arrays
from ._entry_set import AnyInputs, EntrySet, Inputs
from ._spec import Attention, kv_format, lists_of, output_dtype, stored_dtype
from .errors import ArgumentError

_TYPICAL_LENGTH, _TYPICAL_BATCH, _TYPICAL_SM_COUNT = 8192, 256, 148
_LARGE_COUNTS = (2**11, 2**13, 2**20)
_BATCHES, _KV_LENS = (1, 4, 32, 256, 2**16), (1, 2**7, 2**9, *_LARGE_COUNTS, 2**30)


class Entries(EntrySet):
    """The entries of a spec for one target. Looking one up compiles it."""

    def __init__(
        self,
        spec: Attention,
        trace: Trace,
        target: Target,
        schedule: Schedule | None,
        cache_format: CacheFormat | None = None,
        batch: Batch | None = None,
    ) -> None:
        self._batch = batch or batch_of(spec)
        self._outputs = _outputs(spec, trace)
        super().__init__(
            _signature(spec, self._batch, trace, self._outputs, cache_format),
            cache_format.name if cache_format else None,
            target,
        )
        self._views = cache_format.views() | cache_format.views(EXTRA) if cache_format else _views(spec)
        if spec.fp8_mma and target.mma == "mma_sync":
            raise ArgumentError(f"fp8_mma is set, but attnc has no FP8 MMAs for {target.name}; drop it")
        if schedule and spec.batch_invariant == "tokens":
            raise ArgumentError(
                "batch_invariant is 'tokens', and another schedule, given or tuned, would change the bits; "
                "keep the default, or use batch_invariant=True"
            )
        # Shared between calls, so it must keep none of the user's functions or arrays alive.
        self._batch_invariant = spec.batch_invariant
        self.target, self._schedule = target, schedule
        self._compiled: dict[Variant, Compiled] = {}
        self._runnable: dict[Variant, Entry] = {}
        long = self._problem_of(Variant.named("long"))
        rules = entry_rules(
            q_heads=spec.q_heads,
            kv_heads=spec.kv_heads,
            max_q_len=spec.max_q_len,
            latent=cache_format is not None,
            batch_invariant=spec.batch_invariant,
            clusters=None if schedule else cluster_limits(long, target),
            pairs_from=None if schedule else pairs_from(long, target),
        )
        self.rules = {flag: rules[flag] for flag in Variant._fields}
        self._choice = Choice(list(self.rules.values()))
        self.has_backward, self._backward = spec.backward, dict[frozenset[str], BackwardEntries]()
        self._deterministic = spec.deterministic or bool(spec.batch_invariant)
        self._sources = {name: replace(source, array=None) for name, source in trace.sources.items()}
        if spec.backward:
            check_differentiable(self._problem, self.signature)

    @property
    def _problem(self) -> Problem:
        return Problem(self._outputs, self.signature.axes["query"], self.signature.axes["key"])

    def backward(self, names: frozenset[str] | None = None) -> BackwardEntries:
        if not self.has_backward:
            super().backward()  # which refuses
        names = names or frozenset(gradient_arrays(self.signature, self._sources))
        if names not in self._backward:
            self._backward[names] = BackwardEntries(
                self._problem, self.signature, self._sources, names, self.target, self._deterministic
            )
        return self._backward[names]

    def choose(self, situation: Situation) -> Variant:
        return Variant(*self._choice.flags(situation._asdict()))

    @lazy_property
    def main(self) -> Variant:
        """The entry for a large batch of the longest queries that the spec allows."""
        spec = self._batch
        q_len = spec.max_q_len or _TYPICAL_LENGTH
        typical = Situation(_TYPICAL_BATCH, q_len, _TYPICAL_BATCH * q_len, _TYPICAL_LENGTH, _TYPICAL_SM_COUNT)
        chosen = self.choose(typical._replace(ragged_keys=spec.ragged and spec.page_size is None))
        # Users start their schedules from this one's, and a cluster's would refuse many of their changes.
        splits = chosen.short_queries if chosen.in_clusters else chosen.split_keys
        return chosen._replace(split_keys=splits, in_clusters=False, in_pairs=False)

    @lazy_property
    def _variants(self) -> dict[str, Variant]:
        """The entries that the rules choose anywhere on a grid of calls, which has the extremes."""
        spec, longest = self._batch, self._batch.max_q_len or _LARGE_COUNTS[-1]
        q_lens = {min(length, longest) for length in (*(2**power for power in range(10)), *_LARGE_COUNTS)}
        # return_partials needs num_splits and a softmax.
        splits = [(0, False), *product((1, 2), {False, bool(self._outputs[0].partials)})]
        calls = product(_BATCHES, q_lens, _KV_LENS, (1, _TYPICAL_SM_COUNT), splits)
        situations = {
            self.choose(situation): situation
            for batch, q_len, kv_len, sm_count, (num_splits, partials) in calls
            for total_q in {batch * q_len, q_len if spec.ragged else batch * q_len}
            for situation in [Situation(batch, q_len, total_q, kv_len, sm_count, num_splits, 1.0, partials)]
        }
        variants = [
            self.choose(situations[shape]._replace(scale=scale, ragged_keys=ragged_keys))
            for shape in sorted(situations)
            for scale, ragged_keys in product((1.0, 0.0), sorted({self.main.ragged_keys, False}))
        ]
        return {variant.name: variant for variant in (self.main, *variants)}

    def _problem_of(self, variant: Variant) -> Problem:
        queries, keys = self.signature.axes["query"], self.signature.axes["key"]
        values = attached([output.value for output in self._outputs])
        return Problem(
            tuple(replace(output, value=value) for output, value in zip(self._outputs, values)),
            queries,
            keys if variant.ragged_keys else replace(keys, starts=None),
            positive_scale=variant.positive_scale,
            batch_invariant=self._batch_invariant,
            most_queries=self._batch.max_q_len,
            maps_tiles=not variant.short_queries,
        )

    def inputs(self, variant: Variant) -> Inputs:
        problem = self._problem_of(variant)
        schedule = (
            self._schedule
            or tuned.find(problem, self.target, variant.name)
            or tuned.default_for(problem, self.target, variant.name)
        )
        return problem, self.target, schedule

    def _with_views(self, compiled: Compiled) -> Compiled:
        return replace(compiled, plan=compiled.plan.substituted(self._views)) if self._views else compiled

    def compiled(self, variant: Variant) -> Compiled:
        if variant not in self._compiled:
            with compiling:
                if variant not in self._compiled:
                    self._compiled[variant] = self._with_views(cache.load_or_compile(*self.inputs(variant)))
        return self._compiled[variant]

    def _runnable_for(self, call: Call, names: Names) -> Entry:
        variant = Variant(*self._choice.flags(names))
        if variant not in self._runnable:
            compiled = self.compiled(variant)
            self._runnable[variant] = Entry(
                compiled.ptx, compiled.cubin, compiled.plan, self.signature, self.target
            )
        return self._runnable[variant]

    def main_entry(self) -> Compiled:
        return self.compiled(self.main)

    def ir(self, after: str) -> str:
        with compiling:
            return str(cache.import_pipeline().ir_after(*self.inputs(self.main), after))

    def pipeline_inputs(self) -> list[Inputs]:
        return [self.inputs(variant) for variant in self._variants.values()]

    def builds(self, compiled: Callable[[AnyInputs], Compiled]) -> dict[str, Build]:
        variants = self._variants.values()
        entries = (
            StoredEntry(each.name, tuple(each), self._with_views(compiled(self.inputs(each))))
            for each in variants
        )
        return {self.target.name: Build(self.rules, tuple(entries))}

    def __getitem__(self, name: str) -> Compiled:
        return self.compiled(self._variants[name])

    def __contains__(self, name: object) -> bool:
        return name in self._variants

    def __iter__(self) -> Iterator[str]:
        return iter(self._variants)

    def __len__(self) -> int:
        return len(self._variants)


def batch_of(spec: Attention) -> Batch:
    return Batch(spec.q_heads, spec.kv_heads, spec.ragged, spec.max_q_len, spec.page_size, lists_of(spec))


def _views(spec: Attention) -> dict[str, str]:
    names: dict[str, str] = {}
    form = kv_format(spec)
    for array, depth in (("k", spec.head_dim), ("v", spec.v_head_dim or spec.head_dim)):
        names |= form.views(array, depth, spec.kv_heads, spec.page_size) if form and spec.page_size else {}
    return names


def _why_no_lse(trace: Trace) -> str:
    if len(trace.softmaxes) > 1:
        return "the program has several softmaxes; return scores.logsumexp(-1, keepdims=True) from it instead"
    return "" if trace.softmaxes else "the program has no softmax; drop it"


def _why_no_partials(spec: Attention, trace: Trace) -> str:
    if spec.batch_invariant == "tokens":
        return "batch_invariant is 'tokens', which never splits the keys; drop one of them"
    if len(trace.outputs) == len(trace.softmaxes) == 1 and is_mergeable(trace.outputs[0]):
        return ""
    if not trace.softmaxes:
        return _why_no_lse(trace)
    return (
        "the program's result is not one softmax's product with values, times a factor, so results over "
        "parts of the keys cannot be merged; do the rest after the merge"
    )


def _outputs(spec: Attention, trace: Trace) -> tuple[Output, ...]:
    """One with no columns is a statistic, and is kept in FP32 as the LSE is."""
    partials = () if _why_no_partials(spec, trace) else PARTIALS
    outputs = [
        Output(
            output_name(number), node, output_dtype(spec) if node.columns > 1 else "f32", partials=partials
        )
        for number, node in enumerate(trace.outputs)
    ]
    if not _why_no_lse(trace):
        lse = Node("lse", trace.softmaxes, "f32", (QUERIES, 1), line=trace.softmaxes[0].line)
        outputs.append(Output("lse", lse, "f32", heads_first=True, padding=-math.inf, optional=True))
    return tuple(outputs)


def _signature(
    spec: Attention, batch: Batch, trace: Trace, outputs: tuple[Output, ...], form: CacheFormat | None
) -> Signature:
    types, depths = (
        (spec.dtype, spec.kv_dtype or spec.dtype),
        (spec.head_dim, spec.v_head_dim or spec.head_dim),
    )
    operands = (
        *plain_operands(batch, *types, *depths, "v" in trace.operands, kv_format(spec)),
        *plain_scales(batch, spec.dtype, stored_dtype(spec), output_dtype(spec)),
    )
    return attention_signature(
        batch,
        latent.declarations(batch, form) if form else operands,
        [Written(output.stored, output.value.columns) for output in outputs[: len(trace.outputs)]],
        sinks=spec.sinks,
        dropout=spec.dropout,
        mask=None if form else trace.mask,
        tables=trace.sources,
        no_lse=_why_no_lse(trace),
        no_partials=_why_no_partials(spec, trace),
        labels=latent.LABELS if form else None,
    )
