"""One warp's task in combining splits: merge some columns of one row, finish them, and store the outputs."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial, reduce
from typing import NamedTuple

from mlir import ir

from attnc.dialects import attn, tile, warp
from attnc.dialects.layout import WARP_LANES
from attnc.dialects.types import element_of, f32
from attnc.dialects.values import Val, broadcast, constant, select

from .frames import Frame, Piece, shifted
from .merging import MAXIMUM, READS_AT_ONCE, SUM, Statistics, merge_from_memory
from .outputs import Destination
from .program import width_of
from .states import Softmax, Sum


class Partials(NamedTuple):
    """Where one row's splits are."""

    first_row: Val
    splits: Val
    at_once: int = READS_AT_ONCE  # the most that are worth reading together


class _Strip(Frame):
    """A range stands for a vector: 32 columns, one in each lane, counted from the strip's first."""

    def __init__(self, outer: Frame, destination: Destination, vectors: list[Val]) -> None:
        super().__init__(outer.program, outer.known, outer.indices)
        self._destination, self._vectors = destination, vectors
        self.merged: dict[
            ir.Value, tuple[list[Val], Val | None]
        ] = {}  # its vectors, and what normalizes them

    def _is_leaf(self, value: ir.Value) -> bool:
        return value in self.merged or super()._is_leaf(value)

    def _leaf(self, op: ir.Operation, columns: range | None) -> Val:
        if op.result not in self.merged:
            return super()._leaf(op, columns)
        vectors, multiplier = self.merged[op.result]
        number, lanes = divmod(columns.start if columns else 0, WARP_LANES)
        if lanes:
            source = warp.lane_id() + lanes
            first, second = (self.at(op.result, _vector(each)) for each in (number, number + 1))
            return select(
                source < WARP_LANES, *(warp.from_lane(x, source % WARP_LANES) for x in (first, second))
            )
        if not 0 <= number < len(vectors):
            return constant(0.0)
        return vectors[number] if multiplier is None else vectors[number] * multiplier

    def _column(self, columns: range) -> Val:
        return self._vectors[0] + columns.start

    def _row(self, read: attn.Row | attn.Operand, indices: list[Val], columns: range) -> Val:
        return tile.lookup(
            read.array, read.stored, element_of(read.value.type), [*indices, self._column(columns)]
        )

    def _operand(self, operand: attn.Operand, columns: range) -> Val:
        return self._row(operand, self._destination.place, columns)

    def _join(self, pieces: Iterable[Piece], columns: range, element: ir.Type) -> Val:
        joined = constant(0, element)
        for own, get in pieces:
            if own.start < columns.stop and columns.start < own.stop:
                joined = select(self._column(columns) >= own.start, get(shifted(columns, -own.start)), joined)
        return joined

    def _reduce(self, reduction: attn.Reduce) -> Val:
        rule, width = SUM if reduction.kind == "sum" else MAXIMUM, width_of(reduction.source)
        vectors = map(_vector, range(-(-width // WARP_LANES)))
        terms = (
            select(self._column(x) < width, self.at(reduction.source, x), rule.identity) for x in vectors
        )
        return warp.across_lanes(rule.combine, reduce(rule.combine, terms))


def _vector(number: int) -> range:
    return shifted(range(WARP_LANES), number * WARP_LANES)


def finish_strip(
    outer: Frame, destination: Destination, partials: Partials, vectors: list[Val], strips: int, warps: int
) -> None:
    """`vectors` has this lane's columns, in one of so many `strips`. The role has so many `warps`."""
    program, strip = outer.program, _Strip(outer, destination, vectors)

    def read(array: str, column: list[Val], split: Val) -> Val:
        return tile.lookup(array, "f32", f32(), [partials.first_row + split, *column], in_range=True)

    def statistics_of(softmax: Softmax | None, split: Val) -> Statistics:
        if softmax is None:
            return Statistics.unweighted()
        return Statistics(*(read(array, [], split) for array in softmax.partials))

    def columns_of(state: Sum) -> list[list[Val]]:
        width = width_of(state.op.result)
        is_exact = width == strips * len(vectors) * WARP_LANES
        return [[vector if is_exact else vector.min(width - 1)] for vector in vectors] if width > 1 else [[]]

    groups: list[tuple[Softmax | None, list[Sum]]] = [(each, each.members) for each in program.softmaxes]
    for softmax, members in groups + [(None, [state]) for state in program.sums if state.softmax is None]:
        reads = [
            [partial(read, state.partials[0], column) for column in columns_of(state)] for state in members
        ]
        rule, weigh = members[0].rule if members else SUM, partial(statistics_of, softmax)
        statistics, merged = merge_from_memory(
            rule,
            partials.splits,
            weigh,
            [each for own in reads for each in own],
            most_at_once=partials.at_once,
        )
        multiplier = None
        if softmax:
            multiplier, lse = statistics.finish(None if softmax.sink is None else strip.at(softmax.sink))
            strip.known.update(((value, None), lse) for value in softmax.lses)
        for state, own in zip(members, reads):
            strip.merged[state.result], merged = (merged[: len(own)], multiplier), merged[len(own) :]

    for output in sorted(program.outputs, key=lambda output: width_of(output.value) > 1):
        if width_of(output.value) == 1:
            destination.store_vector(
                program, output, _in_each_thread(strip.at(output.value), warps), vectors[0].eq(0)
            )
            continue
        values = [strip.at(output.value, _vector(number)) for number in range(len(vectors))]
        for value, columns in zip(values, vectors):
            destination.store_elements(program, output, _in_each_thread(value, warps), columns)


def _in_each_thread(value: Val, warps: int) -> Val:
    """A scalar would be stored by only one thread of the CTA."""
    return broadcast(value, (warps * WARP_LANES, 1))
