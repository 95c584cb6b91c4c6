"""Turn channels into mbarriers, phases and fences.

Each slot has a full and an empty barrier. A role counts the slots that it has taken from a ring: the count
gives the slot, and the lap gives the parity to wait for.

Ensures: no acquire, commit, wait or release is left. Barriers are initialized with their arrival counts.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext

from mlir import ir

from attnc.dialects import pipe, tile
from attnc.dialects.attributes import get_attribute
from attnc.dialects.control import only_if
from attnc.dialects.creation import before, create
from attnc.dialects.layout import WARP_LANES
from attnc.dialects.traversal import last_in, ops_in, walk
from attnc.dialects.types import Slot, i32
from attnc.dialects.values import Val, constant, select

from ..analysis.slots import ChannelUses, accessed_slots, paired_channels
from ..registry import Kernel, channels_of, find, register_pass, roles_of
from ..rewrite import clone, replace

_ASYNC = pipe.Tcgen05Mma, pipe.Wgmma, pipe.TmaLoad, pipe.TmaAdd, pipe.Multicast


@register_pass("lower-channels")
def lower_channels(kernel: Kernel) -> None:
    is_late = kernel.schedule.get("late_fences", False)
    for function in kernel.functions:
        roles = roles_of(function)
        arrivals: Counter[tuple[str, str]] = Counter()
        crossings = _Crossings(function, is_late)
        for role in roles:
            arrivals.update(_RoleLowering(role, crossings).run())
        for (channel, side), count in sorted(arrivals.items()):
            with before(roles[0].op):
                pipe.BarrierInit.build(channel=channel, side=side, arrivals=count)


class _Counter:
    """A count in a variable that LLVM keeps in a register. With a `period`, it wraps there."""

    def __init__(self, role: pipe.Role, period: int | None) -> None:
        self.period = period
        with before(ops_in(role.body)[0]):
            pointer = ir.Type.parse("!llvm.ptr")
            self.variable = create("llvm.alloca", [constant(1)], [pointer], {"elem_type": i32()}).result
            create("llvm.store", [constant(0), self.variable])

    def read(self) -> Val:
        return Val(create("llvm.load", [self.variable], [i32()]).result)

    def advance(self) -> Val:
        """Return the count before."""
        count = self.read()
        following = select(count.eq(self.period - 1), 0, count + 1) if self.period else count + 1
        create("llvm.store", [following, self.variable])
        return count


def _hands_over_tmem(op: ir.Operation) -> bool:
    handover = pipe.Commit.match(op) or pipe.Release.match(op)
    return handover is not None and handover.space == "tmem"


def _period(depth: int) -> int | None:
    """Two laps, unless an i32 wraps at a multiple of that by itself."""
    return 2 * depth if depth & (depth - 1) else None


def _slot_and_lap(count: Val, depth: int) -> tuple[Val, Val]:
    if _period(depth):
        return select(count < depth, count, count - depth), (count >= depth).to(i32())
    return count % depth, count // depth % 2


def _copied_by_threads(uses: ChannelUses) -> dict[str, set[str]]:
    """By side, the channels whose slots are written or read by ordinary accesses."""
    return {
        "full": uses.by(pipe.Write, pipe.CopyTransposed),
        "empty": uses.by(pipe.Read, pipe.CopyTransposed),
    }


class _Crossings:
    """What all the roles of a function do with its channels."""

    def __init__(self, function: ir.Operation, fences_late: bool) -> None:
        uses, self.channels = ChannelUses(function), channels_of(function)
        self.ctas = get_attribute(function, "cluster", 1)
        self.released_by_mma, self.in_async_proxy = uses.by(pipe.Tcgen05Mma), uses.by(*_ASYNC)
        self.gathered, self.paired = uses.by(pipe.Gather), paired_channels(function)
        self.multicast = {load.channel for load in find(function, pipe.TmaLoad) if load.to == "all"}
        self.filled_by_leader = uses.by(pipe.Multicast)
        # By side, the channels whose proxy fence follows the wait. It may lie anywhere between the accesses.
        self.fenced_late: dict[str, set[str]] = {"full": set(), "empty": set()}
        if fences_late and self.ctas == 1:
            self.fenced_late = _copied_by_threads(uses)
            self.fenced_late["empty"] &= uses.by(pipe.TmaLoad)


class _RoleLowering:
    def __init__(self, role: pipe.Role, crossings: _Crossings) -> None:
        uses, self.role, self.all, self.channels = ChannelUses(role.op), role, crossings, crossings.channels
        self.multiplied_here, self.gathered_here = uses.by(pipe.Tcgen05Mma), uses.by(pipe.Gather)
        self.copied_here, self.async_here = _copied_by_threads(uses), uses.by(*_ASYNC)
        self.counters: dict[tuple[str, str], _Counter] = {}  # by channel and end: a role may be at both
        self.arrivals: dict[tuple[str, str], int] = {}

    def run(self) -> dict[tuple[str, str], int]:
        """Return how many arrivals this role makes on each barrier."""
        acquires, waits = find(self.role.op, pipe.Acquire), find(self.role.op, pipe.Wait)
        produced = {acquire.channel: acquire.slot.type for acquire in acquires}
        takes: list[pipe.Acquire | pipe.Wait] = [*acquires, *waits]
        counts = self._count(takes)
        fenced = {take.op for take in takes if self._needs_tmem_fence(take)}
        for op in walk(self.role.op):
            if take := pipe.Acquire.match(op) or pipe.Wait.match(op):
                with before(op):
                    side = "full" if pipe.Wait.match(op) else "empty"
                    slot = self._take(take.slot.type, side, counts[op], fenced=op in fenced)
                replace(op, [slot])
            elif handover := pipe.Commit.match(op) or pipe.Release.match(op):
                with before(op):
                    self._signal(handover, "full" if pipe.Commit.match(op) else "empty")
                op.erase()
            elif expect := pipe.ExpectBytes.match(op):
                self.arrivals[expect.channel, "full"] = 1
                if expect.channel in self.all.paired:
                    self._give_to_leader(op)
            elif (mma := pipe.Tcgen05Mma.match(op)) and mma.ctas > 1:
                self._give_to_leader(op)
        # An MMA's arrival must not land in the shared memory of a CTA that has gone.
        with before(last_in(self.role.body)):
            for name in sorted(self.all.released_by_mma.intersection(produced) - self.multiplied_here):
                count, depth = self.counters[name, pipe.Acquire.op_name].read(), self.channels[name].depth
                for ahead in range(depth):
                    self._take(produced[name], "empty", (count + ahead) % (2 * depth))
        return self.arrivals

    def _needs_tmem_fence(self, take: pipe.Acquire | pipe.Wait) -> bool:
        """One fence serves all the waits between two uses of tensor memory. It follows the last of them."""
        ops = ops_in(take.op.block)
        for op in ops[ops.index(take.op) + 1 :]:
            if len(op.regions) or accessed_slots(op) or _hands_over_tmem(op):
                break
            later = pipe.Acquire.match(op) or pipe.Wait.match(op)
            if (
                later
                and later.space == "tmem"
                and (pipe.Wait.match(op) or not self.channels[later.channel].self_timed)
            ):
                return False
        return take.space == "tmem"

    def _count(self, takes: list[pipe.Acquire | pipe.Wait]) -> dict[ir.Operation, Val]:
        """Number each take. Rings that one block alone takes from, once, share its counter."""
        advancing = [take for take in takes if not get_attribute(take.op, "peek")]
        sites = Counter((take.channel, take.op_name) for take in advancing)
        shared: dict[Hashable, tuple[_Counter, Val]] = {}
        counts = {}
        for take in advancing:
            name, period = (take.channel, take.op_name), _period(self.channels[take.channel].depth)
            if sites[name] > 1:
                if name not in self.counters:
                    self.counters[name] = _Counter(self.role, period)
                with before(take.op):
                    counts[take.op] = self.counters[name].advance()
                continue
            if (take.op.block, period) not in shared:
                with before(ops_in(take.op.block)[0]):
                    counter = _Counter(self.role, period)
                    shared[take.op.block, period] = counter, counter.advance()
            self.counters[name], counts[take.op] = shared[take.op.block, period]
        for take in (take for take in takes if take.op not in counts):
            with before(take.op):
                counts[take.op] = self.counters[take.channel, take.op_name].read()
        return counts

    def _take(self, slot_type: ir.Type, side: str, count: Val, fenced: bool = False) -> Val:
        channel = self.channels[Slot.of(slot_type).channel]
        index, lap = _slot_and_lap(count, channel.depth)
        slot = pipe.SlotAt.emit(slot_type, index)
        if side == "full" and channel.name in self.multiplied_here & self.all.paired & self.all.gathered:
            self._relay(slot, lap, channel.name)
        elif side == "full" or not channel.self_timed:
            is_leaders = side == "empty" and channel.name in self.all.filled_by_leader
            with self._only_leader(is_leaders or channel.name in self.multiplied_here & self.all.paired):
                # A new barrier counts as past an odd phase, so the first lap finds every slot free.
                pipe.BarrierWait.build(slot, lap ^ int(side == "empty"), side=side)
                if fenced:
                    pipe.Fence.build(kind="tmem_after_sync")
                elif side == "full" and channel.name in self.all.gathered & self.all.in_async_proxy:
                    pipe.Fence.build(kind="async_proxy")  # the copying threads cannot: they do not wait
                elif channel.name in self.all.fenced_late[side] & self.async_here and channel.space == "smem":
                    pipe.Fence.build(kind="async_proxy")
        return slot

    def _relay(self, slot: Val, lap: Val, name: str) -> None:
        """cp.async signals only its own CTA. So the second's MMA warp, which is idle, tells the first.

        Both barriers expect that arrival, so it makes one at its own too.
        """

        def in_second_arrive(to: str) -> None:
            with only_if(tile.cta_rank().ne(0)):
                pipe.BarrierArrive.build(slot, side="full", to=to)

        in_second_arrive("own")
        pipe.BarrierWait.build(slot, lap, side="full")
        pipe.Fence.build(kind="async_proxy")
        in_second_arrive("leader")
        self.arrivals[name, "full"] = 1

    def _only_leader(self, applies: bool) -> AbstractContextManager[None]:
        """The first CTA of a pair issues the MMAs of both, so their barriers are those in its memory."""
        return only_if(tile.cta_rank().eq(0)) if applies else nullcontext()

    def _give_to_leader(self, op: ir.Operation) -> None:
        with before(op), self._only_leader(True):
            clone(op, {})
        op.erase()

    def _signal(self, handover: pipe.SlotOp, side: str) -> None:
        name = handover.channel
        if side == "empty" and self.channels[name].self_timed:
            return
        after = "mma" if name in self.multiplied_here else "copies" if name in self.gathered_here else None
        if handover.space == "tmem" and not after:
            pipe.Fence.build(kind="tmem_before_sync")
        elif name in self.copied_here[side] - self.all.fenced_late[side] and name in self.all.in_async_proxy:
            # TMA and MMAs use the async proxy, which a barrier alone does not order with ordinary accesses.
            pipe.Fence.build(kind="async_proxy")
        by_leader = name in self.all.paired and after == "mma"
        to = (
            "all"
            if by_leader or name in self.all.multicast
            else "leader"
            if name in self.all.paired | self.all.filled_by_leader
            else "own"
        )
        to = "own" if after == "copies" else to
        with self._only_leader(by_leader):
            pipe.BarrierArrive.build(handover.slot, side=side, after=after, to=to)
        in_each_cta = {"mma": 1, "copies": self.role.warps * WARP_LANES, None: self.role.warps}[after]
        self.arrivals[name, side] = in_each_cta * (1 if to == "own" or by_leader else self.all.ctas)
