"""A function that turns lists of key blocks into lists of query blocks, as a module of the tile dialect.

A warp makes one key block's list. It counts the entries for earlier blocks, which says where its own start,
and then writes those in order. So no warp waits for another, and the result is always the same.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial

from mlir import ir

from attnc.dialects import tile, warp
from attnc.dialects.attributes import set_attribute
from attnc.dialects.control import for_loop, if_else, only_if
from attnc.dialects.creation import inside
from attnc.dialects.layout import WARP_LANES
from attnc.dialects.types import i32
from attnc.dialects.values import Val, broadcast, select
from attnc.passes.rewrite import new_function
from attnc.runtime.signature import Axis, Lists

from .chain import Transposition
from .targets import Target


def import_transposition(name: str, transposition: Transposition, target: Target) -> ir.Module:
    module, (queries, keys) = ir.Module.create(), transposition
    assert queries.lists and keys.lists
    facts: dict[str, Axis | Target] = {"target": target, "query": queries, "key": keys}
    for attribute, settings in facts.items():
        set_attribute(module.operation, f"attn.{attribute}", dataclasses.asdict(settings))
    sizes = [f"{queries.lists.counts[0]}_size{axis}" for axis in range(3)]
    with inside(module.body), new_function(name, [" * ".join(sizes)], warps=1):
        own, (_, heads, blocks) = warp.special_register("ctaid.x"), map(tile.argument, sizes)
        place = [own // blocks // heads, own // blocks % heads, own % blocks]
        with only_if(place[2] < tile.sequence(place[0], "key").ceil_div(keys.lists.block)):
            for number in range(len(keys.lists.entries)):
                _transpose(keys.lists, queries.lists, number, place)
    return module


def _most(value: Val) -> Val:
    return warp.from_lane(warp.across_lanes(Val.max, value), 0)


def _count(given: Lists, number: int, place: list[Val], row: Val, counts_as: Callable[[Val], Val]) -> Val:
    """Count some of the entries in one row's list. Each lane has a row of its own."""
    entries, counts, where = given.entries[number], given.counts[number], [*place[:2], row]
    size, rows = (tile.argument(f"{entries}_size{axis}") for axis in (3, 2))
    length = if_else(
        tile.argument(f"{counts}_size0").ne(0),
        lambda: [tile.lookup(counts, "i32", i32(), where).min(size)],
        [size],
    )[0]
    length = select(row < rows, length, 0)

    def add(index: Val, total: Val) -> list[Val]:
        entry = tile.lookup(entries, "i32", i32(), [*where, index])
        return [total + ((index < length) & counts_as(entry)).to(i32())]

    return for_loop(0, _most(length), [0], add)[0]


def _transpose(given: Lists, made: Lists, number: int, place: list[Val]) -> None:
    count, block = partial(_count, given, number, place), place[2]
    rows = tile.argument(f"{given.entries[number]}_size2")

    def add_earlier(first: Val, total: Val) -> list[Val]:
        return [total + count(first + warp.lane_id(), lambda entry: (entry >= 0) & (entry < block))]

    def write_own(first: Val, end: Val) -> list[Val]:
        row = first + warp.lane_id()
        times = count(row, block.eq)
        ends = end + warp.running_total(times)

        def write(time: Val) -> list[Val]:
            value = broadcast(row, (WARP_LANES, 1))
            tile.store(made.entries[number], value, time < times, [*place[:2], ends - times + time])
            return []

        for_loop(0, _most(times), [], write)
        return [warp.from_lane(ends, WARP_LANES - 1)]

    start = warp.across_lanes(Val.__add__, for_loop(0, rows, [0], add_earlier, WARP_LANES)[0])
    end = for_loop(0, rows, [start], write_own, WARP_LANES)[0]
    tile.store(made.starts[number], start, True, place)
    tile.store(made.counts[number], end - start, True, place)
