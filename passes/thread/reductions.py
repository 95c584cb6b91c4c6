"""Reductions, as the layout dictates: first among a thread's registers, then across lanes."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from ...dialects import tile, warp
from ...dialects.diagnostics import error_at
from ...dialects.layout import Digit
from ...dialects.types import is_tile, shape_of
from ...dialects.values import Val
from .thread import Element, Half, Thread, lowers

CHAINS = 4  # independent ones for each thread, to cover the four cycles that a result takes
_COMBINE: dict[str, Callable[[Val, Val], Val]] = {"sum": Val.__add__, "max": Val.max, "min": Val.min}


@lowers(tile.Reduce)
def _reduce(thread: Thread, reduction: tile.Reduce) -> None:
    source, keeps_rows = thread.tile(reduction.source), is_tile(reduction.value.type)

    def is_reduced(digit: Digit) -> bool:
        return bool(digit.columns or (digit.rows and not keeps_rows))

    if any(map(is_reduced, source.layout.warps)):
        raise error_at(reduction.op, "cannot reduce across warps", "help: give this step's role one warp")
    rows: dict[int, list[Element]] = {}
    for place, element in zip(source.places, thread.elements(source), strict=True):
        rows.setdefault(place[0] * keeps_rows, []).append(element)
    totals = [
        _in_registers(thread, reduction.kind, row, max(1, CHAINS // len(rows))) for row in rows.values()
    ]

    distance, combine = 1, _COMBINE[reduction.kind]
    for digit in source.layout.lanes if shape_of(reduction.value.type)[1] == 1 else ():
        for bit in range(digit.size.bit_length() - 1) if is_reduced(digit) else ():
            totals = [combine(total, warp.from_partner(total, distance << bit)) for total in totals]
        distance *= digit.size
    if keeps_rows:
        thread.define(reduction.value, [total.ssa for total in totals])
    else:
        thread.values[reduction.value] = totals[0].ssa


def _in_registers(thread: Thread, kind: str, elements: list[Element], chains: int) -> Val:
    combine = _COMBINE[kind]
    packed = kind == "sum" and thread.cta.packed_f32 and len(elements) % 2 == 0
    if packed:
        values = [Val(thread.pair(*elements[i : i + 2])) for i in range(0, len(elements), 2)]
    else:
        values = [Val(thread.scalar(element)) for element in elements]
    total = reduce(
        combine, (reduce(combine, values[chain::chains]) for chain in range(min(chains, len(values))))
    )
    return (
        reduce(combine, (Val(thread.scalar(Half(total.ssa, lane))) for lane in (0, 1))) if packed else total
    )
