"""Walk a role's blocks, lowering each op, with tiles carried through control flow as their registers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from mlir import ir

from attnc.dialects.creation import create, inside, step_of
from attnc.dialects.diagnostics import error_at
from attnc.dialects.traversal import ancestor_in, ops_in, users
from attnc.dialects.types import element_bits, i32, is_float, is_slot, is_tile
from attnc.dialects.warp import reconverge

from ..rewrite import is_elementwise, own_attributes
from . import (  # noqa: F401 (they register rules)
    gather,
    global_memory,
    halves,
    mma,
    picks,
    reductions,
    scatter,
    slot_copies,
    slots,
    swapped,
    synchronization,
    warp_mma,
)
from .elementwise import lower_elementwise
from .long_expressions import find_long_expressions, lower_long_expression
from .shared_columns import lower_shared_expression, shared_expression
from .thread import RULES, Fragment, Thread, never_unrolled, register_type


def lower_block(thread: Thread, block: ir.Block) -> None:
    step, ops = None, ops_in(block)
    long_expressions = find_long_expressions(ops)
    for op in ops:
        # Data is computed within its step, as the schedule says, and outside regions that may not run.
        if len(op.regions) or step_of(op) not in (None, step):
            _compute_deferred(thread, op)
            step = step_of(op)
        with op.location:
            if op.name == "scf.yield" and op.parent.name != "scf.if":
                # Without this, a branch on the lane can end in the loop's back edge, and ptxas takes the
                # whole loop for divergent: no uniform registers, and a guard on every shuffle.
                reconverge()
            if op not in long_expressions:
                _lower(thread, op)
            elif expression := long_expressions[op]:
                lower_long_expression(thread, expression)
            slots.finish_tmem_loads(thread)
    thread.deferred.clear()


def _compute_deferred(thread: Thread, op: ir.Operation) -> None:
    for value in thread.deferred:
        readers = (ancestor_in(op.block, user) for user in users(value))
        if any(not reader.is_before_in_block(op) for reader in readers if reader is not None):
            thread.elements(thread.tile(value))
            swapped.pin_if_held(thread, value)
            mma.pack_if_bytes(thread, value)
    thread.deferred.clear()


def _lower(thread: Thread, op: ir.Operation) -> None:
    if ops := shared_expression(op):
        lower_shared_expression(thread, ops)
    elif op.name in RULES:
        RULES[op.name](thread, op)
    elif is_elementwise(op):
        lower_elementwise(thread, op)
    elif op.name.startswith(("scf.", "llvm.", "nvvm.", "ub.")):
        _copy(thread, op)
    elif op.name != "gpu.yield":
        raise error_at(op, f"{op.name} must be lowered by an earlier pass")


def _copy(thread: Thread, op: ir.Operation) -> None:
    attributes = never_unrolled() if op.name == "scf.for" else own_attributes(op)
    operands = [part for value in op.operands for part in _flatten(thread, value)]
    copy = create(op.name, operands, _types(op.results), attributes, len(op.regions))
    for number, region in enumerate(op.regions):
        for block in region.blocks:
            new_block = copy.regions[number].blocks.append(*_types(block.arguments))
            with inside(new_block), thread.scope():
                _bind(thread, block.arguments, iter(new_block.arguments))
                lower_block(thread, block)
    _bind(thread, op.results, iter(copy.results))


def _travels_in_words(type_: ir.Type) -> bool:
    return element_bits(type_) in (8, 16) and is_float(type_)


def _flat_types(type_: ir.Type) -> list[ir.Type]:
    if not is_tile(type_):
        return [i32() if is_slot(type_) else type_]
    count = len(Fragment(type_, int).places)
    return (
        [i32()] * (count * element_bits(type_) // 32)
        if _travels_in_words(type_)
        else [register_type(type_)] * count
    )


def _types(values: Sequence[ir.Value]) -> list[ir.Type]:
    return [part for value in values for part in _flat_types(value.type)]


def _flatten(thread: Thread, value: ir.Value) -> list[ir.Value]:
    if not is_tile(value.type):
        return [thread.values[value]]
    fragment = thread.tile(value)
    return (
        thread.words(fragment, fragment.packing_order)
        if _travels_in_words(value.type)
        else thread.scalars(fragment)
    )


def _bind(thread: Thread, values: Sequence[ir.Value], parts: Iterator[ir.Value]) -> None:
    for value in values:
        own = [next(parts) for _ in _flat_types(value.type)]
        if not is_tile(value.type):
            thread.values[value] = own[0]
        else:
            (thread.define_packed if _travels_in_words(value.type) else thread.define)(value, own)
