"""Say where each sequence's lengths, starts and offsets come from.

Ensures: no tile.sequence is left. Whatever the device arrays hold, a start and a length stay inside the
         operand. An array that a call leaves out has size 0, so one kernel serves calls with and without it.
"""

from __future__ import annotations

from collections.abc import Callable

from mlir import ir

from attnc.dialects import tile
from attnc.dialects.axes import other_axis
from attnc.dialects.control import if_else
from attnc.dialects.creation import before
from attnc.dialects.types import i32
from attnc.dialects.values import Val, constant, select

from ..registry import Kernel, Settings, register_pass
from ..rewrite import erase_dead_code, replace


@register_pass("lower-sequences")
def lower_sequences(kernel: Kernel) -> None:
    readers: dict[tuple[ir.Block, ir.Value], _Reader] = {}
    for sequence in kernel.find(tile.Sequence):
        reader = readers.setdefault((sequence.op.block, sequence.batch), _Reader(kernel, sequence.batch))
        with before(sequence.op):
            value = reader.read(sequence.axis, sequence.field)
        replace(sequence.op, [value])
    erase_dead_code(kernel.module.operation)


class _Reader:
    def __init__(self, kernel: Kernel, batch: ir.Value) -> None:
        self.kernel, self.batch = kernel, Val(batch)
        self.known: dict[tuple[str, str], Val] = {}

    def read(self, name: str, field: str = "length") -> Val:
        if (name, field) not in self.known:
            compute = {
                "length": self._length,
                "rows": self._rows,
                "start": self._start,
                "offset": self._offset,
            }
            self.known[name, field] = compute[field](name, self.kernel.axis(name))
        return self.known[name, field]

    def _offset(self, name: str, axis: Settings) -> Val:
        if axis.get("aligned") is None:
            return self._optional(axis.offsets, tile.argument(axis.offset))
        aligned = self.read(other_axis(name)) - self.read(name)
        is_given = tile.argument(f"0 if {axis.aligned} else 1").ne(0)
        return self._optional(axis.offsets, select(is_given, tile.argument(axis.offset), aligned))

    def _length(self, name: str, axis: Settings) -> Val:
        rows = self.read(name, "rows")
        new = self.read(other_axis(name)) * tile.argument(axis.adds_other) if axis.get("adds_other") else 0
        return self._optional(axis.lengths, rows, lambda length: (length.clamp(0, rows) + new).min(rows))

    def _start(self, name: str, axis: Settings) -> Val:
        if not axis.get("starts"):
            return constant(0)
        return tile.lookup(axis.starts, "i32", i32(), [self.batch]).clamp(0, tile.argument(axis.capacity))

    def _rows(self, name: str, axis: Settings) -> Val:
        if not axis.get("starts"):
            return tile.argument(axis.capacity)
        start = self.read(name, "start")
        end = tile.lookup(axis.starts, "i32", i32(), [self.batch + 1])
        return end.clamp(start, tile.argument(axis.capacity)) - start

    def _optional(self, array: str, default: Val, adjust: Callable[[Val], Val] = lambda value: value) -> Val:
        present = tile.argument(f"{array}_size0").ne(0)
        return if_else(present, lambda: [adjust(tile.lookup(array, "i32", i32(), [self.batch]))], [default])[
            0
        ]
