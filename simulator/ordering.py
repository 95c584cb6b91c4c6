"""Happens-before tracking: vector clocks, and the log of accesses that races are found in.

An *agent* is anything whose accesses complete in order: a warp, one thread's stream of MMAs, the copies that
signal one mbarrier. A clock says, for each agent, up to which of its ticks the owner is sure of completion.
Synchronization joins clocks, so a race is found whether or not the schedule made it bite.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .errors import Place, Unsupported
from .lanes import Array

# A clock has one row for each strength of knowledge.
DONE = 0  # The access has completed.
PROXY = 1  # ... and the async proxy can see it.
TENSOR = 2  # ... and it has been released to other threads' tcgen05 instructions.
REACHED = 3  # A warp has got this far, whether or not its accesses are visible.


@dataclass(eq=False)
class Agent:
    index: int
    # What a kernel must do to learn that this agent's accesses are complete.
    remedy: str


class Agents:
    """Hands out the columns of one cluster's clocks."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.count = 0

    def new(self, remedy: str) -> Agent:
        if self.count == self.capacity:
            raise Unsupported(f"more than {self.capacity} warps, mbarriers and copy streams in one cluster")
        self.count += 1
        return Agent(self.count - 1, remedy)

    def clock(self) -> Array:
        return np.zeros((4, self.capacity), np.int32)


def join(into: Array, other: Array) -> None:
    np.maximum(into, other, out=into)


class Footprint:
    """A set of memory cells, as the bits of an integer. Logs compare these by identity, so cache them."""

    __slots__ = ("bits", "end", "start")

    def __init__(self, start: int, bits: int) -> None:
        self.start = start
        self.bits = bits
        self.end = start + bits.bit_length()

    @classmethod
    def of_runs(cls, starts: Array, length: int) -> Footprint:
        """`length` cells from each of `starts`."""
        first = int(starts.min())
        cells = np.zeros(int(starts.max()) - first + length, bool)
        cells[(starts.reshape(-1, 1) - first) + np.arange(length)] = True
        return cls(first, int.from_bytes(np.packbits(cells, bitorder="little").tobytes(), "little"))

    def first_shared(self, other: Footprint) -> int | None:
        low, high = (self, other) if self.start <= other.start else (other, self)
        common = (low.bits >> (high.start - low.start)) & high.bits
        return high.start + (common & -common).bit_length() - 1 if common else None

    def without(self, other: Footprint) -> Footprint:
        if self.first_shared(other) is None:
            return self
        shift = other.start - self.start
        return Footprint(
            self.start, self.bits & ~(other.bits << shift if shift >= 0 else other.bits >> -shift)
        )


class Access(NamedTuple):
    """Who makes an access, and the tick of its agent at which the access is complete."""

    agent: Agent
    tick: int
    place: Place


class Conflict(NamedTuple):
    access: Access
    cell: int


class _History:
    __slots__ = ("accesses", "latest")

    def __init__(self) -> None:
        self.latest = 0
        self.accesses: dict[Footprint, Access] = {}


class AccessLog:
    """Each agent's last access to each footprint, oldest first."""

    def __init__(self) -> None:
        self._histories: dict[int, _History] = {}

    def record(self, footprint: Footprint, access: Access) -> None:
        history = self._histories.get(access.agent.index)
        if history is None:
            history = self._histories[access.agent.index] = _History()
        history.accesses.pop(footprint, None)
        history.accesses[footprint] = access
        history.latest = access.tick

    def conflict(self, footprint: Footprint, known: Array, exempt: Agent | None = None) -> Conflict | None:
        """An access that overlaps `footprint` and that the clock row `known` does not cover."""
        start, end = footprint.start, footprint.end
        ticks = known.data
        for index, history in self._histories.items():
            seen = ticks[index]
            if history.latest <= seen or (exempt is not None and index == exempt.index):
                continue
            for other, access in reversed(history.accesses.items()):
                if access.tick <= seen:
                    break
                if other.start < end and start < other.end:
                    cell = footprint.first_shared(other)
                    if cell is not None:
                        return Conflict(access, cell)
        return None

    def forget(self, footprint: Footprint) -> None:
        """Drop these cells from every access, when one that is ordered after them takes their place."""
        for history in self._histories.values():
            rests = ((other.without(footprint), access) for other, access in history.accesses.items())
            history.accesses = {rest: access for rest, access in rests if rest.bits}
            history.latest = max((access.tick for access in history.accesses.values()), default=0)

    def outstanding(self, known: Array) -> Iterable[Access]:
        """The last access of each agent that `known` does not cover."""
        for index, history in self._histories.items():
            if history.latest > known[index]:
                yield next(reversed(history.accesses.values()))
