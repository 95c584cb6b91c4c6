"""Recognize masks: conditions on position that make a reduction ignore a pair.

Ensures: `select(c, x, -inf)` before a softmax or a maximum, and `select(c, x, 0)` before a mix, a sum or a
         scatter, are one attn.mask wherever c does not depend on the data.
"""

from __future__ import annotations

import math

from mlir import ir

from attnc.dialects import attn
from attnc.dialects.creation import before
from attnc.dialects.traversal import definer, walk
from attnc.dialects.types import shape_of
from attnc.dialects.values import Val, broadcast, constant_of, unbroadcast

from ..registry import Kernel, register_pass
from ..rewrite import erase_dead_code, producers


@register_pass("extract-masks")
def extract_masks(kernel: Kernel) -> None:
    masks: dict[tuple[ir.Value, float], ir.Value] = {}
    for op in walk(kernel.module.operation):
        if (ignored := _ignored_by(op)) is not None:
            key = op.operands[0], ignored
            op.operands[0] = masks[key] = masks.get(key) or _extract(op, ignored)
    erase_dead_code(kernel.module.operation)


def _ignored_by(op: ir.Operation) -> float | None:
    if (reduction := attn.Reduce.match(op)) and reduction.over != "column":
        return 0.0 if reduction.kind == "sum" else -math.inf
    if scatter := attn.Scatter.match(op):
        return 0.0 if shape_of(scatter.value.type) == attn.PAIRS else None
    return -math.inf if attn.Softmax.match(op) else 0.0 if attn.Mix.match(op) else None


def _depends_on_data(value: ir.Value) -> bool:
    return any(kind.match(op) for op in producers([value]) for kind in (attn.Operand, attn.Vector, attn.Row))


def _extract(user: ir.Operation, ignored: float) -> ir.Value:
    scores, keep = user.operands[0], None
    with before(user):
        while (choice := definer(unbroadcast(scores))) is not None and choice.name == "arith.select":
            condition, if_true, if_false = choice.operands
            if _depends_on_data(condition) or ignored not in (constant_of(if_true), constant_of(if_false)):
                break
            kept_if_true = constant_of(if_false) == ignored
            scores, visible = (if_true, Val(condition)) if kept_if_true else (if_false, ~Val(condition))
            keep = visible if keep is None else keep & visible
        if keep is None:
            return scores
        operands = [broadcast(value, attn.PAIRS) for value in (scores, keep)]
        return attn.Mask.emit(user.operands[0].type, *operands).ssa
