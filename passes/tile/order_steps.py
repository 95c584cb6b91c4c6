"""Put each role's work on a key tile in the schedule's order.

Ensures: every op of a key loop has a step. One that had none opens the first step that needs it, so a
         role waits for data no earlier than it must. Lagging steps come last.
Rejects: an order in which a step needs the result of a later one.
"""

from __future__ import annotations

from mlir import ir

from attnc.dialects import pipe
from attnc.dialects.attributes import set_attribute
from attnc.dialects.control import ForLoop
from attnc.dialects.creation import STEP, step_of
from attnc.dialects.diagnostics import error_at
from attnc.dialects.steps import covers
from attnc.dialects.traversal import ancestor_in, users

from ..analysis.steps import Steps, streaming_loops
from ..registry import Kernel, register_pass
from ..rewrite import erase_dead_code


@register_pass("order-steps")
def order_steps(kernel: Kernel) -> None:
    erase_dead_code(kernel.module.operation)
    for loop in streaming_loops(kernel.module.operation):
        _order(loop, Steps(kernel.schedule))


def _readers(loop: ForLoop, op: ir.Operation) -> list[ir.Operation]:
    found = (ancestor_in(loop.body, user) for value in op.results for user in users(value))
    return [reader for reader in found if reader is not None and reader != loop.terminator]


def _order(loop: ForLoop, steps: Steps) -> None:
    scheduled = [op for op in loop.ops if step_of(op) is not None]
    adopted = [op for op in loop.ops if step_of(op) is None]
    for op in reversed(adopted):
        set_attribute(op, STEP, step_of(min(_readers(loop, op) or scheduled, key=steps.time)))
    for op in scheduled:
        for reader in _readers(loop, op):
            if steps.time(reader) < steps.time(op):
                raise error_at(
                    reader,
                    f"the step {step_of(reader)} runs before {step_of(op)}, whose result it needs",
                    "help: list it later in its role, or make it lag",
                )
    for op in sorted(loop.ops, key=steps.time):
        op.move_before(loop.terminator)
    # A tile to widen is read whole as soon as it arrives, so its wait must not precede another's widening.
    for op in adopted:
        if pipe.Receive.match(op) and covers("widen", step_of(op) or "") and (readers := _readers(loop, op)):
            op.move_before(next(each for each in loop.ops if each in readers))
