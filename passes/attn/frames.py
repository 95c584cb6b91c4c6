"""A program's values at some rows, each emitted when it is first asked for.

A value with columns is asked for by a range of them, so a slice only shifts what is asked of its source. The
range may pass the value's last column, and what lies there is unspecified.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate

from mlir import ir

from attnc.dialects import attn, tile
from attnc.dialects.axes import QUERIES
from attnc.dialects.types import element_of, f32, shape_of
from attnc.dialects.values import Val, broadcast, constant, select

from ..rewrite import clone, is_elementwise, producers, reapply_pointwise
from .program import Program, width_of

Known = dict[tuple[ir.Value, range | None], Val]
Piece = tuple[
    range, Callable[[range], Val]
]  # some columns, and how to get any of them, counted from the first
_POINTWISE = [
    each.op_name for each in (tile.Broadcast, tile.Lookup, tile.Argument, tile.Rescale, tile.Classed)
]


class Frame:
    def __init__(self, program: Program, known: Known, indices: dict[str, Val]) -> None:
        self.program, self.known, self.indices = program, dict(known), indices

    def at(self, value: ir.Value, columns: range | None = None) -> Val:
        def key(each: ir.Value) -> tuple[ir.Value, range | None]:
            return each, None if columns is None or width_of(each) == 1 else columns

        if key(value) not in self.known:
            for op in producers([value], stop=lambda each: key(each) in self.known or self._is_leaf(each)):
                operands = [self.at(each, columns) for each in op.operands]
                with op.location, self._step_for(op):
                    is_copied = not (operands or tile.Lookup.match(op))
                    result = Val(clone(op, {}).result) if is_copied else reapply_pointwise(op, operands)
                self.known[key(op.result)] = result
        if key(value) not in self.known:
            with value.owner.operation.location:
                self.known[key(value)] = self._leaf(value.owner.operation, key(value)[1])
        return self.known[key(value)]

    def _is_leaf(self, value: ir.Value) -> bool:
        op = value.owner.operation
        return not (is_elementwise(op) or op.name in _POINTWISE)

    def _step_for(self, op: ir.Operation) -> AbstractContextManager[None]:
        return nullcontext()

    def _leaf(self, op: ir.Operation, columns: range | None) -> Val:
        if index := attn.Index.match(op):
            return self.indices[index.of]
        if reduction := attn.Reduce.match(op):
            return self._reduce(reduction)
        if vector := attn.Vector.match(op):
            return self._vector(vector)
        assert columns is not None
        if piece := tile.Slice.match(op):
            return self.at(piece.source, shifted(columns, piece.start))
        if tile.Concat.match(op):
            ends = list(accumulate(map(width_of, op.operands)))
            pieces: list[Piece] = [
                (range(end - width_of(part), end), lambda own, part=part: self.at(part, own))  # type: ignore[misc]
                for part, end in zip(op.operands, ends)
            ]
            with self._step_for(op):
                return self._join(pieces, columns, element_of(op.result.type))
        if row := attn.Row.match(op):
            indices = [self.at(index) for index in row.indices]
            with self._step_for(op):
                return self._row(row, indices, columns)
        return self._operand(attn.Operand(op), columns)

    def _vector(self, vector: attn.Vector) -> Val:
        """Tokens past the end give zeros, whatever the array holds."""
        is_query = shape_of(vector.value.type)[0] == QUERIES
        axis, side, head = ("query", "q", "head") if is_query else ("key", "kv", "kv_head")
        known = self.indices
        token = known[axis] - known[f"{side}_offset"]
        values = read_vector(vector, known[f"{axis}_batch"], known[head], known[f"{axis}_start"] + token)
        return select(token < known[f"{side}_len"], values, 0.0)

    def _operand(self, operand: attn.Operand, columns: range) -> Val:
        raise NotImplementedError

    def _row(self, read: attn.Row | attn.Operand, indices: list[Val], columns: range) -> Val:
        raise NotImplementedError

    def _join(self, pieces: Iterable[Piece], columns: range, element: ir.Type) -> Val:
        raise NotImplementedError

    def _reduce(self, reduction: attn.Reduce) -> Val:
        raise NotImplementedError


class TileFrame(Frame):
    """Its values are tiles of so many rows."""

    def __init__(self, program: Program, known: Known, indices: dict[str, Val], rows: int) -> None:
        super().__init__(program, known, indices)
        self.rows = rows

    def _row(self, read: attn.Row | attn.Operand, indices: list[Val], columns: range) -> Val:
        shape, depth = (self.rows, len(columns)), width_of(read.value)
        return tile.row(
            read.array, read.stored, element_of(read.value.type), shape, indices, columns.start, depth
        )

    def _join(self, pieces: Iterable[Piece], columns: range, element: ir.Type) -> Val:
        parts = [
            broadcast(get(shifted(common, -own.start)), (self.rows, len(common)))
            for own, get in pieces
            if (common := range(max(own.start, columns.start), min(own.stop, columns.stop)))
        ]
        if missing := len(columns) - sum(part.shape[1] for part in parts):
            parts.append(broadcast(constant(0, element), (self.rows, missing)))
        return tile.concat(parts)

    def _pieces_to_reduce(self, width: int) -> list[range]:
        return [range(width)]

    def _reduce(self, reduction: attn.Reduce) -> Val:
        totals: list[Val] = []
        for columns in self._pieces_to_reduce(width_of(reduction.source)):
            source = broadcast(self.at(reduction.source, columns), (self.rows, len(columns)))
            with self._step_for(reduction.op):
                total = tile.reduce_rows(reduction.kind, source)
                totals.append(tile.COMBINE[reduction.kind](totals[-1], total) if totals else total)
        return totals[-1]


def read_vector(vector: attn.Vector, batch: Val, head: Val, token: Val) -> Val:
    place = [batch, head, token] if vector.heads_first else [batch, token, head]
    values = tile.lookup(vector.array, "f32", f32(), place if vector.part is None else [*place, vector.part])
    return select(tile.argument(f"has_{vector.array}").ne(0), values, 0.0) if vector.optional else values


def shifted(columns: range, distance: int) -> range:
    return range(columns.start + distance, columns.stop + distance)
