"""Evaluates the formulas that choose a call's entry."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .formulas import Names, compile_formulas
from .plan import Formula


class Situation(NamedTuple):
    """The names that those formulas read, for a call that is only imagined."""

    batch: int
    max_q_len: int
    total_q: int
    max_kv_len: int
    sm_count: int
    num_splits: int = 0
    scale: float = 1.0
    return_partials: bool = False
    ragged_keys: bool = False


class Choice:
    def __init__(self, rules: Sequence[Formula]) -> None:
        self._evaluate = compile_formulas(rules)

    def flags(self, names: Names) -> tuple[bool, ...]:
        """Return whether each rule holds. One entry serves all the calls with the same answers."""
        return tuple(map(bool, self._evaluate(names)))
