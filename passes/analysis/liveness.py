"""Which ops each role needs, and which values must cross between roles."""

from __future__ import annotations

from collections import defaultdict

from mlir import ir

from attnc.dialects.creation import step_of
from attnc.dialects.diagnostics import error_at
from attnc.dialects.traversal import blocks_of, definer, inputs, last_in, ops_in, walk

from ..rewrite import TERMINATORS, has_own_effect
from .steps import Steps


def is_shared_control(op: ir.Operation) -> bool:
    """Control flow with no step is followed by every role that has something to do inside it."""
    return op.name in ("scf.for", "scf.while", "scf.if") and step_of(op) is None


def control_operands(op: ir.Operation) -> list[ir.Value]:
    """The values that decide which way control goes."""
    if op.name == "scf.while":
        return [last_in(blocks_of(op)[0]).operands[0]]
    return list(op.operands)[: 3 if op.name == "scf.for" else 1]


def _sources(op: ir.Operation, position: int) -> list[ir.Value]:
    """The values that flow into a result. An scf.while must forward its arguments unchanged."""
    yields = [last_in(block) for block in blocks_of(op)]
    if op.name == "scf.if":
        return [end.operands[position] for end in yields]
    return [op.operands[position + (3 if op.name == "scf.for" else 0)], yields[-1].operands[position]]


class Liveness:
    def __init__(self, body: ir.Block, steps: Steps, shared: set[ir.Operation]) -> None:
        self._steps = steps
        self.ops: dict[str, set[ir.Operation]] = defaultdict(set)
        self.carried: dict[str, set[tuple[ir.Operation, int]]] = defaultdict(set)
        self.receivers: dict[ir.Value, set[str]] = defaultdict(set)
        self._pending: list[tuple[str, ir.Value]] = []
        self._need_effects(body, shared)
        while self._pending:
            self._need_value(*self._pending.pop())

    def _need_effects(self, block: ir.Block, shared: set[ir.Operation]) -> None:
        for op in ops_in(block):
            if is_shared_control(op):
                for inner in blocks_of(op):
                    self._need_effects(inner, shared)
            elif op.name not in TERMINATORS and op not in shared and any(map(has_own_effect, walk(op))):
                if step_of(op) is None:
                    raise error_at(op, f"{op.name} has an effect but no step, so no role would run it")
                self._need_op(self._steps.role(op), op)

    def _need_op(self, role: str, op: ir.Operation) -> None:
        if op.name == "func.func" or op in self.ops[role]:
            return
        self.ops[role].add(op)
        self._pending += [
            (role, value) for value in (control_operands if is_shared_control(op) else inputs)(op)
        ]
        self._need_op(role, op.parent)

    def _need_value(self, role: str, value: ir.Value) -> None:
        op = definer(value)
        if op is None:
            op = value.owner.owner.operation
            self._need_carried(role, op, value.arg_number - (op.name == "scf.for"))
        elif is_shared_control(op):
            self._need_carried(role, op, value.result_number)
        else:
            owner = role if step_of(op) is None else self._steps.role(op)
            self._need_op(owner, op)
            if owner != role:
                self.receivers[value].add(role)
                self._need_op(role, op.parent)

    def _need_carried(self, role: str, op: ir.Operation, position: int) -> None:
        self._need_op(role, op)
        if position >= 0 and (op, position) not in self.carried[role]:
            self.carried[role].add((op, position))
            self._pending += [(role, value) for value in _sources(op, position)]
