"""Climbs from the default schedule: tries every single change, then the promising ones again on the best."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from attnc.compiler.compiled import Compiled
from attnc.compiler.schedule import Schedule

from .moves import Move

LEAST_GAIN = 0.01  # below this, a gain is taken for noise however steady the times are
FINALISTS = 3
MOVES_PER_STEP = 12  # after the first step
_HARMFUL = 1.05  # a move that made the default this much slower is not tried again


@dataclass(eq=False)
class Candidate:
    kernel: Compiled
    move: str = ""
    ratio: float | None = None  # its cost over the default's
    fault: str | None = None

    @property
    def schedule(self) -> Schedule:
        assert self.kernel.report.schedule is not None
        return self.kernel.report.schedule


class Judge(Protocol):
    def rate(self, candidates: Sequence[Candidate]) -> None:
        """Give each a ratio or a fault."""


Compile = Callable[[Sequence[Sequence[Schedule]]], Iterable[Compiled | str]]


class Search:
    def __init__(self, default: Compiled) -> None:
        self.default = Candidate(default, ratio=1.0)
        self.candidates = [self.default]
        self.refused = 0
        self._tried = {self.default.schedule}

    def ranked(self) -> list[Candidate]:
        rated = [each for each in self.candidates if each.ratio is not None and not each.fault]
        return sorted(rated, key=lambda each: each.ratio or 0)

    def add(self, kernel: Compiled, move: str = "") -> Candidate | None:
        """A change that the passes ignore gives the same kernel again, which only noise could make win."""
        if any(
            (kernel.cubin, kernel.plan) == (each.kernel.cubin, each.kernel.plan) for each in self.candidates
        ):
            return None
        self.candidates.append(Candidate(kernel, move))
        return self.candidates[-1]

    def try_moves(self, moves: Sequence[Move], compile: Compile, most: int) -> list[Candidate]:
        """Compile moves in order, until `most` new kernels have come of them."""
        added: list[Candidate] = []
        waiting = [move for move in moves if move.schedules[0] not in self._tried]
        while waiting and len(added) < most:
            count = most - len(added)
            taken, waiting = waiting[:count], waiting[count:]
            self._tried.update(move.schedules[0] for move in taken)
            for move, kernel in zip(taken, compile([move.schedules for move in taken]), strict=True):
                if isinstance(kernel, str):
                    self.refused += 1
                elif candidate := self.add(kernel, move.name):
                    added.append(candidate)
        return added

    def climb(
        self, moves_from: Callable[[Schedule], list[Move]], compile: Compile, judge: Judge, most: int
    ) -> None:
        first = self.try_moves(moves_from(self.default.schedule), compile, most)
        judge.rate(first)
        worth = {each.move: each.ratio or _HARMFUL for each in first}
        base = self.default
        while (left := most + 1 - len(self.candidates)) > 0:
            best = self.ranked()[0]
            if (best.ratio or 1) > (base.ratio or 1) * (1 - LEAST_GAIN / 2):
                return
            base = best
            moves = [move for move in moves_from(base.schedule) if worth.get(move.name, 1) < _HARMFUL]
            moves.sort(key=lambda move: worth.get(move.name, 1))
            judge.rate(self.try_moves(moves, compile, min(left, MOVES_PER_STEP)))

    def spread(self, moves_from: Callable[[Schedule], list[Move]], compile: Compile, most: int) -> None:
        """With no times to go by: every single change, and then pairs of them."""
        singles = self.try_moves(moves_from(self.default.schedule), compile, most)
        seconds = [{move.name: move for move in moves_from(each.schedule)} for each in singles]
        pairs = sorted((i + j, i, j) for j in range(len(singles)) for i in range(j))
        moves = [seconds[i][singles[j].move] for _, i, j in pairs if singles[j].move in seconds[i]]
        self.try_moves(moves, compile, most - len(singles))


@dataclass(frozen=True)
class Lead:
    """How a finalist did against the default, in rounds that played no part in choosing it."""

    gain: float
    noise: float

    @staticmethod
    def of(seconds: Sequence[float], default_seconds: Sequence[float]) -> Lead:
        ratios = [ours / theirs for ours, theirs in zip(seconds, default_seconds, strict=True)]
        return Lead(1 - statistics.median(ratios), max(max(ratios) - min(ratios), LEAST_GAIN))

    @property
    def is_clear(self) -> bool:
        return self.gain > self.noise
