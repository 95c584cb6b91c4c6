"""Cut whole-sequence mathematics into work items that loop over key tiles.

Requires: one attn.mix, fed by at most one attn.softmax.
Ensures:  no attn op is left. A softmax is online. Keys past the end are masked. Every op that touches
          the data has a step, numbered by the part of the work item that it serves. If keys are split,
          a second function combines the splits.
"""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import product

from mlir import ir

from attnc.dialects import attn, tile
from attnc.dialects.attributes import set_attribute
from attnc.dialects.control import build_for, results_of
from attnc.dialects.creation import after, before, create, in_step, inside
from attnc.dialects.diagnostics import error_at
from attnc.dialects.layout import TMEM_LANES, round_up
from attnc.dialects.traversal import blocks_of, definer, ops_in, users
from attnc.dialects.types import element_bytes, f32, i32, scalar, shape_of, tile_type
from attnc.dialects.values import Val, advance, broadcast, constant

from ..analysis.splits import PARTIAL_MAX, PARTIAL_OUT, PARTIAL_SUM, SplitPolicy
from ..registry import Kernel, find, register_pass
from ..rewrite import erase_dead_code
from .combine import emit_combine
from .online_softmax import OnlineSoftmax
from .operands import BLOCK_COLUMNS, Place, Tiles, operand_of, stored_type
from .outputs import Destination, PartialDestination, Share, finish
from .program import Program, Values, translate
from .work_item import Tiling, WorkItem

MMA_DEPTH = 16
LANES_PER_ROW = 4  # of an accumulator in registers


@register_pass("tile")
def tile_program(kernel: Kernel) -> None:
    for function in kernel.functions:
        if find(function, attn.Output):
            *originals, end = ops_in(blocks_of(function)[0])
            program = Program(function)
            with ir.InsertionPoint(end), program.mix.op.location:
                work = _Tiler(kernel, program).emit()
            if work.is_split:
                with before(function):
                    _declare_partials(SplitPolicy(kernel, work), program)
                with after(function):
                    emit_combine(kernel, program, work)
            for op in reversed(originals):
                op.erase()
    erase_dead_code(kernel.module.operation)


def _declare_partials(policy: SplitPolicy, program: Program) -> None:
    rows = policy.most_partial_rows
    tile.Scratch.build(array=PARTIAL_OUT, stored="f32", sizes=[rows, str(program.depth)], may_be_given=True)
    for name in (PARTIAL_MAX, PARTIAL_SUM) if program.softmax else ():
        tile.Scratch.build(array=name, stored="f32", sizes=[rows], may_be_given=True)


class _Tiler:
    """A part is one row tile's work on one key tile of each iteration. It carries its own sums."""

    def __init__(self, kernel: Kernel, program: Program) -> None:
        self.kernel, self.program, self.tiling = kernel, program, Tiling.of(kernel)
        self.parts = list(product(range(self.tiling.row_tiles), range(self.tiling.key_tiles)))
        self.row_values: list[Values] = [{} for _ in range(self.tiling.row_tiles)]
        self.softmax: OnlineSoftmax | None = None
        self.columns = self._column_ranges()
        self.mma_ctas = self.tiling.ctas if self.tiling.paired else 1
        keys = (operand for operand in program.operands if operand.axis == "key")
        self.key_bytes = sum(
            {key.array: key.depth * element_bytes(stored_type(key)) for key in keys}.values()
        )

    def _column_ranges(self) -> list[range]:
        """Pad the output to what the MMA and 16-byte stores need, and cut it into the column tiles."""
        tiling, depth, count = self.tiling, self.program.depth, self.tiling.column_tiles
        unit = BLOCK_COLUMNS if count > 1 or self.kernel.mma == "tcgen05" else BLOCK_COLUMNS // 2
        unit *= (tiling.ctas if tiling.paired else 1) * (2 if tiling.fp8_mma else 1)
        end = round_up(depth, unit)
        width = round_up(end, unit * count) // count
        if width * (count - 1) >= end:
            raise error_at(
                self.program.mix.op, f"{depth} columns do not make {count} tiles", "help: use fewer"
            )
        return [range(start, min(start + width, end)) for start in range(0, end, width)]

    def emit(self) -> tile.Work:
        tiling = self.tiling
        work = tile.Work.build(
            head_blocks=tiling.kv_heads * tiling.blocks_per_group,
            tokens=tiling.item_tokens,
            key_bytes=self.key_bytes,
            ctas=tiling.ctas,
        )
        body = work.op.regions[0].blocks.append(
            *[i32()] * (9 if self.kernel.schedule.get("split_keys") else 3)
        )
        with inside(body):
            self.item = WorkItem(self.kernel, list(body.arguments))
            self._finish(self._loop_over_keys())
            create("gpu.yield")
        return work

    def _loop_over_keys(self) -> list[Val]:
        program, tiling, item = self.program, self.tiling, self.item
        for row_tile, values in enumerate(self.row_values):
            translate(program.before_keys, values, item.sequence.indices(item.rows(row_tile), item.kv_head))
        if program.softmax:
            self.softmax = self._online_softmax(self.row_values[0][program.softmax.factor])
        initial = []
        for _ in self.parts:
            initial += self.softmax.initial(tiling.query_rows) if self.softmax else []
            initial += [broadcast(0.0, (tiling.query_rows, len(columns))) for columns in self.columns]
        rows = tiling.key_rows * tiling.key_tiles
        lower, upper, stride = constant(0), item.key_end.ceil_div(rows), constant(1)
        self.evict_first = self._evicts_first()
        self.queries = [self._load_queries(row_tile) for row_tile in range(tiling.row_tiles)]
        loop = build_for(lower, upper, initial, self._visit_keys, stride)
        set_attribute(loop, tile.KEY_LOOP, {"rows": rows, "masked": program.mask is not None})
        return results_of(loop)

    def _online_softmax(self, factor: Val) -> OnlineSoftmax:
        schedule, in_tmem = self.kernel.schedule, self.kernel.mma == "tcgen05"
        sharers = max(1, TMEM_LANES // self.tiling.query_rows) if in_tmem else LANES_PER_ROW
        span_warps, guesses = in_tmem and sharers > 1, schedule.get("guess_maximum", False)
        if span_warps and guesses:
            raise error_at(
                self.program.mix.op,
                f"with {self.tiling.query_rows} rows in tensor memory, several warps share each row",
                f"help: use guess_maximum=False, or {TMEM_LANES} rows",
            )
        threshold, share = (schedule.get(field, 0.0) for field in ("rescale_threshold", "polynomial_share"))
        return OnlineSoftmax(factor, threshold, share, sharers, span_warps, guesses)

    def _load_queries(self, row_tile: int) -> Tiles:
        item, tiling, sequence = self.item, self.tiling, self.item.sequence
        first = item.first_token(row_tile)
        count = (sequence["q_len"] - first).clamp(0, tiling.tokens)
        place = Place(
            sequence.q_batch, item.first_head, sequence["q_start"] + first, count, tiling.query_rows
        )
        if tiling.packed_heads > tiling.query_rows:
            place = replace(place, head=place.head + tile.cta_rank() * tiling.query_rows)
        elif tiling.ctas > 1:
            place = place.own_rows(tiling.query_rows, tiling.tokens // tiling.ctas)
        tiles = Tiles(tiling, place, row_tile, heads=min(tiling.packed_heads, tiling.query_rows))
        for operand in (operand for operand in self.program.operands if operand.axis == "query"):
            for columns in tiles.cuts(operand, shape_of(operand.value.type)[1]):
                tiles.piece(operand, columns)  # loads it now, outside the loop
        return tiles

    def _evicts_first(self) -> Val | None:
        """A small cache should not push all else out of L2. This sequence's length stands for the batch's."""
        size = self.kernel.schedule.get("evict_first_mib", 0) << 20
        tokens = size // (self.key_bytes * self.tiling.kv_heads)
        return self.item.sequence["kv_len"] <= tile.argument(f"{tokens} // max(1, batch)") if tokens else None

    def _visit_keys(self, index: Val, *state: Val) -> list[Val]:
        tiling, item, sequence = self.tiling, self.item, self.item.sequence
        options = {
            "page_size": self.kernel.problem.get("page_size"),
            "multicast": tiling.ctas > self.mma_ctas,
            "evict_first": self.evict_first,
        }
        carried: dict[int, list[Val]] = {}
        for key_tile in range(tiling.key_tiles):
            rows = tiling.key_rows
            first = advance(advance(index, rows * tiling.key_tiles, "arith.muli"), key_tile * rows)
            count = (item.key_end - first).clamp(0, rows)
            place = Place(sequence.kv_batch, item.kv_head, sequence["kv_start"] + first, count, rows)
            self.values = self.keys = Tiles(tiling, place, key_tile, **options)
            if tiling.paired:
                own = place.own_rows(rows // tiling.ctas, rows // tiling.ctas)
                self.keys = Tiles(tiling, own, key_tile, **options)
            self.own_value_columns: dict[range, Val] = {}
            position = advance(first, tile.iota(1, rows))
            for row_tile in range(tiling.row_tiles):
                part = self.parts.index((row_tile, key_tile))
                carried[part] = self._attend(part, position, self._state_of(part, list(state)))
        return [value for part in sorted(carried) for value in carried[part]]

    def _state_of(self, part: int, state: list[Val]) -> list[Val]:
        size = len(state) // len(self.parts)
        return state[part * size : (part + 1) * size]

    def _attend(self, part: int, position: Val, state: list[Val]) -> list[Val]:
        program, values = self.program, self._score(part, advance(self.item.sequence["kv_offset"], position))
        shape = (self.tiling.query_rows, self.tiling.key_rows)
        keep = broadcast(position < self.item.key_end, shape)
        if program.mask:
            keep &= values[program.mask.keep]
        narrow_type = self.tiling.mma_type(operand_of(program.mix.values))
        if self.tiling.fp8_mma and self.kernel.mma == "wgmma":  # which cannot transpose 8-bit values
            narrow_type = scalar("f16")
        statistics, correction = state[: -len(self.columns)], None
        with (program.softmax or program.mix).op.location, in_step(f"weights.{part}"):
            scores = broadcast(values[program.scores], shape)
            scores = tile.Mask.emit(scores.type, scores, keep, constant(-math.inf if self.softmax else 0.0))
            if self.softmax:
                narrow, correction, statistics = self.softmax.weigh(scores, statistics, narrow_type, part)
            else:
                with in_step(f"narrow.{part}"):
                    narrow = scores.to(narrow_type)
        sums = []
        numbered = enumerate(
            zip(self.columns, state[len(statistics) :], strict=True), part * len(self.columns)
        )
        for number, (columns, output) in numbered:
            if self.softmax:  # in tensor memory a rescale is dear, so it is always worth a test
                with in_step(f"rescale.{number}"):
                    output = tile.Rescale.emit(
                        output.type,
                        output,
                        correction,
                        rarely=self.softmax.is_lazy or self.kernel.mma == "tcgen05",
                    )
            mixed = self._value_columns(columns)
            with in_step(f"accumulate.{number}"):
                sums.append(tile.Dot.emit(output.type, narrow, mixed, output, ctas=self.mma_ctas))
        return statistics + sums

    def _value_columns(self, columns: range) -> Val:
        operand = operand_of(self.program.mix.values)
        if not self.tiling.paired:
            return self.values.columns(operand, columns)
        if columns not in self.own_value_columns:
            width = len(columns) // self.tiling.ctas
            first = tile.cta_rank() * width + (operand.start + columns.start)
            self.own_value_columns[columns] = self.values.load(operand, first, width)
        return self.own_value_columns[columns]

    def _score(self, part: int, key: Val) -> Values:
        values = dict(self.row_values[self.parts[part][0]])
        sums = {op: terms for op in self.program.per_key if (terms := _contractions(op))}
        inner = {definer(value) for op, terms in sums.items() if len(terms) > 1 for value in op.operands}
        for op in (op for op in self.program.per_key if op not in inner):
            if op in sums:
                values[op.result] = self._add_up(sums[op], part)
            else:
                with in_step(f"weights.{part}" if op.result in self.program.from_scores else None):
                    translate([op], values, {"key": key})
        return values

    def _add_up(self, terms: list[attn.Contract], part: int) -> Val:
        if self.tiling.fp8_mma and self.kernel.mma == "wgmma":
            # These MMAs keep about 14 bits of a sum, so a large term blurs every column that comes after it.
            terms = sorted(terms, key=lambda term: -shape_of(term.keys.type)[1])
        total = self._contract(terms[0], part, None)
        for term in terms[1:]:
            total = self._contract(term, part, total)
        return total

    def _contract(self, contract: attn.Contract, part: int, total: Val | None) -> Val:
        queries, keys = operand_of(contract.queries), operand_of(contract.keys)
        width, unit = shape_of(contract.keys.type)[1], MMA_DEPTH * (2 if self.tiling.fp8_mma else 1)
        for operand in (queries, keys):
            if operand.start % unit or (width % unit and operand.start + width != operand.depth):
                raise error_at(
                    operand.op,
                    f"cannot contract columns {operand.start} to {operand.start + width} of {operand.array}",
                    f"help: cut at multiples of {unit}",
                )
        type_ = tile_type((self.tiling.query_rows, self.tiling.key_rows), f32())
        for columns in self.keys.cuts(keys, round_up(width, unit)):
            factors = (
                self.queries[self.parts[part][0]].columns(queries, columns),
                self.keys.columns(keys, columns),
            )
            with contract.op.location, in_step(f"scores.{part}"):
                total = tile.Dot.emit(type_, *factors, total, transposed=True, ctas=self.mma_ctas)
        assert total is not None
        return total

    def _finish(self, state: list[Val]) -> None:
        item = self.item
        for row_tile, values in enumerate(self.row_values):
            shares = []
            for part in (part for part, place in enumerate(self.parts) if place[0] == row_tile):
                own = self._state_of(part, state)
                with in_step(f"totals.{part}"):
                    statistics = self.softmax.statistics(own[0], own[1]) if self.softmax else None
                shares.append(Share(part, statistics, own[-len(self.columns) :]))
            final = Destination(self.program, values, item.sequence, item.rows(row_tile))
            partial = (
                PartialDestination(final, self.kernel.problem.q_heads, *item.split) if item.split else None
            )
            finish(shares, self.columns, final, partial)


def _contractions(op: ir.Operation | None) -> list[attn.Contract]:
    """Return the terms of a contraction, or of a sum of nothing else: an MMA adds them for free."""
    if contract := attn.Contract.match(op):
        return [contract]
    if op is None or op.name != "arith.addf" or any(len(users(value)) != 1 for value in op.operands):
        return []
    first, second = (_contractions(definer(value)) for value in op.operands)
    return first + second if first and second else []
