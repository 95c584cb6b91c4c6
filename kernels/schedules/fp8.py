"""Schedules for programs whose weights and values meet in FP8 MMAs."""

from __future__ import annotations

from dataclasses import replace

from attnc.compiler.schedule import Ring, Role, Schedule

from .blackwell import BOX_ROWS, blackwell, gathering
from .hopper import HOPPER_REGISTERS
from .needs import Needs, loaders, own_queries, widener
from .swapped import EVICT_FIRST_MIB

_WEIGHTS = ("weights", "sum", "narrow")


def _order(needs: Needs) -> tuple[str, ...]:
    """A tile's sum has registers of its own until it is flushed. The more there are to spare, the later."""
    if needs.value_depth > 128:  # half of the columns at a time, in the registers that the scores have left
        return "scores", *_WEIGHTS, "rescale", "accumulate.0", "flush.0", "accumulate.1", "flush.1"
    return "scores", "rescale", "accumulate", "weights", "sum", "flush", "narrow"


def _three_warpgroups(needs: Needs) -> Schedule:
    """The softmax takes longer than the MMAs, and a third warp hides more of it. Nothing lags, so that a
    tile's sum can have the scores' registers."""
    steps = ("scores", *_WEIGHTS, "rescale", "accumulate", "flush", "totals", "finish")
    return Schedule(
        query_rows=192,
        key_rows=128,
        roles=(Role("math", 12, steps, 160), Role("transpose", 2, ("widen.v",), 32), *loaders(needs, 32)),
        packed_heads=min(needs.group & -needs.group, 16) if needs.is_masked else 1,
        # The warpgroups are spread over a whole trip, so each slot is held for long.
        rings=(Ring(("load.k", "load.v", "widen.v"), 3), Ring(("load.q",), 2)),
        idle_warpgroups=True,
    )


def hopper_fp8(needs: Needs) -> Schedule:
    """Two warps of the loading warpgroup transpose V."""
    # Along a mask's edge, so tall a tile wastes little only if its rows are several heads of few tokens.
    has_room = not needs.is_masked or needs.group % 4 == 0
    is_plain = needs.is_plain_fp8 and needs.is_regular and has_room and not needs.scores_by_function
    if is_plain and needs.deepest <= 128 and not (needs.short or needs.reads_arrays or needs.page_size):
        return _three_warpgroups(needs)
    warpgroups = 1 if needs.short or (needs.widens and needs.deepest > 128) else 2
    column_tiles = 2 if needs.value_depth > 128 else 1
    math, widen, load = HOPPER_REGISTERS[warpgroups, needs.widens]
    if warpgroups == 2 and not needs.widens:
        math, load = 232, 40
    steps = (*own_queries(needs), *_order(needs), "totals", "finish")
    transposer = widener(needs, widen) or (Role("transpose", 2, ("widen.v",), load),)
    return Schedule(
        query_rows=64 * warpgroups,
        key_rows=128,
        column_tiles=column_tiles,
        roles=(Role("math", 4 * warpgroups, steps, math), *transposer, *loaders(needs, load)),
        lagging=("load.v", "widen.v", "rescale", "accumulate", "flush") if column_tiles == 1 else (),
        rings=(
            Ring(("load.k", "load.v"), 3 if needs.deepest <= 128 else 2),
            Ring(("widen.k", "widen.v"), 2 if needs.short or needs.widens or needs.deepest > 128 else 3),
            Ring(("load.q",), 1 if needs.deepest > 128 else 2),
        ),
        take_turns=False,  # they cost 1% here
        evict_first_mib=EVICT_FIRST_MIB if needs.short else 0,
    )


def blackwell_fp8(needs: Needs) -> Schedule:
    """With half the time in MMAs, the exponentials are the limit, so more of them go to the FMA units.

    Values come in blocks of 128 columns, so tensor memory holds two outputs only to that depth.
    """
    has_one_output = needs.short or needs.value_depth > 128
    schedule = blackwell(replace(needs, short=has_one_output, depth=min(needs.depth, 128)))
    schedule = schedule if needs.has_boxes_of(BOX_ROWS) else gathering(needs, schedule)
    return schedule.replace(
        key_rows=128, rescale_threshold=0.0, polynomial_share=0.125 if needs.short else 0.375
    )
