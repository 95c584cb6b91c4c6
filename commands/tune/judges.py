"""The two ways to rate candidates: by timing them on a GPU, and by estimating their cycles."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence

from attnc.errors import Error

from ..worker import CallFailed, Worker
from .compiling import Compilers
from .search import FINALISTS, Candidate, Lead, Search

FINAL_ROUNDS = 5
GROUP = 8  # candidates that are timed after each fresh time of the default, as the GPU's clock drifts
SECONDS_PER_CALL = 120.0  # to check one schedule, or to time it for one round
LEAST_ESTIMATED_GAIN = 0.05  # the model sees no latency, so a small gain says little


class WrongDefault(Error):
    """Nothing can be compared with a default whose own result fails."""


def check(trials: Worker, candidate: Candidate) -> bool:
    try:
        candidate.fault = trials.call("fault_of", candidate.schedule, seconds=SECONDS_PER_CALL)
    except CallFailed as failure:
        candidate.fault = str(failure)
    return not candidate.fault


def check_default(trials: Worker, default: Candidate) -> None:
    if not check(trials, default):
        raise WrongDefault(f"the default schedule fails on this workload: {default.fault}")


class Stopwatch:
    def __init__(self, trials: Worker, search: Search, say: Callable[[str], None]) -> None:
        self._trials, self._search, self._say = trials, search, say

    def rate(self, candidates: Sequence[Candidate]) -> None:
        self._say(f"checking and timing {len(candidates)} kernels")
        right = [each for each in candidates if check(self._trials, each)]
        for start in range(0, len(right), GROUP):
            self._race(right[start : start + GROUP], rounds=1)

    def _race(self, candidates: Sequence[Candidate], rounds: int) -> dict[Candidate, Lead]:
        schedules = [each.schedule for each in (self._search.default, *candidates)]
        try:
            limit = SECONDS_PER_CALL + 10 * rounds * len(schedules)
            default, *times = self._trials.call("time", schedules, rounds, seconds=limit)
        except CallFailed as failure:
            if len(candidates) == 1:
                candidates[0].fault = str(failure)
                return {}
            return {one: lead for each in candidates for one, lead in self._race([each], rounds).items()}
        self._default_seconds = statistics.median(default)
        leads = {each: Lead.of(seconds, default) for each, seconds in zip(candidates, times, strict=True)}
        for each, lead in leads.items():
            each.ratio = 1 - lead.gain
        return leads

    def winner(self) -> tuple[Candidate | None, str]:
        """Race the best again, since the best of many single times is partly luck. Return the verdict too."""
        ranked = [each for each in self._search.ranked() if each is not self._search.default]
        self._say(f"racing the best {len(ranked[:FINALISTS])} against the default")
        leads = self._race(ranked[:FINALISTS], FINAL_ROUNDS) if ranked else {}
        if not leads:
            return None, "no other schedule ran"
        # A fault between warps may show only on a GPU that is hot, so the winner is checked once more.
        for each in sorted(leads, key=lambda each: -leads[each].gain):
            if leads[each].is_clear and check(self._trials, each):
                return each, self._verdict(leads[each])
        return (
            None,
            f"the best other schedule took {self._verdict(max(leads.values(), key=lambda lead: lead.gain))}",
        )

    def _verdict(self, lead: Lead) -> str:
        default = f"the default's {self._default_seconds * 1e6:.1f} us"
        return f"{1 - lead.gain:.1%} of {default}, with noise of {lead.noise:.1%}"


class Estimator:
    def __init__(self, compilers: Compilers, search: Search, length: int) -> None:
        self._compilers, self._search, self._length = compilers, search, length
        (cycles,) = compilers.estimate([search.default.schedule], length)
        if isinstance(cycles, str):
            raise Error(f"the default schedule's cycles cannot be estimated: {cycles}")
        self._default_cycles = cycles

    def rate(self, candidates: Sequence[Candidate]) -> None:
        estimates = self._compilers.estimate([each.schedule for each in candidates], self._length)
        for each, cycles in zip(candidates, estimates, strict=True):
            # The model has no cost for spilled registers, so a kernel that spills more is left unranked.
            spills = each.kernel.report.spill_bytes > self._search.default.kernel.report.spill_bytes
            if not (isinstance(cycles, str) or spills):
                each.ratio = cycles / self._default_cycles

    def winner(self, simulator: Worker) -> tuple[Candidate | None, str]:
        for each in self._search.ranked()[:FINALISTS]:
            if (each.ratio or 1) < 1 - LEAST_ESTIMATED_GAIN and check(simulator, each):
                return each, f"{each.ratio:.1%} of the default's cycles, and right in the simulator"
        return None, f"no other schedule needs {LEAST_ESTIMATED_GAIN:.0%} fewer cycles"
