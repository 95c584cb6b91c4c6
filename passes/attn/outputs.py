"""Where a program's results go, and where a split's go until the splits are combined."""

from __future__ import annotations

import math
from collections.abc import Sequence

from attnc.dialects import attn, tile
from attnc.dialects.types import scalar
from attnc.dialects.values import Val, select

from ..analysis.splits import is_whole, partial_tokens
from .merging import Statistics
from .program import Program, width_of
from .states import Softmax, Sum
from .work_item import Rows, Tokens


def declare_partials(program: Program, rows: str, in_cluster: bool = False) -> None:
    """`rows` is a formula. The caller's own arrays take the place of those that an output names."""
    given = {name for output in program.outputs for name in output.partials or ()}
    for state in sorted(program.states, key=lambda state: isinstance(state, Softmax)):
        width = 1 if isinstance(state, Softmax) else width_of(state.op.result)
        for name in state.partials:
            sizes = [rows, str(width)] if width > 1 else [rows]
            may_be_given = name in given and not in_cluster
            tile.Scratch.build(
                array=name, stored="f32", sizes=sizes, may_be_given=may_be_given, in_cluster=in_cluster
            )


class Destination:
    """Some resident rows of the output arrays."""

    def __init__(self, tokens: Tokens, rows: Rows, group_part: Sequence[Val] = ()) -> None:
        self.tokens, self.rows, self._group_part = tokens, rows, group_part
        self.exists = (rows.token < tokens.rows) & rows.real_head
        self.is_inside = rows.token < tokens.length  # and not padding
        self.place = [tokens.batch, tokens.start + rows.token, rows.head]

    def _stored(self, program: Program, output: attn.Output, value: Val) -> Val:
        """A softmax's sum is already zero in the padding. A factor of it may be NaN there."""
        is_zero = any(state.op.result == output.value and state.softmax for state in program.sums)
        padded = value if is_zero and not output.padding else select(self.is_inside, value, output.padding)
        return padded.to(scalar(output.stored))

    def store_vector(self, program: Program, output: attn.Output, value: Val, wanted: Val | bool) -> None:
        """Store an output that has no columns."""
        valid, (batch, token, head) = self.exists & wanted, self.place
        if output.optional:
            valid &= tile.argument(f"{output.array}_size2").ne(0)
        place = [batch, head, token] if output.heads_first else self.place
        tile.store(output.array, self._stored(program, output, value), valid, [*place, *self._group_part])

    def store(self, program: Program, output: attn.Output, value: Val, first_column: int) -> None:
        columns = {"start": output.start + first_column, "depth": output.start + width_of(output.value)}
        tile.store(
            output.array,
            self._stored(program, output, value),
            self.exists,
            [*self.place, *self._group_part],
            **columns,
        )

    def scatter(self, scatter: attn.Scatter, value: Val, indices: list[Val], columns: range) -> None:
        valid = self.is_inside & self.rows.real_head
        if len(columns) > 1:
            column = tile.iota(1, len(columns)) + columns.start
            valid &= column < width_of(scatter.value)
            indices = [*indices, column] if scatter.by_rows else indices
        tile.scatter(scatter.array, scatter.kind, select(valid, value, 0), indices)

    def store_elements(self, program: Program, output: attn.Output, value: Val, columns: Val) -> None:
        """Store part of one row, given as a vector."""
        value, valid = self._stored(program, output, value), self.exists & (columns < width_of(output.value))
        tile.store(output.array, value, valid, [*self.place, columns], contiguous=True)


class PartialDestination:
    """Where a split's results go, unless it is the only one. Sinks wait until the splits are combined."""

    def __init__(self, final: Destination, whole: Val, wanted: Val, place: list[Val]) -> None:
        self.whole, self._is_inside, self._valid, self._place = whole, final.is_inside, wanted & ~whole, place

    @staticmethod
    def in_memory(
        final: Destination, heads: int, split: Val, splits: Val, first_row: Val
    ) -> PartialDestination:
        whole, tokens, rows = is_whole(splits), final.tokens, final.rows
        wanted = (rows.token < partial_tokens(tokens.rows, tokens.length)) & rows.real_head
        row = first_row + (rows.token * heads + rows.head) * splits + split
        return PartialDestination(final, whole, wanted, [row])

    def store_statistics(self, softmax: Softmax, statistics: Statistics) -> None:
        for array, value, padding in zip(
            softmax.partials, (statistics.peak, statistics.total), (-math.inf, 0.0)
        ):
            tile.store(array, select(self._is_inside, value, padding), self._valid, self._place)

    def store(self, state: Sum, value: Val, first_column: int = 0) -> None:
        width = width_of(state.op.result)
        columns = {"start": first_column, "depth": width} if width > 1 else {}
        tile.store(state.partials[0], value, self._valid, self._place, **columns)
