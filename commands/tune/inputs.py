"""A job's seeded random arguments: PyTorch tensors for a GPU, or NumPy arrays for the simulator."""

from __future__ import annotations

import importlib
from dataclasses import replace
from typing import Any

import numpy as np

from attnc._mla_cache import pack_mla_cache
from attnc._mla_spec import MLADecode
from attnc._spec import output_dtype
from attnc.dtypes import LONG_NAMES
from attnc.errors import DeviceError
from attnc.runtime.arrays import numpy_dtype
from attnc.runtime.latent import DEPTH, FORMATS, LATENT

from ..verify.arithmetic import arithmetic_for
from ..verify.latent import dequantized
from ..verify.latent_scenario import SCALE as LATENT_SCALE
from .job import Job, Workload

FP8_SCALE = 0.875  # normal numbers fit e4m3 as they are


class NumpyArrays:
    def __init__(self) -> None:
        self._random = np.random.default_rng(0)

    def normal(self, shape: tuple[int, ...], dtype: str) -> Any:
        return self._random.standard_normal(shape, np.float32).astype(numpy_dtype(dtype))

    def poisoned(self, shape: tuple[int, ...], dtype: str) -> Any:
        return np.full(shape, np.nan, numpy_dtype(dtype))

    def put(self, array: np.ndarray) -> Any:
        return array


class TorchArrays:
    def __init__(self, device: str) -> None:
        try:
            self._torch, self._device = importlib.import_module("torch"), device
        except ImportError:
            raise DeviceError("timing needs PyTorch; install a build of it for CUDA") from None
        if device == "cuda" and not self._torch.cuda.is_available():
            raise DeviceError("timing needs a GPU that PyTorch can use; install a build of it for CUDA")
        self._generator = self._torch.Generator(device).manual_seed(0)

    def normal(self, shape: tuple[int, ...], dtype: str) -> Any:
        drawn = self._dtype("f16" if dtype == "e4m3" else dtype)
        values = self._torch.randn(shape, dtype=drawn, device=self._device, generator=self._generator)
        return values.to(self._dtype(dtype))

    def poisoned(self, shape: tuple[int, ...], dtype: str) -> Any:
        return self._torch.full(shape, np.nan, dtype=self._dtype(dtype), device=self._device)

    def put(self, array: np.ndarray) -> Any:
        raw = self._torch.from_numpy(array.reshape(-1).view(np.uint8).copy())
        return raw.view(getattr(self._torch, array.dtype.name)).reshape(array.shape).to(self._device)

    def _dtype(self, name: str) -> Any:
        return getattr(self._torch, LONG_NAMES[name])


Arrays = NumpyArrays | TorchArrays


class Inputs:
    """`arguments` are the keywords of the kernel's call. `lookups` has what the graph reads, on the host."""

    def __init__(self, job: Job, work: Workload, arrays: Arrays) -> None:
        spec, problem = job.spec, job.problem
        self.work, self._spec, self._arrays = work, spec, arrays
        self.arguments: dict[str, Any] = {}
        self.lookups: dict[str, np.ndarray] = {}
        self._starts = np.cumsum([0, *work.lengths], dtype=np.int32)

        queries = (work.batch * work.q_len,) if spec.ragged else (work.batch, work.q_len)
        if spec.ragged:
            self._give("cu_seqlens_q", np.arange(work.batch + 1, dtype=np.int32) * work.q_len)
        keys = self._lay_out_keys()
        if isinstance(spec, MLADecode):
            form = FORMATS[spec.cache]
            self.scale, out_dtype = LATENT_SCALE, problem.out_dtype
            self._operand("q", (*queries, spec.heads, DEPTH), form.q_dtype)
            scale = arrays.put(np.array([FP8_SCALE], np.float32)) if form.has_one_scale else None
            cache, scale = pack_mla_cache(arrays.normal((*keys, DEPTH), "f16"), spec.cache, kv_scale=scale)
            self.arguments.update(kv_cache=cache, kv_scale=scale)
            self.lookups["k_scale"] = np.array([FP8_SCALE])
        else:
            self.scale, out_dtype, kv_dtype = (
                spec.head_dim**-0.5,
                output_dtype(spec),
                spec.kv_dtype or spec.dtype,
            )
            self._operand("q", (*queries, spec.q_heads, spec.head_dim), spec.dtype)
            self._operand("k", (*keys, spec.kv_heads, spec.head_dim), kv_dtype)
            self._operand("v", (*keys, spec.kv_heads, spec.v_head_dim or spec.head_dim), kv_dtype)
        self.arguments["scale"] = self.scale
        self._out = ((*queries, problem.q_heads, problem.output.shape[1]), out_dtype)
        if spec.sinks:  # near the log of the denominator, a sink that is dropped or counted twice shows
            sinks = np.linspace(-2, 0, problem.q_heads) + np.log(max(work.kv_lens))
            self.lookups["sinks"] = self._give("sinks", sinks.astype(np.float32))

        sources = job.tables()
        for name, source in sources.items():
            axis = source.size_of_axis
            self.lookups[name] = source.array if axis is None else np.array(source.array.shape[axis])
        placed = {name: replace(source, array=arrays.put(source.array)) for name, source in sources.items()}
        self.trace = replace(job.trace, sources=placed)

    def _give(self, name: str, array: np.ndarray) -> np.ndarray:
        self.arguments[name] = self._arrays.put(array)
        return array

    def _operand(self, name: str, shape: tuple[int, ...], dtype: str) -> None:
        self.arguments[name] = self._arrays.normal(shape, dtype)
        if dtype == "e4m3":
            self.lookups[f"{name}_scale"] = self._give(
                f"{name}_scale", np.full(shape[-2], FP8_SCALE, np.float32)
            )

    def _lay_out_keys(self) -> tuple[int, ...]:
        """Return the sizes of the keys' array before its heads."""
        spec, lengths = self._spec, self.work.lengths
        if spec.page_size is None and spec.ragged:
            return (int(self._give("cu_seqlens_k", self._starts)[-1]),)
        if spec.page_size is not None or lengths.min() != lengths.max():
            self._give("kv_lens", lengths)
        if spec.page_size is None:
            return self.work.batch, int(lengths.max())
        counts = -(-lengths // spec.page_size)
        self._pages = np.zeros((len(counts), counts.max()), np.int32)
        used = np.arange(counts.max()) < counts[:, None]
        self._pages[used] = np.random.default_rng(0).permutation(counts.sum())
        self._give("page_table", self._pages)
        return int(counts.sum()), spec.page_size

    def poisoned_out(self) -> Any:
        return self._arrays.poisoned(*self._out)

    def first_sequence_alone(self) -> dict[str, Any]:
        """Return the arguments of a batch that has only sequence 0."""
        spec, alone = self._spec, dict(self.arguments)
        kept = {"kv_lens": 1, "page_table": 1, "cu_seqlens_q": 2, "cu_seqlens_k": 2}
        kept["q"] = self.work.q_len if spec.ragged else 1
        if spec.page_size is None:
            kept["k"] = kept["v"] = self.work.kv_lens[0] if spec.ragged else 1
        return alone | {name: alone[name][:count] for name, count in kept.items() if name in alone}

    def operands(self, sequence: int, rows: np.ndarray, kv_head: int, heads: slice) -> dict[str, np.ndarray]:
        """Return in float64 some rows of `heads` as [heads, rows, depth], and their keys as [keys, depth]."""
        spec, q = self._spec, self.arguments["q"]
        arithmetic = arithmetic_for(q)
        queries = q[sequence * self.work.q_len :] if spec.ragged else q[sequence]
        found = {
            "q": arithmetic.wide(arithmetic.take(queries[:, heads], arithmetic.indices(rows))).swapaxes(0, 1)
        }
        if isinstance(spec, MLADecode):
            cache, scales = self._tokens(self.arguments["kv_cache"], sequence), None
            if FORMATS[spec.cache].has_scale_array:  # the graph itself applies a single scale
                scales = self._tokens(self.arguments["kv_scale"], sequence)
            found["k"] = dequantized(cache, spec.cache, scales)
            found["k_rope"] = found["k"][:, LATENT:]
        else:
            for name in ("k", "v"):
                found[name] = arithmetic.wide(self._tokens(self.arguments[name][..., kv_head, :], sequence))
        return {name: arithmetic.to_numpy(values) for name, values in found.items()}

    def _tokens(self, array: Any, sequence: int) -> Any:
        start, stop = map(int, self._starts[sequence : sequence + 2])
        if self._spec.page_size is None:
            return array[start:stop] if self._spec.ragged else array[sequence, : stop - start]
        arithmetic, used = arithmetic_for(array), -(-(stop - start) // self._spec.page_size)
        pages = arithmetic.take(array, arithmetic.indices(self._pages[sequence, :used]))
        return pages.reshape(-1, array.shape[-1])[: stop - start]
