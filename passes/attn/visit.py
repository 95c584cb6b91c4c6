"""One part's work on one tile of the streamed axis: products, what follows from them, and masks."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise

from mlir import ir

from attnc.dialects import attn, tile
from attnc.dialects.axes import QUERIES
from attnc.dialects.creation import in_step
from attnc.dialects.diagnostics import error_at
from attnc.dialects.layout import WARP_LANES, round_up
from attnc.dialects.types import f32, shape_of, tile_type
from attnc.dialects.values import Val, broadcast, constant, select

from .frames import Frame, read_vector
from .gathered import GatheredTiles
from .online_softmax import OnlineSoftmax, Weighed
from .operands import Tiles
from .pairs import check_halves
from .program import array_of, unsliced, width_of
from .row_shares import add_row_shares
from .states import RowShares, Softmax
from .work_item import Tiling

MMA_DEPTH = 16
ByColumns = Callable[[range], tuple[Tiles, range]]  # for some columns, their source and this CTA's there


@dataclass(frozen=True)
class Streamed:
    """One tile of the streamed axis. The two differ from `rows` where a pair of CTAs shares each MMA."""

    rows: Tiles
    contracted: Tiles
    mixed: ByColumns
    position: Val  # along a row, from the sequence's first token
    end: Val
    gathered: tuple[Val, Val] | None = None  # in place of `end`: which tokens exist, and whether one does not

    def swapped(self) -> Streamed:
        values = self.rows.for_values()
        return replace(self, mixed=lambda columns: (values, columns))


def contracted_columns(contract: attn.Contract) -> int:
    width, unit = width_of(contract.keys), MMA_DEPTH * (2 if contract.rounded == "e4m3" else 1)
    for whole, start in map(unsliced, (contract.queries, contract.keys)):
        if start % unit or (width % unit and start + width != width_of(whole)):
            raise error_at(
                contract.op,
                f"cannot contract columns {start} to {start + width} of {array_of(whole)}",
                f"help: cut at multiples of {unit}",
            )
    return round_up(width, unit)


def between(cuts: set[int], end: int) -> list[range]:
    return [range(*ends) for ends in pairwise([0, *sorted(cut for cut in cuts if cut < end), end])]


class Visit(Frame):
    """Its values are tiles with a row for each resident token, and a column for each streamed one."""

    def __init__(
        self,
        outer: Frame,
        tiling: Tiling,
        part: int,
        resident: Tiles,
        streamed: Streamed,
        online: Callable[[Softmax], OnlineSoftmax],
    ) -> None:
        super().__init__(outer.program, outer.known, outer.indices)
        self.tiling, self.part, self._online = tiling, part, online
        self._resident, self._streamed = resident, streamed
        self._shape = tiling.resident_rows, tiling.streamed_rows
        self.weighed: dict[Softmax, Weighed] = {}
        self.narrowed: dict[tuple[ir.Value, ir.Type], Val] = {}
        self._keeps: dict[ir.Value | None, Val] = {}
        self._masked: dict[Hashable, Val] = {}
        # The wait for a vector comes first, while the MMAs run.
        for op in sorted(self.program.per_pair, key=lambda op: not attn.Vector.match(op)):
            self.at(op.result)

    def online(self, softmax: Softmax) -> OnlineSoftmax:
        return self._online(softmax)

    def masked(
        self, source: ir.Value, keep: ir.Value | None, fill: float, element: ir.Type | None = None
    ) -> Val:
        exists, has_holes = self._streamed.gathered or (None, None)
        if keep not in self._keeps:
            with in_step(None):
                exists = self._exists(exists or self._streamed.position < self._streamed.end)
                self._keeps[keep] = exists if keep is None else exists & self.at(keep)
        key = source, keep, fill, element
        if key not in self._masked:
            whole = broadcast(self.at(source), self._shape)
            whole = whole.to(element or whole.element)
            needed = has_holes and (has_holes if keep is None else constant(True))
            # With keys resident, the test for the end runs the other way from a causal mask's.
            ends_apart = keep is not None and self.program.resident != QUERIES
            operands = whole, self._keeps[keep], constant(fill, whole.element), needed
            self._masked[key] = tile.Mask.emit(whole.type, *operands, ends_apart=ends_apart)
        return self._masked[key]

    def _exists(self, streamed: Val) -> Val:
        if self.program.resident == QUERIES:
            return broadcast(streamed, self._shape)
        # Rows past the end would count in a contribution.
        limits = [streamed, self._resident.exists] if self.program.contributions else [streamed]
        # As comparisons, the two would be merged for each element, in registers held through the loop.
        return reduce(Val.__and__, (broadcast(select(each, True, False), self._shape) for each in limits))

    def in_resident_rows(self, value: Val) -> Val:
        return select(self._resident.exists, value, 0)

    def values(self, mix: attn.Mix, columns: range, transposed: bool = False) -> Val:
        tiles, own = self._streamed.mixed(columns)
        return (tiles.transposed if transposed else tiles.factor)(
            mix.values, own, mix.values_rounded or mix.rounded
        )

    def resident_values(self, mix: attn.Mix, columns: range) -> Val:
        return self._resident.factor(mix.values, columns, mix.rounded)

    def add(self, array: str, value: Val, depth: int) -> None:
        place = self._streamed.rows.place
        tile.Add.build(
            value, place.batch, place.head, place.token, place.count, constant(0), array=array, depth=depth
        )

    def add_row_shares(self, state: RowShares) -> None:
        if not isinstance(self._streamed.rows, GatheredTiles):
            raise error_at(state.op, "only rows that are gathered can be scattered to")
        add_row_shares(state, self, self._streamed.rows)

    def _is_reduced_vector(self, value: ir.Value) -> bool:
        return value in self.program.data and self.program.resident not in shape_of(value.type)

    def _is_leaf(self, value: ir.Value) -> bool:
        is_product = value.owner.operation in self.program.products
        return is_product or self._is_reduced_vector(value) or super()._is_leaf(value)

    def _step_for(self, op: ir.Operation) -> AbstractContextManager[None]:
        label = self.program.pair_labels.get(op, "")
        return in_step(f"weights.{self.part}{label}" if op.result in self.program.data else None)

    def _leaf(self, op: ir.Operation, columns: range | None) -> Val:
        if op in self.program.products:
            return self._add_up(
                self.program.products[op], f"scores.{self.part}{self.program.product_labels[op]}"
            )
        if (read := attn.Vector.match(op)) and not self._streamed.gathered:
            return self._streamed_vector(read)
        if not self._is_reduced_vector(op.result):
            return super()._leaf(op, columns)
        if self.tiling.mma_ctas > 1:
            raise error_at(op, "in a pair, each CTA has only half of these rows", "help: use ctas=1")
        vector = self._streamed.rows.vector(op.result)
        with in_step(None):
            return tile.transpose(vector)

    def _streamed_vector(self, vector: attn.Vector) -> Val:
        """It is handed on in a step of its own, so that several loads can be in flight. A lane reads each."""
        place, name = self._streamed.rows.place, f"{vector.array}.{self.part}"
        column = tile.iota(1, round_up(place.rows, WARP_LANES))
        with in_step(f"load.{name}"):
            values = read_vector(vector, place.batch, place.head, column + place.token)
        with in_step(f"offer.{name}"):
            values = select(column < place.count, values, 0.0)
        with in_step(None):
            return tile.columns(values, range(place.rows))

    def _add_up(self, terms: list[attn.Contract], step: str) -> Val:
        if terms[0].rounded == "e4m3" and self.tiling.mma == "wgmma":
            # These MMAs keep about 14 bits of a sum, so a large term blurs every column that comes after it.
            terms = sorted(terms, key=lambda term: -width_of(term.keys))
        total, type_, tiles = None, tile_type(self._shape, f32()), (self._resident, self._streamed.contracted)
        ctas, halved = self.tiling.mma_ctas, self.tiling.halve_depth
        for term in terms:
            resident, streamed = self.program.sides(term)
            cuts = tiles[0].cuts(resident) | tiles[1].cuts(streamed)
            for columns in between(cuts, contracted_columns(term)):
                source, own = tiles[1], columns
                if halved:
                    check_halves(term, columns, self._resident.is_piece(resident, columns))
                    source, own = self._streamed.mixed(columns)
                left = self._resident.factor(resident, columns, term.rounded)
                factors = left, source.factor(streamed, own, term.rounded)
                with term.op.location, in_step(step):
                    total = tile.Dot.emit(type_, *factors, total, transposed=True, ctas=ctas, halved=halved)
        assert total is not None
        return total
