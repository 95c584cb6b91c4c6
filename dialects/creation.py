"""Where new ops go, and which step of the schedule they belong to."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from mlir import ir

from .attributes import get_attribute, to_attribute

STEP = "step"
_current_step: ContextVar[str | None] = ContextVar("step", default=None)


def step_of(op: ir.Operation) -> str | None:
    """An op with no step is cheap and pure: every role that needs it computes it again."""
    step: str | None = get_attribute(op, STEP)
    return step


@contextmanager
def in_step(step: str | None) -> Iterator[None]:
    token = _current_step.set(step)
    try:
        yield
    finally:
        _current_step.reset(token)


@contextmanager
def before(op: ir.Operation) -> Iterator[None]:
    """Insert before `op`, with its location and step."""
    with ir.InsertionPoint(op), op.location, in_step(step_of(op)):
        yield


@contextmanager
def after(op: ir.Operation) -> Iterator[None]:
    with ir.InsertionPoint.after(op), op.location, in_step(step_of(op)):
        yield


@contextmanager
def inside(block: ir.Block) -> Iterator[None]:
    """Append to `block`. Its ops need no step: they go wherever their parent goes."""
    with ir.InsertionPoint(block), in_step(None):
        yield


def unwrap(operand: Any) -> ir.Value:
    return operand if isinstance(operand, ir.Value) else operand.ssa


def create(
    name: str,
    operands: Sequence[Any] = (),
    results: Sequence[ir.Type] = (),
    attributes: Mapping[str, Any] | None = None,
    regions: int = 0,
) -> ir.Operation:
    """Create any op at the current place. Attributes may be Python data; None leaves one out."""
    given = {STEP: _current_step.get(), **(attributes or {})}
    converted = {key: to_attribute(item) for key, item in given.items() if item is not None}
    values = [unwrap(operand) for operand in operands]
    return ir.Operation.create(name, list(results), values, converted, regions=regions).operation
