"""Recognize masks: conditions on position that make a softmax or a mix ignore a key.

Ensures: `select(c, x, -inf)` before a softmax, and `select(c, x, 0)` before a mix, are one attn.mask
         wherever c does not depend on the scores.
"""

from __future__ import annotations

import math

from mlir import ir

from attnc.dialects import attn
from attnc.dialects.creation import before
from attnc.dialects.traversal import definer
from attnc.dialects.values import Val, broadcast, constant_of, unbroadcast

from ..registry import Kernel, register_pass
from ..rewrite import erase_dead_code, producers


@register_pass("extract-masks")
def extract_masks(kernel: Kernel) -> None:
    for softmax in kernel.find(attn.Softmax):
        _extract(softmax.op, ignored=-math.inf)
    for mix in kernel.find(attn.Mix):
        _extract(mix.op, ignored=0.0)
    erase_dead_code(kernel.module.operation)


def depends_on_scores(value: ir.Value) -> bool:
    return any(attn.Contract.match(op) for op in producers([value]))


def _extract(user: ir.Operation, ignored: float) -> None:
    scores, keep = user.operands[0], None
    with before(user):
        while (choice := definer(unbroadcast(scores))) is not None and choice.name == "arith.select":
            condition, if_true, if_false = choice.operands
            if depends_on_scores(condition) or ignored not in (constant_of(if_true), constant_of(if_false)):
                break
            kept_if_true = constant_of(if_false) == ignored
            scores, visible = (if_true, Val(condition)) if kept_if_true else (if_false, ~Val(condition))
            keep = visible if keep is None else keep & visible
        if keep is not None:
            operands = [broadcast(value, attn.SCORES_SHAPE) for value in (scores, keep)]
            user.operands[0] = attn.Mask.emit(user.operands[0].type, *operands).ssa
