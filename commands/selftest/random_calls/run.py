"""Run random calls in several processes. A call that faults or hangs ends only its own process."""

from __future__ import annotations

import itertools
import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple

from ...worker import CallFailed, Worker
from .call import Call
from .options import Draw, Seed
from .sites import Gpu, Simulator, Site

CALLS_PER_SPEC = 40  # they take about as long as the spec takes to compile
SECONDS_PER_CALL = 120.0
SHOWN_CHARACTERS = 160


class Finding(NamedTuple):
    problems: list[str]
    proves_nothing: bool = False


class Tester:
    def __init__(self, device: int, simulated: str | None) -> None:
        self._site: Site = Simulator(simulated) if simulated else Gpu(device)
        self._spec: int | None = None
        self._kernels: dict[str, Any] = {}

    def check(self, seed: Seed) -> Finding:
        if seed.spec != self._spec:
            self._spec, self._kernels = seed.spec, {}
        call = Call(Draw(seed), self._site, self._kernels)
        return Finding(call.check(), call.proves_nothing)


def calls_of(spec: int, simulated: str | None) -> list[Seed]:
    seeds = (Seed(spec, call) for call in range(CALLS_PER_SPEC))
    return [seed for seed in seeds if not (simulated and Draw(seed).large)]


def search(first: int, minutes: float, jobs: int, device: int = 0, simulated: str | None = None) -> bool:
    """Test the specs from `first` on. Return whether every call was right."""
    print(f"Random calls from seed {first}, in {jobs} processes for {minutes:g} minutes each", flush=True)
    specs = itertools.count(first)
    environment = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", **os.environ}

    def work(_: int) -> Counter[str]:
        counts: Counter[str] = Counter()
        with closing(Worker(Tester, device, simulated, environment=environment)) as tester:
            tester.start()
            deadline = time.monotonic() + 60 * minutes
            while time.monotonic() < deadline:
                counts["specs"] += 1
                for seed in calls_of(next(specs), simulated):
                    try:
                        finding = tester.call("check", seed, seconds=SECONDS_PER_CALL)
                    except CallFailed as failure:
                        finding = Finding([str(failure)])
                    counts.update(calls=1, failed=bool(finding.problems), vacuous=finding.proves_nothing)
                    if finding.problems:  # its spec's other calls would mostly repeat it
                        print(_report(seed, finding.problems, simulated), flush=True)
                    if finding.problems or time.monotonic() > deadline:
                        break
        return counts

    with ThreadPoolExecutor(jobs) as pool:
        counts: Counter[str] = sum(pool.map(work, range(jobs)), Counter())
    print(
        f"{counts['calls']} calls of {counts['specs']} specs: {counts['failed']} failed. "
        f"In {counts['vacuous']}, the baseline was too rough to judge the output."
    )
    return not counts["failed"]


def replay(seed: Seed, device: int = 0, simulated: str | None = None) -> bool:
    """Run one call, or all of a spec's, in this process, where a debugger reaches it."""
    tester, passed = Tester(device, simulated), True
    for each in calls_of(seed.spec, simulated) if seed.call is None else [seed]:
        problems = tester.check(each).problems
        print(_report(each, problems, simulated) if problems else f"pass  {each}", flush=True)
        passed &= not problems
    return passed


def _report(seed: Seed, problems: list[str], simulated: str | None) -> str:
    def listed(compiled: bool) -> str:
        values = Draw(seed).values(compiled).items()
        return ", ".join(f"{name}={value!r}"[:SHOWN_CHARACTERS] for name, value in values)

    command = f"attnc selftest --replay {seed}" + (f" --simulate {simulated}" if simulated else "")
    return "\n      ".join([f"FAIL  {command}", *problems, f"spec: {listed(True)}", f"call: {listed(False)}"])
