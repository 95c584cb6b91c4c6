"""Combines an item's splits in the shared memory of the cluster that made them.

Of n CTAs, the one of rank r % n finishes row r of the item. Each sends it that row's partials, which lie side
by side from row r - r % n of its arrays. After one barrier no CTA needs another, so each may leave.
"""

from __future__ import annotations

from functools import partial

from attnc.dialects import tile, warp
from attnc.dialects.control import for_loop, only_if
from attnc.dialects.creation import in_step
from attnc.dialects.layout import WARP_LANES, round_up
from attnc.dialects.values import Val, advance, select

from ..analysis.steps import Steps
from ..registry import Kernel
from .combine import Strips, strip_forms
from .frames import Frame
from .merging import FEW_PARTS
from .outputs import Destination, PartialDestination, declare_partials
from .program import Program
from .strip import Partials, finish_strip
from .work_item import Tiling, WorkItem

STEP = "finish.0"


def declare_cluster_partials(kernel: Kernel, program: Program, work: tile.Work) -> None:
    tiling = Tiling.of(kernel)
    rows = round_up(tiling.resident_rows * tiling.resident_tiles, work.cluster_splits)
    declare_partials(program, str(rows), in_cluster=True)


def sent_partials(item: WorkItem, resident_tile: int, final: Destination) -> PartialDestination:
    (split, splits, _), rows = item.split, item.tiling.resident_rows
    row = advance(tile.iota(rows, 1), resident_tile * rows)
    owner, is_real = row & (splits - 1), final.is_inside & final.rows.real_head
    return PartialDestination(final, splits.eq(1), is_real, [owner, row - owner + split])


def combine_in_cluster(kernel: Kernel, program: Program, work: tile.Work, item: WorkItem) -> None:
    (rank, splits, _), sequence = item.split, item.sequence
    first_warp, warps = Steps(kernel.schedule).warps_of(STEP)
    with in_step(STEP), only_if(splits > 1):
        own_rows = (item.rows_in_use + splits - 1 - rank) >> splits.apply("math.cttz")
        own_warp = warp.from_lane(warp.special_register("tid.x") // WARP_LANES, 0) - first_warp

        def do_task(strips: Strips, at_once: int, task: Val) -> list[Val]:
            first = task // strips.count * splits
            rows = item.rows_at(0, first + rank)
            frame = Frame(program, {}, sequence.indices(rows, item.kv_head))
            for op in program.before:
                frame.at(op.result)
            destination = Destination(sequence.resident, rows, item.group_part)
            count = select(destination.is_inside & rows.real_head, splits, 0)
            columns = strips.columns(task % strips.count)
            finish_strip(frame, destination, Partials(first, count, at_once), columns, strips.count, warps)
            return []

        tile.AwaitCluster.build()
        # Many splits leave a CTA one row, which its warps share. Few leave it many, and a warp takes each.
        thin, *_, wide = strip_forms(program) * 2
        is_thin = own_rows * thin.count <= warps
        with only_if(is_thin & (own_warp < own_rows * thin.count)):
            do_task(thin, work.cluster_splits, own_warp)
        with only_if(~is_thin):
            for_loop(own_warp, own_rows * wide.count, [], partial(do_task, wide, FEW_PARTS), step=warps)
