"""Whether a schedule fits a target, estimated from a program's sizes; and smaller ones to try if it does not.

The passes make the exact count, and refuse what does not fit. This must never be lower than theirs.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from attnc.compiler.schedule import Ring, Schedule
from attnc.compiler.targets import Target
from attnc.dialects.steps import MIXED

from .lists import SCALES
from .needs import Needs, Tile, own_queries

OTHER_BYTES = 1024  # barriers and the plan's messages
OTHER_REGISTERS = 32  # addresses, row statistics and temporaries
SPARE_REGISTERS = 16  # of a role that only converts
MOST_REGISTERS = 248


class _Link(NamedTuple):
    step: str
    rows: int
    columns: int
    element_bytes: float
    is_plain: bool = False


def _pieces(tile: Tile, schedule: Schedule) -> list[int]:
    """Return how many columns a CTA has of each."""
    held = min(schedule.held_columns * tile.is_resident, tile.columns)
    ends = sorted({*range(0, tile.columns, schedule.load_columns or tile.columns), held, tile.columns})
    widths = [stop - start for start, stop in pairwise(ends)]
    return [64 * -(-x // 128) for x in widths] if schedule.halve_depth and not tile.is_resident else widths


def _held_columns(needs: Needs, schedule: Schedule) -> int:
    """Of tensor memory."""
    total, width = 0, 1 if schedule.fp8_mma else needs.mma_bytes
    for tile in (tile for tile in needs.tiles if tile.is_resident and tile.step.startswith("load")):
        pieces = _pieces(tile, schedule)
        for columns, end in zip(pieces, accumulate(pieces)):
            if schedule.halve_depth or end <= schedule.held_columns:
                total += 32 * -(-columns * width // (256 if schedule.halve_depth else 128))
    return total * schedule.row_tiles


def _links(needs: Needs, schedule: Schedule, on_tmem: bool) -> Iterator[_Link]:
    """The tiles that cross between roles."""
    ctas = schedule.ctas if on_tmem else 1
    key_sharers = 1 if schedule.halve_depth else ctas
    has_widener = any(role.name.startswith("widen") for role in schedule.roles)
    widens_in_place = schedule.swap_operands and not has_widener
    for tile in needs.tiles:
        if tile.step.startswith("widen") and (schedule.fp8_mma or (own_queries(needs) and not on_tmem)):
            continue
        if tile.step.startswith("widen") and tile.is_resident and schedule.halve_depth:
            continue  # the role that holds it does that
        if tile.is_plain:  # in a pair, each column tile has its own copy, and so has each half of the keys
            heights = [schedule.key_rows] * (schedule.column_tiles if key_sharers > 1 else 1)
            heights += [schedule.key_rows // ctas] * (key_sharers > 1 and needs.keys_are_values)
            heights *= schedule.key_tiles * any(tile.step in role.steps for role in schedule.roles)
            yield from (_Link(tile.step, rows, tile.columns, tile.element_bytes, True) for rows in heights)
            continue
        if tile.step.startswith("widen") and widens_in_place and not tile.is_resident:
            continue
        if schedule.swap_operands and on_tmem and tile.step.endswith(".v"):
            tile = tile._replace(columns=tile.columns + -tile.columns % 128)
        rows = schedule.query_rows if tile.is_resident else schedule.key_rows // key_sharers
        for part in range(schedule.row_tiles if tile.is_resident else schedule.key_tiles):
            for piece, columns in enumerate(_pieces(tile, schedule)):
                yield _Link(f"{tile.step}.{part}.#{piece}", rows, columns, tile.element_bytes)
        is_repeated = key_sharers > 1 or (
            schedule.swap_operands and on_tmem and tile.step.startswith("widen")
        )
        if is_repeated and needs.keys_are_values and tile.step.endswith(".k"):
            share = needs.value_depth // (ctas * schedule.column_tiles)
            mixed = _Link(f"{tile.step}.{MIXED}", schedule.key_rows, share, tile.element_bytes)
            yield from [mixed] * schedule.column_tiles
    for part in range(schedule.row_tiles * schedule.key_tiles):
        pair = schedule.query_rows, schedule.key_rows
        sums = schedule.key_rows * (1 + schedule.halve_depth)
        yield from [_Link(f"scores.{part}", schedule.query_rows, sums, 4)] * (
            needs.products if on_tmem else 0
        )
        crosses = (
            on_tmem or schedule.swap_operands or (schedule.column_tiles > 1 and not needs.has_fp8_weights)
        )
        width = 1 if schedule.fp8_mma and on_tmem else needs.mma_bytes
        yield from [_Link(f"narrow.{part}", *pair, width)] * (len(needs.widths) if crosses else 0)
    if needs.has_fp8_weights and not on_tmem:  # V's transposes
        yield from (_Link("widen.v.0", width + -width % 64, schedule.key_rows, 1) for width in needs.widths)
    if not on_tmem:
        handed = schedule.key_tiles - 1 + (needs.joins_outputs and schedule.column_tiles > 1)
        yield from [_Link("finish", schedule.query_rows, width, 4) for width in needs.widths] * handed


def _memory(needs: Needs, schedule: Schedule, on_tmem: bool) -> dict[str, int]:
    """Return bytes of shared memory, and columns of tensor memory."""
    slots: dict[object, tuple[Ring, int]] = {}
    for number, (step, rows, columns, element_bytes, is_plain) in enumerate(_links(needs, schedule, on_tmem)):
        ring = schedule.ring_for(step) or Ring(
            (step,), 1 + is_plain, space="tmem" if step.startswith("scores") else "smem"
        )
        if not any(step.startswith(guest) for guest, _ in schedule.aliases):
            row_bytes = int(columns * element_bytes)
            row_bytes += 0 if is_plain else -row_bytes % 128
            size = rows * row_bytes if ring.space == "smem" else max(32, rows * row_bytes // 512)
            key = ring if ring.shared else number
            slots[key] = ring, max(size, slots.get(key, (ring, 0))[1])
    # A row's correction and its statistics go to the role with the accumulators.
    crosses = on_tmem or (schedule.column_tiles > 1 and not needs.has_fp8_weights)
    depths = sum((schedule.ring_for(step) or Ring((step,), 2)).depth for step in ("weights.0", "totals.0"))
    vectors = len(needs.widths) * depths * schedule.query_rows * schedule.row_tiles * 4 * crosses
    unit = 128 if needs.has_fp8_weights else 64
    columns = sum(width + -width % unit for width in needs.widths) * schedule.query_rows // 128
    if schedule.swap_operands:  # warps exchange their parts of the rows, too
        vectors = len(needs.widths) * schedule.query_rows * (4 * 4 + 128)
        columns = sum(-(-width // 128) for width in needs.widths) * max(32, schedule.query_rows)
    used = {"smem": OTHER_BYTES + vectors, "tmem": columns * schedule.row_tiles * on_tmem}
    used["smem"] += (
        needs.row_values * 2 * 4 * max(schedule.query_rows * schedule.row_tiles, schedule.key_rows)
    )
    if schedule.halve_depth:  # warps trade their sums, and many small rings have many barriers
        used["smem"] += schedule.query_rows * schedule.key_rows * 4 + OTHER_BYTES
    used["tmem"] += _held_columns(needs, schedule)
    for ring, size in slots.values():
        used[ring.space] += ring.depth * size
    return used


def _has_registers(needs: Needs, schedule: Schedule, on_tmem: bool) -> bool:
    role = next(role for role in schedule.roles if any(step.startswith("weights") for step in role.steps))
    columns = schedule.key_rows * (max(1, needs.products) + needs.has_vectors)
    if not on_tmem:
        columns += len(needs.widths) * schedule.key_rows * needs.mma_bytes // 4
        columns += needs.value_depth // schedule.column_tiles * ("accumulate" in role.steps)
        if needs.has_fp8_weights:  # one tile's sum; or, with column tiles, the rest of the output
            share = needs.value_depth // schedule.column_tiles
            columns += share if schedule.column_tiles == 1 else needs.value_depth
            if (
                schedule.column_tiles == 1 and "flush" not in schedule.lagging
            ):  # after the scores, in their place
                columns -= min(share, schedule.key_rows) + 16
            columns -= 16  # it is in flight only while few temporaries are live
        widened = (tile.columns // 2 for tile in needs.tiles if tile.step.startswith("widen"))
        columns += sum(widened) * bool(own_queries(needs))
    return columns * schedule.query_rows // (32 * role.warps) + OTHER_REGISTERS <= (
        role.registers or MOST_REGISTERS
    )


def _widener_has_registers(needs: Needs, schedule: Schedule) -> bool:
    """It reads a tile whole. Its warps repeat the rows of one that has too few for them."""
    role = next((role for role in schedule.roles if role.name == "widen"), None)
    if role is None:
        return True
    rows = max(schedule.key_rows // schedule.ctas, role.warps * (16 if needs.joins_operands else 8))
    loaded = (tile for tile in needs.tiles if tile.step.startswith("load") and not tile.is_resident)
    row_bytes = (min(x.columns, schedule.load_columns or x.columns) * x.element_bytes for x in loaded)
    words = rows * max(row_bytes, default=0) // (128 * role.warps)
    return words + SPARE_REGISTERS <= (role.registers or MOST_REGISTERS)


def fits(needs: Needs, schedule: Schedule, target: Target) -> bool:
    on_tmem = (schedule.mma or target.mma) == "tcgen05"
    used = _memory(needs, schedule, on_tmem)
    has_memory = used["smem"] <= target.sure_smem_bytes and used["tmem"] <= target.tmem_columns
    if schedule.swap_operands:  # its few rows take few registers
        return has_memory
    if on_tmem and schedule.query_rows * schedule.ctas < 128 and schedule.key_rows % 64:
        return False  # weight-stationary MMAs have no such shape
    if on_tmem and schedule.key_rows * (1 + schedule.halve_depth) % (16 * schedule.ctas):
        return False  # nor have a pair's
    return has_memory and _has_registers(needs, schedule, on_tmem) and _widener_has_registers(needs, schedule)


def shrunk(needs: Needs, schedule: Schedule) -> Iterator[Schedule]:
    """Yield the schedule, then others with shallower rings, then with fewer keys in a tile."""

    def capped(ring: Ring, most: int) -> Ring:
        return replace(ring, depth=min(ring.depth, 1 if ring.steps == ("load.q",) else most))

    yield schedule
    if schedule.swap_operands:  # the softmax of few rows is short, and can wait for its slot
        rings = (capped(ring, 1) if ring.steps == ("narrow",) else ring for ring in schedule.rings)
        yield schedule.replace(rings=tuple(rings))
    if any(role.name == SCALES for role in schedule.roles):  # their readers can look them up
        yield schedule.replace(roles=tuple(role for role in schedule.roles if role.name != SCALES))
    # A role that widens keys needs their rows to divide among its warps.
    counts: tuple[int, ...] = (128, 64, 32, 16) if needs.widens else (128, 96, 80, 64, 48, 32, 16)
    counts = (128, 64, 32) if needs.has_fp8_weights else counts
    counts = (schedule.key_rows,) if schedule.swap_operands else counts  # and so do swapped MMAs
    for key_rows in (count for count in counts if count <= schedule.key_rows):
        for most in (4, 3, 2):
            yield schedule.replace(
                key_rows=key_rows, rings=tuple(capped(ring, most) for ring in schedule.rings)
            )
