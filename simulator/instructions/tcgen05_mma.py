"""Blackwell's MMA, and `tcgen05.cp` and `tcgen05.commit`, which share its pipeline.

One thread's operations are taken to execute in the order of issue. The ISA promises that only for MMAs with
the same accumulator and shape, but FlashAttention-4 relies on it when a QK product overwrites the P that an
earlier PV product reads.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from .. import undefined
from ..collectors import Fill
from ..errors import IllegalInstruction, Unsupported
from ..lanes import Array, Lanes
from ..machine import Cta, Warp
from ..matrices import K_BYTES, Factor, SharedMatrix, from_words, product_of, shared_matrix
from ..operands import Binder, Run, elements
from ..operations import Stream
from ..ordering import DONE, TENSOR, Access
from ..ptx import type_bits
from ..statements import Statement
from ..tensor_memory import EVERY_LANE, LANES
from .copies import arrive_after, multicast_receivers
from .mbarrier import barrier_operand
from .registry import instruction
from .tcgen05 import split_address
from .tensor_allocation import cta_group, group_ranks

_ELEMENTS = {
    "kind::f16": {0: "f16", 1: "bf16"},
    "kind::tf32": {2: "tf32"},
    "kind::f8f6f4": {0: "e4m3", 1: "e5m2"},
}
# Sparsity, saturation, the shift of `.ws`, and the reserved bits.
_UNMODELLED_BITS = 0b1111 | 1 << 6 | 1 << 23 | 0b111 << 29
_A_COLUMNS = K_BYTES // 4
_HALF_OF_EACH_WARP = np.arange(LANES).reshape(4, 2, 16)[:, 0].ravel()
_EVEN_GROUPS = 0x55


@dataclass(frozen=True)
class _Shape:
    """A decoded instruction descriptor."""

    m: int
    n: int
    a_type: str
    b_type: str
    a_mn_major: bool
    b_mn_major: bool
    negated: bool
    # Rows of D in each CTA. Fewer than 128 use half of each warp's lanes, or fold N into the spare ones.
    rows: int
    folds: int

    @property
    def half_lanes(self) -> bool:
        return self.rows * self.folds < LANES

    @property
    def a_form(self) -> tuple[int, str, bool]:
        return self.m, self.a_type, self.a_mn_major

    @property
    def b_form(self) -> tuple[int, str, bool]:
        return self.n, self.b_type, self.b_mn_major


@lru_cache(maxsize=256)
def _shape(descriptor: int, kind: str, ctas: int, stationary: bool) -> _Shape:
    name = f"instruction descriptor {descriptor:#010x}"
    if stray := descriptor & _UNMODELLED_BITS:
        raise Unsupported(f"{name}: bits {stray:#x} are reserved or not modelled")
    if descriptor >> 4 & 3 != 1:
        raise Unsupported(f"{name}: accumulator type {descriptor >> 4 & 3} is not modelled; f32 is 1")
    codes = descriptor >> 7 & 7, descriptor >> 10 & 7
    if any(code not in _ELEMENTS[kind] for code in codes) or (kind == "kind::f16" and codes[0] != codes[1]):
        raise Unsupported(f"{name}: operand types {codes} are invalid or not modelled for {kind}")
    a_type, b_type = (_ELEMENTS[kind][code] for code in codes)
    negate_a, negate_b, a_mn_major, b_mn_major = (bool(descriptor >> bit & 1) for bit in range(13, 17))
    n, m = (descriptor >> 17 & 63) * 8, (descriptor >> 24 & 31) * 16
    step = 8 * ctas * (2 if b_mn_major and type_bits(b_type) == 8 else 1)
    if stationary:
        legal = ctas == 1 and m in (32, 64, 128) and n in (64, 128, 256)
    else:
        legal = m in (64 * ctas, 128 * ctas) and n in range(step, 257, step)
    if not legal:
        raise IllegalInstruction(f"{name}: this instruction has no shape M = {m}, N = {n}")
    folds = LANES * ctas // m if stationary or ctas == 2 else 1
    return _Shape(m, n, a_type, b_type, a_mn_major, b_mn_major, negate_a != negate_b, m // ctas, folds)


def _stream(warp: Warp, lane: int) -> Stream:
    return warp.stream("mma", "wait on an mbarrier that a later tcgen05.commit of that thread signals", lane)


def _participants(warp: Warp, ctas: int) -> list[Cta]:
    return [warp.cta] if ctas == 1 else [warp.visit(rank) for rank in group_ranks(warp, ctas)]


def _collector_usage(binder: Binder, stationary: bool) -> tuple[str, str]:
    """The buffer and what is done with it. A `.ws` MMA can keep B, and any other A."""
    default = "b0" if stationary else "a"
    usage = binder.qualifiers.matching(r"collector::(a|b[0-3])::(fill|use|lastuse|discard)")
    buffer, action = usage.split("::")[1:] if usage else (default, "discard")
    if buffer[0] != default[0]:
        raise IllegalInstruction(
            f"an MMA {'with' if stationary else 'without'} .ws has no collector::{buffer}"
        )
    return buffer, action


def _read_shared(warp: Warp, ctas: list[Cta], matrix: SharedMatrix, access: Access) -> None:
    warp.grid.forms.add(matrix.form)
    for cta in ctas:
        cta.shared.read(matrix.cells.footprint, access, warp.clock, async_proxy=True)


def _touch_tensor(
    warp: Warp, ctas: list[Cta], column: int, columns: int, groups: int, access: Access, *, write: bool
) -> None:
    for cta in ctas:
        cta.tensor.access(
            column, columns, groups, access, warp.clock, warp.tensor_clock, write=write, in_order=True
        )


@dataclass
class _Product:
    """One issued MMA. `a` is in shared memory, or is a column of tensor memory."""

    statement: Statement
    ctas: list[Cta]
    shape: _Shape
    lanes: Array | slice
    column: int
    a: SharedMatrix | int
    b: SharedMatrix
    accumulates: bool
    # The collector buffer's contents, if the MMA keeps an operand there or takes one from there.
    kept_a: Fill | None
    kept_b: Fill | None

    def finish(self) -> None:
        shape = self.shape
        # Each CTA of a pair holds half of B's columns, and both use all of them.
        parts = [self.b.load(cta.shared, self.statement) for cta in self.ctas]
        b = parts[0] if len(parts) == 1 else _stacked(parts)
        width = shape.n // shape.folds
        lefts = [self._a(cta) for cta in self.ctas]
        if self.kept_a:
            self.kept_a.read([a.values for a in lefts])
        if self.kept_b:
            self.kept_b.read([b.values])
        for cta, a in zip(self.ctas, lefts, strict=True):
            for fold in range(shape.folds):
                own = slice(fold * shape.rows, (fold + 1) * shape.rows)
                # In tensor memory, each fold reads A from its own lanes.
                left = _rows(a, own) if isinstance(self.a, int) else a
                right = _rows(b, slice(fold * width, (fold + 1) * width))
                self._accumulate(cta, own if shape.folds > 1 else self.lanes, left, right)

    def _a(self, cta: Cta) -> Factor:
        if isinstance(self.a, SharedMatrix):
            return self.a.load(cta.shared, self.statement)
        where = slice(self.a, self.a + _A_COLUMNS), self.lanes
        marks = undefined.read_by(cta.tensor.marks[where].T, self.statement)
        return from_words(cta.tensor.data[where].T, marks, self.shape.a_type)

    def _accumulate(self, cta: Cta, lanes: Array | slice, a: Factor, b: Factor) -> None:
        product = product_of(b, a)
        if self.shape.negated:
            product = -product
        marks = undefined.of_product(b.marks, a.marks, product.shape)
        where = slice(self.column, self.column + len(product)), lanes
        data = cta.tensor.data.view(np.float32)
        if self.accumulates:
            product += data[where]
            marks = undefined.either(marks, undefined.read_by(cta.tensor.marks[where], self.statement))
        data[where] = product
        if marks is not None or not self.accumulates:
            cta.tensor.marks[where] = 0 if marks is None else marks


def _rows(factor: Factor, rows: slice) -> Factor:
    marks = None if factor.marks is None or not factor.marks[rows].any() else factor.marks[rows]
    return Factor(factor.values[rows], marks)


def _stacked(parts: list[Factor]) -> Factor:
    marks = [np.zeros(len(values), undefined.MARK) if own is None else own for values, own in parts]
    return Factor(np.concatenate([part.values for part in parts]), np.concatenate(marks))


@instruction("tcgen05.mma")
def multiply(binder: Binder) -> Run:
    qualifiers = binder.qualifiers
    stationary, ctas, kind = qualifiers.flag("ws"), cta_group(binder), qualifiers.need(*_ELEMENTS)
    buffer, action = _collector_usage(binder, stationary)
    d_text, a_text, b_text, shape_text, *rest = binder.operands(5, 7)
    # The masks of lanes and of columns, and the scale of D, are modelled only where they have no effect.
    neutral = [binder.value(text) for text in elements(rest.pop(0))] if rest[0][0] == "{" else []
    accumulate = binder.value(rest.pop(0), "pred")
    neutral += [binder.value(text, "b64") for text in rest]
    in_tensor = a_text[0] == "["
    d, a = binder.address(d_text), binder.address(a_text) if in_tensor else binder.value(a_text, "b64")
    b, shape_value = binder.value(b_text, "b64"), binder.value(shape_text)
    name = f"tcgen05.mma{'.ws' * stationary}, cta_group::{ctas}, {kind}"

    def start(warp: Warp, thread: int) -> None:
        if any(value.at(warp, thread) for value in neutral):
            raise Unsupported("disabled output lanes, zeroed columns and a scaled D are not modelled")
        shape = _shape(shape_value.at(warp, thread), kind, ctas, stationary)
        warp.grid.forms.add(f"{name}, M={shape.m}, A in {'TMEM' if in_tensor else 'SMEM'}")
        pair, stream = _participants(warp, ctas), _stream(warp, thread)
        access = stream.next_access(warp.place())
        lane, column = split_address(d.at(warp, thread))
        if lane not in ((0, 16) if shape.half_lanes else (0,)):
            raise IllegalInstruction(f"an accumulator with M = {shape.m} cannot start at lane {lane}")
        groups = _EVEN_GROUPS << lane // 16 if shape.half_lanes else EVERY_LANE
        width = shape.n // shape.folds
        left: SharedMatrix | int
        if in_tensor:
            a_lane, left = split_address(a.at(warp, thread))
            if a_lane != lane or shape.a_mn_major:
                raise IllegalInstruction("an A in tensor memory is K-major, and starts at the same lane as D")
            if left < column + width and column < left + _A_COLUMNS:
                raise IllegalInstruction(f"A, at column {left}, overlaps the accumulator at column {column}")
            _touch_tensor(warp, pair, left, _A_COLUMNS, groups, access, write=False)
        else:
            left = shared_matrix(a.at(warp, thread), "tcgen05", shape.rows, shape.a_type, shape.a_mn_major)
            _read_shared(warp, pair, left, access)
        right = shared_matrix(b.at(warp, thread), "tcgen05", shape.n // ctas, shape.b_type, shape.b_mn_major)
        _read_shared(warp, pair, right, access)
        _touch_tensor(warp, pair, column, width, groups, access, write=True)
        lanes = _HALF_OF_EACH_WARP + lane if shape.half_lanes else slice(None)
        accumulates = bool(accumulate.at(warp, thread))
        operand = None
        if action != "discard":
            operand = (b.at(warp, thread), shape.b_form) if stationary else (a.at(warp, thread), shape.a_form)
        fill = pair[0].collectors.apply(buffer, action, operand, access.place)
        kept = (None, fill) if stationary else (fill, None)
        product = _Product(warp.statement, pair, shape, lanes, column, left, right, accumulates, *kept)
        warp.cluster.issue("mma", access.place, product.finish, stream)

    def run(warp: Warp, lanes: Lanes) -> None:
        for thread in lanes.ids:
            start(warp, thread)

    return run


@instruction("tcgen05.cp")
def copy(binder: Binder) -> Run:
    ctas = cta_group(binder)
    binder.qualifiers.need("128x256b")
    target, source = binder.operands(2)
    address, descriptor = binder.address(target), binder.value(source, "b64")

    def start(warp: Warp, thread: int) -> None:
        warp.grid.forms.add(f"tcgen05.cp, cta_group::{ctas}, 128x256b")
        pair, stream = _participants(warp, ctas), _stream(warp, thread)
        access = stream.next_access(warp.place())
        lane, column = split_address(address.at(warp, thread))
        if lane:
            raise IllegalInstruction(f"a copy of 128 lanes cannot start at lane {lane}")
        matrix = shared_matrix(descriptor.at(warp, thread), "tcgen05", LANES, "bf16", False)
        _read_shared(warp, pair, matrix, access)
        _touch_tensor(warp, pair, column, _A_COLUMNS, EVERY_LANE, access, write=True)

        def finish() -> None:
            for cta in pair:
                data, marks = cta.shared.get(matrix.cells)
                cta.tensor.data[column : column + _A_COLUMNS] = data.view(np.uint32).reshape(LANES, -1).T
                cta.tensor.marks[column : column + _A_COLUMNS] = marks.reshape(LANES, -1, 4).max(2).T

        warp.cluster.issue("tmem_copy", access.place, finish, stream)

    def run(warp: Warp, lanes: Lanes) -> None:
        for thread in lanes.ids:
            start(warp, thread)

    return run


@instruction("tcgen05.commit")
def commit(binder: Binder) -> Run:
    ctas = cta_group(binder)
    binder.qualifiers.need("mbarrier::arrive::one")
    multicast = binder.qualifiers.flag("multicast::cluster")
    target, *mask = binder.operands(1 + multicast)
    address, receivers = (
        barrier_operand(binder, target, remote=True),
        [binder.value(text, "b16") for text in mask],
    )
    form = f"tcgen05.commit, cta_group::{ctas}{', multicast' * multicast}"

    def run(warp: Warp, lanes: Lanes) -> None:
        warp.grid.forms.add(form)
        _participants(warp, ctas)
        # A commit implies tcgen05.fence::before_thread_sync.
        np.maximum(warp.clock[TENSOR], warp.tensor_clock, out=warp.clock[TENSOR])
        for thread in lanes.ids:
            cta, offset = address.at(warp, thread)
            for each in multicast_receivers(warp, receivers[0].at(warp, thread)) if multicast else [cta]:
                arrive_after(warp, _stream(warp, thread), warp.mbarrier(each, offset), 1, (DONE, TENSOR))

    return run
