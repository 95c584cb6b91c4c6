"""Where slots are, and copies between them and registers or global memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from mlir import ir
from mlir.dialects import llvm, nvvm

from attnc.dialects import pipe, warp
from attnc.dialects.control import only_if
from attnc.dialects.creation import after
from attnc.dialects.layout import (
    SWIZZLE_PERIOD,
    TMEM_LANES,
    VECTOR_BYTES,
    WARP_LANES,
    WORD_BYTES,
    MemoryLayout,
    in_packed_memory,
    in_shared_memory,
    in_tensor_memory,
    mma_fragments,
)
from attnc.dialects.steps import covers
from attnc.dialects.tile import STREAM
from attnc.dialects.traversal import ancestors, definer, users
from attnc.dialects.types import Slot, element_bits, element_bytes, i32, integer, is_tile, shape_of
from attnc.dialects.values import Val, constant, constant_of, lift, select

from ..pipe.allocate_smem import BARRIER_BYTES
from .inline_ptx import l2_policy, load_with_maximum, pin, store_and_signal
from .parameters import CLUSTER_SPACE, SHARED_SPACE, TENSOR_SPACE, pointer_type
from .thread import Cta, Element, Fragment, Half, Thread, from_words, join, lowers, register_type, words_of

# Columns for each tcgen05.ld or tcgen05.st. With wider streamed pieces, ptxas runs ahead until it spills.
TMEM_COPY_COLUMNS, TMEM_STREAMED_COLUMNS = 32, 16
WIDENING_REGISTERS = 24  # addresses, scales and temporaries


def memory_layout(slot: ir.Value) -> MemoryLayout:
    """A slice of a slot has the slot's rows, so its blocks are where the slot's are."""
    width, place = element_bytes(slot.type), Slot.of(slot.type)
    rows, columns = shape_of(slot.type)
    if place.space == "tmem":
        return in_tensor_memory(width)
    if element_bits(slot.type) < 8:
        return in_packed_memory((rows, place.column + columns), element_bits(slot.type))
    return in_shared_memory((rows, place.column + columns), width, place.plain)


def slot_offset(thread: Thread, slot: ir.Value) -> Val:
    """In bytes from the start of shared memory, or columns from the start of tensor memory."""
    channel = thread.cta.channels[Slot.of(slot.type).channel]
    return thread[slot] * channel.stride + channel.offset


def shared_pointer(cta: Cta, offset: Any) -> ir.Value:
    """Add in 32 bits, and only then make a pointer, which LLVM keeps in 64."""
    return llvm.inttoptr(pointer_type(SHARED_SPACE), (cta.smem + offset).ssa)


def tensor_pointer(cta: Cta, offset: Any) -> ir.Value:
    assert cta.tmem is not None
    return llvm.inttoptr(pointer_type(TENSOR_SPACE), (cta.tmem + offset).ssa)


def barrier_pointer(cta: Cta, channel: str, side: str, index: Any) -> ir.Value:
    ring = cta.channels[channel]
    return shared_pointer(cta, (index + ring.depth * (side == "empty")) * BARRIER_BYTES + ring.barriers)


@lowers(pipe.SlotAt)
def _slot(thread: Thread, slot: pipe.SlotAt) -> None:
    thread.values[slot.slot] = thread.values[slot.index]


def in_cta(pointer: ir.Value, rank: Any) -> ir.Value:
    """The same place in the shared memory of another CTA of the cluster."""
    return nvvm.mapa(pointer_type(CLUSTER_SPACE), pointer, lift(rank).ssa)


def whole_cluster(cta: Cta) -> ir.Value:
    return constant((1 << cta.ctas) - 1, integer(16)).ssa


def _in_space(pointer: ir.Value, space: int) -> ir.Value:
    """A CTA's own addresses are also addresses in its cluster's window."""
    return llvm.inttoptr(pointer_type(space), llvm.ptrtoint(i32(), pointer))


def choose_policy(evict_first: Val) -> ir.Value:
    """A policy takes a dozen instructions, which neither LLVM nor ptxas moves out of the key loop."""
    with after(origin) if (origin := definer(evict_first.ssa)) else nullcontext():
        return select(evict_first, Val(l2_policy("evict_first")), Val(l2_policy("evict_unchanged"))).ssa


@lowers(pipe.TmaLoad)
def _tma_load(thread: Thread, load: pipe.TmaLoad) -> None:
    cta, within = thread.cta, memory_layout(load.slot).offset(thread[load.row], thread[load.column])
    destination = shared_pointer(cta, slot_offset(thread, load.slot) + within)
    barrier = barrier_pointer(cta, load.channel, "full", thread[load.slot])
    options: dict[str, Any] = {"is_cta_only": True}
    if load.to == "all":
        destination, options = _in_space(destination, CLUSTER_SPACE), {"multicast_mask": whole_cluster(cta)}
    elif load.to == "leader":
        destination, options = _in_space(destination, CLUSTER_SPACE), {"group": nvvm.CTAGroupKind.CTA_2}
        barrier = _in_space(in_cta(barrier, 0), SHARED_SPACE)
    if constant_of(load.evict_first) != 0:
        options["l2_cache_hint"] = choose_policy(thread[load.evict_first])
    tensor_map, place = cta.parameters.tensor_map(load.tensor_map), [thread[x].ssa for x in load.coordinates]
    with only_if(thread[load.issue]):
        nvvm.cp_async_bulk_tensor_shared_cluster_global(
            destination, tensor_map, place, barrier, [], **options
        )


@lowers(pipe.Multicast)
def _multicast(thread: Thread, multicast: pipe.Multicast) -> None:
    cta, slot = thread.cta, multicast.slot
    target = shared_pointer(cta, slot_offset(thread, slot))
    barrier = barrier_pointer(cta, multicast.channel, "full", thread[slot])
    with only_if(cta.lane < cta.ctas):
        store_and_signal(in_cta(target, cta.lane), thread[multicast.value].ssa, in_cta(barrier, cta.lane))


class SharedAddresses:
    """Addresses in a slot, at fixed distances from a thread's own row and column.

    The two must set different bits of an offset. The swizzle then acts on each separately.
    """

    def __init__(self, thread: Thread, slot: ir.Value, row: Val, column: Val) -> None:
        layout = self._layout = memory_layout(slot)
        self._first_column = Slot.of(slot.type).column
        self._own = thread.cta.smem + slot_offset(thread, slot) + layout.swizzle(layout.offset(row, column))
        if layout.swizzled:  # or LLVM computes every address before the key loop, and they spill
            self._own = Val(pin([self._own.ssa])[0])

    def hide_uniform_part(self, lane: Val) -> None:
        self._own = warp.from_lane(self._own, lane)

    def at(self, row: int, column: int) -> ir.Value:
        fixed = self._layout.offset(row, column + self._first_column)
        low = fixed % SWIZZLE_PERIOD if self._layout.swizzled else 0
        return llvm.inttoptr(
            pointer_type(SHARED_SPACE), ((self._own ^ self._layout.swizzle(low)) + (fixed - low)).ssa
        )


def _shared_addresses(thread: Thread, slot: ir.Value, fragment: Fragment) -> Callable[[int], ir.Value]:
    addresses = SharedAddresses(thread, slot, *thread.origin(fragment.layout))
    return lambda register: addresses.at(*fragment.places[register])


def _word_vector(count: int) -> ir.Type:
    return ir.VectorType.get([count], i32())


def _has_columns_on_lanes(fragment: Fragment) -> bool:
    return any(digit.columns for digit in fragment.layout.lanes)


def _tensor_shape(fragment: Fragment) -> Any:
    """A tile whose columns lie on the lanes is moved as the fragments of mma.sync."""
    shapes = nvvm.Tcgen05LdStShape
    if not _has_columns_on_lanes(fragment):
        return shapes.SHAPE_32X32B
    return shapes.SHAPE_16X256B if element_bytes(fragment.type) == WORD_BYTES else shapes.SHAPE_16X128B


def _tensor_address(thread: Thread, slot: ir.Value, fragment: Fragment, register: int) -> ir.Value:
    lane, column = thread.warp * WARP_LANES, register
    if _has_columns_on_lanes(fragment):
        row, own = fragment.places[register]
        lane += WARP_LANES // 2 * bool(own % TMEM_LANES)  # the warp's second instruction
        column = (Slot.of(slot.type).column + own) // TMEM_LANES * fragment.shape[0] + row
    return tensor_pointer(thread.cta, slot_offset(thread, slot) + memory_layout(slot).offset(lane, column))


def _registers_per_copy(slot: ir.Value, fragment: Fragment, streamed: bool) -> int:
    if Slot.of(slot.type).space == "smem":
        return min(fragment.run, 8 * VECTOR_BYTES // element_bits(fragment.type))
    count = fragment.shape[0] // 2 if _has_columns_on_lanes(fragment) else len(fragment.places)
    return min(count & -count, TMEM_STREAMED_COLUMNS if streamed else TMEM_COPY_COLUMNS)


def finish_tmem_loads(thread: Thread) -> None:
    if thread.is_loading_tmem:
        nvvm.tcgen05_wait(nvvm.Tcgen05WaitKind.LOAD)
        thread.is_loading_tmem = False


@lowers(pipe.Read)
def _read(thread: Thread, read: pipe.Read) -> None:
    slot, first = read.slot, read.values[0]
    if not is_tile(first.type):
        for position, value in enumerate(read.values):
            address = shared_pointer(thread.cta, slot_offset(thread, slot) + position * WORD_BYTES)
            # Through a shuffle, ptxas knows that loops on this value are uniform, and so are their counters.
            thread.values[value] = warp.from_lane(Val(llvm.load(i32(), address)), 0).ssa
        return
    fragment, element = Fragment(first.type, int), register_type(first.type)
    piece = _registers_per_copy(slot, fragment, read.streamed)
    piece_bytes, starts = piece * element_bits(element) // 8, range(0, len(fragment.places), piece)
    words = _word_vector(max(1, piece_bytes // WORD_BYTES))

    def from_tensor_memory(registers: range) -> list[Element]:
        shape = _tensor_shape(fragment)
        loaded = [
            nvvm.tcgen05_ld(words, shape, _tensor_address(thread, slot, fragment, at)) for at in registers
        ]
        # Uses of the registers wait by themselves. Only what overwrites the columns needs wait::ld.
        thread.is_loading_tmem = True
        if not read.streamed or any(map(pipe.Write.match, users(slot))):
            finish_tmem_loads(thread)
        return from_words(pin([word for vector in loaded for word in words_of(vector)]), element)

    def streamed(register: int) -> Element:
        start = register - register % piece
        return thread.once((fragment, "piece", start), lambda: from_tensor_memory(range(start, start + 1)))[
            register - start
        ]

    def from_shared_memory(register: int) -> Element:
        address = thread.once((fragment, "address"), lambda: _shared_addresses(thread, slot, fragment))
        start = register - register % piece
        loaded = thread.once(
            (fragment, "piece", start),
            lambda: words_of(llvm.load(words, address(start), alignment=piece_bytes)),
        )
        return from_words(loaded, element)[register - start]

    if read.space == "smem" and read.streamed:
        thread.stream(first, from_shared_memory)
    elif read.space == "smem" and element_bits(element) == 4 and piece == 2:
        address = _shared_addresses(thread, slot, fragment)
        loaded = [Val(llvm.load(integer(8), address(at))).to(i32(), unsigned=True).ssa for at in starts]
        thread.define(first, [each for byte in loaded for each in from_words([byte], element)[:piece]])
    elif read.space == "smem" and piece_bytes < WORD_BYTES:
        address, pair = _shared_addresses(thread, slot, fragment), ir.VectorType.get([piece], element)
        pairs = [llvm.load(pair, address(at), alignment=piece) for at in starts]
        thread.define(first, [Half(each, lane) for each in pairs for lane in range(piece)])
    elif read.space == "smem":
        address = _shared_addresses(thread, slot, fragment)
        loaded = [llvm.load(words, address(at), alignment=piece_bytes) for at in starts]
        thread.define(first, from_words([word for vector in loaded for word in words_of(vector)], element))
    elif read.finds_maximum:
        pieces = [load_with_maximum(_tensor_address(thread, slot, fragment, at), piece) for at in starts]
        nvvm.tcgen05_wait(nvvm.Tcgen05WaitKind.LOAD)
        pinned = [pin(each) for each in pieces]
        thread.define(first, [value for *values, _ in pinned for value in values])
        thread.maxima[first] = [each[-1] for each in pinned]
    elif read.streamed:
        thread.stream(first, streamed)
    else:
        thread.define(first, from_tensor_memory(starts))


def store_matrices(address: ir.Value, words: Sequence[ir.Value], transposed: bool = False) -> None:
    """Each word is what a lane holds of 8 rows of 16 bytes. Each lane gives the address of one row."""
    shape = ir.Attribute.parse("#nvvm.ld_st_matrix_shape<m = 8, n = 8>")
    order = nvvm.MMALayout.col if transposed else nvvm.MMALayout.row
    nvvm.stmatrix(address, words, order, shape, nvvm.LdStMatrixEltType.B16)


def _is_whole_matrices(thread: Thread, fragment: Fragment) -> bool:
    (rows, columns), is_narrow = fragment.shape, element_bytes(fragment.type) == 2
    fits = rows % (16 * thread.warps) == 0 and columns % 16 == 0 and thread.cta.has("stmatrix")
    return is_narrow and fits and fragment.layout == mma_fragments(fragment.shape, thread.warps)


def widen_ahead(thread: Thread, slot: ir.Value) -> None:
    """Where a key loop has one slot for a widened tile, registers are the second, if there are enough."""
    write = next(filter(None, map(pipe.Write.match, users(slot))), None)
    if not (write and write.space == "smem" and covers("widen", write.channel)):
        return
    value, is_streamed = write.values[0], any(STREAM in op.attributes for op in ancestors(write.op))
    if is_streamed and thread.cta.channels[write.channel].depth == 1 and value in thread.deferred:
        count = len(thread.tile(value).places) * element_bytes(value.type) // WORD_BYTES
        if count + WIDENING_REGISTERS <= (thread.role.registers or 0):
            thread.compute_now(value)


@lowers(pipe.Write)
def _write(thread: Thread, write: pipe.Write) -> None:
    slot = write.slot
    fragment = thread.tile(write.values[0])
    if not is_tile(fragment.type):
        with only_if(thread.is_first_copy(fragment.layout)):
            for position, value in enumerate(write.values):
                llvm.store(
                    thread[value].ssa,
                    shared_pointer(thread.cta, slot_offset(thread, slot) + position * WORD_BYTES),
                )
        return
    if _is_whole_matrices(thread, fragment):
        lane = thread.cta.lane
        addresses = SharedAddresses(thread, slot, thread.warp * 16 + lane % 16, lane // 16 * 8)
        for at in range(0, len(fragment.places), 8):
            store_matrices(addresses.at(*fragment.places[at]), thread.words(fragment, range(at, at + 8)))
        return
    piece = _registers_per_copy(slot, fragment, streamed=element_bytes(fragment.type) == WORD_BYTES)
    starts = range(0, len(fragment.places), piece)
    pack = thread.scalars_at if piece == 1 and element_bytes(fragment.type) < WORD_BYTES else thread.words
    vectors = (join(pack(fragment, range(at, at + piece))).ssa for at in starts)
    if write.space == "tmem":
        for at, vector in zip(starts, vectors, strict=True):
            nvvm.tcgen05_st(_tensor_shape(fragment), _tensor_address(thread, slot, fragment, at), vector)
        return
    address, is_first = _shared_addresses(thread, slot, fragment), thread.is_first_copy(fragment.layout)
    for at, vector in zip(starts, vectors, strict=True):
        target = address(at)
        with only_if(is_first):
            llvm.store(vector, target, alignment=piece * element_bytes(fragment.type))
