"""Combining normalized results over disjoint sets of keys. A CTA takes one row at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce

from ...dialects import tile
from ...dialects.control import for_loop, only_if
from ...dialects.layout import WARP_LANES, ceil_div, round_up
from ...dialects.types import f32, i32
from ...dialects.values import Val, broadcast, constant, select
from ...dialects.warp import special_register
from ..analysis.splits import PARTIAL_MAX, PARTIAL_OUT, PARTIAL_SUM, SPLIT_PLAN, is_whole
from ..registry import Kernel
from ..rewrite import new_function
from .online_softmax import Statistics, join_statistics
from .outputs import Destination
from .program import Program, Values, translate
from .work_item import Rows, Sequence

# Parts are read several at once, so that their loads are in flight together. For sm_100a, ptxas spills 16.
MANY_PARTS, FEW_PARTS = {"wgmma": 16, "tcgen05": 8, "mma_sync": 16}, 4
MOST_WARPS = 4
CTAS_PER_SM = 16  # as many as are resident at once


def warps_for(depth: int) -> int:
    return min(ceil_div(depth, WARP_LANES), MOST_WARPS)


def _padded(depth: int) -> int:
    return round_up(depth, warps_for(depth) * WARP_LANES)


def column_numbers(depth: int) -> Val:
    return tile.iota(1, _padded(depth))


def combine_parts(
    count: Val, read: Callable[[Val], tuple[Statistics, Val]], depth: int, target_mma: str
) -> tuple[Statistics, Val]:
    """Return the joint statistics, and the parts' sum with each weighted by its share of that total."""

    def add(at_once: int, first: Val, peak: Val, total: Val, mixed: Val) -> list[Val]:
        parts, rows = [Statistics(peak, total)], []
        for number in (first + ahead for ahead in range(at_once)):
            statistics, row = read(number.min(count - 1))
            peak = select(number < count, statistics.peak, -math.inf)
            parts.append(Statistics(peak, statistics.total))
            rows.append(select(peak.eq(-math.inf), 0.0, row))  # an empty part's row may hold anything
        joint, (_, *weights) = join_statistics(parts)
        terms = (row * weight for row, weight in zip(rows, weights, strict=True))
        return [joint.peak, joint.total, reduce(Val.__add__, terms, mixed * parts[0].share_of(joint.peak))]

    initial = [-math.inf, 0.0, broadcast(0.0, (1, _padded(depth)))]
    many = MANY_PARTS[target_mma]
    bulk = (count + many // 4) // many * many
    state = for_loop(0, bulk, initial, partial(add, many), step=many)
    peak, total, mixed = for_loop(bulk, count, state, partial(add, FEW_PARTS), step=FEW_PARTS)
    return Statistics(peak, total), mixed


def emit_combine(kernel: Kernel, program: Program) -> None:
    """Add the function that finishes the rows of each sequence whose keys were split."""
    heads, group = kernel.problem.q_heads, kernel.problem.q_heads // kernel.problem.kv_heads
    # Budgets take all of an SM's registers. Early CTAs would then crowd onto the first SMs to finish.
    has_room = not any(role.get("registers") for role in kernel.schedule.get("roles", []))
    ctas = f"min(cdiv({CTAS_PER_SM} * sm_count, batch), cdiv(q_size0 * q_size1, batch) * {heads})"
    with new_function("combine", [f"batch * {ctas}"], warps_for(program.depth), overlaps=has_room):
        block, per_sequence = special_register("ctaid.x"), tile.argument(ctas)
        sequence = Sequence(kernel.problem, block // per_sequence)
        splits, first_row = (
            tile.lookup(SPLIT_PLAN, "i32", i32(), [sequence.batch, field]) for field in (0, 1)
        )

        def finish_row(row: Val) -> list[Val]:
            rows = Rows(row // heads, row % heads, True)
            values: Values = {}
            translate(program.before_keys, values, sequence.indices(rows, rows.head // group))
            _finish_row(
                Destination(program, values, sequence, rows),
                splits,
                first_row + row * splits,
                kernel.target.mma,
            )
            return []

        with only_if(~is_whole(splits)):
            for_loop(block % per_sequence, sequence["q_rows"] * heads, [], finish_row, step=per_sequence)


def _finish_row(destination: Destination, splits: Val, first_row: Val, target_mma: str) -> None:
    program = destination.program

    def read(split: Val) -> tuple[Statistics, Val]:
        row = first_row + split
        statistics = Statistics(constant(0.0), constant(1.0))  # without a softmax, splits just add up
        if program.softmax:
            statistics = Statistics(
                *(tile.lookup(name, "f32", f32(), [row]) for name in (PARTIAL_MAX, PARTIAL_SUM))
            )
        return statistics, tile.lookup(PARTIAL_OUT, "f32", f32(), [row, column_numbers(program.depth)])

    statistics, mixed = combine_parts(
        select(destination.is_query, splits, 0), read, program.depth, target_mma
    )
    if program.softmax:
        multiplier, lse = statistics.finish(destination.sink)
        destination.store_lse(lse)
        mixed *= multiplier
    destination.store(mixed, 0)
