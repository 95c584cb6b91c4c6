"""Equal shares of a batch's keys, across the ends of its sequences.

The sequences' key tiles lie end to end on a line, each sequence followed by a gap that stands for the time
to start another. A team has a cluster for each item of a sequence, so they read the same pages together.
Team t takes the tiles from t * share to (t + 1) * share, and a sequence is split where a share ends in it.
So few sequences are split, and all teams end together, if every key tile costs the same.
"""

from __future__ import annotations

from attnc.dialects import tile
from attnc.dialects.types import f32
from attnc.dialects.values import Val, select

from ..registry import Kernel
from .splits import EVEN_PERCENT, KEYS_PER_EXTRA_WAVE, SMALLEST_SPLIT, Division, Split, SplitPolicy
from .work import own_cluster, resident_tiles_formula

LONGEST_LINE = 2**30  # places on it are 32-bit
# Under a limit of power or of DRAM, an idle SM is not all loss. So shares must promise to be this quick.
WORTHWHILE_TIME = 0.95


class SharePolicy:
    def __init__(self, kernel: Kernel, work: tile.Work, splits: SplitPolicy) -> None:
        schedule, self.work, self._splits = kernel.schedule, work, splits
        self.gap = schedule.share_gap
        resident, rows = kernel.axis(work.resident), getattr(schedule, f"{work.streamed}_rows")
        self._tile_keys = rows * schedule.get("key_tiles", 1) * schedule.get("split_tiles", 1)
        self.tokens = f"({resident.capacity} // batch)" if resident.get("starts") else resident.capacity
        self.team_size = f"max(1, {resident_tiles_formula(work, self.tokens)} * {work.head_blocks})"
        self.rows = f"{self.tokens} * {splits.heads}"
        self._teams = f"({splits.clusters} // {self.team_size})"
        self._items = f"batch * {self.team_size}"
        self.has_many_waves = f"{self._items} > 2 * {splits.clusters}"

    @staticmethod
    def of(kernel: Kernel, work: tile.Work, splits: SplitPolicy) -> SharePolicy | None:
        """With batch invariance, where a sequence is split may not depend on the others."""
        is_wanted = kernel.schedule.get("share_gap") is not None and not splits.invariant
        is_wanted &= not kernel.axis(work.streamed).get("lists")  # whose cost is no sequence's length
        return SharePolicy(kernel, work, splits) if is_wanted else None

    @property
    def is_possible(self) -> str:
        """A formula. Each sequence must also have `tokens` queries, which only the device can tell."""
        splits = self._splits
        conditions = (
            f"num_splits == 0 and batch > 1 and {self.tokens} > 0",
            f"{self._teams} * {self.team_size} * 100 >= {EVEN_PERCENT} * {splits.clusters}",
            # Then the grid has every cluster, and the workspace has room for two partials of each.
            f"{self._items} * {splits.most_splits} >= 2 * {splits.clusters}",
            f"batch * ({splits.capacity} // {self._tile_keys} + {self.gap + 1}) < {LONGEST_LINE}",
        )
        return f"({' and '.join(conditions)})"

    def leaves_to_queue(self, longest_keys: Val) -> Val:
        """A queue evens out many short items with no splits to combine."""
        return tile.argument(f"1 if {self.has_many_waves} else 0").ne(0) & (
            longest_keys < KEYS_PER_EXTRA_WAVE
        )

    def tiles(self, batch: Val) -> Val:
        """A sequence with no keys still has rows to write."""
        return (tile.sequence(batch, self.work.streamed) - 1).max(0) // self._tile_keys + 1

    def length(self, batch: Val) -> Val:
        return self.tiles(batch) + self.gap

    def divide(self, line: Val, longest_keys: Val) -> tuple[Division, Val]:
        """Return how to deal out waves, and a share's tiles: 0 if the waves would be as quick."""
        waves, clusters = self._splits.divide_evenly(self._items), self._splits.clusters
        share = (line - self.gap).ceil_div(tile.argument(f"max(1, {self._teams})"))
        share = share.max(-(-SMALLEST_SPLIT // self._tile_keys))
        longest = longest_keys * (1 / self._tile_keys)
        whole_waves = (longest + self.gap) * tile.argument(f"{self._items} // {clusters}").to(f32())
        last_wave = longest / waves.even_splits.max(1).to(f32()) + self.gap
        has_last_wave = tile.argument(f"{self._items} % {clusters}").ne(0)
        time_in_waves = whole_waves + select(has_last_wave, last_wave, 0.0)
        # One gap to start, and one to combine the splits.
        is_quicker = (share + 2 * self.gap).to(f32()) < time_in_waves * WORTHWHILE_TIME
        return waves, select(is_quicker, share, 0)


class Shares:
    """One call's shares. The methods take a sequence and where it starts on the line."""

    def __init__(self, policy: SharePolicy, share: Val) -> None:
        self._policy, self._share, self.length = policy, share, policy.length

    @property
    def are_used(self) -> Val:
        return self._share > 0

    @property
    def _team(self) -> Val:
        return own_cluster(self._policy.work) // tile.argument(self._policy.team_size)

    @property
    def member(self) -> Val:
        return own_cluster(self._policy.work) % tile.argument(self._policy.team_size)

    @property
    def start(self) -> Val:
        """Moved on by a gap, so that a share that starts in one starts at the next sequence."""
        return self._team * self._share + self._policy.gap

    @property
    def end(self) -> Val:
        return (self._team + 1) * self._share

    def partials(self, batch: Val, start: Val) -> tuple[Val, Val]:
        """Return the splits and their first row. At most two splits meet at each end of a share."""
        first, last = (place // self._share for place in (start, start + self._policy.tiles(batch) - 1))
        return last - first + 1, first * tile.argument(f"2 * {self._policy.rows}")

    def split_of(self, batch: Val, start: Val) -> Split:
        tiles = self._policy.tiles(batch)
        lower, upper = ((edge - start).clamp(0, tiles) for edge in (self.end - self._share, self.end))
        return Split(self._team - start // self._share, *self.partials(batch, start), lower, upper, tiles)
