"""Reads of a slot at indices, such as each element's block scale. Neighbours are read together."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from itertools import product
from typing import Any

from mlir import ir
from mlir.dialects import llvm

from attnc.dialects import tile, warp
from attnc.dialects.control import if_else
from attnc.dialects.layout import VECTOR_BYTES, WARP_LANES, WORD_BYTES, coordinates
from attnc.dialects.types import element_bytes, i32, integer, shape_of
from attnc.dialects.values import Val, constant_of, select

from ..rewrite import producers
from .slots import shared_pointer, slot_offset
from .thread import Below, Element, Fragment, Thread, from_words, lowers, register_type, words_of

# NumPy's names. It is imported only for kernels that pick, as that takes a twentieth of a compile.
_ARITHMETIC = {
    "arith.addi": "add",
    "arith.subi": "subtract",
    "arith.muli": "multiply",
    "arith.divui": "floor_divide",
    "arith.remui": "mod",
    "arith.minsi": "minimum",
    tile.Broadcast.op_name: "asarray",
}


def _numbers(index: ir.Value) -> Any:
    """Return a tile of indices, if they depend on nothing but their places in it. Otherwise None."""
    import numpy as np

    known: dict[ir.Value, Any] = {}
    for op in producers([index]):
        value, iota = op.results[0], tile.Iota.match(op)
        if iota and iota.ctas == 1:
            shape = shape_of(value.type)
            known[value] = np.arange(max(shape)).reshape(shape) // iota.repeat
        elif op.name == "arith.constant":
            known[value] = constant_of(value)
        elif op.name in _ARITHMETIC and all(operand in known for operand in op.operands):
            known[value] = getattr(np, _ARITHMETIC[op.name])(*(known[operand] for operand in op.operands))
        else:
            return None
    return np.broadcast_to(known[index], shape_of(index.type)) if index in known else None


def _runs(thread: Thread, pick: tile.Pick) -> tuple[int, list[tuple[int, int]]] | None:
    """Return the most bytes that every thread can read at once, in aligned runs that it half uses or more.

    With them, for each register: the first register of its run, and its own element's number in the run.
    """
    import numpy as np

    rows, columns = _numbers(pick.row), _numbers(pick.column)
    if rows is None or columns is None:
        return None
    fragment, size = Fragment(pick.value.type, int), element_bytes(pick.value.type)
    distances, layout = (rows * shape_of(pick.source.type)[1] + columns) * size, fragment.layout
    origins = [
        np.add(coordinates(layout.warps, number), coordinates(layout.lanes, lane))
        for number, lane in product(range(thread.warps), range(WARP_LANES))
    ]
    places = np.array(origins)[:, None] + np.array(fragment.places)
    own = distances[places[..., 0], places[..., 1]]  # by thread and register
    for width in (each for each in (VECTOR_BYTES, 8, 4, 2) if each > size):
        runs, within = np.divmod(own, width)
        _, firsts, numbers = np.unique(runs, axis=1, return_index=True, return_inverse=True)
        is_used = 2 * np.unique(own, axis=1).shape[1] * size > len(firsts) * width
        if is_used and (within == within[0]).all():
            return width, list(zip(firsts[numbers.ravel()].tolist(), (within[0] // size).tolist()))
    return None


def _all_hold(thread: Thread, conditions: Sequence[Element]) -> Val:
    """Of those that only compare a place with one limit, the last place decides."""
    last: dict[object, Element] = {}
    for each in sorted(dict.fromkeys(conditions), key=lambda x: x.offset if isinstance(x, Below) else 0):
        last[(each.limit, each.also) if isinstance(each, Below) else each] = each
    return reduce(Val.__and__, (Val(thread.scalar(each)) for each in last.values()))


@lowers(tile.Pick)
def _pick(thread: Thread, pick: tile.Pick) -> None:
    element, first = register_type(pick.value.type), slot_offset(thread, pick.source)
    size, valid = element_bytes(element), thread.elements(thread.tile(pick.valid)) if pick.valid else None
    places = list(zip(*(thread.elements(thread.tile(each)) for each in (pick.row, pick.column)), strict=True))

    def address(register: int, before: int = 0) -> ir.Value:
        row, column = (Val(thread.scalar(each)) for each in places[register])
        return shared_pointer(
            thread.cta, first + (row * shape_of(pick.source.type)[1] + column - before) * size
        )

    def load_one(register: int) -> ir.Value:
        value = Val(llvm.load(element, address(register)))
        return (select(Val(thread.scalar(valid[register])), value, 0) if valid else value).ssa

    if (found := _runs(thread, pick)) is None:
        keys = (
            (pick.op, *place, valid[register] if valid else None) for register, place in enumerate(places)
        )
        thread.define(pick.value, [thread.once(key, partial(load_one, at)) for at, key in enumerate(keys)])
        return

    width, members = found
    words: dict[tuple[int, int], Val] = {}  # by their run's first register, and their number in it
    for leader in dict.fromkeys(leader for leader, _ in members):
        type_ = ir.VectorType.get([width // WORD_BYTES], i32()) if width > 2 else integer(16)
        loaded = llvm.load(type_, address(leader, members[leader][1]), alignment=width)
        parts = map(Val, words_of(loaded)) if width > 2 else [Val(loaded).to(i32(), unsigned=True)]
        words |= {(leader, number): word for number, word in enumerate(parts)}
    per_word = WORD_BYTES // size

    def cleared() -> list[Val]:
        kept = dict(words)
        for (leader, number), condition in dict.fromkeys(zip(members, valid or ())):
            at, bits = (leader, number // per_word), (1 << 8 * size) - 1 << 8 * size * (number % per_word)
            kept[at] &= select(Val(thread.scalar(condition)), -1, ~(bits - (bits >> 31 << 32)))
        return list(kept.values())

    if valid:  # only a sequence's last tile has any to clear
        is_ragged = warp.any_lane(~_all_hold(thread, valid))
        with thread.scope():
            words = dict(zip(words, if_else(is_ragged, cleared, list(words.values()))))
    elements = {at: from_words([word.ssa], element) for at, word in words.items()}
    thread.define(pick.value, [elements[leader, at // per_word][at % per_word] for leader, at in members])
