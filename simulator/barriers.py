"""mbarriers, the counting barriers behind `bar.sync` and `barrier.cluster`, and a pair's joint steps."""

from __future__ import annotations

from dataclasses import dataclass, field

from .errors import IllegalInstruction, Place, Race
from .lanes import Array
from .operations import Operation
from .ordering import DONE, PROXY, REACHED, Access, Agents, join

_MAX_COUNT = 2**20 - 1


class MBarrier:
    """An mbarrier. It is also the agent of the copies that it counts: phase n's complete at tick n + 1."""

    def __init__(self, name: str, agents: Agents, *, check_phases: bool) -> None:
        self.name = name
        self.agent = agents.new(f"wait on {name} for the phase that counts this copy")
        self._agents = agents
        self._check_phases = check_phases
        self.tick = 1
        self.phase = 0
        self.expected = self.pending = self.pending_bytes = 0
        self.incoming: list[Operation] = []
        # The latest arrival of a tcgen05.commit or a cp.async, at the tick of the phase that counts it.
        self.last_async_arrival: Access | None = None
        # Each other CTA's warp's latest arrival, and the tick of the phase that counts it.
        self.remote_arrivals: dict[int, tuple[Access, int]] = {}
        self.initialization: Access | None = None
        self.destroyed_by: Place | None = None
        self._gathered = agents.clock()
        self._released = agents.clock()
        self._waiters: dict[int, Access] = {}

    def initialize(self, count: int, access: Access) -> None:
        if not 1 <= count <= _MAX_COUNT:
            raise IllegalInstruction(f"an mbarrier's count must be between 1 and {_MAX_COUNT}, not {count}")
        self.expected = self.pending = count
        self.phase = self.pending_bytes = 0
        self.initialization, self.destroyed_by = access, None
        self._gathered, self._released = self._agents.clock(), self._agents.clock()
        self._waiters = {}

    def destroy(self, place: Place) -> None:
        self.destroyed_by = self.destroyed_by or place

    def check_usable(self, clock: Array) -> None:
        if self.destroyed_by:
            raise IllegalInstruction(f"{self.name} was invalidated or overwritten\n  by {self.destroyed_by}")
        made = self.initialization
        assert made is not None
        if clock[DONE, made.agent.index] < made.tick:
            raise Race(
                f"this use of {self.name} is not ordered after its initialization\n"
                f"  by {made.place}\n  help: {made.agent.remedy}"
            )

    def arrive(self, count: int, clock: Array) -> None:
        """Count arrivals that release `clock`."""
        if count > self.pending:
            raise IllegalInstruction(
                f"{count} arrivals on {self.name}, whose phase expects {self.pending} more"
            )
        if self._check_phases and self.phase and clock[REACHED, self.agent.index] < self.tick - 1:
            raise Race(
                f"this arrival in phase {self.phase} of {self.name} is not ordered after any wait for phase "
                f"{self.phase - 1}, as the ISA requires"
            )
        self.pending -= count
        join(self._gathered, clock)
        self._advance()

    def expect_bytes(self, nbytes: int) -> None:
        self.pending_bytes += nbytes
        if abs(self.pending_bytes) > _MAX_COUNT:
            raise IllegalInstruction(
                f"{self.name} would await {self.pending_bytes} bytes; {_MAX_COUNT} at most"
            )

    def complete_bytes(self, nbytes: int, tick: int, clock: Array) -> None:
        if tick != self.tick:
            raise Race(
                f"{self.name} finished its phase before the {nbytes} bytes of this copy arrived\n"
                "  help: expect_tx must count the bytes of every copy of the phase"
            )
        self.expect_bytes(-nbytes)
        join(self._gathered, clock)
        self._advance()

    def has_passed(self, parity: int) -> bool:
        return self.phase & 1 != parity

    def observe(self, access: Access) -> Array:
        """Note that a warp has seen the last phase complete, and return what its arrivals released."""
        self._waiters[access.agent.index] = access
        return self._released

    def unseen_arrival(self, known: Array) -> Place | None:
        """An asynchronous arrival that may be still to come, for all that the clock row `known` says."""
        for operation in self.incoming:
            if operation.kind == "commit":
                return operation.place
        last = self.last_async_arrival
        return last.place if last and known[self.agent.index] < last.tick else None

    def unseen_remote_arrival(self, known: Array) -> Place | None:
        """Another CTA's arrival that the clock `known` covers neither by a release nor by its phase."""
        for access, tick in self.remote_arrivals.values():
            if known[DONE, access.agent.index] < access.tick and known[REACHED, self.agent.index] < tick:
                return access.place
        return None

    def state(self) -> str:
        counted = f" and {self.pending_bytes} bytes" if self.pending_bytes else ""
        return f"in phase {self.phase} it lacks {self.pending} of {self.expected} arrivals{counted}"

    def _advance(self) -> None:
        if self.pending or self.pending_bytes:
            return
        if self._check_phases:
            for waiter in self._waiters.values():
                # A parity wait that comes one phase late blocks instead of passing.
                if self._gathered[REACHED, waiter.agent.index] < waiter.tick:
                    raise Race(
                        f"phase {self.phase} of {self.name} can complete before the previous phase is seen\n"
                        f"  by {waiter.place}"
                    )
        self._gathered[(DONE, PROXY, REACHED), self.agent.index] = self.tick
        self._released = self._gathered.copy()
        self._waiters = {}
        self.tick += 1
        self.phase += 1
        self.pending = self.expected


@dataclass(eq=False)
class Rendezvous:
    """One use of a named barrier or of the cluster barrier."""

    clock: Array
    # None stands for every thread that has not exited.
    threads: int | None
    arrived: set[int] = field(default_factory=set)
    votes: list[bool] = field(default_factory=list)
    complete: bool = False


@dataclass(eq=False)
class PairStep:
    """An instruction that one warp of each CTA of a pair executes. It carries no clock between them."""

    operands: tuple[int, ...]
    first: Place
    complete: bool = False
    # Where an allocation starts, once either warp has made it for both.
    column: int | None = None
