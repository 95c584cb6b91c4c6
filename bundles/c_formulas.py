"""Turns formulas into the table of nodes that c/launcher_formulas.c evaluates."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Iterable
from functools import reduce

from attnc.errors import CompileError
from attnc.runtime.formulas import parse
from attnc.runtime.plan import Formula
from attnc.runtime.signature import HAS_WORK, Number

LARGEST_RANK = 8  # ATTNC_MAX_RANK

_OPERATORS = {
    ast.Add: "ADD",
    ast.Sub: "SUBTRACT",
    ast.Mult: "MULTIPLY",
    ast.Div: "DIVIDE",
    ast.FloorDiv: "FLOOR_DIVIDE",
    ast.Mod: "MODULO",
    ast.And: "AND",
    ast.Or: "OR",
    ast.Eq: "EQUAL",
    ast.NotEq: "UNEQUAL",
    ast.Lt: "LESS",
    ast.LtE: "AT_MOST",
    ast.Gt: "GREATER",
    ast.GtE: "AT_LEAST",
}
_FUNCTIONS = {"min": "MIN", "max": "MAX", "cdiv": "CEILING_DIVIDE"}
_INTEGERS_ONLY = ("FLOOR_DIVIDE", "CEILING_DIVIDE", "MODULO")
_GIVE_INTEGERS = ("EQUAL", "UNEQUAL", "LESS", "AT_MOST", "GREATER", "AT_LEAST")
AXIS = re.compile(r"(\w+)_(size|stride)(\d+)")
_LIMB = 2**62  # larger constants are built from several


class Nodes:
    """The formulas of a bundle as one graph, in which equal parts are shared."""

    def __init__(self, real_names: Iterable[str]) -> None:
        self.names = ["workspace", "sm_count", "l2_bytes", HAS_WORK]  # as the launcher numbers them
        self._real_names = set(real_names)
        self._numbers: dict[str, int] = {}  # by each node's initializer
        self._reals: set[int] = set()  # the nodes whose values may be floats
        self._roots: dict[Formula, int] = {}

    @property
    def initializers(self) -> list[str]:
        return list(self._numbers)

    def add(self, formula: Formula) -> int:
        """Return the number of the node that has the value of `formula`."""
        if formula not in self._roots:
            self._roots[formula] = self._translate(parse(formula)[0])
        return self._roots[formula]

    def define(self, number: Number) -> int:
        """Like `add`, for the value of a name."""
        if (node := self.add(number.value)) in self._reals:
            self._real_names.add(number.name)
        return node

    def name(self, name: str) -> int:
        if name not in self.names:
            self.names.append(name)
        return self.names.index(name)

    def _node(self, op: str, *args: object, real: bool = False, rest: str = "") -> int:
        text = f"{{OP_{op}, {{{', '.join(map(str, args or (0,)))}}}, {rest or '0, 0'}}}"
        number = self._numbers.setdefault(text, len(self._numbers))
        if real:
            self._reals.add(number)
        return number

    def _binary(self, op: str, left: int, right: int) -> int:
        has_real = bool({left, right} & self._reals)
        if has_real and op in _INTEGERS_ONLY:
            raise CompileError("a launch plan rounds a quotient of floats, which C launchers cannot; use /")
        return self._node(op, left, right, real=op == "DIVIDE" or (has_real and op not in _GIVE_INTEGERS))

    def _constant(self, value: float) -> int:
        if isinstance(value, float):
            literal = value.hex() if math.isfinite(value) else "__builtin_inf()"
            return self._node("REAL", real=True, rest=f"0, {literal}")
        if value < _LIMB:
            return self._node("INTEGER", rest=f"{int(value)}LL, 0")
        high = self._binary(
            "MULTIPLY", self._constant(value // _LIMB), self._node("INTEGER", rest=f"{_LIMB}LL, 0")
        )
        return self._binary("ADD", high, self._constant(value % _LIMB))

    def _name(self, name: str) -> int:
        match = AXIS.fullmatch(name)
        if match is None:
            return self._node("NAME", self.name(name), real=name in self._real_names)
        array, part, axis = match.groups()
        return (
            self._node(part.upper(), self.name(array), axis)
            if int(axis) < LARGEST_RANK
            else self._constant(0)
        )

    def _translate(self, tree: ast.expr) -> int:
        match tree:
            case ast.Constant(int() | float() as value):
                return self._constant(value)
            case ast.Name(name):
                return self._name(name)
            case ast.UnaryOp(ast.USub(), operand):  # unlike a subtraction from 0, this keeps -0.0
                return self._binary("MULTIPLY", self._constant(-1), self._translate(operand))
            case ast.UnaryOp(ast.Not(), operand):
                return self._binary("EQUAL", self._translate(operand), self._constant(0))
            case ast.BinOp(left, op, right):
                return self._binary(_OPERATORS[type(op)], self._translate(left), self._translate(right))
            case ast.BoolOp(op, values):
                return self._chain(_OPERATORS[type(op)], [self._translate(value) for value in values])
            case ast.Call(ast.Name(function), args):
                return self._chain(_FUNCTIONS[function], [self._translate(arg) for arg in args])
            case ast.Compare(left, ops, rest):
                sides = [self._translate(side) for side in (left, *rest)]
                links = zip((_OPERATORS[type(op)] for op in ops), sides, sides[1:])
                return self._chain("AND", [self._binary(*link) for link in links])
            case ast.IfExp(test, body, orelse):
                condition, *sides = map(self._translate, (test, body, orelse))
                return self._node("IF", condition, *sides, real=not self._reals.isdisjoint(sides))
        raise AssertionError(f"formulas allow {ast.dump(tree)}, and C launchers do not")

    def _chain(self, op: str, numbers: list[int]) -> int:
        return reduce(lambda left, right: self._binary(op, left, right), numbers)
