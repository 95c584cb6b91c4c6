"""Schedules for mma.sync."""

from __future__ import annotations

from dataclasses import replace

from attnc.compiler.schedule import Ring, Role, Schedule

from .needs import SOFTMAX, Needs, widener


def generic(needs: Needs) -> Schedule:
    """A warp's K and V share a ring."""
    row_bytes = max(64, needs.deepest) * (4 if needs.is_f32 else 2)
    key_rows = 64 if row_bytes <= 256 and not needs.short else 32 if row_bytes <= 256 else 16
    key_tiles = column_tiles = warps = 1
    math: tuple[Role, ...]
    if needs.value_depth > 256:  # one warp scores, and each of the others holds some of the output's columns
        blocks = -(-max(needs.widths) // 64)
        column_tiles = -(-blocks // -(-blocks // min(4, -(-needs.value_depth // 192))))
        outputs = [(f"rescale.{i}", f"accumulate.{i}", f"finish.{i}") for i in range(column_tiles)]
        math = (
            Role("scores", 1, ("scores", *SOFTMAX)),
            *(Role(f"output{i}", 1, s) for i, s in enumerate(outputs)),
        )
    else:
        if not needs.short:
            warps = 4 if needs.deepest <= 256 else 1
        elif row_bytes <= 512 and needs.is_regular and not (needs.widens or needs.keeps_order):
            key_tiles = 4  # each warp takes its own keys
        steps = ("scores", "weights", "sum", "narrow", "rescale", "accumulate", "totals", "finish")
        math = tuple(
            Role(f"math{i}", warps, tuple(f"{step}.{i}" for step in steps)) for i in range(key_tiles)
        )
    slots = 2 if column_tiles > 1 else 3 if row_bytes > 1024 or key_tiles > 1 else 4
    loads = [(f"load.k.{i}", f"load.v.{i}") for i in range(key_tiles)]
    return Schedule(
        query_rows=16 * warps,
        key_rows=key_rows,
        key_tiles=key_tiles,
        column_tiles=column_tiles,
        mma="mma_sync",
        copies="cp_async",
        roles=(
            *math,
            *widener(needs, None, warps=2),
            Role("load", 2, ("load", "load.v")),
            Role("plan", 1, ("plan",)),
        ),
        rings=(
            *(Ring(steps, slots, shared=column_tiles == 1) for steps in loads),
            Ring(("widen.k", "widen.v"), 2),
            Ring(("plan",), 1),
        ),
    )


def smallest(needs: Needs) -> Schedule:
    """One warp's rows, and one slot for each tile."""
    schedule = generic(replace(needs, short=True, is_regular=False))
    return schedule.replace(key_rows=16, rings=(Ring(("plan",), 1),))
