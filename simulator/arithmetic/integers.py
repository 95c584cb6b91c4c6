"""Integer, bit and predicate instructions."""

from __future__ import annotations

import operator
from dataclasses import replace
from functools import cache

import numpy as np

from ..errors import Unsupported
from ..lanes import Array
from ..operands import Qualifiers
from ..ptx import type_bits
from .formula import UNSIGNED, Formula, Function, Signature, numpy_type, typed

_LOW_WORD = np.uint64(0xFFFFFFFF)
_WORD_BITS = np.uint64(32)
_BINARY: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    # Both round towards zero, as in C.
    "rem": np.fmod,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
}
_UNARY: dict[str, Function] = {
    "neg": np.negative,
    "abs": np.abs,
    "not": np.invert,
    "cnot": lambda a: (a == 0).astype(a.dtype),
}
COMPARISONS: dict[str, Function] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "lo": operator.lt,
    "ls": operator.le,
    "hi": operator.gt,
    "hs": operator.ge,
}


def decode_integer(qualifiers: Qualifiers, kind: str) -> Signature:
    name = qualifiers.name
    if kind == "pred":
        return _logic(name)
    if name in ("add", "sub") and kind == "s32" and qualifiers.flag("sat"):
        exact = _BINARY[name]
        return typed(
            lambda a, b: np.clip(exact(a.astype(np.int64), b), -(2**31), 2**31 - 1), kind, kind, kind
        )
    if name in ("min", "max") and qualifiers.flag("relu"):
        return typed(lambda a, b: np.maximum(_BINARY[name](a, b), 0), kind, kind, kind)
    if name in _BINARY:
        return typed(_BINARY[name], kind, kind, kind)
    if name in _UNARY:
        return typed(_UNARY[name], kind, kind)
    if name in ("mul", "mad"):
        return _multiply(qualifiers, kind)
    if name in ("shl", "shr"):
        return _shift(name, kind)
    if name == "shf":
        return _funnel_shift(qualifiers)
    return _bit_field(qualifiers, kind)


def _logic(name: str) -> Signature:
    if name == "not":
        return typed(lambda a: a == 0, "pred", "pred")
    if name not in ("and", "or", "xor"):
        raise Unsupported("unknown instruction on predicates")
    signature = typed(_BINARY[name], "pred", "pred", "pred")
    if name == "xor":
        return signature
    decisive = int(name == "or")

    def follow_marks(values: list[Array], marks: list[Array]) -> Array:
        decided = ((values[0] == decisive) & (marks[0] == 0)) | ((values[1] == decisive) & (marks[1] == 0))
        return np.where(decided, 0, np.maximum(marks[0], marks[1]))

    return signature._replace(formula=replace(signature.formula, follow_marks=follow_marks))


def _multiply(qualifiers: Qualifiers, kind: str) -> Signature:
    part, bits = qualifiers.need("lo", "hi", "wide"), type_bits(kind)
    product: Function
    result = kind
    if part == "lo":
        product = np.multiply
    elif bits == 64:
        product = _high_product_64
    else:
        double = f"{kind[0]}{2 * bits}"
        wide, shift = numpy_type(double), bits if part == "hi" else 0
        result = kind if part == "hi" else double
        dtype = numpy_type(result)

        def product(a: Array, b: Array) -> Array:
            return ((a.astype(wide) * b) >> shift).astype(dtype)  # type: ignore[no-any-return]

    if qualifiers.name == "mul":
        return typed(product, result, kind, kind)
    return typed(lambda a, b, c: product(a, b) + c, result, kind, kind, result)


@cache
def carrying(opcode: str) -> tuple[Formula, str]:
    """Extended-precision `add`, `sub` and `mad`: the carry flag is their last input and their last output."""
    qualifiers = Qualifiers(opcode)
    qualifiers.flag("cc")
    name, kind = qualifiers.name[:3], qualifiers.need("u32", "s32", "u64", "s64")
    high = name == "mad" and qualifiers.need("lo", "hi") == "hi"
    qualifiers.finish()
    bits, sign = type_bits(kind), -1 if name == "sub" else 1
    words = bits // 32

    def function(*rows: Array) -> list[Array]:
        # Python's integers leave room for the carry at any width.
        *parts, carry = (row.astype(object) for row in rows)
        if words == 2:
            parts = [low | top << 32 for low, top in zip(parts[::2], parts[1::2], strict=True)]
        if name == "mad":
            a, b = (part - (kind[0] == "s") * (part >> (bits - 1) << bits) for part in parts[:2])
            parts = [(a * b >> bits * high) % 2**bits, parts[2]]
        total = parts[0] + sign * (parts[1] + carry)
        return [*(total >> 32 * word & 0xFFFFFFFF for word in range(words)), total >> bits & 1]

    inputs = words * (3 if name == "mad" else 2) + 1
    return Formula(function, (UNSIGNED,) * inputs, (UNSIGNED,) * (words + 1)), kind


def _high_product_64(a: Array, b: Array) -> Array:
    high: Array = ((a.astype(object) * b.astype(object)) >> 64).astype(a.dtype)
    return high


def _shift(name: str, kind: str) -> Signature:
    # As in PTX, NumPy shifts every bit out when the count is the width or more.
    shift = np.left_shift if name == "shl" else np.right_shift
    if kind in ("b32", "u32"):
        return typed(shift, kind, kind, "u32")
    dtype, bits = numpy_type(kind), np.uint32(type_bits(kind))
    return typed(lambda a, count: shift(a, np.minimum(count, bits).astype(dtype)), kind, kind, "u32")


def _funnel_shift(qualifiers: Qualifiers) -> Signature:
    left, clamp = qualifiers.need("l", "r") == "l", qualifiers.need("clamp", "wrap") == "clamp"

    def shift(low: Array, high: Array, count: Array) -> Array:
        both = high.astype(np.uint64) << _WORD_BITS | low
        count = np.minimum(count, 32) if clamp else count & 31
        shifted: Array = (both << count) >> _WORD_BITS if left else (both >> count) & _LOW_WORD
        return shifted

    return typed(shift, "b32", "b32", "b32", "u32")


def _ones(count: Array) -> Array:
    ones: Array = (np.uint64(1) << count.astype(np.uint64)) - np.uint64(1)
    return ones


def _bit_length(values: Array) -> Array:
    values = values.astype(np.uint64)
    for shift in (1, 2, 4, 8, 16, 32):
        values = values | values >> np.uint64(shift)
    return np.bitwise_count(values).astype(np.int64)


def _extract(a: Array, start: Array, length: Array) -> Array:
    bits = a.dtype.itemsize * 8
    start, length = np.minimum(start & 0xFF, bits), np.minimum(length & 0xFF, bits)
    spare = (bits - length).astype(a.dtype)
    return np.where(length == 0, 0, (a >> start.astype(a.dtype)) << spare >> spare)


def _insert(field: Array, base: Array, start: Array, length: Array) -> Array:
    start = (start & 0xFF).astype(np.uint64)
    mask = _ones(length & 0xFF) << start
    merged: Array = (base & ~mask) | ((field << start) & mask)
    return merged


def _permute(a: Array, b: Array, selector: Array) -> Array:
    both = b.astype(np.uint64) << _WORD_BITS | a
    result = np.zeros(1, np.uint64)
    for position in range(4):
        choice = selector >> (4 * position)
        byte = both >> ((choice & 7) * 8) & 0xFF
        result = result | np.where(choice & 8, (byte >> 7) * 0xFF, byte) << (8 * position)
    return result


def _lookup(a: Array, b: Array, c: Array, table: Array) -> Array:
    result = np.zeros(1, np.uint32)
    for row in range(8):
        term = (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        result = result | term * (table >> row & 1)
    return result


def _reverse(a: Array) -> Array:
    bits = a.dtype.itemsize * 8
    return np.bitwise_or.reduce([(a >> bit & 1) << (bits - 1 - bit) for bit in range(bits)])  # type: ignore[no-any-return]


def _bit_field(qualifiers: Qualifiers, kind: str) -> Signature:
    name, bits = qualifiers.name, type_bits(kind)
    if name == "bfe":
        return typed(_extract, kind, kind, "u32", "u32")
    if name == "bfi":
        return typed(_insert, kind, kind, kind, "u32", "u32")
    if name == "prmt":
        return typed(_permute, kind, kind, kind, kind)
    if name == "lop3":
        return typed(_lookup, kind, kind, kind, kind, kind)
    if name == "brev":
        return typed(_reverse, kind, kind)
    if name == "popc":
        return typed(np.bitwise_count, "u32", kind)
    if name == "clz":
        return typed(lambda a: bits - _bit_length(a), "u32", kind)
    if name == "bfind":
        as_shift = qualifiers.flag("shiftamt")

        def find(a: Array) -> Array:
            top = _bit_length(np.where(a < 0, ~a, a)) - 1
            return np.where(top < 0, -1, bits - 1 - top) if as_shift else top

        return typed(find, "s32", kind)
    if name in ("bmsk", "szext"):
        clamp = qualifiers.need("clamp", "wrap") == "clamp"
        limit: Function = (lambda count: np.minimum(count, 32)) if clamp else (lambda count: count & 31)
        if name == "szext":
            return typed(lambda a, n: _extract(a, np.zeros_like(n), limit(n)), kind, kind, "u32")
        return typed(lambda start, n: _ones(limit(n)) << limit(start), kind, kind, kind)
    raise Unsupported(f"the simulator does not know '{name}' on type {kind}")
