"""Runs the IR that a planning warp would, on NumPy arrays: many work items and key tiles at once.

A value has the axes [work item, key tile, row, column], any of which may be broadcast.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from mlir import ir

from attnc.dialects import tile
from attnc.dialects.attributes import get_attribute
from attnc.dialects.types import element_of, is_float, shape_of
from attnc.dialects.values import constant_of
from attnc.errors import CompileError
from attnc.passes.rewrite import producers
from attnc.runtime.formulas import compile_formulas

Function = Callable[..., Any]


def _unsigned(function: Function) -> Function:
    return lambda *values: function(*(value.view(f"u{value.itemsize}") for value in values))


_FUNCTIONS: dict[str, Function] = {
    **{f"arith.{name}{kind}": function for kind in "if" for name, function in
       (("add", np.add), ("sub", np.subtract), ("mul", np.multiply))},
    **{f"arith.{name}i": getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor")},
    **{f"arith.{name}": np.asarray for name in ("extsi", "trunci", "extf", "truncf", "sitofp", "fptosi")},
    **{f"arith.{name}": _unsigned(np.asarray) for name in ("extui", "uitofp")},
    **{f"math.{name}": getattr(np, name) for name in ("exp", "exp2", "log", "log2", "tanh", "sqrt")},
    **{f"math.{name}": getattr(np, name) for name in ("sin", "cos", "floor", "ceil")},
    **dict.fromkeys(("arith.minsi", "arith.minimumf"), np.minimum),
    **dict.fromkeys(("arith.maxsi", "arith.maximumf"), np.maximum),
    **dict.fromkeys(("math.absi", "math.absf"), np.abs),
    "arith.divf": np.divide,
    "arith.divui": _unsigned(np.floor_divide),
    "arith.floordivsi": np.floor_divide,
    "arith.negf": np.negative,
    "arith.remui": _unsigned(np.mod),
    "arith.select": np.where,
    "arith.shli": np.left_shift,
    "arith.shrsi": np.right_shift,
    "arith.shrui": _unsigned(np.right_shift),
    "math.powf": np.power,
    "math.roundeven": np.rint,
    "math.rsqrt": lambda x: 1 / np.sqrt(x),
    tile.Broadcast.op_name: np.asarray,
    **dict.fromkeys((tile.Bounded.op_name, tile.Classed.op_name), lambda source, *hints: source),
}  # fmt: skip
_ORDERS = (np.less, np.less_equal, np.greater, np.greater_equal)
# By MLIR's numbers for the predicates.
_PREDICATES: dict[str, dict[int, Function]] = {
    "arith.cmpi": dict(enumerate([np.equal, np.not_equal, *_ORDERS, *map(_unsigned, _ORDERS)])),
    "arith.cmpf": {1: np.equal, **dict(zip((4, 5, 2, 3), _ORDERS)), 13: np.not_equal},
}


class Interpreter:
    def __init__(self, names: Mapping[str, int], read: Callable[[str], Any]) -> None:
        """`names` has fields such as "key.length", and what formulas read. `read` gives an array by name."""
        self._names, self._read = names, read

    def formula(self, text: str) -> Any:
        return compile_formulas([text])(self._names)[0]

    def run(self, roots: list[ir.Value], given: Mapping[ir.Value, Any]) -> list[Any]:
        values = {value: _typed(numbers, value) for value, numbers in given.items()}
        with np.errstate(all="ignore"):
            for op in producers(roots, stop=values.__contains__):
                values[op.result] = _typed(self._apply(op, [values[each] for each in op.operands]), op.result)
        return [values[root] for root in roots]

    def _apply(self, op: ir.Operation, operands: list[Any]) -> Any:
        if op.name == "arith.constant":
            return constant_of(op.result)
        if function := _PREDICATES.get(op.name, {}).get(get_attribute(op, "predicate")):
            return function(*operands)
        if op.name in _FUNCTIONS:
            return _FUNCTIONS[op.name](*operands)
        if sequence := tile.Sequence.match(op):
            return self._names[f"{sequence.axis}.{sequence.field}"]
        if argument := tile.Argument.match(op):
            return self.formula(argument.formula)
        if iota := tile.Iota.match(op):  # of all the cluster's CTAs
            rows, columns = shape_of(op.result.type)
            rows *= iota.ctas
            return np.arange(rows * columns).reshape(rows, columns) // iota.repeat
        if (reduction := tile.Reduce.match(op)) and reduction.kind != "sum":
            return getattr(operands[0], reduction.kind)((-2, -1), keepdims=True)
        if lookup := tile.Lookup.match(op):
            array = self._read(lookup.array)
            wrapped = ((np.where(i < 0, i + size, i), size) for i, size in zip(operands, array.shape))
            return array[tuple(index.clip(0, size - 1) for index, size in wrapped)] if array.size else 0
        raise CompileError(f"the mask uses {op.name}, which only the kernel can run")


def _typed(numbers: Any, value: ir.Value) -> Any:
    element = element_of(value.type)
    dtype = "f4" if is_float(element) else "?" if element.width == 1 else f"i{element.width // 8}"
    return np.array(np.asarray(numbers).astype(dtype), ndmin=4, copy=None)
