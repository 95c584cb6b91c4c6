"""Cut whole-sequence mathematics into work items that hold a tile of one axis, and stream the other.

Requires: reductions over queries or keys are over the streamed axis, and nothing on that axis needs their
          results.
Ensures:  no attn op is left. Each reduction is a state that the loop carries, and every other op lies before,
          in or after the loop, by its axes. Tokens past the end are masked. Every op that touches the data
          has a step (dialects/steps.py). If the streamed axis is split, the splits are combined by a
          second function, or by their cluster. A program with no reduction over that axis has no loop.
Rejects:  a schedule that names an array or a product that the program lacks.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import islice, product

from mlir import ir

from attnc.dialects import attn, tile
from attnc.dialects.attributes import set_attribute
from attnc.dialects.control import build_for, results_of
from attnc.dialects.creation import after, before, create, in_step, inside
from attnc.dialects.diagnostics import error_at
from attnc.dialects.layout import TMEM_LANES, WORD_BYTES
from attnc.dialects.steps import MIXED
from attnc.dialects.traversal import blocks_of, ops_in
from attnc.dialects.types import element_bits, i32, scalar, shape_of
from attnc.dialects.values import Val, advance, constant, select

from ..analysis.splits import SplitPolicy, all_rows
from ..analysis.steps import check_step_words
from ..analysis.work import listed_capacity
from ..registry import Kernel, find, register_pass
from ..rewrite import erase_dead_code
from .cluster_combine import combine_in_cluster, declare_cluster_partials
from .combine import emit_combine
from .finish import Carried, finish
from .frames import Frame
from .gathered import GatheredTiles
from .lists import ItemLists
from .online_softmax import OnlineSoftmax
from .operands import Place, Tiles
from .outputs import declare_partials
from .program import Program, width_of
from .states import Scattered, Softmax
from .visit import ByColumns, Streamed, Visit, between, contracted_columns
from .work_item import Tiling, WorkItem


@register_pass("tile")
def tile_program(kernel: Kernel) -> None:
    for function in kernel.functions:
        if written := [*find(function, attn.Output), *find(function, attn.Scatter)]:
            *originals, end = ops_in(blocks_of(function)[0])
            program = Program(function, kernel.resident)
            check_step_words(function, kernel.schedule, program.step_words)
            with ir.InsertionPoint(end), (program.mixes or program.states or written)[0].op.location:
                work = _Tiler(kernel, program).emit()
            if work.cluster_splits > 1:
                with before(function):
                    declare_cluster_partials(kernel, program, work)
            elif work.is_split:
                with before(function):
                    declare_partials(program, SplitPolicy(kernel, work).most_partial_rows)
                with after(function):
                    emit_combine(kernel, program, work)
            for op in reversed(originals):
                op.erase()
    erase_dead_code(kernel.module.operation)


class _Tiler:
    """A part is one resident tile's work on one streamed tile of each trip. It carries its own states."""

    def __init__(self, kernel: Kernel, program: Program) -> None:
        self.kernel, self.program, self.tiling = kernel, program, Tiling.of(kernel)
        self.parts = list(product(range(self.tiling.resident_tiles), range(self.tiling.streamed_tiles)))
        streamed = (each for each in program.operands if shape_of(each.value.type)[0] == program.streamed)
        sizes = {
            x.array: width_of(x.value) * element_bits(scalar(x.stored)) // 8 for x in streamed if not x.block
        }
        added = sum(state.width * WORD_BYTES for state in program.contributions)
        self.streamed_bytes = max(1, (sum(sizes.values()) + added) * self.tiling.repeats)
        self._check_tiling()

    def _check_tiling(self) -> None:
        tiling, widest = self.tiling, max(self.program.mixes, key=lambda mix: mix.width, default=None)
        if widest and len(tiling.column_ranges(widest.width)) < tiling.column_tiles:
            message = f"{widest.width} columns do not make {tiling.column_tiles} tiles"
            raise error_at(widest.op, message, "help: use fewer")
        guessing = [softmax for softmax in self.program.softmaxes if softmax.guesses(tiling)]
        if guessing and tiling.is_folded:
            raise error_at(
                guessing[0].members[0].op,
                f"with {tiling.resident_rows} rows in tensor memory, several warps share each row",
                f"help: use guess_maximum=False, or {TMEM_LANES} rows",
            )

    def emit(self) -> tile.Work:
        kernel, tiling = self.kernel, self.tiling
        work = tile.Work.build(
            resident=kernel.resident,
            head_blocks=tiling.kv_heads * tiling.blocks_per_group,
            tokens=tiling.item_tokens,
            block=tiling.block,
            streamed_bytes=self.streamed_bytes,
            ctas=tiling.ctas,
            cluster_splits=kernel.schedule.get("cluster_splits", 1),
            ctas_per_sm=kernel.schedule.get("ctas_per_sm", 1),
        )
        is_split = kernel.schedule.get("split_keys") or work.cluster_splits > 1
        body = work.op.regions[0].blocks.append(*[i32()] * (9 if is_split else 3))
        with inside(body):
            self.item = WorkItem(kernel, list(body.arguments))
            if kernel.schedule.get("idle_warpgroups"):
                count = self.item.rows_in_use
                with in_step("weights.0"):
                    tile.RowsInUse.build(count)
            self.lists = ItemLists(kernel, self.item) if kernel.axis(kernel.streamed).get("lists") else None
            self.frames = [self._before_loop(number) for number in range(tiling.resident_tiles)]
            self._finish(self._loop() if self.program.states else [{} for _ in self.parts])
            if work.cluster_splits > 1:
                combine_in_cluster(kernel, self.program, work, self.item)
            create("gpu.yield")
        return work

    def _before_loop(self, resident_tile: int) -> Frame:
        item = self.item
        frame = Frame(self.program, {}, item.sequence.indices(item.rows(resident_tile), item.kv_head))
        for op in self.program.before:
            frame.at(op.result)
        return frame

    def _loop(self) -> list[Carried]:
        program, tiling = self.program, self.tiling
        starts = [[state.start(tiling) for state in program.states] for _ in self.parts]
        self.sizes = [len(values) for values in starts[0]]
        rows = tiling.streamed_rows * tiling.streamed_tiles
        lower, upper = constant(0), self.item.streamed_end.ceil_div(rows) * tiling.repeats
        if self.lists:
            upper = self.lists.tiles.ceil_div(tiling.streamed_tiles) * tiling.repeats
        stride = constant(1)
        self.evict_first = self._evicts_first()
        self.residents = [self._resident(number) for number in range(tiling.resident_tiles)]
        initial = [value for part in starts for values in part for value in values]
        loop = build_for(lower, upper, initial, self._visit, stride)
        repeats = tiling.repeats if tiling.repeats > 1 else None
        is_masked = any(state.keep is not None for state in program.states)
        listed = {"masked": self.lists.are_tiles, "listed": True} if self.lists else {}
        set_attribute(loop, tile.STREAM, {"rows": rows, "masked": is_masked, "repeats": repeats, **listed})
        return self._by_part(results_of(loop))

    def _by_part(self, values: list[Val]) -> list[Carried]:
        rest, sized = iter(values), list(zip(self.program.states, self.sizes))
        return [{state: list(islice(rest, size)) for state, size in sized} for _ in self.parts]

    @property
    def _evicted_tokens(self) -> int:
        """A small cache should not push all else out of L2. This many streamed tokens count as small."""
        size: int = self.kernel.schedule.get("evict_first_mib", 0) << 20
        return size // (self.streamed_bytes * self.tiling.kv_heads)

    def _evicts_first(self) -> Val | None:
        """This sequence's length stands for the batch's."""
        tokens, length = self._evicted_tokens, self.item.sequence.streamed.length
        return length <= tile.argument(f"{tokens} // max(1, batch)") if tokens else None

    def _lists_evict_first(self) -> str | None:
        """A formula. Several tokens of one sequence would list many of the same rows."""
        if not (tokens := self._evicted_tokens):
            return None
        listed = listed_capacity(self.kernel.axis(self.kernel.streamed))
        return f"1 if {all_rows(self.kernel)} <= batch and batch * {listed} <= {tokens} else 0"

    def _resident(self, number: int) -> Tiles:
        """Load and compute, outside the loop, all that it needs of one resident tile."""
        program, item, tiling, tokens = self.program, self.item, self.tiling, self.item.sequence.resident
        first, rows = item.first_token(number), tiling.resident_rows
        count = (tokens.length - first).clamp(0, tiling.tokens)
        place = Place(tokens.batch, item.first_head, tokens.start + first, count, rows)
        if tiling.packed_heads > rows:
            place = replace(place, head=place.head + tile.cta_rank() * rows)
        elif tiling.ctas > 1:
            place = place.own_rows(rows, tiling.tokens // tiling.ctas)
        frame, own = self.frames[number], item.rows(number)
        exists = own.token < tokens.length
        if program.row_shares or any(isinstance(x, Scattered) for x in program.states):  # or it counts twice
            exists &= own.real_head
        heads = min(tiling.packed_heads, rows)
        tiles = Tiles(frame, tiling, place, number, exists, is_resident=True, heads=heads)
        for term in (term for terms in program.products.values() for term in terms):
            side = program.sides(term)[0]
            for columns in between(tiles.cuts(side), contracted_columns(term)):
                tiles.factor(side, columns, term.rounded)
        for state in program.contributions:
            tiles.factor(state.values, state.columns(), attn.Mix(state.op).rounded)
        for mix in program.row_shares.mixes if program.row_shares else ():
            tiles.factor(mix.values, range(width_of(mix.values)), mix.rounded)
        for value in program.reduced_before:
            frame.known[value, None] = tiles.vector(value)
        return tiles

    def _streamed(self, first: Val, end: Val, head: Val, number: int) -> Streamed:
        tiling, tokens = self.tiling, self.item.sequence.streamed
        axis, rows, ctas = self.kernel.axis(self.kernel.streamed), tiling.streamed_rows, tiling.mma_ctas
        pages = {field: axis.get(field) for field in ("page_table", "page_size")}

        def tiles_at(place: Place, apart: int = 0, word: str = "") -> Tiles:
            row = tile.iota(place.rows, 1)
            position = advance(tokens.offset, advance(place.token - tokens.start, row))
            frame = self._at_position(self.frames[0], position, head)
            options = {**pages, "multicast": tiling.ctas > ctas, "evict_first": self.evict_first}
            return Tiles(frame, tiling, place, f"{number}{word}", row < place.count, apart, **options)

        count = (end - first).clamp(0, rows)
        place = Place(tokens.batch, head, tokens.start + first, count, rows)
        whole, divides_keys = tiles_at(place), ctas > 1 and not tiling.halve_depth
        contracted = tiles_at(place.own_rows(rows // ctas, rows // ctas)) if divides_keys else whole
        word = f".{MIXED}" * (self.program.mixes_keys and divides_keys)
        by_columns = self._by_columns(whole, lambda apart: tiles_at(place, apart, word))
        return Streamed(whole, contracted, by_columns, advance(first, tile.iota(1, rows)), end)

    def _by_columns(self, whole: Tiles, halves: Callable[[int], Tiles]) -> ByColumns:
        """Each CTA of a pair has half of some columns, from the first of them."""
        if self.tiling.mma_ctas == 1:
            return lambda columns: (whole, columns)

        @cache
        def by_columns(columns: range) -> tuple[Tiles, range]:
            tiles = halves(len(columns) // 2)
            tiles.scales_from = whole if self.tiling.halve_depth else None
            return tiles, columns[: len(columns) // 2]

        return by_columns

    def _listed(self, lists: ItemLists, place: Val, head: Val, number: int) -> Streamed:
        item = self.item
        if lists.are_tiles:
            first, exists = lists.tokens(place, 0)
            return self._streamed(first, select(exists, item.streamed_end, 0), head, number)
        position = advance(item.sequence.streamed.offset, lists.tokens(place, tile.iota(lists.rows, 1)).token)
        frame = self._at_position(self.frames[0], position, head)
        tiles_at = partial(
            GatheredTiles, frame, self.tiling, lists, place, head, number, self._lists_evict_first()
        )
        tiles = tiles_at()
        token, exists = lists.tokens(place, tile.iota(1, lists.rows))
        gathered = exists, lists.has_holes(place)
        return Streamed(tiles, tiles, self._by_columns(tiles, tiles_at), token, item.streamed_end, gathered)

    def _at_position(self, resident: Frame, position: Val, head: Val) -> Frame:
        streamed = {"query": position, "head": head} if self.kernel.streamed == "query" else {"key": position}
        return Frame(self.program, resident.known, {**resident.indices, **streamed})

    def _visit(self, index: Val, *values: Val) -> list[Val]:
        tiling, rows, carried = self.tiling, self.tiling.streamed_rows, self._by_part(list(values))
        head = self.item.first_streamed_head
        if tiling.repeats > 1:
            own, head = index // tiling.repeats, head + index % tiling.repeats
            index = select(index < 0, index, own) if self.lists else own  # an empty list visits place -1
        for number in range(tiling.streamed_tiles):
            if self.lists:
                place = index * tiling.streamed_tiles + number
                streamed = self._listed(self.lists, place, head, number)
            else:
                first = advance(advance(index, rows * tiling.streamed_tiles, "arith.muli"), number * rows)
                streamed = self._streamed(first, self.item.streamed_end, head, number)
            streamed = streamed.swapped() if tiling.swapped_warps else streamed
            for resident, (frame, tiles) in enumerate(zip(self.frames, self.residents)):
                part = self.parts.index((resident, number))
                outer = self._at_position(
                    frame, advance(self.item.sequence.streamed.offset, streamed.position), head
                )
                if self.lists:
                    outer.indices["in_second_list"] = self.lists.is_in_second(place)
                visit = Visit(outer, tiling, part, tiles, streamed, self._online)
                carried[part] = {state: state.update(visit, own) for state, own in carried[part].items()}
        return [value for part in carried for own in part.values() for value in own]

    def _online(self, softmax: Softmax) -> OnlineSoftmax:
        tiling, schedule = self.tiling, self.kernel.schedule
        # Lazily rescaled weights are large, and a factor could take them past FP16's range.
        # In e4m3, a row's largest weight must be a power of two, or it would be rounded by up to 6%.
        is_bounded = all(member.factor is None for member in softmax.members) and not softmax.feeds("e4m3")
        has_room = softmax.guesses(tiling) and not softmax.feeds("f16")  # its exponents are too few
        return OnlineSoftmax(
            self.frames[0].at(softmax.factor),
            schedule.get("rescale_threshold", 0.0) if is_bounded else 0.0,
            schedule.get("polynomial_share", 0.0),
            tiling.row_sharers,
            rows_span_warps=tiling.is_folded,
            guesses=softmax.guesses(tiling),
            headroom=schedule.get("guess_headroom", 0.0) if has_room else 0.0,
            gain=softmax.gain,
        )

    def _finish(self, carried: list[Carried]) -> None:
        for number, frame in enumerate(self.frames):
            parts = {part: carried[part] for part, place in enumerate(self.parts) if place[0] == number}
            finish(self.kernel, self.item, number, frame, parts)
