"""Schedules for mma.sync that TMA feeds."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from attnc.compiler.schedule import Ring, Role, Schedule

from .generic import generic
from .needs import Needs, loaders, widener

RESCALE_THRESHOLD = 8.0
MATH_WARPS = 8  # two on each scheduler, so that one's softmax runs under the other's MMAs


def synchronous_families(needs: Needs) -> Iterator[Callable[[Needs], Schedule]]:
    if not needs.short and needs.deepest <= 256:
        if needs.deepest <= 128 and needs.is_regular and not (needs.widens or needs.computes_queries):
            yield partial(_prefill, warp_rows=32)
        yield partial(_prefill, warp_rows=16)
    if needs.has_boxes_of(4):
        yield _generic_by_tma


def _prefill(needs: Needs, warp_rows: int) -> Schedule:
    """Each warp reads all of K and V from shared memory, so more rows in a warp make that cheaper."""
    math, load = (200, 40) if needs.widens else (232, 40)
    steps = ("scores", "weights", "sum", "narrow", "rescale", "accumulate", "totals", "finish")
    return Schedule(
        query_rows=MATH_WARPS * warp_rows,
        key_rows=32 if needs.widens or warp_rows * needs.deepest > 2048 else 64,
        mma="mma_sync",
        roles=(
            Role("math", MATH_WARPS, steps, math),
            *widener(needs, 72),
            *loaders(needs, load),
        ),
        rings=(Ring(("load.k", "load.v"), 2), Ring(("widen.k", "widen.v"), 2), Ring(("load.q",), 1)),
        rescale_threshold=RESCALE_THRESHOLD,
    )


def _generic_by_tma(needs: Needs) -> Schedule:
    schedule = generic(needs)
    roles = (replace(role, warps=1) if role.name == "load" else role for role in schedule.roles)
    return schedule.replace(copies="tma", roles=tuple(roles))
