"""Conditions as the bits of a word, one for each of 32 adjacent columns, which one instruction combines.

A thread has only seven predicates, and ptxas spills them under an `or` of several conditions. As words, terms
that compare a column with a limit, or are the same along a row or a column, cost almost nothing an element.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce

from mlir import ir

from attnc.dialects.traversal import users
from attnc.dialects.types import element_of, i32, integer
from attnc.dialects.values import Val, constant, select

from .inline_ptx import pin, with_bit
from .thread import WORD_BITS, Below, Bit, Element, Fragment, Thread

LEAST_BITS = 8  # of a word that a thread must use, for it to pay
_OPERATORS = {"arith.andi": operator.and_, "arith.ori": operator.or_, "arith.xori": operator.xor}

Span = tuple[tuple[int, Element], ...]  # each element, after the number of its bit
Compute = Callable[[int], Element]


def by_words(thread: Thread, op: ir.Operation, plainly: Compute) -> Compute:
    """Return what computes an op's registers. A plain `and` is better as a chain of comparisons."""
    if op.name not in _OPERATORS or element_of(op.result.type) != integer(1):
        return plainly
    places, operands = Fragment(op.result.type, int).places, [thread.tile(value) for value in op.operands]
    spans: dict[tuple[int, int], list[int]] = defaultdict(list)
    for register, (row, column) in enumerate(places):
        spans[row, column // WORD_BITS].append(register)
    if min(map(len, spans.values())) < LEAST_BITS:
        return plainly

    is_under_or = _is_under_or(op)

    def word_of(operand: Fragment, registers: list[int]) -> Val:
        return _word(thread, tuple((places[x][1] % WORD_BITS, thread.element(operand, x)) for x in registers))

    def compute(register: int) -> Element:
        kinds = {type(thread.element(operand, register)) for operand in operands}
        if not (op.name == "arith.ori" or Bit in kinds or (kinds == {Below} and is_under_or)):
            return plainly(register)
        row, column = places[register]
        span = row, column // WORD_BITS
        words = thread.once((op, span), lambda: [word_of(each, spans[span]).ssa for each in operands])
        word = thread.once((op.name, *words), lambda: _OPERATORS[op.name](*map(Val, words)).ssa)
        return Bit(word, column % WORD_BITS)

    return compute


def _is_under_or(op: ir.Operation) -> bool:
    above = [op]
    while above and not any(each.name == "arith.ori" for each in above):
        above = list(dict.fromkeys(x for each in above for x in users(each.result) if x.name in _OPERATORS))
    return bool(above)


def _word(thread: Thread, span: Span) -> Val:
    """Its other bits may be anything."""
    first = span[0][1]
    if isinstance(first, Bit) and all(element == Bit(first.word, number) for number, element in span):
        return Val(first.word)
    # Unless it is pinned, LLVM looks through it to each bit's own condition.
    return Val(thread.once(("word of", span), lambda: pin([_packed(thread, span).ssa])[0]))


def _packed(thread: Thread, span: Span) -> Val:
    (number, first), elements = span[0], [element for _, element in span]
    if all(element == first for element in elements):
        return select(Val(thread.scalar(first)), -1, 0)
    if all(isinstance(x, Below) and x.limit == first.limit for x in elements):
        if all(x.also is not None for x in elements):
            parts = (tuple((n, part(x)) for n, x in span) for part in (partial(replace, also=None), _also))
            return reduce(operator.and_, (_word(thread, each) for each in parts))
        if all(x == Below(first.offset + n - number, first.limit) for n, x in span):
            return _low_bits(Val(first.limit) + (number - first.offset))
        if all(x == Below(first.offset - n + number, first.limit) for n, x in span):
            return _low_bits(constant(first.offset + number + 1) - Val(first.limit)) ^ -1
    word = constant(0).ssa
    for number, element in span:
        word = with_bit(word, number, thread.scalar(element))
    return Val(word)


def _also(below: Below) -> Element:
    return below.also


def _low_bits(count: Val) -> Val:
    wide = integer(64)
    return ((constant(1, wide) << count.clamp(0, WORD_BITS).to(wide)) - 1).to(i32())
