"""Check and time one case. A contender that crashes or hangs is reported, and the others start again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..worker import CallFailed, Worker
from .cases import Case
from .lineup import PEERS
from .results import CaseResult, Outcome

SECONDS_TO_ENTER, SECONDS_PER_TURN = 120.0, 20.0
# A peer that takes this much longer than the best in the first round cannot be the best, and stops there.
OUT_OF_THE_RACE = 1.15
REASON_CHARACTERS = 200


def measure_case(station: Worker, case: Case, contenders: Mapping[str, Any], rounds: int) -> CaseResult:
    """`contenders` maps each name to its schedule, or to None."""
    failed: dict[str, Outcome] = {}
    outcomes: dict[str, Outcome] = {}
    while left := [name for name in contenders if name not in failed]:
        blamed, outcomes = left, {}
        try:
            station.call("begin", case, seconds=SECONDS_TO_ENTER)
            for name in left:
                blamed = [name]
                outcomes[name] = station.call("enter", name, contenders[name], seconds=SECONDS_TO_ENTER)
            for number in range(rounds):
                # The clock swings over seconds. In a fixed order, the same contender can meet every trough.
                for name in _in_the_race(outcomes)[:: -1 if number % 2 else 1]:
                    blamed = [name]
                    outcomes[name].add(*station.call("turn", name, seconds=SECONDS_PER_TURN))
            break
        except CallFailed as failure:
            failed |= {name: Outcome(refusal=str(failure)) for name in blamed}
    outcomes |= failed
    for outcome in outcomes.values():
        outcome.refusal = outcome.refusal and " ".join(outcome.refusal.split())[:REASON_CHARACTERS]
    return CaseResult(case, {name: outcomes[name] for name in contenders})


def _in_the_race(outcomes: Mapping[str, Outcome]) -> list[str]:
    firsts = {name: each.rounds[0] for name, each in outcomes.items() if name in PEERS and each.rounds}
    best = min((seconds for name, seconds in firsts.items() if not outcomes[name].wrong), default=0)
    beaten = [name for name, seconds in firsts.items() if seconds > OUT_OF_THE_RACE * best]
    return [name for name, each in outcomes.items() if not each.refusal and name not in beaten]
