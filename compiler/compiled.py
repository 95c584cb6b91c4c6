"""What compiling one entry gives."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from attnc.runtime.plan import Plan

from .schedule import Schedule

_LINE_DIRECTIVES = re.compile(r"^[ \t]*(\.(loc|file|section)\s.*|\$L__tmp\d+:)\n", re.MULTILINE)


def without_lines(ptx: str) -> str:
    """Python's lines are for the simulator's reports, and are those of whichever file was compiled first.

    ptxas would answer them by copying the PTX into the cubin.
    """
    return _LINE_DIRECTIVES.sub("", ptx)


@dataclass(frozen=True)
class Report:
    """The resources of an entry's main function."""

    registers: int  # for each thread at launch; roles trade them from there
    spill_bytes: int
    smem_bytes: int
    tmem_columns: int
    roles: dict[str, int]  # warps, by name
    schedule: Schedule | None  # a merge has none
    warnings: tuple[str, ...] = ()  # what ptxas said about performance

    @staticmethod
    def from_data(data: dict[str, Any]) -> Report:
        schedule = data["schedule"] and Schedule.from_data(data["schedule"])
        return Report(**{**data, "schedule": schedule, "warnings": tuple(data["warnings"])})

    def __str__(self) -> str:
        schedule = self.schedule
        budgets = {role.name: role.registers for role in schedule.roles} if schedule else {}
        lines = [
            *(
                [f"tile: {schedule.row_tiles} x {schedule.query_rows} rows by {schedule.key_rows} keys"]
                if schedule
                else []
            ),
            f"registers: {self.registers} at launch, {self.spill_bytes} bytes spilled",
            f"shared memory: {self.smem_bytes} bytes",
            f"tensor memory: {self.tmem_columns} columns",
            *(
                f"role {name}: {warps} x 32 threads, {budgets.get(name) or self.registers} registers"
                for name, warps in self.roles.items()
            ),
            *(f"ptxas: {warning}" for warning in self.warnings),
        ]
        return "\n".join(lines)


@dataclass(frozen=True)
class Compiled:
    ptx: str
    cubin: bytes
    plan: Plan
    report: Report
