"""Upstream scf control flow, built from Python functions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from mlir import ir

from .creation import create, inside
from .values import Val, constant, lift


def _fill(
    op: ir.Operation, region: int, types: Sequence[ir.Type], body: Callable[..., Sequence[Any]]
) -> None:
    block = op.regions[region].blocks.append(*types)
    with inside(block):
        create("scf.yield", [lift(value) for value in body(*map(Val, block.arguments))])


def results_of(op: ir.Operation) -> list[Val]:
    return [Val(value) for value in op.results]


def build_for(
    lower: Any, upper: Any, initial: Sequence[Any], body: Callable[..., Sequence[Any]], step: Any = 1
) -> ir.Operation:
    """`body(index, *carried)` returns the next carried values."""
    operands = [lift(operand) for operand in (lower, upper, step, *initial)]
    types = [operand.type for operand in operands[3:]]
    loop = create("scf.for", operands, types, regions=1)
    _fill(loop, 0, [operands[0].type, *types], body)
    return loop


def for_loop(
    lower: Any, upper: Any, initial: Sequence[Any], body: Callable[..., Sequence[Any]], step: Any = 1
) -> list[Val]:
    return results_of(build_for(lower, upper, initial, body, step))


def while_loop(
    initial: Sequence[Any], condition: Callable[..., Val], body: Callable[..., Sequence[Any]]
) -> list[Val]:
    operands = [lift(operand) for operand in initial]
    types = [operand.type for operand in operands]
    loop = create("scf.while", operands, types, regions=2)
    test = loop.regions[0].blocks.append(*types)
    with inside(test):
        create("scf.condition", [condition(*map(Val, test.arguments)), *test.arguments])
    _fill(loop, 1, types, body)
    return results_of(loop)


def if_else(condition: Any, then: Callable[[], Sequence[Any]], otherwise: Sequence[Any]) -> list[Val]:
    """Return what `then` computes if `condition` holds, else the existing values `otherwise`."""
    unchanged = [lift(value) for value in otherwise]
    branch = create("scf.if", [condition], [value.type for value in unchanged], regions=2)
    _fill(branch, 0, [], then)
    _fill(branch, 1, [], lambda: unchanged)
    return results_of(branch)


@contextmanager
def only_if(condition: Any) -> Iterator[None]:
    branch = create("scf.if", [condition], regions=2)
    with inside(branch.regions[0].blocks.append()):
        yield
        create("scf.yield")


def unlikely(condition: Val) -> Val:
    """Ask for the guarded code to be placed out of line."""
    return Val(create("llvm.intr.expect", [condition, constant(False)], [condition.type]).result)


class ForLoop:
    """A view of scf.for."""

    def __init__(self, op: ir.Operation) -> None:
        self.op = op
        self.lower, self.upper, self.stride, *self.initial = op.operands
        self.body = op.regions[0].blocks[0]
        self.index, *self.carried = self.body.arguments
        *self.ops, self.terminator = (child.operation for child in self.body.operations)

    @property
    def yielded(self) -> list[ir.Value]:
        return list(self.terminator.operands)
