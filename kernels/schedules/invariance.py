"""What in a schedule decides the bits of a query's output, for `batch_invariant="tokens"`.

Tiles of keys start at multiples of their size, and one that a row cannot see leaves the row as it is. So a
row's bits follow from how each tile is summed, provided that no other row has a say in it.
"""

from __future__ import annotations

from typing import NamedTuple

from attnc.compiler.schedule import Schedule
from attnc.compiler.targets import Target

PAGE_SIZES = (None, 1, 4, 64)  # one of each kind that some target copies in a way of its own


class Arithmetic(NamedTuple):
    mma: str
    swap_operands: bool
    fp8_mma: bool
    key_rows: int
    key_tiles: int
    halve_depth: bool
    tmem_rows: int  # the fewer, the more threads share the sum of a row

    @staticmethod
    def of(schedule: Schedule, target: Target) -> Arithmetic:
        mma = schedule.mma or target.mma
        tmem_rows = schedule.query_rows if mma == "tcgen05" else 0
        fields = (getattr(schedule, name) for name in Arithmetic._fields[1:-1])
        return Arithmetic._make((mma, *fields, tmem_rows))


def row_by_row(schedule: Schedule) -> Schedule:
    """A warp votes on whether to follow the maximum, and a polynomial does not take -inf to exactly 0."""
    return schedule.replace(rescale_threshold=0.0, guess_maximum=False, polynomial_share=0.0)
