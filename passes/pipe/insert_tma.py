"""Fill slots by TMA, and add them to memory.

Rows past a sequence's end must arrive as zeros: memory there may hold NaN, and a zero weight times NaN is
NaN. TMA zeroes only what is outside the tensor map, so each map has a token dimension exactly one box long.
Starting the box `n - count` rows into it pushes all but `count` rows out of bounds. Two more dimensions add a
byte offset, which picks the tile and takes that shift back. It may be negative, so it wraps around 2^64.
The map's own address cannot be moved back instead: TMA reads there for every row that is out of bounds.

Requires: each pipe.fill stands between the acquire and the commit of its slot.
Ensures:  pipe.expect_bytes and pipe.tma_load replace the fill and the commit. Each lane looks up a page.
          Of a tile that a whole cluster wants, each CTA copies half of the rows to all.
          pipe.tma_add replaces tile.add, and leaves out the same rows.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from attnc.dialects import pipe, tile, warp
from attnc.dialects.attributes import get_attribute
from attnc.dialects.creation import before
from attnc.dialects.diagnostics import error_at
from attnc.dialects.layout import SWIZZLE_BYTES, WARP_LANES
from attnc.dialects.traversal import users
from attnc.dialects.types import Slot, element_bytes, i32, integer, is_slot, shape_of
from attnc.dialects.values import Val, constant, select

from ..analysis.slots import paired_channels
from ..analysis.work import is_in_pool, page_of
from ..registry import Kernel, find, register_pass

Copy = pipe.Fill | tile.Add  # the first operand of either is the slot

OFFSET_EXTENT = 1 << 30
OFFSET_UNITS = (16, 16 * OFFSET_EXTENT)  # together they reach 2^64


# ptxas makes a slow loop of a copy that several lanes issue, so a few are written out for one lane.
MOST_UNROLLED_PAGES = 8


@dataclass(frozen=True)
class _Box:
    issue: Val
    row: Val
    coordinates: list[Any]  # after the column


@register_pass("insert-tma")
def insert_tma(kernel: Kernel) -> None:
    for function in kernel.functions:
        paired = paired_channels(function)
        for fill in find(function, pipe.Fill):
            to = "all" if fill.multicast else "leader" if Slot.of(fill.slot.type).channel in paired else "own"
            _lower(fill, to, get_attribute(function, "cluster", 1), kernel.schedule.get("box_rows", 0))
        for add in find(function, tile.Add):
            _lower_add(add)


def _lower_add(add: tile.Add) -> None:
    if not is_slot(add.value.type):
        raise error_at(
            add.op, f"{add.array} is added to by the role that computes it", "help: give add its own"
        )
    rows = shape_of(add.value.type)[0]
    with before(add.op):
        place = _coordinates(add, constant(0), rows)
        pipe.TmaAdd.build(add.value, add.column, *place, tensor_map=_tensor_map(add, rows))
    add.op.erase()


def _lower(fill: pipe.Fill, to: str, ctas: int, most_rows: int) -> None:
    rows = shape_of(fill.slot.type)[0] // (ctas if fill.multicast else 1)
    tokens = math.gcd(fill.page_size or 0, most_rows if fill.heads == 1 else 0, rows) // fill.heads
    tensor_map = _tensor_map(fill, tokens)
    box_rows = tokens * fill.heads
    # Look pages up before waiting for the slot, so that the two delays overlap.
    with before(fill.slot.owner.operation):
        first_row = tile.cta_rank() * rows if fill.multicast else constant(0)
        evict_first = constant(False) if fill.evict_first is None else fill.evict_first
        boxes: Iterable[_Box] = [
            _Box(issue, first_row + row, _coordinates(fill, first_row + row, tokens))
            for row, issue in _box_rows(rows, box_rows)
        ]
    with before(fill.op):
        pipe.ExpectBytes.build(
            fill.slot, size=pipe.slot_size(fill.slot.type) * (ctas if to == "leader" else 1)
        )
        if 1 < rows // box_rows <= MOST_UNROLLED_PAGES:
            boxes = _one_at_a_time(next(iter(boxes)), [first_row + row for row in range(0, rows, box_rows)])
        # A row's boxes go out together, which DRAM serves 2% faster (H100, D1).
        for box in boxes:
            for column in map(constant, range(0, shape_of(fill.slot.type)[1], tensor_map["box"][0])):
                place = box.issue, box.row, column, evict_first, column + fill.column, *box.coordinates
                pipe.TmaLoad.build(fill.slot, *place, tensor_map=tensor_map, to=to)
    for user in users(fill.slot):
        if pipe.Commit.match(user):
            user.erase()
    fill.op.erase()


def _box_rows(rows: int, box_rows: int) -> list[tuple[Val | int, Val]]:
    """Return, for each round of copies, this lane's first row and whether it has a box."""
    if box_rows == rows:
        return [(0, pipe.Elect.emit(integer(1)))]
    firsts = [warp.lane_id() * box_rows + first for first in range(0, rows, box_rows * WARP_LANES)]
    return [(row, row < rows) for row in firsts]


def _one_at_a_time(in_lanes: _Box, rows: list[Val]) -> Iterator[_Box]:
    """Hand each lane's box to one elected lane."""
    elected = pipe.Elect.emit(integer(1))
    for lane, row in enumerate(rows):
        place = [warp.from_lane(x, lane) if isinstance(x, Val) else x for x in in_lanes.coordinates]
        yield _Box(elected, row, place)


def _coordinates(fill: Copy, row: Val, tokens: int) -> list[Any]:
    """Of the box that starts at `row`, the column aside."""
    outer, token, count = Val(fill.batch), row + fill.token, (Val(fill.count) - row).clamp(0, tokens)
    if fill.page_size:
        outer, token = page_of(fill.page_table, fill.page_size, outer, token)
        count = select(is_in_pool(fill.array, outer), count, 0)
    wide, skipped = integer(64), tokens - count
    strides = (tile.argument(_stride(fill, axis), wide) for axis in (0, 1))
    offset = outer.to(wide) * next(strides) + (token - skipped).to(wide) * next(strides)
    low, high = ((offset // unit % OFFSET_EXTENT).to(i32()) for unit in OFFSET_UNITS)
    return [*_arrange(fill, skipped, fill.head), low, high]


def _arrange(fill: Copy, token: Any, head: Any) -> list[Any]:
    """Packed heads vary fastest among a tile's rows."""
    return [head, token] if fill.heads > 1 else [token, head]


def _stride(fill: Copy, axis: int) -> str:
    return f"{fill.array}_stride{axis} * {element_bytes(fill.op.operands[0].type)}"


def _tensor_map(fill: Copy, tokens: int) -> dict[str, Any]:
    width = element_bytes(fill.op.operands[0].type)
    dims = [fill.depth, *_arrange(fill, tokens, f"{fill.array}_size2"), OFFSET_EXTENT, OFFSET_EXTENT]
    return {
        "address": fill.array,
        "element_bytes": width,
        "dims": list(map(str, dims)),
        "strides": [*_arrange(fill, _stride(fill, 1), _stride(fill, 2)), *map(str, OFFSET_UNITS)],
        "box": [SWIZZLE_BYTES // width, *_arrange(fill, tokens, fill.heads), 1, 1],
        "swizzle": SWIZZLE_BYTES,
    }
