"""Say where each sequence's lengths, starts and offsets come from.

Ensures: no tile.sequence is left. Whatever the device arrays hold, a start and a length stay inside the
         operand. An array that a call leaves out has size 0, so one kernel serves calls with and without it.
"""

from __future__ import annotations

from collections.abc import Callable

from mlir import ir

from attnc.dialects import tile
from attnc.dialects.control import if_else
from attnc.dialects.creation import before
from attnc.dialects.types import i32
from attnc.dialects.values import Val, constant, select

from ..analysis.work import key_capacity
from ..registry import Kernel, Settings, register_pass
from ..rewrite import erase_dead_code, replace


@register_pass("lower-sequences")
def lower_sequences(kernel: Kernel) -> None:
    readers: dict[tuple[ir.Block, ir.Value], _Reader] = {}
    for sequence in kernel.find(tile.Sequence):
        reader = readers.setdefault(
            (sequence.op.block, sequence.batch), _Reader(kernel.problem, sequence.batch)
        )
        with before(sequence.op):
            value = reader.read(sequence.field)
        replace(sequence.op, [value])
    erase_dead_code(kernel.module.operation)


class _Reader:
    def __init__(self, problem: Settings, batch: ir.Value) -> None:
        self.problem, self.batch = problem, Val(batch)
        self.known: dict[str, Val] = {}

    def read(self, field: str) -> Val:
        if field not in self.known:
            self.known[field] = self._compute(field)
        return self.known[field]

    def _compute(self, field: str) -> Val:
        if field == "kv_offset":
            return self._optional("kv_offsets", tile.argument("kv_offset"))
        if field == "q_offset":
            aligned = self.read("kv_len") - self.read("q_len")
            given = tile.argument("has_q_offset").ne(0)
            return self._optional("q_offsets", select(given, tile.argument("q_offset"), aligned))
        side, quantity = field.split("_")
        if quantity == "len":
            rows = self.read(f"{side}_rows")
            new = self.read("q_len") * tile.argument("adds_new_keys") if side == "kv" else 0
            return self._optional(
                f"{side}_lens", rows, lambda length: (length.clamp(0, rows) + new).min(rows)
            )
        offsets, capacity = (
            ("cu_seqlens_q", "q_size1") if side == "q" else ("cu_seqlens_k", key_capacity(self.problem))
        )
        if not self.problem.get("ragged_queries" if side == "q" else "ragged_keys"):
            return constant(0) if quantity == "start" else tile.argument(capacity)
        if quantity == "start":
            return tile.lookup(offsets, "i32", i32(), [self.batch]).clamp(0, tile.argument(capacity))
        start = self.read(f"{side}_start")
        return (
            tile.lookup(offsets, "i32", i32(), [self.batch + 1]).clamp(start, tile.argument(capacity)) - start
        )

    def _optional(self, array: str, default: Val, adjust: Callable[[Val], Val] = lambda value: value) -> Val:
        present = tile.argument(f"{array}_size0").ne(0)
        return if_else(present, lambda: [adjust(tile.lookup(array, "i32", i32(), [self.batch]))], [default])[
            0
        ]
