"""Mbarriers, named barriers and fences."""

from __future__ import annotations

from typing import Any

from mlir.dialects import nvvm

from attnc.dialects import pipe
from attnc.dialects.control import only_if, while_loop
from attnc.dialects.layout import WARP_LANES, WARPGROUP_WARPS
from attnc.dialects.types import Slot, integer
from attnc.dialects.values import Val, constant, select
from attnc.dialects.warp import reconverge

from .gather import find_rows_ahead
from .slots import barrier_pointer, in_cta, whole_cluster, widen_ahead
from .thread import Cta, Thread, lowers

SUSPEND_NANOSECONDS = 10_000_000  # how long one try may sleep; an arrival wakes it


def elect(cta: Cta) -> Val:
    return Val(nvvm.elect_sync(integer(1))) if cta.has("elect") else cta.lane.eq(0)


def cta_group(ctas: int) -> Any:
    return nvvm.CTAGroupKind.CTA_2 if ctas > 1 else nvvm.CTAGroupKind.CTA_1


@lowers(pipe.Elect)
def _elect(thread: Thread, elected: pipe.Elect) -> None:
    thread.values[elected.value] = elect(thread.cta).ssa


@lowers(pipe.BarrierWait)
def _wait(thread: Thread, wait: pipe.BarrierWait) -> None:
    if wait.side == "empty":
        widen_ahead(thread, wait.slot)
        find_rows_ahead(thread, wait.slot)
    barrier = barrier_pointer(thread.cta, Slot.of(wait.slot.type).channel, wait.side, thread[wait.slot])
    parity = thread[wait.parity].ssa
    if not thread.cta.has("mbarrier.try_wait"):
        while_loop([], lambda: ~Val(nvvm.mbarrier_test_wait(integer(1), barrier, parity)), list)
    else:
        nvvm.mbarrier_try_wait_parity(barrier, parity, constant(SUSPEND_NANOSECONDS).ssa)


@lowers(pipe.BarrierArrive)
def _arrive(thread: Thread, arrive: pipe.BarrierArrive) -> None:
    cta = thread.cta
    barrier = barrier_pointer(cta, Slot.of(arrive.slot.type).channel, arrive.side, thread[arrive.slot])
    if arrive.after == "copies":
        nvvm.cp_async_mbarrier_arrive(barrier, noinc=True)
    elif arrive.after == "mma":
        with only_if(elect(cta)):
            ctas = whole_cluster(cta) if arrive.to == "all" else None
            nvvm.tcgen05_commit(barrier, multicast_mask=ctas, group=cta_group(cta.ctas))
    else:
        reconverge()  # one lane speaks for all, so all must have finished
        with only_if(cta.lane < cta.ctas if arrive.to == "all" else elect(cta)):
            if arrive.to != "own":
                barrier = in_cta(barrier, cta.lane if arrive.to == "all" else 0)
            nvvm.mbarrier_arrive(None, barrier)


@lowers(pipe.ExpectBytes)
def _expect(thread: Thread, expect: pipe.ExpectBytes) -> None:
    barrier = barrier_pointer(thread.cta, expect.channel, "full", thread[expect.slot])
    with only_if(elect(thread.cta)):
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
