"""A traced graph as a module of the attn dialect."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mlir import ir

from attnc.dialects import attn, tile
from attnc.dialects.attributes import set_attribute
from attnc.dialects.axes import EXTENTS, shape_over
from attnc.dialects.creation import create, inside
from attnc.dialects.tile_map import MARK
from attnc.dialects.types import f32, i32, is_float, scalar, tile_type
from attnc.dialects.values import Val, broadcast, compare, constant, constant_of, elementwise, select

from . import graph
from .graph import Node, Problem, Scatter, in_order, without_repeats
from .schedule import Schedule
from .targets import Target

MAIN_FUNCTION = "attention"


def _exponent_of(divisor: Val) -> int | None:
    """If it is a constant power of two. LLVM does not see that rounding down is then just a shift."""
    number = None if is_float(divisor.type) else constant_of(divisor.ssa)
    return number.bit_length() - 1 if number and number > 0 and number & (number - 1) == 0 else None


def _remainder(a: Val, b: Val) -> Val:
    bits = _exponent_of(b)
    return a - _floor_divide(a, b) * b if bits is None else a & (1 << bits) - 1


def _floor_divide(a: Val, b: Val) -> Val:
    if is_float(a.type):
        return (a / b).apply("math.floor")
    if (bits := _exponent_of(b)) is not None:
        return elementwise("arith.shrsi", [a, bits])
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
    "mod": _remainder,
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
    facts = {name: getattr(problem, name) for name in ("resident", "batch_invariant", "group_parts")}
    set_attribute(module.operation, "attn.problem", facts)
    described: dict[str, Any] = {
        "query": problem.queries,
        "key": problem.keys,
        "target": target,
        "schedule": schedule,
    }
    for name, settings in described.items():
        set_attribute(module.operation, f"attn.{name}", dataclasses.asdict(settings))
    with inside(module.body), _location(problem.roots[0]):
        signature = {"sym_name": MAIN_FUNCTION, "function_type": ir.FunctionType.get([], [])}
        function = create("func.func", attributes=signature, regions=1)
        with inside(function.regions[0].blocks.append()):
            maps_tiles = problem.maps_tiles and not (problem.queries.lists or problem.keys.lists)
            values = import_graph(
                problem.roots, problem.positive_scale, _fp8_types(target, schedule), maps_tiles
            )
            for output in problem.outputs:
                rows = output.value.shape[0] if output.adds else EXTENTS[problem.resident]
                shape = shape_over([rows], output.value.columns)
                fields: dict[str, Any] = {**vars(output), "partials": output.partials or None}
                attn.Output.build(broadcast(values[fields.pop("value")], shape), **fields)
            for scatter in problem.scatters:
                _import_scatter(scatter, values)
            create("func.return")
    return module


def _import_scatter(scatter: Scatter, values: dict[Node, Val]) -> None:
    shape = shape_over(scatter.value.shape) if scatter.by_rows else scatter.value.shape
    indices = (broadcast(index, shape) for index in _indices([values[node] for node in scatter.indices]))
    fields = {name: getattr(scatter, name) for name in ("array", "kind", "by_rows")}
    attn.Scatter.build(values[scatter.value], *indices, **fields)


def _location(node: Node) -> ir.Location:
    """The file's name alone, so that a kernel does not depend on where it was compiled."""
    file, line = node.line
    return ir.Location.file(Path(file).name, line, 1) if file else ir.Location.unknown()


def _fp8_types(target: Target, schedule: Schedule) -> dict[str, dict[str, str]]:
    """What a schedule's `fp8_mma` makes of each kind of product. With wgmma, the weights keep 16 bits."""
    widens = (schedule.mma or target.mma) == "wgmma"
    mix = {"rounded": "f16", "values_rounded": "e4m3"} if widens else {"rounded": "e4m3"}
    return {"contract": {"rounded": "e4m3"}, "mix": mix} if schedule.fp8_mma else {}


def import_graph(
    roots: Sequence[Node],
    positive_scale: bool = False,
    types: dict[str, dict[str, str]] | None = None,
    maps_tiles: bool = False,
) -> dict[Node, Val]:
    """Return the value of each root."""
    values: dict[Node, Val] = {}
    distinct = without_repeats(roots)
    for node in in_order(*distinct):
        typed = node
        if types and node.op in types and node.attrs["rounded"] != "e4m3":
            typed = dataclasses.replace(node, attrs={**node.attrs, **types[node.op]})
        with _location(node):
            values[node] = _import_node(typed, [values[arg] for arg in node.args], positive_scale)
            if maps_tiles and node.attrs.get(MARK):
                values[node] = attn.Mapped.emit(values[node].type, values[node])
    return {root: values[node] for root, node in zip(roots, distinct)}


def _indices(args: list[Val]) -> list[Val]:
    return [x if x.element == i32() else x.clamp(-(2**31), 2**31 - 1).to(i32()) for x in args]


def _import_node(node: Node, args: list[Val], positive_scale: bool) -> Val:
    element, attrs = scalar(node.dtype), node.attrs
    type_ = element if node.shape == (1, 1) else tile_type(node.shape, element)
    match node.op:
        case "constant":
            return constant(attrs["value"], element)
        case "scale":
            return tile.Argument.emit(f32(), formula="scale", positive=positive_scale)
        case "dropout_p":
            return tile.Argument.emit(f32(), formula="dropout_p")
        case "operand":
            return attn.Operand.emit(type_, **attrs)
        case "vector":
            return attn.Vector.emit(type_, **attrs)
        case "broadcast":
            return broadcast(args[0], node.shape)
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
