"""Loading the tiles of operand arrays, and cutting them up for products."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mlir import ir

from attnc.dialects import attn, tile
from attnc.dialects.creation import in_step
from attnc.dialects.diagnostics import error_at
from attnc.dialects.layout import round_up
from attnc.dialects.types import element_of, f32, scalar, tile_type
from attnc.dialects.values import Val, lift, select

from ..analysis.work import page_of
from .work_item import Tiling

BLOCK_COLUMNS = 64  # of 16-bit values in a swizzled block


def operand_of(value: ir.Value) -> attn.Operand:
    operand = attn.Operand.defining(value)
    if operand is None:
        raise error_at(
            value.owner, "only an operand array can be multiplied", "help: apply this to the product"
        )
    return operand


def stored_type(operand: attn.Operand) -> ir.Type:
    return scalar(operand.stored) if operand.stored else element_of(operand.value.type)


@dataclass(frozen=True)
class Place:
    """The operands of a tile.load that say which rows it reads."""

    batch: Val
    head: Val
    token: Val
    count: Val
    rows: int

    def own_rows(self, rows: int, tokens: int) -> Place:
        """This CTA's share, where each of a cluster takes `tokens` tokens."""
        skipped = tile.cta_rank() * tokens
        return Place(
            self.batch, self.head, self.token + skipped, (self.count - skipped).clamp(0, tokens), rows
        )


class Tiles:
    """The arrays' tiles at one place. Each piece is loaded when it is first used, and once."""

    def __init__(
        self, tiling: Tiling, place: Place, part: int, evict_first: Val | None = None, **options: Any
    ) -> None:
        self._hints = () if evict_first is None else (evict_first,)
        self._tiling, self._place, self._part, self._options = tiling, place, part, options
        self._piece_columns = tiling.load_columns
        self._loaded: dict[tuple[str, int], Val] = {}

    def cuts(self, operand: attn.Operand, width: int) -> list[range]:
        """Split the operand's first `width` columns where the array's pieces meet."""
        size = self._piece_columns or round_up(operand.depth, BLOCK_COLUMNS)
        starts = [0, *range(size - operand.start % size, width, size)]
        return [range(start, end) for start, end in zip(starts, [*starts[1:], width], strict=True)]

    def piece(self, operand: attn.Operand, columns: range) -> tuple[Val, int]:
        """Return the piece that holds `columns` of the operand, and where they start in it."""
        padded = round_up(operand.depth, BLOCK_COLUMNS)
        size, first = self._piece_columns or padded, operand.start + columns.start
        start = first - first % size
        width = min(size, padded - start)
        if first + len(columns) > start + width:
            raise error_at(
                operand.op,
                f"columns {first} to {first + len(columns)} of {operand.array} are not within one load",
                "help: make load_columns a multiple of a column tile's width",
            )
        if (operand.array, start) not in self._loaded:
            self._loaded[operand.array, start] = self.load(operand, start, width)
        return self._loaded[operand.array, start], first - start

    def columns(self, operand: attn.Operand, columns: range) -> Val:
        piece, start = self.piece(operand, columns)
        if len(columns) == piece.shape[1]:
            return piece
        with in_step(None):
            type_ = tile_type((piece.shape[0], len(columns)), piece.element)
            return tile.Slice.emit(type_, piece, start=start)

    def load(self, operand: attn.Operand, column: Val | int, width: int) -> Val:
        place, step = self._place, f"{operand.array}.{self._part}"
        where = place.batch, place.head, place.token, place.count, lift(column)
        with operand.op.location:
            scales = self._scales(operand, where[-1], width) if operand.scales else None
            with in_step(f"load.{step}"):
                type_ = tile_type((place.rows, width), stored_type(operand))
                value = tile.Load.emit(
                    type_, *where, *self._hints, array=operand.array, depth=operand.depth, **self._options
                )
            with in_step(f"widen.{step}"):
                return (value.to(f32()) * scales if scales else value).to(self._tiling.mma_type(operand))

    def _scales(self, operand: attn.Operand, column: Val, width: int) -> Val:
        """Rows past the end are zeros, and must stay so whatever their scales hold."""
        place, row = self._place, tile.iota(self._place.rows, 1)
        outer, token = place.batch, row + place.token
        if page_size := self._options.get("page_size"):
            outer, token = page_of(outer, token, page_size)
        block = tile.iota(1, width, repeat=operand.block) + column // operand.block
        scales = tile.lookup(operand.scales, "f32", f32(), [outer, token, place.head, block])
        return select(row < place.count, scales, 0.0)
