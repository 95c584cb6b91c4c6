"""Computes a long elementwise expression in a loop over a thread's registers.

Written out for each of 128 registers, an expression of 1,000 ops takes LLVM and ptxas minutes, and is far
larger than the instruction cache. Registers cannot be indexed, so each trip takes the first of a queue of
loop-carried values, and the others move up.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby

from mlir import ir

from attnc.dialects import tile
from attnc.dialects.attributes import set_attribute
from attnc.dialects.control import build_for, results_of
from attnc.dialects.creation import step_of
from attnc.dialects.traversal import ancestors, definer, users
from attnc.dialects.types import element_of, is_float, is_tile, shape_of
from attnc.dialects.values import Val, constant

from ..rewrite import is_elementwise, producers
from .elementwise import Function, spread
from .global_memory import load_element
from .thread import Element, Fragment, Shifted, Thread, never_unrolled

LONGEST_WRITTEN_OUT = 96  # by `_length`
REGISTERS_PER_LOOP = 32


def _is_pointwise(op: ir.Operation) -> bool:
    """Row vectors are left out: a thread holds only a few rows, and computes them at once."""
    if not (is_elementwise(op) or tile.Broadcast.match(op) or tile.Lookup.match(op)):
        return False
    if not is_tile(op.result.type) or shape_of(op.result.type)[1] == 1:
        return False
    types = [element_of(value.type) for value in (op.result, *op.operands)]
    return not any(is_float(type_) and type_.width < 32 for type_ in types)  # those convert in pairs


def _length(op: ir.Operation) -> int:
    """An op on columns alone counts half as much, as the rows of a thread share it."""
    return 0 if tile.Broadcast.match(op) else 1 if shape_of(op.result.type)[0] == 1 else 2


def find_long_expressions(ops: Sequence[ir.Operation]) -> dict[ir.Operation, list[ir.Operation]]:
    """Map each long expression's last op to all its ops, and any other op that only those need to []."""
    if 2 * len(ops) <= LONGEST_WRITTEN_OUT:
        return {}
    stretch_of: dict[ir.Operation, int] = {}  # data never leaves its stretch of one step uncomputed
    stretch, step = 0, None
    for op in ops:
        if len(op.regions) or step_of(op) not in (None, step):
            stretch, step = stretch + 1, step_of(op)
        if _is_pointwise(op):
            stretch_of[op] = stretch

    def continues(op: ir.Operation, user: ir.Operation) -> bool:
        return user in stretch_of and (step_of(op) is None or stretch_of[op] == stretch_of[user])

    inner = {op for op in stretch_of if all(continues(op, user) for user in users(op.result))}
    long: dict[ir.Operation, list[ir.Operation]] = {}
    written_out: set[ir.Operation] = set()
    for last in (op for op in stretch_of if op not in inner):
        expression = [*producers(last.operands, stop=lambda value: definer(value) not in inner), last]
        if sum(map(_length, expression)) > LONGEST_WRITTEN_OUT:
            long[last] = expression
        else:
            written_out.update(expression)
    return {op: [] for each in long.values() for op in each if op not in written_out} | long


def lower_long_expression(thread: Thread, expression: list[ir.Operation]) -> None:
    result = Fragment(expression[-1].result.type, int)
    made = {op.result for op in expression}
    inputs = dict.fromkeys(value for op in expression for value in op.operands if value not in made)
    readers = {value: spread(thread, thread.tile(value), result) for value in inputs}
    elements: dict[int, ir.Value] = {}
    # A loop stays in one row, so that what depends only on the row needs no queue.
    by_place = sorted(range(len(result.places)), key=result.places.__getitem__)
    for _, row in groupby(by_place, key=lambda register: result.places[register][0]):
        registers = list(row)
        for start in range(0, len(registers), REGISTERS_PER_LOOP):
            some = registers[start : start + REGISTERS_PER_LOOP]
            given = {value: [read(register) for register in some] for value, read in readers.items()}
            elements.update(zip(some, _loop(thread, expression, given, len(some), result.run), strict=True))
    thread.define(expression[-1].result, [elements[register] for register in range(len(elements))])
    # This turns LLVM's vectorizers off for the function. They take minutes over a chain of 100 comparisons.
    function = next(op for op in ancestors(definer(elements[0])) if op.name == "llvm.func")
    set_attribute(function, "passthrough", ["noimplicitfloat"])


def _loop(
    thread: Thread, expression: list[ir.Operation], given: dict[ir.Value, list[Element]], count: int, run: int
) -> list[ir.Value]:
    formulas = {value: _formula(thread, elements, run) for value, elements in given.items()}
    queued = [value for value, formula in formulas.items() if formula is None]
    queues = [[thread.scalar(element) for element in given[value]] for value in queued]
    # The results take the places that an input of their type leaves free.
    element = element_of(expression[-1].result.type)
    home = next((number for number, queue in enumerate(queues) if queue[0].type == element), len(queues))
    if home == len(queues):
        queues.append([constant(0, element).ssa] * count)

    def trip(index: Val, *carried: Val) -> list[ir.Value]:
        moving = [[value.ssa for value in carried[at : at + count]] for at in range(0, len(carried), count)]
        values = {value: formula(index) for value, formula in formulas.items() if formula is not None}
        values.update((value, queue[0]) for value, queue in zip(queued, moving, strict=False))
        with thread.scope():
            for op in expression:
                values[op.result] = apply_pointwise(thread, op, [values[value] for value in op.operands])
        moving[home][0] = values[expression[-1].result]
        return [value for first, *others in moving for value in (*others, first)]

    loop = build_for(0, count, [value for queue in queues for value in queue], trip)
    for name, attribute in never_unrolled().items():
        set_attribute(loop, name, attribute)
    return [value.ssa for value in results_of(loop)[home * count : (home + 1) * count]]


def _formula(thread: Thread, elements: list[Element], run: int) -> Callable[[Val], ir.Value] | None:
    """Return how a trip gets its element with no queue, if they are all one, or are evenly spaced runs."""
    first = elements[0]
    if all(element == first for element in elements):
        fixed = thread.scalar(first)
        return lambda index: fixed
    if not all(isinstance(element, Shifted) and element.base == first.base for element in elements):
        return None
    offsets = [element.offset - first.offset for element in elements]
    stride = offsets[run] if run < len(offsets) else 0
    if offsets != [index // run * stride + index % run for index in range(len(offsets))]:
        return None
    start = Val(thread.scalar(first))
    return lambda index: (start + index // run * stride + index % run).ssa


def apply_pointwise(thread: Thread, op: ir.Operation, operands: list[ir.Value]) -> ir.Value:
    if tile.Broadcast.match(op):
        return operands[0]
    if lookup := tile.Lookup.match(op):
        return load_element(thread, lookup, operands)
    return Function(thread, op).on_values(operands)
