"""The operands of a tile whose rows are each found by themselves."""

from __future__ import annotations

from attnc.dialects import attn, tile
from attnc.dialects.creation import in_step
from attnc.dialects.types import f32, scalar, tile_type
from attnc.dialects.values import Val, broadcast, select

from .frames import Frame
from .lists import ItemLists
from .operands import Place, Tiles
from .program import width_of
from .work_item import Tiling


class GatheredTiles(Tiles):
    """The tile at `place` on the line of `lists`."""

    def __init__(
        self, outer: Frame, tiling: Tiling, lists: ItemLists, place: Val, head: Val, part: int
    ) -> None:
        first, token, exists = lists.address(place, tile.iota(lists.rows, 1))
        super().__init__(outer, tiling, Place(first, head, token, exists, lists.rows), part, exists)
        self._indices, self._second_pool = [first, token, head], lists.second_pool
        self._is_second = lists.is_in_second(place)

    def _load(self, operand: attn.Operand, columns: range) -> Val:
        if (operand.array, columns) not in self._loaded:
            type_, second = tile_type((self.rows, len(columns)), scalar(operand.stored)), self._second_pool
            with in_step(None):
                chosen = [self._is_second.to(self._indices[0].element)] if second else []
                indices = [broadcast(index, (self.rows, 1)) for index in (*chosen, *self._indices)]
            source = {"array": operand.array, "second": second and second + operand.array}
            with operand.op.location, in_step(f"load.{operand.array}.{self._part}"):
                self._loaded[operand.array, columns] = tile.Gather.emit(
                    type_,
                    self.exists,
                    *indices,
                    start=columns.start,
                    depth=width_of(operand.value),
                    **source,
                )
        return self._loaded[operand.array, columns]

    def _elements(self, operand: attn.Operand, columns: range) -> Val:
        block = tile.iota(1, len(columns), repeat=operand.block) + columns.start // operand.block
        elements = tile.lookup(operand.array, operand.stored, f32(), [*self._indices, block])
        if self._second_pool:
            other = tile.lookup(
                self._second_pool + operand.array, operand.stored, f32(), [*self._indices, block]
            )
            elements = select(self._is_second, other, elements)
        return select(self.exists, elements, 0.0)
