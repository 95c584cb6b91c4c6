"""Give bounds to the parts of a mask that interval arithmetic cannot see through, such as array reads.

Ensures: each such vector of integers passes through a tile.bounded. A vector over queries is reduced when
         its work item is planned. A vector over keys is reduced once for every key tile, by a function
         that is launched first, since each of many work items would otherwise read all of it. Where there
         are too many, some of the mask's conjuncts get none.
"""

from __future__ import annotations

from collections.abc import Collection

from mlir import ir

from attnc.dialects import tile
from attnc.dialects.attributes import get_attribute
from attnc.dialects.control import ForLoop
from attnc.dialects.creation import STEP, after, before, in_step
from attnc.dialects.layout import WARP_LANES, round_up
from attnc.dialects.steps import PLAN
from attnc.dialects.traversal import ancestor_in, is_inside
from attnc.dialects.types import i32, is_float, is_tile, shape_of
from attnc.dialects.values import Val
from attnc.dialects.warp import special_register

from ..analysis.intervals import conjuncts, is_transparent, limits
from ..analysis.steps import streaming_loops
from ..analysis.work import enclosing_work
from ..registry import Kernel, find, register_pass
from ..rewrite import clone, depends_on, erase_dead_code, new_function, producers, reapply_pointwise

# Each vector over keys costs a launch, and each over queries two registers of every role.
MOST_OVER_KEYS, MOST_OVER_QUERIES = 16, 64


@register_pass("summarize-masks")
def summarize_masks(kernel: Kernel) -> None:
    for loop in streaming_loops(kernel.module.operation):
        is_listed = get_attribute(loop.op, tile.STREAM).get("listed")
        for vector in [] if is_listed else _worth_bounding(loop):
            with after(vector.owner.operation):
                if is_inside(vector, loop.op):
                    low, high = _read_summary(kernel, loop, vector)
                else:
                    with in_step(PLAN):
                        low, high = _extremes(_for_one_warp(vector))
                bounded = tile.Bounded.build(vector, low, high, results=[vector.type])
            for use in list(vector.uses):
                if tile.Broadcast.match(use.owner.operation):
                    use.owner.operands[0] = bounded.value
    erase_dead_code(kernel.module.operation)


def _worth_bounding(loop: ForLoop) -> list[ir.Value]:
    def are_few(vectors: Collection[ir.Value]) -> bool:
        over_keys = sum(is_inside(vector, loop.op) for vector in vectors)
        return over_keys <= MOST_OVER_KEYS and len(vectors) - over_keys <= MOST_OVER_QUERIES

    conditions = [mask.keep for mask in find(loop.op, tile.Mask)]
    if are_few(every := _opaque_vectors(conditions)):
        return every
    chosen: dict[ir.Value, None] = {}
    for term in (term for condition in conditions for term in conjuncts(condition)):
        if not are_few(more := chosen | dict.fromkeys(_opaque_vectors([term]))):
            break
        chosen = more
    return list(chosen)


def _is_vector(value: ir.Value) -> bool:
    return 1 in shape_of(value.type)


def _opaque_vectors(conditions: list[ir.Value]) -> list[ir.Value]:
    """Return the largest one-axis subexpressions that have an opaque op in them, and that no map covers."""
    ops = producers(conditions, stop=lambda value: _is_vector(value) or bool(tile.Classed.defining(value)))
    spread = (op.operands[0] for op in ops if tile.Broadcast.match(op))
    return [
        vector
        for vector in dict.fromkeys(spread)
        if not is_float(vector.type)
        and not all(map(is_transparent, producers([vector], stop=lambda value: not is_tile(value.type))))
    ]


def _for_one_warp(vector: ir.Value) -> Val:
    """Compute `vector` again, with its last element repeated until it fills the lanes evenly.

    The CTAs of a cluster visit the same tiles, so each must judge them by the rows of all.
    """
    copies: dict[ir.Value, Val] = {}
    for op in producers([vector], stop=lambda value: not is_tile(value.type)):
        if iota := tile.Iota.match(op):
            rows, columns = shape_of(op.result.type)
            count = rows * columns * iota.ctas
            padded = round_up(count, WARP_LANES)
            numbers = tile.iota(padded, 1) if rows > 1 else tile.iota(1, padded)
            copies[op.result] = numbers if padded == count else numbers.min(count - 1)
        else:
            copies[op.result] = reapply_pointwise(
                op, [copies.get(value, Val(value)) for value in op.operands]
            )
    return copies[vector]


def _extremes(vector: Val) -> tuple[Val, Val]:
    narrow = (vector.clamp(*limits(i32())) if vector.element.width > 32 else vector).to(i32())
    return tile.Reduce.emit(i32(), narrow, kind="min"), tile.Reduce.emit(i32(), narrow, kind="max")


def _read_summary(kernel: Kernel, loop: ForLoop, vector: ir.Value) -> tuple[Val, Val]:
    work = enclosing_work(loop.op)
    batch, head_block = work.body.arguments[0], work.body.arguments[1]
    name = f"summary{len(kernel.find(tile.Scratch))}"
    heads = work.head_blocks if depends_on(vector, head_block) else 1
    facts = get_attribute(loop.op, tile.STREAM)
    tiles = f"max(1, cdiv({kernel.axis(work.streamed).capacity}, {facts['rows']}))"
    tiles = f"({tiles} * {facts['repeats']})" if facts.get("repeats") else tiles
    with before(ancestor_in(kernel.module.body, loop.op)):
        tile.Scratch.build(array=name, stored="i32", sizes=["batch", str(heads), "2", tiles])
        with new_function(f"fill_{name}", [f"batch * {heads} * {tiles}"], warps=1):
            block, per_head = special_register("ctaid.x"), tile.argument(tiles)
            place = [block // per_head // heads, block // per_head % heads, block % per_head]
            mapping = dict(zip((batch, head_block, loop.index), (x.ssa for x in place), strict=True))
            for op in producers([vector]):
                copy = clone(op, mapping)
                if STEP in copy.attributes:
                    del copy.attributes[STEP]
            for side, bound in enumerate(_extremes(_for_one_warp(mapping[vector]))):
                tile.store(name, bound, True, [place[0], place[1], side, place[2]])
    head = head_block if heads > 1 else 0
    low, high = (tile.lookup(name, "i32", i32(), [batch, head, side, loop.index]) for side in (0, 1))
    return low, high
