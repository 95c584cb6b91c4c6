"""Rows copied to a slot by cp.async."""

from __future__ import annotations

from itertools import product

from mlir import ir
from mlir.dialects import llvm, nvgpu

from attnc.dialects import pipe, warp
from attnc.dialects.control import only_if
from attnc.dialects.layout import SWIZZLE_BYTES, VECTOR_BYTES, WARP_LANES, WORD_BYTES, Layout, coordinates
from attnc.dialects.traversal import users
from attnc.dialects.types import Slot, element_bytes, i32, integer, layout_of, shape_of
from attnc.dialects.values import Val, constant, constant_of, select

from .inline_ptx import copy_with_policy
from .parameters import offset_pointer
from .slots import SharedAddresses, choose_policy
from .thread import Thread, lowers, register_type
from .warp_mma import as_index, as_memref

# A wide row's copies share one address, which saves registers. Narrower rows are 5% slower that way.
WIDE_ROW = 256
ROW_LANES = SWIZZLE_BYTES // VECTOR_BYTES
Line = tuple[int, ir.Value, ir.Value]  # a row, its address, and whether to read it


class _Copier:
    """Copies to fixed distances from a thread's own row and column of the slot."""

    def __init__(self, thread: Thread, gather: pipe.Gather, row: Val, column: Val) -> None:
        self._element, self._policy = register_type(gather.slot.type), None
        self._addresses = SharedAddresses(thread, gather.slot, row, column)
        if gather.evict_first:
            parameter = thread.cta.parameters.number(gather.evict_first, i32())
            with ir.InsertionPoint.at_block_begin(parameter.ssa.owner):
                self._policy = choose_policy(parameter.ne(0))
            # Given a policy and an address with a uniform part, ptxas writes an illegal instruction.
            self._addresses.hide_uniform_part(thread.cta.lane)

    def copy(self, row: int, column: int, source: ir.Value, elements: int, wanted: Val) -> None:
        element, target, width = self._element, self._addresses.at(row, column), element_bytes(self._element)
        if self._policy is not None:
            copy_with_policy(target, source, elements * width, (wanted * width).ssa, self._policy)
            return
        nvgpu.device_async_copy(
            *as_memref(target, element),
            *as_memref(source, element),
            elements,
            src_elements=as_index(wanted),
            bypass_l1=elements * width == VECTOR_BYTES,
        )


@lowers(pipe.Gather)
def _gather(thread: Thread, gather: pipe.Gather) -> None:
    (_gather_words if Slot.of(gather.slot.type).plain else _gather_vectors)(thread, gather)


def _gather_words(thread: Thread, gather: pipe.Gather) -> None:
    """Each thread copies whole rows. Elements narrower than a word must be adjacent."""
    valid, element = thread.tile(gather.valid), register_type(gather.slot.type)
    piece = WORD_BYTES // element_bytes(element)
    copier = _Copier(thread, gather, thread.origin(valid.layout)[0], constant(0))
    places = zip(*(thread.scalars(thread.tile(index)) for index in gather.indices), strict=True)
    lines = list(zip(valid.places, places, thread.scalars(valid), strict=True))
    with only_if(thread.is_first_copy(valid.layout)):
        for ((row, _), place, wanted), column in product(lines, range(0, gather.depth, piece)):
            source = _row_address(thread, gather, element, [Val(x) for x in place], column, piece > 1)
            copier.copy(row, column, source, piece, select(wanted, piece, 0))


def find_rows_ahead(thread: Thread, slot: ir.Value) -> None:
    """Pass the rows' addresses round before the wait for their slot, so that its copies start at once."""
    gather = next(filter(None, map(pipe.Gather.match, users(slot))), None)
    if gather and gather.by_lanes and all(x in thread.values for x in (gather.valid, *gather.indices)):
        _own_rows(thread, gather)


def _own_rows(thread: Thread, gather: pipe.Gather) -> tuple[Val, list[Line]]:
    """Return the first row that the thread copies vectors of, and each such row's distance from that."""
    valid, element = thread.tile(gather.valid), register_type(gather.slot.type)
    places = tuple(zip(*(thread.scalars(thread.tile(index)) for index in gather.indices), strict=True))
    first = valid.layout.lanes[0]

    def held() -> list[Line]:
        sources = [_row_address(thread, gather, element, [Val(x) for x in place]) for place in places]
        return list(zip((row for row, _ in valid.places), sources, thread.scalars(valid), strict=True))

    def from_their_lanes() -> tuple[Val, list[Line]]:
        own, lines = thread.cta.lane // ROW_LANES, []
        for row, source, wanted in held():
            address, mask = Val(llvm.ptrtoint(integer(64), source)), warp.ballot(Val(wanted)) >> own
            for ahead in range(0, first.size, WARP_LANES // ROW_LANES):
                passed = llvm.inttoptr(source.type, warp.from_lane(address, own + ahead).ssa)
                lines.append((row + ahead, passed, (mask & 1 << ahead).ne(0).ssa))
        return own + coordinates(valid.layout.warps, thread.warp)[0], lines

    if first.holds_copies:
        lines = held()
        return thread.origin(valid.layout)[0], lines
    return thread.once((gather.array, gather.valid, places), from_their_lanes)


def _gather_vectors(thread: Thread, gather: pipe.Gather) -> None:
    """Eight lanes copy 128 bytes of a row. cp.async writes zeros in place of what it is told not to read."""
    element, columns = register_type(gather.slot.type), shape_of(gather.slot.type)[1]
    piece, block = (size // element_bytes(element) for size in (VECTOR_BYTES, SWIZZLE_BYTES))
    own_column, (own_row, lines) = thread.cta.lane % ROW_LANES * piece, _own_rows(thread, gather)
    copier, start = _Copier(thread, gather, own_row, own_column), constant_of(gather.column)
    with only_if(thread.is_first_copy(Layout((), (), layout_of(gather.valid.type).warps))):
        for (row, source, wanted), first in product(lines, range(0, columns, block)):
            if start is not None and columns >= WIDE_ROW and start + first + block <= gather.depth:
                count, own = select(wanted, piece, 0), offset_pointer(source, own_column, element)
                address = offset_pointer(own, constant(start + first), element)
            else:
                column = own_column + first + thread[gather.column]
                count = select(wanted, (gather.depth - column).clamp(0, piece), 0)
                address = offset_pointer(source, select(count > 0, column, 0), element)
            copier.copy(row, first, address, piece, count)


def _row_address(
    thread: Thread,
    gather: pipe.Gather,
    element: ir.Type,
    place: list[Val],
    column: int = 0,
    contiguous: bool = True,
) -> ir.Value:
    def in_array(array: str, indices: list[Val]) -> ir.Value:
        whole = [*indices, constant(column)] if column else indices
        return thread.cta.parameters.element_address(array, element, whole, len(indices) + 1, contiguous)

    if gather.second is None:
        return in_array(gather.array, place)
    first, second = (in_array(array, place[1:]) for array in (gather.array, gather.second))
    return llvm.select(place[0].ne(0).ssa, second, first)
