"""Time CUDA graphs fairly.

A GPU slows as it reaches its power limit, so a short run from idle flatters whoever goes first. Every
contender gets the same warm-up and the same sustained run, and they take turns over several rounds.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any

import torch

WARM_UP_MS = 50.0
SUSTAINED_MS = 200.0
REPLAYS_AHEAD = 4
FLUSH_BYTES = 256 << 20  # several times the L2
GEMM_SIZE = 8192
READ_BYTES = 2 << 30


class Graph:
    """Everything that a call launches, captured. Keeps the call, which keeps its inputs alive."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self.call = call
        call()  # compiles, loads and plans, none of which can be captured
        torch.cuda.synchronize()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.out = call()

    def replay(self) -> None:
        self.graph.replay()

    def result(self) -> Any:
        """Replay into a poisoned output, so that an unwritten element shows."""
        self.out.fill_(math.nan)
        self.replay()
        torch.cuda.synchronize()
        return self.out


class Eager(Graph):
    """The call itself, as a training loop makes it: where the host falls behind, that is timed too."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self.call, self.out = call, call()

    def replay(self) -> None:
        self.out = self.call()


def time_in_turns(graphs: Mapping[str, Graph], rounds: int) -> dict[str, list[float]]:
    """Return each graph's median seconds per replay, for each round."""
    seconds: dict[str, list[float]] = {name: [] for name in graphs}
    for number in range(rounds):
        # The clock swings over seconds. In a fixed order, the same contender can meet every trough.
        for name, graph in list(graphs.items())[:: -1 if number % 2 else 1]:
            seconds[name].append(take_turn(graph)[0])
    return seconds


def take_turn(graph: Graph) -> tuple[float, int | None]:
    """Return the median seconds of a replay, and the clock at the end if it can be read.

    The host stays ahead, so the GPU never rests between replays.
    """
    flush = torch.empty(FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")
    pairs: list[tuple[Any, Any]] = []
    elapsed, warming = 0.0, 0
    while elapsed < WARM_UP_MS + SUSTAINED_MS:
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        flush.zero_()
        start.record()
        graph.replay()
        stop.record()
        pairs.append((start, stop))
        if len(pairs) >= REPLAYS_AHEAD:
            finished = pairs[-REPLAYS_AHEAD][1]
            finished.synchronize()
            elapsed = pairs[0][0].elapsed_time(finished)
            warming += elapsed < WARM_UP_MS
    sm_mhz = torch.cuda.clock_rate() if find_spec("pynvml") else None
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(stop) for start, stop in pairs[warming:]) / 1e3, sm_mhz


def measure_ceilings(rounds: int) -> dict[str, float]:
    """Return the TFLOPS of a BF16 GEMM and the GB/s of a sum."""
    a, b = torch.randn(2, GEMM_SIZE, GEMM_SIZE, dtype=torch.bfloat16, device="cuda")
    numbers = torch.randn(READ_BYTES // 4, device="cuda")
    seconds = time_in_turns({"GEMM": Graph(lambda: a @ b), "read": Graph(numbers.sum)}, rounds)
    return {
        "GEMM": 2 * GEMM_SIZE**3 / statistics.median(seconds["GEMM"]) / 1e12,
        "read": READ_BYTES / statistics.median(seconds["read"]) / 1e9,
    }
