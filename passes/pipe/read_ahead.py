"""Read the entries and pages that find a tile's rows one tile ahead, if the schedule prefetches indices.

An SM's reads of global memory return in order, hits in L1 too. One that follows a tile's cp.async copies
would wait until they have all come from DRAM, and only one tile would ever be in flight.

Ensures: in a function that gathers its streamed tiles, a key loop carries each such lookup that follows from
         its index alone, and reads the next trip's before it does anything else with this one's.
         Its gathers are by_lanes, so what a thread carries is one row's.
"""

from __future__ import annotations

from mlir import ir

from attnc.dialects import pipe, tile
from attnc.dialects.attributes import set_attribute
from attnc.dialects.control import ForLoop, build_for
from attnc.dialects.creation import before
from attnc.dialects.traversal import definer, inputs
from attnc.dialects.types import Slot
from attnc.dialects.values import Val

from ..analysis.steps import streaming_loops
from ..registry import Kernel, find, register_pass
from ..rewrite import ValueMap, clone, erase_dead_code, has_own_effect, producers, replace

Recipes = dict[ir.Operation, list[ir.Operation]]


@register_pass("read-ahead")
def read_ahead(kernel: Kernel) -> None:
    if not kernel.schedule.get("prefetch_indices"):
        return
    axis = kernel.axis(kernel.streamed)
    arrays = {axis.get("page_table"), *(axis.lists["entries"] if axis.get("lists") else ())}
    for function in kernel.functions:
        copies = (each for loop in streaming_loops(function) for each in find(loop.op, pipe.Gather))
        # Where only block scales are gathered, reading ahead is 4% slower.
        gathered = {each.array for each in copies if not Slot.of(each.slot.type).plain}
        for gather in find(function, pipe.Gather):  # with those that pipelining took out of a loop
            if gather.array in gathered:
                set_attribute(gather.op, "by_lanes", True)
        # A page is found from an entry, so that is read two tiles ahead, in a second round.
        for _ in range(2 if gathered else 0):
            for loop in streaming_loops(function):
                if recipes := _last_reads(loop, arrays):
                    _carry(loop, recipes)
            erase_dead_code(function)


def _last_reads(loop: ForLoop, arrays: set[str]) -> Recipes:
    """Return the lookups that can be read ahead, but for those that another of them needs."""
    lookups = (x for x in map(tile.Lookup.match, loop.ops) if x and x.array in arrays and not x.eager)
    recipes = {lookup.op: recipe for lookup in lookups if (recipe := _recipe(loop, lookup.op))}
    needed = {op for recipe in recipes.values() for op in recipe[:-1]}
    return {lookup: recipe for lookup, recipe in recipes.items() if lookup not in needed}


def _recipe(loop: ForLoop, lookup: ir.Operation) -> list[ir.Operation] | None:
    """Return the loop's ops that end in `lookup`, unless they need another role or an earlier trip."""
    inside = set(loop.ops)
    recipe = producers([lookup.result], stop=lambda value: definer(value) not in inside)
    read = {value for op in recipe for value in inputs(op)}
    is_pure = not any(has_own_effect(op) or len(op.regions) for op in recipe)
    return recipe if is_pure and loop.index in read and read.isdisjoint(loop.carried) else None


def _carry(loop: ForLoop, recipes: Recipes) -> None:
    def read(lookup: ir.Operation, index: Val) -> ir.Value:
        """Lookups clamp their indices, so the trip after the last reads nothing outside the array."""
        mapping: ValueMap = {loop.index: index.ssa}
        copies = [clone(op, mapping) for op in recipes[lookup]]
        set_attribute(copies[-1], "eager", True)
        return copies[-1].result

    def body(index: Val, *carried: Val) -> list[ir.Value]:
        olds = loop.index, *loop.carried, *(op.result for op in recipes)
        mapping: ValueMap = {old: new.ssa for old, new in zip(olds, (index, *carried), strict=True)}
        passed: list[ir.Operation] = []
        following: list[ir.Value] = []

        def catch_up() -> None:
            following.extend([read(op, index + 1) for op in passed[len(following) :]])

        for op in loop.ops:
            if op in recipes:
                passed.append(op)
                continue
            # After this trip's arithmetic, the next trip's values can take the same registers.
            if has_own_effect(op) or len(op.regions):
                catch_up()
            clone(op, mapping)
        catch_up()
        return [*(mapping.get(value, value) for value in loop.yielded), *following]

    with before(loop.op):
        first = [read(op, Val(loop.lower)) for op in recipes]
        rotated = build_for(loop.lower, loop.upper, [*loop.initial, *first], body)
        rotated.attributes[tile.STREAM] = loop.op.attributes[tile.STREAM]
    replace(loop.op, list(rotated.results)[: len(loop.initial)])
