"""Scores of which each CTA of a pair summed half of the depth. A row's two sums lie two warps apart."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import llvm, nvvm

from attnc.dialects import pipe
from attnc.dialects.layout import TMEM_LANES, VECTOR_BYTES, WARP_LANES, WORD_BYTES
from attnc.dialects.types import f32, i32
from attnc.dialects.values import Val

from .inline_ptx import pin
from .reductions import meet
from .slots import TMEM_COPY_COLUMNS, memory_layout, shared_pointer, slot_offset, tensor_pointer
from .thread import Fragment, Half, Thread, join, lowers, reinterpret, words_of

VECTOR_WORDS = VECTOR_BYTES // WORD_BYTES


@lowers(pipe.Read, when=lambda _, read: read.adds_halves)
def _read_and_add(thread: Thread, read: pipe.Read) -> None:
    """A thread has one sum for every key. It keeps those of its own keys, and trades the rest."""
    count, half = len(Fragment(read.values[0].type, int).places), thread.warp // (thread.warps // 2)
    piece, lane = min(count & -count, TMEM_COPY_COLUMNS), thread.warp * WARP_LANES + thread.cta.lane

    def sums_for(owner: Val) -> list[ir.Value]:
        first = slot_offset(thread, read.slot) + memory_layout(read.slot).offset(thread.warp * WARP_LANES, 0)
        type_, shape = ir.VectorType.get([piece], i32()), nvvm.Tcgen05LdStShape.SHAPE_32X32B
        places = (tensor_pointer(thread.cta, first + owner * count + at) for at in range(0, count, piece))
        return [word for place in places for word in words_of(nvvm.tcgen05_ld(type_, shape, place))]

    def address(sender: Val, word: int) -> ir.Value:
        start = thread.role.exchange["offset"] + word * WORD_BYTES * TMEM_LANES
        return shared_pointer(thread.cta, sender * VECTOR_BYTES + start)

    words = sums_for(half ^ 1) + sums_for(half)
    nvvm.tcgen05_wait(nvvm.Tcgen05WaitKind.LOAD)
    words, starts = pin(words), range(0, count, VECTOR_WORDS)
    for at in starts:
        llvm.store(join(words[at : at + VECTOR_WORDS]).ssa, address(lane, at), alignment=VECTOR_BYTES)
    meet(thread)
    vector, partner = ir.VectorType.get([VECTOR_WORDS], i32()), lane ^ TMEM_LANES // 2
    loaded = [llvm.load(vector, address(partner, at), alignment=VECTOR_BYTES) for at in starts]
    meet(thread)

    def in_pairs(some: list[ir.Value]) -> list[Val]:
        return [join([reinterpret(word, f32()) for word in some[at : at + 2]]) for at in range(0, count, 2)]

    received = [word for each in loaded for word in words_of(each)]
    totals = map(Val.__add__, in_pairs(words[count:]), in_pairs(received))
    thread.define(read.values[0], [Half(total.ssa, side) for total in totals for side in (0, 1)])
