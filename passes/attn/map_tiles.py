"""Give each condition that has a map (dialects/tile_map.py) a function that fills it, and a read of it.

Each lane bounds one cell by interval arithmetic. The warp then works out the cells that are left, element by
element, and stops at a cell's first strip that shows it partial.

Requires: at most one attn.mapped in a function.
Ensures:  a tile.classed takes its place. The function is launched first, unless the call brings the map.
"""

from __future__ import annotations

from mlir import ir

from attnc.dialects import attn, tile, warp
from attnc.dialects.control import for_loop, while_loop
from attnc.dialects.creation import before
from attnc.dialects.layout import WARP_LANES
from attnc.dialects.tile_map import CELL, EMPTY, FULL, IS_USED, MAP, PARTIAL, SIZES
from attnc.dialects.traversal import ancestor_in
from attnc.dialects.types import i32, scalar, tile_type
from attnc.dialects.values import Val, advance, broadcast, constant, select

from ..analysis.intervals import Bounds
from ..registry import Kernel, register_pass
from ..rewrite import erase_dead_code, new_function, replace
from .frames import Frame
from .work_item import Sequence

STRIP = (16, 64)  # 32 elements for each thread
WARPS_PER_SM = 32
_BATCH, _HEADS, _ROWS, _COLUMNS = SIZES


@register_pass("map-tiles")
def map_tiles(kernel: Kernel) -> None:
    for mapped in kernel.find(attn.Mapped):
        is_ragged = bool(kernel.axis("query").get("starts"))
        planes = f"{'batch' if is_ragged else _BATCH} * {_HEADS}"
        warps = f"min({_ROWS} * {_COLUMNS}, cdiv({WARPS_PER_SM} * sm_count, max(1, {planes})))"
        with before(ancestor_in(kernel.module.body, mapped.op)):
            is_own = f"not (has_{MAP} or return_{MAP})"
            tile.Scratch.build(array=MAP, stored="u8", sizes=list(SIZES), may_be_given=True, needed_if=is_own)
            grid = f"({planes} * {warps} if {IS_USED} and not has_{MAP} else 0)"
            with new_function(f"fill_{MAP}", [grid], warps=1):
                _Filler(kernel, mapped.condition, is_ragged, tile.argument(warps)).fill()
        with before(mapped.op):
            classed = tile.Classed.emit(mapped.value.type, mapped.condition, _read_kinds(is_ragged))
        replace(mapped.op, [classed])
    erase_dead_code(kernel.module.operation)


def _index(name: str) -> Val:
    shape = attn.INDEX_SHAPES[name]
    return attn.Index.emit(i32() if shape == (1, 1) else tile_type(shape, i32()), of=name)


def _read_kinds(is_ragged: bool) -> Val:
    """The map's shape says what it depends on: an index is clamped to an axis of one entry."""
    query, key = (
        advance(_index(axis), _index(f"{side}_offset"), "arith.subi")
        for axis, side in (("query", "q"), ("key", "kv"))
    )
    batch, head = _index("batch"), _index("head").min(tile.argument(_HEADS) - 1)
    if is_ragged:
        query = advance(query, (_index("query_start") // CELL + batch) * CELL)
    kinds = tile.lookup(MAP, "u8", i32(), [batch, head, query // CELL, key // CELL])
    return select(tile.argument(IS_USED).ne(0), kinds, PARTIAL)


class _Filler:
    """Some `warps` share each head of each sequence, and take its cells in turn."""

    def __init__(self, kernel: Kernel, condition: ir.Value, is_ragged: bool, warps: Val) -> None:
        self.condition, self.warps, number = condition, warps, warp.special_register("ctaid.x")
        self.own, plane, heads = number % warps, number // warps, tile.argument(_HEADS)
        self.sequence, self.head = Sequence(kernel, plane // heads), plane % heads
        self.queries, self.keys = self.sequence.axes["query"], self.sequence.axes["key"]
        self.group = kernel.axis("query").heads // kernel.axis("key").heads
        self.first_row = self.queries.start // CELL + self.sequence.batch if is_ragged else constant(0)
        self.columns = self.keys.length.ceil_div(CELL)
        self.cells = self.queries.length.ceil_div(CELL) * self.columns

    def fill(self) -> None:
        for_loop(self.own, self.cells, [], self._fill_one_a_lane, step=self.warps * WARP_LANES)

    def _kept(self, cell: Val, corner: tuple[Val | int, Val | int], shape: tuple[int, int]) -> Val:
        """Positions past the end repeat the last."""
        firsts = cell // self.columns * CELL + corner[0], cell % self.columns * CELL + corner[1]
        query, key = (
            advance(tokens.offset, advance(first, along).min(tokens.length - 1))
            for tokens, first, along in zip(
                (self.queries, self.keys), firsts, (tile.iota(shape[0], 1), tile.iota(1, shape[1]))
            )
        )
        positions = {"query": query, "key": key, "head": self.head, "kv_head": self.head // self.group}
        return broadcast(Frame(None, {}, self.sequence.facts() | positions).at(self.condition), shape)  # type: ignore[arg-type]

    def _fill_one_a_lane(self, first: Val) -> list[Val]:
        lane = warp.lane_id()
        exists, cell = first + lane * self.warps < self.cells, (first + lane * self.warps).min(self.cells - 1)
        must, may = Bounds(None).of_mask(self._kept(cell, (0, 0), (CELL, CELL)).ssa)

        def settle(pending: Val, kind: Val) -> list[Val]:
            source = warp.first_lane(pending)
            found = self._kind_of(first + source * self.warps)
            return [pending & (pending - 1), select(lane.eq(source), found, kind)]

        start = [warp.ballot(exists & may & ~must), select(must, FULL, EMPTY)]
        kind = while_loop(start, lambda pending, _: pending.ne(0), settle)[1]
        place = [self.queries.batch, self.head, self.first_row + cell // self.columns, cell % self.columns]
        tile.store(MAP, broadcast(kind.to(scalar("u8")), (WARP_LANES, 1)), exists, place)
        return []

    def _kind_of(self, cell: Val) -> Val:
        across, down = CELL // STRIP[1], CELL // STRIP[0]

        def look(strip: Val, keeps: Val, hides: Val) -> list[Val]:
            kept = self._kept(cell, (strip // across * STRIP[0], strip % across * STRIP[1]), STRIP)
            return [strip + 1, keeps | tile.any_row(kept), hides | tile.any_row(~kept)]

        def goes_on(strip: Val, keeps: Val, hides: Val) -> Val:
            return (strip < across * down) & ~(keeps & hides)

        _, keeps, hides = while_loop([0, False, False], goes_on, look)
        return select(keeps, select(hides, PARTIAL, FULL), EMPTY)
