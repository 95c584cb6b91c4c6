"""Spend as few multiplications on each score as possible.

Ensures: a chain of products and quotients by per-row values is one product; a factor that two terms share
         is applied to their sum; and a product by a positive scalar that feeds a softmax is that softmax's
         factor, which costs nothing inside the exponential.
"""

from __future__ import annotations

import math

from mlir import ir

from attnc.dialects import attn, tile
from attnc.dialects.creation import before
from attnc.dialects.traversal import definer, users, walk
from attnc.dialects.types import f32, shape_of
from attnc.dialects.values import Val, constant, constant_of, unbroadcast

from ..registry import Kernel, register_pass
from ..rewrite import erase_dead_code, own_attributes, reapply, replace
from .extract_masks import depends_on_scores


@register_pass("fold-scales")
def fold_scales(kernel: Kernel) -> None:
    for op in walk(kernel.module.operation):
        if op.name in ("arith.mulf", "arith.divf") and depends_on_scores(op.result):
            _merge(op)
        elif op.name in ("arith.addf", "arith.subf") and depends_on_scores(op.result):
            _factor(op)
    for softmax in kernel.find(attn.Softmax):
        _absorb(softmax)
    erase_dead_code(kernel.module.operation)


def _per_row(value: ir.Value) -> Val | None:
    source = unbroadcast(value)
    return Val(source) if shape_of(source.type)[1] == 1 else None


def _as_product(value: ir.Value) -> tuple[Val, Val] | None:
    """Split a product into its tile and its per-row factor."""
    op = definer(value)
    if op is not None and op.name == "arith.mulf":
        for scores, other in (list(op.operands), list(op.operands)[::-1]):
            if factor := _per_row(other):
                return Val(scores), factor
    return None


def _merge(op: ir.Operation) -> None:
    with before(op):
        if op.name == "arith.mulf":
            outer = _as_product(op.result)
        else:
            divisor = _per_row(op.operands[1])
            outer = (Val(op.operands[0]), constant(1.0) / divisor) if divisor else None
        if outer is None:
            return
        scores, factor = outer
        inner = _as_product(scores.ssa) if len(users(scores.ssa)) == 1 else None
        if inner:
            scores, factor = inner[0], inner[1] * factor
        product = scores * factor
    replace(op, [product])


def _factor(op: ir.Operation) -> None:
    """a * s + b * s is (a + b) * s, in which an MMA can do the addition.

    a * scale + n * t is (a + n * (t / scale)) * scale. Only for an integer n is that safe from overflow.
    """
    first, second = (_as_product(value) if len(users(value)) == 1 else None for value in op.operands)
    if not first or not second:
        return
    terms = [value.owner.operation for value in op.operands]
    with before(op):
        if _are_equal(first[1].ssa, second[1].ssa):
            product = reapply(op, [first[0], second[0]]) * first[1]
        elif tile.Argument.defining(first[1].ssa) and _is_positive(first[1].ssa) and _is_whole(second[0].ssa):
            product = reapply(op, [first[0], second[0] * (second[1] / first[1])]) * first[1]
        else:
            return
    replace(op, [product])
    for term in terms:  # or they would count as users of what they multiplied
        term.erase()


def _is_whole(value: ir.Value) -> bool:
    op = definer(unbroadcast(value))
    return op is not None and op.name == "arith.sitofp"


def _are_equal(a: ir.Value, b: ir.Value) -> bool:
    first, second = definer(a), definer(b)
    if a == b or first is None or second is None:
        return bool(a == b)
    alike = (first.name, a.type, own_attributes(first)) == (second.name, b.type, own_attributes(second))
    return (
        alike
        and len(first.operands) == len(second.operands)
        and all(map(_are_equal, first.operands, second.operands))
    )


def _is_positive(value: ir.Value) -> bool:
    if (number := constant_of(value)) is not None:
        return bool(0 < number < math.inf)
    if argument := tile.Argument.defining(value):
        return bool(argument.positive)
    op = definer(value)
    return op is not None and op.name in ("arith.mulf", "arith.divf") and all(map(_is_positive, op.operands))


def _absorb(softmax: attn.Softmax) -> None:
    reader = attn.Mask.defining(softmax.scores) or softmax
    product = _as_product(reader.scores)
    if product and product[1].type == f32() and _is_positive(product[1].ssa):
        reader.op.operands[0] = product[0].ssa
        with before(softmax.op):
            is_first = constant_of(softmax.factor) == 1
            softmax.op.operands[1] = (product[1] if is_first else Val(softmax.factor) * product[1]).ssa
