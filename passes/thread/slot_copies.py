"""The copy of a tile of bytes from one slot to another, transposed."""

from __future__ import annotations

from itertools import product

from attnc.dialects import pipe
from attnc.dialects.diagnostics import error_at
from attnc.dialects.layout import VECTOR_BYTES, WARP_LANES
from attnc.dialects.types import scalar, shape_of
from attnc.dialects.values import Val, select

from .narrow_floats import permute
from .slots import SharedAddresses, store_matrices
from .thread import Thread, lowers
from .warp_mma import load_matrices

LOADS_AT_ONCE = 3  # their latencies overlap, and their 12 registers fit a loading warp's budget


@lowers(pipe.CopyTransposed)
def _copy_transposed(thread: Thread, copy: pipe.CopyTransposed) -> None:
    """A warp moves 32 rows of 16 bytes at a time. ldmatrix transposes pairs of bytes, and prmt parts them.

    A lane then has four rows of two columns. Were all the even columns stored together, their eight rows of
    the result would meet in four groups of banks. So half of the lanes store their odd column first.
    """
    (rows, columns), lane = shape_of(copy.source.type), thread.cta.lane
    stride = VECTOR_BYTES * thread.warps
    if thread.warps not in (1, 2, 4) or columns % stride or rows % WARP_LANES:
        raise error_at(
            copy.op,
            f"the {thread.warps} warps of {thread.role.name} cannot transpose {rows} x {columns} bytes",
            f"help: use 1 or 2 warps, and key_rows that are a multiple of {WARP_LANES}",
        )
    own_column = thread.warp * VECTOR_BYTES
    sources = SharedAddresses(thread, copy.source, lane, own_column)
    own_row = own_column + lane % 8 * 2 + (lane // 8 ^ lane // 4) % 2
    targets = SharedAddresses(thread, copy.slot, own_row, lane // 16 * VECTOR_BYTES)
    selectors = [select(lane < 16, *order) for order in ((0x6420, 0x7531), (0x7531, 0x6420))]
    places = list(product(range(0, columns, stride), range(0, rows, WARP_LANES)))
    for start in range(0, len(places), LOADS_AT_ONCE):
        some = places[start : start + LOADS_AT_ONCE]
        loaded = [load_matrices(sources.at(row, column), scalar("f16"), True) for column, row in some]
        for place, words in zip(some, loaded, strict=True):
            parted = (permute(Val(words[at]), Val(words[at + 1]), by) for at in (0, 2) for by in selectors)
            store_matrices(targets.at(*place), [word.ssa for word in parted])
