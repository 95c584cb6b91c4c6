"""Mbarriers, named barriers and fences."""

from __future__ import annotations

from mlir.dialects import nvvm

from ...dialects import pipe
from ...dialects.control import only_if
from ...dialects.layout import WARP_LANES, WARPGROUP_WARPS
from ...dialects.types import Slot, integer
from ...dialects.values import Val, constant, select
from ...dialects.warp import reconverge
from .slots import barrier_pointer
from .thread import Thread, lowers

SUSPEND_NANOSECONDS = 10_000_000  # how long one try may sleep; an arrival wakes it


def elect() -> Val:
    return Val(nvvm.elect_sync(integer(1)))


@lowers(pipe.Elect)
def _elect(thread: Thread, elected: pipe.Elect) -> None:
    thread.values[elected.value] = elect().ssa


@lowers(pipe.BarrierWait)
def _wait(thread: Thread, wait: pipe.BarrierWait) -> None:
    barrier = barrier_pointer(thread.cta, Slot.of(wait.slot.type).channel, wait.side, thread[wait.slot])
    nvvm.mbarrier_try_wait_parity(barrier, thread[wait.parity].ssa, constant(SUSPEND_NANOSECONDS).ssa)


@lowers(pipe.BarrierArrive)
def _arrive(thread: Thread, arrive: pipe.BarrierArrive) -> None:
    barrier = barrier_pointer(thread.cta, Slot.of(arrive.slot.type).channel, arrive.side, thread[arrive.slot])
    if not arrive.after_mma:
        reconverge()  # one lane speaks for all, so all must have finished
    with only_if(elect()):
        nvvm.tcgen05_commit(barrier) if arrive.after_mma else nvvm.mbarrier_arrive(None, barrier)


@lowers(pipe.ExpectBytes)
def _expect(thread: Thread, expect: pipe.ExpectBytes) -> None:
    barrier = barrier_pointer(thread.cta, expect.channel, "full", thread[expect.slot])
    with only_if(elect()):
        nvvm.mbarrier_arrive_expect_tx(None, barrier, constant(expect.size).ssa)


@lowers(pipe.Fence)
def _fence(thread: Thread, fence: pipe.Fence) -> None:
    if fence.kind == "async_proxy":
        nvvm.fence_proxy(nvvm.ProxyKind.async_shared, space=nvvm.SharedSpace.shared_cta)
    elif fence.kind == "tmem_after_sync":
        nvvm.tcgen05_fence(nvvm.Tcgen05FenceKind.AFTER_THREAD_SYNC)
    else:
        nvvm.tcgen05_wait(nvvm.Tcgen05WaitKind.STORE)
        nvvm.tcgen05_fence(nvvm.Tcgen05FenceKind.BEFORE_THREAD_SYNC)


@lowers(pipe.Turn)
def _turn(thread: Thread, turn: pipe.Turn) -> None:
    """Each warpgroup has a barrier, at which it waits and the one before it arrives."""
    own, last = thread.warp // WARPGROUP_WARPS, thread.warps // WARPGROUP_WARPS - 1
    threads = constant(2 * WARPGROUP_WARPS * WARP_LANES).ssa
    applies = {"start": own.eq(last), "end": own.eq(0)}.get(turn.action) or constant(True)
    with only_if(applies):
        if turn.action in ("take", "end"):
            nvvm.barrier(None, barrier_id=(own + turn.barrier).ssa, number_of_threads=threads)
        else:
            nvvm.barrier_arrive(threads, barrier_id=(select(own.eq(last), 0, own + 1) + turn.barrier).ssa)
