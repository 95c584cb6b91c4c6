"""Dear functions of the column alone. Eight lanes hold each column of a product, and only one computes it."""

from __future__ import annotations

from functools import partial

from mlir import ir

from attnc.dialects import tile, warp
from attnc.dialects.layout import WARP_LANES, coordinates
from attnc.dialects.traversal import definer
from attnc.dialects.types import element_of, integer, is_float, is_tile, shape_of
from attnc.dialects.values import Val, lift

from ..rewrite import is_elementwise, producers
from .elementwise import LINEAR
from .long_expressions import apply_pointwise
from .thread import Bit, Element, Fragment, Thread

LEAST_COST = 4  # instructions, which a shuffle then replaces
LEAST_COLUMNS = 8  # of each 32, that a thread holds
_DEAR = (tile.Lookup.op_name, "arith.floordivsi", "arith.divui", "arith.remui")


def _is_integer_row(value: ir.Value) -> bool:
    return (
        is_tile(value.type)
        and shape_of(value.type)[0] == 1 < shape_of(value.type)[1]
        and not is_float(value.type)
    )


def _can_repeat(op: ir.Operation) -> bool:
    """A lane's column may be past the tile's last, so its reads must be confined."""
    if iota := tile.Iota.match(op):
        return bool(iota.repeat == iota.ctas == 1)
    if lookup := tile.Lookup.match(op):
        is_pointwise = not lookup.in_range
    else:
        is_pointwise = is_elementwise(op) or bool(tile.Broadcast.match(op))
    given = (x for x in op.operands if is_tile(x.type))
    return is_pointwise and all(_is_integer_row(x) and definer(x) is not None for x in given)


def _suits_lanes(fragment: Fragment) -> bool:
    """Whether each 32 columns from a thread's first are those of the whole warp."""
    reach = sum((digit.size - 1) * digit.columns for digit in fragment.layout.lanes)
    within = {column % WARP_LANES for _, column in fragment.places}
    has_copies = any(digit.holds_copies and digit.size > 1 for digit in fragment.layout.lanes)
    return has_copies and len(within) >= LEAST_COLUMNS and reach + max(within) < WARP_LANES


def shared_expression(op: ir.Operation) -> list[ir.Operation] | None:
    """Return the ops that each lane runs for one column in 32, if that is the cheaper way to lower `op`."""
    if len(op.results) != 1 or not _is_integer_row(op.result) or not _can_repeat(op):
        return None
    ops = producers([op.result], stop=lambda value: not _is_integer_row(value))
    costs = [LEAST_COST if each.name in _DEAR else 1 for each in ops if each.name not in LINEAR]
    is_one_read = len(costs) == 1 and any(map(tile.Lookup.match, ops))  # which its own rule shares
    is_dear = sum(costs) >= LEAST_COST and not is_one_read and any(map(tile.Iota.match, ops))
    return (
        ops
        if is_dear and all(map(_can_repeat, ops)) and _suits_lanes(Fragment(op.result.type, int))
        else None
    )


def lower_shared_expression(thread: Thread, ops: list[ir.Operation]) -> None:
    result = ops[-1].result
    fragment = Fragment(result.type, int)

    def own() -> Val:
        return lift(coordinates(fragment.layout.lanes, thread.cta.lane)[1])

    def in_lane(op: ir.Operation, first: int, values: dict[ir.Value, ir.Value]) -> ir.Value:
        if tile.Iota.match(op):
            return (thread.origin(fragment.layout)[1] - own() + thread.cta.lane + first).ssa
        return apply_pointwise(
            thread, op, [values[x] if x in values else thread.values[x] for x in op.operands]
        )

    def held(first: int) -> Val:
        values: dict[ir.Value, ir.Value] = {}
        for op in ops:
            values[op.result] = thread.once((op, "in lane", first), partial(in_lane, op, first, values))
        is_condition = element_of(result.type) == integer(1)
        return warp.ballot(Val(values[result])) >> own() if is_condition else Val(values[result])

    def compute(register: int) -> Element:
        column = fragment.places[register][1]
        within = column % WARP_LANES
        value = thread.once((result, "held", column - within), partial(held, column - within))
        if element_of(result.type) == integer(1):
            return Bit(value.ssa, within)
        return warp.from_lane(value, own() + within).ssa

    thread.defer(ops[-1], compute)
