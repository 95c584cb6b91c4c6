"""Skip a key loop's empty tiles, and mask only its partial ones.

Ensures: the loop counts visits from 0, and runs at least once: with nothing to visit, it takes one tile
         from past the end, which reads no memory and keeps no key. So no role needs a path for zero trips.
         The plan step picks each visit's tile. Each tile.mask is a select under an scf.if.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from mlir import ir

from ...dialects import tile, warp
from ...dialects.attributes import get_attribute
from ...dialects.control import ForLoop, build_for, for_loop, if_else, unlikely, while_loop
from ...dialects.creation import before, in_step
from ...dialects.layout import WARP_LANES
from ...dialects.traversal import is_inside
from ...dialects.values import Val, constant, select
from ..analysis.intervals import Bounds, point
from ..analysis.steps import PLAN, key_loops
from ..analysis.work import enclosing_work, planning
from ..registry import Kernel, find, register_pass
from ..rewrite import ValueMap, clone, erase_dead_code, producers, replace


@register_pass("classify-tiles")
def classify_tiles(kernel: Kernel) -> None:
    for loop in key_loops(kernel.module.operation):
        _rebuild(loop)
    for bounded in kernel.find(tile.Bounded):
        replace(bounded.op, [bounded.source])
    erase_dead_code(kernel.module.operation)


class _EveryTile:
    """Visits a range in which no tile is empty. Each role can work out a visit by itself."""

    def __init__(self, loop: ForLoop, past_end: Val) -> None:
        self.loop, self.masks = loop, find(loop.op, tile.Mask)
        self.count = Val(loop.upper) - Val(loop.lower)
        self.first = select(self.count > 0, loop.lower, past_end)
        self.initial: list[Val] = []

    def visit(self, number: Val, state: Sequence[Val]) -> tuple[Val, list[Val], list[Val]]:
        """Return the tile, whether each mask is needed, and the next state."""
        index = self.first + number
        bounds = Bounds(self.loop, point(index))
        return index, [~bounds.of(mask.keep).low for mask in self.masks], []


class _VisibleTiles:
    """Classifies 32 tiles at a time, one in each lane, and visits the set bits of the ballot."""

    def __init__(self, loop: ForLoop, past_end: Val) -> None:
        self.loop, self.masks, self.past_end = loop, find(loop.op, tile.Mask), past_end
        self.lower, self.upper = Val(loop.lower), Val(loop.upper)

        def count(base: Val, total: Val) -> list[Val]:
            return [total + self._classify(base)[0].apply("math.ctpop")]

        (self.count,) = for_loop(self.lower, self.upper, [0], count, step=WARP_LANES)
        self.initial = [self.lower - WARP_LANES, *(constant(0) for _ in range(1 + len(self.masks)))]

    def _classify(self, base: Val) -> list[Val]:
        """Return ballots: the tiles that are not empty, then those that each mask leaves whole."""
        index = base + warp.lane_id()
        bounds = Bounds(self.loop, point(index.min(self.upper - 1)))
        kept = [bounds.of(mask.keep) for mask in self.masks]
        visible = reduce(Val.__or__, (keep.high for keep in kept)) & (index < self.upper)
        return [warp.ballot(visible), *(warp.ballot(keep.low) for keep in kept)]

    def visit(self, number: Val, state: Sequence[Val]) -> tuple[Val, list[Val], list[Val]]:
        with in_step(PLAN):
            base, pending, *whole = while_loop(
                state,
                lambda base, pending, *_: pending.eq(0) & (base + WARP_LANES < self.upper),
                lambda base, *_: [base + WARP_LANES, *self._classify(base + WARP_LANES)],
            )
            index = select(pending.eq(0), self.past_end, base + warp.first_lane(pending))
            bit = pending & -pending
            return index, [(bits & bit).eq(0) for bits in whole], [base, pending ^ bit, *whole]


def _rebuild(loop: ForLoop) -> None:
    facts = get_attribute(loop.op, tile.KEY_LOOP)
    with planning(loop):
        keys = tile.sequence(enclosing_work(loop.op).body.arguments[0], "kv_len")
        tiles = (_VisibleTiles if facts["masked"] else _EveryTile)(loop, keys.ceil_div(facts["rows"]))
        visits = tiles.count.max(1)
    carried = len(loop.carried)

    def body(number: Val, *state: Val) -> list[ir.Value | Val]:
        index, partial, next_state = tiles.visit(number, state[carried:])
        mapping = {
            old: new.ssa for old, new in zip([loop.index, *loop.carried], [index, *state], strict=False)
        }
        needed = {mask.op: flag for mask, flag in zip(tiles.masks, partial, strict=True)}
        for op in loop.ops:
            if op in needed:
                mapping[op.result] = _guarded(tile.Mask(op), needed[op], loop, mapping).ssa
            else:
                clone(op, mapping)
        return [*(mapping.get(value, value) for value in loop.yielded), *next_state]

    with before(loop.op):
        rebuilt = build_for(0, visits, [*loop.initial, *tiles.initial], body)
    rebuilt.attributes[tile.KEY_LOOP] = loop.op.attributes[tile.KEY_LOOP]
    replace(loop.op, list(rebuilt.results)[:carried])


def _guarded(mask: tile.Mask, needed: Val, loop: ForLoop, mapping: ValueMap) -> Val:
    source = mapping.get(mask.source, mask.source)

    def apply() -> list[Val]:
        local = dict(mapping)
        for op in producers([mask.keep], stop=lambda value: not is_inside(value, loop.op)):
            clone(op, local)
        return [select(local.get(mask.keep, mask.keep), source, local.get(mask.fill, mask.fill))]

    rare = unlikely(needed)
    with mask.op.location, in_step(get_attribute(mask.op, "step")):
        return if_else(rare, apply, [source])[0]
