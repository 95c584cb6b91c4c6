"""A function that sets whole arrays, as a module of the tile dialect."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from functools import partial, reduce

from mlir import ir

from attnc.dialects import tile
from attnc.dialects.attributes import set_attribute
from attnc.dialects.control import for_loop
from attnc.dialects.creation import inside
from attnc.dialects.layout import WARP_LANES
from attnc.dialects.types import f32, i32, integer, scalar
from attnc.dialects.values import Val, broadcast, constant, select
from attnc.dialects.warp import special_register
from attnc.passes.rewrite import new_function

from .chain import Fill
from .importer import import_graph
from .targets import Target

WARPS, CTAS_PER_SM = 8, 4
THREADS = WARPS * WARP_LANES
TOKENS = 1  # the axis of a ragged batch


def import_fills(name: str, fills: Sequence[Fill], target: Target) -> ir.Module:
    module = ir.Module.create()
    set_attribute(module.operation, "attn.target", dataclasses.asdict(target))
    with inside(module.body), new_function(name, [f"{CTAS_PER_SM} * sm_count"], WARPS):
        first, step = (special_register(each).to(integer(64)) * THREADS for each in ("ctaid.x", "nctaid.x"))
        for fill in fills:
            sizes = [tile.argument(f"{fill.array}_size{axis}") for axis in range(fill.rank)]
            gap = _covered(fill.outside, sizes[TOKENS]) if fill.outside else None
            if gap:
                sizes[TOKENS] -= gap[1] - gap[0]
            count = reduce(Val.__mul__, (size.to(integer(64)) for size in sizes), constant(1, integer(64)))
            for_loop(first, count, [], partial(_set, fill, sizes, count, gap), step)
    return module


def _covered(starts: str, tokens: Val) -> tuple[Val, Val]:
    first, end = (tile.lookup(starts, "i32", i32(), [each]) for each in (0, tile.argument("batch")))
    first = first.clamp(0, tokens)
    return first, end.clamp(first, tokens)


def _set(fill: Fill, sizes: list[Val], count: Val, gap: tuple[Val, Val] | None, first: Val) -> list[Val]:
    number = tile.iota(THREADS, 1).to(integer(64)) + first
    rest, place = number.min(count - 1), list[Val]()
    for size in (size.to(integer(64)) for size in reversed(sizes)):
        rest, index = rest // size, rest % size
        place.insert(0, index.to(i32()))
    if gap:
        place[TOKENS] += select(place[TOKENS] < gap[0], 0, gap[1] - gap[0])
    value = constant(0, scalar(fill.stored))
    if source := fill.source:
        value = tile.lookup(source.array, source.stored, scalar(source.stored), place, in_range=True).to(
            f32()
        )
    if fill.factor:
        value *= import_graph([fill.factor])[fill.factor]
    tile.store(fill.array, broadcast(value.to(scalar(fill.stored)), (THREADS, 1)), number < count, place)
    return []
