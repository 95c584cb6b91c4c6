"""The `mbarrier` instructions."""

from __future__ import annotations

from collections import Counter

import numpy as np

from ..barriers import MBarrier
from ..errors import IllegalInstruction, OutOfBounds
from ..lanes import ALL_LANES, Lanes, lanes_of
from ..machine import Cta, Warp
from ..memory import SHARED_WINDOW, WINDOW_MASK
from ..operands import SINK, Binder, Run, Value
from ..operations import Stream, Wait
from ..ordering import DONE
from ..shared_memory import SHARED_BASE, cells_at
from ..undefined import NEVER_WRITTEN
from .registry import instruction

_BARRIER_BYTES = 8


class SharedAddress:
    """An operand that points into shared memory, by a shared address or, with no `space`, a generic one."""

    def __init__(self, binder: Binder, text: str, space: str | None, *, remote: bool = True) -> None:
        self.value = binder.address(text)
        self.generic = space is None
        self.remote = remote and space in (None, "shared::cluster")

    def resolve(self, warp: Warp, address: int) -> tuple[Cta, int]:
        if self.generic and address & WINDOW_MASK != SHARED_WINDOW:
            raise OutOfBounds(f"generic address {address:#x} is not in shared memory")
        return warp.shared_at(address & ALL_LANES, remote=self.remote)

    def at(self, warp: Warp, lane: int) -> tuple[Cta, int]:
        return self.resolve(warp, self.value.at(warp, lane))

    def barrier(self, warp: Warp, address: int) -> MBarrier:
        return warp.mbarrier(*self.resolve(warp, address))


def barrier_operand(binder: Binder, text: str, *, remote: bool) -> SharedAddress:
    """Only with `remote` may the instruction reach another CTA's mbarrier."""
    qualifiers = binder.qualifiers
    qualifiers.need("b64")
    qualifiers.take("release", "acquire", "relaxed")
    qualifiers.take("cta", "cluster")
    binder.signals = True
    space = qualifiers.take("shared", "shared::cta", "shared::cluster")
    return SharedAddress(binder, text, space, remote=remote)


def initializations(warp: Warp) -> Stream:
    """They are an agent apart from their warp, as `fence.mbarrier_init` releases nothing else."""
    remedy = "order the two warps with a barrier, and put fence.mbarrier_init before a .relaxed arrival"
    return warp.stream("mbarrier.init", remedy)


def _requests(warp: Warp, lanes: Lanes, address: SharedAddress, amount: Value) -> Counter[tuple[int, int]]:
    """How many lanes give each pair of an address and an amount."""
    return Counter(zip(address.value.each(warp, lanes), amount.each(warp, lanes), strict=True))


@instruction("mbarrier.init")
def initialize(binder: Binder) -> Run:
    target, count_text = binder.operands(2)
    address, count = barrier_operand(binder, target, remote=False), binder.value(count_text)

    def run(warp: Warp, lanes: Lanes) -> None:
        for pointer, arrivals in _requests(warp, lanes, address, count):
            cta, offset = address.resolve(warp, pointer)
            shared, cells = cta.shared, cells_at(np.array([offset]), _BARRIER_BYTES)
            access = initializations(warp).next_access(warp.place())
            shared.write(cells, access, warp.clock)
            warp.clock[DONE, access.agent.index] = access.tick
            # The object is opaque, so loading it gives nothing meaningful.
            shared.put(cells, np.array(0xFF), np.array(NEVER_WRITTEN))
            if offset not in shared.barriers:
                owner = f" of CTA {cta.rank}" if len(warp.cluster.ctas) > 1 else ""
                name = f"the mbarrier at shared byte {offset - SHARED_BASE}{owner}"
                checked = "phase_order" not in warp.grid.omissions
                shared.add_barrier(offset, MBarrier(name, warp.cluster.agents, check_phases=checked))
            shared.barriers[offset].initialize(arrivals, access)

    return run


@instruction("mbarrier.inval")
def invalidate(binder: Binder) -> Run:
    address = barrier_operand(binder, *binder.operands(1), remote=False)

    def run(warp: Warp, lanes: Lanes) -> None:
        for pointer in set(address.value.each(warp, lanes)):
            address.barrier(warp, pointer).destroy(warp.place())

    return run


@instruction("mbarrier.arrive")
def arrive(binder: Binder) -> Run:
    expects = binder.qualifiers.flag("expect_tx")
    state, target, *rest = binder.operands(2 + expects, 3)
    releases, amount = not binder.qualifiers.flag("relaxed"), binder.value(rest[0] if rest else "1")
    address = barrier_operand(binder, target, remote=state == SINK)
    token = None if state == SINK else binder.results(state, "b64")

    def run(warp: Warp, lanes: Lanes) -> None:
        requests = _requests(warp, lanes, address, amount)
        if token is not None:
            pointers = address.value.each(warp, lanes)
            phases = {pointer: address.barrier(warp, pointer).phase for pointer in set(pointers)}
            warp.write(token, lanes, np.array([phases[pointer] for pointer in pointers]))
        for (pointer, number), threads in requests.items():
            cta, offset = address.resolve(warp, pointer)
            barrier = warp.mbarrier(cta, offset)
            if expects:
                barrier.expect_bytes(number * threads)
            if cta is not warp.cta:
                barrier.remote_arrivals[warp.agent.index] = (warp.access(), barrier.tick)
            carried = warp.fences.send(releases=releases, across_ctas=cta is not warp.cta)
            barrier.arrive(threads if expects else number * threads, carried)
        warp.advance_clock()

    return run


@instruction("mbarrier.expect_tx")
def expect_bytes(binder: Binder) -> Run:
    target, count = binder.operands(2)
    address, amount = barrier_operand(binder, target, remote=True), binder.value(count)

    def run(warp: Warp, lanes: Lanes) -> None:
        for (pointer, nbytes), threads in _requests(warp, lanes, address, amount).items():
            address.barrier(warp, pointer).expect_bytes(nbytes * threads)

    return run


@instruction("mbarrier.try_wait", "mbarrier.test_wait")
def test(binder: Binder) -> Run:
    by_parity, acquires = binder.qualifiers.flag("parity"), not binder.qualifiers.flag("relaxed")
    target, source, phase_text, *_ = binder.operands(3, 4)
    address, phase = barrier_operand(binder, source, remote=False), binder.value(phase_text)
    result = int(binder.results(target, "pred")[0])

    def answer(warp: Warp, lanes: Lanes, barrier: MBarrier, parity: int) -> bool:
        passed = barrier.has_passed(parity)
        if passed:
            warp.fences.receive(barrier.observe(warp.access()), acquires=acquires)
            warp.failed_test = None
        warp.write(result, lanes, int(passed))
        return passed

    def run(warp: Warp, lanes: Lanes) -> Wait | None:
        requests = list(zip(address.value.each(warp, lanes), phase.each(warp, lanes), strict=True))
        distinct = dict.fromkeys(requests)
        failed = []
        for request in distinct:
            if by_parity and request[1] > 1:
                raise IllegalInstruction(f"a phase parity is 0 or 1, not {request[1]}")
            some = lanes
            if len(distinct) > 1:
                some = lanes_of(
                    sum(1 << n for n, own in zip(lanes.ids, requests, strict=True) if own == request)
                )
            barrier, parity = address.barrier(warp, request[0]), request[1] & 1
            if not answer(warp, some, barrier, parity):
                failed.append((some, barrier, parity))
        if not failed:
            return None
        # One failure may be a peek. The same failure twice in a row is a spin loop, which may as well sleep.
        some, barrier, parity = failed[0]
        failure = (warp.statement.index, barrier.agent.index, barrier.tick)
        if warp.failed_test != failure:
            warp.failed_test = failure
            return None
        return Wait(
            lambda: barrier.has_passed(parity),
            lambda: f"{barrier.name}: {barrier.state()}",
            lambda: answer(warp, some, barrier, parity),
            lambda: barrier.incoming,
        )

    return run
