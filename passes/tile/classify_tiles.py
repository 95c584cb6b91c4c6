"""Skip a key loop's empty tiles, and mask only its partial ones.

Ensures: the loop counts visits from 0, and runs at least once: with nothing to visit, it takes one tile
         from past the end, which reads no memory and keeps no key. So no role needs a path for zero trips.
         The plan step counts the visits. Each tile.mask is a select under an scf.if.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from mlir import ir

from attnc.dialects import tile, warp
from attnc.dialects.attributes import get_attribute
from attnc.dialects.control import ForLoop, build_for, for_loop, if_else, unlikely, while_loop
from attnc.dialects.creation import before, in_step
from attnc.dialects.layout import WARP_LANES
from attnc.dialects.traversal import is_inside
from attnc.dialects.types import i32
from attnc.dialects.values import Val, constant, select

from ..analysis.intervals import Bounds, point
from ..analysis.steps import streaming_loops
from ..analysis.work import enclosing_work, planning
from ..registry import Kernel, find, register_pass
from ..rewrite import ValueMap, clone, erase_dead_code, producers, replace


@register_pass("classify-tiles")
def classify_tiles(kernel: Kernel) -> None:
    for loop in streaming_loops(kernel.module.operation):
        _rebuild(loop, kernel.schedule.get("last_keys_first", False))
    hints: list[tile.Bounded | tile.Classed] = [*kernel.find(tile.Bounded), *kernel.find(tile.Classed)]
    for hint in hints:
        replace(hint.op, [hint.source])
    erase_dead_code(kernel.module.operation)


def _conditions(loop: ForLoop) -> list[ir.Value]:
    return list(dict.fromkeys(mask.keep for mask in find(loop.op, tile.Mask)))


class _Range:
    """The places from `lower` to `upper`, in the order of the visits, and the tile at each."""

    def __init__(self, loop: ForLoop, no_tile: Val, backwards: bool) -> None:
        self.lower, self.upper, self._backwards = Val(loop.lower), Val(loop.upper), backwards
        self.past_end = self.tile_at(no_tile)  # a mirror is its own inverse

    def tile_at(self, place: Val) -> Val:
        return self.lower + self.upper - 1 - place if self._backwards else place


class _EveryTile:
    """Visits a range in which no tile is empty. Each role can work out a visit by itself."""

    def __init__(self, loop: ForLoop, places: _Range) -> None:
        self.loop, self.keeps, self.places = loop, _conditions(loop), places
        self.count = places.upper - places.lower
        self.first = select(self.count > 0, places.lower, places.past_end)
        self.initial: list[Val] = []

    def visit(self, number: Val, state: Sequence[Val]) -> tuple[Val, list[Val], list[Val]]:
        """Return the tile, whether each mask is needed, and the next state."""
        index = self.places.tile_at(self.first + number)
        bounds = Bounds(self.loop, point(index))
        return index, [~bounds.of_mask(keep).low for keep in self.keeps], []


class _VisibleTiles:
    """Classifies 32 tiles at a time, one in each lane, and visits the set bits of the ballot.

    The plan counts the visits and finds the first ballots. Each role makes the later ones for itself, which
    costs it less than a message for every tile.
    """

    def __init__(self, loop: ForLoop, places: _Range) -> None:
        self.loop, self.keeps, self.places, self.upper = loop, _conditions(loop), places, places.upper

        def survey(base: Val, total: Val, *first: Val) -> list[Val]:
            ballots = self._classify(base)
            is_first = total.eq(0) & ballots[0].ne(0)
            found = (select(is_first, new, old) for new, old in zip([base, *ballots], first, strict=True))
            return [total + ballots[0].apply("math.ctpop"), *found]

        nothing = [0, places.past_end, 1, *[0] * len(self.keeps)]
        self.count, base, pending, *whole = for_loop(loop.lower, self.upper, nothing, survey, step=WARP_LANES)
        with in_step(None):  # LLVM then knows that the first visit needs no new ballots
            self.initial = [base, select(pending.eq(0), 1, pending), *whole]

    def _classify(self, base: Val) -> list[Val]:
        """Return ballots: the tiles that are not empty, then those that each mask leaves whole."""
        place = base + warp.lane_id()
        bounds = Bounds(self.loop, point(self.places.tile_at(place.min(self.upper - 1))))
        kept = [bounds.of_mask(keep) for keep in self.keeps]
        visible = reduce(Val.__or__, (keep.high for keep in kept)) & (place < self.upper)
        return [warp.ballot(visible), *(warp.ballot(keep.low) for keep in kept)]

    def _following(self, base: Val, *_: Val) -> list[Val]:
        base += WARP_LANES
        pending, *whole = self._classify(base)
        # Even if an array changes under the kernel, the search ends.
        return [base, pending | (base >= self.upper).to(i32()), *whole]

    def visit(self, number: Val, state: Sequence[Val]) -> tuple[Val, list[Val], list[Val]]:
        base, pending, *whole = while_loop(state, lambda _, bits, *__: unlikely(bits.eq(0)), self._following)
        bit = pending & -pending
        partial = [(bits & bit).eq(0) for bits in whole]
        return self.places.tile_at(base + warp.first_lane(pending)), partial, [base, pending ^ bit, *whole]


def _rebuild(loop: ForLoop, backwards: bool) -> None:
    facts = get_attribute(loop.op, tile.STREAM)
    with planning(loop):
        work = enclosing_work(loop.op)
        every = tile.sequence(work.body.arguments[0], work.streamed).ceil_div(facts["rows"])
        no_tile = constant(-1) if facts.get("listed") else every * facts.get("repeats", 1)
        places = _Range(loop, no_tile, backwards)
        tiles = (_VisibleTiles if facts["masked"] else _EveryTile)(loop, places)
        visits = tiles.count.max(1)
    carried = len(loop.carried)

    def body(number: Val, *state: Val) -> list[ir.Value | Val]:
        index, partial, next_state = tiles.visit(number, state[carried:])
        mapping = {
            old: new.ssa for old, new in zip([loop.index, *loop.carried], [index, *state], strict=False)
        }
        needed = dict(zip(tiles.keeps, partial, strict=True))
        for op in loop.ops:
            if mask := tile.Mask.match(op):
                own = needed[mask.keep] if mask.needed is None else Val(mapping.get(mask.needed, mask.needed))
                mapping[op.result] = _guarded(mask, own, loop, mapping).ssa
            else:
                clone(op, mapping)
        return [*(mapping.get(value, value) for value in loop.yielded), *next_state]

    with before(loop.op):
        rebuilt = build_for(0, visits, [*loop.initial, *tiles.initial], body)
    rebuilt.attributes[tile.STREAM] = loop.op.attributes[tile.STREAM]
    replace(loop.op, list(rebuilt.results)[:carried])


def _guarded(mask: tile.Mask, needed: Val, loop: ForLoop, mapping: ValueMap) -> Val:
    source = mapping.get(mask.source, mask.source)

    def apply() -> list[Val]:
        local = dict(mapping)
        for op in producers([mask.keep], stop=lambda value: not is_inside(value, loop.op)):
            clone(op, local)

        def hidden(keep: ir.Value, value: ir.Value | Val) -> list[Val]:
            return [select(local.get(keep, keep), value, local.get(mask.fill, mask.fill))]

        if not mask.ends_apart:
            return hidden(mask.keep, source)
        ends, own = mask.keep.owner.operands
        is_cut, masked = ~Bounds(loop, point(Val(mapping[loop.index]))).of(ends).low, hidden(own, source)
        return if_else(unlikely(is_cut), lambda: hidden(ends, masked[0]), masked)

    rare = unlikely(needed)
    with mask.op.location, in_step(get_attribute(mask.op, "step")):
        return if_else(rare, apply, [source])[0]
