"""What `wgmma` has in flight: a warpgroup's groups, and the registers that each warp has lent to them."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from .errors import Race
from .lanes import Array
from .matrices import Factor
from .operations import Operation, Stream
from .statements import Statement

WARPS_PER_GROUP = 4


@dataclass
class CommitGroup:
    operation: Operation
    # How far each of the four warps had got when it committed.
    reached: Array
    commits: int = 0


@dataclass
class SharedOperands:
    """The shared-memory operands of one `wgmma`, read once for all four warps."""

    descriptors: tuple[int, ...]
    factors: list[Factor]
    users: int = 0


@dataclass
class Warpgroup:
    stream: Stream
    groups: dict[int, CommitGroup] = field(default_factory=dict)
    operands: dict[int, SharedOperands] = field(default_factory=dict)


class WgmmaRegisters:
    """One warp's view of its `wgmma`s. Groups are numbered from 1, and the arrays are indexed by row.

    A `mov` carries `result_of` and `unfenced` along with the value: compilers copy accumulators that are in
    flight, and ptxas removes those copies.
    """

    def __init__(self, rows: int) -> None:
        self.issued = 0
        self.committed = 0
        self.retired = 0
        self.newest = 0
        self.fenced_once = False
        self.fenced_since_wait = False
        self.result_of = np.zeros(rows, np.int32)
        self.operand_of = np.zeros(rows, np.int32)
        self.unfenced = np.zeros(rows, bool)
        self.statements: dict[int, Statement] = {}

    @property
    def busy(self) -> bool:
        return self.newest > self.retired

    def first_in_flight(self, owners: Array, rows: Array) -> int | None:
        """The position in `rows` of the first that `owners` assigns to an unfinished group."""
        if not len(rows):
            return None
        late = owners.take(rows) > self.retired
        position = int(late.argmax())
        return position if late[position] else None

    def check(self, reads: Array, writes: Array, statements: list[Statement] | None = None) -> None:
        """Refuse to touch registers in flight. `statements` has one entry for each read, then each write."""
        for owners, rows, verb, skipped in (
            (self.result_of, reads, "reads an accumulator", 0),
            (self.operand_of, writes, "overwrites a register", len(reads)),
        ):
            position = self.first_in_flight(owners, rows)
            if position is not None:
                group = int(owners[rows[position]])
                commit = "" if group <= self.committed else "wgmma.commit_group and "
                raise Race(
                    f"this {verb} of a wgmma that is still in flight, whose group ends\n"
                    f"  at {self.statements[group]}\n  help: {commit}wgmma.wait_group must come first",
                    statements[skipped + position] if statements else None,
                )

    def computed(self, rows: Array) -> None:
        self.result_of[rows] = 0
        self.unfenced[rows] = True
