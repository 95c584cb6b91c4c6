"""The schedule of a backward stage that holds one token's heads, and adds to the rows that its list names."""

from __future__ import annotations

from itertools import product

from attnc.compiler.graph import KEYS, QUERIES, Problem
from attnc.compiler.schedule import Ring, Role, Schedule
from attnc.compiler.targets import Target

from .entries import whole_group
from .sums import ON_PAIRS, Sizes

WARP_ROWS = 16
ADDING_ROLES = 3  # atomic additions are most of the work, and each role takes some of the columns
WEIGHTS_ROW_BYTES = 128


def row_shares_schedule(problem: Problem, target: Target) -> Schedule:
    """Tall tiles come first, as each of a token's tiles adds to every row again."""
    sizes, most = Sizes.of(problem), max(WARP_ROWS, whole_group(problem.q_heads))
    weights = {x.args[0] for x in problem.nodes if x.op == "mix" and x.args[0].shape == (QUERIES, KEYS)}
    for rows, keys in product((count for count in (64, 32, 16) if count <= most), (32, 16)):
        room = target.sure_smem_bytes - 2 * len(weights) * rows * WEIGHTS_ROW_BYTES
        if rings := sizes.rings((rows, keys), room, least=1):
            break
    adding = (Role(f"add{n}", keys // WARP_ROWS, (f"contribute.{n}",)) for n in range(ADDING_ROLES))
    return Schedule(
        query_rows=rows,
        key_rows=keys,
        column_tiles=ADDING_ROLES,
        packed_heads=rows,
        mma="mma_sync",
        copies="cp_async",
        roles=(Role("math", rows // WARP_ROWS, ("scores", *ON_PAIRS)), *adding, *sizes.loaders(None)),
        rings=(*(rings or ()), Ring(("narrow",), 2)),
    )
