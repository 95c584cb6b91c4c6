"""Decode an entry, once, into the steps that warps execute."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from .arithmetic import ARITHMETIC, decode_arithmetic
from .control_flow import convergence_order
from .errors import IllegalInstruction, SimulationError, Unsupported
from .image import Image, Layout
from .instructions import decode_instruction
from .instructions.tensor_allocation import check_one_cta_group
from .lanes import WARP_SIZE, Array
from .operands import Binder, Qualifiers, Rows, Run, Value
from .ptx import parse
from .segments import Segment
from .special_registers import ADDRESS_OF, SPECIAL_REGISTER
from .statements import Statement

# A NaN as f32 and as either half, so that a register that was never written does not pass for a number.
UNWRITTEN_REGISTER = 0x7FFFFFAD
_NO_ROWS = np.zeros(0, np.intp)
_TARGETS = {
    "wgmma": ("sm_90a",),
    "tcgen05": ("sm_100", "sm_101", "sm_103", "sm_110"),
    "tcgen05.ld.red": ("sm_101", "sm_103", "sm_110"),
}


@dataclass(eq=False, slots=True)
class Step:
    """One instruction, or one segment of arithmetic. A step with no `run` branches, or else exits."""

    statement: Statement
    run: Run | None = None
    # The predicate's row, and the lane bits to flip.
    guard: tuple[int, int] | None = None
    members: Value | None = None
    signals: bool = False
    steering: Array = field(default_factory=lambda: _NO_ROWS)
    reads: Array = field(default_factory=lambda: _NO_ROWS)
    writes: Array = field(default_factory=lambda: _NO_ROWS)
    targets: list[int] = field(default_factory=list)
    selector: Value | None = None
    segment: Segment | None = None
    length: int = 1
    opcodes: frozenset[str] = frozenset()
    # Diverged lanes run in this order, which brings them together again.
    order: int = 0


class Program:
    def __init__(self, ptx: str, name: str) -> None:
        self.entry = parse(ptx, name)
        check_one_cta_group(self.entry.statements)
        self.layout = Layout(self.entry)
        self.steps: list[Step] = []
        self._rows = Rows()
        step_of = {}
        for statement in self.entry.statements:
            step_of[statement.index] = len(self.steps)
            try:
                self._decode(statement)
            except SimulationError as error:
                error.statement = statement
                raise
            except ValueError as error:
                raise Unsupported(f"cannot read this instruction ({error})", statement) from error
        for step in self.steps:
            step.targets = [step_of[target] for target in step.targets]
            statements = step.segment.statements if step.segment else [step.statement]
            step.length, step.opcodes = len(statements), frozenset(each.opcode for each in statements)
        successors = [
            step.targets + ([pc + 1] if step.run or step.guard else []) for pc, step in enumerate(self.steps)
        ]
        for step, order in zip(self.steps, convergence_order(successors), strict=True):
            step.order = order
        self.preset_rows: dict[str, int] = {}
        uses_wgmma = any(statement.opcode.startswith("wgmma") for statement in self.entry.statements)
        self.image = Image(self.entry.statements, self.layout, self._lay_out_rows(), uses_wgmma)

    def _decode(self, statement: Statement) -> None:
        binder = Binder(statement, self._rows, self.layout, Qualifiers(statement.opcode))
        name, guard = binder.qualifiers.name, statement.guard
        if name in ARITHMETIC:
            segment = self.steps[-1].segment if self.steps else None
            if segment is None or statement.index in self.entry.labelled:
                segment = Segment(self._rows)
                self.steps.append(Step(statement, segment.run, segment=segment))
            condition = (binder.cells(guard.lstrip("!"), "pred")[0], guard[0] == "!") if guard else None
            segment.add(statement, decode_arithmetic(binder), condition)
            return
        for start, targets in _TARGETS.items():
            if statement.opcode.startswith(start) and not self.entry.target.startswith(targets):
                raise IllegalInstruction(f"{start} does not exist on {self.entry.target}")
        step = Step(statement)
        if name in ("bra", "brx", "ret", "exit"):
            _decode_branch(binder, step)
        else:
            step.run = decode_instruction(binder)
        binder.qualifiers.finish()
        step.members, step.signals = binder.members, binder.signals
        step.steering = np.array(binder.steering, np.intp)
        step.guard = binder.predicate(guard) if guard else None
        step.reads = np.array(binder.steering + binder.moved, np.intp)
        step.writes = np.array(binder.written, np.intp)
        self.steps.append(step)

    def _lay_out_rows(self) -> Array:
        numbers = self._rows.numbers
        temporaries = max((step.segment.temporaries for step in self.steps if step.segment), default=0)
        initial_rows = np.full((len(numbers) + temporaries, WARP_SIZE), UNWRITTEN_REGISTER, np.uint32)
        for cell, row in numbers.items():
            if isinstance(cell, int):
                initial_rows[row] = cell
            elif cell.startswith(ADDRESS_OF) or SPECIAL_REGISTER.fullmatch(cell):
                self.preset_rows[cell] = row
        return initial_rows


def _decode_branch(binder: Binder, step: Step) -> None:
    binder.qualifiers.flag("uni")
    scope = binder.statement.scope
    labels: list[str] = []
    if binder.qualifiers.name == "bra":
        labels = list(binder.operands(1))
    elif binder.qualifiers.name == "brx":
        binder.qualifiers.need("idx")
        selector, table = binder.operands(2)
        step.selector = binder.value(selector)
        labels = scope.branch_table(table) or [table]
    for label in labels:
        target = scope.label(label)
        if target is None:
            raise IllegalInstruction(f"no label '{label}' is in scope")
        step.targets.append(target)


@lru_cache(maxsize=16)
def load_program(ptx: str, name: str) -> Program:
    return Program(ptx, name)
