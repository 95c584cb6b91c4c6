"""Run the benchmark.

From Python, extra schedules race the default one, each under its own name:

    from .run import bench
    from .tables import markdown

    print(markdown(bench(["P3"], peers=["cudnn"], schedules={"deeper rings": schedule})))
"""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from attnc.compiler.targets import DEFAULT_TARGET
from attnc.errors import ArgumentError, DeviceError

from . import host
from .cases import CASES, HOST, PEERS, select
from .results import Run
from .tables import progress_line


def bench(
    cases: Sequence[str] = (*CASES, HOST),
    *,
    peers: Sequence[str] = tuple(PEERS),
    rounds: int = 3,
    schedules: Mapping[str, Any] | None = None,
    jobs: int = 1,
    on_progress: Callable[[Run], None] | None = None,
) -> Run:
    """Measure `cases`. With `jobs` above 1, that many processes compile them first."""
    names = select(cases)
    if unknown := [peer for peer in peers if peer not in PEERS]:
        raise ArgumentError(f"there is no peer {unknown[0]!r}; use any of {', '.join(PEERS)}")
    if rounds < 1:
        raise ArgumentError(f"rounds is {rounds}; use 1 or more")
    if missing := _missing_gpu():
        if names != [HOST]:
            raise DeviceError(f"attnc bench needs {missing}; without it, only `--cases host` can run")
        costs = [*host.start_costs(DEFAULT_TARGET, rounds), replace(host.CALL, refusal=f"needs {missing}")]
        return Run(f"No GPU; compiled for {DEFAULT_TARGET}.", rounds, host=costs)

    # Inductor's pool of workers takes longer to start than one FlexAttention kernel takes to compile.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    from . import contenders, measure, timing

    target = contenders.device_target()
    run = Run(measure.describe_machine(), rounds)
    chosen = [CASES[name] for name in names if name != HOST]
    if jobs > 1 and len(chosen) > 1:
        measure.fill_caches(chosen, peers, jobs)
    if chosen:
        run.ceilings = timing.measure_ceilings(rounds)
    for case in chosen:
        run.cases.append(measure.measure_case(case, peers, schedules or {}, rounds, run.ceilings))
        print(progress_line(run.cases[-1]), file=sys.stderr, flush=True)
        if on_progress:
            on_progress(run)
    if HOST in names:
        run.host = [*host.start_costs(target, rounds), host.call_cost(target)]
    return run


def _missing_gpu() -> str | None:
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        return "PyTorch, built for CUDA"
    return None if torch.cuda.is_available() else "a GPU that PyTorch can use"
