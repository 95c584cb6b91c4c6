"""How a schedule changes for a problem whose keys are listed."""

from __future__ import annotations

from dataclasses import replace

from attnc.compiler.schedule import Ring, Role, Schedule
from attnc.runtime.signature import Lists

from .entries import whole_group

SMALLEST_TILE = 32  # keys. Smaller blocks are gathered, several to a tile
GATHERED_KEYS = 64  # a thread keeps an address for each of its rows
SCALES = "scales"  # the role that copies block scales
SCALE_SLOTS = 3
_STREAMED = ("load.k", "load.k_rope", "load.v")


def shared_rows(lists: Lists, group: int) -> int:
    """Return how many rows of queries may have one list."""
    return lists.other_block * (1 if lists.by_head else whole_group(group))


def packed_heads_for(lists: Lists, schedule: Schedule, group: int) -> int:
    """Fill a tile with heads, where a block has too few queries to."""
    packed, rows = schedule.packed_heads, schedule.query_rows * schedule.row_tiles * schedule.ctas
    while packed * lists.other_block < rows and packed < min(whole_group(group), schedule.query_rows):
        packed *= 2
    return 1 if lists.by_head else packed


def _tile_keys(lists: Lists, most: int) -> int | None:
    """Return the most keys of a tile that divides a block, or None if its rows are better gathered."""
    counts = (count for count in (most, 128, 64, SMALLEST_TILE) if count <= most)
    return next((count for count in counts if lists.block % count == 0), None)


def walking(lists: Lists, schedule: Schedule) -> Schedule | None:
    """Return None if the schedule cannot be made to walk them."""
    if key_rows := _tile_keys(lists, schedule.key_rows):
        is_folded = schedule.mma is None and schedule.query_rows < 128 and key_rows < schedule.key_rows
        in_tensor_memory = any(ring.space == "tmem" for ring in schedule.rings)
        return None if is_folded and in_tensor_memory else schedule.replace(key_rows=key_rows)
    if (schedule.ctas > 1 and not schedule.halve_depth) or schedule.row_tiles > 1:
        return None
    key_rows = min(GATHERED_KEYS, 1 << schedule.key_rows.bit_length() - 1)
    return schedule if schedule.copies == "cp_async" else _gathering(schedule.replace(key_rows=key_rows))


def _gathering(schedule: Schedule) -> Schedule:
    """The warps that the loaders' warpgroup has to spare copy the rows. If that is all four, each plans."""
    loaders = [role for role in schedule.roles if role.steps[0].startswith(("plan", "load"))]
    others, registers = [role for role in schedule.roles if role not in loaders], loaders[0].registers
    spare = 4 - sum(role.warps for role in others) % 4
    if spare == 4 and len(loaders) == 1 and loaders[0].warps == 1 and registers:
        roles = (*others, replace(loaders[0], warps=4))
        return schedule.replace(roles=roles, copies="cp_async", work_queue="static", box_rows=None)
    # One warp more than are spare would start a warpgroup, which takes its registers from the math.
    gatherer = Role("gather", 1 if spare == 2 else 2, _STREAMED, registers)
    roles = (*others, gatherer, Role("load", 1, ("plan", "load"), registers))
    scales = next((role for role in loaders if role.name == SCALES), None)
    if scales is None or spare < 4:
        return schedule.replace(roles=roles)
    # Otherwise the role that widens waits for an entry, and then for its scales, in every tile.
    rings = (Ring((step,), SCALE_SLOTS) for step in scales.steps if schedule.ring_for(f"{step}.0") is None)
    return schedule.replace(roles=(*roles, scales), rings=(*schedule.rings, *rings))
