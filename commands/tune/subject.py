"""What a job's schedules are for: a forward entry, or one launch of a backward entry."""

from __future__ import annotations

from dataclasses import dataclass, replace

from attnc.compiler import cache
from attnc.compiler.chain import Chain
from attnc.compiler.compiled import Compiled
from attnc.compiler.graph import Node, Problem
from attnc.compiler.schedule import Schedule
from attnc.compiler.targets import Target


@dataclass(frozen=True)
class Subject:
    problem: Problem
    target: Target

    @property
    def nodes(self) -> list[Node]:
        return self.problem.nodes

    def key(self, schedule: Schedule) -> str:
        """In the kernel cache."""
        return cache.cache_key(self.problem, self.target, schedule)

    def compile(self, schedule: Schedule) -> Compiled:
        """The result's report has that schedule."""
        return cache.load_or_compile(self.problem, self.target, schedule)

    def as_cached(self, kernel: Compiled) -> Compiled:
        return kernel

    def cycles(self, schedule: Schedule, length: int) -> float:
        """For a query-key pair, with `length` resident tokens in a sequence."""
        from ..explain.cycles import estimate

        return estimate(self.problem, self.target, schedule, q_len=length).per_pair


@dataclass(frozen=True)
class LaunchSubject(Subject):
    """The chain's other launches keep their schedules."""

    chain: Chain
    name: str

    @property
    def nodes(self) -> list[Node]:
        return self.chain.nodes

    def _chain(self, schedule: Schedule) -> Chain:
        return self.chain.scheduled({self.name: schedule})

    def key(self, schedule: Schedule) -> str:
        return cache.chain_key(self._chain(schedule), self.target)

    def compile(self, schedule: Schedule) -> Compiled:
        return reporting(cache.load_or_compile_chain(self._chain(schedule), self.target), schedule)

    def as_cached(self, kernel: Compiled) -> Compiled:
        assert kernel.report.schedule is not None
        return reporting(kernel, self._chain(kernel.report.schedule).main.schedule)

    def cycles(self, schedule: Schedule, length: int) -> float:
        from ..explain.cycles import estimate
        from ..explain.sass import code_of

        code = code_of(self.compile(schedule).cubin, self.name)
        return estimate(self.problem, self.target, schedule, q_len=length, code=code).per_pair


def reporting(kernel: Compiled, schedule: Schedule) -> Compiled:
    return replace(kernel, report=replace(kernel.report, schedule=schedule))
