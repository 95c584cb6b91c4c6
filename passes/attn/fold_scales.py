"""Spend as few multiplications on each score as possible.

Ensures: a chain of products and quotients by per-row values is one product; a factor that two terms share
         is applied to their sum; and a product by a positive scalar that feeds a softmax is that softmax's
         factor, which costs nothing inside the exponential. Under e4m3 weights, so is the size of any
         factor by head.
"""

from __future__ import annotations

import math

from mlir import ir

from attnc.dialects import attn, tile
from attnc.dialects.axes import QUERIES
from attnc.dialects.creation import after, before
from attnc.dialects.traversal import definer, users, walk
from attnc.dialects.types import f32, shape_of
from attnc.dialects.values import Val, broadcast, constant, constant_of, select, unbroadcast

from ..registry import Kernel, register_pass
from ..rewrite import erase_dead_code, own_attributes, producers, reapply, replace

SMALLEST_FACTOR = 1e-30  # in place of 0, which would make NaN of a masked score


@register_pass("fold-scales")
def fold_scales(kernel: Kernel) -> None:
    for op in _made_from_scores(kernel.module.operation):
        if op.name in ("arith.mulf", "arith.divf"):
            _merge(op)
        elif op.name in ("arith.addf", "arith.subf"):
            _factor(op)
    for op in filter(_takes_factor, walk(kernel.module.operation)):
        _absorb(op)
    erase_dead_code(kernel.module.operation)


def _made_from_scores(root: ir.Operation) -> list[ir.Operation]:
    found: dict[ir.Operation, None] = {}
    for op in walk(root):
        if attn.Contract.match(op) or any(definer(value) in found for value in op.operands):
            found[op] = None
    return list(found)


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
    pending, seen = [(a, b)], set()
    while pending:
        a, b = pair = pending.pop()
        if a == b or pair in seen:
            continue
        seen.add(pair)
        first, second = definer(a), definer(b)
        if first is None or second is None or len(first.operands) != len(second.operands):
            return False
        if (first.name, a.type, own_attributes(first)) != (second.name, b.type, own_attributes(second)):
            return False
        pending += zip(first.operands, second.operands, strict=True)
    return True


def _is_positive(value: ir.Value) -> bool:
    def keeps_positive(op: ir.Operation) -> bool:
        if (number := constant_of(op.results[0])) is not None:
            return bool(0 < number < math.inf)
        if argument := tile.Argument.match(op):
            return bool(argument.positive)
        return op.name in ("arith.mulf", "arith.divf")

    return definer(value) is not None and all(map(keeps_positive, producers([value])))


def _absorb(op: ir.Operation) -> None:
    """A positive factor commutes with a softmax's exponential, and with a maximum."""
    mask = attn.Mask.defining(op.operands[0])
    reader, takers = (mask.op, users(mask.masked)) if mask else (op, [op])
    product = _as_product(reader.operands[0])
    if product and not _is_positive(product[1].ssa) and all(_feeds_e4m3(x, product[1]) for x in takers):
        with before(reader):
            product = _without_sign(*product)
    elif not (product and product[1].type == f32() and _is_positive(product[1].ssa)):
        return
    reader.operands[0], factor = product[0].ssa, product[1]
    for taker in takers:
        if softmax := attn.Softmax.match(taker):
            with before(taker):
                taker.operands[1] = (
                    factor if constant_of(softmax.factor) == 1 else Val(softmax.factor) * factor
                ).ssa
        else:
            with after(taker):
                scaled = (Val(taker.result) * factor).ssa
            taker.result.replace_all_uses_except(scaled, scaled.owner.operation)


def _feeds_e4m3(taker: ir.Operation, factor: Val) -> bool:
    """FP8 MMAs leave no time for a product at each score. The factor must be the same in every row tile."""
    mixes = (attn.Mix.match(user) for user in users(taker.result))
    varies = any(
        attn.Operand.match(op)
        or attn.Row.match(op)
        or ((index := attn.Index.match(op)) and index.of == "query")
        for op in producers([factor.ssa])
    )
    return not varies and any(mix and mix.rounded == "e4m3" for mix in mixes)


def _without_sign(scores: Val, factor: Val) -> tuple[Val, Val]:
    """Move a factor's sign to the scores, where it costs nothing unless it is negative."""
    sign = broadcast(select(factor < 0.0, -1.0, 1.0), (QUERIES, 1))
    signed = tile.Rescale.emit(scores.type, scores, sign, rarely=True)
    return signed, factor.apply("math.absf").max_or_nan(SMALLEST_FACTOR)


def _takes_factor(op: ir.Operation) -> bool:
    reduction = attn.Reduce.match(op)
    return bool(
        attn.Softmax.match(op) or (reduction and reduction.kind == "max" and reduction.over != "column")
    )
