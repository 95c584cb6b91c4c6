"""One CTA's shared memory, with its bounds, races and proxy fences checked."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from .barriers import MBarrier
from .errors import Misaligned, MissingFence, OutOfBounds, Race
from .lanes import Array
from .ordering import DONE, PROXY, Access, AccessLog, Conflict, Footprint
from .undefined import MARK, NEVER_WRITTEN

# The system keeps the first kilobyte, which leaves the kernel's own memory aligned for any swizzle.
SHARED_BASE = 1024
# A shared address carries its CTA's rank in the cluster above this bit.
RANK_SHIFT = 24
OFFSET_MASK = (1 << RANK_SHIFT) - 1
CHUNK = 16


@dataclass(frozen=True)
class Cells:
    """Equal pieces of shared memory: their numbers, counted in pieces of `width` bytes, and their bytes."""

    index: Array
    width: int
    footprint: Footprint


def cells_at(offsets: Array, width: int) -> Cells:
    return _cells_at(offsets.astype(np.int64).tobytes(), width)


@lru_cache(maxsize=16384)
def _cells_at(packed: bytes, width: int) -> Cells:
    offsets = np.frombuffer(packed, np.int64)
    if (offsets % width).any():
        offset = offsets[offsets % width != 0][0]
        raise Misaligned(f"shared address {offset:#x} is not a multiple of {width}")
    return Cells(offsets // width, width, Footprint.of_runs(offsets, width))


def swizzled(offsets: Array, swizzle: int) -> Array:
    """Where a swizzle puts each byte: address bits 7 and up flip the 16-byte chunk within its row."""
    if not swizzle:
        return offsets
    moved: Array = offsets ^ ((offsets >> 7 & (swizzle // CHUNK - 1)) << 4)
    return moved


@lru_cache(maxsize=4096)
def tile_cells(offset: int, nbytes: int, swizzle: int) -> Cells:
    return cells_at(swizzled(np.arange(offset, offset + nbytes, CHUNK), swizzle), CHUNK)


class SharedMemory:
    def __init__(self, nbytes: int) -> None:
        self.end = SHARED_BASE + nbytes
        size = -(-self.end // 32) * 32
        self.data = np.full(size, 0xFF, np.uint8)
        self.marks = np.full(size, NEVER_WRITTEN, MARK)
        self.reads = AccessLog()
        self.writes = AccessLog()
        self.atomics = AccessLog()
        self.barriers: dict[int, MBarrier] = {}
        self._barrier_bytes = Footprint(0, 0)
        # What a thread that reads an atomic variable learns, by the variable's offset.
        self.published: dict[int, Array] = {}

    def get(self, cells: Cells) -> tuple[Array, Array]:
        """The bytes of each cell, and their marks."""
        width, index = cells.width, cells.index
        return self.data.reshape(-1, width).take(index, 0), self.marks.reshape(-1, width).take(index, 0)

    def put(self, cells: Cells, rows: Array, marks: Array | None = None) -> None:
        self.data.reshape(-1, cells.width)[cells.index] = rows
        self.marks.reshape(-1, cells.width)[cells.index] = 0 if marks is None else marks

    def check_bounds(self, start: int, end: int) -> None:
        if start < SHARED_BASE or end > self.end:
            raise OutOfBounds(
                f"shared access to bytes {start - SHARED_BASE} to {end - SHARED_BASE - 1} is outside "
                f"the CTA's {self.end - SHARED_BASE} bytes"
            )

    def check_read(self, footprint: Footprint, clock: Array, *, async_proxy: bool = False) -> None:
        self.check_bounds(footprint.start, footprint.end)
        for log in (self.writes, self.atomics):
            if conflict := log.conflict(footprint, clock[PROXY if async_proxy else DONE]):
                if unordered := log.conflict(footprint, clock[DONE]):
                    raise _race("read", "write", unordered)
                raise MissingFence(
                    f"this read of shared byte {conflict.cell - SHARED_BASE} goes through the async proxy, "
                    f"and no fence.proxy.async follows the write\n  by {conflict.access.place}"
                )

    def read(self, footprint: Footprint, access: Access, clock: Array, *, async_proxy: bool = False) -> None:
        self.check_read(footprint, clock, async_proxy=async_proxy)
        self.reads.record(footprint, access)

    def write(self, cells: Cells, access: Access, clock: Array, rows: Array | None = None) -> None:
        """Check and log a write. If `rows` equals what is there, racing with another store is harmless."""
        footprint, known = cells.footprint, clock[DONE]
        self.check_bounds(footprint.start, footprint.end)
        conflict = self.writes.conflict(footprint, known) or self.atomics.conflict(footprint, known)
        if conflict and not self._repeats(cells, rows, conflict):
            raise _race("write", "write", conflict)
        if conflict := self.reads.conflict(footprint, known):
            raise _race("write", "read", conflict)
        self.writes.record(footprint, access)
        live = self._barrier_bytes
        if live.start < footprint.end and footprint.start < live.end and footprint.first_shared(live):
            for offset, barrier in self.barriers.items():
                if footprint.first_shared(Footprint(offset, 0xFF)):
                    barrier.destroy(access.place)

    def write_async(self, cells: Cells, access: Access, clock: Array) -> None:
        """A write through the async proxy, after which older stores to those bytes need no fence."""
        self.write(cells, access, clock)
        if self.writes.conflict(cells.footprint, clock[PROXY], access.agent):
            self.writes.forget(cells.footprint)
            self.writes.record(cells.footprint, access)

    def update(self, footprint: Footprint, access: Access, clock: Array, *, writes: bool) -> None:
        """Check and log an atomic or volatile access. These do not race with one another."""
        self.check_bounds(footprint.start, footprint.end)
        if conflict := self.writes.conflict(footprint, clock[DONE]):
            raise _race("atomic access", "write", conflict)
        if writes:
            if conflict := self.reads.conflict(footprint, clock[DONE]):
                raise _race("atomic access", "read", conflict)
            self.atomics.record(footprint, access)

    def add_barrier(self, offset: int, barrier: MBarrier) -> None:
        self.barriers[offset] = barrier
        first = min(self.barriers)
        self._barrier_bytes = Footprint(first, sum(0xFF << (other - first) for other in self.barriers))

    def _repeats(self, cells: Cells, rows: Array | None, conflict: Conflict) -> bool:
        stored = conflict.access.place.statement.opcode.startswith("st")
        return stored and rows is not None and np.array_equal(self.get(cells)[0], rows)


def _race(this: str, other: str, conflict: Conflict) -> Race:
    return Race(
        f"race on shared byte {conflict.cell - SHARED_BASE}: this {this} is not ordered after the {other}\n"
        f"  by {conflict.access.place}\n  help: {conflict.access.agent.remedy}"
    )
