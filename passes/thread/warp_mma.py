"""The synchronous form that every GPU has: ldmatrix and mma.sync, through NVGPU."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product

from mlir import ir
from mlir.dialects import llvm, nvgpu, nvvm, vector

from attnc.dialects import pipe, warp
from attnc.dialects.creation import create
from attnc.dialects.layout import VECTOR_BYTES, WORD_BYTES
from attnc.dialects.types import Slot, element_bytes, element_of, f32, i32, is_tile, scalar, shape_of
from attnc.dialects.values import Val, constant

from .inline_ptx import struct_of, unpack
from .slots import SharedAddresses
from .thread import Fragment, Thread, join, lowers, reinterpret

ROWS, COLUMNS = 16, 8  # of one instruction


def as_index(number: Val) -> ir.Value:
    return create("arith.index_cast", [number], [ir.IndexType.get()]).result


def as_memref(pointer: ir.Value, element: ir.Type) -> tuple[ir.Value, list[ir.Value]]:
    """NVGPU takes memory as a memref and indices. Its lowering reads only the descriptor's pointer."""
    space, count = pointer.type.address_space, VECTOR_BYTES // element_bytes(element)
    fields = ir.Type.parse(f"!llvm.struct<(ptr<{space}>, ptr<{space}>, i64, array<1 x i64>, array<1 x i64>)>")
    descriptor = llvm.insertvalue(llvm.mlir_undef(fields), pointer, [1])
    type_ = ir.Type.parse(f"memref<{count}x{element}, {space}>")
    return create("builtin.unrealized_conversion_cast", [descriptor], [type_]).result, [as_index(constant(0))]


def load_matrices(
    address: ir.Value, element: ir.Type, transposed: bool = False, count: int = 4
) -> list[ir.Value]:
    """Some 8 x 16-byte matrices, one word of each a lane."""
    type_ = ir.VectorType.get([count, WORD_BYTES // element_bytes(element)], element)
    matrices = nvgpu.ldmatrix(type_, *as_memref(address, element), transposed, count)
    return [reinterpret(vector.extract(matrices, [], [number]), i32()) for number in range(count)]


def _rounded(words: Sequence[ir.Value], element: ir.Type) -> list[ir.Value]:
    """The tensor cores would cut FP32 down to TF32. Rounding it halves the error and removes its bias."""
    if element != f32():
        return list(words)
    return [
        nvvm.convert_float_to_tf32(i32(), reinterpret(word, f32()), rnd=nvvm.FPRoundingMode.RNA)
        for word in words
    ]


class _Operands:
    """The words of A and B for each instruction."""

    def __init__(self, thread: Thread, mma: pipe.MmaSync) -> None:
        self.thread, self.mma, self.element = thread, mma, element_of(mma.a.type)
        lane, piece = thread.cta.lane, VECTOR_BYTES // element_bytes(self.element)
        self.a_in_registers = is_tile(mma.a.type)
        if mma.left_transposed:
            place = lane % 8 + lane // 16 * 8, thread.warp * ROWS + lane // 8 % 2 * piece
            self.a_addresses = SharedAddresses(thread, mma.a, *place)
        elif not self.a_in_registers:
            self.a_addresses = SharedAddresses(
                thread, mma.a, thread.warp * ROWS + lane % 16, lane // 16 * piece
            )
        # ldmatrix cannot transpose words, so 32-bit values are read one by one. An accumulator holds keys
        # 2t and 2t + 1 where TF32's A wants t and t + 4. Reading B's rows in that order too keeps the sum.
        self.b_by_words = self.element == f32() and not mma.transposed
        self.b_row_step = 1 if self.a_in_registers else 4
        if self.b_by_words:
            b_place = lane % 4 * (2 if self.a_in_registers else 1), lane // 4
        elif mma.transposed:
            b_place = lane % 8 + lane // 16 * 8, lane // 8 % 2 * piece
        else:
            b_place = lane % 16, lane // 16 * piece
        self.b_addresses = SharedAddresses(thread, mma.b, *b_place)

    def a(self, row: int, k: int) -> list[ir.Value]:
        if self.mma.left_transposed:
            return load_matrices(self.a_addresses.at(k, row), self.element, transposed=True)
        if not self.a_in_registers:
            return _rounded(load_matrices(self.a_addresses.at(row, k), self.element), self.element)
        fragment = self.thread.tile(self.mma.a)
        first = fragment.register_at[row, k]
        order = (0, 2, 1, 3) if self.element == f32() else range(8)
        return _rounded(self.thread.words(fragment, [first + offset for offset in order]), self.element)

    def b(self, column: int, k: int) -> list[ir.Value]:
        """Two words for the eight columns from `column`, then two for the next eight."""
        if self.b_by_words:
            places = product((column, column + COLUMNS), (k, k + self.b_row_step))
            words = [llvm.load(i32(), self.b_addresses.at(row, first)) for first, row in places]
        else:
            address = (
                self.b_addresses.at(column, k) if self.mma.transposed else self.b_addresses.at(k, column)
            )
            words = load_matrices(address, self.element, transposed=not self.mma.transposed)
        return _rounded(words, self.element)


def _matrix(rows: Sequence[ir.Value]) -> ir.Value:
    type_ = ir.VectorType.get([len(rows), *rows[0].type.shape], rows[0].type.element_type)
    matrix = create("ub.poison", results=[type_]).result
    for number, row in enumerate(rows):
        matrix = vector.insert(row, matrix, [], [number])
    return matrix


def multiply(
    a: list[ir.Value], b: list[ir.Value], sums: list[ir.Value], element: ir.Type, shape: list[int]
) -> list[ir.Value]:
    if element == scalar("bf16"):  # NVGPU's lowering has no BF16
        attributes = {
            "shape": ir.Attribute.parse("#nvvm.shape<m = {}, n = {}, k = {}>".format(*shape)),
            "layoutA": ir.Attribute.parse("#nvvm.mma_layout<row>"),
            "layoutB": ir.Attribute.parse("#nvvm.mma_layout<col>"),
            **dict.fromkeys(
                ("multiplicandAPtxType", "multiplicandBPtxType"), ir.Attribute.parse("#nvvm.mma_type<bf16>")
            ),
            "operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(a), len(b), len(sums)]),
        }
        types = [f32()] * len(sums)
        return unpack(create("nvvm.mma.sync", [*a, *b, *sums], [struct_of(types)], attributes).result, types)
    row_type = ir.VectorType.get([WORD_BYTES // element_bytes(element)], element)
    left, right = (_matrix([reinterpret(word, row_type) for word in words]) for words in (a, b))
    before = _matrix([join(sums[:2]).ssa, join(sums[2:]).ssa])
    after = nvgpu.mma_sync(before.type, left, right, before, shape, tf32_enabled=element == f32())
    return [vector.extract(after, [], list(place)) for place in product((0, 1), repeat=2)]


def _repeats_reads(thread: Thread, mma: pipe.MmaSync) -> bool:
    """Whether an earlier product read the same columns of its right operand, in the same way."""
    slot = Slot.of(mma.b.type)
    reads = "fragments of", thread.values[mma.b], slot.channel, slot.column, mma.transposed
    return bool(thread.once(reads, lambda: mma.value) != mma.value)


@lowers(pipe.MmaSync)
def _mma_sync(thread: Thread, mma: pipe.MmaSync) -> None:
    if _repeats_reads(thread, mma):  # or the first product's fragments are kept for this one, and spill
        warp.reconverge()
    result, operands = Fragment(mma.value.type, int), _Operands(thread, mma)
    sums = thread.scalars(thread.tile(mma.accumulator)) if mma.accumulator is not None else None
    sums = sums or [constant(0.0).ssa] * len(result.places)
    for k in range(0, shape_of(mma.a.type)[not mma.left_transposed], mma.shape[2]):
        a = {row: operands.a(row, k) for row in range(0, result.shape[0], ROWS * thread.warps)}
        for column in range(0, result.shape[1], 2 * COLUMNS):
            b = operands.b(column, k)
            for row, half in product(a, (0, 1)):
                first = result.register_at[row, column + half * COLUMNS]
                own = slice(first, first + 4)
                sums[own] = multiply(
                    a[row], b[2 * half : 2 * half + 2], sums[own], operands.element, mma.shape
                )
    thread.define(mma.value, sums)
