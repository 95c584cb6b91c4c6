"""Combining normalized results over disjoint sets of keys.

The time goes in waiting for memory, so the work is spread thin: a thread has one column of one row, and
reads many parts at once.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ...dialects import tile, warp
from ...dialects.control import for_loop, while_loop
from ...dialects.layout import WARP_LANES, ceil_div
from ...dialects.types import f32
from ...dialects.values import Val, broadcast, constant, select
from ..analysis.item_numbers import ItemNumbers, one_a_lane
from ..analysis.splits import PARTIAL_MAX, PARTIAL_OUT, PARTIAL_SUM, is_whole
from ..registry import Kernel
from ..rewrite import new_function
from .online_softmax import Statistics
from .outputs import Destination
from .program import Program, Values, translate
from .work_item import Rows, Sequence

MANY_PARTS, FEW_PARTS = WARP_LANES, 4
MOST_WARPS = 4
CTAS_PER_SM = 5  # ptxas is told to fit this many, or the grid would take a second wave


@dataclass(frozen=True)
class ColumnBlocks:
    """How a row's columns are dealt to CTAs."""

    depth: int

    @property
    def warps(self) -> int:
        return min(ceil_div(self.depth, WARP_LANES), MOST_WARPS)

    @property
    def width(self) -> int:
        return self.warps * WARP_LANES

    @property
    def count(self) -> int:
        return ceil_div(self.depth, self.width)

    def columns(self, block: Val) -> Val:
        """A vector with one column for each thread. Some may be past the last."""
        return tile.iota(self.width, 1) + block * self.width


def combine_parts(
    count: Val, statistics_of: Callable[[Val], Statistics], row_of: Callable[[Val], Val], width: int
) -> tuple[Statistics, Val]:
    """Return the joint statistics, and the parts' sum with each weighted by its share of that total."""

    def add(at_once: int, first: Val, peak: Val, total: Val, mixed: Val) -> list[Val]:
        """Each lane weighs one part."""
        lane = warp.lane_id()
        own = statistics_of((first + lane).min(count - 1))
        rows = [row_of((first + ahead).min(count - 1)) for ahead in range(at_once)]
        own = Statistics(select(lane < (count - first).min(at_once), own.peak, -math.inf), own.total)
        top = peak.max(warp.across_lanes(Val.max, own.peak))
        weight, kept = own.total * own.share_of(top), Statistics(peak, total).share_of(top)
        has_keys = warp.ballot(own.peak.ne(-math.inf))  # an empty part's row may hold anything
        mixed *= kept
        for ahead, row in enumerate(rows):
            mixed += select(((has_keys >> ahead) & 1).ne(0), row, 0.0) * warp.from_lane(weight, ahead)
        return [top, total * kept + warp.across_lanes(Val.__add__, weight), mixed]

    initial = [-math.inf, 0.0, broadcast(0.0, (width, 1))]
    bulk = (count + (MANY_PARTS - FEW_PARTS - 1)) // MANY_PARTS * MANY_PARTS
    state = for_loop(0, bulk, initial, partial(add, MANY_PARTS), step=MANY_PARTS)
    peak, total, mixed = for_loop(bulk, count, state, partial(add, FEW_PARTS), step=FEW_PARTS)
    return Statistics(peak, total), mixed


def emit_combine(kernel: Kernel, program: Program, work: tile.Work) -> None:
    """Add the function that finishes the rows of each sequence whose keys were split.

    The batch's rows are dealt round to the CTAs, so all share the work even if few sequences were split.
    Each works out the splits for itself while the attention runs, and leaves at once if it has no rows.
    """
    heads, blocks = kernel.problem.q_heads, ColumnBlocks(program.depth)
    ctas = f"min(cdiv({CTAS_PER_SM} * sm_count, {blocks.count}), q_size0 * q_size1 * {heads})"
    with new_function(
        "combine", [ctas, str(blocks.count)], blocks.warps, overlaps=True, ctas_per_sm=CTAS_PER_SM
    ):
        finish = partial(_finish_sequences, kernel, program, ItemNumbers(kernel, work))
        for_loop(0, tile.argument("batch"), [0], finish, step=WARP_LANES)


def _finish_sequences(
    kernel: Kernel, program: Program, numbers: ItemNumbers, first: Val, first_partial: Val
) -> list[Val]:
    """Each lane finds out whether one sequence has rows for this CTA."""
    heads, group = kernel.problem.q_heads, kernel.problem.q_heads // kernel.problem.kv_heads
    cta, ctas, block = map(warp.special_register, ("ctaid.x", "nctaid.x", "ctaid.y"))
    batch, exists = one_a_lane(first)
    own = Sequence(kernel.problem, batch)
    partials = select(exists, numbers.counts(batch)[1], 0)
    partial_ends = first_partial + warp.running_total(partials)
    plan = [numbers.splits(batch), partial_ends - partials]
    earlier_rows = (own["q_start"] + own.q_batch * tile.argument("q_size1")) % ctas * heads
    own_start = (cta + ctas - earlier_rows % ctas) % ctas
    has_rows = exists & (own_start < own["q_rows"] * heads) & ~is_whole(plan[0])

    def finish_sequence(pending: Val) -> list[Val]:
        lane = warp.first_lane(pending)
        sequence = Sequence(kernel.problem, first + lane)
        splits, first_row, start = (warp.from_lane(value, lane) for value in (*plan, own_start))

        def finish_row(row: Val) -> list[Val]:
            rows = Rows(row // heads, row % heads, True)
            values: Values = {}
            translate(program.before_keys, values, sequence.indices(rows, rows.head // group))
            _finish_row(Destination(program, values, sequence, rows), splits, first_row + row * splits, block)
            return []

        for_loop(start, sequence["q_rows"] * heads, [], finish_row, step=ctas)
        return [pending & (pending - 1)]

    while_loop([warp.ballot(has_rows)], lambda pending: pending.ne(0), finish_sequence)
    return [warp.from_lane(partial_ends, WARP_LANES - 1)]


def _finish_row(destination: Destination, splits: Val, first_row: Val, block: Val) -> None:
    program, blocks = destination.program, ColumnBlocks(destination.program.depth)

    def read(array: str, split: Val, *column: Val) -> Val:
        return tile.lookup(array, "f32", f32(), [first_row + split, *column], in_range=True)

    def statistics_of(split: Val) -> Statistics:
        if not program.softmax:  # the splits just add up
            return Statistics(constant(0.0), constant(1.0))
        return Statistics(read(PARTIAL_MAX, split), read(PARTIAL_SUM, split))

    count, columns = select(destination.is_query, splits, 0), blocks.columns(block)
    tile.AwaitLaunch.build()
    statistics, mixed = combine_parts(
        count,
        statistics_of,
        lambda split: read(PARTIAL_OUT, split, columns.min(blocks.depth - 1)),
        blocks.width,
    )
    if program.softmax:
        multiplier, lse = statistics.finish(destination.sink)
        destination.store_lse(lse, block.eq(0))
        mixed *= multiplier
    destination.store_elements(mixed, columns)
