"""Which streamed tokens a work item's lists name. `Lists` in runtime/signature.py declares them.

The tokens of a list's blocks lie end to end on a line, which the loop cuts into tiles. The next list starts
at a new tile. Where blocks are whole tiles, a place on the line stands for one tile of the sequence, which
is loaded as any other. Otherwise each row is found by itself, and gathered.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from attnc.dialects import tile, warp
from attnc.dialects.control import if_else, while_loop
from attnc.dialects.creation import in_step
from attnc.dialects.diagnostics import error_at
from attnc.dialects.layout import WARP_LANES
from attnc.dialects.steps import PLAN
from attnc.dialects.types import i32
from attnc.dialects.values import Val, advance, constant, select

from ..analysis.work import is_in_pool, page_of
from ..registry import Kernel
from .work_item import WorkItem

TRIMMED_AT_ONCE = 8  # entries for each lane, whose reads are in flight together
LINE_ENTRIES = 32  # in a line of the caches
PREFETCHED_AT_FIRST = 2048


class Found(NamedTuple):
    """Tokens, counted from their sequence's first. Those that do not exist are 0."""

    token: Val
    exists: Val


class Address(NamedTuple):
    """Where some rows are in the first two axes of an array. Those that do not exist are at 0."""

    outer: Val
    token: Val
    exists: Val


class ItemLists:
    """Building it emits the plan's reads."""

    def __init__(self, kernel: Kernel, item: WorkItem) -> None:
        self._axis, self._item, tiling = kernel.axis(kernel.streamed), item, item.tiling
        self._declared = declared = self._axis.lists
        self.rows, self.block, self._arrays = tiling.streamed_rows, declared["block"], declared["entries"]
        self.are_tiles, self.second_pool = self.block % self.rows == 0, declared.get("second_pool")
        if declared["by_head"] and tiling.packed_heads > 1:
            raise error_at(
                None, "each head has its own lists, so they share no tile", "help: use packed_heads=1"
            )
        if tiling.ctas > 1 and not (self.are_tiles or tiling.halve_depth):
            message = (
                f"blocks of {self.block} are gathered into tiles of {self.rows}, which a pair cannot share"
            )
            raise error_at(None, message, f"help: use ctas=1{', or halve_depth' * (tiling.mma_ctas > 1)}")
        prefetches = bool(kernel.schedule.get("prefetch_indices")) and not self.are_tiles
        self._row, has_row = self._find_row(kernel.axis("query").heads)
        self._limits = [item.streamed_end] * len(self._arrays)
        if self.second_pool:
            pool = f"{self.second_pool}{self._axis.holder}"
            self._limits[1] = tile.argument(f"{pool}_size0 * {pool}_size1")
        with in_step(PLAN):
            self._firsts = [tile.lookup(x, "i32", i32(), list(self._row)) for x in declared.get("starts", ())]
            for number in range(len(self._arrays) * prefetches):
                for first in range(0, PREFETCHED_AT_FIRST, WARP_LANES * LINE_ENTRIES):
                    place = self._place(number, warp.lane_id() * LINE_ENTRIES + first)
                    tile.Prefetch.build(*place, array=self._arrays[number])
            self._counts = [select(has_row, self._count(number), 0) for number in range(len(self._arrays))]
        self._starts = [constant(0)]
        for count in self._counts:
            self._starts.append(self._starts[-1] + (count * self.block).ceil_div(self.rows))
        self.tiles = self._starts.pop()

    def _find_row(self, heads: int) -> tuple[list[Val], Val]:
        """Return the first three indices of the item's lists, and whether it has any."""
        item, tokens, first = self._item, self._item.sequence.resident, self._item.first_token(0)
        by_row = (self._declared.get("starts") or self._arrays)[0]
        if self._declared["follow_rows"]:
            row = [tokens.batch, constant(0), tokens.start + first]
        else:
            head = item.first_query_head * tile.argument(f"{by_row}_size1") // heads
            row = [item.sequence.batch, head, first // self._declared["other_block"]]
        return row, (first < tokens.length) & (row[2] < tile.argument(f"{by_row}_size2"))

    def _place(self, number: int, index: Val) -> list[Val]:
        return [*self._row[:2], self._firsts[number] + index] if self._firsts else [*self._row, index]

    def _read(self, number: int, index: Val) -> Val:
        return tile.lookup(self._arrays[number], "i32", i32(), self._place(number, index))

    def _is_block(self, entry: Val, limit: Val) -> Val:
        return (entry >= 0) & (entry < limit.ceil_div(self.block))

    def _count(self, number: int) -> Val:
        """Without a count, a list ends with its last block, so padding costs nothing and splits are even."""
        counts = self._declared["counts"][number]
        if self._firsts:
            return tile.lookup(counts, "i32", i32(), list(self._row))
        size = tile.argument(f"{self._arrays[number]}_size3")
        is_counted = tile.argument(f"{counts}_size0").ne(0)

        def trim(end: Val, _: Val) -> list[Val]:
            last = constant(0)
            for back in range(0, TRIMMED_AT_ONCE * WARP_LANES, WARP_LANES):
                own_end = end - back - warp.lane_id()
                is_block = self._is_block(self._read(number, (own_end - 1).max(0)), self._limits[number])
                last = last.max(select(is_block, own_end, 0))
            last = warp.from_lane(warp.across_lanes(Val.max, last), 0)
            rest = (end - TRIMMED_AT_ONCE * WARP_LANES).max(0)
            return [select(last > 0, last, rest), last.eq(0) & (rest > 0)]

        def given() -> list[Val]:
            return [tile.lookup(counts, "i32", i32(), list(self._row)).clamp(0, size)]

        start = [if_else(is_counted, given, [size])[0], ~is_counted]
        return while_loop(start, lambda _, again: again, trim)[0]

    def is_in_second(self, place: Val) -> Val:
        return place >= self._starts[1] if len(self._starts) > 1 else constant(False)

    def _of_list(self, place: Val, values: Sequence[Val]) -> Val:
        return select(self.is_in_second(place), values[1], values[0]) if len(values) > 1 else values[0]

    def tokens(self, place: Val, row: Val | int) -> Found:
        """Return the tokens in some rows of the tile at `place`. A negative place has none."""
        along = advance((place - self._of_list(place, self._starts)).max(0) * self.rows, row)
        index, limit = along // self.block, self._of_list(place, self._limits)
        entry = self._of_list(place, [self._read(number, index) for number in range(len(self._arrays))])
        count = select(place >= 0, self._of_list(place, self._counts), 0)
        exists, token = (index < count) & self._is_block(entry, limit), entry
        if self.block > 1:
            token = entry * self.block + along % self.block
            exists &= token < limit
        return Found(select(exists, token, 0), exists)

    def address(self, place: Val, row: Val) -> Address:
        axis, tokens, (token, exists) = self._axis, self._item.sequence.streamed, self.tokens(place, row)
        if axis.get("page_table"):
            outer, within = page_of(axis.page_table, axis.page_size, tokens.batch, token)
            is_held = is_in_pool(axis.holder, outer)
            exists &= is_held | self.is_in_second(place) if self.second_pool else is_held
        elif axis.get("page_size"):
            outer, within = token // axis.page_size, token % axis.page_size
        else:
            outer, within = tokens.batch, tokens.start + token
        if self.second_pool:
            size = self._declared["second_page_size"]
            outer, within = (
                self._of_list(place, pair) for pair in ((outer, token // size), (within, token % size))
            )
        return Address(select(exists, outer, 0), select(exists, within, 0), exists)

    def has_holes(self, place: Val) -> Val:
        """Whether some row of a gathered tile is no token. Each lane looks at one row in 32."""
        rows = (warp.lane_id() + first for first in range(0, self.rows, WARP_LANES))
        found = (self.tokens(place, row.min(self.rows - 1)).exists for row in rows)
        return warp.any_lane(~reduce(Val.__and__, found))
