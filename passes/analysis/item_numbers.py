"""Which sequence a work item's number belongs to."""

from __future__ import annotations

from typing import NamedTuple

from ...dialects import tile, warp
from ...dialects.control import for_loop, while_loop
from ...dialects.layout import WARP_LANES
from ...dialects.types import f32
from ...dialects.values import Val, constant, select
from ..registry import Kernel
from .splits import SplitPolicy, is_whole, partial_tokens

LENGTHS_PER_SECTOR = 8


class Cursor(NamedTuple):
    """A sequence, and how many items and rows of partial results come before it."""

    batch: Val
    first_item: Val
    first_partial: Val


class ItemNumbers:
    """Building one may emit code, which must run before any item.

    Every CTA of every function works out the same numbers, so none has to wait for another.
    """

    def __init__(self, kernel: Kernel, work: tile.Work) -> None:
        self._work, self._ragged = work, kernel.problem.get("ragged_queries", False)
        self._per_sequence = f"cdiv(q_size1, {work.tokens}) * {work.head_blocks}"
        self.most_items = f"batch * {self._per_sequence}"
        if self._ragged:
            self.most_items = f"min(q_size1, q_size1 // {work.tokens} + batch) * {work.head_blocks}"
        self.several_waves = f"({self.most_items} > sm_count // {work.ctas})"
        if work.is_split:
            self._policy = SplitPolicy(kernel, work)
            self.several_waves = self._policy.takes_several_waves(self.most_items)
            self._division = self._policy.divide(self.most_items, *self._total_and_longest())
            self.most_items += f" * {self._policy.most_splits}"

    def query_tiles(self, batch: Val) -> Val:
        return tile.sequence(batch, "q_rows").ceil_div(self._work.tokens)

    def splits(self, batch: Val) -> Val:
        return self._policy.splits(batch, _facts(batch), self._division)

    def _total_and_longest(self) -> tuple[Val, Val]:
        def add(first: Val, total: Val, longest: Val) -> list[Val]:
            batch, exists = one_a_lane(first)
            keys = tile.sequence(batch, "kv_len").to(f32())
            return [total + select(exists, self.query_tiles(batch).to(f32()) * keys, 0.0), longest.max(keys)]

        # One length from each sector brings many into the cache at once. The loop would miss on each trip.
        sampled = (warp.lane_id() * LENGTHS_PER_SECTOR).min(tile.argument("batch") - 1)
        initial = [0.0, tile.sequence(sampled, "kv_len").to(f32())]
        total, longest = for_loop(0, tile.argument("batch"), initial, add, step=WARP_LANES)
        total, longest = warp.across_lanes(Val.__add__, total), warp.across_lanes(Val.max, longest)
        # Through a shuffle from one lane, ptxas knows that these are uniform.
        return warp.from_lane(total, 0) * self._work.head_blocks, warp.from_lane(longest, 0)

    def locate(self, item: Val, cursor: Cursor) -> Cursor:
        """Move `cursor` on to the sequence of `item`, or past the last."""
        if not (self._ragged or self._work.is_split):
            per_sequence = tile.argument(self._per_sequence)
            batch = item // per_sequence
            return Cursor(batch, batch * per_sequence, cursor.first_partial)

        def skip(first: Val, first_item: Val, first_partial: Val, _: Val) -> list[Val]:
            """Only the device knows how many items a sequence has. Add up 32 sequences at a time."""
            batch, exists = one_a_lane(first)
            items, partials = (select(exists, count, 0) for count in self.counts(batch))
            item_ends = first_item + warp.running_total(items)
            partial_ends = (
                first_partial + warp.running_total(partials) if self._work.is_split else first_partial
            )
            passed = warp.ballot(item_ends <= item).apply("math.ctpop")
            starts = [
                select(passed > 0, warp.from_lane(ends, passed - 1), old)
                for ends, old in ((item_ends, first_item), (partial_ends, first_partial))
            ]
            return [
                first + passed,
                *starts,
                passed.eq(WARP_LANES) & (first + passed < tile.argument("batch")),
            ]

        return Cursor(*while_loop([*cursor, True], lambda *state: state[-1], skip)[:3])

    def counts(self, batch: Val) -> tuple[Val, Val]:
        """Return a sequence's items, and its rows of partial results."""
        items = self.query_tiles(batch) * self._work.head_blocks
        if not self._work.is_split:
            return items, constant(0)
        splits = self.splits(batch)
        rows = partial_tokens(_facts(batch)) * self._policy.q_heads * splits
        return items * splits, select(is_whole(splits), 0, rows)


def _facts(batch: Val) -> dict[str, Val]:
    return {field: tile.sequence(batch, field) for field in ("q_rows", "q_len", "kv_len")}


def one_a_lane(first: Val) -> tuple[Val, Val]:
    batch, sequences = first + warp.lane_id(), tile.argument("batch")
    return batch.min(sequences - 1), batch < sequences
