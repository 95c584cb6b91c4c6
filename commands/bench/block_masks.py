"""The masks of the cases that are run from a prebuilt BlockMask."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

BLOCK, SHARE = 128, 0.1
GRID, NEIGHBOURS = 128, 13
VARIANTS = ("blocks", "neighbourhood")


def _blocks(tokens: int) -> np.ndarray:
    count = -(-tokens // BLOCK)
    return (np.random.default_rng(0).random((count, count)) < SHARE) | np.eye(count, dtype=bool)


def mask_of(variant: str, tokens: int, put: Callable[..., Any]) -> Callable[..., Any]:
    if variant == "blocks":
        blocks = put(_blocks(tokens))
        return lambda b, h, q_idx, kv_idx: blocks[q_idx // BLOCK, kv_idx // BLOCK]
    reach, rows = NEIGHBOURS // 2, -(-tokens // GRID)

    def is_near(query: Any, key: Any, size: int) -> Any:
        """At an edge the square moves inward, so every query has as many neighbours."""
        return abs(query.clip(reach, size - 1 - reach) - key) <= reach

    return lambda b, h, q_idx, kv_idx: (
        is_near(q_idx // GRID, kv_idx // GRID, rows) & is_near(q_idx % GRID, kv_idx % GRID, GRID)
    )


def visible_pairs(variant: str, tokens: int) -> int:
    """`tokens` is whole blocks, and whole rows of the grid."""
    return int(_blocks(tokens).sum()) * BLOCK**2 if variant == "blocks" else tokens * NEIGHBOURS**2
