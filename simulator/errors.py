"""The faults that a simulated kernel can commit, and where it committed them."""

from __future__ import annotations

from typing import NamedTuple

from .statements import Statement


class Place(NamedTuple):
    """One warp at one PTX statement."""

    role: str | None
    cta: tuple[int, int, int]
    warp: int
    statement: Statement

    @property
    def who(self) -> str:
        warp = f"warp {self.warp} of CTA {self.cta}"
        return f"role '{self.role}' ({warp})" if self.role else warp

    def __str__(self) -> str:
        return f"{self.who}, {self.statement}"


class SimulationError(Exception):
    """A fault in the kernel or its launch.

    `role`, `ptx_line` and `python_line` say where, when the fault has one place.
    """

    def __init__(self, message: str, statement: Statement | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.statement = statement
        self.place: Place | None = None

    def at(self, place: Place) -> SimulationError:
        """Record who was running. A statement named when the fault was raised is more exact, and is kept."""
        if self.place is None:
            self.statement = self.statement or place.statement
            self.place = place._replace(statement=self.statement)
        return self

    @property
    def role(self) -> str | None:
        return self.place.role if self.place else None

    @property
    def ptx_line(self) -> int | None:
        return self.statement.line if self.statement else None

    @property
    def python_line(self) -> str | None:
        """`file:line`, from the PTX's `.loc` directives."""
        return self.statement.source if self.statement else None

    def __str__(self) -> str:
        where = self.place or self.statement
        return f"{self.message}\n  at {where}" if where else self.message


class InvalidLaunch(SimulationError):
    """A launch or a tensor map that the CUDA driver would refuse."""


class Unsupported(SimulationError):
    """An instruction, qualifier or descriptor field that the simulator does not model."""


class IllegalInstruction(SimulationError):
    """A use of an instruction that the PTX ISA forbids or leaves undefined."""


class Deadlock(SimulationError):
    """No warp can make progress."""


class Race(SimulationError):
    """Two conflicting accesses that no synchronization orders."""


class MissingFence(Race):
    """Two accesses that are synchronized, but lack the fence that their kind needs."""


class OutOfBounds(SimulationError):
    """An access outside mapped global memory, the CTA's shared memory or its allocated tensor memory."""


class Misaligned(SimulationError):
    """An address that is not a multiple of what the access needs."""


class Uninitialized(SimulationError):
    """Data that nobody wrote has reached global memory, an address or a branch."""


class TensorMemoryFault(SimulationError):
    """Tensor memory left allocated, wrongly freed, or touched outside a warp's own lanes."""


class RegisterBudget(SimulationError):
    """A `setmaxnreg` request that cannot be met."""
