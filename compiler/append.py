"""The kernel of attnc.append, as a module of the tile dialect. A thread has a run of one head's columns."""

from __future__ import annotations

import dataclasses
import math
from functools import reduce
from operator import or_
from typing import Any

from mlir import ir

from attnc.dialects import tile, warp
from attnc.dialects.attributes import set_attribute
from attnc.dialects.control import if_else, only_if
from attnc.dialects.creation import inside
from attnc.dialects.layout import WARP_LANES
from attnc.dialects.scale_order import interleaved
from attnc.dialects.types import f32, i32, integer, scalar
from attnc.dialects.values import Val, broadcast, select
from attnc.dtypes import ELEMENT_BITS
from attnc.passes.rewrite import new_function

from .pieces import AppendProblem, BlockScales, Piece, as_words
from .small_floats import SMALL_FLOATS
from .targets import Target

APPEND_FUNCTION = "append"
WARPS = 4
THREADS = WARPS * WARP_LANES
NEGLIGIBLE = 1e-20  # a block below this keeps an FP32 scale of 1, so that dividing by it cannot overflow


def import_append(problem: AppendProblem, target: Target) -> ir.Module:
    module = ir.Module.create()
    set_attribute(module.operation, "attn.target", dataclasses.asdict(target))
    runs = [piece.run if problem.in_words else 1 for piece in problem.pieces]
    counts = [
        f"{piece.source}_size0 * {piece.source}_size1 * {piece.heads * piece.columns // run}"
        for piece, run in zip(problem.pieces, runs)
    ]
    grid = [f"cdiv(max(0, {', '.join(counts)}), {THREADS})", str(len(counts))]
    with inside(module.body), new_function(APPEND_FUNCTION, grid, WARPS):
        first = warp.special_register("ctaid.x") * THREADS
        for number, (piece, run) in enumerate(zip(problem.pieces, runs)):
            count = tile.argument(counts[number])
            with only_if(warp.special_register("ctaid.y").eq(number) & (first < count)):
                _Run(problem, piece, run, first + warp.special_register("tid.x"), count).move()
    return module


def _integer(array: str, *indices: Any) -> Val:
    return tile.lookup(array, "i32", i32(), list(indices), in_range=True)


def _store(array: str, value: Val, valid: Val, indices: list[Any], contiguous: bool = False) -> None:
    tile.store(array, broadcast(value, (THREADS, 1)), valid, indices, contiguous=contiguous)


class _Run:
    def __init__(self, problem: AppendProblem, piece: Piece, run: int, number: Val, count: Val) -> None:
        self.problem, self.piece, self.run = problem, piece, run
        # Threads past the end repeat the last one's reads, and stay for their warp's shuffles.
        self.valid, number = number < count, number.min(count - 1)
        runs, tokens = piece.columns // run, tile.argument(f"{piece.source}_size1")
        self.column, self.head = number % runs * run, number // runs % piece.heads
        row = number // (runs * piece.heads)
        self.batch, self.token = row // tokens, row % tokens
        self.place = [*(self._slot() if piece.is_cached else (self.batch, self.token)), self.head]

    def _position(self) -> Val:
        if self.problem.by_slots:
            return _integer("positions", self.batch, self.token)
        step = 1 if self.piece.is_cached else tile.argument("not queries_stay")
        return _integer("cache_lens", self.batch) + self.token * step

    def _slot(self) -> tuple[Val, Val]:
        """Return the token's page and its place there. A token with none in the cache is not written."""
        size, pages = tile.argument("max(k_size1, 1)"), tile.argument("k_size0 if k_size1 else 0")
        if self.problem.by_slots:
            index = _integer("slots", self.batch, self.token)
            page = index // size
        else:
            index, width = self._position(), tile.argument("max_pages if has_page_table else 1")
            self.valid &= index // size < width
            is_listed = self.valid & (index >= 0) & tile.argument("has_page_table").ne(0)
            (page,) = if_else(
                is_listed, lambda: [_integer("page_table", self.batch, index // size)], [self.batch]
            )
        self.valid &= (index >= 0) & (page >= 0) & (page < pages)
        return page, index % size

    def move(self) -> None:
        piece = self.piece
        if piece.dtype == piece.stored and not (piece.is_rotated or piece.scale or piece.blocks):
            self._write(piece, self._codes(piece), self.valid)
            return
        values = self._values(piece)
        if piece.scale:
            scale = self._own_scale(piece.scale)
            values = [value / scale for value in values]
        divisor = self._scale_blocks(piece.blocks, values) if piece.blocks else None
        self._write(piece, _encoded(values, divisor, piece.stored), self.valid)
        if follower := piece.follower:
            valid, self.column = self.valid & (self.column < follower.columns), self.column % follower.columns
            self._write(follower, _encoded(self._values(follower), divisor, follower.stored), valid)

    def _word_bits(self, dtype: str) -> int:
        return 8 * self.piece.word_bytes(dtype) if self.problem.in_words else ELEMENT_BITS[dtype]

    def _view(self, array: str, dtype: str) -> str:
        return as_words(array, self._word_bits(dtype) // 8) if self.problem.in_words else array

    def _codes(self, piece: Piece) -> list[Val]:
        """Return the bits of the run's elements, each in an i32."""
        bits, word_bits = ELEMENT_BITS[piece.dtype], self._word_bits(piece.dtype)
        in_word, view, codes = word_bits // bits, self._view(piece.source, piece.dtype), []
        for number in range(self.run // in_word):
            place = [self.batch, self.token, self.head, (self.column + piece.first) // in_word + number]
            word = tile.lookup(view, f"i{word_bits}", integer(max(word_bits, 32)), place, in_range=True)
            codes += [(word >> bits * each).to(i32()) for each in range(in_word)]
        return [code & (1 << bits) - 1 for code in codes] if bits < 32 else codes

    def _element(self, piece: Piece, column: Val) -> Val:
        place = [self.batch, self.token, self.head, column + piece.first]
        return tile.lookup(piece.source, piece.dtype, f32(), place, in_range=True)

    def _values(self, piece: Piece) -> list[Val]:
        columns = [self.column + each for each in range(self.run)]
        if piece.dtype in SMALL_FLOATS:
            values = [self._element(piece, column) for column in columns]
        else:
            whole = integer(ELEMENT_BITS[piece.dtype])
            values = [code.to(whole).bitcast(scalar(piece.dtype)).to(f32()) for code in self._codes(piece)]
        return self._rotated(piece, columns, values) if piece.is_rotated else values

    def _rotated(self, piece: Piece, columns: list[Val], values: list[Val]) -> list[Val]:
        half, adjacent, dtype = (
            tile.argument("cos_size1"),
            self.problem.interleaved,
            self.problem.rotary_dtype,
        )
        position, results = self._position().clamp(0, tile.argument("max(cos_size0 - 1, 0)")), []
        for column, value in zip(columns, values):
            rotates = column < half * 2
            inner = select(rotates, column, 0)
            is_first = (inner & 1).eq(0) if adjacent else inner < half
            angle = inner >> 1 if adjacent else select(is_first, inner, inner - half)
            other = self._element(piece, inner ^ 1 if adjacent else select(is_first, inner + half, angle))
            cos, sin = (
                tile.lookup(name, str(dtype), f32(), [position, angle], in_range=True)
                for name in ("cos", "sin")
            )
            results.append(select(rotates, value * cos + select(is_first, -other, other) * sin, value))
        return results

    def _own_scale(self, name: str) -> Val:
        number = tile.argument(f"{name}_value if has_{name}_value else 1.0", f32())

        def of_head() -> list[Val]:
            return [tile.lookup(name, "f32", f32(), [self.head], in_range=True)]

        return if_else(tile.argument(f"has_{name}").ne(0), of_head, [number])[0]

    def _scale_blocks(self, blocks: BlockScales, values: list[Val]) -> Val:
        """Write the scale of the run's block, and return what its values are divided by."""
        sizes = [value.apply("math.absf") for value in values]
        kind = SMALL_FLOATS[self.piece.stored]
        if kind.nan:  # else the block's scale has to stand for a NaN in it
            sizes = [select(size < math.inf, size, 0.0) for size in sizes]
        largest = reduce(Val.max_or_nan, sizes)
        for bit in range((blocks.columns // self.run).bit_length() - 1):
            largest = largest.max_or_nan(warp.from_partner(largest, 1 << bit))
        scale = largest / kind.largest
        if blocks.stored not in SMALL_FLOATS:
            stored = scale = select(largest > NEGLIGIBLE, scale, 1.0)
            if blocks.stored == "e8m0":  # the least power of two that is no smaller
                exponent = (scale.bitcast(i32()) + (2**23 - 1) >> 23).clamp(1, 254)
                stored, scale = exponent.to(integer(8)), (exponent << 23).bitcast(f32())
        else:
            kind = SMALL_FLOATS[blocks.stored]
            stored, scale = kind.code(scale).to(integer(8)), kind.nearest(scale)
            scale = select(scale.eq(0.0), math.inf, scale)  # what is too small for the least scale becomes 0
        (page, token, head), entry = self.place, self.column // blocks.columns + blocks.start
        if blocks.interleaved:
            token, entry = interleaved(token, entry, self.piece.columns // blocks.columns)
        _store(
            blocks.array,
            stored,
            self.valid & (self.column % blocks.columns).eq(0),
            [page, token, head, entry],
        )
        return scale

    def _write(self, piece: Piece, codes: list[Val], valid: Val) -> None:
        bits, word = ELEMENT_BITS[piece.stored], integer(self._word_bits(piece.stored))
        in_word, view = word.width // bits, self._view(piece.array, piece.stored)
        for number in range(self.run // in_word):
            own = codes[number * in_word : (number + 1) * in_word]
            packed = reduce(or_, (code.to(word, unsigned=True) << bits * n for n, code in enumerate(own)))
            place = [*self.place, (self.column + piece.start) // in_word + number]
            _store(view, packed, valid, place, contiguous=self.problem.in_words)


def _encoded(values: list[Val], divisor: Val | None, stored: str) -> list[Val]:
    if divisor is not None:
        values = [value / divisor for value in values]
    if stored in SMALL_FLOATS:
        return [SMALL_FLOATS[stored].code(value) for value in values]
    whole = integer(ELEMENT_BITS[stored])
    return [value.to(scalar(stored)).bitcast(whole).to(i32(), unsigned=True) for value in values]
