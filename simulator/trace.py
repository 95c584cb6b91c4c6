"""A record of what each warp executed, and which asynchronous operations were in flight meanwhile."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

KINDS = ("tma_load", "tma_store", "cp_async", "mma", "tmem_copy", "commit")


class InFlight(NamedTuple):
    """An operation that was issued and had not completed. `kind` is one of `KINDS`."""

    kind: str
    role: str | None
    warp: int
    ptx_line: int


class Moment(NamedTuple):
    """One warp executing one instruction, or one straight run of arithmetic that starts at `ptx_line`."""

    cta: tuple[int, int, int]
    role: str | None
    warp: int
    ptx_line: int
    opcodes: frozenset[str]
    in_flight: tuple[InFlight, ...]

    @property
    def kinds_in_flight(self) -> frozenset[str]:
        return frozenset(operation.kind for operation in self.in_flight)


@dataclass
class Trace:
    """The moments of a launch, in the order in which they ran."""

    moments: list[Moment] = field(default_factory=list)

    def during(self, opcode: str, *, role: str | None = None) -> list[Moment]:
        """The moments that execute an instruction whose name starts with `opcode`, such as `"ex2"`."""
        return [
            moment
            for moment in self.moments
            if role in (None, moment.role) and any(name.startswith(opcode) for name in moment.opcodes)
        ]

    def overlap(self, opcode: str, *kinds: str, role: str | None = None) -> float:
        """The share of the moments executing `opcode` in which every one of `kinds` is in flight."""
        if unknown := set(kinds) - set(KINDS):
            raise ValueError(f"unknown kinds of operation {sorted(unknown)}; choose from {KINDS}")
        moments = self.during(opcode, role=role)
        return sum(moment.kinds_in_flight >= set(kinds) for moment in moments) / max(len(moments), 1)
