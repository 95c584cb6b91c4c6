"""Adds up a table's gradient from all the places that read it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..chain import Fill, Scratch
from ..graph import Scatter
from ..lang import functions
from ..lang.value import Value, cast, constant, lookup, where
from .sweep import Read
from .terms import only_where, spread

# In fixed point, the largest term has this many bits, which leaves room for 2^32 like it.
FRACTION_BITS = 30
# An exponent is kept with a bias, so that 0 can stand for no term. Smaller terms than the least lose bits.
EXPONENT_BIAS, LEAST_EXPONENT, NOT_FINITE = 100, 10, 1000


class Table(NamedTuple):
    """The array that a gradient goes to."""

    array: str
    stored: str
    rank: int


class Accumulation(NamedTuple):
    scratch: list[Scratch]
    before: list[Fill]
    scatters: list[Scatter]
    after: list[Fill]


def _scatter(read: Read, array: str, value: Value) -> Scatter:
    masked = spread(only_where(read.term.conditions, value), read.term.shape)
    return Scatter(array, masked.node, read.indices, by_rows=read.by_rows)


def accumulate(table: Table, reads: Sequence[Read], deterministic: bool) -> Accumulation:
    if not reads or (table.stored == "f32" and not deterministic):
        return Accumulation(
            [], [Fill(*table)], [_scatter(x, table.array, x.term.unmasked) for x in reads], []
        )
    sizes = tuple(f"{table.array}_size{axis}" for axis in range(table.rank))
    sums = Scratch(f"{table.array}_sums", "i64" if deterministic else "f32", sizes)
    clear, finish = Fill(sums.array, sums.stored, table.rank), Fill(*table, source=sums)
    if not deterministic:
        return Accumulation(
            [sums], [clear], [_scatter(x, sums.array, x.term.unmasked) for x in reads], [finish]
        )

    # Integers add up to the same bits in any order. A first pass finds the exponent that scales them.
    largest = Scratch(f"{table.array}_exponent", "i32", ())
    exponent = lookup(largest.array, "i32", ())
    places = cast(EXPONENT_BIAS + FRACTION_BITS - exponent, "f32")
    scatters = []
    for read in reads:
        value = read.term.unmasked
        search = _scatter(read, largest.array, _exponent(value))
        fixed = cast(functions.nearest(value * functions.exp2(places)), "i64")
        scatters += [
            replace(search, indices=(), kind="max", by_rows=False),
            _scatter(read, sums.array, fixed),
        ]
    factor = where(exponent == NOT_FINITE, constant(math.nan), functions.exp2(-places))
    before = [clear, Fill(largest.array, "i32", 0)]
    return Accumulation([sums, largest], before, scatters, [replace(finish, factor=factor.node)])


def _exponent(value: Value) -> Value:
    size = abs(value)
    biased = functions.maximum(functions.ceil(functions.log2(size)) + EXPONENT_BIAS, LEAST_EXPONENT)
    return cast(where(size < math.inf, biased, NOT_FINITE), "i32")
