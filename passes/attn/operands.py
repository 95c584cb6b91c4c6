"""The tiles that products read: loaded, or computed from what is loaded."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from mlir import ir

from attnc.dialects import attn, tile
from attnc.dialects.creation import in_step
from attnc.dialects.diagnostics import error_at
from attnc.dialects.layout import round_up
from attnc.dialects.types import f32, scalar, tile_type
from attnc.dialects.values import Val, constant_of, lift, select

from ..analysis.work import page_of
from ..rewrite import producers
from .frames import Frame, Piece, TileFrame, shifted
from .program import array_of, unsliced, width_of
from .work_item import BLOCK_COLUMNS, Tiling


@dataclass(frozen=True)
class Place:
    """The operands of a tile.load that say which rows it reads."""

    batch: Val
    head: Val
    token: Val
    count: Val
    rows: int

    def own_rows(self, rows: int, tokens: int) -> Place:
        """This CTA's rows, where each of a cluster takes `tokens` tokens."""
        skipped = tile.cta_rank() * tokens
        return replace(
            self, token=self.token + skipped, count=(self.count - skipped).clamp(0, tokens), rows=rows
        )


class Tiles(TileFrame):
    """The values with columns at one place. Each piece is loaded, or computed, when it is first used.

    `exists` says which rows are not past the end. With a `shift`, each CTA has columns of its own.
    """

    def __init__(
        self,
        outer: Frame,
        tiling: Tiling,
        place: Place,
        part: int | str,
        exists: Val,
        shift: Val | None = None,
        **options: Any,
    ) -> None:
        super().__init__(outer.program, outer.known, outer.indices, place.rows)
        self._tiling, self._place, self._part, self.exists, self._shift = tiling, place, part, exists, shift
        self._hints = [hint for hint in [options.pop("evict_first", None)] if hint is not None]
        self._options, self._step = options, ""
        self._loaded: dict[tuple[str, range], Val] = {}
        self._factors: dict[tuple[ir.Value, range], Val] = {}

    def _pieces(self, whole: ir.Value) -> list[range]:
        end = round_up(width_of(whole), BLOCK_COLUMNS)
        size = self._tiling.load_columns or end
        return [range(start, min(start + size, end)) for start in range(0, end, size)]

    def cuts(self, value: ir.Value) -> set[int]:
        """Return the columns of `value` at which a piece starts."""
        whole, first = unsliced(value)
        return {piece.start - first for piece in self._pieces(whole) if piece.start > first}

    def factor(self, value: ir.Value, columns: range, rounded: str) -> Val:
        """Return some columns of a product's operand, which must lie in one piece."""
        whole, first = unsliced(value)
        piece = wanted = shifted(columns, first)
        if self._shift is None:
            piece = next(piece for piece in self._pieces(whole) if wanted.start in piece)
        if wanted.stop > piece.stop:
            raise error_at(
                whole.owner.operation,
                f"columns {wanted.start} to {wanted.stop} of {array_of(whole)} are not within one load",
                "help: make load_columns a multiple of a column tile's width",
            )
        if (whole, piece) not in self._factors:
            self._factors[whole, piece] = self._prepare(whole, piece, rounded)
        with in_step(None):
            return tile.columns(self._factors[whole, piece], shifted(wanted, -piece.start))

    def vector(self, value: ir.Value) -> Val:
        """Return a value with no columns that is reduced from some."""
        self._step = f"widen.{array_of(value)}.{self._part}"
        return self.at(value)

    def _prepare(self, whole: ir.Value, piece: range, rounded: str) -> Val:
        operand, self._step = attn.Operand.defining(whole), f"widen.{array_of(whole)}.{self._part}"
        if self._tiling.fp8_mma and not (operand and operand.stored == "e4m3"):
            message = f"{array_of(whole)} is not plain e4m3"
            raise error_at(whole.owner.operation, message, "help: use fp8_mma=False")
        if operand:
            value = self._load(operand, piece)
        else:
            ops = producers([whole], stop=lambda value: width_of(value) == 1)
            for scales in (each for each in map(attn.Operand.match, ops) if each and each.block):
                self.at(scales.value, piece)  # before the wait for the tile, so that the two delays overlap
            value = self._with_zeros(self.at(whole, piece), ops, piece)
        with whole.owner.operation.location, in_step(self._step):
            return value.to(scalar("e4m3" if self._tiling.fp8_mma else rounded))

    def _with_zeros(self, value: Val, ops: list[ir.Operation], piece: range) -> Val:
        """Rows and columns past the end are loaded as zeros. They must be zeros still: 0 * NaN is NaN."""
        keeps_zeros, width = _keeps_zeros(ops), width_of(ops[-1].result)
        with in_step(None):
            is_inside = None if keeps_zeros else self.exists
            if (
                piece.stop > width
                and self._shift is None
                and (not keeps_zeros or any(map(tile.Slice.match, ops)))
            ):
                is_column = tile.iota(1, len(piece)) < width - piece.start
                is_inside = is_column if is_inside is None else is_inside & is_column
        with in_step(self._step):
            return value if is_inside is None else select(is_inside, value, 0.0)

    def _step_for(self, op: ir.Operation) -> AbstractContextManager[None]:
        return in_step(self._step if op.result in self.program.data else None)

    def _leaf(self, op: ir.Operation, columns: range | None) -> Val:
        if self._shift is not None and (tile.Concat.match(op) or attn.Reduce.match(op) or attn.Row.match(op)):
            raise error_at(
                op, "in a pair, each CTA has only some columns of these values", "help: use ctas=1"
            )
        return super()._leaf(op, columns)

    def _first_column(self, columns: range) -> Val:
        return lift(columns.start) if self._shift is None else self._shift + columns.start

    def _load(self, operand: attn.Operand, columns: range) -> Val:
        if (operand.array, columns) not in self._loaded:
            place, type_ = self._place, tile_type((self.rows, len(columns)), scalar(operand.stored))
            where = place.batch, place.head, place.token, place.count, self._first_column(columns)
            source = {"array": operand.array, "depth": width_of(operand.value), **self._options}
            with operand.op.location, in_step(f"load.{operand.array}.{self._part}"):
                self._loaded[operand.array, columns] = tile.Load.emit(type_, *where, *self._hints, **source)
        return self._loaded[operand.array, columns]

    def _operand(self, operand: attn.Operand, columns: range) -> Val:
        if operand.block:
            with in_step(None):
                return self._elements(operand, columns)

        def widened(piece: range, own: range) -> Val:
            with in_step(None):
                part = tile.columns(self._load(operand, piece), own)
            with in_step(self._step):
                return part.to(f32())

        ranges = self._pieces(operand.value) if self._shift is None else [columns]
        pieces: list[Piece] = [(piece, partial(widened, piece)) for piece in ranges]
        with in_step(self._step):
            return self._join(pieces, columns, f32())

    def _elements(self, operand: attn.Operand, columns: range) -> Val:
        """Rows past the end are zeros, as a load's are, whatever the array holds."""
        place, first = self._place, self._first_column(columns)
        outer, token = place.batch, tile.iota(self.rows, 1) + place.token
        if self._options.get("page_size"):
            outer, token = page_of(self._options["page_table"], self._options["page_size"], outer, token)
        block = tile.iota(1, len(columns), repeat=operand.block) + first // operand.block
        elements = tile.lookup(operand.array, operand.stored, f32(), [outer, token, place.head, block])
        return select(self.exists, elements, 0.0)


def _keeps_zeros(ops: list[ir.Operation]) -> bool:
    """Whether the last op gives zeros wherever all the operand arrays are zeros."""
    zeros: set[ir.Value] = set()
    for op in ops:
        others = [constant_of(value) for value in op.operands if value not in zeros]
        if op.name == "arith.mulf":
            holds = len(others) < 2 and all(other is not None and math.isfinite(other) for other in others)
        else:
            is_linear = op.name in (
                "arith.addf",
                "arith.subf",
                "arith.negf",
                tile.Slice.op_name,
                tile.Concat.op_name,
            )
            holds = bool(attn.Operand.match(op)) or (is_linear and not others)
        zeros.update([op.result] if holds else [])
    return ops[-1].result in zeros
