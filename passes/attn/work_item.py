"""Which queries and heads the rows of a work item's tiles stand for."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from ...dialects import tile
from ...dialects.creation import in_step
from ...dialects.layout import ceil_div
from ...dialects.values import Val, advance, select
from ..analysis.steps import PLAN
from ..registry import Kernel


@dataclass(frozen=True)
class Tiling:
    """Row r of a tile is token r // packed_heads and head r % packed_heads of a block of heads."""

    query_rows: int
    key_rows: int
    row_tiles: int
    column_tiles: int
    packed_heads: int
    group: int
    kv_heads: int

    @staticmethod
    def of(kernel: Kernel) -> Tiling:
        schedule, problem = kernel.schedule, kernel.problem
        counts = (schedule.get(field, 1) for field in ("row_tiles", "column_tiles", "packed_heads"))
        row_tiles, column_tiles, packed_heads = counts
        group = problem.q_heads // problem.kv_heads
        sizes = schedule.query_rows, schedule.key_rows
        return Tiling(*sizes, row_tiles, column_tiles, packed_heads, group, problem.kv_heads)

    @property
    def tokens(self) -> int:
        """Of one row tile."""
        return self.query_rows // self.packed_heads

    @property
    def blocks_per_group(self) -> int:
        return ceil_div(self.group, self.packed_heads)


@dataclass(frozen=True)
class Rows:
    token: Val
    head: Val
    real_head: Val | bool  # false where the last block of a group has rows to spare


class WorkItem:
    def __init__(self, tiling: Tiling, arguments: list[ir.Value]) -> None:
        self.tiling = tiling
        self.batch, head_block, query_tile = map(Val, arguments[:3])
        with in_step(PLAN):
            self.sequence = {field: tile.sequence(self.batch, field) for field in tile.SEQUENCE_FIELDS}
        self.kv_head = head_block // tiling.blocks_per_group
        self._first_in_group = head_block % tiling.blocks_per_group * tiling.packed_heads
        self.first_head = self.kv_head * tiling.group + self._first_in_group
        self._first_token = query_tile * (tiling.tokens * tiling.row_tiles)
        # A tile that is all padding reads no keys.
        self.key_end = select(self._first_token < self.sequence["q_len"], self.sequence["kv_len"], 0)

    def first_token(self, part: int) -> Val:
        return self._first_token + part * self.tiling.tokens

    def rows(self, part: int) -> Rows:
        tiling = self.tiling
        row = tile.iota(tiling.query_rows, 1)
        token = advance(self.first_token(part), row // tiling.packed_heads)
        if tiling.packed_heads == 1:
            return Rows(token, self.first_head, True)
        in_group = advance(self._first_in_group, row % tiling.packed_heads)
        head = advance(self.kv_head * tiling.group, in_group.min(tiling.group - 1))
        return Rows(token, head, in_group < tiling.group)

    def indices(self, part: int) -> dict[str, Val]:
        """Rows past the end repeat the last query, so they change no tile's class and index no array."""
        rows = self.rows(part)
        query = advance(self.sequence["q_offset"], rows.token.min((self.sequence["q_len"] - 1).max(0)))
        return {
            **self.sequence,
            "batch": self.batch,
            "kv_head": self.kv_head,
            "head": rows.head,
            "query": query,
        }
