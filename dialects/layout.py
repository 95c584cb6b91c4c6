"""One algebra for where a tile's elements live: in registers, shared memory or tensor memory.

A hardware index (a register, lane, warp or address) is read as a mixed-radix number. Each digit moves a
fixed number of rows and columns. Radixes need not be powers of two, so a depth of 192 or three warpgroups
is nothing special. A digit that moves nothing holds copies.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from math import gcd, prod
from typing import Any, NamedTuple

from .axes import Shape as Shape

WARP_LANES = 32
WARPGROUP_WARPS = 4
SWIZZLE_BYTES = 128
SWIZZLE_ROWS = 8
SWIZZLE_PERIOD = SWIZZLE_BYTES * SWIZZLE_ROWS
TMEM_LANES = 128
WORD_BYTES, VECTOR_BYTES = 4, 16


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


def round_up(count: int, unit: int) -> int:
    return ceil_div(count, unit) * unit


class Digit(NamedTuple):
    size: int
    rows: int
    columns: int

    @property
    def holds_copies(self) -> bool:
        return self.rows == self.columns == 0


Digits = tuple[Digit, ...]  # least significant first


def extent(digits: Digits) -> int:
    return prod(digit.size for digit in digits)


def coordinates(digits: Digits, index: Any) -> tuple[Any, Any]:
    """Return the (row, column) of a hardware index, which may be a number or a run-time value."""
    row = column = 0
    for digit in digits:
        count = index % digit.size
        row, column = row + count * digit.rows, column + count * digit.columns
        index = index // digit.size
    return row, column


def index_of(digits: Digits, row: Any, column: Any) -> Any:
    """Invert `coordinates`, for digits that each move along one axis."""
    index, weight = 0, 1
    for digit in digits:
        count = row // digit.rows if digit.rows else column // digit.columns
        index = index + count % digit.size * weight
        weight *= digit.size
    return index


@dataclass(frozen=True)
class Layout:
    """A tile in the registers of a role's warps."""

    registers: Digits
    lanes: Digits
    warps: Digits

    def register_coordinates(self) -> list[Shape]:
        return [coordinates(self.registers, register) for register in range(extent(self.registers))]

    def fitted(self, shape: Shape) -> Layout:
        """Shrink to `shape`: lanes and warps that fall outside it hold copies, and such registers go."""

        def fit(digits: Digits) -> list[Digit]:
            parts = []
            for digit in digits:
                room = shape[0] // digit.rows if digit.rows else shape[1] // digit.columns
                inside = max(1, min(digit.size, room))
                parts += [digit._replace(size=inside), Digit(digit.size // inside, 0, 0)]
            return [digit for digit in parts if digit.size > 1]

        registers = tuple(digit for digit in fit(self.registers) if not digit.holds_copies)
        return Layout(registers, tuple(fit(self.lanes)), tuple(fit(self.warps)))

    def transposed(self) -> Layout:
        """The same registers, as the tile's transpose."""
        hardware = self.registers, self.lanes, self.warps
        return Layout(
            *(tuple(Digit(size, columns, rows) for size, rows, columns in each) for each in hardware)
        )

    def splits_vectors(self, element_bytes: int) -> bool:
        """Whether four lanes hold one word each of 16 bytes. Stored so, they would fill half a sector."""
        run = WORD_BYTES // element_bytes
        return self.registers[:1] == (Digit(run, 0, 1),) and self.lanes[0] == Digit(4, 0, run)

    def covers(self, shape: Shape) -> bool:
        moving = tuple(d for d in self.registers + self.lanes + self.warps if not d.holds_copies)
        return extent(moving) == shape[0] * shape[1]

    def to_data(self) -> dict[str, Digits]:
        return {"registers": self.registers, "lanes": self.lanes, "warps": self.warps}

    @staticmethod
    def from_data(data: dict[str, list[list[int]]]) -> Layout:
        return Layout(**{axis: tuple(Digit(*digit) for digit in digits) for axis, digits in data.items()})


def mma_fragments(shape: Shape, warps: int) -> Layout:
    """The accumulator and register operand of wgmma: 16 rows a warp, each shared by four lanes."""
    rows, columns = shape
    registers: Digits = (
        Digit(2, 0, 1),
        Digit(2, 8, 0),
        Digit(ceil_div(columns, 8), 0, 8),
        Digit(ceil_div(rows, 16 * warps), 16 * warps, 0),
    )
    lanes = (Digit(4, 0, 2), Digit(8, 1, 0))
    if columns <= 4:  # partial row sums, one a lane
        registers, lanes = registers[1:], (Digit(4, 0, 1), Digit(8, 1, 0))
    return Layout(registers, lanes, (Digit(warps, 16, 0),)).fitted(shape)


def nibble_fragments(shape: Shape, warps: int) -> Layout:
    """As `mma_fragments` for an operand, with the columns in the order in which nibbles widen cheaply.

    A lane has 16 adjacent bytes of each 64. Its pairs are four columns apart, as the halves of a word are.
    """
    rows, columns = shape
    registers = (
        *(
            Digit(2, 0, 4),
            Digit(2, 8, 0),
            Digit(4, 0, 1),
            Digit(4, 0, 8),
            Digit(ceil_div(columns, 128), 0, 128),
        ),
        Digit(ceil_div(rows, 16 * warps), 16 * warps, 0),
    )
    return Layout(registers, (Digit(4, 0, 32), Digit(8, 1, 0)), (Digit(warps, 16, 0),)).fitted(shape)


def transposed_fragments(shape: Shape, warps: int) -> Layout:
    return mma_fragments(shape[::-1], warps).transposed()


def swapped_fragments(shape: Shape, warps: int) -> Layout:
    """The accumulator of a wgmma that computes the transpose: 16 columns a warp, two for four lanes."""
    rows, columns = shape
    registers = (
        Digit(2, 0, 1),
        Digit(2, 1, 0),
        Digit(ceil_div(rows, 8), 8, 0),
        Digit(ceil_div(columns, 16 * warps), 0, 16 * warps),
    )
    return Layout(registers, (Digit(4, 2, 0), Digit(8, 0, 2)), (Digit(warps, 0, 16),)).fitted(shape)


@cache
def columns_on_rows(warp_columns: int, run: int) -> Callable[[Shape, int], Layout]:
    """The accumulator of MMAs that compute a tile's transpose, and the values that are their left operand.

    A lane has two of an instruction's 16 rows. They are 8 columns apart, or adjacent with a `run` of 2, which
    is how ldmatrix transposes bytes. A warp has 16 columns, or the 32 of its lanes of tensor memory.
    With 32, a `run` of 4 spans two instructions, which is how ldmatrix transposes nibbles.
    """

    def arrange(shape: Shape, warps: int) -> Layout:
        (rows, columns), span = shape, warp_columns * warps
        pair, groups = Digit(2, 1, 0), Digit(ceil_div(rows, 8), 8, 0)
        if columns == 8 * warps:  # partial row sums, one a lane
            return Layout((pair, groups), (Digit(4, 2, 0), Digit(8, 0, 1)), (Digit(warps, 0, 8),)).fitted(
                shape
            )
        further = Digit(warp_columns // 16, 0, 2 if run == 4 else 16), Digit(ceil_div(columns, span), 0, span)
        registers = (pair, Digit(2, 0, 8 if run == 1 else 1), groups, *further)
        lanes = (Digit(4, 2, 0), Digit(8, 0, run))
        return Layout(registers, lanes, (Digit(warps, 0, warp_columns),)).fitted(shape)

    return arrange


def row_per_thread(shape: Shape, warps: int) -> Layout:
    """What tcgen05.ld.32x32b gives: thread t holds all of row t."""
    threads = warps * WARP_LANES
    registers = (Digit(shape[1], 0, 1), Digit(ceil_div(shape[0], threads), threads, 0))
    return Layout(registers, (Digit(WARP_LANES, 1, 0),), (Digit(warps, WARP_LANES, 0),)).fitted(shape)


def row_per_lane(shape: Shape, warps: int) -> Layout:
    """As `row_per_thread`, but where there are more threads than rows, each warp still has its share."""
    own = gcd(round_up(ceil_div(shape[0], warps), SWIZZLE_ROWS), WARP_LANES)
    registers = (Digit(ceil_div(shape[0], own * warps), own * warps, 0),)
    lanes = (Digit(own, 1, 0), Digit(WARP_LANES // own, 0, 1))
    return Layout(registers, lanes, (Digit(warps, own, 0),)).fitted(shape)


@cache
def folded_rows(rows: int) -> Callable[[Shape, int], Layout]:
    """As `row_per_thread`, for MMAs of 64 or 32 rows a CTA: they fold the columns over the spare lanes."""
    folds = TMEM_LANES // rows

    def arrange(shape: Shape, warps: int) -> Layout:
        per_fold = max(1, shape[1] // folds)
        by_warp = (Digit(warps // folds, WARP_LANES, 0), Digit(folds, 0, per_fold))
        return Layout((Digit(per_fold, 0, 1),), (Digit(WARP_LANES, 1, 0),), by_warp).fitted(shape)

    return arrange


def column_per_thread(shape: Shape, warps: int) -> Layout:
    threads = warps * WARP_LANES
    registers = (Digit(ceil_div(shape[1], threads), 0, threads), Digit(shape[0], 1, 0))
    return Layout(registers, (Digit(WARP_LANES, 0, 1),), (Digit(warps, 0, WARP_LANES),)).fitted(shape)


def blocked(shape: Shape, warps: int) -> Layout:
    """Eight adjacent columns a thread, for copies.

    Adjacent groups of lanes are four rows apart, which the swizzle puts in different banks.
    """
    registers = (
        Digit(8, 0, 1),
        Digit(ceil_div(shape[1], 64), 0, 64),
        Digit(2, 2, 0),
        Digit(ceil_div(shape[0], 8 * warps), 8 * warps, 0),
    )
    lanes = (Digit(8, 0, 8), Digit(2, 4, 0), Digit(2, 1, 0))
    return Layout(registers, lanes, (Digit(warps, 8, 0),)).fitted(shape)


def widely_blocked(shape: Shape, warps: int) -> Layout:
    """32 adjacent columns a thread, which are one vector of 4-bit values. Adjacent lanes are a row apart."""
    registers = (
        Digit(32, 0, 1),
        Digit(ceil_div(shape[1], 64), 0, 64),
        Digit(ceil_div(shape[0], 16 * warps), 16 * warps, 0),
    )
    return Layout(registers, (Digit(16, 1, 0), Digit(2, 0, 32)), (Digit(warps, 16, 0),)).fitted(shape)


@dataclass(frozen=True)
class MemoryLayout:
    """A tile in shared memory (`digits` count elements) or tensor memory (they count 32-bit cells)."""

    digits: Digits
    unit: int  # what one step of the lowest digit adds to the address
    swizzled: bool = False

    @property
    def size(self) -> int:
        return extent(self.digits) * self.unit

    def offset(self, row: Any, column: Any) -> Any:
        """The address before swizzling, as descriptors and TMA take it."""
        return index_of(self.digits, row, column) * self.unit

    def swizzle(self, offset: Any) -> Any:
        """XOR the row within its group of eight into the index of the 16-byte chunk."""
        return offset ^ (offset // SWIZZLE_BYTES % SWIZZLE_ROWS * 16) if self.swizzled else offset


def in_packed_memory(shape: Shape, element_bits: int) -> MemoryLayout:
    """As `in_shared_memory`, for elements that share a byte."""
    count = 8 // element_bits
    of_bytes = in_shared_memory((shape[0], shape[1] // count), 1)
    return replace(of_bytes, digits=tuple(x._replace(columns=x.columns * count) for x in of_bytes.digits))


def in_shared_memory(shape: Shape, element_bytes: int, plain: bool = False) -> MemoryLayout:
    """Matrices lie in swizzled blocks 128 bytes wide, as TMA writes and MMAs read them. Vectors are plain."""
    rows, columns = shape
    if plain or min(shape) == 1:
        return MemoryLayout((Digit(columns, 0, 1), Digit(rows, 1, 0)), element_bytes)
    width = SWIZZLE_BYTES // element_bytes
    block = (Digit(width, 0, 1), Digit(round_up(rows, SWIZZLE_ROWS), 1, 0))
    return MemoryLayout((*block, Digit(ceil_div(columns, width), 0, width)), element_bytes, swizzled=True)


def in_tensor_memory(element_bytes: int) -> MemoryLayout:
    """The lane is an address's upper half. Narrow elements share a cell."""
    return MemoryLayout((Digit(1 << 16, 0, 4 // element_bytes), Digit(TMEM_LANES, 1, 0)), 1)
