"""Fill slots by TMA.

Rows past a sequence's end must arrive as zeros: memory there may hold NaN, and a zero weight times NaN is
NaN. TMA zeroes only what is outside the tensor map, so each map gives tokens two dimensions of one stride.
The inner is exactly one box long. Starting the box `n - count` rows into it pushes all but `count` rows out of
bounds, and the outer dimension takes that shift back.

Requires: each pipe.fill stands between the acquire and the commit of its slot.
Ensures:  pipe.expect_bytes and pipe.tma_load replace the fill and the commit. Pages are copied one box a lane.
          Of a tile that a whole cluster wants, each CTA copies its share of the rows to all.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from ...dialects import pipe, tile, warp
from ...dialects.attributes import get_attribute
from ...dialects.creation import before
from ...dialects.layout import SWIZZLE_BYTES, WARP_LANES
from ...dialects.traversal import users
from ...dialects.types import Slot, element_bytes, i32, integer, shape_of
from ...dialects.values import Val, constant
from ..analysis.slots import paired_channels
from ..registry import Kernel, find, register_pass


@dataclass(frozen=True)
class _Box:
    issue: Val
    row: Val
    token: Val
    count: Val
    outer: Val  # the batch, or the page


@register_pass("insert-tma")
def insert_tma(kernel: Kernel) -> None:
    for function in kernel.functions:
        paired = paired_channels(function)
        for fill in find(function, pipe.Fill):
            to = "all" if fill.multicast else "leader" if Slot.of(fill.slot.type).channel in paired else "own"
            _lower(fill, to, get_attribute(function, "cluster", 1))


def _lower(fill: pipe.Fill, to: str, ctas: int) -> None:
    rows, columns = shape_of(fill.slot.type)
    own_rows = rows // ctas if fill.multicast else rows
    tokens = math.gcd(fill.page_size or 0, own_rows) // fill.heads
    # Look pages up before waiting for the slot, so that the two delays overlap.
    with before(fill.slot.owner.operation):
        first_row = tile.cta_rank() * own_rows if fill.multicast else constant(0)
        boxes = [
            _box(fill, first_row + row, issue, tokens)
            for row, issue in _box_rows(own_rows, tokens * fill.heads)
        ]
    tensor_map = _tensor_map(fill, tokens)
    with before(fill.op):
        pipe.ExpectBytes.build(
            fill.slot, size=pipe.slot_size(fill.slot.type) * (ctas if to == "leader" else 1)
        )
        for box in boxes:
            position = _arrange(fill, tokens - box.count, box.token + box.count, fill.head, box.outer)
            for column in map(constant, range(0, columns, tensor_map["box"][0])):
                place = box.issue, box.row, column, column + fill.column, *position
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


def _box(fill: pipe.Fill, row: Val, issue: Val, tokens: int) -> _Box:
    token, count = row + fill.token, (Val(fill.count) - row).clamp(0, tokens)
    if not fill.page_size:
        return _Box(issue, row, token, count, Val(fill.batch))
    # A page id outside the pool is outside the tensor map too, so it reads zeros.
    page = tile.lookup("page_table", "i32", i32(), [fill.batch, token // fill.page_size])
    return _Box(issue, row, token % fill.page_size, count, page)


def _arrange(fill: pipe.Fill, inner_token: Any, outer_token: Any, head: Any, outer: Any) -> list[Any]:
    """Order the dimensions after depth. Packed heads vary fastest among a tile's rows."""
    return (
        [head, inner_token, outer_token, outer] if fill.heads > 1 else [inner_token, outer_token, head, outer]
    )


def _tensor_map(fill: pipe.Fill, tokens: int) -> dict[str, Any]:
    array, width = fill.array, element_bytes(fill.slot.type)
    outer, token, head = (f"{array}_stride{axis} * {width}" for axis in range(3))
    sizes = _arrange(fill, str(tokens), f"{array}_size1 + 1", f"{array}_size2", f"max(1, {array}_size0)")
    return {
        "address": f"{array} - {tokens} * {token}",
        "element_bytes": width,
        "dims": [str(fill.depth), *sizes],
        "strides": _arrange(fill, token, token, head, outer),
        "box": [SWIZZLE_BYTES // width, *_arrange(fill, tokens, 1, fill.heads, 1)],
        "swizzle": SWIZZLE_BYTES,
    }
