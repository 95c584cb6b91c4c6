"""The ways in which a function's roles may take some branches.

Roles agree on a condition only if they compute it alike from the same values. Any two others are independent.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Hashable, Iterator
from itertools import product
from typing import NamedTuple

from mlir import ir

from attnc.dialects import tile
from attnc.dialects.diagnostics import error_at
from attnc.dialects.traversal import ancestors, definer
from attnc.dialects.values import constant_of

# Given an scf.if, and the iteration of each loop around it, whether it takes its first branch.
Course = Callable[[ir.Operation, tuple[int, ...]], bool]

MOST_CONDITIONS = 6
_MIXED_COURSES = 24
_LOOPS = ("scf.for", "scf.while")


class _Condition(NamedTuple):
    expression: Hashable
    loops: int  # it may change with each iteration of this many of the outermost loops


def courses(branches: list[ir.Operation]) -> Iterator[Course]:
    """Yield every choice of fixed outcomes, and then seeded mixtures if a condition can change in a loop."""
    known: dict[ir.Value, _Condition] = {}
    conditions = {op: _describe(op.operands[0], known) for op in branches}
    fixed = {op: value for op in branches if (value := constant_of(op.operands[0])) is not None}
    distinct = list(dict.fromkeys(conditions[op] for op in branches if op not in fixed))
    if len(distinct) > MOST_CONDITIONS:
        raise error_at(
            branches[-1],
            f"slots are handed over under {len(distinct)} conditions; {MOST_CONDITIONS} can be checked",
            "help: acquire, commit, wait and release outside the branches",
        )

    def course(outcome: Callable[[int, tuple[int, ...]], bool]) -> Course:
        def takes_first(op: ir.Operation, iterations: tuple[int, ...]) -> bool:
            if op in fixed:
                return bool(fixed[op])
            return outcome(distinct.index(conditions[op]), iterations[: conditions[op].loops])

        return takes_first

    def steady(outcomes: tuple[bool, ...]) -> Course:
        return course(lambda number, _: outcomes[number])

    def mixed(seed: int) -> Course:
        return course(lambda *when: random.Random(f"{seed} {when}").random() < 0.5)

    yield from map(steady, product((True, False), repeat=len(distinct)))
    if any(condition.loops for condition in distinct):
        yield from map(mixed, range(_MIXED_COURSES))


def _describe(value: ir.Value, known: dict[ir.Value, _Condition]) -> _Condition:
    if value in known:
        return known[value]
    op = definer(value)
    if op is not None and (op.name.startswith("arith.") or tile.Argument.match(op)):
        operands = [_describe(operand, known) for operand in op.operands]
        attributes = tuple(str(op.attributes[index].attr) for index in range(len(op.attributes)))
        expression = (op.name, attributes, str(value.type), *operands)
        known[value] = _Condition(expression, max((operand.loops for operand in operands), default=0))
    else:
        holder = value.owner.owner.operation if op is None else op.parent
        loops = sum(outer.name in _LOOPS for outer in ancestors(holder))
        is_index = op is None and holder.name == "scf.for" and value == value.owner.arguments[0]
        known[value] = _Condition("index" if is_index else value, loops)
    return known[value]
