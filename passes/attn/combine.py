"""The function that finishes the rows of each sequence whose streamed axis was split.

A task is one strip of one row's columns, and a warp does it. The tasks of the whole batch are dealt round to
the warps, so all share the work even if few sequences were split. Each warp works out the splits for itself
while the attention runs, and leaves at once if it has no task.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from mlir import ir

from attnc.dialects import attn, tile, warp
from attnc.dialects.control import for_loop, only_if, while_loop
from attnc.dialects.layout import WARP_LANES, ceil_div
from attnc.dialects.values import Val, advance, constant, select

from ..analysis.item_numbers import Cursor, ItemNumbers, one_a_lane
from ..analysis.splits import all_rows, is_whole
from ..registry import Kernel
from ..rewrite import new_function
from .frames import Frame
from .merging import READS_AT_ONCE
from .outputs import Destination
from .program import Program, width_of
from .strip import Partials, finish_strip
from .work_item import Rows, Sequence, Tiling

WARPS = 4
CTAS_PER_SM = 5  # ptxas is told to fit this many, or the grid would take a second wave
STRIP_VECTORS = (1, 4, 16)
MOST_ROUNDS = 2  # of reads, in any but the thinnest strips
LEAST_ROWS_PER_SPLIT = 4  # likewise


@dataclass(frozen=True)
class Strips:
    """How a row is cut into tasks. A thread has one column of each of a strip's vectors."""

    depth: int
    vectors: int

    @property
    def width(self) -> int:
        return self.vectors * WARP_LANES

    @property
    def count(self) -> int:
        return ceil_div(self.depth, self.width)

    def columns(self, strip: Val) -> list[Val]:
        """This lane's. Some may be past the last."""
        first = strip * self.width + warp.lane_id()
        return [advance(first, vector * WARP_LANES) for vector in range(self.vectors)]


def strip_forms(program: Program) -> list[Strips]:
    """The thinnest first."""
    depth = max(map(width_of, [*(x.value for x in program.outputs), *(x.result for x in program.sums)]))
    vectors = {min(count, ceil_div(depth, WARP_LANES)) for count in STRIP_VECTORS}
    if any(map(_joins_columns, program.after(output.value for output in program.outputs))):
        vectors = {ceil_div(depth, WARP_LANES)}  # a warp must have the whole row
    return [Strips(depth, count) for count in sorted(vectors)]


def emit_combine(kernel: Kernel, program: Program, work: tile.Work) -> None:
    combine = _Combine(kernel, program)
    tasks = f"{all_rows(kernel)} * {combine.heads * combine.forms[0].count}"
    ctas = f"min({CTAS_PER_SM} * sm_count, cdiv({tasks}, {WARPS}))"
    with new_function("combine", [ctas], WARPS, overlaps=True, ctas_per_sm=CTAS_PER_SM):
        finish = partial(combine.finish_sequences, ItemNumbers(kernel, work))
        for_loop(0, tile.argument("batch"), [0, 0, 0], finish, step=WARP_LANES)


class _Combine:
    """Thin strips spread a few rows of many splits over the GPU. Wide ones make few tasks of many rows."""

    def __init__(self, kernel: Kernel, program: Program) -> None:
        self.kernel, self.program, self.heads = kernel, program, kernel.axis(kernel.resident).heads
        self.forms = strip_forms(program)

    def _strips_per_row(self, sequence: Sequence, splits: Val) -> Val:
        """The strips decide a sum's order, so for batch invariance only the sequence itself may count."""
        has_many_rows = splits <= sequence.resident.length * self.heads // LEAST_ROWS_PER_SPLIT
        count = constant(self.forms[0].count)
        for form in self.forms[1:]:
            suits = has_many_rows & (splits <= READS_AT_ONCE // form.vectors * MOST_ROUNDS)
            count = select(suits, form.count, count)
        return count

    def _tasks(self, sequence: Sequence, strips_per_row: Val | int) -> Val:
        return sequence.resident.rows * self.heads * strips_per_row

    def finish_sequences(
        self, numbers: ItemNumbers, first: Val, first_item: Val, first_partial: Val, first_task: Val
    ) -> list[Val]:
        """Each lane finds out whether one sequence has tasks for this warp."""
        thread, cta, ctas = map(warp.special_register, ("tid.x", "ctaid.x", "nctaid.x"))
        own_warp, warps = cta * WARPS + warp.from_lane(thread // WARP_LANES, 0), ctas * WARPS
        cursor, ends = numbers.span(Cursor(first, first_item, first_partial))
        own, (splits, first_row) = Sequence(self.kernel, cursor.batch), numbers.partials(cursor)
        is_split = one_a_lane(first)[1] & ~is_whole(splits)
        tasks = select(is_split, self._tasks(own, self._strips_per_row(own, splits)), 0)
        task_ends = first_task + warp.running_total(tasks)
        start = (own_warp + warps - (task_ends - tasks) % warps) % warps
        plan = (splits, first_row, start)

        def finish_pending(pending: Val) -> list[Val]:
            lane = warp.first_lane(pending)
            sequence = Sequence(self.kernel, first + lane)
            self._finish_sequence(sequence, warps, *(warp.from_lane(value, lane) for value in plan))
            return [pending & (pending - 1)]

        while_loop([warp.ballot(start < tasks)], lambda pending: pending.ne(0), finish_pending)
        return [
            warp.from_lane(end, WARP_LANES - 1) for end in (ends.first_item, ends.first_partial, task_ends)
        ]

    def _finish_sequence(
        self, sequence: Sequence, step: Val, splits: Val, first_row: Val, start: Val
    ) -> None:
        program, heads = self.program, self.heads

        def do_task(strips: Strips, task: Val) -> list[Val]:
            row = task // strips.count
            rows = Rows(row // heads, row % heads, True)
            frame = Frame(program, {}, sequence.indices(rows, rows.head // Tiling.of(self.kernel).group))
            for op in program.before:
                frame.at(op.result)
            destination, first = Destination(sequence.resident, rows), first_row + row * splits
            count = select(destination.is_inside, splits, 0)
            columns = strips.columns(task % strips.count)
            tile.AwaitLaunch.build()
            finish_strip(frame, destination, Partials(first, count), columns, strips.count, WARPS)
            return []

        chosen = self._strips_per_row(sequence, splits)
        for strips in self.forms:
            with only_if(chosen.eq(strips.count)):
                for_loop(start, self._tasks(sequence, strips.count), [], partial(do_task, strips), step=step)


def _joins_columns(op: ir.Operation) -> bool:
    return op.name in (attn.Reduce.op_name, tile.Slice.op_name, tile.Concat.op_name)
