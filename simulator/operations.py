"""Asynchronous operations between their issue and their completion, and the waits that block on them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from .errors import Deadlock, Place, SimulationError
from .ordering import Access, Agent


@dataclass(eq=False)
class Operation:
    """Work in flight. Its accesses are checked when it is issued; `finish` moves the data and signals."""

    kind: str
    place: Place
    finish: Callable[[], None] | None = None
    stream: Stream | None = None
    # Set while the operation cannot complete yet, as when some warp has still to issue its part.
    held: bool = False
    done: bool = False


@dataclass(eq=False)
class Stream:
    """Operations that complete in the order of issue, optionally batched into commit groups."""

    agent: Agent
    issued: int = 0
    queue: deque[Operation] = field(default_factory=deque)
    groups: deque[tuple[int, Operation | None]] = field(default_factory=deque)

    def next_access(self, place: Place) -> Access:
        self.issued += 1
        return Access(self.agent, self.issued, place)

    def commit(self) -> None:
        self.groups.append((self.issued, self.queue[-1] if self.queue else None))

    def retire(self, keep: int) -> tuple[int, Operation | None]:
        """Drop all but the newest `keep` groups; return the tick and the operation that they end with."""
        last: tuple[int, Operation | None] = (0, None)
        while len(self.groups) > keep:
            last = self.groups.popleft()
        return last


@dataclass(eq=False)
class Wait:
    """What an instruction returns to block. Once `ready`, `resume` finishes the instruction."""

    ready: Callable[[], bool]
    reason: Callable[[], str]
    resume: Callable[[], object] | None = None
    # The operations whose completion brings the wait closer to its end.
    wants: Callable[[], Iterable[Operation]] = tuple
    fault: type[SimulationError] = Deadlock


def wait_for(operations: list[Operation], reason: str, resume: Callable[[], None]) -> Wait | None:
    if all(operation.done for operation in operations):
        resume()
        return None
    return Wait(
        lambda: all(operation.done for operation in operations), lambda: reason, resume, lambda: operations
    )
