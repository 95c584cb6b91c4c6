"""Atomic updates of global memory."""

from __future__ import annotations

from functools import reduce

from mlir.dialects import llvm, nvvm

from attnc.dialects import pipe, tile, warp
from attnc.dialects.control import only_if
from attnc.dialects.layout import Digit, Layout
from attnc.dialects.types import is_float, shape_of
from attnc.dialects.values import Val, unbroadcast

from .global_memory import confined
from .slots import memory_layout, shared_pointer, slot_offset
from .synchronization import elect
from .thread import Element, Thread, lowers


@lowers(pipe.TmaAdd)
def _tma_add(thread: Thread, add: pipe.TmaAdd) -> None:
    cta, (first, *place) = thread.cta, (thread[each] for each in add.coordinates)
    with only_if(elect(cta)):
        for column in range(0, int(add.tensor_map["dims"][0]), add.tensor_map["box"][0]):
            source = shared_pointer(
                cta, slot_offset(thread, add.slot) + memory_layout(add.slot).offset(0, column)
            )
            corner = [each.ssa for each in (first + column, *place)]
            tensor_map = cta.parameters.tensor_map(add.tensor_map)
            nvvm.cp_async_bulk_tensor_reduce(tensor_map, source, nvvm.TMAReduxKind.ADD, corner)
        nvvm.cp_async_bulk_commit_group()
        nvvm.cp_async_bulk_wait_group(0, read=True)


@lowers(tile.Scatter)
def _scatter(thread: Thread, scatter: tile.Scatter) -> None:
    """L2 takes updates of one address one at a time, so a warp first combines those that it can."""
    value, indices = thread.tile(scatter.value), [thread.tile(index) for index in scatter.indices]
    shapes = [shape_of(unbroadcast(index).type) for index in scatter.indices]
    by_row, by_column = (any(shape[axis] > 1 for shape in shapes) for axis in (0, 1))
    groups: dict[tuple[int, int], list[int]] = {}
    for register, (row, column) in enumerate(value.places):
        groups.setdefault((row * by_row, column * by_column), []).append(register)

    lanes, partners, distance = [], [], 1
    for digit in value.layout.lanes:
        is_combined = (digit.rows and not by_row) or (digit.columns and not by_column)
        partners += [distance << bit for bit in range(digit.size.bit_length() - 1) if is_combined]
        lanes.append(Digit(digit.size, 0, 0) if is_combined else digit)
        distance *= digit.size
    is_first = thread.is_first_copy(Layout((), tuple(lanes), value.layout.warps))

    combine = tile.COMBINE[scatter.kind]
    for registers in groups.values():
        total = reduce(combine, map(Val, thread.scalars_at(value, registers)))
        for partner in partners:
            total = combine(total, warp.from_partner(total, partner))
        place = [thread.element(index, registers[0]) for index in indices]
        _update(thread, scatter, place, total, is_first & total.ne(0))


def _update(thread: Thread, scatter: tile.Scatter, place: list[Element], value: Val, wanted: Val) -> None:
    operations = llvm.AtomicBinOp
    adds = operations.fadd if is_float(value.type) else operations.add
    with only_if(wanted), thread.scope():
        indices = confined(thread, scatter.array, place)
        address = thread.cta.parameters.element_address(scatter.array, value.type, indices, len(place))
        operation = adds if scatter.kind == "sum" else operations.max
        llvm.atomicrmw(operation, address, value.ssa, llvm.AtomicOrdering.monotonic, syncscope="device")
