"""Operands whose columns are divided between the two CTAs of a pair. Both run the same code."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate

from mlir import ir

from attnc.dialects import attn, tile
from attnc.dialects.diagnostics import error_at
from attnc.dialects.values import Val, broadcast, select

from .frames import shifted
from .program import array_of, unsliced, width_of
from .work_item import BLOCK_COLUMNS


def check_halves(term: attn.Contract, columns: range, is_whole_piece: bool) -> None:
    """A thread's half of a query, and a CTA's half of a key, must start at a multiple of their width."""
    width, sides = len(columns), [unsliced(side) for side in (term.queries, term.keys)]
    is_aligned = all((first + columns.start) % width == 0 for _, first in sides)
    is_full = width >= BLOCK_COLUMNS and columns.stop <= width_of(term.keys)
    if not (is_whole_piece and is_aligned and is_full and width.bit_count() == 1):
        raise error_at(
            term.op,
            f"cannot halve columns {columns.start} to {columns.stop} of {array_of(sides[1][0])}",
            "help: use halve_depth=False, or load_columns that cuts the depth into whole pieces of "
            f"{BLOCK_COLUMNS}, {2 * BLOCK_COLUMNS} or {4 * BLOCK_COLUMNS}",
        )


def own_columns_of_concat(
    op: ir.Operation, columns: range, apart: int, rows: int, at: Callable[[ir.Value, range], Val]
) -> Val:
    """The second CTA's columns start `apart` later, and may lie in another of the joined values."""
    starts = [0, *accumulate(map(width_of, op.operands))][:-1]
    if any(start % BLOCK_COLUMNS for start in (*starts, columns.start, columns.stop)):
        message = f"in a pair, values can be joined only at multiples of {BLOCK_COLUMNS} columns"
        raise error_at(op, message, "help: use ctas=1")
    sources = {
        block: [bisect_right(starts, block + distance) - 1 for distance in (0, apart)]
        for block in columns[::BLOCK_COLUMNS]
    }

    def from_source(number: int, block: int) -> Val:
        """All the blocks that need a source take it from one load."""
        first, *_, last = [each for each in sources if number in sources[each]] * 2
        span = range(first, last + BLOCK_COLUMNS)
        whole = broadcast(at(op.operands[number], shifted(span, -starts[number])), (rows, len(span)))
        return tile.columns(whole, shifted(range(BLOCK_COLUMNS), block - first))

    return tile.concat(
        [
            from_source(first, block)
            if first == second
            else select(tile.cta_rank().eq(0), from_source(first, block), from_source(second, block))
            for block, (first, second) in sources.items()
        ]
    )
