"""Rewrites that many passes need."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from mlir import ir

from attnc.dialects import pipe, tile
from attnc.dialects.attributes import attributes_of
from attnc.dialects.creation import STEP, create, in_step, inside, unwrap
from attnc.dialects.declare import DECLARED_OPS
from attnc.dialects.diagnostics import error_at
from attnc.dialects.traversal import blocks_of, definer, inputs, ops_in, walk
from attnc.dialects.types import element_of
from attnc.dialects.values import Val, broadcast, common_shape, elementwise

ValueMap = dict[ir.Value, ir.Value]
TERMINATORS = ("scf.yield", "scf.condition", "gpu.yield", "func.return")
_PURE_PREFIXES = ("scf.", "nvvm.read.ptx.sreg.", "nvvm.vote.", "nvvm.shfl.", "llvm.intr.expect", "ub.poison")


def is_elementwise(op: ir.Operation) -> bool:
    return bool(op.name.startswith(("arith.", "math.")))


def has_own_effect(op: ir.Operation) -> bool:
    """Whether the op does more than compute its results, the ops in its regions aside."""
    if declared := DECLARED_OPS.get(op.name):
        return not declared.pure
    return not (is_elementwise(op) or op.name.startswith(_PURE_PREFIXES))


def erase_dead_code(root: ir.Operation) -> None:
    for block in blocks_of(root):
        for op in reversed(ops_in(block)):
            if _is_unused(op) and op.name not in TERMINATORS and not _has_effect(op):
                op.erase()
            elif len(op.regions):
                erase_dead_code(op)


def _is_unused(op: ir.Operation) -> bool:
    for value in op.results:
        for _ in value.uses:
            return False
    return True


def _has_effect(op: ir.Operation) -> bool:
    return has_own_effect(op) or any(
        _has_effect(inner.operation) for block in blocks_of(op) for inner in block.operations
    )


def clone(op: ir.Operation, mapping: ValueMap) -> ir.Operation:
    """Copy `op` to the current place, reading operands through `mapping` and adding its results there."""
    copy = op.clone().operation
    for inner in walk(copy):
        for position, value in enumerate(inner.operands):
            if value in mapping:
                inner.operands[position] = mapping[value]
    mapping.update(zip(op.results, copy.results, strict=True))
    return copy


def own_attributes(op: ir.Operation) -> dict[str, ir.Attribute]:
    return {name: item for name, item in attributes_of(op).items() if name != STEP}


def reapply(op: ir.Operation, operands: Sequence[Any]) -> Val:
    """Apply an elementwise op's function to other operands, of any shape."""
    return elementwise(op.name, operands, element_of(op.result.type), own_attributes(op))


def reapply_pointwise(op: ir.Operation, operands: list[Val]) -> Val:
    """Like `reapply`, for lookups too. Broadcasts are dropped, and remade where the shapes need them."""
    if tile.Broadcast.match(op):
        return operands[0]
    if lookup := tile.Lookup.match(op):
        return tile.lookup(lookup.array, lookup.stored, element_of(op.result.type), operands)
    if rescale := tile.Rescale.match(op):
        source, factor = operands
        return tile.Rescale.emit(
            source.type, source, broadcast(factor, (source.shape[0], 1)), rarely=rescale.rarely
        )
    if tile.Classed.match(op):
        source, kinds = (broadcast(each, common_shape(operands)) for each in operands)
        return tile.Classed.emit(source.type, source, kinds)
    if not is_elementwise(op):
        raise error_at(op, f"{op.name} does not work element by element")
    return reapply(op, operands)


def replace(op: ir.Operation, values: Sequence[Any]) -> None:
    for old, new in zip(op.results, values, strict=True):
        old.replace_all_uses_with(unwrap(new))
    op.erase()


def producers(
    roots: Iterable[ir.Value], stop: Callable[[ir.Value], bool] = lambda _: False
) -> list[ir.Operation]:
    """Return the ops that `roots` are computed by, in an order in which they could run."""
    ordered: dict[ir.Operation, None] = {}
    stack = [(value, False) for value in roots]
    while stack:
        value, ready = stack.pop()
        op = definer(value)
        if op is None or op in ordered or stop(value):
            continue
        if ready:
            ordered[op] = None
        else:
            stack += [(value, True), *((operand, False) for operand in reversed(inputs(op)))]
    return list(ordered)


def depends_on(value: ir.Value, source: ir.Value) -> bool:
    return value == source or any(source in inputs(op) for op in producers([value]))


@contextmanager
def new_function(
    name: str, grid: Sequence[str], warps: int, overlaps: bool = False, ctas_per_sm: int | None = None
) -> Iterator[None]:
    """Add a function that has one role, and insert into that. If it `overlaps`, it is launched early."""
    attributes = {
        "sym_name": name,
        "function_type": ir.FunctionType.get([], []),
        "grid": grid,
        "overlaps": overlaps or None,
        "ctas_per_sm": ctas_per_sm,
    }
    with in_step(None):
        function = create("func.func", attributes=attributes, regions=1)
    with inside(function.regions[0].blocks.append()):
        role = pipe.Role.build(name=name, first_warp=0, warps=warps)
        create("func.return")
    with inside(role.op.regions[0].blocks.append()):
        yield
        create("gpu.yield")
