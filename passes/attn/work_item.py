"""Which queries and heads the rows of a work item's tiles stand for."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from attnc.dialects import attn, tile
from attnc.dialects.creation import in_step
from attnc.dialects.diagnostics import error_at
from attnc.dialects.layout import ceil_div
from attnc.dialects.types import element_of, scalar
from attnc.dialects.values import Val, advance, constant, select

from ..analysis.steps import PLAN
from ..registry import Kernel, Settings


@dataclass(frozen=True)
class Tiling:
    """Row r of a tile is token r // packed_heads and head r % packed_heads of a block of heads.

    The rows of a cluster's second CTA go on from those of the first.
    """

    query_rows: int
    key_rows: int
    row_tiles: int
    key_tiles: int
    column_tiles: int
    packed_heads: int
    ctas: int
    paired: bool  # the CTAs share each MMA, so each holds only its share of the keys and values
    load_columns: int | None
    fp8_mma: bool
    group: int
    kv_heads: int

    @staticmethod
    def of(kernel: Kernel) -> Tiling:
        schedule, problem = kernel.schedule, kernel.problem
        counts = ("row_tiles", "key_tiles", "column_tiles", "packed_heads", "ctas")
        return Tiling(
            query_rows=schedule.query_rows,
            key_rows=schedule.key_rows,
            **{field: schedule.get(field, 1) for field in counts},
            paired=schedule.get("ctas", 1) > 1 and kernel.mma == "tcgen05",
            load_columns=schedule.get("load_columns"),
            fp8_mma=schedule.get("fp8_mma", False),
            group=problem.q_heads // problem.kv_heads,
            kv_heads=problem.kv_heads,
        )

    def mma_type(self, operand: attn.Operand) -> ir.Type:
        if not self.fp8_mma:
            return element_of(operand.value.type)
        if operand.stored != "e4m3" or operand.scales:
            raise error_at(operand.op, f"{operand.array} is not plain e4m3", "help: use fp8_mma=False")
        return scalar("e4m3")

    @property
    def tokens(self) -> int:
        """Of one row tile, in all the CTAs of a cluster."""
        return self.query_rows * self.ctas // self.packed_heads

    @property
    def item_tokens(self) -> int:
        return self.tokens * self.row_tiles

    @property
    def blocks_per_group(self) -> int:
        return ceil_div(self.group, self.packed_heads)


@dataclass(frozen=True)
class Rows:
    token: Val
    head: Val
    real_head: Val | bool  # false where the last block of a group has rows to spare


class Sequence:
    """One sequence's lengths and offsets, and its place in the arrays."""

    def __init__(self, problem: Settings, batch: Val) -> None:
        self.batch = batch
        self.facts = {field: tile.sequence(batch, field) for field in tile.SEQUENCE_FIELDS}
        self.q_batch = constant(0) if problem.get("ragged_queries") else batch
        self.kv_batch = constant(0) if problem.get("ragged_keys") else batch

    def __getitem__(self, field: str) -> Val:
        return self.facts[field]

    def indices(self, rows: Rows, kv_head: Val) -> dict[str, Val]:
        """Rows past the end repeat the last query, so they change no tile's class and index no array."""
        query = advance(self["q_offset"], rows.token.min((self["q_len"] - 1).max(0)))
        return {**self.facts, "batch": self.batch, "kv_head": kv_head, "head": rows.head, "query": query}


class WorkItem:
    def __init__(self, kernel: Kernel, arguments: list[ir.Value]) -> None:
        tiling = self.tiling = Tiling.of(kernel)
        batch, head_block, query_tile, *self.split = map(Val, arguments[:6])
        with in_step(PLAN):
            self.sequence = Sequence(kernel.problem, batch)
        self.kv_head = head_block // tiling.blocks_per_group
        self._first_in_group = head_block % tiling.blocks_per_group * tiling.packed_heads
        self.first_head = self.kv_head * tiling.group + self._first_in_group
        self._first_token = query_tile * tiling.item_tokens
        # A tile that is all padding reads no keys.
        self.key_end = select(self._first_token < self.sequence["q_len"], self.sequence["kv_len"], 0)

    def first_token(self, row_tile: int) -> Val:
        """Of the cluster's first CTA."""
        return self._first_token + row_tile * self.tiling.tokens

    def rows(self, row_tile: int) -> Rows:
        tiling = self.tiling
        row = tile.iota(tiling.query_rows, 1, tiling.ctas)
        token = advance(self.first_token(row_tile), row // tiling.packed_heads)
        if tiling.packed_heads == 1:
            return Rows(token, self.first_head, True)
        in_group = advance(self._first_in_group, row % tiling.packed_heads)
        head = advance(self.kv_head * tiling.group, in_group.min(tiling.group - 1))
        return Rows(token, head, in_group < tiling.group)
