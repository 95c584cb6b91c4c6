"""The function that finishes the rows of each sequence whose keys were split.

A task is one strip of one row's columns, and a warp does it. The tasks of the whole batch are dealt round to
the warps, so all share the work even if few sequences were split. Each warp works out the splits for itself
while the attention runs, and leaves at once if it has no task.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from ...dialects import tile, warp
from ...dialects.control import for_loop, only_if, while_loop
from ...dialects.layout import WARP_LANES, ceil_div
from ...dialects.types import f32
from ...dialects.values import Val, advance, constant, select
from ..analysis.item_numbers import ItemNumbers, one_a_lane
from ..analysis.splits import PARTIAL_MAX, PARTIAL_OUT, PARTIAL_SUM, is_whole
from ..registry import Kernel
from ..rewrite import new_function
from .combine_parts import Rounds, combine_parts
from .online_softmax import Statistics
from .outputs import Destination
from .program import Program, Values, translate
from .work_item import Rows, Sequence

WARPS = 4
CTAS_PER_SM = 5  # ptxas is told to fit this many, or the grid would take a second wave
WIDE_VECTORS, WIDE_ROUNDS, WIDE_MOST_SPLITS = 4, Rounds(8, 2), 16


@dataclass(frozen=True)
class Strips:
    """How a row is cut into tasks. A thread has one column of each of a strip's vectors."""

    depth: int
    vectors: int
    rounds: Rounds

    @property
    def width(self) -> int:
        return self.vectors * WARP_LANES

    @property
    def count(self) -> int:
        return ceil_div(self.depth, self.width)

    def columns(self, strip: Val) -> list[Val]:
        """Some may be past the last."""
        first = strip * self.width + tile.iota(WARPS * WARP_LANES, 1) % WARP_LANES
        return [advance(first, vector * WARP_LANES) for vector in range(self.vectors)]

    def confine(self, columns: Val) -> Val:
        return columns.min(self.depth - 1) if self.depth % self.width else columns


def emit_combine(kernel: Kernel, program: Program, work: tile.Work) -> None:
    combine = _Combine(kernel, program)
    tasks = f"q_size0 * q_size1 * {kernel.problem.q_heads * combine.thin.count}"
    ctas = f"min({CTAS_PER_SM} * sm_count, cdiv({tasks}, {WARPS}))"
    with new_function("combine", [ctas], WARPS, overlaps=True, ctas_per_sm=CTAS_PER_SM):
        finish = partial(combine.finish_sequences, ItemNumbers(kernel, work))
        for_loop(0, tile.argument("batch"), [0, 0], finish, step=WARP_LANES)


class _Combine:
    """Either way a thread has 32 reads in flight.

    Thin strips spread a few rows of many splits over the GPU. Wide ones make fewer tasks of many rows.
    """

    def __init__(self, kernel: Kernel, program: Program) -> None:
        self.problem, self.program, depth = kernel.problem, program, program.depth
        self.thin = Strips(depth, 1, Rounds())
        self.wide = Strips(depth, min(WIDE_VECTORS, self.thin.count), WIDE_ROUNDS)

    def _is_wide(self, sequence: Sequence, splits: Val) -> Val:
        """The strips decide a sum's order, so for batch invariance only the sequence itself may count."""
        return splits <= (sequence["q_len"] * self.problem.q_heads // WIDE_VECTORS).min(WIDE_MOST_SPLITS)

    def _tasks(self, sequence: Sequence, strips_per_row: Val | int) -> Val:
        return sequence["q_rows"] * self.problem.q_heads * strips_per_row

    def finish_sequences(
        self, numbers: ItemNumbers, first: Val, first_partial: Val, first_task: Val
    ) -> list[Val]:
        """Each lane finds out whether one sequence has tasks for this warp."""
        thread, cta, ctas = map(warp.special_register, ("tid.x", "ctaid.x", "nctaid.x"))
        own_warp, warps = cta * WARPS + warp.from_lane(thread // WARP_LANES, 0), ctas * WARPS
        batch, exists = one_a_lane(first)
        own, splits = Sequence(self.problem, batch), numbers.splits(batch)
        strips_per_row = select(self._is_wide(own, splits), self.wide.count, self.thin.count)
        tasks = select(exists & ~is_whole(splits), self._tasks(own, strips_per_row), 0)
        partials = select(exists, numbers.counts(batch)[1], 0)
        partial_ends = first_partial + warp.running_total(partials)
        task_ends = first_task + warp.running_total(tasks)
        start = (own_warp + warps - (task_ends - tasks) % warps) % warps
        plan = (splits, partial_ends - partials, start)

        def finish_pending(pending: Val) -> list[Val]:
            lane = warp.first_lane(pending)
            sequence = Sequence(self.problem, first + lane)
            self._finish_sequence(sequence, *(warp.from_lane(value, lane) for value in plan), step=warps)
            return [pending & (pending - 1)]

        while_loop([warp.ballot(start < tasks)], lambda pending: pending.ne(0), finish_pending)
        return [warp.from_lane(ends, WARP_LANES - 1) for ends in (partial_ends, task_ends)]

    def _finish_sequence(
        self, sequence: Sequence, splits: Val, first_row: Val, start: Val, step: Val
    ) -> None:
        program, heads = self.program, self.problem.q_heads

        def do_task(strips: Strips, task: Val) -> list[Val]:
            row = task // strips.count
            rows = Rows(row // heads, row % heads, True)
            kv_head = rows.head // (heads // self.problem.kv_heads)
            values: Values = {}
            translate(program.before_keys, values, sequence.indices(rows, kv_head))
            destination = Destination(program, values, sequence, rows)
            _finish_strip(destination, splits, first_row + row * splits, strips, task % strips.count)
            return []

        is_wide = self._is_wide(sequence, splits)
        for strips, is_chosen in ((self.thin, ~is_wide), (self.wide, is_wide)):
            with only_if(is_chosen):
                for_loop(start, self._tasks(sequence, strips.count), [], partial(do_task, strips), step=step)


def _finish_strip(destination: Destination, splits: Val, first_row: Val, strips: Strips, strip: Val) -> None:
    def read(array: str, split: Val, *column: Val) -> Val:
        return tile.lookup(array, "f32", f32(), [first_row + split, *column], in_range=True)

    def statistics_of(split: Val) -> Statistics:
        if not destination.program.softmax:  # the splits just add up
            return Statistics(constant(0.0), constant(1.0))
        return Statistics(read(PARTIAL_MAX, split), read(PARTIAL_SUM, split))

    count, columns = select(destination.is_query, splits, 0), strips.columns(strip)
    tile.AwaitLaunch.build()
    statistics, sums = combine_parts(
        count,
        statistics_of,
        partial(read, PARTIAL_OUT),
        [strips.confine(vector) for vector in columns],
        strips.rounds,
    )
    if destination.program.softmax:
        multiplier, lse = statistics.finish(destination.sink)
        destination.store_lse(lse, columns[0].eq(0))
        sums = [each * multiplier for each in sums]
    for mixed, vector in zip(sums, columns, strict=True):
        destination.store_elements(mixed, vector)
