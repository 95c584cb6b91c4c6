"""What the loop carries: one state for each reduction over the streamed axis.

A state has four rules. It *starts* empty, and each tile *updates* it. Its values over disjoint parts of the
axis *merge* by its `rule`, weighted by its softmax's statistics if it has one (`merging.py`). It *finishes*
when that softmax normalizes it.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Protocol

from mlir import ir

from attnc.dialects import attn, tile
from attnc.dialects.creation import in_step
from attnc.dialects.diagnostics import error_at
from attnc.dialects.layout import round_up
from attnc.dialects.traversal import definer
from attnc.dialects.types import f32, scalar, shape_of, tile_type
from attnc.dialects.values import Val, broadcast, constant_of, elementwise, fma, select

from ..rewrite import producers
from .merging import MAXIMUM, SUM
from .online_softmax import OnlineSoftmax, Weighed
from .work_item import BLOCK_COLUMNS, Tiling

E4M3_GAIN = 8


class Visit(Protocol):
    """One part's work on one tile of the streamed axis."""

    part: int
    tiling: Tiling
    weighed: dict[Softmax, Weighed]
    narrowed: dict[tuple[ir.Value, ir.Type], Val]

    def at(self, value: ir.Value) -> Val: ...

    def masked(
        self, source: ir.Value, keep: ir.Value | None, fill: float, element: ir.Type | None = None
    ) -> Val:
        """Return a value's tile, with `fill` where `keep` fails and past the axis's end."""

    def in_resident_rows(self, value: Val) -> Val:
        """Return a tile with zeros past the resident axis's end."""

    def values(self, mix: attn.Mix, columns: range, transposed: bool = False) -> Val: ...

    def resident_values(self, mix: attn.Mix, columns: range) -> Val: ...

    def add(self, array: str, value: Val, depth: int) -> None:
        """Add a tile to an array's rows for the streamed tokens."""

    def add_row_shares(self, state: RowShares) -> None: ...

    def online(self, softmax: Softmax) -> OnlineSoftmax: ...


def unmasked(value: ir.Value) -> tuple[ir.Value, ir.Value | None]:
    mask = attn.Mask.defining(value)
    return (mask.scores, mask.keep) if mask else (value, None)


def _ones_where(factor: ir.Value | None) -> ir.Value | None:
    """Return the condition, if it chooses between factors of 1 and 0, as dropout's does."""
    op = None if factor is None else definer(factor)
    if op is None or op.name != "arith.select" or [constant_of(x) for x in list(op.operands)[1:]] != [1, 0]:
        return None
    return op.operands[0]


class State(ABC):
    kind: str
    parts: tuple[str, ...]  # what a split hands over
    keep: ir.Value | None  # its mask
    inputs: list[ir.Value]  # what it reads at each pair

    def __init__(self, op: ir.Operation) -> None:
        self.op, self.label = op, ""
        self.partials: list[str] = []  # the arrays for its `parts`

    def step(self, kind: str, number: int) -> str:
        return f"{kind}.{number}{self.label}"

    @abstractmethod
    def start(self, tiling: Tiling) -> list[Val]: ...

    @abstractmethod
    def update(self, visit: Visit, carried: list[Val]) -> list[Val]: ...


class Softmax(State):
    """The running maximum and sum that its members are relative to."""

    kind, parts = "lse", ("max", "sum")

    def __init__(self, softmax: attn.Softmax) -> None:
        super().__init__(softmax.op)
        (self.scores, self.keep), self.factor, self.sink = (
            unmasked(softmax.scores),
            softmax.factor,
            softmax.sink,
        )
        self.inputs = [self.scores]
        self.members: list[Sum] = []
        self.lses: list[ir.Value] = []

    @property
    def goes_straight_to_products(self) -> bool:
        return bool(self.members) and all(isinstance(x, Mix) and x.factor is None for x in self.members)

    def feeds(self, rounded: str) -> bool:
        return any(isinstance(x, Mix) and x.rounded == rounded for x in self.members)

    @property
    def gain(self) -> int:
        """e4m3 ends at 448, and has all its bits only from 2^-6. So its weights run to 2^8, not to 1."""
        in_e4m3 = [isinstance(x, Mix) and x.rounded == "e4m3" for x in self.members]
        return E4M3_GAIN if in_e4m3 and all(in_e4m3) else 0

    def guesses(self, tiling: Tiling) -> bool:
        """A guess keeps only the rounded weights."""
        return tiling.guess_maximum and self.goes_straight_to_products and not self.feeds("e4m3")

    def start(self, tiling: Tiling) -> list[Val]:
        return OnlineSoftmax.initial(tiling.resident_rows, tiling.row_sharers, self.guesses(tiling))

    def update(self, visit: Visit, carried: list[Val]) -> list[Val]:
        first = self.members[0] if self.members else None
        narrow_type = scalar(first.rounded) if isinstance(first, Mix) else None
        with self.op.location, in_step(self.step("weights", visit.part)):
            scores = visit.masked(self.scores, self.keep, -math.inf)
            weighed = visit.online(self).weigh(scores, carried, narrow_type, self.step("sum", visit.part))
        visit.weighed[self] = weighed
        return weighed.state


class Sum(State):
    """Adds up a `factor`, or a softmax's weights, or their product."""

    kind, parts, rule = "sum", ("out",), SUM

    def __init__(self, op: ir.Operation, softmax: Softmax | None, factor: ir.Value | None) -> None:
        super().__init__(op)
        self.softmax, self.result = softmax, op.result  # a split hands over the value of `result`
        self.factor, self.keep = (factor, softmax.keep) if softmax else unmasked(op.operands[0])
        self.inputs = [] if self.factor is None else [self.factor]
        if softmax:
            softmax.members.append(self)

    @property
    def gain(self) -> int:
        return self.softmax.gain if self.softmax else 0

    def _terms(self, visit: Visit) -> Val:
        with self.op.location, in_step(self.step("weights", visit.part)):
            if self.softmax and (kept := _ones_where(self.factor)) is not None:
                # A mask would put a whole tile of such factors in registers, beside the weights.
                return select(visit.at(kept), visit.weighed[self.softmax].weights, 0.0)
            # Under a softmax too, as a weight of zero times NaN is NaN.
            factor = None if self.factor is None else visit.masked(self.factor, self.keep, self.rule.identity)
            if self.softmax is None:
                assert factor is not None
                return factor
            weights = visit.weighed[self.softmax].weights
            return weights if factor is None else weights * factor


class Mix(Sum):
    """A product's accumulator, in column tiles."""

    def __init__(self, mix: attn.Mix, softmax: Softmax | None, factor: ir.Value | None) -> None:
        super().__init__(mix.op, softmax, factor)
        self.values, self.width = mix.values, shape_of(mix.mixed.type)[1]
        self.rounded: str = mix.rounded

    def start(self, tiling: Tiling) -> list[Val]:
        return [
            broadcast(0.0, (tiling.resident_rows, len(each))) for each in tiling.column_ranges(self.width)
        ]

    def _narrowed(self, visit: Visit) -> Val:
        key = self.op.operands[0], scalar(self.rounded)
        if key in visit.narrowed:
            return visit.narrowed[key]
        if self.softmax is None and self.factor is not None and key[1].width == 16:
            # Other sums may need the weights as they were, and the rounded ones take half the registers.
            with self.op.location, in_step(self.step("narrow", visit.part)):
                visit.narrowed[key] = visit.masked(self.factor, self.keep, 0.0, key[1])
        else:
            terms = self._terms(visit)
            with (self.softmax or self).op.location, in_step(self.step("narrow", visit.part)):
                is_rounded = self.softmax and self.softmax.guesses(visit.tiling)
                visit.narrowed[key] = (
                    elementwise("arith.bitcast", [terms]) if is_rounded else terms.to(key[1])
                )
        return visit.narrowed[key]

    def update(self, visit: Visit, carried: list[Val]) -> list[Val]:
        tiling, weights, sums = visit.tiling, self._narrowed(visit), []
        tiles = zip(tiling.column_ranges(self.width), carried, strict=True)
        for number, (columns, total) in enumerate(tiles, visit.part * tiling.column_tiles):
            if self.rounded == "e4m3" and tiling.mma == "wgmma":
                sums.append(self._in_two_levels(visit, weights, columns, total, number))
                continue
            if self.softmax:  # in tensor memory a rescale is dear, so it is always worth a test
                rarely = visit.online(self.softmax).is_lazy or tiling.mma == "tcgen05"
                with self.op.location, in_step(self.step("rescale", number)):
                    correction = visit.weighed[self.softmax].correction
                    total = tile.Rescale.emit(total.type, total, correction, rarely=rarely)
            values = visit.values(attn.Mix(self.op), columns)
            with self.op.location, in_step(self.step("accumulate", number)):
                sums.append(tile.Dot.emit(total.type, weights, values, total, ctas=tiling.mma_ctas))
        return sums

    def _in_two_levels(self, visit: Visit, weights: Val, columns: range, total: Val, number: int) -> Val:
        """An FP8 wgmma keeps 14 bits, and would drop each term of a long sum. So it sums one tile."""
        values = visit.values(attn.Mix(self.op), columns, transposed=True)  # nor can it transpose them itself
        with self.op.location, in_step(self.step("accumulate", number)):
            own = tile.Dot.emit(total.type, weights, values, transposed=True)
        with self.op.location, in_step(self.step("flush", number)):
            correction = visit.weighed[self.softmax].correction if self.softmax else 1.0
            return tile.Flush.emit(total.type, total, broadcast(correction, (total.shape[0], 1)), own)


class RowSum(Sum):
    """Each thread that shares a row keeps a sum of its own."""

    def start(self, tiling: Tiling) -> list[Val]:
        return [broadcast(self.rule.identity, (tiling.resident_rows, tiling.row_sharers))]

    def update(self, visit: Visit, carried: list[Val]) -> list[Val]:
        terms = self._terms(visit)
        with self.op.location, in_step(self.step("weights", visit.part)):
            own = tile.reduce_rows(self.kind, terms, visit.tiling.row_sharers)
            if self.softmax:
                return [fma(carried[0], visit.weighed[self.softmax].correction, own)]
            return [self.rule.combine(carried[0], own)]


class RowMaximum(RowSum):
    kind, rule = "max", MAXIMUM

    def __init__(self, op: ir.Operation) -> None:
        super().__init__(op, None, op.operands[0])


class Scattered(State):
    """A sum or maximum that is kept in memory, so the loop carries nothing for it."""

    kind, parts = "scatter", ()

    def __init__(self, scatter: attn.Scatter) -> None:
        super().__init__(scatter.op)
        self.value, self.keep = unmasked(scatter.value)
        self.inputs = [self.value, *scatter.indices]

    def start(self, tiling: Tiling) -> list[Val]:
        return []

    def update(self, visit: Visit, carried: list[Val]) -> list[Val]:
        scatter = attn.Scatter(self.op)
        with self.op.location, in_step(self.step("weights", visit.part)):
            value = visit.in_resident_rows(visit.masked(self.value, self.keep, 0.0))
            tile.scatter(scatter.array, scatter.kind, value, [visit.at(index) for index in scatter.indices])
        return []


class RowShares(State):
    """Scatters of the streamed tokens' rows, each computed from mixes over the resident axis.

    Each trip scatters its own share (`row_shares.py`), so the values must be linear in those mixes.
    """

    kind, parts, keep = "contribute", (), None

    def __init__(self, scatters: list[attn.Scatter]) -> None:
        super().__init__(scatters[0].op)
        operands = [value for scatter in scatters for value in scatter.op.operands]
        self.scatters, self.ops = scatters, producers(operands, stop=lambda x: bool(attn.Mix.defining(x)))
        read = (*operands, *(value for op in self.ops for value in op.operands))
        self.mixes = list(filter(None, map(attn.Mix.defining, dict.fromkeys(read))))
        self.inputs = [unmasked(mix.weights)[0] for mix in self.mixes]

    def start(self, tiling: Tiling) -> list[Val]:
        return []

    def update(self, visit: Visit, carried: list[Val]) -> list[Val]:
        visit.add_row_shares(self)
        return []


class Contribution(State):
    """A mix over the resident axis. Each trip adds its tile's share to memory."""

    kind, parts = "contribute", ()

    def __init__(self, output: attn.Output) -> None:
        mix = attn.Mix.defining(output.value)
        if mix is None or output.stored != "f32":
            raise error_at(output.op, "only a mix can be added to an array, and that must be FP32")
        super().__init__(mix.op)
        self.array, self.values, self.width = output.array, mix.values, shape_of(mix.mixed.type)[1]
        self.weights, self.keep = unmasked(mix.weights)
        self.inputs = [self.weights]

    def start(self, tiling: Tiling) -> list[Val]:
        return []

    def columns(self) -> range:
        return range(round_up(self.width, BLOCK_COLUMNS))

    def update(self, visit: Visit, carried: list[Val]) -> list[Val]:
        """An MMA's rows are dealt to the warps. If the tokens are too few for that, the columns are."""
        mix, rows = attn.Mix(self.op), visit.tiling.streamed_rows
        with self.op.location, in_step(self.step("narrow", visit.part)):
            weights = visit.masked(self.weights, self.keep, 0.0, scalar(mix.rounded))
        with self.op.location, in_step(self.step("publish", visit.part)):
            weights = elementwise("arith.bitcast", [weights])
        factors = [weights, visit.resident_values(mix, self.columns())]
        is_flipped = rows % visit.tiling.resident_rows != 0
        left, right = factors[::-1] if is_flipped else factors
        with self.op.location, in_step(self.step("contribute", visit.part)):
            type_ = tile_type((left.shape[1], right.shape[1]), f32())
            share = tile.Dot.emit(type_, left, right, left_transposed=True)
        with self.op.location, in_step(self.step("offer", visit.part)):
            share = tile.transpose(share) if is_flipped else elementwise("arith.bitcast", [share])
        with self.op.location, in_step(self.step("add", visit.part)):
            visit.add(self.array, share, self.width)
        return []
