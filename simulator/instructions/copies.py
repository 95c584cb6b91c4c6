"""Asynchronous copies: TMA, bulk copies, `cp.async` and `st.async`."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from .. import undefined
from ..barriers import MBarrier
from ..errors import IllegalInstruction, Misaligned, OutOfBounds, Unsupported
from ..lanes import Array, Lanes
from ..machine import Cta, Warp
from ..memory import PARAM_WINDOW, WINDOW_MASK
from ..operands import Binder, Run, Value, elements
from ..operations import Stream, Wait, wait_for
from ..ordering import DONE, PROXY, Access
from ..shared_memory import CHUNK, OFFSET_MASK, Cells, cells_at, tile_cells
from ..tensor_map import TENSOR_MAP_BYTES, TensorMap, decode_tensor_map
from ..traffic import rows_of
from .load_store import check_aligned, skip_cache_hints
from .mbarrier import SharedAddress, barrier_operand
from .registry import instruction, no_effect

_SPACES = ("global", "shared::cta", "shared::cluster")
_TILE_ALIGNMENT = 128
_MAP_ALIGNMENT = 64
# The clock rows that a finished copy advances. An MMA sees what `cp.async` wrote only after a proxy fence.
_GENERIC_PROXY, _ASYNC_PROXY = (DONE,), (DONE, PROXY)
# Where a copy reads or writes global memory: each takes or gives rows of 16 bytes.
Fetch = Callable[[], tuple[Array, Array | None]]
Deposit = Callable[[Array, Array | None], None]


class _Box:
    """The operand `[map, {coordinates}]`."""

    def __init__(self, binder: Binder, text: str) -> None:
        self.rank = int(binder.qualifiers.need("1d", "2d", "3d", "4d", "5d")[0])
        binder.qualifiers.flag("tile")
        pointer, coordinates = elements(text)
        self.pointer = binder.address(pointer)
        self.coordinates = [binder.value(each) for each in elements(coordinates)]
        if len(self.coordinates) != self.rank:
            raise IllegalInstruction(f"rank {self.rank} needs {self.rank} coordinates")

    def at(self, warp: Warp, lane: int) -> tuple[TensorMap, tuple[int, ...]]:
        address = self.pointer.at(warp, lane)
        if address % _MAP_ALIGNMENT:
            raise Misaligned(
                f"a tensor map's address must be a multiple of {_MAP_ALIGNMENT}, not {address:#x}"
            )
        if address & WINDOW_MASK == PARAM_WINDOW:
            encoded = warp.grid.parameters[address - PARAM_WINDOW :][:TENSOR_MAP_BYTES]
            if len(encoded) < TENSOR_MAP_BYTES:
                raise OutOfBounds("the tensor map extends past the kernel's parameters")
        else:
            encoded = warp.grid.memory.bytes_at(address, TENSOR_MAP_BYTES, write=False)
            warp.touch_global(*rows_of(encoded), write=False)
        tensor = decode_tensor_map(encoded.tobytes())
        if len(tensor.dims) != self.rank:
            raise IllegalInstruction(f"the tensor map has rank {len(tensor.dims)}, not {self.rank}")
        if tensor.swizzle not in (0, tensor.box[0] * tensor.element_bytes):
            raise Unsupported(f"a box row narrower than its {tensor.swizzle}-byte swizzle is not modelled")
        corner = tuple((each.at(warp, lane) ^ 1 << 31) - (1 << 31) for each in self.coordinates)
        if corner[0] * tensor.element_bytes % CHUNK:
            raise Misaligned(f"a box must start at a multiple of {CHUNK} bytes, not at element {corner[0]}")
        return tensor, corner


def _tile(offset: int, tensor: TensorMap, cta: Cta) -> Cells:
    if offset % _TILE_ALIGNMENT:
        raise Misaligned(
            f"TMA needs a shared address that is a multiple of {_TILE_ALIGNMENT}, not {offset:#x}"
        )
    cta.shared.check_bounds(offset, offset + tensor.box_bytes)
    return tile_cells(offset, tensor.box_bytes, tensor.swizzle)


def _run_of_bytes(offset: int, nbytes: int, cta: Cta) -> Cells:
    if not nbytes or nbytes % CHUNK:
        raise Misaligned(f"a bulk copy moves a positive multiple of {CHUNK} bytes, not {nbytes}")
    cta.shared.check_bounds(offset, offset + nbytes)
    return tile_cells(offset, nbytes, 0)


class _Delivery:
    """The operands that say where a copy into shared memory lands, and which mbarriers count it."""

    def __init__(self, binder: Binder, space: str, fixed_operands: int) -> None:
        qualifiers = binder.qualifiers
        qualifiers.need("mbarrier::complete_tx::bytes")
        multicast = qualifiers.flag("multicast::cluster")
        self.paired = qualifiers.take("cta_group::1", "cta_group::2") == "cta_group::2"
        operands = binder.operands(fixed_operands + multicast + skip_cache_hints(qualifiers))
        self.target = SharedAddress(binder, operands[0], space)
        self.signal = SharedAddress(binder, operands[fixed_operands - 1], "shared::cluster")
        self.receivers = binder.value(operands[fixed_operands], "b16") if multicast else None
        self.forms = {"TMA load" + ", multicast" * multicast + ", cta_group::2" * self.paired} - {"TMA load"}

    def start(self, warp: Warp, lane: int, cells: Cells, fetch: Fetch) -> None:
        (cta, _), (signalled, offset) = self.target.at(warp, lane), self.signal.at(warp, lane)
        warp.grid.forms |= self.forms
        routes = [(cta, signalled)]
        if self.receivers:
            ctas = multicast_receivers(warp, self.receivers.at(warp, lane))
            # In a pair, the signal goes to whichever CTA has the parity of the given mbarrier's.
            routes = [
                (each, warp.visit(each.rank & ~1 | signalled.rank & 1) if self.paired else each)
                for each in ctas
            ]
        elif cta.rank >> self.paired != signalled.rank >> self.paired:
            raise IllegalInstruction(f"the copy goes to CTA {cta.rank} but signals CTA {signalled.rank}")
        for receiver, counter in routes:
            _deliver(warp, receiver, warp.mbarrier(counter, offset), cells, fetch)


def multicast_receivers(warp: Warp, mask: int) -> list[Cta]:
    return [warp.visit(rank) for rank in range(16) if mask >> rank & 1]


def _deliver(warp: Warp, cta: Cta, barrier: MBarrier, cells: Cells, fetch: Fetch) -> None:
    tick = barrier.tick
    cta.shared.write_async(cells, Access(barrier.agent, tick, warp.place()), warp.clock)
    clock = warp.release()

    def finish() -> None:
        cta.shared.put(cells, *fetch())
        barrier.incoming.remove(operation)
        barrier.complete_bytes(len(cells.index) * cells.width, tick, clock)

    operation = warp.cluster.issue("tma_load", warp.place(), finish)
    barrier.incoming.append(operation)


def _bulk_stream(warp: Warp, lane: int) -> Stream:
    remedy = "the thread that issued the copy must cp.async.bulk.commit_group and wait_group"
    return warp.stream("bulk", remedy, lane)


def _start_store(warp: Warp, lane: int, cells: Cells, deposit: Deposit) -> None:
    shared, stream, place = warp.cta.shared, _bulk_stream(warp, lane), warp.place()
    shared.read(cells.footprint, stream.next_access(place), warp.clock, async_proxy=True)

    def finish() -> None:
        data, marks = shared.get(cells)
        deposit(data, undefined.read_by(marks, place.statement))

    warp.cluster.issue("tma_store", place, finish, stream)


def _directions(binder: Binder) -> tuple[str, str]:
    binder.signals = True
    return binder.qualifiers.need(*_SPACES), binder.qualifiers.need(*_SPACES)


@instruction("cp.async.bulk.tensor")
def tensor_copy(binder: Binder) -> Run:
    into, _ = _directions(binder)
    return _tensor_store(binder) if into == "global" else _tensor_load(binder, into)


@instruction("cp.reduce.async.bulk.tensor")
def tensor_reduction(binder: Binder) -> Run:
    if _directions(binder) != ("global", "shared::cta"):
        raise IllegalInstruction("a tensor reduction goes from shared::cta to global")
    binder.qualifiers.need("add")
    return _tensor_store(binder, adds=True)


def _window(
    warp: Warp, tensor: TensorMap, corner: tuple[int, ...], *, write: bool
) -> tuple[Array, tuple[slice, ...]] | None:
    if window := tensor.window(warp.grid.memory, corner, write=write):
        warp.touch_global(*rows_of(window[0]), write=write)
    return window


def _tensor_load(binder: Binder, space: str) -> Run:
    delivery = _Delivery(binder, space, 3)
    box = _Box(binder, binder.statement.operands[1])

    def start(warp: Warp, lane: int) -> None:
        tensor, corner = box.at(warp, lane)
        warp.grid.forms |= {
            f"TMA load, rank {box.rank}",
            f"TMA load, swizzle {tensor.swizzle}",
        }
        window = _window(warp, tensor, corner, write=False)
        if window and window[0].shape != tensor.box[::-1]:
            warp.grid.forms.add(f"TMA load, rank {box.rank}, partly out of bounds")
        if window and tensor.address_of(corner) >= 2**64:
            warp.grid.forms.add("TMA load, address wraps at 2^64")

        def fetch() -> tuple[Array, None]:
            tile = tensor.empty_box()
            if window:
                tile[window[1]] = window[0]
            return tile.view(np.uint8).reshape(-1, CHUNK), None

        cta, offset = delivery.target.at(warp, lane)
        delivery.start(warp, lane, _tile(offset, tensor, cta), fetch)

    return _in_each_lane(start)


def _tensor_store(binder: Binder, adds: bool = False) -> Run:
    binder.qualifiers.need("bulk_group")
    target, source, *_ = binder.operands(2 + skip_cache_hints(binder.qualifiers))
    box, address = _Box(binder, target), SharedAddress(binder, source, "shared::cta")

    def start(warp: Warp, lane: int, tensor: TensorMap, corner: tuple[int, ...], offset: int) -> None:
        warp.grid.forms |= {f"TMA store, rank {box.rank}", f"TMA store, swizzle {tensor.swizzle}"}
        if adds and tensor.element_bytes != 4:
            raise Unsupported("a tensor reduction is modelled only for FP32")
        warp.grid.forms |= {"TMA store, adding FP32"} if adds else set()
        if min(corner) < 0:
            raise IllegalInstruction(f"a TMA store cannot start at the negative coordinates {corner}")
        window = _window(warp, tensor, corner, write=True)

        def deposit(data: Array, marks: Array | None) -> None:
            if window is None:
                return
            view, inside = window
            if marks is not None:
                marks = marks.reshape(*tensor.box[::-1], -1)[inside]
                warp.require_defined(marks if marks.any() else None, "is stored to global memory")
            tile = data.view(view.dtype).reshape(tensor.box[::-1])[inside]
            with np.errstate(all="ignore"):
                view[...] = (view.view(np.float32) + tile.view(np.float32)).view(view.dtype) if adds else tile

        _start_store(warp, lane, _tile(offset, tensor, warp.cta), deposit)

    def run(warp: Warp, lanes: Lanes) -> None:
        issued = [((*box.at(warp, lane), address.at(warp, lane)[1]), lane) for lane in reversed(lanes.ids)]
        # Lanes that all issue the same store write the same bytes, so one of them stands for the rest.
        for store, lane in issued if adds else dict(issued).items():
            start(warp, lane, *store)

    return run


def _in_each_lane(start: Callable[[Warp, int], None]) -> Run:
    def run(warp: Warp, lanes: Lanes) -> None:
        for lane in lanes.ids:
            start(warp, lane)

    return run


@instruction("cp.async.bulk")
def bulk_copy(binder: Binder) -> Run:
    into, out_of = _directions(binder)
    if (into == "global") == (out_of == "global"):
        raise Unsupported("a bulk copy is modelled only between global and shared memory")
    target, source, size_text, *_ = binder.operands(3, 6)
    size, address = binder.value(size_text), binder.address(target if into == "global" else source)

    def global_rows(warp: Warp, lane: int) -> Array:
        start = address.at(warp, lane)
        check_aligned(np.array([start], np.uint64), CHUNK, "global")
        data = warp.grid.memory.bytes_at(start, size.at(warp, lane), write=into == "global")
        warp.touch_global(*rows_of(data), write=into == "global")
        return data.reshape(-1, CHUNK)

    if into == "global":
        binder.qualifiers.need("bulk_group")
        binder.operands(3 + skip_cache_hints(binder.qualifiers))
        shared = SharedAddress(binder, source, out_of)

        def store(warp: Warp, lane: int) -> None:
            warp.grid.forms.add("bulk store")
            cells = _run_of_bytes(shared.at(warp, lane)[1], size.at(warp, lane), warp.cta)
            rows = global_rows(warp, lane)

            def deposit(data: Array, marks: Array | None) -> None:
                warp.require_defined(marks, "is stored to global memory")
                rows[...] = data

            _start_store(warp, lane, cells, deposit)

        return _in_each_lane(store)

    delivery = _Delivery(binder, into, 4)

    def load(warp: Warp, lane: int) -> None:
        warp.grid.forms.add("bulk load")
        cta, offset = delivery.target.at(warp, lane)
        cells, rows = _run_of_bytes(offset, size.at(warp, lane), cta), global_rows(warp, lane)
        delivery.start(warp, lane, cells, lambda: (rows, None))

    return _in_each_lane(load)


@instruction("st.async")
def store_and_signal(binder: Binder) -> Run:
    binder.signals = True
    binder.qualifiers.flag("weak")
    binder.qualifiers.need("b32")
    delivery = _Delivery(binder, binder.qualifiers.need("shared::cluster"), 3)
    word = binder.value(binder.statement.operands[1])

    def store(warp: Warp, lane: int) -> None:
        warp.grid.forms.add("st.async")
        cells = cells_at(np.array([delivery.target.at(warp, lane)[1]]), 4)
        data = np.array([[word.at(warp, lane)]], np.uint32).view(np.uint8)
        delivery.start(warp, lane, cells, lambda: (data, None))

    return _in_each_lane(store)


@instruction("cp.async.bulk.prefetch")
def bulk_prefetch(binder: Binder) -> Run:
    qualifiers = binder.qualifiers
    qualifiers.need("L2")
    qualifiers.need("global")
    skip_cache_hints(qualifiers)
    if qualifiers.flag("tensor"):
        _Box(binder, binder.operands(1, 2)[0])
    return no_effect


def _bulk_streams(warp: Warp, lanes: Lanes) -> list[Stream]:
    return [
        stream for (kind, lane), stream in warp.streams.items() if kind == "bulk" and lanes.bits >> lane & 1
    ]


@instruction("cp.async.bulk.commit_group")
def bulk_commit(binder: Binder) -> Run:
    def run(warp: Warp, lanes: Lanes) -> None:
        for stream in _bulk_streams(warp, lanes):
            stream.commit()

    return run


def _wait_for_groups(warp: Warp, streams: list[Stream], keep: int, rows: tuple[int, ...]) -> Wait | None:
    retired = [(stream, *stream.retire(keep)) for stream in streams]

    def resume() -> None:
        for stream, tick, _ in retired:
            known = warp.clock[:, stream.agent.index]
            for row in rows:
                known[row] = max(known[row], tick)

    return wait_for([last for _, _, last in retired if last], "its copies", resume)


@instruction("cp.async.bulk.wait_group")
def bulk_wait(binder: Binder) -> Run:
    binder.qualifiers.flag("read")
    keep = binder.constant(*binder.operands(1))
    return lambda warp, lanes: _wait_for_groups(warp, _bulk_streams(warp, lanes), keep, _ASYNC_PROXY)


def _copy_stream(warp: Warp) -> Stream:
    return warp.stream("cp.async", "wait for the copy with cp.async.wait_group or cp.async.mbarrier.arrive")


@instruction("cp.async.ca", "cp.async.cg")
def thread_copy(binder: Binder) -> Run:
    qualifiers = binder.qualifiers
    qualifiers.need("shared", "shared::cta")
    qualifiers.need("global")
    hints = skip_cache_hints(qualifiers)
    operands = binder.operands(3 + hints, 4 + hints)
    target, source, width = (
        binder.address(operands[0]),
        binder.address(operands[1]),
        binder.constant(operands[2]),
    )
    if width not in ((16,) if ".cg" in binder.statement.opcode else (4, 8, 16)):
        raise IllegalInstruction(f"this cannot copy {width} bytes")
    limit: Value | None = binder.value(operands[3]) if len(operands) > 3 + hints else None
    ignores = limit is not None and binder.register_bits(operands[3]) == 1

    def run(warp: Warp, lanes: Lanes) -> None:
        sizes = np.full(lanes.count, width) if limit is None else limit.array(warp, lanes)
        sizes = np.where(sizes, 0, width) if ignores else sizes
        if sizes.max() > width:
            raise IllegalInstruction(f"a source size of {sizes.max()} exceeds the copy's {width} bytes")
        sources, data = source.array(warp, lanes), np.zeros((lanes.count, width), np.uint8)
        for size in set(sizes.tolist()) - {0}:
            check_aligned(sources[sizes == size], width, "global")
            warp.touch_global(sources[sizes == size], size, write=False)
            data[sizes == size, :size] = warp.grid.memory.gather(sources[sizes == size], size)
        cells = own_shared_cells(warp, target.array(warp, lanes), width)
        shared, stream = warp.cta.shared, _copy_stream(warp)
        shared.write(cells, stream.next_access(warp.place()), warp.clock)
        warp.cluster.issue("cp_async", warp.place(), lambda: shared.put(cells, data), stream)

    return run


def own_shared_cells(warp: Warp, addresses: Array, width: int) -> Cells:
    for extreme in (addresses.min(), addresses.max()):
        warp.shared_at(int(extreme), remote=False)
    return cells_at(addresses & OFFSET_MASK, width)


@instruction("cp.async.commit_group")
def thread_commit(binder: Binder) -> Run:
    return lambda warp, lanes: _copy_stream(warp).commit()


@instruction("cp.async.wait_group", "cp.async.wait_all")
def thread_wait(binder: Binder) -> Run:
    everything = "wait_all" in binder.statement.opcode
    keep = 0 if everything else binder.constant(*binder.operands(1))

    def run(warp: Warp, lanes: Lanes) -> Wait | None:
        stream = _copy_stream(warp)
        if everything:
            stream.commit()
        return _wait_for_groups(warp, [stream], keep, _GENERIC_PROXY)

    return run


def arrive_after(warp: Warp, stream: Stream, barrier: MBarrier, count: int, rows: tuple[int, ...]) -> None:
    """Arrive on `barrier` once everything issued so far to `stream` has completed."""
    clock = warp.release()
    clock[rows, stream.agent.index] = stream.issued

    def finish() -> None:
        barrier.incoming.remove(operation)
        barrier.check_usable(clock)
        barrier.last_async_arrival = Access(barrier.agent, barrier.tick, operation.place)
        barrier.arrive(count, clock)

    operation = warp.cluster.issue("commit", warp.place(), finish, stream)
    barrier.incoming.append(operation)


@instruction("cp.async.mbarrier.arrive")
def thread_arrive(binder: Binder) -> Run:
    counted = binder.qualifiers.flag("noinc")
    address = barrier_operand(binder, *binder.operands(1), remote=False)

    def run(warp: Warp, lanes: Lanes) -> None:
        pointers = address.value.each(warp, lanes)
        for pointer in dict.fromkeys(pointers):
            barrier, count = address.barrier(warp, pointer), pointers.count(pointer)
            if not counted:
                barrier.pending += count
            arrive_after(warp, _copy_stream(warp), barrier, count, _GENERIC_PROXY)

    return run
