"""Starts the workers, and has every library fill its disk cache, side by side, before any timing."""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from queue import Empty, SimpleQueue
from typing import Any

from ..worker import CallFailed, Worker
from .cases import Case
from .lineup import OURS, PEERS, peers_for

SECONDS_TO_COMPILE = 300.0
ENVIRONMENT = {
    # Inductor's pool of workers takes longer to start than one FlexAttention kernel takes to compile.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "1",
}


def _make_station() -> Any:
    from .station import Station

    return Station()


def new_station() -> Worker:
    return Worker(_make_station, environment=ENVIRONMENT | dict(os.environ))


def compilations(cases: Sequence[Case], asked: Sequence[str] | None) -> dict[str, list[Case]]:
    """Return, for each library that compiles, cases that between them need all its kernels."""
    found = {OURS: list(cases)}
    for name, peer in PEERS.items():
        if peer.kernel_of is not None:
            distinct = {peer.kernel_of(case): case for case in cases if name in peers_for(case, asked)}
            found[name] = list(distinct.values())
    return found


def fill_caches(cases: Sequence[Case], asked: Sequence[str] | None, jobs: int) -> None:
    """A process serves one library, so it loads one compiler. Failures show later, when the case runs."""

    def serve(name: str, queue: SimpleQueue[Case]) -> None:
        with closing(new_station()) as station, suppress(Empty):
            while True:
                with suppress(CallFailed):
                    station.call("rehearse", queue.get_nowait(), name, seconds=SECONDS_TO_COMPILE)

    services = []
    for name, its_cases in compilations(cases, asked).items():
        queue: SimpleQueue[Case] = SimpleQueue()
        for case in its_cases:
            queue.put(case)
        services += [(name, queue)] * min(jobs, len(its_cases))
    with ThreadPoolExecutor(max(len(services), 1)) as pool:
        list(pool.map(lambda service: serve(*service), services))
