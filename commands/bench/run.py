"""Run the benchmark."""

from __future__ import annotations

import importlib
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from typing import Any

from attnc.compiler.targets import DEFAULT_TARGET
from attnc.errors import ArgumentError, DeviceError

from . import host
from .cases import CASES, HOST, select
from .lineup import OURS, PEERS, peers_for
from .measure import measure_case
from .results import Run
from .stations import fill_caches, new_station
from .tables import progress_line

SECONDS_PER_STEP = 600.0


def bench(
    cases: Sequence[str] = (*CASES, HOST),
    *,
    peers: Sequence[str] | None = None,
    rounds: int = 4,
    schedules: Mapping[str, Any] | None = None,
    jobs: int = 1,
    on_progress: Callable[[Run], None] | None = None,
) -> Run:
    """Measure `cases`. Each library first compiles in `jobs` processes. `schedules` race the default one."""
    names = select(cases)
    if unknown := [peer for peer in peers or () if peer not in PEERS]:
        raise ArgumentError(f"there is no peer {unknown[0]!r}; use any of {', '.join(PEERS)}")
    if rounds < 1:
        raise ArgumentError(f"rounds is {rounds}; use 1 or more")
    if missing := _missing_gpu():
        if names != [HOST]:
            raise DeviceError(f"attnc bench needs {missing}; without it, only `--cases host` can run")
        refused = (replace(cost, refusal=f"needs {missing}") for cost in host.CALLS)
        costs = [*host.start_costs(DEFAULT_TARGET, rounds), *refused]
        return Run(f"No GPU; compiled for {DEFAULT_TARGET}.", rounds, host=costs)

    chosen, start = [CASES[name] for name in names if name != HOST], time.monotonic()

    def say(line: str) -> None:
        print(f"{time.monotonic() - start:4.0f} s  {line}", file=sys.stderr, flush=True)

    with closing(new_station()) as station:
        with ThreadPoolExecutor(1) as pool:
            machine = pool.submit(station.call, "describe", seconds=SECONDS_PER_STEP)
            fill_caches(chosen, peers, max(jobs, 1))
        run = Run(machine.result(), rounds)
        if chosen:
            say("compiled")
            run.ceilings = station.call("ceilings", rounds, seconds=SECONDS_PER_STEP)
        for case in chosen:
            contenders = {OURS: None, **(schedules or {}), **dict.fromkeys(peers_for(case, peers))}
            run.cases.append(measure_case(station, case, contenders, rounds))
            say(progress_line(run.cases[-1]))
            if on_progress:
                on_progress(run)
        if HOST in names:
            run.host = station.call("host_costs", rounds, seconds=SECONDS_PER_STEP)
    return run


def _missing_gpu() -> str | None:
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        return "PyTorch, built for CUDA"
    return None if torch.cuda.is_available() else "a GPU that PyTorch can use"
