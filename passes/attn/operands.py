"""The tiles that products read: loaded, or computed from what is loaded."""

from __future__ import annotations

import copy
import math
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

from mlir import ir

from attnc.dialects import attn, tile
from attnc.dialects.creation import in_step
from attnc.dialects.diagnostics import error_at
from attnc.dialects.layout import WORD_BYTES, ceil_div, round_up
from attnc.dialects.scale_order import INTERLEAVED_TOKENS, interleaved
from attnc.dialects.steps import MIXED
from attnc.dialects.types import element_bytes, f32, integer, scalar, tile_type
from attnc.dialects.values import Val, broadcast, constant_of, elementwise, lift, select
from attnc.dtypes import NIBBLE_FACTOR

from ..analysis.work import page_of
from ..rewrite import producers
from .frames import Frame, Piece, TileFrame, shifted
from .pairs import own_columns_of_concat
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

    `exists` says which rows are not past the end. A cluster's second CTA has the columns that start
    `apart` later than the first's.
    """

    def __init__(
        self,
        outer: Frame,
        tiling: Tiling,
        place: Place,
        part: int | str,
        exists: Val,
        apart: int = 0,
        is_resident: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(outer.program, outer.known, outer.indices, place.rows)
        self._tiling, self.place, self._part, self.exists, self._apart = tiling, place, part, exists, apart
        self._shift, self._is_resident = tile.cta_rank() * apart if apart else None, is_resident
        self._hints = [hint for hint in [options.pop("evict_first", None)] if hint is not None]
        self._options, self._step, self._unit = options, "", BLOCK_COLUMNS
        self._loaded: dict[tuple[str, range], Val] = {}
        self._factors: dict[tuple[ir.Value, range, str], Val] = {}
        self.scales_from: Tiles | None = None  # at the same rows, if one copy of their scales serves both

    def for_values(self) -> Tiles:
        """The same loads, with computing of their own: swapped, keys and values lie in different threads.

        What is widened into shared memory serves as both.
        """
        other = copy.copy(self)
        other.known, other._part = dict(self.known), f"{self._part}.{MIXED}"
        other._factors = self._factors if self._tiling.widens_apart else {}
        other._unit = self._tiling.value_unit
        return other

    def _pieces(self, whole: ir.Value, rounded: str | None = None) -> list[range]:
        in_bytes = rounded == "e4m3" and self._tiling.values_in_bytes
        end = round_up(width_of(whole), 2 * BLOCK_COLUMNS if in_bytes else self._unit)
        held = min(self._tiling.held_columns * self._is_resident, end)
        ends = {*range(0, end, self._tiling.load_columns or end), held, end}
        return [range(*each) for each in pairwise(sorted(ends))]

    def is_piece(self, value: ir.Value, columns: range) -> bool:
        whole, first = unsliced(value)
        return shifted(columns, first) in self._pieces(whole)

    def cuts(self, value: ir.Value) -> set[int]:
        """Return the columns of `value` at which a piece starts."""
        whole, first = unsliced(value)
        return {piece.start - first for piece in self._pieces(whole) if piece.start > first}

    def factor(self, value: ir.Value, columns: range, rounded: str) -> Val:
        """Return some columns of a product's operand, which must lie in one piece."""
        whole, first = unsliced(value)
        wanted = shifted(columns, first)
        piece = range(wanted.start, wanted.start + round_up(len(wanted), BLOCK_COLUMNS))
        if self._shift is None:
            piece = next(piece for piece in self._pieces(whole, rounded) if wanted.start in piece)
        if wanted.stop > piece.stop:
            raise error_at(
                whole.owner.operation,
                f"columns {wanted.start} to {wanted.stop} of {array_of(whole)} are not within one load",
                "help: make load_columns a multiple of a column tile's width",
            )
        if (whole, piece, rounded) not in self._factors:
            self._factors[whole, piece, rounded] = self._held(
                whole, piece, self._prepare(whole, piece, rounded)
            )
        with in_step(None):
            return tile.columns(self._factors[whole, piece, rounded], shifted(wanted, -piece.start))

    def transposed(self, value: ir.Value, columns: range, rounded: str) -> Val:
        """Return the transpose of a `factor` of bytes."""
        source = self.factor(value, columns, rounded)
        with value.owner.operation.location, in_step(f"widen.{array_of(value)}.{self._part}"):
            return tile.TransposeBytes.emit(tile_type(source.shape[::-1], source.element), source)

    def vector(self, value: ir.Value) -> Val:
        """Return a value with no columns that is reduced from some."""
        self._step = f"widen.{array_of(value)}.{self._part}"
        return self.at(value)

    def _prepare(self, whole: ir.Value, piece: range, rounded: str) -> Val:
        operand, self._step = attn.Operand.defining(whole), f"widen.{array_of(whole)}.{self._part}"
        if rounded == "e4m3" and not (operand and operand.stored == "e4m3"):
            message = f"{array_of(whole)} is not plain e4m3"
            raise error_at(whole.owner.operation, message, "help: use fp8_mma=False")
        if operand:
            value = self._load(operand, piece)
        elif exact := _exact_product(whole, rounded):
            factors, codes = self._scales(exact[1], piece), self._load(exact[0], piece)
            with whole.owner.operation.location, in_step(self._step):
                factors = factors.to(scalar(rounded))
                if exact[2]:
                    return tile.ScaleNibbles.emit(factors.type, codes, factors)
                return codes.to(scalar(rounded)) * factors
        else:
            ops = producers([whole], stop=lambda value: width_of(value) == 1)
            for scales in (each for each in map(attn.Operand.match, ops) if each and each.block):
                self.at(scales.value, piece)  # before the wait for the tile, so that the two delays overlap
            value = self._with_zeros(self.at(whole, piece), ops, piece)
        with whole.owner.operation.location, in_step(self._step):
            return value.to(scalar(rounded))

    def _held(self, whole: ir.Value, piece: range, value: Val) -> Val:
        """Every trip reads a resident operand, and from tensor memory that costs shared memory nothing."""
        if not (self._is_resident and (self._tiling.halve_depth or piece.stop <= self._tiling.held_columns)):
            return value
        with whole.owner.operation.location, in_step(f"hold.{array_of(whole)}.{self._part}"):
            return elementwise("arith.bitcast", [value])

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
        if self._apart and columns and tile.Concat.match(op):
            with self._step_for(op):
                return own_columns_of_concat(op, columns, self._apart, self.rows, self.at)
        if self._apart and (attn.Reduce.match(op) or attn.Row.match(op)):
            raise error_at(
                op, "in a pair, each CTA has only some columns of these values", "help: use ctas=1"
            )
        return super()._leaf(op, columns)

    def _first_column(self, columns: range) -> Val:
        """Only the second CTA wants columns that start before the array does for the first."""
        first = lift(columns.start) if self._shift is None else self._shift + columns.start
        return first.max(0) if columns.start < 0 else first

    def _load(self, operand: attn.Operand, columns: range) -> Val:
        if (operand.array, columns) not in self._loaded:
            element = scalar(operand.stored)
            packing = max(1, 8 // element.width)
            type_ = tile_type((self.rows, len(columns) // packing), integer(8) if packing > 1 else element)
            value = self._copy(operand, type_, columns, packing)
            with in_step(None):
                unpacked = tile_type((self.rows, len(columns)), element)
                value = tile.Unpack.emit(unpacked, value) if packing > 1 else value
            self._loaded[operand.array, columns] = value
        return self._loaded[operand.array, columns]

    def _copy(self, operand: attn.Operand, type_: ir.Type, columns: range, packing: int) -> Val:
        """Load some columns, or all of a row of scales. Each element has `packing` columns."""
        place, options = self.place, {"depth": ceil_div(width_of(operand.value), packing), **self._options}
        if operand.block:
            unit = INTERLEAVED_TOKENS if operand.interleaved else 1
            count, column = place.count.ceil_div(unit) * unit, lift(0)
            options |= {"by_words": True, "multicast": False}
        else:
            count, column = place.count, self._first_column(columns) // packing
        with operand.op.location, in_step(f"load.{operand.array}.{self._part}"):
            where = place.batch, place.head, place.token, count, column
            return tile.Load.emit(type_, *where, *self._hints, array=operand.array, **options)

    def _operand(self, operand: attn.Operand, columns: range) -> Val:
        if operand.block:
            scales = self._scales(operand, columns)
            with in_step(self._step):
                return scales.to(f32())

        def widened(piece: range, own: range) -> Val:
            with in_step(None):
                part = tile.columns(self._load(operand, piece), own)
            with in_step(self._step):
                return part.to(f32())

        ranges = self._pieces(operand.value) if self._shift is None else [columns]
        pieces: list[Piece] = [(piece, partial(widened, piece)) for piece in ranges]
        with in_step(self._step):
            return self._join(pieces, columns, f32())

    def _copies_ahead(self, scales: attn.Operand) -> bool:
        is_in_words = _scale_count(scales) * element_bytes(scalar(scales.stored)) % WORD_BYTES == 0
        return is_in_words and f"load.{scales.array}" in self._tiling.named_steps

    def _scales(self, operand: attn.Operand, columns: range) -> Val:
        """Rows past the end are zeros, as a load's are, whatever the array holds."""
        count, element, shape = _scale_count(operand), scalar(operand.stored), (self.rows, len(columns))
        with in_step(None):
            entry = (
                tile.iota(1, len(columns), repeat=operand.block)
                + self._first_column(columns) // operand.block
            )
            if not self._copies_ahead(operand):
                return select(self.exists, self._looked_up(operand, entry), 0.0)
            owner = self.scales_from or self
            if (key := (operand.array, range(count))) not in owner._loaded:
                owner._loaded[key] = owner._copy(
                    operand, tile_type((self.rows, count), element), key[1], operand.block
                )
            if self._shift is not None or columns.stop > width_of(operand.value):
                entry = entry.min(count - 1)
            place = list(where_scale_lies(operand, tile.iota(self.rows, 1), entry))
        # Interleaved, the last tokens' scales lie among those of the tokens after them.
        place += [self.exists] if operand.interleaved else []
        with operand.op.location, in_step(self._step):
            return tile.Pick.emit(
                tile_type(shape, element), owner._loaded[key], *(broadcast(x, shape) for x in place)
            )

    def _looked_up(self, operand: attn.Operand, entry: Val) -> Val:
        outer, token = self.place.batch, tile.iota(self.rows, 1) + self.place.token
        if self._options.get("page_size"):
            outer, token = page_of(self._options["page_table"], self._options["page_size"], outer, token)
        token, entry = where_scale_lies(operand, token, entry)
        return tile.lookup(operand.array, operand.stored, f32(), [outer, token, self.place.head, entry])


def _scale_count(scales: attn.Operand) -> int:
    return ceil_div(width_of(scales.value), scales.block)


def where_scale_lies(scales: attn.Operand, token: Val, entry: Val) -> tuple[Val, Val]:
    return interleaved(token, entry, _scale_count(scales)) if scales.interleaved else (token, entry)


def _exact_product(value: ir.Value, rounded: str) -> tuple[attn.Operand, attn.Operand, bool] | None:
    """If `value` is e2m1 codes times e4m3 scales, return those: 16 bits hold every such product exactly.

    The last result is whether the scales are first multiplied by `NIBBLE_FACTOR`.
    """
    op = value.owner.operation
    if op.name != "arith.mulf" or rounded not in ("f16", "bf16"):
        return None
    first, second = op.operands
    inner = second.owner.operation
    has_factor = inner.name == "arith.mulf" and constant_of(inner.operands[1]) == NIBBLE_FACTOR
    codes, scales = map(attn.Operand.defining, (first, inner.operands[0] if has_factor else second))
    is_exact = codes and scales and (codes.stored, scales.stored) == ("e2m1", "e4m3") and scales.block
    return (codes, scales, has_factor) if codes and scales and is_exact else None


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
