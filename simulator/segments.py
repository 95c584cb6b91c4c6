"""Run straight-line arithmetic quickly.

Attention spends its instructions doing one thing to a hundred registers in a row. A segment renames its
registers, which removes every `mov`, and does all the independent instructions of one kind in one NumPy call.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .arithmetic.formula import SELECT, Assignment, Formula
from .lanes import Array, Lanes
from .machine import RowIndex, Warp
from .operands import SINK, Cell, Rows
from .statements import Statement

Step = Callable[[tuple[Array, ...]], None]


@dataclass(eq=False, slots=True)
class _Temporary:
    depth: int
    row: int = -1


# A row of the register file, or a value computed in this segment.
_Value = int | _Temporary


class _Node(NamedTuple):
    inputs: list[_Value]
    outputs: list[_Temporary]


class _Batch(NamedTuple):
    formula: Formula
    inputs: list[RowIndex]
    outputs: list[RowIndex]


class Segment:
    def __init__(self, rows: Rows) -> None:
        self.statements: list[Statement] = []
        self.temporaries = 0
        self._rows = rows
        self._values: dict[Cell, _Value] = {}
        self._nodes: dict[tuple[int, Formula], list[_Node]] = {}
        self._first_use: dict[int, Statement] = {}
        self._computed_by: dict[Cell, Statement] = {}
        self._steps: list[Step] | None = None

    def add(
        self, statement: Statement, assignments: list[Assignment], guard: tuple[Cell, bool] | None
    ) -> None:
        """Append a statement, whose assignments all read before any of them writes."""
        self.statements.append(statement)
        updates: list[tuple[Cell, _Value]] = []
        for formula, results, operands in assignments:
            values = [self._read(cell) for cell in operands]
            if formula is not None:
                values = self._apply(formula, values, statement)
                self._computed_by.update(dict.fromkeys(results, statement))
            updates += zip(results, values, strict=True)
        for cell, value in updates:
            if cell == SINK:
                continue
            if guard:
                choices = [self._read(cell), value] if guard[1] else [value, self._read(cell)]
                (value,) = self._apply(SELECT, [*choices, self._read(guard[0])], statement)
            self._values[cell] = value

    def _read(self, cell: Cell) -> _Value:
        value = self._values.get(cell)
        return self._rows.of(cell) if value is None else value

    def _apply(self, formula: Formula, inputs: list[_Value], statement: Statement) -> list[_Value]:
        depth = 0
        for value in inputs:
            if isinstance(value, int):
                self._first_use.setdefault(value, statement)
            elif value.depth > depth:
                depth = value.depth
        outputs = [_Temporary(depth + 1) for _ in formula.output_views]
        self.temporaries += len(outputs)
        self._nodes.setdefault((depth, formula), []).append(_Node(inputs, outputs))
        return list(outputs)

    def _schedule(self) -> list[Step]:
        """Batch the nodes. Temporaries follow the other rows, so this waits until all are numbered."""
        numbers = self._rows.numbers
        self._first_temporary = free = len(numbers)
        self._batches: list[_Batch] = []
        for (_, formula), nodes in sorted(self._nodes.items(), key=lambda item: item[0][0]):
            for position in range(len(formula.output_views)):
                for node in nodes:
                    node.outputs[position].row = free
                    free += 1
            inputs = [_index(column) for column in zip(*(node.inputs for node in nodes), strict=True)]
            outputs = [_index(column) for column in zip(*(node.outputs for node in nodes), strict=True)]
            self._batches.append(_Batch(formula, inputs, outputs))
        kept = {numbers[cell]: _row(value) for cell, value in self._values.items() if cell in numbers}
        self._targets = np.array(list(kept), np.intp)
        self._sources = np.array(list(kept.values()), np.intp)
        self._used = np.array(list(self._first_use), np.intp)
        self._live_in = np.concatenate([self._used, self._sources[self._sources < self._first_temporary]])
        computed = {numbers[cell]: by for cell, by in self._computed_by.items() if cell in numbers}
        self._computed = np.array(list(computed), np.intp)
        self._blame = [*self._first_use.values(), *computed.values()]
        self._fresh = self._sources >= self._first_temporary
        return [_step(batch) for batch in self._batches]

    def run(self, warp: Warp, lanes: Lanes) -> None:
        if self._steps is None:
            self._steps = self._schedule()
        views, targets, sources = warp.views, self._targets, self._sources
        for step in self._steps:
            step(views)
        if wgmma := warp.wgmma:
            if wgmma.busy:
                wgmma.check(self._used, self._computed, self._blame)
                wgmma.result_of[targets] = wgmma.result_of.take(sources)
            wgmma.unfenced[targets] = wgmma.unfenced.take(sources) | self._fresh
        if warp.marks is not None:
            self._follow_marks(warp.marks, warp.rows, lanes)
        rows = warp.rows
        if lanes.full:
            rows[targets] = rows.take(sources, 0)
        else:
            rows[targets] = np.where(lanes.mask, rows.take(sources, 0), rows.take(targets, 0))

    def _follow_marks(self, marks: Array, rows: Array, lanes: Lanes) -> None:
        results: Array | int = 0
        if np.count_nonzero(marks.take(self._live_in, 0)):
            for formula, inputs, outputs in self._batches:
                combined = formula.follow_marks([rows[index] for index in inputs], [marks[i] for i in inputs])
                for index in outputs:
                    marks[index] = combined
            results = marks[self._sources]
        marks[self._targets] = results if lanes.full else np.where(lanes.mask, results, marks[self._targets])


def _row(value: _Value) -> int:
    return value if isinstance(value, int) else value.row


def _index(values: tuple[_Value, ...]) -> RowIndex:
    """The cheapest NumPy index for these rows. One row broadcasts."""
    rows = [_row(value) for value in values]
    first, stride = rows[0], rows[1] - rows[0] if len(rows) > 1 else 0
    if stride == 0 and rows.count(first) == len(rows):
        return first
    if stride > 0 and rows == list(range(first, rows[-1] + 1, stride)):
        return slice(first, rows[-1] + 1, stride)
    return np.array(rows, np.intp)


def _step(batch: _Batch) -> Step:
    function = batch.formula.function
    inputs = list(zip(batch.formula.input_views, batch.inputs, strict=True))
    outputs = list(zip(batch.formula.output_views, batch.outputs, strict=True))
    out_view, out = outputs[0]

    if len(outputs) == 1 and len(inputs) == 2:
        (a_view, a), (b_view, b) = inputs

        def binary(views: tuple[Array, ...]) -> None:
            views[out_view][out] = function(views[a_view][a], views[b_view][b])

        return binary

    def single(views: tuple[Array, ...]) -> None:
        views[out_view][out] = function(*[views[view][index] for view, index in inputs])

    def several(views: tuple[Array, ...]) -> None:
        results = function(*[views[view][index] for view, index in inputs])
        for (view, index), result in zip(outputs, results, strict=True):
            views[view][index] = result

    return single if len(outputs) == 1 else several
