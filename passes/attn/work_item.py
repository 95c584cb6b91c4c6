"""How a work item is cut into tiles, and which tokens and heads the rows of its resident tiles stand for."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from mlir import ir

from attnc.dialects import attn, tile
from attnc.dialects.axes import EXTENTS
from attnc.dialects.creation import in_step
from attnc.dialects.layout import TMEM_LANES, WARPGROUP_WARPS, ceil_div, round_up
from attnc.dialects.steps import PLAN, covers
from attnc.dialects.values import Val, advance, constant, select

from ..registry import Kernel

BLOCK_COLUMNS = 64  # of 16-bit values in a swizzled block
LANES_PER_ROW, LANES_PER_SWAPPED_ROW = 4, 8  # of an accumulator in registers


def _weighing_warps(kernel: Kernel) -> int:
    roles = kernel.schedule.get("roles", [])
    weighing = (role for role in roles if any(step.startswith("weights") for step in role["steps"]))
    return next((int(role["warps"]) for role in weighing), WARPGROUP_WARPS)


def _only_widens(role: dict[str, Any]) -> bool:
    return all(covers("widen", step) for step in role["steps"])


@dataclass(frozen=True)
class Tiling:
    """Row r of a resident tile is token r // packed_heads and head r % packed_heads of a block of heads.

    The rows of a cluster's second CTA go on from those of the first.
    """

    resident_rows: int
    streamed_rows: int
    resident_tiles: int
    streamed_tiles: int
    column_tiles: int
    packed_heads: int
    ctas: int
    load_columns: int | None
    mma: str
    values_in_bytes: bool  # an MMA reads 8-bit values as they are loaded
    guess_maximum: bool
    named_steps: frozenset[str]
    swapped_warps: int  # that share each row of the scores, with swapped operands; otherwise 0
    widens_apart: bool  # in a role that does nothing else, into shared memory
    group: int  # resident heads for each streamed one
    repeats: int  # streamed heads for each resident one. They take turns in the loop
    group_parts: int  # each takes `repeats` of the streamed heads
    kv_heads: int
    held_columns: int = 0  # of each resident operand, that are copied to tensor memory
    halve_depth: bool = False
    block: int | None = None  # resident tokens that share their lists, if they are not whole items

    @staticmethod
    def of(kernel: Kernel) -> Tiling:
        schedule = kernel.schedule
        resident, streamed = kernel.axis(kernel.resident), kernel.axis(kernel.streamed)
        parts = kernel.problem.get("group_parts", 1)
        tiling = Tiling(
            resident_rows=getattr(schedule, f"{kernel.resident}_rows"),
            streamed_rows=getattr(schedule, f"{kernel.streamed}_rows"),
            resident_tiles=schedule.get("row_tiles", 1),
            streamed_tiles=schedule.get("key_tiles", 1),
            **{field: schedule.get(field, 1) for field in ("column_tiles", "packed_heads", "ctas")},
            load_columns=schedule.get("load_columns"),
            mma=kernel.mma,
            values_in_bytes=any(
                mix.values_rounded == "e4m3" or (mix.rounded == "e4m3" and kernel.mma == "tcgen05")
                for mix in kernel.find(attn.Mix)
            ),
            held_columns=schedule.get("held_columns", 0),
            halve_depth=schedule.get("halve_depth", False),
            guess_maximum=schedule.get("guess_maximum", False),
            named_steps=frozenset(step for role in schedule.get("roles", []) for step in role["steps"]),
            swapped_warps=_weighing_warps(kernel) if schedule.get("swap_operands") else 0,
            widens_apart=kernel.mma != "tcgen05" and any(map(_only_widens, schedule.get("roles", []))),
            group=ceil_div(resident.heads, streamed.heads),
            repeats=ceil_div(streamed.heads, resident.heads * parts),
            group_parts=parts,
            kv_heads=kernel.axis("key").heads,
        )
        block = streamed.get("lists", {}).get("other_block", 0)
        return replace(tiling, block=block) if block % tiling.item_tokens else tiling

    @property
    def mma_ctas(self) -> int:
        """If CTAs share each MMA, each holds only half of the streamed operands."""
        return self.ctas if self.mma == "tcgen05" else 1

    @property
    def row_sharers(self) -> int:
        """The threads that hold a row of a product."""
        if self.swapped_warps:
            return LANES_PER_SWAPPED_ROW * self.swapped_warps
        return max(1, TMEM_LANES // self.resident_rows) if self.mma == "tcgen05" else LANES_PER_ROW

    @property
    def is_folded(self) -> bool:
        """Whether warps hold parts of a row of tensor memory, and cannot vote together."""
        return self.mma == "tcgen05" and self.row_sharers > 1 and not self.swapped_warps

    @property
    def value_unit(self) -> int:
        """Swapped, the values' columns are an MMA's rows."""
        return TMEM_LANES if self.swapped_warps and self.mma == "tcgen05" else BLOCK_COLUMNS

    @property
    def tokens(self) -> int:
        """Of one resident tile, in all the CTAs of a cluster."""
        return self.resident_rows * self.ctas // self.packed_heads

    @property
    def item_tokens(self) -> int:
        return self.tokens * self.resident_tiles

    @property
    def blocks_per_group(self) -> int:
        return ceil_div(self.group, self.packed_heads) * self.group_parts

    def column_ranges(self, columns: int) -> list[range]:
        """Pad to what the MMA and 16-byte stores need, and cut into at most the column tiles."""
        unit = BLOCK_COLUMNS if self.column_tiles > 1 or self.mma == "tcgen05" else BLOCK_COLUMNS // 2
        unit *= self.mma_ctas * (2 if self.values_in_bytes else 1)
        unit = max(unit, self.value_unit) if self.swapped_warps else unit
        end = round_up(columns, unit)
        width = round_up(end, unit * self.column_tiles) // self.column_tiles
        return [range(start, min(start + width, end)) for start in range(0, end, width)]


@dataclass(frozen=True)
class Tokens:
    """One sequence's tokens along one axis, and their place in the arrays."""

    batch: Val  # the arrays' first index
    length: Val
    rows: Val
    start: Val
    offset: Val


@dataclass(frozen=True)
class Rows:
    token: Val
    head: Val
    real_head: Val | bool  # false for the spare rows of a group's last block, or of a list's last tile


class Sequence:
    def __init__(self, kernel: Kernel, batch: Val) -> None:
        self.batch, self._resident_axis = batch, kernel.resident
        facts = {
            axis: [tile.sequence(batch, axis, field) for field in tile.SEQUENCE_FIELDS] for axis in EXTENTS
        }
        self.axes = {
            axis: Tokens(constant(0) if kernel.axis(axis).get("starts") else batch, *facts[axis])
            for axis in facts
        }
        self.resident, self.streamed = self.axes[kernel.resident], self.axes[kernel.streamed]

    def indices(self, rows: Rows, kv_head: Val) -> dict[str, Val]:
        """Return what attn.index gives at resident rows, and where each axis starts in its arrays.

        Rows past the end repeat the last token, so they change no tile's class and index no array.
        """
        own = self.resident
        position = advance(own.offset, rows.token.min((own.length - 1).max(0)))
        return {**self.facts(), "head": rows.head, "kv_head": kv_head, self._resident_axis: position}

    def facts(self) -> dict[str, Val]:
        queries, keys = self.axes["query"], self.axes["key"]
        lengths = {"q_len": queries.length, "kv_len": keys.length}
        offsets = {"q_offset": queries.offset, "kv_offset": keys.offset}
        places = {
            f"{axis}_{field}": getattr(self.axes[axis], field)
            for axis in EXTENTS
            for field in ("batch", "start")
        }
        return {"batch": self.batch, **places, **lengths, **offsets}


class WorkItem:
    def __init__(self, kernel: Kernel, arguments: list[ir.Value]) -> None:
        tiling = self.tiling = Tiling.of(kernel)
        batch, head_block, number, *self.split = map(Val, arguments[:6])
        with in_step(PLAN):
            sequence = self.sequence = Sequence(kernel, batch)
        self.kv_head = head_block // tiling.blocks_per_group
        self._first_in_group = head_block % tiling.blocks_per_group * tiling.packed_heads
        self.first_head = self.kv_head * tiling.group + self._first_in_group
        self.first_streamed_head, self.group_part = self.kv_head, list[Val]()
        if kernel.resident == "key":
            self.first_head, self.first_streamed_head = self.kv_head, head_block * tiling.repeats
            self.group_part = [head_block % tiling.group_parts] * (tiling.group_parts > 1)
        self.first_query_head = self.first_streamed_head if kernel.resident == "key" else self.first_head
        self._first_token, self._block_end = number * tiling.item_tokens, None
        if tiling.block:
            items = ceil_div(tiling.block, tiling.item_tokens)
            start = number // items * tiling.block
            self._first_token = start + number % items * tiling.item_tokens
            self._block_end = start + tiling.block
        # A tile that is all padding streams nothing.
        self.streamed_end = select(self._first_token < sequence.resident.length, sequence.streamed.length, 0)

    def first_token(self, resident_tile: int) -> Val:
        """Of the cluster's first CTA."""
        return self._first_token + resident_tile * self.tiling.tokens

    @property
    def rows_in_use(self) -> Val:
        """Those after them are in no array, not even as padding."""
        tokens = (self.sequence.resident.rows - self._first_token).clamp(0, self.tiling.item_tokens)
        return tokens * self.tiling.packed_heads

    def rows(self, resident_tile: int) -> Rows:
        return self.rows_at(resident_tile, tile.iota(self.tiling.resident_rows, 1, self.tiling.ctas))

    def rows_at(self, resident_tile: int, row: Val) -> Rows:
        """`row` may go on into the later tiles."""
        tiling = self.tiling
        token = advance(self.first_token(resident_tile), row // tiling.packed_heads)
        is_own = True if self._block_end is None else token < self._block_end
        if tiling.packed_heads == 1:
            return Rows(token, self.first_head, is_own)
        in_group = advance(self._first_in_group, row % tiling.packed_heads)
        head = advance(self.kv_head * tiling.group, in_group.min(tiling.group - 1))
        is_real = in_group < tiling.group
        return Rows(token, head, is_real if is_own is True else is_real & is_own)
