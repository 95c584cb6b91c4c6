"""Finding one's way around the IR. Lists are snapshots, so a caller may rewrite as it goes."""

from __future__ import annotations

from collections.abc import Iterator

from mlir import ir


def ops_in(block: ir.Block) -> list[ir.Operation]:
    return [op.operation for op in block.operations]


def blocks_of(op: ir.Operation) -> list[ir.Block]:
    return [block for region in op.regions for block in region.blocks]


def walk(root: ir.Operation) -> list[ir.Operation]:
    """Return `root` and everything in it, parents first."""
    found: list[ir.Operation] = []
    advance = ir.WalkResult.ADVANCE

    def visit(op: ir.Operation) -> ir.WalkResult:
        found.append(op)
        return advance

    root.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found


def definer(value: ir.Value) -> ir.Operation | None:
    return value.owner.operation if isinstance(value, ir.OpResult) else None


def users(value: ir.Value) -> list[ir.Operation]:
    return [use.owner.operation for use in value.uses]


def ancestors(op: ir.Operation | None) -> Iterator[ir.Operation]:
    """Yield `op`, its parent, and so on."""
    while op is not None:
        yield op
        op = op.parent


def ancestor_in(block: ir.Block, op: ir.Operation) -> ir.Operation | None:
    return next((outer for outer in ancestors(op) if outer.parent is not None and outer.block == block), None)


def is_inside(value: ir.Value, op: ir.Operation) -> bool:
    """Whether `value` is defined in one of `op`'s regions."""
    holder = value.owner.operation.parent if isinstance(value, ir.OpResult) else value.owner.owner.operation
    return op in ancestors(holder)


def inputs(op: ir.Operation) -> list[ir.Value]:
    """The op's operands, and the values from outside that its regions use."""
    if not len(op.regions):
        return list(op.operands)
    return [value for inner in walk(op) for value in inner.operands if not is_inside(value, op)]


def last_in(block: ir.Block) -> ir.Operation:
    return block.operations[len(block.operations) - 1].operation
