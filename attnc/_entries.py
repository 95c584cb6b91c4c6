"""A kernel's entries: which one a call needs, and each one's compilation on first use."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

from ._spec import Attention, output_dtype
from .compiler import cache
from .compiler.compiled import Compiled
from .compiler.graph import Problem
from .compiler.lang.tracing import Trace
from .compiler.schedule import Schedule
from .compiler.targets import Target
from .errors import ArgumentError
from .kernels import schedules
from .runtime.arguments import Binding, Numbers, Signature, TableType
from .runtime.arrays import Layout
from .runtime.entry import Entry
from .runtime.executor import Executor

_SMALLEST_POSITIVE_SCALE = 1e-30  # below this, a scale may round to 0 in FP32
_TYPICAL_LENGTH, _TYPICAL_BATCH, _TYPICAL_SM_COUNT = 8192, 256, 148

# The compiler's passes are Python on one MLIR library, so compiling two kernels at once gains nothing.
compiling = threading.RLock()


class Variant(NamedTuple):
    short_queries: bool
    split_keys: bool
    positive_scale: bool
    ragged_keys: bool

    @property
    def name(self) -> str:
        flags = {
            "split": self.split_keys,
            "ragged_keys": self.ragged_keys,
            "any_scale": not self.positive_scale,
        }
        return "+".join(["short" if self.short_queries else "long", *(name for name in flags if flags[name])])


class Entries(Mapping[str, Compiled]):
    """Each entry's name, with its `ptx`, `cubin` and `report`. Looking one up compiles it."""

    def __init__(self, spec: Attention, trace: Trace, target: Target, schedule: Schedule | None) -> None:
        # Shared between calls, so it must keep none of the user's functions or arrays alive.
        self._spec = replace(spec, mask=None, score=None) if spec.mask or spec.score else spec
        self._output, self._target, self._schedule = trace.output, target, schedule
        self._compiled: dict[Variant, Compiled] = {}
        self._runnable: dict[Variant, Entry] = {}
        self._signature = _signature(spec, trace)
        self.executor = Executor(self, target)

    def shape_variant(
        self, batch: int, q_len: int, total_q: int, kv_len: int, sm_count: int, num_splits: int
    ) -> tuple[bool, bool]:
        if self._spec.batch_invariant:  # the entry decides a sequence's bits, so no shape may choose it
            batch, q_len, total_q, kv_len, sm_count = self._typical_call
        return schedules.choose_entry(
            q_heads=self._spec.q_heads,
            kv_heads=self._spec.kv_heads,
            batch=batch,
            max_q_len=q_len,
            total_q=total_q,
            max_kv_len=kv_len,
            sm_count=sm_count,
            num_splits=num_splits,
            batch_invariant=self._spec.batch_invariant,
        )

    @property
    def _typical_call(self) -> tuple[int, int, int, int, int]:
        q_len = self._spec.max_q_len or _TYPICAL_LENGTH
        return _TYPICAL_BATCH, q_len, _TYPICAL_BATCH * q_len, _TYPICAL_LENGTH, _TYPICAL_SM_COUNT

    @cached_property
    def main(self) -> Variant:
        """The entry for a large batch of the longest queries that the spec allows."""
        spec = self._spec
        shape = self.shape_variant(*self._typical_call, 0)
        return Variant(*shape, positive_scale=True, ragged_keys=spec.ragged and spec.page_size is None)

    @cached_property
    def _variants(self) -> dict[str, Variant]:
        longest = self._spec.max_q_len or _TYPICAL_LENGTH
        q_lens = {min(length, longest) for length in (1, 16, 128, 512, longest)}
        calls = product((1, _TYPICAL_BATCH, 2**16), q_lens, (1, 2**20), (0, 1, 2))
        shapes = {
            self.shape_variant(batch, q_len, total_q, kv_len, _TYPICAL_SM_COUNT, num_splits)
            for batch, q_len, kv_len, num_splits in calls
            for total_q in (batch * q_len, q_len if self._spec.ragged else batch * q_len)
        }
        if self._signature.has_lse:  # return_partials splits the keys whatever the shapes
            shapes |= {(short_queries, True) for short_queries, _ in shapes}
        options = product(sorted(shapes), (True, False), {self.main.ragged_keys, False})
        variants = [self.main, *(Variant(*shape, positive, ragged) for shape, positive, ragged in options)]
        return {variant.name: variant for variant in variants}

    def inputs(self, variant: Variant) -> tuple[Problem, Target, Schedule]:
        """Return what the pipeline takes to compile `variant`."""
        spec = self._spec
        problem = Problem(
            self._output,
            spec.q_heads,
            spec.kv_heads,
            output_dtype(spec),
            ragged_queries=spec.ragged,
            ragged_keys=variant.ragged_keys,
            page_size=spec.page_size,
            positive_scale=variant.positive_scale,
            batch_invariant=spec.batch_invariant,
        )
        schedule = self._schedule or schedules.default_schedule(
            problem, self._target, short_queries=variant.short_queries, split_keys=variant.split_keys
        )
        return problem, self._target, schedule

    def compiled(self, variant: Variant) -> Compiled:
        if variant not in self._compiled:
            with compiling:
                if variant not in self._compiled:
                    self._compiled[variant] = cache.load_or_compile(*self.inputs(variant))
        return self._compiled[variant]

    def label(self, name: str) -> str:
        return self._signature.label(name)

    def bind(self, given: Mapping[str, Layout], numbers: Numbers) -> Binding:
        return Binding(self._signature, given, numbers)

    def entry_for(self, call: Binding, sm_count: int) -> Entry:
        numbers = call.numbers
        short_queries, split_keys = self.shape_variant(
            call.batch, call.max_q_len, call.total_q, call.max_kv_len, sm_count, numbers.num_splits
        )
        positive_scale = call.scale >= _SMALLEST_POSITIVE_SCALE
        variant = Variant(
            short_queries, split_keys or numbers.return_partials, positive_scale, call.ragged_keys
        )
        if variant not in self._runnable:
            compiled = self.compiled(variant)
            self._runnable[variant] = Entry(compiled.ptx, compiled.cubin, compiled.plan, self._target)
        entry = self._runnable[variant]
        if numbers.return_partials and "partial_out" not in entry.packer.addresses:
            raise ArgumentError(
                "return_partials is set, but this kernel's schedule does not split keys; "
                "compile with a schedule that does, or with none"
            )
        return entry

    def __getitem__(self, name: str) -> Compiled:
        return self.compiled(self._variants[name])

    def __contains__(self, name: object) -> bool:
        return name in self._variants

    def __iter__(self) -> Iterator[str]:
        return iter(self._variants)

    def __len__(self) -> int:
        return len(self._variants)

    def __repr__(self) -> str:
        return f"<entries {', '.join(self)}>"


def _signature(spec: Attention, trace: Trace) -> Signature:
    tables = {
        name: TableType(source.label, source.dtype, source.ndim)
        for name, source in trace.sources.items()
        if source.size_of_axis is None
    }
    return Signature(
        spec.q_heads,
        spec.kv_heads,
        spec.head_dim,
        spec.v_head_dim or spec.head_dim,
        trace.output.shape[1],
        spec.dtype,
        spec.kv_dtype or spec.dtype,
        output_dtype(spec),
        page_size=spec.page_size,
        ragged=spec.ragged,
        max_q_len=spec.max_q_len,
        sinks=spec.sinks,
        reads_v="v" in trace.operands,
        has_lse=trace.has_softmax,
        tables=tables,
    )
