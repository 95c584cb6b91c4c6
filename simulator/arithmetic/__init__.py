"""Instructions whose result in a lane depends only on that lane's registers."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np

from ..errors import IllegalInstruction, Unsupported
from ..memory import LOCAL_WINDOW, PARAM_WINDOW, SHARED_WINDOW
from ..operands import SINK, Binder, Cell, Qualifiers, elements
from ..ptx import type_bits
from ..shared_memory import OFFSET_MASK, RANK_SHIFT
from .conversions import decode_conversion
from .floats import FLOAT_COMPARISONS, decode_float, flush
from .formula import SELECT, Assignment, Formula, Function, Signature, typed
from .integers import COMPARISONS, carrying, decode_integer

_NAMES = """
    abs add addc and bfe bfi bfind bmsk brev clz cnot copysign cos cvt cvta div ex2 fma lg2 lop3 mad madc mapa
    max min mov mul neg not or popc prmt rcp rem rsqrt selp set setp shf shl shr sin sqrt sub subc szext tanh
    testp xor
"""
ARITHMETIC = frozenset(_NAMES.split())
_WINDOWS = {
    "global": 0,
    "const": 0,
    "shared": SHARED_WINDOW,
    "shared::cta": SHARED_WINDOW,
    "shared::cluster": SHARED_WINDOW,
    "param": PARAM_WINDOW,
    "param::entry": PARAM_WINDOW,
    "local": LOCAL_WINDOW,
}
_COMBINERS: dict[str, Function] = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}
_CARRY = "carry flag"
_READS_CARRY = ("addc", "subc", "madc")
_MAP_ADDRESS = typed(lambda address, rank: address & OFFSET_MASK | rank << RANK_SHIFT, "b32", "b32", "b32")


def decode_arithmetic(binder: Binder) -> list[Assignment]:
    if special := _SPECIAL.get(binder.qualifiers.name):
        assignments = special(binder)
        binder.qualifiers.finish()
        return assignments
    if binder.qualifiers.name in _READS_CARRY or "cc" in binder.qualifiers.left:
        return _with_carry(binder)
    statement = binder.statement
    formula, result, kinds, halves = _signature(statement.opcode, len(statement.operands) - 1)
    target, *operands = binder.operands(1 + len(kinds))
    if type_bits(result) < 64 and binder.register_bits(target) == 64:
        raise Unsupported("a result narrower than its 64-bit register is not modelled")
    results = _results(binder, target, result)
    inputs = [binder.cells(text, kind) for text, kind in zip(operands, kinds, strict=True)]
    if halves:
        return [
            Assignment(formula, [cell], [cells[half % len(cells)] for cells in inputs])
            for half, cell in enumerate(results)
        ]
    return [Assignment(formula, results, [cell for cells in inputs for cell in cells])]


def _results(binder: Binder, text: str, kind: str) -> list[Cell]:
    cells = binder.cells(text, kind)
    if isinstance(cells[-1], int):
        raise IllegalInstruction(f"'{text}' cannot hold a result of type {kind}")
    return cells


def _with_carry(binder: Binder) -> list[Assignment]:
    qualifiers = binder.qualifiers
    if qualifiers.name[:3] + "c" not in _READS_CARRY:
        raise Unsupported("unknown qualifier .cc")
    formula, kind = carrying(binder.statement.opcode)
    target, *operands = binder.operands(4 if qualifiers.name.startswith("mad") else 3)
    inputs = [cell for text in operands for cell in binder.cells(text, kind)]
    inputs.append(_CARRY if qualifiers.name in _READS_CARRY else 0)
    results = [*_results(binder, target, kind), _CARRY if "cc" in qualifiers.left else SINK]
    return [Assignment(formula, results, inputs)]


def _is_float(kind: str) -> bool:
    return kind.startswith(("f", "bf"))


@cache
def _signature(opcode: str, operand_count: int) -> Signature:
    qualifiers = Qualifiers(opcode)
    if qualifiers.name == "cvt":
        signature = decode_conversion(qualifiers)
    elif qualifiers.name == "set":
        signature = _comparison_value(qualifiers)
    else:
        kind = qualifiers.type()
        if qualifiers.name == "selp":
            signature = Signature(SELECT, kind, (kind, kind, "pred"), halves=True)
        elif _is_float(kind):
            signature = decode_float(qualifiers, kind, operand_count)
        else:
            signature = decode_integer(qualifiers, kind)
    qualifiers.finish()
    return signature


def _comparison(qualifiers: Qualifiers, kind: str) -> Function:
    table = FLOAT_COMPARISONS if _is_float(kind) else COMPARISONS
    compare, element = table[qualifiers.need(*table)], kind.removesuffix("x2")
    if qualifiers.flag("ftz"):
        return lambda a, b: compare(flush(a, element), flush(b, element))
    return compare


def _comparison_value(qualifiers: Qualifiers) -> Signature:
    result, kind = qualifiers.type(), qualifiers.type()
    if kind.endswith("x2") != result.endswith("x2"):
        raise Unsupported("a packed comparison is modelled only with a packed float result")
    compare, true = _comparison(qualifiers, kind), 1 if _is_float(result) else -1
    return typed(lambda a, b: compare(a, b) * true, result, kind, kind)


@cache
def _predicate_formula(opcode: str, second: bool, negated: bool) -> tuple[Formula, str]:
    """The formula for `p`, or for the `q` of `p|q`: the opposite test, or a packed pair's second."""
    qualifiers = Qualifiers(opcode)
    kind = qualifiers.type()
    compare, combiner = _comparison(qualifiers, kind), qualifiers.take(*_COMBINERS)
    qualifiers.finish()
    test = compare
    if kind.endswith("x2"):
        test = lambda a, b: compare(a, b)[..., int(second) :: 2]  # noqa: E731
    elif second:
        test = lambda a, b: ~compare(a, b)  # noqa: E731
    if combiner is None:
        return typed(test, "pred", kind, kind).formula, kind
    combine = _COMBINERS[combiner]
    return typed(lambda a, b, c: combine(test(a, b), c != negated), "pred", kind, kind, "pred").formula, kind


def _set_predicate(binder: Binder) -> list[Assignment]:
    targets, a, b, *rest = binder.operands(3, 4)
    binder.qualifiers.left.clear()  # `_predicate_formula` checks them.
    assignments = []
    for position, target in enumerate(targets.split("|")):
        negated = bool(rest) and rest[0][0] == "!"
        formula, kind = _predicate_formula(binder.statement.opcode, position == 1, negated)
        inputs = binder.cells(a, kind) + binder.cells(b, kind)
        inputs += binder.cells(rest[0].lstrip("!"), "pred") if rest else []
        assignments.append(Assignment(formula, _results(binder, target.strip(), "pred"), inputs))
    return assignments


@cache
def _packer(bits: int, count: int) -> Formula:
    mask = (1 << bits) - 1
    pack: Function = lambda *parts: sum((part & mask) << (bits * i) for i, part in enumerate(parts))  # noqa: E731
    return typed(pack, "b32", *["b32"] * count).formula


@cache
def _unpacker(bits: int, position: int) -> Formula:
    return typed(lambda word: word >> (bits * position) & ((1 << bits) - 1), "b32", "b32").formula


def _move(binder: Binder) -> list[Assignment]:
    kind = binder.qualifiers.type()
    target, source = binder.operands(2)
    targets, sources = elements(target), elements(source)
    if len(targets) == len(sources) == 1:
        return [Assignment(None, _results(binder, targets[0], kind), binder.cells(sources[0], kind))]
    packing = len(sources) > 1
    texts = sources if packing else targets
    bits = type_bits(kind) // len(texts)
    parts = [cell for text in texts for cell in binder.cells(text, f"b{bits}")]
    words = _results(binder, target, kind) if packing else binder.cells(source, kind)
    if bits == 32:
        return [Assignment(None, words, parts) if packing else Assignment(None, parts, words)]
    each = len(parts) // len(words)
    if packing:
        return [
            Assignment(_packer(bits, each), [word], parts[i * each : (i + 1) * each])
            for i, word in enumerate(words)
        ]
    return [Assignment(_unpacker(bits, i % each), [part], [words[i // each]]) for i, part in enumerate(parts)]


def _convert_address(binder: Binder) -> list[Assignment]:
    to_space = binder.qualifiers.flag("to")
    window = _WINDOWS[binder.qualifiers.need(*_WINDOWS)]
    binder.qualifiers.need("u64")
    target, source = binder.operands(2)
    low, high = binder.cells(source, "u64")
    if window:
        high = 0 if to_space else window >> 32
    return [Assignment(None, _results(binder, target, "u64"), [low, high])]


def _map_address(binder: Binder) -> list[Assignment]:
    binder.qualifiers.take("shared::cluster")
    kind = binder.qualifiers.need("u32", "u64")
    target, source, rank = binder.operands(3)
    results, address = _results(binder, target, kind), binder.cells(source, kind)
    return [
        Assignment(_MAP_ADDRESS.formula, results[:1], address[:1] + binder.cells(rank)),
        Assignment(None, results[1:], address[1:]),
    ]


_SPECIAL: dict[str, Callable[[Binder], list[Assignment]]] = {
    "mov": _move,
    "setp": _set_predicate,
    "cvta": _convert_address,
    "mapa": _map_address,
}
