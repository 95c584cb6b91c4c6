"""Fill slots by cp.async, where the schedule or the target has no TMA, or the rows are too short for it.

Ensures: each pipe.fill is a pipe.gather, with the array indices of every row worked out. A row past the
         count, or on a page outside the pool, is not read.
"""

from __future__ import annotations

from attnc.dialects import pipe, tile
from attnc.dialects.creation import before
from attnc.dialects.diagnostics import error_at
from attnc.dialects.types import shape_of
from attnc.dialects.values import Val, broadcast, select

from ..analysis.work import is_in_pool, page_of
from ..registry import Kernel, register_pass


@register_pass("insert-cp-async")
def insert_cp_async(kernel: Kernel) -> None:
    for fill in kernel.find(pipe.Fill):
        if kernel.copies == "cp_async" or fill.by_words:
            _lower(fill)


def _lower(fill: pipe.Fill) -> None:
    if fill.multicast:
        raise error_at(fill.op, "cp.async cannot copy to another CTA", "help: use TMA, or one CTA")
    rows = shape_of(fill.slot.type)[0]
    # Look pages up before waiting for the slot, so that the two delays overlap.
    with before(fill.slot.owner.operation):
        row = tile.iota(rows, 1)
        outer, token = Val(fill.batch), row // fill.heads + fill.token
        head, valid = row % fill.heads + fill.head, row // fill.heads < fill.count
        if fill.heads > 1:
            valid &= head < tile.argument(f"{fill.array}_size2")
        if fill.page_size:
            outer, token = page_of(fill.page_table, fill.page_size, outer, token)
            valid &= is_in_pool(fill.array, outer)
        indices = [broadcast(select(valid, index, 0), (rows, 1)) for index in (outer, token, head)]
    with before(fill.op):
        pipe.Gather.build(fill.slot, fill.column, valid, *indices, array=fill.array, depth=fill.depth)
    fill.op.erase()
