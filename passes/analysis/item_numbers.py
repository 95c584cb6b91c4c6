"""Which sequence a work item's number belongs to, and which of its keys.

Where a call's keys go in equal shares (shares.py), an item's number is a place on their line.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from attnc.dialects import tile, warp
from attnc.dialects.control import for_loop, if_else, while_loop
from attnc.dialects.layout import WARP_LANES
from attnc.dialects.types import f32
from attnc.dialects.values import Val, constant, select

from ..registry import Kernel, find
from .shares import SharePolicy, Shares
from .splits import Division, Split, SplitPolicy, is_whole, partial_tokens
from .work import (
    most_items,
    own_cluster,
    resident_tiles,
    resident_tiles_formula,
    streamed_capacity,
    streamed_tokens,
)

LENGTHS_PER_SECTOR = 8
SHORT_CALL_TOKENS = 2048


class Cursor(NamedTuple):
    """A sequence, and how many items and rows of partial results come before it."""

    batch: Val
    first_item: Val
    first_partial: Val


class _Totals(NamedTuple):
    keys: Val  # that the items of one head block would read
    longest: Val
    line: Val  # this and the next are of the lane's own sequences
    has_equal_queries: Val


def _dealt_waves(kernel: Kernel, work: tile.Work) -> str:
    """A formula. One sequence's items come longest first, so dealing two waves is as even as claiming them.

    That saves a short call the launch that clears the counter. A mask that reads arrays may be in any order.
    """
    if kernel.schedule.get("tile_order") != "heavy_first" or find(work.op, tile.Lookup):
        return "1"
    return f"(2 if batch == 1 and {streamed_capacity(kernel, work)} <= {SHORT_CALL_TOKENS} else 1)"


class ItemNumbers:
    """Building one may emit code, which must run before any item.

    Every CTA of every function works out the same numbers, so none has to wait for another.
    """

    def __init__(self, kernel: Kernel, work: tile.Work) -> None:
        self._work, self._ragged = work, bool(kernel.axis(work.resident).get("starts"))
        self._streamed = partial(streamed_tokens, kernel, work)
        tokens = kernel.axis(work.resident).capacity
        self._per_sequence = f"{resident_tiles_formula(work, tokens)} * {work.head_blocks}"
        self.most_items = most_items(kernel, work)
        self.needs_queue = f"({self.most_items} > {work.items_at_once} * {_dealt_waves(kernel, work)})"
        self._shares: Shares | None = None
        if work.is_split_in_memory:
            self._policy = SplitPolicy(kernel, work)
            self.needs_queue = self._policy.takes_several_waves(self.most_items)
            self._divide(SharePolicy.of(kernel, work, self._policy))
            self.most_items += f" * {self._policy.most_splits}"

    def _divide(self, sharing: SharePolicy | None) -> None:
        totals = self._add_up(sharing)
        self._division = self._policy.divide(
            self.most_items, totals.keys * self._work.head_blocks, totals.longest
        )
        if not sharing:
            return
        by_queue = [*self._division, constant(0)]

        def consider() -> list[Val]:
            line = warp.from_lane(warp.across_lanes(Val.__add__, totals.line), 0)
            suits = ~warp.any_lane(~totals.has_equal_queries) & ~sharing.leaves_to_queue(totals.longest)
            waves, share = sharing.divide(line, totals.longest)
            return [select(suits, *pair) for pair in zip([*waves, share], by_queue, strict=True)]

        *division, share = if_else(
            tile.argument(f"1 if {sharing.is_possible} else 0").ne(0), consider, by_queue
        )
        self._division, self._shares = Division(*division), Shares(sharing, share)
        if not self._ragged:
            self.needs_queue = (
                f"({self.needs_queue} and ({sharing.has_many_waves} or not {sharing.is_possible}))"
            )

    def _add_up(self, sharing: SharePolicy | None) -> _Totals:
        def add(first: Val, keys: Val, longest: Val, line: Val, has_equal_queries: Val) -> list[Val]:
            batch, exists = one_a_lane(first)
            length = self._streamed(batch).to(f32())
            keys += select(exists, self.resident_tiles(batch).to(f32()) * length, 0.0)
            if sharing:
                line += select(exists, sharing.length(batch), 0)
                has_equal_queries &= self._rows(batch).eq(tile.argument(sharing.tokens))
            return [keys, longest.max(length), line, has_equal_queries]

        # One length from each sector brings many into the cache at once. The loop would miss on each trip.
        sampled = (warp.lane_id() * LENGTHS_PER_SECTOR).min(tile.argument("batch") - 1)
        initial = [0.0, self._streamed(sampled).to(f32()), 0, True]
        keys, longest, line, equal = for_loop(0, tile.argument("batch"), initial, add, step=WARP_LANES)
        keys, longest = warp.across_lanes(Val.__add__, keys), warp.across_lanes(Val.max, longest)
        # Through a shuffle from one lane, ptxas knows that these are uniform.
        return _Totals(warp.from_lane(keys, 0), warp.from_lane(longest, 0), line, equal)

    def _in_shares(
        self, compute: Callable[[Shares], Sequence[Val]], otherwise: Sequence[Val]
    ) -> Sequence[Val]:
        shares = self._shares
        return if_else(shares.are_used, lambda: compute(shares), otherwise) if shares else otherwise

    def _rows(self, batch: Val) -> Val:
        return tile.sequence(batch, self._work.resident, "rows")

    def _lengths(self, batch: Val) -> tuple[Val, Val, Val]:
        """A sequence's resident rows and tokens, and its streamed tokens."""
        work = self._work
        return self._rows(batch), tile.sequence(batch, work.resident), self._streamed(batch)

    def resident_tiles(self, batch: Val) -> Val:
        return resident_tiles(self._work, self._rows(batch))

    def first_item(self) -> Val:
        return self._in_shares(lambda shares: [shares.start], [own_cluster(self._work)])[0]

    def is_own(self, cursor: Cursor) -> Val:
        """Whether the item that `cursor` was moved to exists, and is for this cluster."""
        exists = cursor.batch < tile.argument("batch")
        return self._in_shares(lambda shares: [exists & (cursor.first_item < shares.end)], [exists])[0]

    def next_item(self, cursor: Cursor, in_turn: Val) -> Val:
        """`in_turn` is the one that the work queue gives."""
        return self._in_shares(lambda shares: [cursor.first_item + shares.length(cursor.batch)], [in_turn])[0]

    def split_of(self, item: Val, cursor: Cursor) -> tuple[Val, Split]:
        """Return which of its sequence's items, unsplit, `item` is part of, and which part."""
        number, splits = item - cursor.first_item, self._splits(cursor.batch)
        # Heads vary faster than splits, so CTAs that run together read the same pages.
        unsplit = self.resident_tiles(cursor.batch) * self._work.head_blocks
        split = number // unsplit
        member, *fields = self._in_shares(
            lambda shares: [shares.member, *shares.split_of(cursor.batch, cursor.first_item)],
            [number % unsplit, *Split(split, splits, cursor.first_partial, split, split + 1, splits)],
        )
        return member, Split(*fields)

    def partials(self, cursor: Cursor) -> Sequence[Val]:
        """Return a sequence's splits, and the first row of their results."""
        return self._in_shares(
            lambda shares: shares.partials(cursor.batch, cursor.first_item),
            [self._splits(cursor.batch), cursor.first_partial],
        )

    def locate(self, item: Val, cursor: Cursor, short: Val | None = None) -> Cursor:
        """Move `cursor` on to the sequence of `item`, or past the last.

        With `short`, the only items are those of sequences with one resident tile, or if false, with more.
        """
        if not (self._ragged or self._work.is_split_in_memory):
            per_sequence = tile.argument(self._per_sequence)
            batch = item // per_sequence
            return Cursor(batch, batch * per_sequence, cursor.first_partial)

        def skip(first: Val, first_item: Val, first_partial: Val, _: Val) -> list[Val]:
            ends = self.span(Cursor(first, first_item, first_partial), short)[1]
            passed = warp.ballot(ends.first_item <= item).apply("math.ctpop")
            starts = [
                select(passed > 0, warp.from_lane(end, passed - 1), old)
                for end, old in ((ends.first_item, first_item), (ends.first_partial, first_partial))
            ]
            return [
                first + passed,
                *starts,
                passed.eq(WARP_LANES) & (first + passed < tile.argument("batch")),
            ]

        return Cursor(*while_loop([*cursor, True], lambda *state: state[-1], skip)[:3])

    def span(self, first: Cursor, short: Val | None = None) -> tuple[Cursor, Cursor]:
        """Add up a warp's worth of sequences from `first`. Return where each lane's starts, and ends."""
        batch, exists = one_a_lane(first.batch)
        items, partials = (select(exists, count, 0) for count in self._counts(batch))
        if short is not None:
            items = select(select(self.resident_tiles(batch) > 1, ~short, short), items, 0)
        item_ends, partial_ends = first.first_item + warp.running_total(items), first.first_partial
        if self._work.is_split_in_memory:
            partial_ends += warp.running_total(partials)
        starts = Cursor(batch, item_ends - items, partial_ends - partials)
        return starts, Cursor(batch + 1, item_ends, partial_ends)

    def _splits(self, batch: Val) -> Val:
        return self._policy.splits(batch, *self._lengths(batch)[1:], self._division)

    def _counts(self, batch: Val) -> Sequence[Val]:
        """Return a sequence's items, and its rows of partial results."""
        items = self.resident_tiles(batch) * self._work.head_blocks
        if not self._work.is_split_in_memory:
            return items, constant(0)
        splits = self._splits(batch)
        rows = partial_tokens(*self._lengths(batch)[:2]) * self._policy.heads * splits
        in_waves = [items * splits, select(is_whole(splits), 0, rows)]
        return self._in_shares(lambda shares: [shares.length(batch), constant(0)], in_waves)


def one_a_lane(first: Val) -> tuple[Val, Val]:
    batch, sequences = first + warp.lane_id(), tile.argument("batch")
    return batch.min(sequences - 1), batch < sequences
