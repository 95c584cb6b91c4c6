"""Ops that make each register from the same register of their operands."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial, reduce

from mlir import ir

from attnc.dialects import tile, warp
from attnc.dialects.attributes import get_attribute
from attnc.dialects.control import if_else
from attnc.dialects.diagnostics import error_at
from attnc.dialects.layout import TMEM_LANES, WARP_LANES
from attnc.dialects.types import element_bits, element_of, i32, integer, is_slot, is_tile, shape_of
from attnc.dialects.values import INTEGER_PREDICATES, Val, constant, constant_of, elementwise, fma, select

from ..rewrite import own_attributes, producers
from . import functions
from .condition_words import by_words
from .inline_ptx import any_thread, both, pin
from .narrow_floats import narrow_to_e4m3, widen
from .thread import Below, Element, Fragment, Half, Shifted, Thread, join, lowers, register_type

_PACKED = ("arith.addf", "arith.subf", "arith.mulf", "math.fma")
# For each ordering: whether its right operand is the lower one, and whether it holds on equality.
_ORDERS = {INTEGER_PREDICATES[name]: (name[0] == "g", name[1] == "e") for name in ("lt", "le", "gt", "ge")}
_CONVERSIONS = ("arith.truncf", "arith.extf")
FAR = 1 << 30  # more than any distance within a tile, with room to add some
# What these make of positions rises or falls along a row as the columns do.
LINEAR = (tile.Iota.op_name, tile.Broadcast.op_name, "arith.addi", "arith.subi", "arith.extsi")
_CONTRACTED = ("arith.addf", "arith.subf", "arith.mulf")


class Function:
    """An elementwise op, applied to registers."""

    def __init__(self, thread: Thread, op: ir.Operation) -> None:
        self.thread, self.name, self.location = thread, op.name, op.location
        self.attributes, self.element = own_attributes(op), register_type(op.result.type)
        self._operands, self._is_of_pairs = list(op.operands), 1 not in shape_of(op.result.type)
        self.predicate = get_attribute(op, "predicate")
        self.source = element_of(op.operands[0].type) if len(op.operands) else None
        self.is_fast = thread.reads_data(op) and self._is_of_pairs
        if self.name in _CONTRACTED:
            self.attributes["fastmath"] = ir.Attribute.parse("#arith.fastmath<contract>")

    def on_values(self, operands: Sequence[ir.Value]) -> ir.Value:
        with self.location:
            if self.name == "arith.divf" and self.is_fast:
                return (Val(operands[0]) * functions.reciprocal(Val(operands[1]))).ssa
            if self.name in functions.FUNCTIONS:
                return functions.FUNCTIONS[self.name](*map(Val, operands)).ssa
            if self.name == "arith.extf" and element_bits(self.source) <= 8:
                return widen(self.thread, operands[0], self.source, self.element).ssa
            if self.name == "arith.truncf" and self.element == integer(8):
                lanes = (self.thread.scalar(Half(operands[0], lane)) for lane in (0, 1))
                return narrow_to_e4m3(self.thread, *lanes)
            return elementwise(self.name, operands, self.element, self.attributes).ssa

    def on_elements(self, elements: Sequence[Element]) -> Element:
        """Equal operands give one result, so whatever is the same along a row or column is computed once."""
        if self.name == "arith.andi" and any(isinstance(element, Below) for element in elements):
            return self._both(*elements)
        if any(isinstance(element, Shifted) for element in elements) and self._is_linear:
            folded = self._on_positions([e if isinstance(e, Shifted) else Shifted(e, 0) for e in elements])
            if folded is not None:
                return folded
        if self.name in _CONVERSIONS and 8 in (element_bits(self.source), self.element.width):
            return Half(self.on_pairs(elements, elements), 0)  # bytes convert only in pairs
        return self.thread.once(
            (self, *elements), lambda: self.on_values([*map(self.thread.scalar, elements)])
        )

    def on_pairs(self, firsts: Sequence[Element], seconds: Sequence[Element]) -> ir.Value:
        def compute() -> ir.Value:
            return self.on_values([self.thread.pair(a, b) for a, b in zip(firsts, seconds, strict=True)])

        return self.thread.once((self, *firsts, *seconds), compute)

    @cached_property
    def _is_linear(self) -> bool:
        """Otherwise each column would have a base of its own, and nothing would be shared."""
        ops = producers(self._operands, stop=lambda value: shape_of(value.type)[1] == 1)
        return all(op.name in LINEAR for op in ops)

    def _on_positions(self, operands: list[Shifted]) -> Element | None:
        thread, (a, *others) = self.thread, operands
        bases = [operand.base for operand in operands]
        if self.name in ("arith.addi", "arith.subi"):
            sign = 1 if self.name == "arith.addi" else -1
            return Shifted(thread.scalar(self.on_elements(bases)), a.offset + sign * others[0].offset)
        if self.name == "arith.extsi":  # as where a position meets a table of int64
            return Shifted(thread.scalar(self.on_elements(bases)), a.offset)
        if self.name == "arith.sitofp" and a.offset:
            # An addition is four times as fast as a conversion, and as exact below 2^24.
            return thread.once((self, a), lambda: (Val(self.on_elements(bases)) + float(a.offset)).ssa)
        if self.name == "arith.cmpi" and self.predicate in _ORDERS:
            swapped, inclusive = _ORDERS[self.predicate]
            low, high = (others[0], a) if swapped else (a, others[0])
            gap = thread.once(("gap", low.base, high.base), lambda: self._gap(low.base, high.base))
            return Below(low.offset - high.offset - inclusive, gap)
        return None

    def _gap(self, low: Element, high: Element) -> ir.Value:
        start, end = (Val(self.thread.scalar(base)).to(integer(64)) for base in (low, high))
        if self.source == integer(64):  # the difference may not fit, but its size does
            sizes = (elementwise("arith.minui", [x, FAR]).to(i32()) for x in (end - start, start - end))
            return select(end >= start, next(sizes), -next(sizes)).ssa
        return (end - start).clamp(-FAR, FAR).to(i32()).ssa

    def _both(self, *conditions: Element) -> Below:
        (first, *others), thread = (x for x in conditions if isinstance(x, Below)), self.thread
        rest = [x.also if isinstance(x, Below) else thread.scalar(x) for x in conditions]
        limit = first.limit
        for other in others:
            key = (limit, other.limit, first.offset - other.offset)
            limit = thread.once(key, partial(_tighter, *key))
        if self._is_of_pairs and not others:  # or LLVM compares each with the 64 bits that it was cut from
            limit = thread.once(("pinned", limit), partial(pin, [limit]))[0]
        present = [x for x in rest if x is not None]
        return Below(first.offset, limit, reduce(both, present) if present else None)


def _tighter(limit: ir.Value, other: ir.Value, shift: int) -> ir.Value:
    return Val(limit).min(Val(other) + shift).ssa


def lower_elementwise(thread: Thread, op: ir.Operation) -> None:
    if op.name == "arith.constant":
        thread.values[op.result] = constant(constant_of(op.result), op.result.type).ssa
        return
    if op.name == "arith.bitcast" and op.result.type == op.operands[0].type:  # only gives it another step
        thread.values[op.result] = thread.values[op.operands[0]]
        return
    function = Function(thread, op)
    if not is_tile(op.result.type):
        thread.values[op.result] = function.on_values([thread.values[value] for value in op.operands])
        return
    operands = [thread.tile(value) for value in op.operands]
    converts = op.name in _CONVERSIONS
    has_packed_form = op.name in _PACKED and (thread.cta.has("f32x2") or element_bits(op.result.type) == 16)
    in_pairs = operands[0].has_pairs and (converts or has_packed_form)

    def compute(register: int) -> Element:
        if not in_pairs:
            return function.on_elements([thread.element(operand, register) for operand in operands])
        firsts, seconds = ([thread.element(x, r) for x in operands] for r in (register & ~1, register | 1))
        if firsts == seconds and not converts:
            return function.on_elements(firsts)
        if firsts == seconds and element_bits(function.source) == 8 and isinstance(own := firsts[0], Half):
            # Bytes convert in pairs, so its neighbour comes free.
            return Half(function.on_pairs([Half(own.pair, 0)], [Half(own.pair, 1)]), own.lane)
        return Half(function.on_pairs(firsts, seconds), register % 2)

    thread.defer(op, by_words(thread, op, compute))


@lowers(tile.Iota)
def _iota(thread: Thread, iota: tile.Iota) -> None:
    fragment, axis = Fragment(iota.value.type, int), int(shape_of(iota.value.type)[0] == 1)
    base = (
        thread.origin(fragment.layout)[axis]
        + (tile.cta_rank() * fragment.shape[axis] if iota.ctas > 1 else 0)
    ).ssa
    if iota.repeat == 1:
        thread.define(iota.value, [Shifted(base, place[axis]) for place in fragment.places])
        return
    # Registers that must hold one number get one value, so what is computed from it is computed once.
    run = math.gcd(iota.repeat, fragment.run) if axis else 1
    firsts = [place[axis] - place[axis] % run for place in fragment.places]
    numbers = {first: ((Val(base) + first) // iota.repeat).ssa for first in dict.fromkeys(firsts)}
    thread.define(iota.value, [numbers[first] for first in firsts])


@lowers(tile.Broadcast)
def _broadcast(thread: Thread, broadcast: tile.Broadcast) -> None:
    source = thread.tile(broadcast.source)
    thread.defer(broadcast.op, spread(thread, source, Fragment(broadcast.value.type, int)))


def spread(thread: Thread, source: Fragment, like: Fragment) -> Callable[[int], Element]:
    def compute(register: int) -> Element:
        (row, column), (rows, columns) = like.places[register], source.shape
        return thread.element(source, source.register_at[row * (rows > 1), column * (columns > 1)])

    return compute


@lowers(tile.Transpose)
def _transpose(thread: Thread, transpose: tile.Transpose) -> None:
    if is_slot(transpose.value.type):
        thread.values[transpose.value] = thread.values[transpose.source]
    else:
        thread.defer(transpose.op, partial(thread.element, thread.tile(transpose.source)))


@lowers(tile.Unpack)
def _unpack(thread: Thread, unpack: tile.Unpack) -> None:
    thread.values[unpack.value] = thread.values[unpack.source]


@lowers(tile.Slice)
def _slice(thread: Thread, piece: tile.Slice) -> None:
    if is_slot(piece.value.type):
        thread.values[piece.value] = thread.values[piece.source]
    else:
        _rearrange(thread, piece.op, [-piece.start])


@lowers(tile.Concat)
def _concat(thread: Thread, concat: tile.Concat) -> None:
    _rearrange(thread, concat.op, [0, shape_of(concat.left.type)[1]])


def _rearrange(thread: Thread, op: ir.Operation, starts: list[int]) -> None:
    """Each operand's columns go to the result's from its start on. No element may change threads."""
    result, parts = Fragment(op.result.type, int), [thread.tile(value) for value in op.operands]
    sources = {
        (row, column + start): (part, register)
        for part, start in zip(parts, starts)
        for register, (row, column) in enumerate(part.places)
    }
    threads = {(each.layout.lanes, each.layout.warps) for each in (result, *parts)}
    if len(threads) > 1 or not sources.keys() >= set(result.places):
        raise error_at(
            op,
            "these columns cannot be cut or joined where they lie, in the registers of several threads",
            f"help: use {TMEM_LANES} rows in tensor memory, fp8_mma=False and swap_operands=False",
        )
    thread.defer(op, lambda register: thread.element(*sources[result.places[register]]))


@lowers(tile.Exp2)
def _exp2(thread: Thread, exp2: tile.Exp2) -> None:
    source, fraction, location = thread.tile(exp2.source), exp2.polynomial_share, exp2.op.location

    def compute(register: int) -> Element:
        pair = register // 2
        with location:
            # Spread the polynomials evenly, so that both kinds of unit are busy throughout.
            if int((pair + 1) * fraction) == int(pair * fraction):
                return functions.exp2(Val(thread.scalar(thread.element(source, register)))).ssa
            values = [thread.scalar(thread.element(source, 2 * pair + lane)) for lane in (0, 1)]
            return Half(
                thread.once((source, "exp2", pair), lambda: functions.polynomial_exp2(values, join).ssa),
                register % 2,
            )

    thread.defer(exp2.op, compute)


@lowers(tile.AnyRow)
def _any(thread: Thread, vote: tile.AnyRow) -> None:
    first, *others = map(Val, thread.scalars(thread.tile(vote.condition)))
    for other in others:
        first |= other
    if not any(digit.columns for digit in thread.tile(vote.condition).layout.warps):
        thread.values[vote.value] = warp.any_lane(first).ssa
        return
    # Warps that share rows go on to reduce them together, so all must take the same branch.
    thread.values[vote.value] = any_thread(
        first.ssa, thread.role.exchange["barrier"], thread.warps * WARP_LANES
    )


@lowers(tile.Rescale)
def _rescale(thread: Thread, rescale: tile.Rescale) -> None:
    source, factor = thread.tile(rescale.source), thread.tile(rescale.factor)
    values, factor_of = thread.scalars(source), spread(thread, factor, source)
    factors = [Val(thread.scalar(factor_of(register))) for register in range(len(values))]

    def multiply() -> list[Val]:
        return [Val(value) * by for value, by in zip(values, factors, strict=True)]

    if rescale.rarely:
        changed = constant(False)
        for value in thread.scalars(factor):
            changed |= Val(value).ne(1.0)
        products = if_else(warp.any_lane(changed), multiply, values)
    else:
        products = multiply()
    thread.define(rescale.value, [product.ssa for product in products])


@lowers(tile.Flush)
def _flush(thread: Thread, flush: tile.Flush) -> None:
    total, part = thread.tile(flush.total), thread.tile(flush.part)
    factor_of = spread(thread, thread.tile(flush.factor), total)
    pairs = enumerate(zip(thread.scalars(total), thread.scalars(part), strict=True))
    sums = [
        fma(Val(old), Val(thread.scalar(factor_of(register))), Val(new)).ssa for register, (old, new) in pairs
    ]
    thread.define(flush.value, pin(sums))
