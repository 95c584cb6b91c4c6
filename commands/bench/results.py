"""What a run measured."""

from __future__ import annotations

import statistics
from dataclasses import asdict, dataclass, field
from typing import Any

from .cases import Case
from .lineup import OURS, PEERS


@dataclass
class Outcome:
    """One contender on one case."""

    rounds: list[float] = field(default_factory=list)  # median seconds in each
    refusal: str | None = None
    wrong: str | None = None
    sm_mhz: list[int] = field(default_factory=list)  # in each round, if nvidia-ml-py is installed

    @property
    def seconds(self) -> float | None:
        return statistics.median(self.rounds) if self.rounds else None

    def add(self, seconds: float, sm_mhz: int | None) -> None:
        self.rounds.append(seconds)
        self.sm_mhz += [sm_mhz] if sm_mhz else []


@dataclass
class CaseResult:
    case: Case
    outcomes: dict[str, Outcome]

    @property
    def unit(self) -> str:
        return "GB/s" if self.case.counts_bytes else "TFLOPS"

    def rate(self, contender: str) -> float | None:
        work = self.case.cache_bytes / 1e9 if self.case.counts_bytes else self.case.flops / 1e12
        seconds = self.outcomes[contender].seconds
        return work / seconds if seconds else None

    def _right_times(self) -> dict[str, float]:
        return {name: each.seconds for name, each in self.outcomes.items() if each.seconds and not each.wrong}

    @property
    def best_peer(self) -> str | None:
        """The fastest peer whose result is right."""
        times = self._right_times()
        return min((name for name in times if name in PEERS), key=times.__getitem__, default=None)

    def ratio(self, contender: str = OURS) -> float | None:
        """How many times as fast as the best peer. A wrong result has no ratio."""
        times, peer = self._right_times(), self.best_peer
        return times[peer] / times[contender] if peer and contender in times else None

    @property
    def own_contenders(self) -> list[str]:
        """attnc with its default schedule, then with each extra one."""
        return [name for name in self.outcomes if name not in PEERS]

    def to_data(self) -> dict[str, Any]:
        return {
            "name": self.case.name,
            "workload": self.case.title,
            "shape": str(self.case),
            "flops": self.case.flops,
            "cache_bytes": self.case.cache_bytes,
            "unit": self.unit,
            "best_peer": self.best_peer,
            "ratio": self.ratio(),
            "contenders": {
                name: {**asdict(outcome), "seconds": outcome.seconds, "rate": self.rate(name)}
                for name, outcome in self.outcomes.items()
            },
        }


@dataclass(frozen=True)
class HostCost:
    what: str
    unit: str
    value: float | None = None
    refusal: str | None = None


@dataclass
class Run:
    machine: str
    rounds: int
    ceilings: dict[str, float] = field(default_factory=dict)
    cases: list[CaseResult] = field(default_factory=list)
    host: list[HostCost] = field(default_factory=list)

    @property
    def all_right(self) -> bool:
        return not any(case.outcomes[name].wrong for case in self.cases for name in case.own_contenders)

    def to_data(self) -> dict[str, Any]:
        return {
            "machine": self.machine,
            "rounds": self.rounds,
            "ceilings": self.ceilings,
            "cases": [case.to_data() for case in self.cases],
            "host": [asdict(cost) for cost in self.host],
        }
