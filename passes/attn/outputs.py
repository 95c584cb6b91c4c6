"""What follows the key loop: normalize, join the shares of the keys, and store."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from attnc.dialects import tile
from attnc.dialects.control import only_if
from attnc.dialects.creation import in_step
from attnc.dialects.types import scalar
from attnc.dialects.values import Val, broadcast, constant, select

from ..analysis.splits import PARTIAL_MAX, PARTIAL_OUT, PARTIAL_SUM, is_whole, partial_tokens
from .online_softmax import Statistics, join_statistics
from .program import Program, Values, translate
from .work_item import Rows, Sequence


@dataclass(frozen=True)
class Share:
    """What one part of a work item has summed over its keys."""

    part: int
    statistics: Statistics | None
    sums: list[Val]  # one for each column tile


class Destination:
    """Where some rows' results go. `values` holds the program's values that do not depend on keys."""

    def __init__(self, program: Program, values: Values, sequence: Sequence, rows: Rows) -> None:
        self.program, self.values, self.sequence, self.rows = program, values, sequence, rows
        self.exists = (rows.token < sequence["q_rows"]) & rows.real_head
        self.is_query = rows.token < sequence["q_len"]
        self._token = sequence["q_start"] + rows.token

    @property
    def sink(self) -> Val | None:
        return self.values.get(self.program.softmax.sink) if self.program.softmax else None

    def store_lse(self, lse: Val, wanted: Val | bool = True) -> None:
        valid = self.exists & wanted & tile.argument("lse_size2").ne(0)
        place = [self.sequence.q_batch, self.rows.head, self._token]
        tile.store("lse", select(self.is_query, lse, -math.inf), valid, place)

    def _result(self, mixed: Val) -> Val:
        program, values = self.program, {**self.values, self.program.mix.mixed: mixed}
        translate(program.after_keys, values, {})
        return values[program.output.value].to(scalar(program.output.stored))

    def store(self, mixed: Val, first_column: int) -> None:
        result, place = self._result(mixed), [self.sequence.q_batch, self._token, self.rows.head]
        tile.store("out", result, self.exists, place, start=first_column, depth=self.program.depth)

    def store_elements(self, mixed: Val, columns: Val) -> None:
        """Store part of one row, given as a vector."""
        result, place = self._result(mixed), [self.sequence.q_batch, self._token, self.rows.head, columns]
        tile.store("out", result, self.exists & (columns < self.program.depth), place)


class PartialDestination:
    """Where a split's results go, unless it is the only one. Sinks wait until the splits are combined."""

    def __init__(self, final: Destination, q_heads: int, split: Val, splits: Val, first_row: Val) -> None:
        self.whole = is_whole(splits)
        self._depth, rows = final.program.depth, final.rows
        self._valid = (rows.token < partial_tokens(final.sequence.facts)) & rows.real_head & ~self.whole
        self._row = first_row + (rows.token * q_heads + rows.head) * splits + split

    def store_statistics(self, statistics: Statistics, is_query: Val) -> None:
        tile.store(PARTIAL_MAX, select(is_query, statistics.peak, -math.inf), self._valid, [self._row])
        tile.store(PARTIAL_SUM, select(is_query, statistics.total, 0.0), self._valid, [self._row])

    def store(self, mixed: Val, first_column: int) -> None:
        tile.store(PARTIAL_OUT, mixed, self._valid, [self._row], start=first_column, depth=self._depth)


def finish(
    shares: list[Share], columns: list[range], final: Destination, partial: PartialDestination | None
) -> None:
    """The first share's steps do the work. The others normalize their sums and hand them over."""
    first = shares[0]
    multiplier = broadcast(1.0, final.rows.token.shape)
    weights = [constant(1.0)] * len(shares)
    if first.statistics:
        with in_step(f"totals.{first.part}"):
            statistics = first.statistics
            if len(shares) > 1:
                statistics, weights = join_statistics([s.statistics for s in shares if s.statistics])
            sink = final.sink
            if partial:
                partial.store_statistics(statistics, final.is_query)
                sink = sink and select(partial.whole, sink, -math.inf)
            multiplier, lse = statistics.finish(sink)
            final.store_lse(lse, partial.whole if partial else True)

    for number, own in enumerate(columns):
        sums = [share.sums[number] for share in shares]
        if len(shares) > 1:
            sums = [_normalized(share, number, len(columns)) for share in shares]

        def mixed(sums: list[Val] = sums) -> Val:
            factor = select(final.is_query, multiplier, 0.0)
            if len(sums) == 1:
                return sums[0] * factor
            return reduce(
                Val.__add__, (x * (weight * factor) for x, weight in zip(sums, weights, strict=True))
            )

        with in_step(f"finish.{first.part * len(columns) + number}"):
            _store(mixed, own.start, final, partial)


def _normalized(share: Share, column_tile: int, column_tiles: int) -> Val:
    with in_step(f"totals.{share.part}"):
        multiplier = share.statistics.finish(None)[0] if share.statistics else constant(1.0)
    with in_step(f"finish.{share.part * column_tiles + column_tile}"):
        return share.sums[column_tile] * multiplier


def _store(
    mixed: Callable[[], Val], column: int, final: Destination, partial: PartialDestination | None
) -> None:
    """Each branch computes the tile for itself, so that neither keeps it in registers for the other."""
    if partial is None:
        final.store(mixed(), column)
        return
    with only_if(partial.whole):
        final.store(mixed(), column)
    with only_if(~partial.whole):
        partial.store(mixed(), column)
