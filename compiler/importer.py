"""A traced graph as a module of the attn dialect."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

from mlir import ir

from attnc.dialects import attn, tile
from attnc.dialects.attributes import set_attribute
from attnc.dialects.axes import EXTENTS, shape_over
from attnc.dialects.creation import create, inside
from attnc.dialects.types import f32, i32, is_float, scalar, tile_type
from attnc.dialects.values import Val, broadcast, compare, constant, elementwise, select

from . import graph
from .graph import Node, Problem
from .schedule import Schedule
from .targets import Target

MAIN_FUNCTION = "attention"


def _floor_divide(a: Val, b: Val) -> Val:
    if is_float(a.type):
        return (a / b).apply("math.floor")
    return elementwise("arith.floordivsi", [a, select(b.eq(0), 1, b)])  # LLVM may assume that no divisor is 0


def _shift(name: str, a: Val, count: Val) -> Val:
    """LLVM leaves a shift by the width or more undefined."""
    most = a.element.width - 1
    shifted = elementwise(name, [a, count.clamp(0, most)])
    return select(count > most, 0, shifted) if name == "arith.shli" else shifted


def _extreme(on_floats: str, on_integers: Callable[[Val, Val], Val]) -> Callable[[Val, Val], Val]:
    return lambda a, b: elementwise(on_floats, [a, b]) if is_float(a.type) else on_integers(a, b)


_POINTWISE: dict[str, Callable[..., Val]] = {
    "add": Val.__add__,
    "sub": Val.__sub__,
    "mul": Val.__mul__,
    "div": Val.__truediv__,
    "neg": Val.__neg__,
    "and": Val.__and__,
    "or": Val.__or__,
    "xor": Val.__xor__,
    "not": Val.__invert__,
    "where": select,
    "floordiv": _floor_divide,
    "mod": lambda a, b: a - _floor_divide(a, b) * b,
    "min": _extreme("arith.minimumf", Val.min),
    "max": _extreme("arith.maximumf", Val.max),
    "abs": lambda a: a.apply("math.absf" if is_float(a.type) else "math.absi"),
    "pow": lambda a, b: elementwise("math.powf", [a, b]),
    "round": lambda a: a.apply("math.roundeven"),
    "shl": lambda a, count: _shift("arith.shli", a, count),
    "shr": lambda a, count: _shift("arith.shrsi", a, count),
}


def import_problem(problem: Problem, target: Target, schedule: Schedule) -> ir.Module:
    module = ir.Module.create()
    facts = {"resident": problem.resident, "batch_invariant": problem.batch_invariant}
    set_attribute(module.operation, "attn.problem", facts)
    described: dict[str, Any] = {
        "query": problem.queries,
        "key": problem.keys,
        "target": target,
        "schedule": schedule,
    }
    for name, settings in described.items():
        set_attribute(module.operation, f"attn.{name}", dataclasses.asdict(settings))
    with inside(module.body), _location(problem.outputs[0].value):
        signature = {"sym_name": MAIN_FUNCTION, "function_type": ir.FunctionType.get([], [])}
        function = create("func.func", attributes=signature, regions=1)
        with inside(function.regions[0].blocks.append()):
            values = _import_graph(problem)
            for output in problem.outputs:
                shape = shape_over([EXTENTS[problem.resident]], output.value.columns)
                fields: dict[str, Any] = {**vars(output), "partials": output.partials or None}
                attn.Output.build(broadcast(values[fields.pop("value")], shape), **fields)
            create("func.return")
    return module


def _location(node: Node) -> ir.Location:
    """The file's name alone, so that a kernel does not depend on where it was compiled."""
    file, line = node.line
    return ir.Location.file(Path(file).name, line, 1) if file else ir.Location.unknown()


def _import_graph(problem: Problem) -> dict[Node, Val]:
    values: dict[Node, Val] = {}
    by_structure: dict[Hashable, Val] = {}
    for node in problem.nodes:
        args = [values[arg] for arg in node.args]
        structure = (
            node.op,
            node.dtype,
            node.shape,
            repr(sorted(node.attrs.items())),
            *(arg.ssa for arg in args),
        )
        if structure not in by_structure:
            with _location(node):
                by_structure[structure] = _import_node(problem, node, args)
        values[node] = by_structure[structure]
    return values


def _indices(args: list[Val]) -> list[Val]:
    return [x if x.element == i32() else x.clamp(-(2**31), 2**31 - 1).to(i32()) for x in args]


def _import_node(problem: Problem, node: Node, args: list[Val]) -> Val:
    element, attrs = scalar(node.dtype), node.attrs
    type_ = element if node.shape == (1, 1) else tile_type(node.shape, element)
    match node.op:
        case "constant":
            return constant(attrs["value"], element)
        case "scale":
            return tile.Argument.emit(f32(), formula="scale", positive=problem.positive_scale)
        case "operand":
            return attn.Operand.emit(type_, **attrs)
        case "lookup":
            return tile.lookup(attrs["array"], attrs["stored"], element, _indices(args))
        case "row":
            rows = shape_over([node.shape[0]])
            indices = (x if rows == (1, 1) else broadcast(x, rows) for x in _indices(args))
            return attn.Row.emit(type_, *indices, **attrs)
        case "slice":
            return tile.Slice.emit(type_, *args, **attrs)
        case "concat":
            return tile.concat(args) if len(args) > 1 else tile.Concat.emit(type_, *args)
        case "contract":
            return attn.Contract.emit(type_, *args, **attrs)
        case "mix":
            return attn.Mix.emit(type_, broadcast(args[0], attn.PAIRS), args[1], **attrs)
        case "reduce":
            source = args[0] if attrs["over"] == "column" else broadcast(args[0], attn.PAIRS)
            return attn.Reduce.emit(type_, source, **attrs)
        case "softmax":
            sink = [broadcast(arg, (graph.QUERIES, 1)) for arg in args[1:]]
            return attn.Softmax.emit(type_, broadcast(args[0], attn.PAIRS), constant(1.0), *sink)
        case "lse":
            return attn.Lse.emit(type_, *args)
        case "cast":
            return args[0].to(element)
        case name if name in attn.INDEX_SHAPES:
            return attn.Index.emit(type_, of=name)
        case name if name in graph.COMPARISONS:
            return compare(name, *(arg.to(i32()) if arg.element.width == 1 else arg for arg in args))
        case name if name in _POINTWISE:
            return _POINTWISE[name](*args)
    return args[0].apply(f"math.{node.op}")
