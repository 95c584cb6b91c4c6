"""Sums over the resident rows that each trip adds to the streamed tokens' own rows, wherever those lie."""

from __future__ import annotations

from contextlib import AbstractContextManager

from mlir import ir

from attnc.dialects import attn, tile
from attnc.dialects.creation import in_step
from attnc.dialects.types import f32, scalar, tile_type
from attnc.dialects.values import Val, broadcast, select

from .frames import TileFrame
from .gathered import GatheredTiles
from .program import width_of
from .states import RowShares, Visit, unmasked
from .work_item import BLOCK_COLUMNS


def add_row_shares(state: RowShares, visit: Visit, rows: GatheredTiles) -> None:
    """Few columns at a time need few registers. They are dealt round to the column tiles."""
    weights = {mix.op: _weights(state, visit, mix) for mix in state.mixes}
    width, tiles = max(width_of(scatter.value) for scatter in state.scatters), visit.tiling.column_tiles
    for number, start in enumerate(range(0, width, BLOCK_COLUMNS)):
        step = state.step("contribute", visit.part * tiles + number % tiles)
        share = _Share(visit, rows, weights, step)
        for scatter in state.scatters:
            if columns := range(start, min(start + BLOCK_COLUMNS, width_of(scatter.value))):
                share.scatter(scatter, columns)


def _weights(state: RowShares, visit: Visit, mix: attn.Mix) -> Val:
    """A spare row's operands are zeros, but its weights may be infinite."""
    key = mix.weights, scalar(mix.rounded)
    if key not in visit.narrowed:
        with mix.op.location, in_step(state.step("narrow", visit.part)):
            visit.narrowed[key] = visit.in_resident_rows(visit.masked(*unmasked(mix.weights), 0.0)).to(key[1])
    return visit.narrowed[key]


class _Share(TileFrame):
    """Its values have a row for each streamed token."""

    def __init__(
        self, visit: Visit, rows: GatheredTiles, weights: dict[ir.Operation, Val], step: str
    ) -> None:
        super().__init__(rows.program, rows.known, {**rows.indices, **rows.where}, rows.rows)
        self._visit, self._exists, self._weights, self._step = visit, rows.exists, weights, step

    def _step_for(self, op: ir.Operation) -> AbstractContextManager[None]:
        return in_step(self._step if width_of(op.result) > 1 else None)

    def _leaf(self, op: ir.Operation, columns: range | None) -> Val:
        if op not in self._weights or columns is None:
            return super()._leaf(op, columns)
        values = self._visit.resident_values(attn.Mix(op), columns)
        with in_step(self._step):
            type_ = tile_type((self.rows, len(columns)), f32())
            return tile.Dot.emit(type_, self._weights[op], values, left_transposed=True)

    def scatter(self, scatter: attn.Scatter, columns: range) -> None:
        value = self.at(scatter.value, columns)
        indices = [self.at(index) for index in scatter.indices]
        with in_step(None):
            column = [tile.iota(1, len(columns)) + columns.start] * scatter.by_rows
        with scatter.op.location, in_step(self._step):
            value = select(self._exists, broadcast(value, (self.rows, len(columns))), 0)
            tile.scatter(scatter.array, scatter.kind, value, [*indices, *column])
