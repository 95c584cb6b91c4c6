"""Reductions, as the layout dictates: first among a thread's registers, then across lanes and warps."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from mlir import ir
from mlir.dialects import llvm, nvvm

from attnc.dialects import tile, warp
from attnc.dialects.diagnostics import error_at
from attnc.dialects.layout import WARP_LANES, WORD_BYTES, Digit, Digits
from attnc.dialects.types import is_tile, shape_of
from attnc.dialects.values import Val, constant

from .slots import shared_pointer
from .thread import Element, Half, Thread, lowers

CHAINS = 4  # independent ones for each thread, to cover the four cycles that a result takes


@lowers(tile.Reduce)
def _reduce(thread: Thread, reduction: tile.Reduce) -> None:
    source, keeps_rows = thread.tile(reduction.source), is_tile(reduction.value.type)

    def is_reduced(digit: Digit) -> bool:
        return bool(digit.columns or (digit.rows and not keeps_rows))

    is_complete = shape_of(reduction.value.type)[1] == 1
    spans_warps = is_complete and any(map(is_reduced, source.layout.warps))
    if spans_warps and not thread.role.exchange:
        raise error_at(
            reduction.op, "cannot reduce this across warps", "help: give this step's role one warp"
        )
    rows: dict[int, list[Element]] = {}
    for place, element in zip(source.places, thread.elements(source), strict=True):
        rows.setdefault(place[0] * keeps_rows, []).append(element)
    if reduction.kind == "max" and reduction.source in thread.maxima:
        rows = {0: thread.maxima[reduction.source]}
    # A sum's bits depend on its chains, and entries that must agree give a thread different numbers of rows.
    chains = CHAINS // 2 if thread.cta.is_token_invariant else max(1, CHAINS // len(rows))
    totals = [_in_registers(thread, reduction.kind, row, chains) for row in rows.values()]

    distance, combine = 1, tile.COMBINE[reduction.kind]
    for digit in source.layout.lanes if is_complete else ():
        for bit in range(digit.size.bit_length() - 1) if is_reduced(digit) else ():
            totals = [combine(total, warp.from_partner(total, distance << bit)) for total in totals]
        distance *= digit.size
    if spans_warps:
        totals = _across_warps(thread, combine, totals, source.layout.warps)
    if keeps_rows:
        thread.define(reduction.value, [total.ssa for total in totals])
    else:
        thread.values[reduction.value] = totals[0].ssa


def meet(thread: Thread) -> None:
    """Wait for the role's other warps, before and after reading what they put in its exchange."""
    threads = constant(thread.warps * WARP_LANES).ssa
    nvvm.barrier(None, barrier_id=constant(thread.role.exchange["barrier"]).ssa, number_of_threads=threads)


def _across_warps(
    thread: Thread, combine: Callable[[Val, Val], Val], totals: list[Val], warps: Digits
) -> list[Val]:
    """Every warp that shares a row reads all its partial results in one order, so all get the same bits."""
    exchange = thread.role.exchange

    def address(number: int, owner: Val) -> ir.Value:
        word = (owner + number * thread.warps) * WARP_LANES + thread.cta.lane
        return shared_pointer(thread.cta, word * WORD_BYTES + exchange["offset"])

    sharers, weight = [constant(0)], 1
    for digit in warps:
        counts = range(digit.size) if digit.columns else [thread.warp // weight % digit.size]
        sharers = [sharer + count * weight for sharer in sharers for count in counts]
        weight *= digit.size
    for number, total in enumerate(totals):
        llvm.store(total.ssa, address(number, thread.warp))
    meet(thread)
    parts = [
        [Val(llvm.load(total.type, address(number, sharer))) for sharer in sharers]
        for number, total in enumerate(totals)
    ]
    meet(thread)
    return [reduce(combine, own) for own in parts]


def _in_registers(thread: Thread, kind: str, elements: list[Element], chains: int) -> Val:
    combine = tile.COMBINE[kind]
    packed = kind == "sum" and thread.cta.has("f32x2") and len(elements) % 2 == 0
    if packed:
        values = [Val(thread.pair(*elements[i : i + 2])) for i in range(0, len(elements), 2)]
    else:
        values = [Val(thread.scalar(element)) for element in elements]
    # Dealt two at a time, so that each pair and its chain can be one three-input instruction.
    totals = values[:chains]
    for number, value in enumerate(values[chains:]):
        chain = number // 2 % len(totals)
        totals[chain] = combine(totals[chain], value)
    total = reduce(combine, totals)
    return (
        reduce(combine, (Val(thread.scalar(Half(total.ssa, lane))) for lane in (0, 1))) if packed else total
    )
