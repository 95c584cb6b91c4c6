"""MMAs that compute a product's transpose, and the copies of tiles that lie with their columns on rows.

`layout.columns_on_rows` orders registers as the instructions take them, so each operand is a run of them.
"""

from __future__ import annotations

from itertools import product

from mlir import ir
from mlir.dialects import llvm, nvvm

from attnc.dialects import pipe, tile
from attnc.dialects.control import only_if
from attnc.dialects.layout import (
    TMEM_LANES,
    VECTOR_BYTES,
    WARP_LANES,
    WARPGROUP_WARPS,
    WORD_BYTES,
    Digit,
    mma_fragments,
    nibble_fragments,
)
from attnc.dialects.traversal import users
from attnc.dialects.types import Slot, element_bytes, element_of, i32, is_tile, layout_of, scalar, shape_of
from attnc.dialects.values import Val, constant

from . import inline_ptx
from .mma import (
    TCGEN05_UPPER_WORD,
    WGMMA_UPPER_WORD,
    SharedOperand,
    instruction_descriptor,
    wgmma_from_shared,
)
from .narrow_floats import permute
from .slots import SharedAddresses, slot_offset, store_matrices, tensor_pointer
from .synchronization import cta_group, elect
from .thread import Element, Fragment, Half, Nibbles, Thread, from_words, lowers, register_type, words_of
from .warp_mma import COLUMNS, ROWS, load_matrices, multiply

Mma = pipe.Wgmma | pipe.MmaSync


def _is_swapped(_: Thread, mma: Mma | pipe.Tcgen05Mma) -> bool:
    return bool(mma.swapped) and element_of(mma.a.type) == element_of(mma.b.type)


def _first_columns(result: Fragment) -> list[int]:
    """Of each instruction, which has two of a thread's columns and a quarter of the rows."""
    return [column for _, column in result.places[:: result.shape[0] // 2]]


def _is_reordered(thread: Thread, type_: ir.Type) -> bool:
    is_wide = is_tile(type_) and shape_of(type_)[1] >= 128
    return is_wide and layout_of(type_) == nibble_fragments(shape_of(type_), thread.warps)


def _reordered_queries(thread: Thread, queries: ir.Value) -> list[list[ir.Value]]:
    """Return the right operands of each step, with the columns in the order of `nibble_fragments`."""
    (rows, columns), lane = shape_of(queries.type), thread.cta.lane
    addresses = SharedAddresses(thread, queries, lane // 4, lane % 4 * 32)
    steps: list[list[ir.Value]] = []
    for first, within in product(range(0, columns, 128), range(0, 32, 8)):
        loaded = [_four_words(addresses.at(row, first + within)) for row in range(0, rows, COLUMNS)]
        steps += [
            [permute(words[step], words[step + 2], by).ssa for words in loaded for by in (0x5410, 0x7632)]
            for step in range(2)
        ]
    return steps


def _four_words(address: ir.Value) -> list[Val]:
    return [*map(Val, words_of(llvm.load(ir.VectorType.get([4], i32()), address, alignment=VECTOR_BYTES)))]


def _held_words(thread: Thread, mma: Mma, column: int, k: int) -> list[ir.Value]:
    """Return one instruction's left operand, from keys or values in registers."""
    fragment = thread.tile(mma.b)
    if _is_reordered(thread, mma.b.type):
        first = fragment.register_at[column, 0] + k // 2
    else:
        first = fragment.register_at[(column, k) if mma.transposed else (k, column)]
    return thread.words(fragment, range(first, first + 8))


def _is_held(value: ir.Value) -> bool:
    mmas = filter(None, map(pipe.Wgmma.match, users(value)))
    slices = filter(None, map(tile.Slice.match, users(value)))
    return any(x.swapped and x.b == value for x in mmas) or any(_is_held(x.value) for x in slices)


def pin_if_held(thread: Thread, value: ir.Value) -> None:
    """LLVM would put off rounding widened values until the weights arrive, and spill them in FP32."""
    if _is_held(value):
        thread.compute_now(value)


@lowers(pipe.MmaSync, when=_is_swapped)
def _mma_sync(thread: Thread, mma: pipe.MmaSync) -> None:
    result, element, lane = Fragment(mma.value.type, int), element_of(mma.a.type), thread.cta.lane
    rows, own = result.shape[0], thread.warp * ROWS
    sums = [constant(0.0).ssa] * len(result.places)
    if mma.accumulator is not None:
        sums = thread.scalars(thread.tile(mma.accumulator))
    at_once = 2 if rows % (2 * COLUMNS) == 0 else 1  # instructions that one ldmatrix feeds
    rights = SharedAddresses(thread, mma.a, lane % 8 + lane // 16 % at_once * 8, lane // 8 % 2 * 8)
    if not is_tile(mma.b.type):
        of_keys = own + lane % 16, lane // 16 * 8
        of_values = lane % 8 + lane // 16 * 8, own + lane // 8 % 2 * 8
        lefts = SharedAddresses(thread, mma.b, *(of_keys if mma.transposed else of_values))

    def left(column: int, k: int) -> list[ir.Value]:
        if is_tile(mma.b.type):
            return _held_words(thread, mma, column, k)
        address = lefts.at(column, k) if mma.transposed else lefts.at(k, column)
        return load_matrices(address, element, transposed=not mma.transposed)

    reordered = _reordered_queries(thread, mma.a) if _is_reordered(thread, mma.b.type) else None
    for step, k in enumerate(range(0, shape_of(mma.a.type)[1], mma.shape[2])):
        places = (rights.at(row, k) for row in range(0, rows, at_once * COLUMNS))
        right = (
            reordered[step]
            if reordered
            else [word for at in places for word in load_matrices(at, element, count=2 * at_once)]
        )
        for column in _first_columns(result):
            words = left(column, k)
            for number, row in enumerate(range(0, rows, COLUMNS)):
                first = result.register_at[row, column]
                some = slice(first, first + 4)
                sums[some] = multiply(words, right[2 * number :][:2], sums[some], element, mma.shape)
    thread.define(mma.value, sums)


@lowers(pipe.Wgmma, when=_is_swapped)
def _wgmma(thread: Thread, mma: pipe.Wgmma) -> None:
    (height, rows, depth), result = mma.shape, Fragment(mma.value.type, int)
    columns, inner = _first_columns(result), shape_of(mma.a.type)[1]
    right, steps = SharedOperand(thread, mma.a, WGMMA_UPPER_WORD, k_major=True), range(0, inner, depth)
    # wgmma.fence must follow every ordinary write to the registers that the group uses.
    sums = [constant(0.0).ssa] * len(result.places)
    if mma.accumulator is not None:
        sums = thread.scalars(thread.tile(mma.accumulator))
    if mma.accumulator is not None or is_tile(mma.b.type):
        sums = inline_ptx.pin(sums)
    if is_tile(mma.b.type):
        held = {at: inline_ptx.pin(_held_words(thread, mma, *at)) for at in product(columns, steps)}
    else:  # a warpgroup's values are one block of the slot, which is as long as all the keys' rows
        skipped = thread.warp // WARPGROUP_WARPS * (height if mma.transposed else inner)
        left = SharedOperand(thread, mma.b, WGMMA_UPPER_WORD, mma.transposed, skipped)
    nvvm.wgmma_fence_aligned()
    for column in columns:
        first = result.register_at[0, column]
        own = slice(first, first + rows // 2)
        if is_tile(mma.b.type):
            operands = [(held[column, k], right.at(0, k)) for k in steps]
            element = element_of(mma.a.type)
            sums[own] = inline_ptx.wgmma_from_registers(
                sums[own], operands, mma.shape, element, b_is_k_major=True
            )
        else:
            descriptors = [(left.at(column, k), right.at(0, k)) for k in steps]
            sums[own] = wgmma_from_shared(mma, sums[own], descriptors, (left.k_major, True))
    nvvm.wgmma_commit_group_sync_aligned()
    thread.define(mma.value, sums)


@lowers(pipe.Tcgen05Mma, when=_is_swapped)
def _tcgen05_mma(thread: Thread, mma: pipe.Tcgen05Mma) -> None:
    (_, rows, depth), inner, place = mma.shape, shape_of(mma.a.type)[1], Slot.of(mma.b.type)
    right = SharedOperand(thread, mma.a, TCGEN05_UPPER_WORD, k_major=True)
    in_smem = (
        SharedOperand(thread, mma.b, TCGEN05_UPPER_WORD, mma.transposed) if place.space == "smem" else None
    )

    def left(column: int, k: int) -> ir.Value:
        if in_smem:
            return in_smem.at(column, k)
        before = place.column if mma.transposed else (place.column + column) // TMEM_LANES * inner
        cells = (before + k) * element_bytes(mma.b.type) // WORD_BYTES
        return tensor_pointer(thread.cta, slot_offset(thread, mma.b) + cells)

    kind = nvvm.Tcgen05MMAKind.F8F6F4 if element_bytes(mma.a.type) == 1 else nvvm.Tcgen05MMAKind.F16
    descriptor = constant(instruction_descriptor(mma, (not in_smem or in_smem.k_major, True))).ssa
    with only_if(elect(thread.cta)):
        for column, k in product(range(0, shape_of(mma.slot.type)[1], TMEM_LANES), range(0, inner, depth)):
            total = tensor_pointer(thread.cta, slot_offset(thread, mma.slot) + column // TMEM_LANES * rows)
            adds = constant(True) if k else thread[mma.accumulate]
            nvvm.tcgen05_mma(kind, cta_group(1), total, left(column, k), right.at(0, k), descriptor, adds.ssa)


def _is_whole_fragments(access: pipe.Read | pipe.Write, bits: int, run: int, rows: int) -> bool:
    """Whether shared memory meets such a tile, of elements of so many `bits`, whose rows divide by `rows`."""
    type_ = access.values[0].type
    if access.space != "smem" or not is_tile(type_) or element_of(type_).width != bits:
        return False
    layout = layout_of(type_)
    is_copied = any(digit.holds_copies for digit in layout.warps)
    is_whole = layout.lanes == (Digit(4, 2, 0), Digit(8, 0, run)) and not is_copied
    return is_whole and layout.registers[0] == Digit(2, 1, 0) and shape_of(type_)[0] % rows == 0


@lowers(pipe.Read, when=lambda _, read: _is_whole_fragments(read, 8, 2, WARP_LANES))
def _read_bytes(thread: Thread, read: pipe.Read) -> None:
    """ldmatrix transposes pairs of bytes. That gives a lane two columns of two rows, which prmt regroups."""
    fragment, words = Fragment(read.values[0].type, int), []
    own_column = thread.warp * fragment.layout.warps[0].columns
    addresses = SharedAddresses(thread, read.slot, thread.cta.lane, own_column)
    for place in fragment.places[::16]:
        words += load_matrices(addresses.at(*place), scalar("f16"), transposed=True)
    selector, mode = constant(0x3120).ssa, nvvm.PermuteMode.DEFAULT
    regrouped = [nvvm.prmt(word.type, word, selector, mode, hi=word) for word in words]
    thread.define(read.values[0], from_words(regrouped, register_type(fragment.type)))


@lowers(pipe.Read, when=lambda _, read: _is_whole_fragments(read, 4, 4, WARP_LANES))
def _read_nibbles(thread: Thread, read: pipe.Read) -> None:
    """ldmatrix gives a lane four columns of two rows, each row in one half of a word."""
    fragment = Fragment(read.values[0].type, int)
    elements: dict[tuple[int, int], Element] = {}
    addresses = SharedAddresses(thread, read.slot, thread.cta.lane, thread.warp * WARP_LANES)
    for first, column in product(
        range(0, fragment.shape[0], WARP_LANES), range(0, fragment.shape[1], WARP_LANES * thread.warps)
    ):
        words = load_matrices(addresses.at(first, column), scalar("f16"), transposed=True)
        for (number, word), nibble, half in product(enumerate(words), range(4), range(2)):
            elements[first + 8 * number + half, column + nibble] = Half(Nibbles(word, nibble, True), half)
    thread.define(read.values[0], [elements[place] for place in fragment.places])


def _is_nibbles_for_mma(thread: Thread, read: pipe.Read) -> bool:
    type_ = read.values[0].type
    if read.space != "smem" or not is_tile(type_) or element_of(type_).width != 4:
        return False
    shape = shape_of(type_)
    return layout_of(type_) == mma_fragments(shape, thread.warps) and shape[1] % WARP_LANES == 0


@lowers(pipe.Read, when=_is_nibbles_for_mma)
def _read_nibble_pairs(thread: Thread, read: pipe.Read) -> None:
    """A lane has one byte of each word. Four lanes read the same four words, and each gathers its bytes."""
    fragment = Fragment(read.values[0].type, int)
    addresses = SharedAddresses(thread, read.slot, thread.origin(fragment.layout)[0], constant(0))
    own = thread.cta.lane % 4 * 0x11 + 0x40
    elements: dict[tuple[int, int], Element] = {}
    for row, first in (place for place in fragment.places if place[1] % WARP_LANES == 0):
        a, b, c, d = _four_words(addresses.at(row, first))
        word = permute(permute(a, b, own), permute(c, d, own), 0x5410).ssa
        for byte, half in product(range(4), range(2)):
            elements[row, first + 8 * byte + half] = Half(Nibbles(word, byte), half)
    thread.define(read.values[0], [elements[place] for place in fragment.places])


@lowers(pipe.Read, when=lambda thread, read: _is_reordered(thread, read.values[0].type))
def _read_reordered(thread: Thread, read: pipe.Read) -> None:
    fragment = Fragment(read.values[0].type, int)
    addresses = SharedAddresses(thread, read.slot, *thread.origin(fragment.layout))
    firsts = (place for place in fragment.places if place[1] % 128 == 0)
    words = {
        (row, first + 8 * number): word.ssa
        for row, first in firsts
        for number, word in enumerate(_four_words(addresses.at(row, first)))
    }
    pairs = (
        Nibbles(words[row, column - column % 8], column % 4, apart=True) for row, column in fragment.places
    )
    thread.define(read.values[0], [Half(pair, register % 2) for register, pair in enumerate(pairs)])


@lowers(
    pipe.Write,
    when=lambda thread, write: thread.cta.has("stmatrix") and _is_whole_fragments(write, 16, 1, 16),
)
def _write_transposed(thread: Thread, write: pipe.Write) -> None:
    fragment, lane = thread.tile(write.values[0]), thread.cta.lane
    first_column = thread.warp * sum(digit.columns for digit in fragment.layout.warps[:1])
    own = lane % 8 + lane // 16 * 8, first_column + lane // 8 % 2 * 8
    addresses = SharedAddresses(thread, write.slot, *own)
    for at in range(0, len(fragment.places), 8):
        words = thread.words(fragment, range(at, at + 8))
        store_matrices(addresses.at(*fragment.places[at]), words, transposed=True)
