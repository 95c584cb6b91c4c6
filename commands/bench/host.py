"""What attnc costs on the host: compiling, starting from the cache, and each call."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace

from attnc import Attention, compile, masks
from attnc.errors import Error

from .results import HostCost

COLD = HostCost("Cold compile of one kernel, whole process, 2 cores", "s")
CACHED = HostCost("Cached kernel, from process start to ready", "s")
CALL = HostCost("Python time per call of a compiled kernel", "µs")

_COMPILE_ON_TWO_CORES = """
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


def call_cost(target: str) -> HostCost:
    """Time bursts too short to fill the launch queue, so that the GPU never holds the host back.

    As in a model, each call's inputs and output lie at other addresses than the last call's.
    """
    import torch

    bursts, calls = 20, 100
    stacks = [
        torch.randn(calls, 1, 256, heads, 128, dtype=torch.bfloat16, device="cuda") for heads in (32, 8, 8)
    ]
    inputs = list(zip(*stacks))
    try:
        kernel = compile(Attention(q_heads=32, kv_heads=8, head_dim=128, mask=masks.causal()), target=target)
        out = kernel(*inputs[0])
    except Error as error:
        return replace(CALL, refusal=str(error))
    seconds = []
    for _ in range(bursts):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for q, k, v in inputs:
            out = kernel(q, k, v)  # the last output is still alive, so this one lies elsewhere
        seconds.append((time.perf_counter() - start) / calls)
    torch.cuda.synchronize()
    del out
    return replace(CALL, value=statistics.median(seconds) * 1e6)
