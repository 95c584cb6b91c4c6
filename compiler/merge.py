"""The kernel of attnc.merge, as a module of the tile dialect."""

from __future__ import annotations

import dataclasses

from mlir import ir

from attnc.dialects import tile
from attnc.dialects.attributes import set_attribute
from attnc.dialects.creation import inside
from attnc.dialects.layout import WARP_LANES, ceil_div
from attnc.dialects.types import f32, scalar
from attnc.dialects.values import Val, constant
from attnc.dialects.warp import special_register
from attnc.passes.attn.merging import SUM, Statistics, merge_from_memory
from attnc.passes.rewrite import new_function

from .graph import MergeProblem
from .targets import Target

MERGE_FUNCTION = "merge"
MOST_WARPS = 4


def import_merge(problem: MergeProblem, target: Target) -> ir.Module:
    module = ir.Module.create()
    set_attribute(module.operation, "attn.target", dataclasses.asdict(target))
    warps = min(ceil_div(problem.depth, WARP_LANES), MOST_WARPS)
    width = warps * WARP_LANES  # a thread has one column of one row
    grid = ["out_size0 * out_size1 * out_size2", str(ceil_div(problem.depth, width))]
    with inside(module.body), new_function(MERGE_FUNCTION, grid, warps):
        row, block = special_register("ctaid.x"), special_register("ctaid.y")
        tokens, heads = tile.argument("out_size1"), tile.argument("out_size2")
        batch, token, head = row // heads // tokens, row // heads % tokens, row % heads
        columns = tile.iota(width, 1) + block * width

        def statistics_of(part: Val) -> Statistics:
            return Statistics(
                tile.lookup("part_lses", "f32", f32(), [part, batch, head, token]), constant(1.0)
            )

        def read(part: Val) -> Val:
            return tile.lookup("parts", problem.dtype, f32(), [part, batch, token, head, columns])

        parts = tile.argument("parts_size0")
        statistics, (mixed,) = merge_from_memory(SUM, parts, statistics_of, [read], columns.shape)
        multiplier, lse = statistics.finish(
            tile.lookup("sinks", "f32", f32(), [head]) if problem.sinks else None
        )
        tile.store("lse", lse, block.eq(0), [batch, head, token])
        out = (mixed * multiplier).to(scalar(problem.out_dtype))
        tile.store("out", out, columns < problem.depth, [batch, token, head, columns], contiguous=True)
    return module
