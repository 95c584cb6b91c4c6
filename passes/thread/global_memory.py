"""Arguments, and ordinary reads and writes of global memory."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from mlir import ir
from mlir.dialects import llvm, nvvm

from attnc.dialects import tile, warp
from attnc.dialects.control import if_else, only_if
from attnc.dialects.layout import VECTOR_BYTES, WARP_LANES, coordinates
from attnc.dialects.types import element_bytes, element_of, f32, i32, integer, is_tile, scalar, shape_of
from attnc.dialects.values import Val, constant, elementwise, lift, select

from .cluster_memory import cluster_address
from .narrow_floats import widen_e4m3
from .parameters import offset_pointer
from .slots import shared_pointer, store_matrices
from .thread import Element, Fragment, Half, Shifted, Thread, join, lowers, register_type, words_of

QUAD = 4
EAGER_ROW_BYTES = 128  # of each thread
REGISTERS_PER_BRANCH = 16  # one streamed piece of tensor memory


@lowers(tile.Argument)
def _argument(thread: Thread, argument: tile.Argument) -> None:
    thread.values[argument.value] = thread.cta.parameters.number(argument.formula, argument.value.type).ssa


@lowers(tile.AwaitLaunch)
def _await_launch(thread: Thread, _: tile.AwaitLaunch) -> None:
    if thread.cta.has("griddepcontrol"):  # without it, launches never overlap
        nvvm.griddepcontrol(nvvm.GridDepActionKind.wait)


@lowers(tile.Claim)
def _claim(thread: Thread, claim: tile.Claim) -> None:
    counter = thread.cta.parameters.element_address(claim.array, i32(), [], 1)

    def add_one() -> list[ir.Value]:
        operation, order = llvm.AtomicBinOp.add, llvm.AtomicOrdering.monotonic
        return [llvm.atomicrmw(operation, counter, constant(1).ssa, order, syncscope="device")]

    thread.values[claim.value] = warp.from_lane(if_else(thread.cta.lane.eq(0), add_one, [0])[0], 0).ssa


def confined(thread: Thread, array: str, place: Sequence[Element]) -> list[Val]:
    def confine(axis: int, element: Element) -> Val:
        index, size = Val(thread.scalar(element)), thread.cta.parameters.number(f"{array}_size{axis}", i32())
        return elementwise("arith.minui", [select(index < 0, index + size, index), size - 1])

    return [thread.once((array, *item), partial(confine, *item)) for item in enumerate(place)]


def _address_of_one_among_many(
    thread: Thread, array: str, element: ir.Type, place: Sequence[Element]
) -> ir.Value:
    """As `confined`, then `element_address`, in four instructions for each index that changes, not nine.

    Unsigned, the lesser of an index and its wrapped form is the right one, and it needs no sign extended.
    """
    parameters, wide = thread.cta.parameters, integer(64)

    def distance(axis: int, given: Element) -> Val:
        index, size = Val(thread.scalar(given)), parameters.number(f"{array}_size{axis}", i32())
        index = elementwise("arith.minui", [elementwise("arith.minui", [index, index + size]), size - 1])
        stride = parameters.number(f"{array}_stride{axis} * {element_bytes(element)}", wide)
        return index.to(wide, unsigned=True) * stride

    address = parameters.element_address(array, element, [], len(place))
    for item in enumerate(place):
        address = offset_pointer(
            address, thread.once((array, "bytes", *item), partial(distance, *item)), integer(8)
        )
    return address


def _in_memory(stored: str) -> ir.Type:
    return integer(8) if stored == "bool" else register_type(scalar(stored))


def _widened(thread: Thread, value: ir.Value, stored: str, wanted: ir.Type) -> ir.Value:
    if stored == "e8m0":  # it is an f32's exponent
        value = llvm.bitcast(f32(), (Val(value).to(i32(), unsigned=True) * (1 << 23)).ssa)
    if stored == "e4m3":
        value = thread.scalar(Half(widen_e4m3(thread, join([value, value]).ssa).ssa, 0))
    return Val(value).to(wanted, unsigned=stored == "u8").ssa


def _indices(thread: Thread, lookup: tile.Lookup, place: Sequence[Element]) -> list[Val]:
    return (
        [Val(thread.scalar(x)) for x in place] if lookup.in_range else confined(thread, lookup.array, place)
    )


def load_element(thread: Thread, lookup: tile.Lookup, place: Sequence[Element]) -> ir.Value:
    parameters, array, in_memory = thread.cta.parameters, lookup.array, _in_memory(lookup.stored)
    with lookup.op.location:
        if array in thread.cta.cluster_arrays:
            address = cluster_address(thread.cta, array, in_memory, _indices(thread, lookup, place), None)
            return _widened(
                thread, llvm.load(in_memory, address), lookup.stored, element_of(lookup.value.type)
            )
        is_one_of_many = is_tile(lookup.value.type) and (shape_of(lookup.value.type)[1] > 1 or lookup.eager)
        if is_one_of_many and not lookup.in_range:
            address = _address_of_one_among_many(thread, array, in_memory, place)
        else:
            address = parameters.element_address(
                array, in_memory, _indices(thread, lookup, place), len(place)
            )
        # An earlier launch may still be writing scratch arrays when this one starts.
        value = llvm.load(in_memory, address, invariant=not (parameters.is_scratch(array) or lookup.eager))
        return _widened(thread, value, lookup.stored, element_of(lookup.value.type))


@lowers(tile.Prefetch)
def _prefetch(thread: Thread, prefetch: tile.Prefetch) -> None:
    place = confined(thread, prefetch.array, [thread.values[index] for index in prefetch.indices])
    address = thread.cta.parameters.element_address(prefetch.array, i32(), place, len(place))
    nvvm.prefetch(address, cache_level=nvvm.PrefetchCacheLevel.L2)


@lowers(tile.Row)
def _row(thread: Thread, read: tile.Row) -> None:
    fragment, in_memory = Fragment(read.value.type, int), _in_memory(read.stored)
    indices, width = [thread.tile(index) for index in read.indices], element_bytes(in_memory)
    piece = min(fragment.run, VECTOR_BYTES // width, 8)  # a row is cut at multiples of 8 columns

    def address(row: int) -> ir.Value:
        place = confined(thread, read.array, [thread.element(x, x.register_at[row, 0]) for x in indices])
        return thread.cta.parameters.element_address(read.array, in_memory, place, len(place) + 1)

    def load(first: int) -> ir.Value:
        row, distance = fragment.places[first]
        column = thread.origin(fragment.layout)[1] + (read.start + distance)
        if read.start + fragment.shape[1] > read.depth:
            column = column.min(read.depth - piece)
        source = offset_pointer(thread.once((read.op, row), partial(address, row)), column, in_memory)
        return llvm.load(
            ir.VectorType.get([piece], in_memory), source, alignment=piece * width, invariant=True
        )

    def loaded(first: int) -> ir.Value:
        with read.op.location:
            return thread.once((read.op, "piece", first), partial(load, first))

    def compute(register: int) -> Element:
        value = thread.scalar(Half(loaded(register - register % piece), register % piece))
        return _widened(thread, value, read.stored, element_of(read.value.type))

    thread.stream(read.value, compute)
    if len(fragment.places) * width <= EAGER_ROW_BYTES:  # so that one wait for memory serves them all
        for first in range(0, len(fragment.places), piece):
            loaded(first)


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
    value, valid, element = (
        thread.tile(store.value),
        thread.tile(store.valid),
        register_type(store.value.type),
    )
    indices, has_columns = [thread.tile(index) for index in store.indices], value.shape[1] > 1
    for register, (row, _) in enumerate(valid.places):
        place = [Val(thread.scalar(thread.element(index, register))) for index in indices]
        rank = len(place) + has_columns
        if store.array in thread.cta.cluster_arrays:
            address = cluster_address(thread.cta, store.array, element, place[1:], place[0])
        else:
            address = thread.cta.parameters.element_address(
                store.array, element, place, rank, store.contiguous
            )
        wanted = thread.is_first_copy(value.layout) & thread.scalar(thread.element(valid, register))
        if has_columns:
            _store_row(thread, store, row, address, wanted)
        else:
            number = thread.scalar(thread.element(value, register))
            with only_if(wanted):
                llvm.store(number, address)


def _store_row(thread: Thread, store: tile.Store, row: int, address: ir.Value, wanted: Val) -> None:
    value, element = thread.tile(store.value), register_type(store.value.type)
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
