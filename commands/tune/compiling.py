"""Compiles candidates side by side, in workers, and keeps their kernels in a folder for another host."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from queue import LifoQueue
from typing import Any

from attnc.compiler import cache
from attnc.compiler.compiled import Compiled
from attnc.compiler.graph import Node
from attnc.compiler.schedule import Schedule
from attnc.errors import ArgumentError, Error

from ..worker import CallFailed, Worker
from .job import Job
from .subject import Subject, reporting

SECONDS_TO_COMPILE = 300.0


class _Compiler:
    def __init__(self, nodes: list[Node], subject: Subject) -> None:
        """With `nodes` first, each after its arguments, pickling does not recurse as deep as the graph is."""
        self._subject = subject

    def first_legal(self, schedules: Sequence[Schedule]) -> Compiled | str:
        for schedule in schedules:
            try:
                return self._subject.compile(schedule)
            except Error as error:
                refusal = str(error)
        return refusal

    def cycles(self, schedule: Schedule, length: int) -> float:
        return self._subject.cycles(schedule, length)


class Compilers:
    def __init__(self, job: Job, count: int) -> None:
        nodes = job.subject.nodes
        self._workers = [Worker(_Compiler, nodes, job.subject) for _ in range(count)]
        self._idle: LifoQueue[Worker] = LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(count)

    def compile(self, choices: Sequence[Sequence[Schedule]]) -> Iterator[Compiled | str]:
        """For each choice, yield the first of its schedules that compiles, or why the last does not."""
        return self._threads.map(partial(self._call, "first_legal"), choices)

    def estimate(self, schedules: Sequence[Schedule], length: int) -> Iterator[float | str]:
        """Yield each schedule's estimated cycles for a query-key pair, or why there are none."""
        return self._threads.map(lambda schedule: self._call("cycles", schedule, length), schedules)

    def _call(self, method: str, *arguments: Any) -> Any:
        worker = self._idle.get()
        try:
            return worker.call(method, *arguments, seconds=SECONDS_TO_COMPILE)
        except CallFailed as failure:
            return f"the compiler failed: {failure}"
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()


def keep(job: Job, kernel: Compiled, folder: Path | None = None) -> bool:
    """Put a kernel in `folder`, or in the cache. Return whether it is there."""
    assert kernel.report.schedule is not None
    key = job.subject.key(kernel.report.schedule)
    cache.store(key, kernel if folder else job.subject.as_cached(kernel), folder)
    return cache.load(key, folder) is not None


def prepared_kernels(job: Job, folder: Path) -> list[Compiled]:
    """Return the job's kernels in a folder that `--prepare` filled, the default's first."""
    kernels = {
        kernel.report.schedule: kernel
        for path in sorted(folder.glob("*.kernel"))
        if (kernel := cache.load(path.stem, folder))
        and kernel.report.schedule
        and path.stem == job.subject.key(kernel.report.schedule)
    }
    # The launches of a backward entry share their default kernel, whose file has only one's schedule.
    if (default := cache.load(job.subject.key(job.default), folder)) is None:
        raise ArgumentError(
            f"{folder} holds no kernel for {job.name}'s entry {job.entry!r} on {job.target.name} from this "
            f"version of attnc; fill it with the same version, spec and workload, and "
            f"`--target {job.target.name} --sm-count {job.request.sm_count} --prepare {folder}`"
        )
    kernels.pop(job.default, None)
    return [reporting(default, job.default), *kernels.values()]
