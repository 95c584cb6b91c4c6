"""Named and cluster barriers, fences, and register reallocation."""

from __future__ import annotations

import numpy as np

from ..barriers import Rendezvous
from ..errors import IllegalInstruction, Race, RegisterBudget
from ..lanes import WARP_SIZE, Lanes, true_lanes
from ..machine import Warp
from ..operands import Binder, Run
from ..operations import Wait
from ..ordering import DONE, PROXY, join
from .load_store import SCOPES
from .mbarrier import initializations
from .registry import instruction, no_effect

_NAMED_BARRIERS = 16


@instruction("bar", "barrier")
def named_barrier(binder: Binder) -> Run:
    qualifiers = binder.qualifiers
    qualifiers.flag("cta")
    qualifiers.flag("aligned")
    mode = qualifiers.need("sync", "arrive", "red")
    operands = list(binder.operands(3, 4) if mode == "red" else binder.operands(1 + (mode == "arrive"), 2))
    reduction, result, predicate, flip = None, np.zeros(0, np.intp), 0, 0
    if mode == "red":
        reduction = qualifiers.need("popc", "and", "or")
        qualifiers.need("u32", "pred")
        result, (predicate, flip) = binder.results(operands.pop(0)), binder.predicate(operands.pop())
    name, *count = (binder.value(text) for text in operands)
    binder.whole_warp()
    binder.signals = True

    def run(warp: Warp, lanes: Lanes) -> Wait | None:
        number = name.uniform(warp, lanes)
        meeting = _arrive(warp, number, count[0].uniform(warp, lanes) if count else None)
        if reduction:
            ayes = true_lanes(warp.rows[predicate]) ^ flip
            meeting.votes += [bool(ayes >> lane & 1) for lane in lanes.ids]
        warp.cta.settle(number)
        if mode == "arrive":
            return None

        def resume() -> None:
            join(warp.clock, meeting.clock)
            if reduction:
                votes = meeting.votes
                warp.write(
                    result, lanes, int({"popc": sum(votes), "and": all(votes), "or": any(votes)}[reduction])
                )

        def reason() -> str:
            expected = meeting.threads or warp.cta.running * WARP_SIZE
            return f"barrier {number}, at which {len(meeting.arrived) * WARP_SIZE} of {expected} threads are"

        return Wait(lambda: meeting.complete, reason, resume)

    return run


def _arrive(warp: Warp, number: int, threads: int | None) -> Rendezvous:
    cta = warp.cta
    if number >= _NAMED_BARRIERS:
        raise IllegalInstruction(f"there is no barrier {number}; a CTA has {_NAMED_BARRIERS}")
    if threads is not None and (threads == 0 or threads % WARP_SIZE):
        raise IllegalInstruction(f"a barrier counts whole warps, not {threads} threads")
    meeting = cta.named_barriers.get(number)
    if meeting is None:
        meeting = cta.named_barriers[number] = Rendezvous(warp.cluster.agents.clock(), threads)
    everyone = len(cta.warps) * WARP_SIZE
    if (meeting.threads or everyone) != (threads or everyone):
        raise IllegalInstruction(
            f"barrier {number} is in use for {meeting.threads or everyone} threads, not {threads or everyone}"
        )
    if warp.number in meeting.arrived:
        raise Race(f"this warp arrives at barrier {number} again before the barrier has opened")
    meeting.arrived.add(warp.number)
    join(meeting.clock, warp.clock)
    warp.advance_clock()
    return meeting


@instruction("bar.warp.sync")
def warp_barrier(binder: Binder) -> Run:
    binder.members = binder.value(*binder.operands(1))
    return no_effect


@instruction("barrier.cluster.arrive")
def cluster_arrive(binder: Binder) -> Run:
    releases = binder.qualifiers.take("release", "relaxed") != "relaxed"
    binder.qualifiers.flag("aligned")
    binder.whole_warp()
    binder.signals = True

    def run(warp: Warp, lanes: Lanes) -> None:
        cluster = warp.cluster
        if warp.cluster_rendezvous:
            raise IllegalInstruction("this warp arrives at the cluster barrier again without having waited")
        meeting = cluster.rendezvous = cluster.rendezvous or Rendezvous(cluster.agents.clock(), None)
        warp.cluster_rendezvous = meeting
        meeting.arrived.add(warp.agent.index)
        join(meeting.clock, warp.fences.send(releases=releases, across_ctas=len(cluster.ctas) > 1))
        warp.advance_clock()
        cluster.settle()

    return run


@instruction("barrier.cluster.wait")
def cluster_wait(binder: Binder) -> Run:
    binder.qualifiers.flag("acquire")
    binder.qualifiers.flag("aligned")
    binder.whole_warp()

    def run(warp: Warp, lanes: Lanes) -> Wait:
        meeting, warp.cluster_rendezvous = warp.cluster_rendezvous, None
        if meeting is None:
            raise IllegalInstruction("this warp waits at the cluster barrier without having arrived")
        return Wait(
            lambda: meeting.complete,
            lambda: f"the cluster barrier, at which {len(meeting.arrived)} warps have arrived",
            lambda: join(warp.clock, meeting.clock),
        )

    return run


@instruction("fence.proxy.async")
def proxy_fence(binder: Binder) -> Run:
    if binder.qualifiers.take("global", "shared::cta", "shared::cluster") == "global":
        return no_effect

    def run(warp: Warp, lanes: Lanes) -> None:
        join(warp.clock[PROXY], warp.clock[DONE])
        warp.advance_clock()

    return run


@instruction("fence", "membar")
def memory_fence(binder: Binder) -> Run:
    order = binder.qualifiers.take("sc", "acq_rel", "acquire", "release")
    across_ctas = binder.qualifiers.need(*SCOPES, "gl") != "cta"

    def run(warp: Warp, lanes: Lanes) -> None:
        if order != "release":
            warp.fences.acquire()
        if order != "acquire":
            warp.fences.release(across_ctas=across_ctas)
            idle = warp.cluster.idle_iterations
            warp.advance_clock()
            warp.cluster.idle_iterations = idle  # No other warp can see a fence, so its loop may be polling.

    return run


@instruction("fence.mbarrier_init")
def initialization_fence(binder: Binder) -> Run:
    binder.qualifiers.need("release")
    binder.qualifiers.need("cluster")
    return lambda warp, lanes: warp.fences.release_only(initializations(warp).agent)


@instruction("fence.proxy.tensormap::generic")
def tensor_map_fence(binder: Binder) -> Run:
    binder.qualifiers.need("acquire", "release")
    binder.qualifiers.need(*SCOPES)
    return no_effect


@instruction("griddepcontrol.wait")
def await_launch(binder: Binder) -> Run:
    def run(warp: Warp, lanes: Lanes) -> None:
        warp.clock[DONE, warp.cluster.overlapped_launch.index] = 1
        warp.grid.traffic.has_waited = True

    return run


@instruction("griddepcontrol.launch_dependents", "nanosleep.u32")
def hint(binder: Binder) -> Run:
    return no_effect


@instruction("trap")
def trap(binder: Binder) -> Run:
    def run(warp: Warp, lanes: Lanes) -> None:
        raise IllegalInstruction("the kernel trapped")

    return run


@instruction("setmaxnreg")
def set_register_count(binder: Binder) -> Run:
    grows = binder.qualifiers.need("inc", "dec") == "inc"
    binder.sync_aligned()
    binder.qualifiers.need("u32")
    count = binder.constant(*binder.operands(1))
    if not 24 <= count <= 256 or count % 8:
        raise RegisterBudget(f"a register count is a multiple of 8 from 24 to 256, not {count}")

    def run(warp: Warp, lanes: Lanes) -> Wait:
        cta, needed = warp.cta, count - warp.registers
        if warp.registers_known and needed and (needed > 0) != grows:
            raise RegisterBudget(
                f"this cannot {'raise' if grows else 'lower'} {warp.registers} registers to {count}"
            )

        def take() -> None:
            cta.spare_registers -= needed
            warp.registers, warp.registers_known = count, True

        def reason() -> str:
            return (
                f"{needed * WARP_SIZE} more registers, with {cta.spare_registers * WARP_SIZE} free; "
                f"the CTA has {warp.grid.registers} for each of its {len(cta.warps) * WARP_SIZE} threads"
            )

        return Wait(lambda: cta.spare_registers >= needed, reason, take, fault=RegisterBudget)

    return run
