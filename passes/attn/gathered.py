"""The operands of a tile whose rows are each found by themselves."""

from __future__ import annotations

from mlir import ir

from attnc.dialects import attn, tile
from attnc.dialects.creation import in_step
from attnc.dialects.layout import ceil_div
from attnc.dialects.types import f32
from attnc.dialects.values import Val, broadcast, select

from .frames import Frame
from .lists import ItemLists
from .operands import Place, Tiles, where_scale_lies
from .program import width_of
from .work_item import Tiling


class GatheredTiles(Tiles):
    """The tile at `place` on the line of `lists`."""

    def __init__(
        self,
        outer: Frame,
        tiling: Tiling,
        lists: ItemLists,
        place: Val,
        head: Val,
        part: int,
        evict_first: str | None,
        apart: int = 0,
    ) -> None:
        first, token, exists = lists.address(place, tile.iota(lists.rows, 1))
        super().__init__(outer, tiling, Place(first, head, token, exists, lists.rows), part, exists, apart)
        self._indices, self._second_pool = [first, token, head], lists.second_pool
        self._is_second, self._evict_first = lists.is_in_second(place), evict_first

    @property
    def where(self) -> dict[str, Val]:
        """What attn.index gives for the rows' places."""
        page, slot, _ = self._indices
        return {"key_pool": self._is_second.to(page.element), "key_page": page, "key_slot": slot}

    def _copy(self, operand: attn.Operand, type_: ir.Type, columns: range, packing: int) -> Val:
        second, depth = self._second_pool, ceil_div(width_of(operand.value), packing)
        with in_step(None):
            chosen = [self._is_second.to(self._indices[0].element)] if second else []
            indices = [broadcast(index, (self.rows, 1)) for index in (*chosen, *self._indices)]
        source = {"array": operand.array, "second": second and second + operand.array, "depth": depth}
        with operand.op.location, in_step(f"load.{operand.array}.{self._part}"):
            return tile.Gather.emit(
                type_,
                self.exists,
                *indices,
                start=columns.start // packing,
                apart=0 if operand.block else self._apart // packing,
                by_words=bool(operand.block),
                evict_first=self._evict_first,
                **source,
            )

    def _copies_ahead(self, scales: attn.Operand) -> bool:
        return super()._copies_ahead(scales) and not scales.interleaved

    def _looked_up(self, operand: attn.Operand, entry: Val) -> Val:
        first, token, head = self._indices
        token, entry = where_scale_lies(operand, token, entry)

        def in_pool(prefix: str) -> Val:
            return tile.lookup(prefix + operand.array, operand.stored, f32(), [first, token, head, entry])

        own = in_pool("")
        return select(self._is_second, in_pool(self._second_pool), own) if self._second_pool else own
