"""Warp-level matrix instructions: `ldmatrix`, `stmatrix`, `movmatrix` and `mma.sync`.

In a fragment, lane 4g + t holds word t of row g of an 8-row block.
"""

from __future__ import annotations

import numpy as np

from .. import undefined
from ..errors import IllegalInstruction
from ..lanes import ALL_LANES, WARP_SIZE, Array, Lanes, lanes_of
from ..machine import Warp
from ..matrices import Factor, from_words, product_of
from ..operands import Binder, Run
from ..ptx import type_bits
from ..shared_memory import CHUNK, Cells
from .copies import own_shared_cells
from .registry import instruction

INPUT_TYPES = ("f16", "bf16", "tf32", "e4m3", "e5m2")


def fragment_rows(registers: Array, row_blocks: int) -> Array:
    """Rows of words from fragment registers, which go down the blocks of 8 rows and then along K."""
    return registers.reshape(-1, row_blocks, 8, 4).transpose(1, 2, 0, 3).reshape(8 * row_blocks, -1)


def fragment_factor(warp: Warp, rows: Array, row_blocks: int, element: str) -> Factor:
    marks = warp.marks_of(rows, lanes_of(ALL_LANES))
    words = fragment_rows(warp.rows.take(rows, 0), row_blocks)
    return from_words(words, None if marks is None else fragment_rows(marks, row_blocks), element)


def accumulator_fragment(matrix: Array) -> Array:
    """The f32 registers that hold 16 rows: each four cover 8 columns, with a pair of columns in each lane."""
    return matrix.reshape(2, 8, -1, 4, 2).transpose(2, 0, 4, 1, 3).reshape(-1, WARP_SIZE)


def fragment_product(a: Factor, b: Factor) -> tuple[Array, Array | None]:
    product = product_of(a, b)
    marks = undefined.of_product(a.marks, b.marks, product.shape)
    return accumulator_fragment(product), None if marks is None else accumulator_fragment(marks)


@instruction("mma")
def warp_mma(binder: Binder) -> Run:
    qualifiers = binder.qualifiers
    binder.sync_aligned()
    depth = int(qualifiers.need("m16n8k4", "m16n8k8", "m16n8k16", "m16n8k32").partition("k")[2])
    for fixed in ("row", "col", "f32", "f32"):
        qualifiers.need(fixed)
    a_type, b_type = qualifiers.need(*INPUT_TYPES), qualifiers.need(*INPUT_TYPES)
    d_text, a_text, b_text, c_text = binder.operands(4)
    d, a, b = binder.results(d_text), binder.sources(a_text), binder.sources(b_text)
    c = binder.sources(c_text, "f32")
    b_registers = depth * type_bits(b_type) // 128
    if (len(d), len(a), len(b), len(c)) != (4, 2 * b_registers, b_registers, 4):
        raise IllegalInstruction("the fragments have the wrong number of registers for this shape")
    form = f"mma.sync m16n8k{depth}, {type_bits(a_type)}-bit"

    def run(warp: Warp, lanes: Lanes) -> None:
        warp.grid.forms.add(form)
        product, marks = fragment_product(
            fragment_factor(warp, a, 2, a_type), fragment_factor(warp, b, 1, b_type)
        )
        product += warp.rows.take(c, 0).view(np.float32)
        warp.write(d, lanes, product.view(np.uint32), undefined.either(marks, warp.marks_of(c, lanes)))

    return run


def _transposed(blocks: Array) -> Array:
    return np.ascontiguousarray(blocks.reshape(-1, 8, 8).transpose(0, 2, 1))


class _Blocks:
    """The 8 x 8 blocks of 16-bit elements that `ldmatrix` or `stmatrix` moves. A lane points at a row."""

    def __init__(self, binder: Binder, address: str) -> None:
        qualifiers = binder.qualifiers
        binder.sync_aligned()
        qualifiers.need("m8n8")
        qualifiers.need("b16")
        qualifiers.take("shared", "shared::cta")
        self.count = int(qualifiers.need("x1", "x2", "x4")[1])
        self.transposed = qualifiers.flag("trans")
        self.address = binder.address(address)
        self.pointing = lanes_of((1 << 8 * self.count) - 1)

    def cells(self, warp: Warp, lanes: Lanes, registers: Array) -> Cells:
        if not lanes.full or len(registers) != self.count:
            raise IllegalInstruction(f"this needs all 32 lanes and {self.count} registers")
        return own_shared_cells(warp, self.address.array(warp, self.pointing) & ALL_LANES, CHUNK)

    def arrange(self, elements: Array) -> Array:
        return _transposed(elements) if self.transposed else elements


@instruction("ldmatrix")
def load_matrix(binder: Binder) -> Run:
    target, source = binder.operands(2)
    blocks, rows = _Blocks(binder, source), binder.results(target)

    def run(warp: Warp, lanes: Lanes) -> None:
        shared, cells = warp.cta.shared, blocks.cells(warp, lanes, rows)
        shared.read(cells.footprint, warp.access(), warp.clock)
        data, found = shared.get(cells)
        marks = undefined.read_by(found, warp.statement)
        if marks is not None:
            marks = blocks.arrange(marks.reshape(-1, 2).max(1)).reshape(-1, WARP_SIZE, 2).max(2)
        words = blocks.arrange(data.view(np.uint16)).view(np.uint32)
        warp.write(rows, lanes, words.reshape(-1, WARP_SIZE), marks)

    return run


@instruction("stmatrix")
def store_matrix(binder: Binder) -> Run:
    target, source = binder.operands(2)
    blocks, rows = _Blocks(binder, target), binder.sources(source)

    def run(warp: Warp, lanes: Lanes) -> None:
        shared, cells = warp.cta.shared, blocks.cells(warp, lanes, rows)
        data = blocks.arrange(warp.rows.take(rows, 0).view(np.uint16)).view(np.uint8).reshape(-1, CHUNK)
        marks = warp.marks_of(rows, lanes)
        if marks is not None:
            marks = blocks.arrange(marks.repeat(2, 1)).reshape(-1, 8).repeat(2, 1)
        shared.write(cells, warp.access(), warp.clock, data)
        shared.put(cells, data, marks)

    return run


@instruction("movmatrix")
def move_matrix(binder: Binder) -> Run:
    binder.sync_aligned()
    for fixed in ("m8n8", "trans", "b16"):
        binder.qualifiers.need(fixed)
    target, source = binder.operands(2)
    result, rows = binder.results(target), binder.sources(source)

    def run(warp: Warp, lanes: Lanes) -> None:
        marks = warp.marks_of(rows, lanes)
        if marks is not None:
            marks = _transposed(marks.repeat(2, 1)).reshape(1, WARP_SIZE, 2).max(2)
        words = _transposed(warp.rows.take(rows, 0).view(np.uint16)).view(np.uint32)
        warp.write(result, lanes, words.reshape(1, WARP_SIZE), marks)

    return run
