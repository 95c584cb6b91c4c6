"""What attnc costs on the host: compiling, starting from the cache, and each call."""

from __future__ import annotations

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

from attnc import Attention, attention, compile, masks
from attnc.errors import Error

from .results import HostCost

COLD = HostCost("Cold compile of one kernel, whole process, 2 cores", "s")
CACHED = HostCost("Cached kernel, from process start to ready", "s")
CALLS = tuple(
    HostCost(f"Python time per call of {what}", "µs")
    for what in (
        "a compiled kernel",
        "`attention` with a user's mask",
        "`attention` with a new length each call",
        "`scaled_dot_product_attention`",
        "`flex_attention`",
        "`flash_attn_with_kvcache` with append and rotary",
    )
)
_BURSTS, _CALLS = 20, 100

_COMPILE_ON_TWO_CORES = """
import functools
import os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import attnc
spec = attnc.Attention(q_heads=32, kv_heads=8, head_dim=128, mask=attnc.masks.causal())
assert attnc.compile(spec, target=sys.argv[1]).cubin
"""


def start_costs(target: str, rounds: int) -> list[HostCost]:
    with tempfile.TemporaryDirectory() as cache:
        try:
            cold = _process_seconds(target, cache)
            cached = statistics.median(_process_seconds(target, cache) for _ in range(rounds))
        except subprocess.CalledProcessError as error:
            reason = (error.stderr.strip().splitlines() or [f"exit status {error.returncode}"])[-1]
            return [replace(cost, refusal=reason) for cost in (COLD, CACHED)]
    return [replace(COLD, value=cold), replace(CACHED, value=cached)]


def _process_seconds(target: str, cache: str) -> float:
    # -P: a folder named attnc in the working directory must not hide the installed package.
    command = [sys.executable, "-P", "-c", _COMPILE_ON_TWO_CORES, target]
    start = time.perf_counter()
    subprocess.run(
        command, env={**os.environ, "ATTNC_CACHE_DIR": cache}, check=True, capture_output=True, text=True
    )
    return time.perf_counter() - start


def call_costs(target: str) -> list[HostCost]:
    """As in a model, each call's inputs and output lie at other addresses than the last call's."""
    import torch
    from torch.nn.attention.flex_attention import create_block_mask

    from attnc.torch import flash_attn_with_kvcache, flex_attention, scaled_dot_product_attention

    def normal(*shape: int) -> Any:
        return torch.randn(shape, dtype=torch.bfloat16, device="cuda")

    def window(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return (kv_idx <= q_idx) & (q_idx - kv_idx < reach)

    reach, causal = 100, masks.causal()
    inputs = list(zip(*(normal(_CALLS, 1, 256, heads, 128) for heads in (32, 8, 8))))
    heads_first = [[tensor.transpose(1, 2) for tensor in each] for each in inputs]
    cache, lengths = normal(2, 1, 4096, 8, 128), torch.full((1,), 4000, dtype=torch.int32, device="cuda")
    steps = [[tensor[:, :1] for tensor in each] for each in inputs]
    growing = ((steps[n % _CALLS][0], *cache[:, :, : 600 + n]) for n in range((_BURSTS + 1) * _CALLS))
    kernel = functools.cache(lambda: compile(Attention(mask=causal), target=target))
    blocks, (k_cache, v_cache) = create_block_mask(window, None, None, 256, 256, "cuda"), cache
    rotation = dict(zip(("rotary_cos", "rotary_sin"), normal(2, 4096, 64)))
    calls: list[tuple[Callable[..., Any], Iterable[Any]]] = [
        (lambda q, k, v: kernel()(q, k, v), inputs),
        (lambda q, k, v: attention(q, k, v, mask=window), inputs),
        (lambda q, k, v: attention(q, k, v, mask=causal), growing),
        (lambda q, k, v: scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True), heads_first),
        (lambda q, k, v: flex_attention(q, k, v, block_mask=blocks, enable_gqa=True), heads_first),
        (
            lambda q, k, v: flash_attn_with_kvcache(
                q, k_cache, v_cache, k, v, **rotation, cache_seqlens=lengths, causal=True
            ),
            steps,
        ),
    ]
    return [_timed(cost, call, cycle(arrays)) for cost, (call, arrays) in zip(CALLS, calls, strict=True)]


def _timed(cost: HostCost, call: Callable[..., Any], arrays: Iterator[Any]) -> HostCost:
    """Time bursts too short to fill the launch queue, so that the GPU never holds the host back."""
    import torch

    seconds = []
    try:
        for _ in range(_BURSTS + 1):
            burst = list(islice(arrays, _CALLS))
            torch.cuda.synchronize()
            start = time.perf_counter()
            for q, k, v in burst:
                _out = call(q, k, v)  # the last output is still alive, so this one lies elsewhere
            seconds.append((time.perf_counter() - start) / _CALLS)
    except Error as error:
        return replace(cost, refusal=str(error))
    torch.cuda.synchronize()
    return replace(cost, value=statistics.median(seconds[1:]) * 1e6)
