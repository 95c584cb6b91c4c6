"""Facts about the work item around a key loop."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from mlir import ir

from attnc.dialects import tile, warp
from attnc.dialects.control import ForLoop
from attnc.dialects.creation import before, in_step
from attnc.dialects.diagnostics import error_at
from attnc.dialects.layout import ceil_div
from attnc.dialects.steps import PLAN
from attnc.dialects.traversal import ancestors, ops_in, users
from attnc.dialects.types import i32
from attnc.dialects.values import Val

from ..registry import Kernel, Settings


def enclosing_work(op: ir.Operation) -> tile.Work:
    for outer in ancestors(op):
        if work := tile.Work.match(outer):
            return work
    raise error_at(op, "a key loop must be inside a tile.work")


@contextmanager
def planning(loop: ForLoop) -> Iterator[None]:
    """Insert planning code for `loop`, ahead of the loads that lead up to it: those may wait for a slot."""
    ops = ops_in(loop.op.block)
    loads = [place for place, op in enumerate(ops[: ops.index(loop.op)]) if tile.Load.match(op)]
    position = loads[-1] if loads else ops.index(loop.op)
    while position and _belongs_to_load(ops[position - 1]):
        position -= 1
    with before(ops[position]), in_step(PLAN):
        yield


def _belongs_to_load(op: ir.Operation) -> bool:
    feeds_loads = op.name == "arith.constant" and all(map(tile.Load.match, users(op.result)))
    return bool(feeds_loads or tile.Load.match(op) or any(map(tile.Load.defining, op.operands)))


def resident_tiles(work: tile.Work, tokens: Val) -> Val:
    if work.block is None:
        return tokens.ceil_div(work.tokens)
    return tokens // work.block * ceil_div(work.block, work.tokens) + (tokens % work.block).ceil_div(
        work.tokens
    )


def resident_tiles_formula(work: tile.Work, tokens: str) -> str:
    if work.block is None:
        return f"cdiv({tokens}, {work.tokens})"
    whole_blocks = f"{tokens} // {work.block} * {ceil_div(work.block, work.tokens)}"
    return f"({whole_blocks} + cdiv({tokens} % {work.block}, {work.tokens}))"


def most_items(kernel: Kernel, work: tile.Work) -> str:
    """A formula, in which a split item counts once."""
    axis = kernel.axis(work.resident)
    tokens, tiles = axis.capacity, resident_tiles_formula(work, axis.capacity)
    if not axis.get("starts"):
        return f"batch * {tiles} * {work.head_blocks}"
    whole = tiles if work.block else f"{tokens} // {work.tokens}"
    return f"min({tokens}, {whole} + batch) * {work.head_blocks}"


def streamed_capacity(kernel: Kernel, work: tile.Work) -> str:
    """A formula: the most tokens that an item streams."""
    axis = kernel.axis(work.streamed)
    return listed_capacity(axis) if axis.get("lists") else str(axis.capacity)


def listed_capacity(axis: Settings) -> str:
    entries = " + ".join(f"{array}_size3" for array in axis.lists["entries"])
    return f"(({entries}) * {axis.lists['block']})"


def streamed_tokens(kernel: Kernel, work: tile.Work, batch: Val) -> Val:
    """What each of a sequence's items is taken to stream, when the work is divided."""
    if kernel.axis(work.streamed).get("lists"):
        return tile.argument(streamed_capacity(kernel, work))
    return tile.sequence(batch, work.streamed)


def own_cluster(work: tile.Work) -> Val:
    return warp.special_register("ctaid.x") // work.ctas


def page_of(page_table: str, page_size: int, batch: Val, position: Val) -> tuple[Val, Val]:
    """Return the page that holds a sequence's token, and the token's place in it."""
    return tile.lookup(page_table, "i32", i32(), [batch, position // page_size]), position % page_size


def is_in_pool(array: str, page: Val) -> Val:
    """A page id outside the pool reads as zeros."""
    return (page >= 0) & (page < tile.argument(f"{array}_size0"))
