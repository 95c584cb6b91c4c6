"""Allocating tensor memory, for one CTA or for a pair.

In a pair, the ISA lets each of these instructions block until the peer executes it, but does not promise
that. So here they block, which finds hangs, and yet order nothing: each is checked as it is issued.
"""

from __future__ import annotations

import re

import numpy as np

from ..barriers import PairStep
from ..errors import IllegalInstruction, TensorMemoryFault
from ..lanes import Lanes
from ..machine import Cta, Warp
from ..operands import Binder, Run
from ..operations import Wait
from ..shared_memory import cells_at
from ..statements import Statement
from .mbarrier import SharedAddress
from .registry import instruction

_CTA_GROUP = re.compile(r"tcgen05\..*\.(cta_group::\d)")


def cta_group(binder: Binder) -> int:
    return int(binder.qualifiers.need("cta_group::1", "cta_group::2")[-1])


def check_one_cta_group(statements: list[Statement]) -> None:
    """The rule covers the whole kernel, whether or not a statement runs. TMA's qualifier is apart from it."""
    grouped = [(found[1], each) for each in statements if (found := _CTA_GROUP.match(each.opcode))]
    for group, statement in grouped:
        if group != grouped[0][0]:
            raise IllegalInstruction(
                f"a kernel's tcgen05 instructions must all have one cta_group, and this has {group} after "
                f"{grouped[0][0]}\n  in {grouped[0][1]}",
                statement,
            )


def group_ranks(warp: Warp, ctas: int) -> range:
    first = warp.cta.rank & ~(ctas - 1)
    if first + ctas > len(warp.cluster.ctas):
        raise IllegalInstruction("cta_group::2 needs a cluster with an even number of CTAs")
    return range(first, first + ctas)


def _join(warp: Warp, ctas: int, name: str, *operands: int) -> tuple[list[Cta], PairStep, bool]:
    """Return the CTAs that take part, their step, and whether this warp is the first at it."""
    cta, steps = warp.cta, warp.cluster.pair_steps
    group = [cta if rank == cta.rank else warp.peer(rank) for rank in group_ranks(warp, ctas)]
    key = (group[0].rank, name, cta.pair_steps_reached[name])
    cta.pair_steps_reached[name] += 1
    if key not in steps:
        steps[key] = PairStep(operands, warp.place(), complete=ctas == 1)
        return group, steps[key], True
    step = steps[key]
    if step.operands != operands:
        raise TensorMemoryFault(f"this has other operands than the peer CTA's {name}\n  by {step.first}")
    step.complete = True
    return group, step, False


def _for_peer(name: str) -> str:
    return f"its peer CTA to execute {name}"


def _column_count(value: int) -> int:
    if value not in (32, 64, 128, 256, 512):
        raise TensorMemoryFault(f"an allocation is a power of two from 32 to 512 columns, not {value}")
    return value


@instruction("tcgen05.alloc")
def allocate(binder: Binder) -> Run:
    ctas, name = cta_group(binder), "tcgen05.alloc"
    binder.sync_aligned()
    binder.qualifiers.need("b32")
    target, count_text = binder.operands(2)
    address = SharedAddress(binder, target, binder.qualifiers.take("shared::cta"), remote=False)
    count = binder.value(count_text)

    def run(warp: Warp, lanes: Lanes) -> Wait:
        tensor, columns = warp.cta.tensor, _column_count(count.uniform(warp, lanes))
        warp.grid.forms.add(f"{name}, cta_group::{ctas}")
        tensor.request(columns)
        cta, offset = address.at(warp, lanes.first)
        group, step, _ = _join(warp, ctas, name, offset, columns)

        def ready() -> bool:
            return step.complete and (step.column is not None or tensor.free_run(columns) is not None)

        def reason() -> str:
            return f"{columns} free columns of tensor memory" if step.complete else _for_peer(name)

        def resume() -> None:
            if step.column is None:
                for each in group:
                    step.column = each.tensor.allocate(columns, warp.place())
            cells = cells_at(np.array([offset]), 4)
            cta.shared.write(cells, warp.access(), warp.clock)
            cta.shared.put(cells, np.array([step.column], np.uint32).view(np.uint8))

        return Wait(ready, reason, resume)

    return run


@instruction("tcgen05.dealloc")
def deallocate(binder: Binder) -> Run:
    ctas, name = cta_group(binder), "tcgen05.dealloc"
    binder.sync_aligned()
    binder.qualifiers.need("b32")
    address, count = map(binder.value, binder.operands(2))

    def run(warp: Warp, lanes: Lanes) -> Wait:
        column, columns = address.uniform(warp, lanes), _column_count(count.uniform(warp, lanes))
        group, step, is_first = _join(warp, ctas, name, column, columns)
        # Either warp's instruction may be the one that frees the columns of both.
        for cta in group:
            if is_first:
                cta.tensor.free(column, columns, warp.access())
            cta.tensor.check_idle(column, columns, warp.clock)
        return Wait(lambda: step.complete, lambda: _for_peer(name))

    return run


@instruction("tcgen05.relinquish_alloc_permit")
def relinquish(binder: Binder) -> Run:
    ctas, name = cta_group(binder), "tcgen05.relinquish_alloc_permit"
    binder.sync_aligned()

    def run(warp: Warp, lanes: Lanes) -> Wait:
        warp.cta.tensor.may_allocate = False
        _, step, _ = _join(warp, ctas, name)
        return Wait(lambda: step.complete, lambda: _for_peer(name))

    return run
