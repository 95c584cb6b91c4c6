"""Tensor-core instructions, and the descriptors that tell them where operands lie."""

from __future__ import annotations

from itertools import product

from mlir import ir
from mlir.dialects import llvm, nvvm

from attnc.dialects import pipe
from attnc.dialects.control import only_if
from attnc.dialects.layout import SWIZZLE_BYTES, SWIZZLE_PERIOD, VECTOR_BYTES, WARP_LANES, WARPGROUP_WARPS
from attnc.dialects.traversal import users
from attnc.dialects.types import Slot, element_bytes, element_of, f32, integer, is_tile, shape_of
from attnc.dialects.values import Val, constant

from . import inline_ptx
from .narrow_floats import permute, widen_e4m3
from .slots import SharedAddresses, memory_layout, slot_offset, tensor_pointer
from .synchronization import cta_group, elect
from .thread import Fragment, Thread, join, lowers, reinterpret
from .warp_mma import load_matrices

DESCRIPTOR_UNIT = 16  # addresses and strides are in units of this many bytes
# The upper word: the distance between groups of eight rows, and each MMA's code for the 128-byte swizzle.
WGMMA_UPPER_WORD = SWIZZLE_PERIOD // DESCRIPTOR_UNIT | 1 << 30
TCGEN05_UPPER_WORD = SWIZZLE_PERIOD // DESCRIPTOR_UNIT | 1 << 14 | 2 << 29
WGMMA_TYPES = {"f16": nvvm.WGMMATypes.f16, "bf16": nvvm.WGMMATypes.bf16, "f8E4M3FN": nvvm.WGMMATypes.e4m3}
TCGEN05_FORMATS = {"f16": 0, "bf16": 1, "f8E4M3FN": 0, "f32": 1}


class SharedOperand:
    """A slot as an MMA reads it. It is K-major if its columns are what is contracted."""

    def __init__(
        self, thread: Thread, slot: ir.Value, upper_word: int, k_major: bool, first_row: Val | int = 0
    ) -> None:
        self.layout, self.column, self.k_major = memory_layout(slot), Slot.of(slot.type).column, k_major
        address = thread.cta.smem + slot_offset(thread, slot) + first_row * SWIZZLE_BYTES
        # Only an operand that is not K-major uses the leading offset: the distance between swizzled blocks.
        leading = 1 if k_major else shape_of(slot.type)[0] * SWIZZLE_BYTES // DESCRIPTOR_UNIT
        lower_word = address // DESCRIPTOR_UNIT % (1 << 14) + (leading << 16)
        # Otherwise LLVM computes all of a query tile's descriptors before the key loop, and they spill.
        self.lower_word = Val(inline_ptx.pin([lower_word.ssa])[0])
        self.upper_word = constant(upper_word)

    def at(self, outer: int, inner: int) -> ir.Value:
        """Describe the part from row or column `outer`, and position `inner` of the contraction."""
        row, column = (outer, inner) if self.k_major else (inner, outer)
        distance = self.layout.offset(row, self.column + column) // DESCRIPTOR_UNIT
        return reinterpret(join([self.lower_word + distance, self.upper_word]).ssa, integer(64))


@lowers(pipe.Wgmma)
def _wgmma(thread: Thread, mma: pipe.Wgmma) -> None:
    (_swapped_wgmma if mma.swapped else _direct_wgmma)(thread, mma)


def _swapped_wgmma(thread: Thread, mma: pipe.Wgmma) -> None:
    """One block of columns is read and widened while the one before it is multiplied."""
    (_, rows, depth), result = mma.shape, Fragment(mma.value.type, int)
    weights = SharedOperand(thread, mma.a, WGMMA_UPPER_WORD, k_major=True)
    values = SharedAddresses(thread, mma.b, thread.cta.lane, thread.warp * VECTOR_BYTES)
    sums, inner = inline_ptx.pin(thread.scalars(thread.tile(mma.accumulator))), shape_of(mma.a.type)[1]
    for number, column in enumerate(range(0, result.shape[1], VECTOR_BYTES * thread.warps)):
        packed = [
            word
            for k in range(0, inner, WARP_LANES)
            for word in load_matrices(values.at(k, column), element_of(mma.a.type), transposed=True)
        ]
        if number > 1:  # frees the registers of the block before last
            nvvm.wgmma_wait_group_sync_aligned(1)
        words = inline_ptx.pin([half for word in packed for half in _widen_columns(thread, word)])
        nvvm.wgmma_fence_aligned()
        places = product(range(0, rows, 8), (0, 1), (0, 1))
        own = [result.register_at[first + row, column + offset] for first, offset, row in places]
        steps = [(words[k // 4 :][:4], weights.at(0, k)) for k in range(0, inner, depth)]
        updated = inline_ptx.wgmma_from_registers(
            [sums[at] for at in own], steps, mma.shape, element_of(mma.a.type), b_is_k_major=True
        )
        for at, value in zip(own, updated, strict=True):
            sums[at] = value
        nvvm.wgmma_commit_group_sync_aligned()
    thread.define(mma.value, sums)


def _widen_columns(thread: Thread, word: ir.Value) -> list[ir.Value]:
    """A transposed word has two rows of two e4m3 columns. Return a word of FP16 for each column."""
    by_column = permute(Val(word), Val(word), 0x3120)
    pairs = (
        reinterpret(x.to(integer(16)).ssa, ir.VectorType.get([2], integer(8)))
        for x in (by_column, by_column >> 16)
    )
    return [reinterpret(widen_e4m3(thread, pair).ssa, integer(32)) for pair in pairs]


def pack_if_bytes(thread: Thread, value: ir.Value) -> None:
    """A conversion to FP8 can join its pair to the last, but only if no wait comes between the two."""
    readers = filter(None, map(pipe.Wgmma.match, users(value)))
    if any(mma.a == value for mma in readers) and element_bytes(value.type) == 1:
        fragment = thread.tile(value)
        thread.define_packed(value, inline_ptx.pin(thread.words(fragment, fragment.packing_order)))


def _direct_wgmma(thread: Thread, mma: pipe.Wgmma) -> None:
    (rows, columns, depth), result = mma.shape, Fragment(mma.value.type, int)
    inner, rows_at_once = (
        shape_of(mma.a.type)[not mma.left_transposed],
        rows * thread.warps // WARPGROUP_WARPS,
    )
    b = SharedOperand(thread, mma.b, WGMMA_UPPER_WORD, k_major=mma.transposed)
    in_registers = is_tile(mma.a.type)

    # wgmma.fence must follow every ordinary write to the registers that the group uses.
    sums = [llvm.mlir_undef(f32())] * len(result.places)
    if mma.accumulator is not None:
        sums = inline_ptx.pin(thread.scalars(thread.tile(mma.accumulator)))
    if in_registers:
        fragment = thread.tile(mma.a)
        # Once for all the products that share it: pinning what one of them still reads would make a copy.
        words = thread.once(
            (fragment, "pinned"), lambda: inline_ptx.pin(thread.words(fragment, fragment.packing_order))
        )
    else:
        # Transposed, a warpgroup's rows are one block of the slot's columns.
        skipped = thread.warp // WARPGROUP_WARPS * (inner if mma.left_transposed else rows)
        a = SharedOperand(thread, mma.a, WGMMA_UPPER_WORD, not mma.left_transposed, skipped)
    nvvm.wgmma_fence_aligned()

    for row, column in product(range(0, result.shape[0], rows_at_once), range(0, result.shape[1], columns)):
        first = result.register_at[row, column]
        own = slice(first, first + columns // 2)
        if in_registers:
            starts = {k: fragment.register_at[row, k] * 8 // depth for k in range(0, inner, depth)}
            steps = [(words[start : start + 4], b.at(column, k)) for k, start in starts.items()]
            element = element_of(mma.a.type)
            sums[own] = inline_ptx.wgmma_from_registers(
                sums[own], steps, mma.shape, element, b_is_k_major=b.k_major, adds=mma.accumulator is not None
            )
        else:
            descriptors = [(a.at(row, k), b.at(column, k)) for k in range(0, inner, depth)]
            sums[own] = wgmma_from_shared(mma, sums[own], descriptors, (a.k_major, b.k_major))
    nvvm.wgmma_commit_group_sync_aligned()
    thread.define(mma.value, sums)


def wgmma_from_shared(
    mma: pipe.Wgmma,
    sums: list[ir.Value],
    descriptors: list[tuple[ir.Value, ir.Value]],
    k_major: tuple[bool, bool],
) -> list[ir.Value]:
    types = [f32()] * len(sums)
    struct = llvm.mlir_undef(inline_ptx.struct_of(types))
    for position, value in enumerate(sums if mma.accumulator is not None else []):
        struct = llvm.insertvalue(struct, value, [position])
    shape = ir.Attribute.parse("#nvvm.shape<m = {}, n = {}, k = {}>".format(*mma.shape))
    element, one = WGMMA_TYPES[str(element_of(mma.a.type))], nvvm.WGMMAScaleIn.one
    a_layout = nvvm.MMALayout.row if k_major[0] else nvvm.MMALayout.col
    b_layout = nvvm.MMALayout.col if k_major[1] else nvvm.MMALayout.row
    for step, (a, b) in enumerate(descriptors):
        adds = nvvm.WGMMAScaleOut.one if step or mma.accumulator is not None else nvvm.WGMMAScaleOut.zero
        struct = nvvm.wgmma_mma_async(
            struct.type,
            struct,
            a,
            b,
            shape,
            element,
            element,
            nvvm.WGMMATypes.f32,
            adds,
            one,
            one,
            a_layout,
            b_layout,
        )
    return inline_ptx.unpack(struct, types)


@lowers(pipe.WgmmaWait)
def _wgmma_wait(thread: Thread, wait: pipe.WgmmaWait) -> None:
    nvvm.wgmma_wait_group_sync_aligned(wait.pending)


@lowers(pipe.WgmmaResult)
def _wgmma_result(thread: Thread, result: pipe.WgmmaResult) -> None:
    thread.define(result.value, inline_ptx.pin(thread.scalars(thread.tile(result.source))))


def instruction_descriptor(mma: pipe.Tcgen05Mma, k_major: tuple[bool, bool]) -> int:
    (rows, columns, _), operands = mma.shape, TCGEN05_FORMATS[str(element_of(mma.a.type))]
    formats = TCGEN05_FORMATS["f32"] << 4 | operands << 7 | operands << 10
    return int(
        formats | (not k_major[0]) << 15 | (not k_major[1]) << 16 | columns // 8 << 17 | rows // 16 << 24
    )


@lowers(pipe.Tcgen05Mma)
def _tcgen05_mma(thread: Thread, mma: pipe.Tcgen05Mma) -> None:
    _, columns, depth = mma.shape

    def in_tmem(slot: ir.Value, column: int) -> ir.Value:
        within = memory_layout(slot).offset(0, Slot.of(slot.type).column + column)
        return tensor_pointer(thread.cta, slot_offset(thread, slot) + within)

    a_in_smem = Slot.of(mma.a.type).space == "smem"
    a = SharedOperand(thread, mma.a, TCGEN05_UPPER_WORD, k_major=True) if a_in_smem else None
    b = SharedOperand(thread, mma.b, TCGEN05_UPPER_WORD, k_major=mma.transposed)
    kind = nvvm.Tcgen05MMAKind.F8F6F4 if element_bytes(mma.a.type) == 1 else nvvm.Tcgen05MMAKind.F16
    descriptor = constant(instruction_descriptor(mma, (True, b.k_major))).ssa
    with only_if(elect(thread.cta)):
        for column, k in product(
            range(0, shape_of(mma.slot.type)[1], columns), range(0, shape_of(mma.a.type)[1], depth)
        ):
            adds = constant(True) if k else thread[mma.accumulate]
            operands = in_tmem(mma.slot, column), a.at(0, k) if a else in_tmem(mma.a, k), b.at(column, k)
            if mma.weight_stationary:
                nvvm.tcgen05_mma_ws(kind, *operands, descriptor, adds.ssa)
            else:
                nvvm.tcgen05_mma(kind, cta_group(mma.ctas), *operands, descriptor, adds.ssa)
