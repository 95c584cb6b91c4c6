"""Upstream arith and math ops, written with Python's operators. Scalars and vectors broadcast."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mlir import ir

from .axes import joint_shape
from .creation import create, in_step, unwrap
from .layout import Shape
from .types import element_of, f32, i32, integer, is_float, is_tile, shape_of, tile_type

INTEGER_PREDICATES = {"eq": 0, "ne": 1, "lt": 2, "le": 3, "gt": 4, "ge": 5}
_FLOAT_PREDICATES = {"eq": 1, "gt": 2, "ge": 3, "lt": 4, "le": 5, "ne": 13}
BROADCAST = "tile.broadcast"


def constant(number: float, type_: ir.Type | None = None) -> Val:
    if type_ is None:
        type_ = integer(1) if isinstance(number, bool) else i32() if isinstance(number, int) else f32()
    if type_ == integer(1):
        number = bool(number)
    value = ir.FloatAttr.get(type_, number) if is_float(type_) else ir.IntegerAttr.get(type_, int(number))
    return Val(ir.Operation.create("arith.constant", [type_], attributes={"value": value}).result)


def unbroadcast(value: ir.Value) -> ir.Value:
    while isinstance(value, ir.OpResult) and value.owner.operation.name == BROADCAST:
        value = value.owner.operands[0]
    return value


def constant_of(value: ir.Value) -> Any:
    """Return the number that every element of `value` is known to equal, or None."""
    value = unbroadcast(value)
    if isinstance(value, ir.OpResult) and value.owner.operation.name == "arith.constant":
        return value.owner.attributes["value"].value
    return None


def broadcast(operand: Any, shape: Shape) -> Val:
    value = lift(operand).ssa
    if shape_of(value.type) == shape:
        return Val(value)
    with in_step(None):
        return Val(create(BROADCAST, [value], [tile_type(shape, element_of(value.type))]).result)


def undefined(element: ir.Type, shape: Shape) -> Val:
    """For a branch's result that nothing will read. Unlike a constant, it takes no instructions."""
    with in_step(None):
        return broadcast(create("ub.poison", results=[element]).result, shape)


def common_shape(values: Sequence[Val]) -> Shape:
    shapes = [value.shape for value in values]
    if any(min(shape) < 0 for shape in shapes) and (by_name := joint_shape(shapes)):
        return by_name
    rows, columns = (next((shape[axis] for shape in shapes if shape[axis] != 1), 1) for axis in (0, 1))
    return rows, columns


def lift(operand: Any, like: ir.Type | None = None) -> Val:
    return constant(operand, like) if isinstance(operand, int | float) else Val(unwrap(operand))


def lift_all(operands: Sequence[Any]) -> list[Val]:
    """Give Python numbers the element type of the first value among `operands`."""
    like = next((element_of(x.type) for x in operands if not isinstance(x, int | float)), None)
    return [lift(operand, like) for operand in operands]


def elementwise(
    name: str,
    operands: Sequence[Any],
    element: ir.Type | None = None,
    attributes: Mapping[str, Any] | None = None,
) -> Val:
    values = lift_all(operands)
    if element is None:
        element = values[-1].element
    if not any(is_tile(value.type) for value in values):
        lanes = next((v.type.shape for v in values if isinstance(v.type, ir.VectorType)), None)
        type_ = ir.VectorType.get(lanes, element) if lanes else element
        return Val(create(name, values, [type_], attributes).result)
    shape = common_shape(values)
    spread = [broadcast(value, shape) for value in values]
    return Val(create(name, spread, [tile_type(shape, element)], attributes).result)


def select(condition: Any, if_true: Any, if_false: Any) -> Val:
    return elementwise("arith.select", [lift(condition), *lift_all([if_true, if_false])])


def fma(a: Any, b: Any, c: Any) -> Val:
    return elementwise("math.fma", [a, b, c])


def advance(position: Val, distance: Any, op: str = "arith.addi") -> Val:
    """Add positions, which are known not to overflow."""
    if _is(distance, 0):
        return position
    no_wrap = ir.Attribute.parse("#arith.overflow<nsw>")
    return elementwise(op, [position, distance], attributes={"overflowFlags": no_wrap})


def cannot_wrap(op: ir.Operation) -> bool:
    return "overflowFlags" in op.attributes and "nsw" in str(op.attributes["overflowFlags"])


def compare(predicate: str, left: Any, right: Any) -> Val:
    a, b = lift_all([left, right])
    name, codes = (
        ("arith.cmpf", _FLOAT_PREDICATES) if is_float(a.type) else ("arith.cmpi", INTEGER_PREDICATES)
    )
    return elementwise(name, [a, b], integer(1), {"predicate": codes[predicate]})


def _is(operand: Any, number: int) -> bool:
    return isinstance(operand, int) and operand == number


class Val:
    """An SSA value with operators. Integers are signed, but `//` and `%` assume that none is negative."""

    __slots__ = ("ssa",)

    def __init__(self, value: ir.Value) -> None:
        self.ssa = value

    @property
    def type(self) -> ir.Type:
        return self.ssa.type

    @property
    def element(self) -> ir.Type:
        return element_of(self.ssa.type)

    @property
    def shape(self) -> Shape:
        return shape_of(self.ssa.type)

    def _binary(self, on_integers: str, on_floats: str, left: Any, right: Any) -> Val:
        return elementwise(f"arith.{on_floats if is_float(self.type) else on_integers}", [left, right])

    def __add__(self, other: Any) -> Val:
        return self if _is(other, 0) else self._binary("addi", "addf", self, other)

    __radd__ = __add__

    def __sub__(self, other: Any) -> Val:
        return self if _is(other, 0) else self._binary("subi", "subf", self, other)

    def __rsub__(self, other: Any) -> Val:
        return self._binary("subi", "subf", other, self)

    def __mul__(self, other: Any) -> Val:
        return self if _is(other, 1) else self._binary("muli", "mulf", self, other)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Val:
        return elementwise("arith.divf", [self, other])

    def __floordiv__(self, other: Any) -> Val:
        return self if _is(other, 1) else elementwise("arith.divui", [self, other])

    def __mod__(self, other: Any) -> Val:
        return constant(0, self.element) if _is(other, 1) else elementwise("arith.remui", [self, other])

    def __neg__(self) -> Val:
        return self.apply("arith.negf") if is_float(self.type) else 0 - self

    def __and__(self, other: Any) -> Val:
        return elementwise("arith.andi", [self, other])

    def __or__(self, other: Any) -> Val:
        return elementwise("arith.ori", [self, other])

    def __xor__(self, other: Any) -> Val:
        return self if _is(other, 0) else elementwise("arith.xori", [self, other])

    def __invert__(self) -> Val:
        return self ^ -1

    def __lshift__(self, other: Any) -> Val:
        return elementwise("arith.shli", [self, other])

    def __rshift__(self, other: Any) -> Val:
        return elementwise("arith.shrui", [self, other])

    def __lt__(self, other: Any) -> Val:
        return compare("lt", self, other)

    def __le__(self, other: Any) -> Val:
        return compare("le", self, other)

    def __gt__(self, other: Any) -> Val:
        return compare("gt", self, other)

    def __ge__(self, other: Any) -> Val:
        return compare("ge", self, other)

    def eq(self, other: Any) -> Val:
        return compare("eq", self, other)

    def ne(self, other: Any) -> Val:
        return compare("ne", self, other)

    def min(self, other: Any) -> Val:
        return self._binary("minsi", "minnumf", self, other)

    def max(self, other: Any) -> Val:
        return self._binary("maxsi", "maxnumf", self, other)

    def max_or_nan(self, other: Any) -> Val:
        return self._binary("maxsi", "maximumf", self, other)

    def clamp(self, low: Any, high: Any) -> Val:
        return self.max(low).min(high)

    def ceil_div(self, unit: Any) -> Val:
        return (self + (unit - 1)) // unit

    def apply(self, name: str) -> Val:
        return elementwise(name, [self])

    def bitcast(self, element: ir.Type) -> Val:
        return self if self.element == element else elementwise("arith.bitcast", [self], element)

    def to(self, element: ir.Type, *, unsigned: bool = False) -> Val:
        """Convert by value. Booleans count as 0 and 1."""
        source = self.element
        if source == element:
            return self
        if element == integer(1):
            return self.ne(0)
        unsigned = unsigned or source == integer(1)
        if is_float(source) and is_float(element):
            if source.width == element.width:
                return self.to(f32()).to(element)
            name = "extf" if source.width < element.width else "truncf"
        elif is_float(source):
            name = "fptosi"
        elif is_float(element):
            name = "uitofp" if unsigned else "sitofp"
        else:
            name = "trunci" if source.width > element.width else "extui" if unsigned else "extsi"
        return elementwise(f"arith.{name}", [self], element)
