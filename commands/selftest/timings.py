"""Times of some of the benchmark's cases, for a report. They need no PyTorch, and check no result."""

from __future__ import annotations

import statistics
import time
from typing import Any

import numpy as np

from attnc import compile
from attnc._targets import target_for
from attnc.dtypes import LONG_NAMES
from attnc.runtime.frameworks import describe

from ..bench.cases import LATENT_TOKEN_BYTES, Case
from ..bench.specs import spec_of
from ..verify.arithmetic import numpy_dtype
from .device_array import DeviceArray, Memory

# D3 takes a few microseconds, so it shows what a call and the wait for it add to the others.
TIMED = ("P1", "P3", "P5", "P6", "D1", "D1-fp8", "D1-page1", "D3", "M1", "M2", "M2-fp8")
SECONDS = 0.3  # to warm up, and again to measure
RANDOM_VALUES = 1 << 22  # which repeat. Zeros would draw less power, and flatter the clock


def _normal(shape: tuple[int, ...], dtype: str, memory: Memory) -> DeviceArray:
    count = min(RANDOM_VALUES, int(np.prod(shape)))
    values = (
        np.random.default_rng(0).standard_normal(count, np.float32).astype(numpy_dtype(LONG_NAMES[dtype]))
    )
    return DeviceArray(np.resize(values, shape), memory)


def _arguments(case: Case, memory: Memory) -> dict[str, Any]:
    """The case has equal lengths, and a cache with no scales in its rows."""
    in_fp8 = case.cache is not None and LATENT_TOKEN_BYTES[case.cache] == case.depth
    q = _normal((case.batch, case.q_len, case.q_heads, case.depth), "e4m3" if in_fp8 else "bf16", memory)
    dtype, arguments = (
        "e4m3" if in_fp8 or case.kv_format == "e4m3" else "bf16",
        {"q": q, "scale": case.depth**-0.5},
    )
    rows = case.batch, case.kv_lens[0]
    if case.page_size:
        pages = case.batch * -(-case.kv_lens[0] // case.page_size)
        table = np.random.default_rng(0).permutation(pages).astype(np.int32).reshape(case.batch, -1)
        lengths, rows = np.array(case.kv_lens, np.int32), (pages, case.page_size)
        arguments |= {"page_table": DeviceArray(table, memory), "kv_lens": DeviceArray(lengths, memory)}
    depths = {"kv_cache": case.depth} if case.cache else {"k": case.depth, "v": case.v_depth}
    return arguments | {name: _normal((*rows, case.kv_heads, depths[name]), dtype, memory) for name in depths}


def time_case(case: Case, memory: Memory) -> str:
    """A call on these arrays waits for its kernel, so the host's clock times it."""
    arguments = _arguments(case, memory)
    kernel: Any = compile(spec_of(case), target_for(describe("q", arguments["q"]).device, None).name)
    arguments["out"] = kernel(**arguments)
    arguments["workspace"] = DeviceArray(np.zeros(kernel.workspace_bytes(**arguments) + 1, np.uint8), memory)
    for _ in ("warm up", "measure"):
        ends = [time.perf_counter()]
        while ends[-1] < ends[0] + SECONDS:
            kernel(**arguments)
            ends.append(time.perf_counter())
    seconds = statistics.median(np.diff(ends))
    in_bytes = f"{case.cache_bytes / seconds / 1e9:,.0f} GB/s"
    rate = in_bytes if case.counts_bytes else f"{case.flops / seconds / 1e12:,.0f} TFLOPS"
    return f"{seconds * 1e6:,.1f} us, {rate}; {case.title}: {case}"
