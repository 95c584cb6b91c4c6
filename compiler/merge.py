"""The kernel of attnc.merge, as a module of the tile dialect."""

from __future__ import annotations

import dataclasses

from mlir import ir

from ..dialects import tile
from ..dialects.attributes import set_attribute
from ..dialects.creation import inside
from ..dialects.types import f32, scalar
from ..dialects.values import Val, constant
from ..dialects.warp import special_register
from ..passes.attn.combine import column_numbers, combine_parts, warps_for
from ..passes.attn.online_softmax import Statistics
from ..passes.rewrite import new_function
from .graph import MergeProblem
from .targets import Target

MERGE_FUNCTION = "merge"


def import_merge(problem: MergeProblem, target: Target) -> ir.Module:
    module = ir.Module.create()
    set_attribute(module.operation, "attn.target", dataclasses.asdict(target))
    grid = ["out_size0 * out_size1 * out_size2"]
    with inside(module.body), new_function(MERGE_FUNCTION, grid, warps_for(problem.depth)):
        block, tokens, heads = (
            special_register("ctaid.x"),
            tile.argument("out_size1"),
            tile.argument("out_size2"),
        )
        batch, token, head = block // heads // tokens, block // heads % tokens, block % heads

        def read(part: Val) -> tuple[Statistics, Val]:
            lse = tile.lookup("part_lses", "f32", f32(), [part, batch, head, token])
            place = [part, batch, token, head, column_numbers(problem.depth)]
            return Statistics(lse, constant(1.0)), tile.lookup("parts", problem.dtype, f32(), place)

        statistics, mixed = combine_parts(tile.argument("parts_size0"), read, problem.depth, target.mma)
        multiplier, lse = statistics.finish(
            tile.lookup("sinks", "f32", f32(), [head]) if problem.sinks else None
        )
        tile.store("lse", lse, True, [batch, head, token])
        out = (mixed * multiplier).to(scalar(problem.out_dtype))
        tile.store("out", out, True, [batch, token, head], depth=problem.depth)
    return module
