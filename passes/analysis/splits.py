"""How many ways a sequence's streamed tokens, here called its keys, are split, and where the results go.

The device decides, from the real lengths. The host knows only bounds, which size the workspace.
"""

from __future__ import annotations

from typing import NamedTuple

from attnc.dialects import tile
from attnc.dialects.types import f32, i32
from attnc.dialects.values import Val, constant, select

from ..registry import Kernel
from .work import streamed_capacity

SMALLEST_SPLIT = 128
# More items than CTAs even out skewed lengths, but only long items are worth their start and their partials.
KEYS_PER_EXTRA_WAVE = 2048
MOST_WAVES = 4
# Items count as equal, and waves as full, from this percentage on.
EVEN_PERCENT = 90
# With batch invariance, only a sequence's own lengths may count.
INVARIANT_SPLIT_KEYS, INVARIANT_MOST_SPLITS, INVARIANT_MOST_QUERIES = 512, 32, 16


def is_whole(splits: Val) -> Val:
    """Whether the one split writes the final result itself. It does not if the caller wants the partials."""
    return splits.eq(tile.argument("0 if return_partials else 1"))


def partial_tokens(rows: Val, length: Val) -> Val:
    """With a given number of splits, the partials are laid out like the output, padding included."""
    return select(tile.argument("num_splits").ne(0), rows, length)


def all_rows(kernel: Kernel) -> str:
    """A formula: the resident tokens of the whole batch, padding included."""
    holder = kernel.axis(kernel.resident).holder
    return f"{holder}_size0 * {holder}_size1"


class Division(NamedTuple):
    """How one call's keys are split.

    Unequal items are split in proportion to their keys. Equal ones that fill whole waves are not split,
    and those left over share the last waves.
    """

    splits_per_key: Val
    is_even: Val
    unsplit_sequences: Val
    even_splits: Val


class Split(NamedTuple):
    """One split of an item, as tile.work takes it. Of so many `sections`, it has `start` to `end`."""

    split: Val
    splits: Val
    first_partial: Val
    start: Val
    end: Val
    sections: Val


class SplitPolicy:
    def __init__(self, kernel: Kernel, work: tile.Work) -> None:
        self.invariant = kernel.problem.get("batch_invariant", False)
        resident, self._all_rows = kernel.axis(work.resident), all_rows(kernel)
        self.heads, self.capacity = resident.heads, streamed_capacity(kernel, work)
        self.clusters = f"max(1, {work.items_at_once})"
        packed_heads = kernel.schedule.get("packed_heads", 1)
        self._item_rows = (
            f"min({min(work.tokens, work.block or work.tokens)}, {resident.capacity}) * {packed_heads}"
        )
        self._ragged = bool(resident.get("starts"))
        # The length of a list's array depends on the other sequences.
        self._invariant_splits = 1 if kernel.axis(work.streamed).get("lists") else INVARIANT_MOST_SPLITS

    @property
    def most_splits(self) -> str:
        chosen = f"{self.capacity} // {SMALLEST_SPLIT}"
        if self.invariant:
            chosen = f"min({self._invariant_splits}, {self.capacity} // {INVARIANT_SPLIT_KEYS})"
        return f"(num_splits or max(1, {chosen}))"

    @property
    def most_partial_rows(self) -> str:
        every_row = f"{self._all_rows} * {self.heads} * {self.most_splits}"
        if self.invariant:
            bound = f"batch * {INVARIANT_MOST_QUERIES * self.heads} * {self.most_splits}"
        else:  # one wave more, for the rounding of floats
            bound = f"{MOST_WAVES + 1} * {self.clusters} * {self._item_rows}"
        return f"({every_row} if num_splits else min({every_row}, {bound}))"

    def takes_several_waves(self, most_items: str) -> str:
        """A formula. If false, items are too few, or split too evenly, to be worth clearing a counter."""
        keys = f"{most_items} * {self.capacity} >= 2 * {KEYS_PER_EXTRA_WAVE} * {self.clusters}"
        uneven = f"{keys} and 2 * {most_items} > {self.clusters}"
        return f"({uneven} or {most_items} * max(1, num_splits) > {self.clusters})"

    def _waves_for_rest(self, unsplit: str, rest: str) -> str:
        """A formula: the fewest waves to spread the `rest` of some equal items over, with few CTAs idle."""
        formula, clusters = str(MOST_WAVES), self.clusters
        for waves in reversed(range(1, MOST_WAVES)):
            splits = f"max(1, {waves} * {clusters} // {rest})"
            places = f"({unsplit} * {splits} + cdiv({rest} * {splits}, {clusters}) * {clusters})"
            is_full = f"({unsplit} + {rest}) * {splits} * 100 >= {EVEN_PERCENT} * {places}"
            formula = f"{waves} if {is_full} else {formula}"
        return formula

    def _in_whole_waves(self, items: str) -> tuple[str, str]:
        """Formulas: the sequences that fit in whole waves, and their items. Each must have as many."""
        each = f"max(1, {items} // batch)"
        sequences = f"({items} // {self.clusters} * {self.clusters} // {each})"
        return sequences, f"{sequences} * {each}"

    def divide_evenly(self, items: str) -> Division:
        """Take the sequences for equal, and split only those of the last wave."""
        sequences, unsplit = self._in_whole_waves(items)
        splits = f"{self.clusters} // max(1, {items} - {unsplit})"
        return Division(constant(0.0), constant(True), tile.argument(sequences), tile.argument(splits))

    def divide(self, items: str, total_keys: Val, longest: Val) -> Division:
        """`total_keys` is what all the unsplit `items` would read, and `longest` the most that one would."""
        # The host does not know which of a ragged batch's sequences have which items.
        sequences, unsplit = ("0", "0") if self._ragged else self._in_whole_waves(items)
        rest = f"max(1, {items} - {unsplit})"
        clusters, count, rest_count, rest_waves = (
            tile.argument(formula).to(f32())
            for formula in (self.clusters, items, rest, self._waves_for_rest(unsplit, rest))
        )
        waves = (total_keys / (clusters * KEYS_PER_EXTRA_WAVE)).apply("math.floor").clamp(1, MOST_WAVES)
        return Division(
            waves * clusters / total_keys.max(1),
            total_keys * 100 >= longest * count * EVEN_PERCENT,
            tile.argument(sequences),
            (waves.min(rest_waves) * clusters / rest_count).to(i32()),
        )

    def splits(self, batch: Val, queries: Val, keys: Val, division: Division) -> Val:
        """`queries` and `keys` are the sequence's resident and streamed tokens."""
        given = tile.argument("num_splits")
        if self.invariant:
            by_length = (keys // INVARIANT_SPLIT_KEYS).min(self._invariant_splits)
            chosen = select(queries <= INVARIANT_MOST_QUERIES, by_length, 1)
        else:
            if_even = select(batch < division.unsplit_sequences, 1, division.even_splits)
            by_keys = (keys.to(f32()) * division.splits_per_key).to(i32())
            chosen = select(division.is_even, if_even, by_keys).min(keys // SMALLEST_SPLIT)
        return select(given > 0, given, chosen.max(1))
