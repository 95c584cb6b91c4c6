"""Matching the steps that ops carry, such as "scores.1", with the names that a schedule uses."""

from __future__ import annotations

from functools import cache
from itertools import chain
from typing import Any

from mlir import ir

from attnc.dialects.control import ForLoop
from attnc.dialects.creation import step_of
from attnc.dialects.diagnostics import error_at
from attnc.dialects.steps import MIXED, best_match, words_of
from attnc.dialects.tile import STREAM
from attnc.dialects.traversal import walk
from attnc.dialects.values import constant_of

from ..registry import Settings

# Schedules that were written for any program name these, whether or not it has them.
_ALWAYS_ALLOWED = {"q", "k", "v", "k_rope", MIXED}


def check_step_words(function: ir.Operation, schedule: Settings, words: set[str]) -> None:
    """`words` are the program's arrays, and the names of its products and sums."""
    groups = [
        *(each["steps"] for field in ("roles", "rings") for each in schedule.get(field, [])),
        *schedule.get("aliases", []),
    ]
    for name in chain(schedule.get("lagging", []), *groups):
        for word in set(words_of(name)) - words - _ALWAYS_ALLOWED:
            raise error_at(
                function,
                f"the schedule has the step {name!r}, and nothing in the program is called {word!r}",
                f"help: use one of {', '.join(sorted(words))}",
            )


def streaming_loops(root: ir.Operation) -> list[ForLoop]:
    loops = [ForLoop(op) for op in walk(root) if STREAM in op.attributes]
    for loop in loops:
        if constant_of(loop.stride) != 1:
            raise error_at(loop.op, "a key loop must step by the constant 1")
    return loops


class Steps:
    """Which role runs each step, how late, and in what order."""

    def __init__(self, schedule: Settings) -> None:
        self._places: dict[str, tuple[dict[str, Any], int]] = {
            name: (role, position) for role in schedule.roles for position, name in enumerate(role["steps"])
        }
        self._roles = schedule.roles
        self._lagging = schedule.get("lagging", [])
        self._match = cache(lambda step: best_match(self._places, step or ""))
        self._lags = cache(lambda step: best_match(self._lagging, step or "") is not None)

    def role_of(self, step: str) -> str | None:
        name = self._match(step)
        return name and str(self._places[name][0]["name"])

    def warps_of(self, step: str) -> tuple[int, int]:
        """Return the first warp of the step's role, and how many it has."""
        first = 0
        for role in self._roles:
            if role["name"] == self.role_of(step):
                return first, role["warps"]
            first += role["warps"]
        raise error_at(None, f"no role runs the step {step!r}", "help: add it to a role's steps")

    def _place(self, op: ir.Operation) -> tuple[dict[str, Any], int]:
        name = self._match(step := step_of(op))
        if name is None:
            raise error_at(op, f"no role runs the step {step!r}", "help: add it to a role's steps")
        return self._places[name]

    def role(self, op: ir.Operation) -> str:
        return str(self._place(op)[0]["name"])

    def position(self, op: ir.Operation) -> int:
        return self._place(op)[1]

    def lag(self, op: ir.Operation) -> int:
        return int(self._lags(step_of(op)))

    def time(self, op: ir.Operation) -> tuple[int, int]:
        """When the op runs among those that work on one streamed tile."""
        return self.lag(op), self.position(op)
