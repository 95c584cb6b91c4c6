"""Interval arithmetic, emitted as scalar code: bounds on every element of a tile, known at run time."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from itertools import product
from typing import NamedTuple

from mlir import ir

from attnc.dialects import tile
from attnc.dialects.attributes import get_attribute
from attnc.dialects.control import ForLoop
from attnc.dialects.tile_map import EMPTY, FULL
from attnc.dialects.traversal import definer, is_inside
from attnc.dialects.types import i32, integer, is_float, is_tile, shape_of
from attnc.dialects.values import INTEGER_PREDICATES, Val, cannot_wrap, constant, constant_of, select

from ..rewrite import is_elementwise, producers, reapply, reapply_pointwise

# Every role computes the bounds, and compiling them takes most of a long mask's time. A boolean op costs 1.
BUDGET, ARITHMETIC_COST = 1200, 6


class Interval(NamedTuple):
    """For a boolean, `low` says that it must hold and `high` that it may."""

    low: Val
    high: Val

    @property
    def is_point(self) -> bool:
        return bool(self.low.ssa == self.high.ssa)

    def map(self, function: Callable[[Val], Val]) -> Interval:
        return Interval(function(self.low), function(self.high))


def point(value: Val) -> Interval:
    return Interval(value, value)


def limits(element: ir.Type) -> tuple[int, int]:
    return (0, 1) if element.width == 1 else (-(2 ** (element.width - 1)), 2 ** (element.width - 1) - 1)


def anything(element: ir.Type) -> Interval:
    return Interval(*(constant(bound, element) for bound in limits(element)))


def _choose(condition: Val, a: Interval, b: Interval) -> Interval:
    return Interval(select(condition, a.low, b.low), select(condition, a.high, b.high))


def _hull(values: list[Val]) -> Interval:
    if values[0].element == integer(1):
        return Interval(reduce(Val.__and__, values), reduce(Val.__or__, values))
    return Interval(reduce(Val.min, values), reduce(Val.max, values))


def _fits(bounds: Interval, element: ir.Type) -> Val:
    lowest, highest = limits(element)
    return (bounds.low >= lowest) & (bounds.high <= highest)


def _corners(op: ir.Operation, a: Interval, b: Interval, apply: Callable[[Val, Val], Val]) -> Interval:
    if op.name == "arith.addi":
        return Interval(apply(a.low, b.low), apply(a.high, b.high))
    if op.name == "arith.subi":
        return Interval(apply(a.low, b.high), apply(a.high, b.low))
    return _hull([apply(x, y) for x in a for y in (b[:1] if b.is_point else b)])


def _arithmetic(op: ir.Operation, a: Interval, b: Interval) -> Interval:
    if cannot_wrap(op):
        return _corners(op, a, b, lambda x, y: reapply(op, [x, y]))
    element, wide = a.low.element, integer(64)
    apply = {"arith.addi": Val.__add__, "arith.subi": Val.__sub__, "arith.muli": Val.__mul__}[op.name]
    exact = _corners(op, a, b, lambda x, y: apply(x.to(wide), y.to(wide)))
    safe = _fits(a, i32()) & _fits(b, i32()) if element == wide else _fits(exact, element)
    return _choose(safe, exact.map(lambda bound: bound.to(element)), anything(element))


def _monotonic(op: ir.Operation, a: Interval, b: Interval) -> Interval:
    return Interval(reapply(op, [a.low, b.low]), reapply(op, [a.high, b.high]))


def _quotient(op: ir.Operation, a: Interval, b: Interval) -> Interval | None:
    """Division or a right shift, by one amount."""
    if not b.is_point:
        return None
    rising = b.low >= 0 if op.name != "arith.divui" else a.low >= 0
    return _choose(rising, _monotonic(op, a, b), anything(a.low.element))


def _remainder(op: ir.Operation, a: Interval, b: Interval) -> Interval | None:
    return Interval(constant(0, b.high.element), b.high - 1) if (constant_of(b.high.ssa) or 0) > 0 else None


def _absolute(op: ir.Operation, a: Interval) -> Interval:
    element = a.low.element
    bounds = Interval(a.low.max(-a.high).max(0), a.high.max(-a.low))
    return _choose(a.low.ne(limits(element)[0]), bounds, anything(element))


def _comparison(op: ir.Operation, a: Interval, b: Interval) -> Interval | None:
    names = {code: name for name, code in INTEGER_PREDICATES.items()}
    predicate = names.get(get_attribute(op, "predicate"))
    if predicate is None:
        return None
    a, b = (x.map(lambda bound: bound.to(i32())) if x.low.element == integer(1) else x for x in (a, b))
    if predicate in ("eq", "ne"):
        must, may = (a.high <= b.low) & (b.high <= a.low), (a.low <= b.high) & (b.low <= a.high)
        return Interval(must, may) if predicate == "eq" else Interval(~may, ~must)
    near, far = reapply(op, [a.high, b.low]), reapply(op, [a.low, b.high])
    return Interval(near, far) if predicate in ("lt", "le") else Interval(far, near)


def _bitwise(op: ir.Operation, a: Interval, b: Interval) -> Interval | None:
    element = a.low.element
    if element != integer(1):
        if op.name != "arith.andi":
            return None
        below = _choose(b.low >= 0, Interval(constant(0, element), b.high), anything(element))
        bits = constant_of(b.low.ssa) if b.is_point else None
        if not bits or bits < 0 or bits & (bits + 1):
            return below
        # A remainder by a power of two rises with its operand, until that passes a multiple.
        return _choose((a.low | bits).eq(a.high | bits), _monotonic(op, a, b), below)
    if op.name == "arith.xori":
        return _hull([x ^ y for x in a for y in b])
    return _monotonic(op, a, b)


def _selection(op: ir.Operation, condition: Interval, a: Interval, b: Interval) -> Interval:
    return _choose(condition.low, a, _choose(condition.high, _hull([*a, *b]), b))


def _conversion(op: ir.Operation, a: Interval) -> Interval | None:
    if op.name == "arith.extui" and a.low.element != integer(1):
        return None
    bounds = a.map(lambda bound: reapply(op, [bound]))
    element = bounds.low.element
    return _choose(_fits(a, element), bounds, anything(element)) if op.name == "arith.trunci" else bounds


def _is_quotient(index: ir.Value) -> bool:
    spread = tile.Broadcast.defining(index)
    op = definer(spread.op.operands[0] if spread else index)
    return op is not None and RULES.get(op.name) is _quotient


def _read_by_blocks(op: ir.Operation, *indices: Interval) -> Interval | None:
    """A read such as `table[i // 128, j // 128]`, where a tile spans at most two entries on each axis."""
    divided = [_is_quotient(index) and not bounds.is_point for index, bounds in zip(op.operands, indices)]
    if sum(divided) != 2 or is_float(op.result.type):
        return None
    ends = [bounds if is_divided else bounds[:1] for bounds, is_divided in zip(indices, divided)]
    corners = _hull([reapply_pointwise(op, list(corner)) for corner in product(*ends)])
    all_read = constant(True)
    for (low, high), is_divided in zip(indices, divided):
        all_read &= high.eq(low) | (high - 1).eq(low) if is_divided else high.eq(low)
    return _choose(all_read, corners, anything(corners.low.element))


RULES: dict[str, Callable[..., Interval | None]] = {
    **dict.fromkeys(("arith.addi", "arith.subi", "arith.muli"), _arithmetic),
    **dict.fromkeys(("arith.minsi", "arith.maxsi"), _monotonic),
    **dict.fromkeys(("arith.divui", "arith.floordivsi", "arith.shrsi"), _quotient),
    **dict.fromkeys(("arith.andi", "arith.ori", "arith.xori"), _bitwise),
    **dict.fromkeys(("arith.extsi", "arith.extui", "arith.trunci"), _conversion),
    "arith.remui": _remainder,
    "arith.cmpi": _comparison,
    "arith.select": _selection,
    "math.absi": _absolute,
}


def is_transparent(op: ir.Operation) -> bool:
    """Whether bounds on the op's operands give bounds on its result."""
    shapes_only = op.name in (tile.Iota.op_name, tile.Broadcast.op_name)
    return shapes_only or (op.name in RULES and not is_float(op.result.type))


def conjuncts(condition: ir.Value) -> list[ir.Value]:
    """Return the conditions whose `and` this is, the shallowest first. Each alone can show a tile empty."""

    def is_term(value: ir.Value) -> bool:
        op = definer(value)
        return op is None or op.name != "arith.andi"

    parts = [condition, *(value for op in producers([condition], stop=is_term) for value in op.operands)]
    depths: dict[ir.Operation | None, int] = {}
    for op in producers([condition]):
        depths[op] = 1 + max((depths.get(definer(value), 0) for value in op.operands), default=0)
    return sorted(filter(is_term, dict.fromkeys(parts)), key=lambda term: depths.get(definer(term), 0))


def _cost(op: ir.Operation) -> int:
    if op.name == "arith.constant" or tile.Broadcast.match(op):
        return 0
    return 1 if Val(op.results[0]).element == integer(1) else ARITHMETIC_COST


class Bounds:
    """Bounds over the iterations `index` of `loop`, computed at the current place, outside its body.

    With no loop, they are over the elements of tiles whose scalars are all at hand.
    """

    def __init__(self, loop: ForLoop | None, index: Interval | None = None) -> None:
        self._loop = loop
        self._known: dict[ir.Value, Interval | None] = {loop.index: index} if loop else {}

    def of_mask(self, keep: ir.Value) -> Interval:
        """Past the budget, the costliest of the mask's conjuncts are taken to have any value."""

        def is_given(value: ir.Value) -> bool:
            return self._is_settled(value) or tile.Bounded.defining(value) is not None

        for classed in filter(None, map(tile.Classed.match, producers([keep], stop=is_given))):
            own, kinds = self.of_mask(classed.source), self.of(classed.kinds)
            is_full = kinds.low.eq(FULL) & kinds.high.eq(FULL)
            self._known[classed.value] = Interval(own.low | is_full, own.high & kinds.high.ne(EMPTY))
        if sum(map(_cost, producers([keep], stop=is_given))) > BUDGET:
            terms, spent = conjuncts(keep), 0
            while terms and (spent := spent + sum(map(_cost, producers(terms[:1], stop=is_given)))) <= BUDGET:
                del terms[0]
            self._known.update(dict.fromkeys(terms))
        return self.of(keep)

    def of(self, value: ir.Value) -> Interval:
        for op in producers([value], stop=self._is_settled):
            self._known.update(dict.fromkeys(op.results))
            if len(op.results) == 1:
                self._known[op.result] = self._derive(op)
        bounds = self._look_up(value)
        assert bounds is not None, "only floats have no bounds"
        return bounds

    def _is_settled(self, value: ir.Value) -> bool:
        varies = is_tile(value.type) or (self._loop is not None and is_inside(value, self._loop.op))
        return value in self._known or not varies

    def _look_up(self, value: ir.Value) -> Interval | None:
        if value not in self._known and self._is_settled(value):
            return point(Val(value))
        bounds = self._known.get(value)
        return bounds if bounds is not None or is_float(value.type) else anything(Val(value).element)

    def _derive(self, op: ir.Operation) -> Interval | None:
        result = Val(op.result)
        if op.name == "arith.constant":
            return point(constant(constant_of(op.result), result.type))
        if iota := tile.Iota.match(op):
            return Interval(constant(0), constant(max(shape_of(result.type)) * iota.ctas - 1) // iota.repeat)
        if bounded := tile.Bounded.match(op):
            return _widen(self.of(bounded.low).low, self.of(bounded.high).high, result.element)
        if not (tile.Lookup.match(op) or is_elementwise(op) or tile.Broadcast.match(op)):
            return None
        operands = [bounds for value in op.operands if (bounds := self._look_up(value)) is not None]
        if len(operands) < len(op.operands):
            return None
        if tile.Broadcast.match(op):
            return operands[0]
        if all(bounds.is_point for bounds in operands):
            return point(reapply_pointwise(op, [bounds.low for bounds in operands]))
        if tile.Lookup.match(op):
            return _read_by_blocks(op, *operands)
        return RULES[op.name](op, *operands) if is_transparent(op) else None


def _widen(low: Val, high: Val, element: ir.Type) -> Interval:
    """Undo the narrowing of tile.bounded's limits to i32."""
    if element == integer(1):
        return Interval(low > 0, high > 0)
    if element == i32():
        return Interval(low, high)
    (lowest, highest), widest = limits(i32()), anything(element)
    return Interval(
        select(low.eq(lowest), widest.low, low.to(element)),
        select(high.eq(highest), widest.high, high.to(element)),
    )
