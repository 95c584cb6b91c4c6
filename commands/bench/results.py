"""What a run measured, and how that compares with the floors and targets."""

from __future__ import annotations

import statistics
from dataclasses import asdict, dataclass, field
from typing import Any

from .cases import BEST_PEER, PEERS, Case, Goal

OURS = "attnc"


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


@dataclass
class CaseResult:
    case: Case
    flops: int
    outcomes: dict[str, Outcome]
    ceilings: dict[str, float]

    def rate(self, contender: str) -> float | None:
        """GB/s of cache read, or TFLOPS."""
        seconds = self.outcomes.get(contender, Outcome()).seconds
        if seconds is None:
            return None
        return (
            self.case.cache_bytes / seconds / 1e9 if self.case.counts_bytes else self.flops / seconds / 1e12
        )

    def ratio(self, goal: Goal, contender: str = OURS) -> float | None:
        if goal.of == BEST_PEER:
            peers = [name for name in PEERS if name in self.outcomes and not self.outcomes[name].wrong]
            ratios = [self.ratio(Goal(goal.ratio, name), contender) for name in peers]
            return min(filter(None, ratios), default=None)
        # Dividing rates, not times, would leave out that an FP8 cache has half the bytes.
        if goal.of in self.outcomes:
            ours, theirs = self.outcomes[contender].seconds, self.outcomes[goal.of].seconds
            return theirs / ours if ours and theirs else None
        rate, ceiling = self.rate(contender), self.ceilings.get(goal.of)
        return rate / ceiling if rate and ceiling else None

    def met(self, goal: Goal, contender: str = OURS) -> bool | None:
        """None when what the goal refers to was not measured."""
        outcome, ratio = self.outcomes[contender], self.ratio(goal, contender)
        if outcome.refusal or outcome.wrong:
            return False
        return None if ratio is None else ratio >= goal.ratio

    @property
    def own_contenders(self) -> list[str]:
        """attnc with its default schedule, then with each extra one."""
        return [name for name in self.outcomes if name not in PEERS and name != self.case.compared_case]

    def to_data(self) -> dict[str, Any]:
        goals = {"floor": self.case.floor, "target": self.case.target}
        return {
            "name": self.case.name,
            "shape": str(self.case),
            "flops": self.flops,
            "cache_bytes": self.case.cache_bytes,
            "unit": "GB/s" if self.case.counts_bytes else "TFLOPS",
            "contenders": {
                name: {**asdict(outcome), "seconds": outcome.seconds}
                | ({} if name == self.case.compared_case else {"rate": self.rate(name)})
                for name, outcome in self.outcomes.items()
            },
            **{
                name: goal and {**asdict(goal), "measured": self.ratio(goal), "met": self.met(goal)}
                for name, goal in goals.items()
            },
        }


@dataclass(frozen=True)
class HostCost:
    what: str
    unit: str
    floor: float
    target: float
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
