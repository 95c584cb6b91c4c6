"""Turn channels into mbarriers, phases and fences.

Each slot has a full and an empty barrier. A role counts the slots that it has taken from a ring: the count
gives the slot, and the lap gives the parity to wait for.

Ensures: no acquire, commit, wait or release is left. Barriers are initialized with their arrival counts.
"""

from __future__ import annotations

from collections import Counter

from mlir import ir

from ...dialects import pipe
from ...dialects.creation import before, create
from ...dialects.traversal import last_in, ops_in, walk
from ...dialects.types import i32
from ...dialects.values import Val, constant, select
from ..analysis.slots import channels_used_by
from ..registry import Kernel, channels_of, find, register_pass
from ..rewrite import replace


@register_pass("lower-channels")
def lower_channels(kernel: Kernel) -> None:
    for function in kernel.functions:
        roles = find(function, pipe.Role)
        arrivals: Counter[tuple[str, str]] = Counter()
        for lowering in [_RoleLowering(function, role) for role in roles]:
            arrivals.update(lowering.run())
        for (channel, side), count in sorted(arrivals.items()):
            with before(roles[0].op):
                pipe.BarrierInit.build(channel=channel, side=side, arrivals=count)


class _Cursor:
    """A count of slots, modulo two laps, in a variable that LLVM keeps in a register."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        pointer = ir.Type.parse("!llvm.ptr")
        self.variable = create("llvm.alloca", [constant(1)], [pointer], {"elem_type": i32()}).result
        create("llvm.store", [constant(0), self.variable])

    def take(self, advance: bool) -> tuple[Val, Val]:
        """Return the slot's index and the lap's parity."""
        count, depth = Val(create("llvm.load", [self.variable], [i32()]).result), self.depth
        if depth & (depth - 1) == 0:
            index, lap, following = count % depth, count // depth % 2, count + 1
        else:
            index, lap = select(count < depth, count, count - depth), (count >= depth).to(i32())
            following = select(count.eq(2 * depth - 1), 0, count + 1)
        if advance:
            create("llvm.store", [following, self.variable])
        return index, lap


class _RoleLowering:
    def __init__(self, function: ir.Operation, role: pipe.Role) -> None:
        self.role, self.channels = role, channels_of(function)
        self.multiplied_here = channels_used_by(role.op, pipe.Tcgen05Mma)
        self.released_by_mma = channels_used_by(function, pipe.Tcgen05Mma)
        self.in_async_proxy = channels_used_by(function, pipe.Tcgen05Mma, pipe.Wgmma, pipe.TmaLoad)
        self.copied_here = channels_used_by(role.op, pipe.Read, pipe.Write)
        self.cursors: dict[tuple[str, str], _Cursor] = {}
        self.arrivals: dict[tuple[str, str], int] = {}

    def run(self) -> dict[tuple[str, str], int]:
        """Return how many arrivals this role makes on each barrier."""
        produced = {acquire.channel: acquire.slot.type for acquire in find(self.role.op, pipe.Acquire)}
        for op in walk(self.role.op):
            if acquire := pipe.Acquire.match(op):
                with before(op):
                    slot = self._take(acquire.channel, acquire.slot.type, "empty", advance=not acquire.peek)
                replace(op, [slot])
            elif wait := pipe.Wait.match(op):
                with before(op):
                    slot = self._take(wait.channel, wait.slot.type, "full")
                replace(op, [slot])
            elif handover := pipe.Commit.match(op) or pipe.Release.match(op):
                with before(op):
                    self._signal(handover, "full" if pipe.Commit.match(op) else "empty")
                op.erase()
            elif expect := pipe.ExpectBytes.match(op):
                self.arrivals[expect.channel, "full"] = 1
        # An MMA's arrival must not land in the shared memory of a CTA that has gone.
        with before(last_in(self.role.body)):
            for name in sorted(self.released_by_mma.intersection(produced) - self.multiplied_here):
                for _ in range(self.channels[name].depth):
                    self._take(name, produced[name], "empty")
        return self.arrivals

    def _take(self, name: str, slot_type: ir.Type, side: str, advance: bool = True) -> Val:
        channel = self.channels[name]
        if (name, side) not in self.cursors:
            with before(ops_in(self.role.body)[0]):
                self.cursors[name, side] = _Cursor(channel.depth)
        index, lap = self.cursors[name, side].take(advance)
        slot = pipe.SlotAt.emit(slot_type, index)
        if side == "full" or not channel.self_timed:
            # A new barrier counts as having finished an odd phase, so the first lap finds every slot free.
            pipe.BarrierWait.build(slot, lap ^ int(side == "empty"), side=side)
            if channel.space == "tmem":
                pipe.Fence.build(kind="tmem_after_sync")
        return slot

    def _signal(self, handover: pipe.SlotOp, side: str) -> None:
        name = handover.channel
        if side == "empty" and self.channels[name].self_timed:
            return
        after_mma = name in self.multiplied_here
        if handover.space == "tmem" and not after_mma:
            pipe.Fence.build(kind="tmem_before_sync")
        elif name in self.copied_here and name in self.in_async_proxy:
            # TMA and MMAs use the async proxy, which a barrier alone does not order with ordinary accesses.
            pipe.Fence.build(kind="async_proxy")
        pipe.BarrierArrive.build(handover.slot, side=side, after_mma=after_mma)
        self.arrivals[name, side] = 1 if after_mma else self.role.warps
