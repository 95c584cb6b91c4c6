"""Arguments, and ordinary reads and writes of global memory."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from mlir import ir
from mlir.dialects import llvm, nvvm

from attnc.dialects import tile, warp
from attnc.dialects.control import if_else, only_if
from attnc.dialects.layout import VECTOR_BYTES, WARP_LANES, coordinates
from attnc.dialects.types import element_bytes, element_of, i32, integer, is_tile, scalar
from attnc.dialects.values import Val, constant, elementwise, lift, select

from .elementwise import widen_e4m3
from .parameters import offset_pointer
from .slots import shared_pointer, store_matrices
from .thread import Element, Fragment, Half, Shifted, Thread, join, lowers, register_type, words_of

QUAD = 4
REGISTERS_PER_BRANCH = 16  # one streamed piece of tensor memory


@lowers(tile.Argument)
def _argument(thread: Thread, argument: tile.Argument) -> None:
    thread.values[argument.value] = thread.cta.parameters.number(argument.formula, argument.value.type).ssa


@lowers(tile.AwaitLaunch)
def _await_launch(thread: Thread, _: tile.AwaitLaunch) -> None:
    if not thread.cta.is_before_hopper:  # where launches never overlap
        nvvm.griddepcontrol(nvvm.GridDepActionKind.wait)


@lowers(tile.Claim)
def _claim(thread: Thread, claim: tile.Claim) -> None:
    counter = thread.cta.parameters.element_address(claim.array, i32(), [], 1)

    def add_one() -> list[ir.Value]:
        operation, order = llvm.AtomicBinOp.add, llvm.AtomicOrdering.monotonic
        return [llvm.atomicrmw(operation, counter, constant(1).ssa, order, syncscope="device")]

    thread.values[claim.value] = warp.from_lane(if_else(thread.cta.lane.eq(0), add_one, [0])[0], 0).ssa


def load_element(thread: Thread, lookup: tile.Lookup, place: Sequence[Element]) -> ir.Value:
    parameters, array, stored = thread.cta.parameters, lookup.array, lookup.stored
    in_memory = integer(8) if stored == "bool" else register_type(scalar(stored))

    def confine(axis: int, element: Element) -> Val:
        index = Val(thread.scalar(element))
        if lookup.in_range:
            return index
        size = parameters.number(f"{array}_size{axis}", i32())
        return elementwise("arith.minui", [select(index < 0, index + size, index), size - 1])

    with lookup.op.location:
        confined = [thread.once((array, *item), partial(confine, *item)) for item in enumerate(place)]
        address = parameters.element_address(array, in_memory, confined, len(place))
        # An earlier launch may still be writing scratch arrays when this one starts.
        value = llvm.load(in_memory, address, invariant=not parameters.is_scratch(array))
        if stored == "e4m3":
            value = thread.scalar(Half(widen_e4m3(thread, join([value, value]).ssa).ssa, 0))
        return Val(value).to(element_of(lookup.value.type), unsigned=stored == "u8").ssa


@lowers(tile.Lookup)
def _lookup(thread: Thread, lookup: tile.Lookup) -> None:
    array, load = lookup.array, partial(load_element, thread, lookup)
    indices = [thread.tile(index) for index in lookup.indices]

    def compute(register: int) -> Element:
        place = [thread.element(index, register) for index in indices]
        return thread.once(("lookup", array, *place), lambda: load(place))

    def shared_out(register: int) -> Element:
        """Each lane reads one in 32 of its warp's columns, and passes it to those that hold it."""
        column = indices[0].places[register][1]
        own = thread.once(
            (lookup.op, "lane"), lambda: lift(coordinates(indices[0].layout.lanes, thread.cta.lane)[1])
        )
        first, within = column - column % WARP_LANES, column % WARP_LANES

        def load_one_a_lane() -> ir.Value:
            starts = [thread.element(index, 0) for index in indices]
            distance = thread.cta.lane + first - own
            return load(
                [(Val(thread.scalar(x)) + distance).ssa if isinstance(x, Shifted) else x for x in starts]
            )

        return warp.from_lane(Val(thread.once((lookup.op, first), load_one_a_lane)), own + within).ssa

    if is_tile(lookup.value.type):
        thread.defer(lookup.op, shared_out if _follows_columns(thread, indices) else compute)
    else:
        thread.values[lookup.value] = compute(0)


def _follows_columns(thread: Thread, indices: list[Fragment]) -> bool:
    """Whether a vector that many lanes hold is read at indices that are fixed or follow the column."""
    layout, places = indices[0].layout, indices[0].places
    if indices[0].shape[0] > 1 or not layout.lanes[-1].holds_copies or len(places) < 2:
        return False

    def follows(elements: list[Element]) -> bool:
        first = elements[0]
        if not isinstance(first, Shifted):
            return all(element == first for element in elements)
        return elements == [Shifted(first.base, first.offset + column) for _, column in places]

    return all(follows(thread.elements(index)) for index in indices)


@lowers(tile.Store)
def _store(thread: Thread, store: tile.Store) -> None:
    value, valid, element = thread.tile(store.value), thread.tile(store.valid), element_of(store.value.type)
    indices, has_columns = [thread.tile(index) for index in store.indices], value.shape[1] > 1
    for register, (row, _) in enumerate(valid.places):
        place = [Val(thread.scalar(thread.element(index, register))) for index in indices]
        address = thread.cta.parameters.element_address(store.array, element, place, len(place) + has_columns)
        wanted = thread.is_first_copy(value.layout) & thread.scalar(thread.element(valid, register))
        if has_columns:
            _store_row(thread, store, row, address, wanted)
        else:
            number = thread.scalar(thread.element(value, register))
            with only_if(wanted):
                llvm.store(number, address)


def _store_row(thread: Thread, store: tile.Store, row: int, address: ir.Value, wanted: Val) -> None:
    value, element = thread.tile(store.value), element_of(store.value.type)
    registers = [register for register, place in enumerate(value.places) if place[0] == row]
    first_column, width = thread.origin(value.layout)[1], element_bytes(element)
    piece = min(value.run, VECTOR_BYTES // width)
    transposed = value.layout.splits_vectors(width)
    if transposed:
        piece, first_column = piece * QUAD, first_column * QUAD
    first_column += store.start
    for first in range(0, len(registers), REGISTERS_PER_BRANCH):
        pieces = []
        for at in range(first, min(len(registers), first + REGISTERS_PER_BRANCH), piece):
            column = value.places[registers[at]][1]
            if store.depth is None or store.start + column < store.depth:
                own = registers[at : at + piece]
                words = [
                    Val(x) for x in (thread.words(value, own) if piece > 1 else thread.scalars_at(value, own))
                ]
                pieces.append(
                    (first_column + column, _transpose_in_quad(thread, words) if transposed else words)
                )
        padded = store.depth is not None and store.start + value.shape[1] > store.depth
        with only_if(wanted):
            for column, words in pieces:
                with only_if(column < store.depth if padded else lift(True)):
                    target = offset_pointer(address, column, element)
                    llvm.store(join(words).ssa, target, alignment=piece * width)


def _transpose_in_quad(thread: Thread, words: list[Val]) -> list[Val]:
    """Exchange the number of a word with that of its lane in a group of four."""
    return (_by_shuffles if thread.role.staging is None else _through_shared_memory)(thread, words)


def _through_shared_memory(thread: Thread, words: list[Val]) -> list[Val]:
    lane = thread.cta.lane

    def address(word: Val, group: Val) -> ir.Value:
        """Rotated by the word, so that both the store and the load reach every bank."""
        vector = thread.warp * WARP_LANES + word * 8 + (group + word * 2) % 8
        return shared_pointer(thread.cta, vector * VECTOR_BYTES + thread.role.staging)

    store_matrices(address(lane // 8, lane % 8), [word.ssa for word in words])
    warp.reconverge()
    vector = ir.VectorType.get([QUAD], i32())
    loaded = llvm.load(vector, address(lane % QUAD, lane // QUAD), alignment=VECTOR_BYTES)
    warp.reconverge()
    return [Val(word) for word in words_of(loaded)]


def _by_shuffles(thread: Thread, words: list[Val]) -> list[Val]:
    words = list(words)
    for bit in (1, 2):
        upper = (thread.cta.lane & bit).ne(0)
        for low in (index for index in range(QUAD) if not index & bit):
            high = low | bit
            received = warp.from_partner(select(upper, words[low], words[high]), bit)
            words[low], words[high] = (
                select(upper, received, words[low]),
                select(upper, words[high], received),
            )
    return words
