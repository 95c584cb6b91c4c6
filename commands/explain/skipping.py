"""What a mask's map would hold, and which line of the mask keeps tiles from being skipped."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from attnc.compiler.evaluate import Evaluation
from attnc.compiler.graph import KEYS, Node, Problem, in_order
from attnc.compiler.lang.opacity import is_marked, obstacle
from attnc.dialects.tile_map import CELL, IS_USED
from attnc.errors import ArgumentError
from attnc.kernels import tile_map
from attnc.runtime.formulas import evaluator
from attnc.runtime.signature import Number

MOST_PAIRS = 2**30


def mapped_mask(problem: Problem) -> Node | None:
    return next(filter(is_marked, problem.nodes), None) if problem.maps_tiles else None


def map_names(problem: Problem, q_len: int, kv_len: int) -> dict[str, int]:
    """Return what a call of one sequence binds for its map."""
    names = {"batch": 1, "max_kv_len": kv_len, **dict.fromkeys(("tokens", "total_q", "max_q_len"), q_len)}
    for each in tile_map.declarations(mapped_mask(problem), problem.q_heads, bool(problem.queries.starts)):
        if isinstance(each, Number):
            (names[each.name],) = evaluator(each.value)(names)
    return names


def map_of(problem: Problem, q_len: int, kv_len: int, head: int, read: Callable[[str], Any]) -> np.ndarray:
    """Return one head's map, as the kernel would fill it."""
    mask, rows = mapped_mask(problem), []
    if mask is None or not map_names(problem, q_len, kv_len)[IS_USED]:
        return np.zeros((1, 1, 1, 1), np.uint8)
    if q_len * kv_len > MOST_PAIRS:
        raise ArgumentError(
            f"this mask is run on every pair, and at most {MOST_PAIRS} are; give shorter lengths"
        )
    facts = {"batch": 0, "head": head, "kv_head": head * problem.kv_heads // problem.q_heads, "scale": 1.0}
    facts |= {"q_len": q_len, "kv_len": kv_len, "q_offset": kv_len - q_len, "kv_offset": 0}
    keys = np.minimum(np.arange(kv_len + -kv_len % CELL), kv_len - 1)
    for first in range(0, q_len, CELL):
        queries = np.arange(first, min(first + CELL, q_len))[:, None] + kv_len - q_len
        visible = Evaluation({**facts, "query": queries, "key": keys}, read)[mask]
        cells = visible.reshape(len(queries), -1, CELL)
        rows.append(cells.any((0, 2)).astype(np.uint8) + cells.all((0, 2)))
    return np.array(rows)[None, None]


def culprit(mask: Node) -> Node:
    """Return the operation most likely to be why a tile is visited for nothing."""
    reads = (node for node in in_order(mask) if node.op == "lookup" and KEYS in node.shape)
    return obstacle(mask) or next(reads, mask)
