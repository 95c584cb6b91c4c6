"""What follows the loop, for one resident tile: merge its parts' states, finish them, and store the outputs.

The first part's steps do the work. The others normalize their states and hand them over.
"""

from __future__ import annotations

import math
from contextlib import nullcontext
from functools import partial
from itertools import product

from mlir import ir

from attnc.dialects import attn, tile
from attnc.dialects.control import only_if
from attnc.dialects.creation import in_step
from attnc.dialects.types import f32
from attnc.dialects.values import Val, broadcast, constant, select

from ..analysis.steps import Steps
from ..registry import Kernel
from .cluster_combine import sent_partials
from .frames import Frame, Piece, TileFrame
from .merging import Statistics, join_statistics, merge_in_registers
from .online_softmax import statistics_of, without_gain
from .outputs import Destination, PartialDestination
from .program import Program, width_of
from .states import Mix, Softmax, State, Sum
from .work_item import Tiling, WorkItem

Carried = dict[State, list[Val]]


class _Merged:
    """The states of some parts as one."""

    def __init__(self, kernel: Kernel, tiling: Tiling, before: Frame, parts: dict[int, Carried]) -> None:
        self.tiling, self.first, self._parts = tiling, min(parts), parts
        self._steps = Steps(kernel.schedule) if kernel.schedule.get("roles") else None
        self._statistics: dict[Softmax, dict[int, Statistics]] = {}
        self._weights: dict[Softmax | None, list[Val]] = {None: [constant(1.0)] * len(parts)}
        self._multipliers: dict[Softmax | None, Val] = {None: broadcast(1.0, (tiling.resident_rows, 1))}
        self._normalized: dict[tuple[Sum, int], list[Val]] = {}
        for softmax, (part, carried) in product(before.program.softmaxes, parts.items()):
            with in_step(softmax.step("totals", part)):
                own = statistics_of(carried[softmax], before.at(softmax.factor), softmax.gain)
                self._statistics.setdefault(softmax, {})[part] = own

    def join(self, softmax: Softmax) -> Statistics:
        own = self._statistics[softmax]
        with in_step(softmax.step("totals", self.first)):
            if len(own) > 1:
                joint, self._weights[softmax] = join_statistics(list(own.values()))
                return joint
        self._weights[softmax] = [own[self.first].total]
        return own[self.first]

    def normalize_by(self, softmax: Softmax, multiplier: Val) -> None:
        self._multipliers[softmax] = multiplier

    def step(self, state: Sum, part: int, number: int) -> str:
        if isinstance(state, Mix):
            return state.step("finish", part * self.tiling.column_tiles + number)
        return state.step("totals", part)

    def hand_over(self, state: Sum) -> None:
        """Normalize each part's value in its own role. What no other role asks for is dead code."""
        for number in range(len(self._parts[self.first][state])):
            values = self._normalized[state, number] = []
            for part in self._parts:
                with in_step((state.softmax or state).step("totals", part)):
                    multiplier = (
                        self._statistics[state.softmax][part].finish(None)[0]
                        if state.softmax
                        else constant(1.0)
                    )
                with in_step(self.step(state, part, number)):
                    multiplier = without_gain(multiplier, state.gain)
                    values.append(state.rule.scaled(self._own(state, part, number), multiplier))

    def _own(self, state: Sum, part: int, number: int) -> Val:
        value = self._parts[part][state][number]
        return value if isinstance(state, Mix) else tile.reduce_rows(state.kind, value)

    def value(self, state: Sum, number: int, step: str, is_inside: Val) -> Val:
        """Return one column tile of the finished state, as part of `step`."""
        factor, steps = select(is_inside, self._multipliers[state.softmax], 0.0), self._steps
        is_here = steps is None or steps.role_of(step) == steps.role_of(self.step(state, self.first, number))
        if is_here and len(self._parts) == 1:
            return state.rule.scaled(self._own(state, self.first, number), without_gain(factor, state.gain))
        weights = [weight * factor for weight in self._weights[state.softmax]]
        return merge_in_registers(state.rule, self._normalized[state, number], weights)


class _Finished(TileFrame):
    """The values after the loop, in one step. It reads q from memory again, and not from its slot."""

    def __init__(self, outer: Frame, merged: _Merged, final: Destination, step: str) -> None:
        super().__init__(outer.program, outer.known, outer.indices, merged.tiling.resident_rows)
        self._merged, self.final, self._step = merged, final, step
        self._mixes = {mix.op: mix for mix in self.program.mixes}
        self._tiles: dict[tuple[Mix, int], Val] = {}

    def _leaf(self, op: ir.Operation, columns: range | None) -> Val:
        if op not in self._mixes or columns is None:
            return super()._leaf(op, columns)
        mix = self._mixes[op]
        ranges = enumerate(self._merged.tiling.column_ranges(mix.width))
        pieces: list[Piece] = [(own, partial(self._columns, mix, number)) for number, own in ranges]
        return self._join(pieces, columns, f32())

    def _columns(self, mix: Mix, number: int, columns: range) -> Val:
        if (mix, number) not in self._tiles:
            self._tiles[mix, number] = self._merged.value(mix, number, self._step, self.final.is_inside)
        return tile.columns(self._tiles[mix, number], columns)

    def _operand(self, operand: attn.Operand, columns: range) -> Val:
        return self._row(operand, self.final.place, columns)

    def _pieces_to_reduce(self, width: int) -> list[range]:
        return [
            range(own.start, min(own.stop, width))
            for own in self._merged.tiling.column_ranges(width)
            if own.start < width
        ]


def finish(
    kernel: Kernel, item: WorkItem, resident_tile: int, before: Frame, parts: dict[int, Carried]
) -> None:
    program, tiling, merged = before.program, item.tiling, _Merged(kernel, item.tiling, before, parts)
    final = Destination(item.sequence.resident, item.rows(resident_tile), item.group_part)
    split = None
    if kernel.schedule.get("split_keys"):
        split = PartialDestination.in_memory(final, kernel.axis(kernel.resident).heads, *item.split)
    elif item.split:
        split = sent_partials(item, resident_tile, final)
    totals = _Finished(before, merged, final, f"totals.{merged.first}")
    _finish_rows(totals, merged, split)
    from_mixes = {mix.op.result for mix in program.mixes} | {mix.result for mix in program.mixes}
    outputs = list(program.outputs)
    for output in (output for output in program.outputs if width_of(output.value) == 1):
        if from_mixes.isdisjoint(value for op in program.after([output.value]) for value in op.operands):
            outputs.remove(output)
            with in_step(f"totals.{merged.first}"):
                final.store_vector(program, output, totals.at(output.value), split.whole if split else True)

    for number in range(tiling.column_tiles):
        for label, own in _by_label(program, outputs).items():
            step = f"finish.{merged.first * tiling.column_tiles + number}{label}"
            # Each branch computes the tile for itself, so that neither keeps it in registers for the other.
            with in_step(step), only_if(split.whole) if split else nullcontext():
                frame = _Finished(totals, merged, final, step)
                _store_outputs(frame, own, final, tiling, number)
                _scatter(frame, [] if label else program.row_scatters, tiling, number)
        for mix in program.mixes if split else ():
            for columns in tiling.column_ranges(mix.width)[number : number + 1]:
                assert split is not None
                with in_step(step := merged.step(mix, merged.first, number)), only_if(~split.whole):
                    split.store(
                        mix, _Finished(totals, merged, final, step).at(mix.result, columns), columns.start
                    )


def _by_label(program: Program, outputs: list[attn.Output]) -> dict[str, list[attn.Output]]:
    """An output of one accumulator alone is finished in that one's step, which may have a role of its own."""
    groups: dict[str, list[attn.Output]] = {"": []}
    for output in outputs:
        read = {output.value, *(value for op in program.after([output.value]) for value in op.operands)}
        labels = [mix.label for mix in program.mixes if mix.op.result in read]
        groups.setdefault(labels[0] if len(labels) == 1 else "", []).append(output)
    return groups


def _finish_rows(totals: _Finished, merged: _Merged, split: PartialDestination | None) -> None:
    """Finish the states that have no columns, and make their values known to `totals`."""
    program = totals.program
    for softmax in program.softmaxes:
        statistics = merged.join(softmax)
        with in_step(softmax.step("totals", merged.first)):
            sink = None if softmax.sink is None else totals.at(softmax.sink)
            if split:
                split.store_statistics(softmax, statistics)
                sink = sink and select(split.whole, sink, -math.inf)
            multiplier, lse = statistics.finish(sink)
        merged.normalize_by(softmax, multiplier)
        totals.known.update(((value, None), lse) for value in softmax.lses)
    for state in program.sums:
        merged.hand_over(state)
        if not isinstance(state, Mix):
            with in_step(step := merged.step(state, merged.first, 0)):
                value = totals.known[state.op.result, None] = merged.value(
                    state, 0, step, totals.final.is_inside
                )
                if split:
                    split.store(state, value)


def _store_outputs(
    frame: _Finished, outputs: list[attn.Output], final: Destination, tiling: Tiling, number: int
) -> None:
    for output in outputs:
        width = width_of(output.value)
        if width == 1 and number == 0:
            final.store_vector(frame.program, output, frame.at(output.value), True)
        for columns in tiling.column_ranges(width)[number : number + 1] if width > 1 else ():
            value = broadcast(frame.at(output.value, columns), (tiling.resident_rows, len(columns)))
            final.store(frame.program, output, value, columns.start)


def _scatter(frame: _Finished, scatters: list[attn.Scatter], tiling: Tiling, number: int) -> None:
    for scatter in scatters:
        width = width_of(scatter.value)
        for columns in (tiling.column_ranges(width) if width > 1 else [range(1)])[number : number + 1]:
            value, *indices = (frame.at(each, columns) for each in scatter.op.operands)
            frame.final.scatter(scatter, value, indices, columns)
