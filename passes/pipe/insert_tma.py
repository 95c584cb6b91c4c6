"""Fill slots by TMA.

Rows past a sequence's end must arrive as zeros: memory there may hold NaN, and a zero weight times NaN is
NaN. TMA zeroes only what is outside the tensor map, so each map gives tokens two dimensions of one stride.
The inner is exactly one box long. Starting the box `n - count` rows into it pushes all but `count` rows out of
bounds, and the outer dimension takes that shift back.

Requires: each pipe.fill stands between the acquire and the commit of its slot.
Ensures:  pipe.expect_bytes and pipe.tma_load replace the fill and the commit. Pages are copied one box a lane.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from ...dialects import pipe, tile, warp
from ...dialects.creation import before
from ...dialects.diagnostics import error_at
from ...dialects.layout import SWIZZLE_BYTES, WARP_LANES
from ...dialects.traversal import users
from ...dialects.types import element_bytes, i32, integer, shape_of
from ...dialects.values import Val, constant
from ..registry import Kernel, register_pass

MAX_BOX_EXTENT = 256


@dataclass(frozen=True)
class _Box:
    issue: Val
    row: Val
    token: Val
    count: Val
    outer: Val  # the batch, or the page


@register_pass("insert-tma")
def insert_tma(kernel: Kernel) -> None:
    for fill in kernel.find(pipe.Fill):
        _lower(fill)


def _lower(fill: pipe.Fill) -> None:
    rows, columns = shape_of(fill.slot.type)
    tokens = math.gcd(fill.page_size, rows) if fill.page_size else rows // fill.heads
    if tokens > MAX_BOX_EXTENT:
        raise error_at(
            fill.op,
            f"{fill.array} has tiles of {tokens} tokens; TMA copies {MAX_BOX_EXTENT}",
            "help: use smaller tiles",
        )
    # Look pages up before waiting for the slot, so that the two delays overlap.
    with before(fill.slot.owner.operation):
        boxes = _page_boxes(fill, rows, tokens) if fill.page_size else [_whole_box(fill)]
    tensor_map = _tensor_map(fill, tokens)
    with before(fill.op):
        pipe.ExpectBytes.build(fill.slot, size=pipe.slot_size(fill.slot.type))
        for box in boxes:
            position = _arrange(fill, tokens - box.count, box.token + box.count, fill.head, box.outer)
            for column in map(constant, range(0, columns, tensor_map["box"][0])):
                pipe.TmaLoad.build(
                    fill.slot, box.issue, box.row, column, column, *position, tensor_map=tensor_map
                )
    for user in users(fill.slot):
        if pipe.Commit.match(user):
            user.erase()
    fill.op.erase()


def _whole_box(fill: pipe.Fill) -> _Box:
    return _Box(pipe.Elect.emit(integer(1)), constant(0), Val(fill.token), Val(fill.count), Val(fill.batch))


def _page_boxes(fill: pipe.Fill, rows: int, tokens: int) -> list[_Box]:
    """A page id outside the pool is outside the tensor map too, so it reads zeros."""
    boxes = []
    for first in range(0, rows, tokens * WARP_LANES):
        row = constant(0) if tokens == rows else warp.lane_id() * tokens + first
        issue = pipe.Elect.emit(integer(1)) if tokens == rows else row < rows
        token = row + fill.token
        page = tile.lookup("page_table", "i32", i32(), [fill.batch, token // fill.page_size])
        boxes.append(_Box(issue, row, token % fill.page_size, (Val(fill.count) - row).clamp(0, tokens), page))
    return boxes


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
