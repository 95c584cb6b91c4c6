"""An entry made of several programs, launched in order, that pass arrays on through the workspace."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from attnc.runtime.plan import Formula
from attnc.runtime.signature import Axis

from .graph import KEYS, QUERIES, Node, Problem, in_order
from .schedule import Schedule


@dataclass(frozen=True)
class Scratch:
    array: str
    stored: str
    sizes: tuple[Formula, ...]


@dataclass(frozen=True)
class Fill:
    """Sets every element of an array: to zero, or to that of `source` times `factor`."""

    array: str
    stored: str
    rank: int
    source: Scratch | None = None
    factor: Node | None = None  # a scalar
    outside: str | None = None  # a ragged batch's offsets. Only the tokens of no sequence are set


class Transposition(NamedTuple):
    """Makes the queries' lists from the keys'."""

    queries: Axis
    keys: Axis


@dataclass(frozen=True)
class Stage:
    name: str  # of its function
    problem: Problem
    schedule: Schedule


@dataclass(frozen=True)
class Chain:
    scratch: tuple[Scratch, ...]
    before: tuple[Fill, ...]
    stages: tuple[Stage, ...]
    after: tuple[Fill, ...]
    transposition: Transposition | None = None

    @property
    def nodes(self) -> list[Node]:
        factors = [fill.factor for fill in (*self.before, *self.after) if fill.factor]
        return list(in_order(*(root for stage in self.stages for root in stage.problem.roots), *factors))

    @property
    def passes(self) -> dict[str, Stage]:
        """The stages that visit pairs of a query and a key, by name. Nearly all the time is theirs."""
        return {
            x.name: x for x in self.stages if any(node.shape == (QUERIES, KEYS) for node in x.problem.nodes)
        }

    def scheduled(self, schedules: Mapping[str, Schedule]) -> Chain:
        """Return the chain with other schedules for the stages of these names."""
        stages = (replace(x, schedule=schedules.get(x.name, x.schedule)) for x in self.stages)
        return replace(self, stages=tuple(stages))

    @property
    def main(self) -> Stage:
        """The last of those with the most products."""
        return max(
            self.stages[::-1], key=lambda stage: sum("rounded" in x.attrs for x in stage.problem.nodes)
        )
