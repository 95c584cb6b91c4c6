"""Turn parallel work items into a loop that each CTA of a persistent grid runs.

Items are numbered by sequence. Within one, "heavy_first" takes as many KV heads as fit in L2 at a time, and
their last query tiles first: under a causal mask those are the longest, so short ones fill the gaps at the end.

Ensures: no tile.work is left, and its function has a grid. The plan step finds each item.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...dialects import tile, warp
from ...dialects.attributes import set_attribute
from ...dialects.control import if_else, while_loop
from ...dialects.creation import before, in_step
from ...dialects.layout import WARP_LANES
from ...dialects.traversal import ops_in
from ...dialects.types import i32
from ...dialects.values import Val, constant, select
from ..analysis.steps import PLAN
from ..registry import Kernel, register_pass
from ..rewrite import erase_dead_code

# L2 has two partitions that each keep a copy, and Q and the output pass through it too.
L2_SHARE = 3
COUNTER = "claimed"


@register_pass("schedule-work")
def schedule_work(kernel: Kernel) -> None:
    for work in kernel.find(tile.Work):
        _make_persistent(kernel, work)
    erase_dead_code(kernel.module.operation)


class _EqualSequences:
    """Every sequence has as many items, so a division finds an item's."""

    def __init__(self, work: tile.Work) -> None:
        self.per_sequence = f"cdiv(q_size1, {work.tokens}) * {work.head_blocks}"
        self.most_items = f"batch * {self.per_sequence}"

    def locate(self, item: Val, batch: Val, first: Val) -> list[Val]:
        """Return the item's sequence and that sequence's first item, given those of an earlier item."""
        per_sequence = tile.argument(self.per_sequence)
        batch = item // per_sequence
        return [batch, batch * per_sequence]


class _UnequalSequences:
    """Only the device knows how many items a sequence has. A warp adds up 32 sequences at a time."""

    def __init__(self, work: tile.Work) -> None:
        self.work = work
        self.most_items = f"(q_size1 // {work.tokens} + batch) * {work.head_blocks}"

    def locate(self, item: Val, batch: Val, first: Val) -> list[Val]:
        def skip(batch: Val, first: Val, _: Val) -> list[Val]:
            own, sequences = batch + warp.lane_id(), tile.argument("batch")
            items = _query_tiles(self.work, own.min(sequences - 1)) * self.work.head_blocks
            ends = first + warp.running_total(select(own < sequences, items, 0))
            passed = warp.ballot(ends <= item).apply("math.ctpop")
            first = select(passed > 0, warp.from_lane(ends, passed - 1), first)
            return [batch + passed, first, passed.eq(WARP_LANES) & (batch + passed < sequences)]

        return while_loop([batch, first, True], lambda _batch, _first, again: again, skip)[:2]


def _query_tiles(work: tile.Work, batch: Val) -> Val:
    return tile.sequence(batch, "q_rows").ceil_div(work.tokens)


def _make_persistent(kernel: Kernel, work: tile.Work) -> None:
    sequences = (_UnequalSequences if kernel.problem.get("ragged_queries") else _EqualSequences)(work)
    function, dynamic = work.op.parent, kernel.schedule.get("work_queue") == "dynamic"
    set_attribute(function, "grid", [f"min(sm_count, {sequences.most_items})"])
    contested = f"1 if {sequences.most_items} > sm_count else 0"
    if dynamic:
        with before(function):
            tile.Scratch.build(array=COUNTER, stored="i32", sizes=["1"], zeroed_if=contested)

    def more(_item: Val, batch: Val, _first: Val) -> Val:
        with in_step(PLAN):
            return batch < tile.argument("batch")

    def run(item: Val, batch: Val, first: Val) -> Sequence[Val]:
        with in_step(PLAN):
            # The copy gives the sequence's number a step, so that other roles are sent it.
            place = [batch.max(0), *_order(kernel, work, batch, item - first)]
        for argument, value in zip(work.body.arguments, place, strict=True):
            argument.replace_all_uses_with(value.ssa)
        with in_step(PLAN):
            ctas = warp.special_register("nctaid.x")
            for op in ops_in(work.body)[:-1]:
                op.move_before(ctas.ssa.owner)
            if dynamic:
                (item,) = if_else(tile.argument(contested).ne(0), lambda: [_claim()], [item])
            item = item + ctas
            return [item, *sequences.locate(item, batch, first)]

    with before(work.op):
        with in_step(PLAN):
            item = warp.special_register("ctaid.x")
            start = [item, *sequences.locate(item, constant(0), constant(0))]
        while_loop(start, more, run)
    work.op.erase()


def _claim() -> Val:
    return tile.Claim.emit(i32(), array=COUNTER)


def _order(kernel: Kernel, work: tile.Work, batch: Val, number: Val) -> list[Val]:
    """Return the head block and query tile of a sequence's item."""
    tiles = _query_tiles(work, batch)
    if kernel.schedule.get("tile_order") != "heavy_first":
        return [number // tiles, number % tiles]
    kv_heads = kernel.problem.kv_heads
    cached_keys = tile.argument(f"l2_bytes // {L2_SHARE * work.key_bytes}")
    cached_heads = (cached_keys // tile.sequence(batch, "kv_len").max(1)).clamp(1, kv_heads)
    section = cached_heads * (work.head_blocks // kv_heads)
    # The one narrower section comes first, so that the last has enough short tiles to end evenly.
    leading = constant(work.head_blocks) % section
    is_leading = number < leading * tiles
    width, number = select(is_leading, leading, section), select(is_leading, number, number - leading * tiles)
    row = number // width
    head_block = select(is_leading, 0, leading) + row // tiles * width + number % width
    return [head_block, tiles - 1 - row % tiles]
