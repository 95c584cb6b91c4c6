"""Matching the steps that ops carry, such as "scores.1", with the names that a schedule uses."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from mlir import ir

from attnc.dialects.control import ForLoop
from attnc.dialects.creation import step_of
from attnc.dialects.diagnostics import error_at
from attnc.dialects.tile import KEY_LOOP
from attnc.dialects.traversal import walk
from attnc.dialects.values import constant_of

from ..registry import Settings

PLAN = "plan"


def covers(name: str, step: str) -> bool:
    """A name stands for itself and for everything under it: "load" covers "load.k"."""
    return step == name or step.startswith(f"{name}.")


def best_match(names: Iterable[str], step: str) -> str | None:
    return max((name for name in names if covers(name, step)), key=len, default=None)


def key_loops(root: ir.Operation) -> list[ForLoop]:
    loops = [ForLoop(op) for op in walk(root) if KEY_LOOP in op.attributes]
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
        self._lagging = schedule.get("lagging", [])

    def _place(self, op: ir.Operation) -> tuple[dict[str, Any], int]:
        step = step_of(op)
        name = best_match(self._places, step or "")
        if name is None:
            raise error_at(op, f"no role runs the step {step!r}", "help: add it to a role's steps")
        return self._places[name]

    def role(self, op: ir.Operation) -> str:
        return str(self._place(op)[0]["name"])

    def position(self, op: ir.Operation) -> int:
        return self._place(op)[1]

    def lag(self, op: ir.Operation) -> int:
        return int(best_match(self._lagging, step_of(op) or "") is not None)

    def time(self, op: ir.Operation) -> tuple[int, int]:
        """When the op runs among those that work on one key tile."""
        return self.lag(op), self.position(op)
