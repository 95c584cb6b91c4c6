"""The mask's empty, partial and full tiles, found by running the compiler's own interval analysis."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from mlir import ir

from attnc.dialects import tile
from attnc.dialects.attributes import get_attribute
from attnc.dialects.control import ForLoop
from attnc.dialects.creation import before, step_of
from attnc.dialects.layout import ceil_div
from attnc.dialects.tile_map import EMPTY, FULL, IS_USED, MAP, PARTIAL
from attnc.dialects.traversal import walk
from attnc.errors import ArgumentError
from attnc.passes.analysis.intervals import Bounds, point
from attnc.passes.analysis.steps import streaming_loops
from attnc.passes.registry import Kernel, find

from .interpreter import Interpreter
from .skipping import map_names, map_of
from .stages import Inputs, lowering

CLASSES = ("empty", "partial", "full")
MOST_TILES = 2**22
_TILES_AT_ONCE = 2**16
_MOST_RUN, _RUN_AT_ONCE = 2**12, 2**6


@dataclass(frozen=True)
class Tiles:
    classes: Any  # [tile of queries, tile of keys]
    tokens: int  # in a tile of queries, which a cluster's CTAs share
    keys: int
    trips: int  # of the key loop, over all the work items of one block of heads
    needed: int  # the trips that hold a visible pair. An estimate from a sample, if too many are partial
    is_mapped: bool

    def count(self, kind: int) -> int:
        return int((self.classes == kind).sum())


def classify(inputs: Inputs, q_len: int, kv_len: int, head: int, read: Callable[[str], Any]) -> Tiles:
    """Class the tiles of a batch's first sequence, with the default offsets. `read` gives its tables."""
    problem, _, schedule = inputs
    if problem.keys.lists:
        raise ArgumentError("each call's lists say which tiles it visits")
    with lowering(inputs) as stages:
        function = stages.run_until("bound-loops")
        (work,), (loop,) = find(function, tile.Work), streaming_loops(function)
        facts = get_attribute(loop.op, tile.STREAM)
        held, streamed = (q_len, kv_len) if problem.resident == "query" else (kv_len, q_len)
        items, trips = ceil_div(held, work.tokens), ceil_div(streamed, facts["rows"])
        shape = (items, schedule.row_tiles, trips, schedule.key_tiles)
        if (total := int(np.prod(shape))) > MOST_TILES:
            raise ArgumentError(f"these lengths make {total} tiles, and at most {MOST_TILES} are drawn")
        names, kinds = map_names(problem, q_len, kv_len), map_of(problem, q_len, kv_len, head, read)
        planner = _planner(Kernel(stages.module), function, names, kinds, read)

        masks = sorted(find(loop.op, tile.Mask), key=_part)
        with before(loop.op):
            index = tile.argument("0")  # its values are given below
            bounds = Bounds(loop, point(index))
            roots = [side.ssa for mask in masks for side in bounds.of_mask(mask.keep)]
        kv_head, in_group = divmod(head, problem.q_heads // problem.kv_heads)
        head_block = kv_head * work.head_blocks // problem.kv_heads + in_group // schedule.packed_heads
        indices = np.arange(trips)
        if problem.resident == "key":  # a work item's heads take turns in its loop
            head_block, turn = divmod(head, facts.get("repeats", 1))
            indices = indices * facts.get("repeats", 1) + turn

        classes, visits = np.empty(shape, np.uint8), 0
        step = max(1, _TILES_AT_ONCE // trips)
        for first in range(0, items, step):
            chunk = classes[first : first + step]
            place = (0, head_block, np.arange(first, first + len(chunk))[:, None, None, None])
            given = {**dict(zip(work.body.arguments, place)), index.ssa: indices[:, None, None]}
            sides = [np.broadcast_to(x[..., 0, 0], (len(chunk), trips)) for x in planner.run(roots, given)]
            by_mask = [
                np.stack(side).reshape(-1, len(masks) // (shape[1] * shape[3]), len(chunk), trips)
                for side in (sides[::2], sides[1::2])
            ]
            must_keep, may_keep = (
                np.asarray(by_mask[0].all(1)),
                np.asarray(by_mask[1].any(1)),
            )  # [part, work item, trip]
            # A trip is skipped only if no part of it may keep a key. Each part is masked, or not, by itself.
            visited = may_keep.any(0) | (not facts["masked"])
            parts = np.where(visited, np.where(must_keep, FULL, PARTIAL), EMPTY)
            chunk[...] = parts.reshape(*shape[1::2], -1, trips).transpose(2, 0, 3, 1)
            visits += int(visited.sum(1).clip(1).sum())  # a key loop runs at least once
        needed = _needed_trips(planner, work, loop, head_block, indices, classes)
        rows, columns = work.tokens // schedule.row_tiles, facts["rows"] // schedule.key_tiles
    grid = classes.reshape(items * schedule.row_tiles, -1)
    grid = grid[: ceil_div(held, rows), : ceil_div(streamed, columns)]
    if problem.resident == "key":
        grid, rows, columns = np.ascontiguousarray(grid.T), columns, rows
    return Tiles(grid, rows, columns, visits, needed, bool(names[IS_USED]))


def _needed_trips(
    planner: Interpreter, work: tile.Work, loop: ForLoop, head_block: int, indices: Any, classes: Any
) -> int:
    """Run the masks on the trips that are only partial."""
    highest, keeps = classes.max((1, 3)), [mask.keep for mask in find(loop.op, tile.Mask)]
    doubtful = np.argwhere(highest == PARTIAL)
    sample, found = np.random.default_rng(0).permutation(doubtful)[:_MOST_RUN], 0
    for first in range(0, len(sample), _RUN_AT_ONCE):
        items, trips = sample[first : first + _RUN_AT_ONCE].T[..., None, None, None]
        given = {**dict(zip(work.body.arguments, (0, head_block, items))), loop.index: indices[trips]}
        kept = (np.broadcast_to(x.any((1, 2, 3)), len(items)) for x in planner.run(keeps, given))
        found += int(np.any(list(kept), 0).sum())
    return int((highest == FULL).sum()) + found * len(doubtful) // max(1, len(sample))


def _part(mask: tile.Mask) -> int:
    return int((step_of(mask.op) or "").split(".")[1])


def _planner(
    kernel: Kernel, main: ir.Operation, call: dict[str, int], kinds: Any, read: Callable[[str], Any]
) -> Interpreter:
    q_len, kv_len = call["tokens"], call["max_kv_len"]
    names = call | {f"{axis}.{field}": 0 for axis in ("query", "key") for field in tile.SEQUENCE_FIELDS}
    names |= {"query.length": q_len, "query.rows": q_len, "query.offset": kv_len - q_len}
    names |= {"key.length": kv_len, "key.rows": kv_len}
    scratch = {array.array: array for array in kernel.find(tile.Scratch)}

    @cache
    def contents(name: str) -> Any:
        if name == MAP:
            return kinds
        return _summary(planner, kernel, main, scratch[name]) if name in scratch else read(name)

    planner = Interpreter(names, contents)
    return planner


def _summary(planner: Interpreter, kernel: Kernel, main: ir.Operation, scratch: tile.Scratch) -> Any:
    """Run the functions that are launched first to fill `scratch`."""
    array = np.zeros([planner.formula(size) for size in scratch.sizes], np.int32)
    for function in kernel.functions[: kernel.functions.index(main)]:
        blocks = np.arange(planner.formula(get_attribute(function, "grid")[0]))[:, None, None]
        given = {op.result: blocks for op in walk(function) if op.name.endswith("sreg.ctaid.x")}
        for store in (store for store in find(function, tile.Store) if store.array == scratch.array):
            value, valid, *indices = np.broadcast_arrays(*planner.run(list(store.op.operands), given))
            array[tuple(index[valid] for index in indices)] = value[valid]
    return array
