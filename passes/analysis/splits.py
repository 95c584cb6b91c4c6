"""How many ways a sequence's keys are split, and where the splits' results go.

The device decides, from the real lengths. The host knows only bounds, which size the workspace.
"""

from __future__ import annotations

from collections.abc import Mapping

from ...dialects import tile
from ...dialects.types import f32, i32
from ...dialects.values import Val, select
from ..registry import Kernel
from .work import key_capacity

PARTIAL_OUT, PARTIAL_MAX, PARTIAL_SUM = "partial_out", "partial_max", "partial_sum"
SPLIT_PLAN = "split_plan"  # for each sequence: its splits, and its first row in the partial arrays

SMALLEST_SPLIT = 128
# More items than CTAs even out skewed lengths, but only long items are worth their start and their partials.
KEYS_PER_EXTRA_WAVE = 2048
MOST_WAVES_FEW_ROWS, MOST_WAVES_MANY_ROWS, FEW_ROWS = 8, 2, 32
# With batch invariance, only a sequence's own lengths may count.
INVARIANT_SPLIT_KEYS, INVARIANT_MOST_SPLITS, INVARIANT_MOST_QUERIES = 512, 32, 16


def is_whole(splits: Val) -> Val:
    """Whether the one split writes the final result itself. It does not if the caller wants the partials."""
    return splits.eq(1) & tile.argument(f"0 if {tile.GIVEN}{PARTIAL_OUT} else 1").ne(0)


def partial_tokens(sequence: Mapping[str, Val]) -> Val:
    """With a given number of splits, the partials are laid out like the output, padding included."""
    return select(tile.argument("num_splits").ne(0), sequence["q_rows"], sequence["q_len"])


class SplitPolicy:
    def __init__(self, kernel: Kernel, work: tile.Work) -> None:
        self.invariant = kernel.problem.get("batch_invariant", False)
        self.q_heads, self.capacity = kernel.problem.q_heads, key_capacity(kernel.problem)
        self.clusters = f"max(1, sm_count // {work.ctas})"
        packed_heads = kernel.schedule.get("packed_heads", 1)
        self._item_rows = f"min({work.tokens}, q_size1) * {packed_heads}"
        few = f"cdiv(q_size0 * q_size1, batch) * {packed_heads} <= {FEW_ROWS}"
        self._most_waves = f"({MOST_WAVES_FEW_ROWS} if {few} else {MOST_WAVES_MANY_ROWS})"

    @property
    def most_splits(self) -> str:
        chosen = f"{self.capacity} // {SMALLEST_SPLIT}"
        if self.invariant:
            chosen = f"min({INVARIANT_MOST_SPLITS}, {self.capacity} // {INVARIANT_SPLIT_KEYS})"
        return f"(num_splits or max(1, {chosen}))"

    @property
    def most_partial_rows(self) -> str:
        every_row = f"q_size0 * q_size1 * {self.q_heads} * {self.most_splits}"
        if self.invariant:
            bound = f"batch * {INVARIANT_MOST_QUERIES * self.q_heads} * {self.most_splits}"
        else:  # one wave more, for the rounding of floats
            bound = f"({self._most_waves} + 1) * {self.clusters} * {self._item_rows}"
        return f"({every_row} if num_splits else min({every_row}, {bound}))"

    def takes_several_waves(self, most_items: str) -> str:
        """A formula. If false, items are too few to be worth clearing a counter to claim them from."""
        keys = f"{most_items} * {self.capacity} >= 2 * {KEYS_PER_EXTRA_WAVE} * {self.clusters}"
        return f"({keys} or {most_items} * max(1, num_splits) > {self.clusters})"

    def splits_per_key(self, total_keys: Val) -> Val:
        """`total_keys` is what all the unsplit items would read, as a float."""
        clusters = tile.argument(self.clusters).to(f32())
        waves = (total_keys / (clusters * KEYS_PER_EXTRA_WAVE)).apply("math.floor")
        return waves.clamp(1, tile.argument(self._most_waves).to(f32())) * clusters / total_keys.max(1)

    def splits(self, sequence: Mapping[str, Val], splits_per_key: Val) -> Val:
        keys, given = sequence["kv_len"], tile.argument("num_splits")
        if self.invariant:
            by_length = (keys // INVARIANT_SPLIT_KEYS).min(INVARIANT_MOST_SPLITS)
            chosen = select(sequence["q_len"] <= INVARIANT_MOST_QUERIES, by_length, 1)
        else:
            chosen = (keys.to(f32()) * splits_per_key).to(i32()).min(keys // SMALLEST_SPLIT)
        return select(given > 0, given, chosen.max(1))
