"""One CTA's tensor memory: 512 columns of 128 lanes, its allocator, and its races and fences."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from .errors import MissingFence, OutOfBounds, Place, Race, SimulationError, TensorMemoryFault
from .lanes import Array
from .ordering import DONE, REACHED, TENSOR, Access, AccessLog, Conflict, Footprint
from .undefined import MARK, NEVER_WRITTEN

COLUMNS = 512
LANES = 128
# No instruction touches fewer than 16 lanes, so a footprint's cell is 16 lanes of one column.
_CELL_LANES = 16
_CELLS_PER_COLUMN = LANES // _CELL_LANES
EVERY_LANE = 0xFF


def lane_groups(first: int, count: int) -> int:
    """The 16-lane groups that a run of lanes covers, as bits."""
    return ((1 << count // _CELL_LANES) - 1) << first // _CELL_LANES


@lru_cache(maxsize=8192)
def block(column: int, columns: int, groups: int) -> Footprint:
    return Footprint(column * _CELLS_PER_COLUMN, int.from_bytes(bytes([groups]) * columns, "little"))


class TensorMemory:
    def __init__(self) -> None:
        # Indexed [column, lane], as a register row is indexed by lane.
        self.data = np.full((COLUMNS, LANES), 0xFFFFFFFF, np.uint32)
        self.marks = np.full((COLUMNS, LANES), NEVER_WRITTEN, MARK)
        self.reads = AccessLog()
        self.writes = AccessLog()
        self.allocations: dict[int, tuple[int, Place]] = {}
        self.may_allocate = True
        self._allocated = 0
        self._last_size = COLUMNS
        self._freed: dict[tuple[int, int], Access] = {}

    def free_run(self, columns: int) -> int | None:
        for column in range(0, COLUMNS, columns):
            if not self._allocated >> column & ((1 << columns) - 1):
                return column
        return None

    def request(self, columns: int) -> None:
        if not self.may_allocate:
            raise TensorMemoryFault("this CTA has already relinquished its permit to allocate")
        if columns > self._last_size:
            raise TensorMemoryFault(
                f"a CTA's allocations may not grow, and this one of {columns} columns follows one of "
                f"{self._last_size}"
            )
        self._last_size = columns

    def allocate(self, columns: int, place: Place) -> int:
        column = self.free_run(columns)
        assert column is not None
        self.allocations[column] = (columns, place)
        self._allocated |= ((1 << columns) - 1) << column
        return column

    def free(self, column: int, columns: int, access: Access) -> None:
        if column not in self.allocations or self.allocations[column][0] != columns:
            held = ", ".join(f"{size} at {start}" for start, (size, _) in self.allocations.items()) or "none"
            raise TensorMemoryFault(f"{columns} columns at {column:#x} are not an allocation; held: {held}")
        self._freed[column, columns] = access
        del self.allocations[column]
        self._allocated &= ~(((1 << columns) - 1) << column)
        self.data[column : column + columns] = 0xFFFFFFFF
        self.marks[column : column + columns] = NEVER_WRITTEN

    def check_idle(self, column: int, columns: int, clock: Array) -> None:
        """The next CTA on this SM may get freed columns at once."""
        known = np.maximum(clock[DONE], clock[TENSOR])
        for log, other in ((self.writes, "write"), (self.reads, "read")):
            if conflict := log.conflict(block(column, columns, EVERY_LANE), known):
                raise _race("deallocation", other, conflict)

    def access(
        self,
        column: int,
        columns: int,
        groups: int,
        access: Access,
        clock: Array,
        fenced: Array,
        *,
        write: bool,
        in_order: bool = False,
    ) -> None:
        """Check and log an access.

        `fenced` is what the warp's tcgen05 instructions are ordered after: at most its `clock`.
        An agent that runs `in_order` cannot race with itself.
        """
        wanted = (1 << columns) - 1
        if self._allocated >> column & wanted != wanted:
            raise self._unallocated(column, columns, clock)
        footprint = block(column, columns, groups)
        exempt = access.agent if in_order else None
        this = "write" if write else "read"
        for log, other in ((self.writes, "write"), (self.reads, "read"))[: 1 + write]:
            if conflict := log.conflict(footprint, fenced, exempt):
                if unordered := log.conflict(footprint, np.maximum(clock[DONE], clock[TENSOR]), exempt):
                    raise _race(this, other, unordered)
                raise _missing_fence(this, other, conflict, clock)
        (self.writes if write else self.reads).record(footprint, access)

    def _unallocated(self, column: int, columns: int, clock: Array) -> SimulationError:
        wanted = f"tensor memory columns {column} to {column + columns - 1}"
        for (start, size), free in self._freed.items():
            if start <= column < start + size and clock[REACHED, free.agent.index] < free.tick:
                return Race(
                    f"this use of {wanted} is not ordered before their deallocation\n  by {free.place}"
                )
        return OutOfBounds(f"{wanted} are not all allocated")


def _where(conflict: Conflict) -> str:
    column, group = divmod(conflict.cell, _CELLS_PER_COLUMN)
    return f"tensor memory column {column}, lane {group * _CELL_LANES}"


def _race(this: str, other: str, conflict: Conflict) -> Race:
    return Race(
        f"race on {_where(conflict)}: this {this} is not ordered after the {other}\n"
        f"  by {conflict.access.place}\n  help: {conflict.access.agent.remedy}"
    )


def _missing_fence(this: str, other: str, conflict: Conflict, clock: Array) -> MissingFence:
    released = conflict.access.tick <= clock[TENSOR, conflict.access.agent.index]
    missing = (
        "this warp needs tcgen05.fence::after_thread_sync after it synchronizes"
        if released
        else "that warp needs tcgen05.fence::before_thread_sync between its wait and its signal"
    )
    return MissingFence(
        f"this {this} of {_where(conflict)} is not fenced from the {other}\n"
        f"  by {conflict.access.place}\n  help: {missing}"
    )
