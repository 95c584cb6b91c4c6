"""A job's arguments, from its scenario, and the parts of them that its traced graph reads."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from attnc._mla_spec import MLADecode
from attnc._spec import stored_dtype
from attnc.dtypes import LARGEST_QUANTIZED
from attnc.kernels.formats import KV_FORMATS
from attnc.kernels.latent import ROTARY, find_format

from ..verify.arithmetic import arithmetic_for
from ..verify.arrays import Arrays
from ..verify.formats import block_scaled
from ..verify.latent import dequantized, unscaled_queries
from ..verify.latent_scenario import LatentScenario
from ..verify.reference import tokens_of
from ..verify.scenario import SCALES, Scenario
from .job import Job, Workload
from .lists import slots_of, with_lists


def _scenario_of(job: Job, work: Workload) -> Scenario | LatentScenario:
    """Without traps, whose spare pages and padding would change which entry a call gets."""
    spec = job.spec
    common: dict[str, Any] = {"q_lens": [work.q_len] * work.batch, "kv_lens": work.lengths.tolist()}
    common |= {"page_size": spec.page_size, "ragged": spec.ragged, "sinks": spec.sinks, "traps": False}
    if isinstance(spec, MLADecode):
        return LatentScenario(
            **common,
            heads=spec.heads,
            cache=spec.cache,
            depth=spec.head_dim,
            v_depth=spec.v_head_dim,
            quantized_q=spec.quantized_q,
        )
    return Scenario(
        **common,
        heads=spec.q_heads,
        kv_heads=spec.kv_heads,
        depth=spec.head_dim,
        v_depth=spec.v_head_dim,
        dtype=spec.dtype,
        fp8_scales="head" if stored_dtype(spec) in LARGEST_QUANTIZED else None,
        kv_format=spec.cache or (spec.kv_dtype if spec.kv_dtype in KV_FORMATS else None),
        out_dtype=spec.out_dtype,
        dropout_p=0.1 if spec.dropout else None,
    )


class Inputs:
    """`arguments` are the keywords of the kernel's call. `lookups` has what the graph reads, on the host."""

    def __init__(self, job: Job, work: Workload, arrays: Arrays) -> None:
        self.work, self._job, self._arrays = work, job, arrays
        given = _scenario_of(job, work).arguments(arrays)
        self._page_table = given.get("page_table")
        self.arguments = given = with_lists(job.spec, given, work.q_len, work.lengths, arrays)
        self._cache, *_ = [given.pop(name, None) for name in ("cache", "out_dtype", "v_head_dim")]
        self.scale = given.setdefault("scale", given["q"].shape[-1] ** -0.5)

        def on_host(value: Any) -> np.ndarray:
            return np.full(job.problem.q_heads, value) if isinstance(value, float) else arrays.get(value)

        names = ("sinks", "q_scale", "k_scale", "v_scale", "out_scale", "dropout_seed")
        self.lookups = {name: on_host(given[name]) for name in names if name in given}
        if not isinstance(job.spec, MLADecode):  # it reads scales by sequence and KV head first
            for name in self.lookups.keys() & SCALES:
                leading = 2 if name in ("q_scale", "out_scale") else 1
                self.lookups[name] = self.lookups[name][(None,) * leading]
        if isinstance(job.spec, MLADecode) and find_format(job.spec.cache).has_one_scale:
            self.lookups["k_scale"] = np.array([float(given["kv_scale"])])
        self._queries = given["q"]
        if isinstance(job.spec, MLADecode) and job.spec.quantized_q:
            self._queries = unscaled_queries(given["q"])
            self.lookups["q_scale"] = self.lookups["q_scale"].reshape(work.batch, work.q_len, -1)
        sources = job.tables()
        for name, source in sources.items():
            axis = source.size_of_axis
            self.lookups[name] = source.array if axis is None else np.array(source.array.shape[axis])
        placed = {name: replace(source, array=arrays.put(source.array)) for name, source in sources.items()}
        self.trace = replace(job.trace, sources=placed)

    @cached_property
    def _values(self) -> dict[str, Any]:
        """K and V, with any block scales in their values."""
        given, has_blocks = self.arguments, self._cache and KV_FORMATS[self._cache].block
        return {
            name: block_scaled(name, given[name], given.get(f"{name}_block_scale"), self._cache)
            if has_blocks
            else given[name]
            for name in "kv"
        }

    def poisoned_outs(self) -> tuple[Any, ...]:
        rows, outputs = self.arguments["q"].shape[:-1], self._job.problem.outputs[: len(self.trace.outputs)]
        return tuple(self._arrays.full((*rows, each.value.columns), np.nan, each.stored) for each in outputs)

    def key_positions(self, sequence: int) -> tuple[np.ndarray, int]:
        """Return those that functions see for a sequence's keys, and where they end."""
        spec, length = self._job.spec, int(self.work.lengths[sequence])
        if not (isinstance(spec, MLADecode) and spec.indices == "slots"):
            return np.arange(length), length
        slots = slots_of(self._arrays.get(self._page_table)[sequence], spec.page_size, np.arange(length))
        return slots, len(self.arguments["kv_cache"]) * spec.page_size

    def operands(self, sequence: int, rows: np.ndarray, kv_head: int, heads: slice) -> dict[str, np.ndarray]:
        """Return in float64 some rows of `heads` as [heads, rows, depth], and their keys as [keys, depth]."""
        spec, given, q = self._job.spec, self.arguments, self._queries
        arithmetic, lengths = arithmetic_for(q), self.work.lengths
        queries = q[sequence * self.work.q_len :] if spec.ragged else q[sequence]
        pages = None if self._page_table is None else self._page_table[sequence]

        def tokens(array: Any) -> Any:
            start = int(lengths[:sequence].sum())
            return tokens_of(arithmetic, array, sequence, start, int(lengths[sequence]), pages)

        found = {
            "q": arithmetic.wide(arithmetic.take(queries[:, heads], arithmetic.indices(rows))).swapaxes(0, 1)
        }
        if isinstance(spec, MLADecode):
            # The graph itself applies a single scale.
            scales = tokens(given["kv_scale"]) if find_format(spec.cache).has_scale_array else None
            found["k"] = dequantized(tokens(given["kv_cache"]), spec.cache, scales)
            found["k_rope"] = found["k"][:, -ROTARY:]
            found["q_rope"] = found["q"][..., -ROTARY:]
        else:
            for name in ("k", "v"):
                found[name] = arithmetic.wide(tokens(self._values[name][..., kv_head : kv_head + 1, :]))[:, 0]
        return {name: arithmetic.to_numpy(values) for name, values in found.items()}
