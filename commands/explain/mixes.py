"""What each role executes in one trip of its key loop."""

from __future__ import annotations

from collections import Counter

from attnc.errors import CompileError

from . import dispatch, loops
from .sass import Code, Mix, count
from .structure import Role


def mixes_of(code: Code, roles: tuple[Role, ...]) -> dict[str, Mix]:
    """Each role that has a key loop, with the instructions of one of its warps."""
    found = loops.key_loops(code)
    mixes = {}
    for role in (role for role in roles if role.waits):
        reached = dispatch.reachable(code, role.warps[0])
        trips = [loops.trip(code, loop) for loop in found if loop.header in reached]
        if not trips:
            raise CompileError(
                f"the machine code shows no key loop for the role {role.name}; report this as a bug"
            )
        # An unrolled loop waits several times over, and is followed by a shorter one for the remainder.
        mix = max(trips, key=Counter.total)
        copies = max(1, round(count(mix, loops.BARRIER_WAIT) / role.waits))
        mixes[role.name] = Counter({opcode: -(-number // copies) for opcode, number in mix.items()})
    return mixes
