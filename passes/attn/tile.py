"""Cut whole-sequence mathematics into work items that loop over key tiles.

Requires: one attn.mix, fed by at most one attn.softmax.
Ensures:  no attn op is left. A softmax is online. Keys past the end are masked. Every op that touches
          the data has a step, numbered by the part of the work item that it serves.
"""

from __future__ import annotations

import math

from mlir import ir

from ...dialects import attn, tile
from ...dialects.attributes import set_attribute
from ...dialects.control import build_for, results_of
from ...dialects.creation import create, in_step, inside
from ...dialects.diagnostics import error_at
from ...dialects.layout import round_up
from ...dialects.traversal import blocks_of, ops_in, users
from ...dialects.types import element_bytes, element_of, f32, i32, scalar, shape_of, tile_type
from ...dialects.values import Val, advance, broadcast, constant, select
from ..registry import Kernel, find, register_pass
from ..rewrite import clone, erase_dead_code, is_elementwise, reapply
from .online_softmax import OnlineSoftmax
from .program import Program
from .work_item import Tiling, WorkItem

BLOCK_COLUMNS = 64  # of 16-bit values in a swizzled block
MMA_DEPTH = 16
Values = dict[ir.Value, Val]


@register_pass("tile")
def tile_program(kernel: Kernel) -> None:
    for function in kernel.functions:
        if find(function, attn.Output):
            *originals, end = ops_in(blocks_of(function)[0])
            tiler = _Tiler(kernel, Program(function))
            with ir.InsertionPoint(end), tiler.program.mix.op.location:
                tiler.emit()
            for op in reversed(originals):
                op.erase()
            erase_dead_code(function)


class _Tiler:
    def __init__(self, kernel: Kernel, program: Program) -> None:
        self.kernel, self.program, self.tiling = kernel, program, Tiling.of(kernel)
        self.parts = range(self.tiling.row_tiles)
        self.values: list[Values] = [{} for _ in self.parts]
        self.softmax: OnlineSoftmax | None = None
        self.columns = self._column_ranges()

    def _column_ranges(self) -> list[range]:
        """Pad the output to what the MMA and 16-byte stores need, and cut it into the column tiles."""
        depth, count = shape_of(self.program.mix.mixed.type)[1], self.tiling.column_tiles
        whole_blocks = count > 1 or self.kernel.target.mma == "tcgen05"
        unit = BLOCK_COLUMNS if whole_blocks else BLOCK_COLUMNS // 2
        end = round_up(depth, unit)
        width = round_up(end, unit * count) // count
        if width * (count - 1) >= end:
            raise error_at(
                self.program.mix.op, f"{depth} columns do not make {count} tiles", "help: use fewer"
            )
        return [range(start, min(start + width, end)) for start in range(0, end, width)]

    def emit(self) -> None:
        tiling = self.tiling
        per_key = {o.array: o.depth * element_bytes(_stored(o)) for o in self._operands("key")}
        work = tile.Work.build(
            head_blocks=tiling.kv_heads * tiling.blocks_per_group,
            tokens=tiling.tokens * tiling.row_tiles,
            key_bytes=sum(per_key.values()),
        )
        body = work.op.regions[0].blocks.append(i32(), i32(), i32())
        with inside(body):
            self.item = WorkItem(tiling, list(body.arguments))
            self._finish(self._loop_over_keys())
            create("gpu.yield")

    def _loop_over_keys(self) -> list[Val]:
        program, rows, schedule = self.program, self.tiling.query_rows, self.kernel.schedule
        for part in self.parts:
            self._translate(program.before_keys, part, self.item.indices(part))
        if program.softmax:
            self.softmax = OnlineSoftmax(
                self.values[0][program.softmax.factor],
                schedule.get("rescale_threshold", 0.0),
                schedule.get("polynomial_share", 0.0),
                partial_sums=1 if self.kernel.target.mma == "tcgen05" else 4,
            )
        initial = []
        for _ in self.parts:
            initial += self.softmax.initial(rows) if self.softmax else []
            initial += [broadcast(0.0, (rows, len(columns))) for columns in self.columns]
        lower, upper = constant(0), self.item.key_end.ceil_div(self.tiling.key_rows)
        stride = constant(1)
        self._load_queries()
        loop = build_for(lower, upper, initial, self._visit_key_tile, stride)
        set_attribute(loop, tile.KEY_LOOP, {"rows": self.tiling.key_rows, "masked": program.mask is not None})
        return results_of(loop)

    def _operands(self, axis: str) -> list[attn.Operand]:
        return [operand for operand in self.program.operands if operand.axis == axis]

    def _load_queries(self) -> None:
        item, tiling = self.item, self.tiling
        places = []
        for part in self.parts:
            first = item.first_token(part)
            count = (item.sequence["q_len"] - first).clamp(0, tiling.tokens)
            places.append([item.batch, item.first_head, item.sequence["q_start"] + first, count])
        self.queries = [
            self._load("query", tiling.query_rows, places[part], f".{part}", heads=tiling.packed_heads)
            for part in self.parts
        ]

    def _load(self, axis: str, rows: int, place: list[Val], suffix: str, **options: int) -> dict[str, Val]:
        loaded = {}
        for operand in {operand.array: operand for operand in self._operands(axis)}.values():
            type_ = tile_type((rows, round_up(operand.depth, BLOCK_COLUMNS)), _stored(operand))
            with operand.op.location, in_step(f"load.{operand.array}{suffix}"):
                value = tile.Load.emit(type_, *place, array=operand.array, depth=operand.depth, **options)
            with operand.op.location, in_step(f"widen.{operand.array}{suffix}"):
                loaded[operand.array] = value.to(element_of(operand.value.type))
        return loaded

    def _visit_key_tile(self, index: Val, *state: Val) -> list[Val]:
        item, rows = self.item, self.tiling.key_rows
        first = advance(index, rows, "arith.muli")
        place = [
            item.batch,
            item.kv_head,
            item.sequence["kv_start"] + first,
            (item.key_end - first).clamp(0, rows),
        ]
        self.keys = self._load("key", rows, place, "", page_size=self.kernel.problem.get("page_size"))
        position = advance(first, tile.iota(1, rows))
        key = advance(item.sequence["kv_offset"], position)
        carried = []
        for part in self.parts:
            self._translate(self.program.per_key, part, {"key": key})
            carried += self._attend(part, position < item.key_end, self._state_of(part, list(state)))
        return carried

    def _state_of(self, part: int, state: list[Val]) -> list[Val]:
        size = len(state) // len(self.parts)
        return state[part * size : (part + 1) * size]

    def _attend(self, part: int, in_range: Val, state: list[Val]) -> list[Val]:
        program, values = self.program, self.values[part]
        shape = (self.tiling.query_rows, self.tiling.key_rows)
        keep = broadcast(in_range, shape)
        if program.mask:
            keep &= values[program.mask.keep]
        with (program.softmax or program.mix).op.location, in_step(f"weights.{part}"):
            scores = broadcast(values[program.scores], shape)
            weights = tile.Mask.emit(scores.type, scores, keep, constant(-math.inf if self.softmax else 0.0))
            statistics, correction = [], None
            if self.softmax:
                weights, peak, correction = self.softmax.weigh(weights, state[0])
                with in_step(f"sum.{part}"):
                    statistics = [peak, self.softmax.add(state[1], weights, correction)]
        operand = _operand(program.mix.values)
        with in_step(f"narrow.{part}"):
            narrow = weights.to(element_of(operand.value.type))
        outputs = []
        for number, columns, output in self._column_tiles(part, state[len(statistics) :]):
            if self.softmax:
                with in_step(f"rescale.{number}"):
                    rarely = self.softmax.rescale_threshold > 0
                    output = tile.Rescale.emit(output.type, output, correction, rarely=rarely)
            mixed = _columns(self.keys[operand.array], operand.start + columns.start, len(columns))
            with in_step(f"accumulate.{number}"):
                outputs.append(tile.Dot.emit(output.type, narrow, mixed, output))
        return statistics + outputs

    def _column_tiles(self, part: int, outputs: list[Val]) -> list[tuple[int, range, Val]]:
        numbered = enumerate(zip(self.columns, outputs, strict=True), start=part * len(self.columns))
        return [(number, columns, output) for number, (columns, output) in numbered]

    def _translate(self, ops: list[ir.Operation], part: int, indices: dict[str, Val]) -> None:
        values = self.values[part]
        for op in ops:
            step = f"weights.{part}" if op.result in self.program.from_scores else None
            with op.location, in_step(step):
                if index := attn.Index.match(op):
                    values[op.result] = indices[index.of]
                elif contract := attn.Contract.match(op):
                    values[op.result] = self._contract(contract, part, None)
                elif summand := _summed_contract(op):
                    values[op.result] = self._contract(summand, part, values[op.operands[0]])
                else:
                    values[op.result] = _translate_pointwise(op, values)

    def _contract(self, contract: attn.Contract, part: int, accumulator: Val | None) -> Val:
        factors = []
        for value, loaded in ((contract.queries, self.queries[part]), (contract.keys, self.keys)):
            operand, width = _operand(value), shape_of(value.type)[1]
            if operand.start % MMA_DEPTH or (width % MMA_DEPTH and operand.start + width != operand.depth):
                raise error_at(
                    operand.op,
                    f"cannot contract columns {operand.start} to {operand.start + width} of {operand.array}",
                    f"help: cut at multiples of {MMA_DEPTH}",
                )
            factors.append(_columns(loaded[operand.array], operand.start, round_up(width, MMA_DEPTH)))
        with in_step(f"scores.{part}"):
            type_ = tile_type((self.tiling.query_rows, self.tiling.key_rows), f32())
            return tile.Dot.emit(type_, *factors, accumulator, transposed=True)

    def _finish(self, state: list[Val]) -> None:
        item, program = self.item, self.program
        for part in self.parts:
            own, rows, values = self._state_of(part, state), item.rows(part), self.values[part]
            stored = (rows.token < item.sequence["q_rows"]) & rows.real_head
            is_query = rows.token < item.sequence["q_len"]
            token = item.sequence["q_start"] + rows.token
            multiplier = broadcast(1.0, rows.token.shape)
            if self.softmax and program.softmax:
                wanted = stored & tile.argument("lse_size2").ne(0)
                with in_step(f"totals.{part}"):
                    multiplier, lse = self.softmax.finish(own[0], own[1], values.get(program.softmax.sink))
                    tile.store(
                        "lse", select(is_query, lse, -math.inf), wanted, [item.batch, rows.head, token]
                    )
            for number, columns, output in self._column_tiles(part, own[-len(self.columns) :]):
                with in_step(f"finish.{number}"):
                    values[program.mix.mixed] = output * select(is_query, multiplier, 0.0)
                    for op in program.after_keys:
                        values[op.result] = _translate_pointwise(op, values)
                    result = values[program.output.value].to(scalar(program.output.stored))
                    depth = shape_of(program.mix.mixed.type)[1]
                    tile.store(
                        "out",
                        result,
                        stored,
                        [item.batch, token, rows.head],
                        start=columns.start,
                        depth=depth,
                    )


def _operand(value: ir.Value) -> attn.Operand:
    operand = attn.Operand.defining(value)
    if operand is None:
        raise error_at(
            value.owner, "only an operand array can be multiplied", "help: apply this to the product"
        )
    return operand


def _stored(operand: attn.Operand) -> ir.Type:
    return scalar(operand.stored) if operand.stored else element_of(operand.value.type)


def _columns(source: Val, start: int, width: int) -> Val:
    if width == source.shape[1]:
        return source
    with in_step(None):
        return tile.Slice.emit(tile_type((source.shape[0], width), source.element), source, start=start)


def _summed_contract(op: ir.Operation) -> attn.Contract | None:
    """Return the second term of a sum of contractions: the MMA can add it for free."""
    if op.name != "arith.addf" or any(len(users(value)) != 1 for value in op.operands):
        return None
    first, second = op.operands
    is_product = attn.Contract.defining(first) or _summed_contract(first.owner.operation)
    return attn.Contract.defining(second) if is_product else None


def _translate_pointwise(op: ir.Operation, values: Values) -> Val:
    """Broadcasts are dropped, and made again where needed: a head may turn out to be one for all rows."""
    operands = [values[value] for value in op.operands]
    if tile.Broadcast.match(op):
        return operands[0]
    if lookup := tile.Lookup.match(op):
        return tile.lookup(lookup.array, lookup.stored, element_of(op.result.type), operands)
    if not operands:
        return Val(clone(op, {}).result)
    if not is_elementwise(op):
        raise error_at(op, f"cannot tile {op.name}")
    return reapply(op, operands)
