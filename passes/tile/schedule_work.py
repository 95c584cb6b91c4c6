"""Turn parallel work items into a loop that each CTA, or cluster, of a persistent grid runs.

Items are numbered by sequence. Within one, "heavy_first" takes as many KV heads as fit in L2 at a time, and
their last query tiles or first key tiles first: under a causal mask those are the longest, so short ones fill
the last gaps.

With `two_queues`, a ragged batch has two queues. A sequence with one resident tile is bound by memory,
and a longer one by the tensor cores, so half of the CTAs start on each kind, and then help with the other.

With `cluster_splits`, the grid is not persistent: each item has a cluster of its own.

Ensures: no tile.work is left, and its function has a grid. The plan step finds each item.
         With a dynamic queue, a function before it clears the counters.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from attnc.dialects import tile, warp
from attnc.dialects.attributes import set_attribute
from attnc.dialects.control import if_else, unlikely, while_loop
from attnc.dialects.creation import before, in_step
from attnc.dialects.steps import PLAN
from attnc.dialects.traversal import ops_in
from attnc.dialects.types import i32
from attnc.dialects.values import Val, constant, select

from ..analysis.cluster_splits import CLUSTER_SIZES, cluster_size, own_split
from ..analysis.item_numbers import Cursor, ItemNumbers
from ..analysis.work import own_cluster
from ..registry import Kernel, register_pass
from ..rewrite import erase_dead_code, new_function

# L2 has two partitions that each keep a copy, and Q and the output pass through it too.
L2_SHARE = 3
COUNTER = "claimed"


@register_pass("schedule-work")
def schedule_work(kernel: Kernel) -> None:
    for work in kernel.find(tile.Work):
        with before(work.op), in_step(PLAN):
            is_mixed = _has_two_queues(kernel) and kernel.axis(work.resident).get("starts")
            kind = _ClusterEach if work.cluster_splits > 1 else _TwoQueues if is_mixed else _Scheduler
            scheduler = kind(kernel, work)
            start = scheduler.start()
            with in_step(None):
                while_loop(start, scheduler.has_item, scheduler.run_item)
        work.op.erase()
    erase_dead_code(kernel.module.operation)


def _has_two_queues(kernel: Kernel) -> bool:
    claims_all = kernel.schedule.get("work_queue") == "dynamic" and kernel.schedule.get("share_gap") is None
    return bool(kernel.schedule.get("two_queues") and claims_all)


def _before_all() -> Cursor:
    return Cursor(constant(0), constant(0), constant(0))


class _Scheduler:
    """Its state is an item, a cursor, and whatever else finds the next item."""

    counters: tuple[str, ...] = (COUNTER,)

    def __init__(self, kernel: Kernel, work: tile.Work) -> None:
        self.kernel, self.work, self.numbers = kernel, work, ItemNumbers(kernel, work)
        self.dynamic = kernel.schedule.get("work_queue") == "dynamic"
        function = work.op.parent
        clusters = f"max(1, min({work.items_at_once}, {self.numbers.most_items}))"
        if kernel.schedule.get("work_queue") == "none":
            clusters = f"max(1, {self.numbers.most_items})"
        set_attribute(function, "grid", [f"{clusters} * {work.ctas}"])
        if work.ctas > 1:
            set_attribute(function, "cluster", work.ctas)
        if work.ctas_per_sm > 1:
            set_attribute(function, "ctas_per_sm", work.ctas_per_sm)
        self._needs_counter = "1" if len(self.counters) > 1 else f"(1 if {self.numbers.needs_queue} else 0)"
        if self.dynamic:
            set_attribute(function, "overlaps", True)
            with before(function):
                self._declare_counter()

    def _declare_counter(self) -> None:
        """The work would have to wait for a memset. It can start beside a kernel, and wait at a claim."""
        for name in self.counters:
            tile.Scratch.build(array=name, stored="i32", sizes=["1"], needed_if=self._needs_counter)
        with new_function(f"clear_{COUNTER}", [self._needs_counter], warps=1):
            for name in self.counters:
                tile.store(name, constant(0), True, [0])

    def start(self) -> list[Val]:
        item = self.numbers.first_item()
        return [item, *self.numbers.locate(item, _before_all())]

    def has_item(self, _item: Val, *fields: Val) -> Val:
        with in_step(PLAN):
            return self.numbers.is_own(Cursor(*fields[:3]))

    def run_item(self, item: Val, *fields: Val) -> Sequence[Val]:
        cursor = Cursor(*fields[:3])
        with in_step(PLAN):
            self._inline_work(self._place(item, cursor))
            return self._next(item, cursor, warp.special_register("nctaid.x") // self.work.ctas, *fields[3:])

    def _inline_work(self, arguments: list[Val]) -> None:
        for argument, value in zip(self.work.body.arguments, arguments, strict=True):
            argument.replace_all_uses_with(value.ssa)
        here = constant(0).ssa.owner
        for op in ops_in(self.work.body)[:-1]:
            op.move_before(here)

    def _next(self, item: Val, cursor: Cursor, clusters: Val, *_: Val) -> list[Val]:
        item = self.numbers.next_item(cursor, self._following(item, clusters))
        return [item, *self.numbers.locate(item, cursor)]

    def _place(self, item: Val, cursor: Cursor) -> list[Val]:
        """Return the work's arguments. The copies have a step, so other roles are sent them."""
        batch = cursor.batch.max(0)
        if not self.work.is_split:
            return [batch, *self._order(batch, item - cursor.first_item)]
        number, split = self.numbers.split_of(
            item, Cursor(batch, cursor.first_item, cursor.first_partial.max(0))
        )
        return [batch, *self._order(batch, number), *split]

    def _following(self, item: Val, clusters: Val) -> Val:
        # Dealt back and forth, a CTA that had the longest item of one wave has the shortest of the next.
        dealt = item + (clusters - item % clusters) * 2 - 1
        if not self.dynamic:
            return dealt

        def claim() -> list[Val]:
            tile.AwaitLaunch.build()
            return [tile.Claim.emit(i32(), array=COUNTER) + clusters]

        return if_else(tile.argument(self._needs_counter).ne(0), claim, [dealt])[0]

    def _order(self, batch: Val, number: Val) -> list[Val]:
        """Return the head block and resident tile of a sequence's item."""
        work, tiles = self.work, self.numbers.resident_tiles(batch)
        if self.kernel.schedule.get("tile_order") != "heavy_first":
            return [number // tiles, number % tiles]
        heads = work.head_blocks if work.resident == "key" else self.kernel.axis("key").heads
        cached_tokens = tile.argument(f"l2_bytes // {L2_SHARE * work.streamed_bytes}")
        tokens = tile.sequence(batch, work.streamed)

        def in_sections() -> list[Val]:
            cached_heads = (cached_tokens // tokens.max(1)).clamp(1, heads)
            return self._in_sections(number, tiles, cached_heads * (work.head_blocks // heads))

        # One section takes no division, and four in a row would delay a short item's first copy.
        in_one = [number % work.head_blocks, number // work.head_blocks]
        head_block, place = if_else((tiles > 1) & (tokens > cached_tokens // heads), in_sections, in_one)
        return [head_block, place if work.resident == "key" else tiles - 1 - place]

    def _in_sections(self, number: Val, tiles: Val, section: Val) -> list[Val]:
        """Return the item's head block, and how many tiles of that come before it."""
        # The one narrower section comes first, so that the last has enough short tiles to end evenly.
        leading = constant(self.work.head_blocks) % section
        is_leading = number < leading * tiles
        width, number = (
            select(is_leading, leading, section),
            select(is_leading, number, number - leading * tiles),
        )
        row = number // width
        head_block = select(is_leading, 0, leading) + row // tiles * width + number % width
        return [head_block, row % tiles]


class _ClusterEach(_Scheduler):
    """A cluster for each item. Its loop has one trip, and the state is whether that is yet to come."""

    def __init__(self, kernel: Kernel, work: tile.Work) -> None:
        super().__init__(kernel, work)
        self._size = cluster_size(kernel, work)
        set_attribute(work.op.parent, CLUSTER_SIZES, {"most": work.cluster_splits, "chosen": self._size})

    def start(self) -> list[Val]:
        with in_step(None):
            return [constant(True)]

    def has_item(self, is_first: Val, *_: Val) -> Val:
        return is_first

    def run_item(self, _is_first: Val, *_: Val) -> Sequence[Val]:
        done = constant(False)
        with in_step(None):  # each role can work these out sooner than it could be told
            item, split = own_split(self._size)
        with in_step(PLAN):
            is_ragged = self.kernel.axis(self.work.resident).get("starts")
            self._inline_work([*(self._in_ragged if is_ragged else self._in_dense)(item), *split])
        return [done]

    def _in_dense(self, item: Val) -> list[Val]:
        """The last resident tiles come first. Most calls have only one, and then need no division."""
        batches, rest = tile.argument("batch"), item // self.work.head_blocks
        later, batch = if_else(
            unlikely(rest >= batches), lambda: [rest // batches, rest % batches], [0, rest]
        )
        return [batch, item % self.work.head_blocks, self.numbers.resident_tiles(batch) - 1 - later]

    def _in_ragged(self, item: Val) -> list[Val]:
        """There may be fewer items than clusters. The spare ones take a tile that has no rows."""
        cursor = self.numbers.locate(item, _before_all())
        batch, number = cursor.batch.min(tile.argument("batch") - 1), item - cursor.first_item
        tiles = self.numbers.resident_tiles(batch)
        resident_tile = select(cursor.batch.eq(batch), tiles - 1 - number // self.work.head_blocks, tiles)
        return [batch, number % self.work.head_blocks, resident_tile]


class _TwoQueues(_Scheduler):
    """Odd clusters start on queue 1, of the short sequences. The state ends with the queue."""

    counters = (COUNTER, f"{COUNTER}_short")

    def start(self) -> list[Val]:
        own, clusters = own_cluster(self.work), warp.special_register("nctaid.x") // self.work.ctas
        return self._or_other(self._found(own // 2, _before_all(), own % 2), clusters)

    def _next(self, item: Val, cursor: Cursor, clusters: Val, *queue: Val) -> list[Val]:
        return self._or_other(self._claimed(cursor, clusters, *queue), clusters)

    def _found(self, item: Val, cursor: Cursor, queue: Val) -> list[Val]:
        return [item, *self.numbers.locate(item, cursor, queue.eq(1)), queue]

    def _claimed(self, cursor: Cursor, clusters: Val, queue: Val) -> list[Val]:
        tile.AwaitLaunch.build()
        item = (clusters + 1 - queue) // 2  # so many start without a claim
        for number, name in enumerate(self.counters):
            item += if_else(queue.eq(number), partial(_claim, name), [0])[0]
        return self._found(item, cursor, queue)

    def _or_other(self, state: list[Val], clusters: Val) -> list[Val]:
        queue = state[-1]
        moves = ~self.has_item(*state) & queue.eq(own_cluster(self.work) % 2)
        return if_else(moves, lambda: self._claimed(_before_all(), clusters, 1 - queue), state)


def _claim(counter: str) -> list[Val]:
    return [tile.Claim.emit(i32(), array=counter)]
