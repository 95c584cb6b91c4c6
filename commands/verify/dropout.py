"""Dropout's factors, in unsigned arithmetic. A run is repeated from its seed, so these must never change."""

from __future__ import annotations

from typing import Any

import numpy as np


def _splitmix(x: int) -> int:
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def dropout_factors(p: float, seed: Any, batch: int, heads: Any, queries: Any, keys: Any) -> np.ndarray:
    """Return 0 or 1 / (1 - p) at each position. The last three are NumPy arrays that broadcast."""
    first, offset = seed.tolist()
    high, low = divmod(_splitmix(_splitmix(_splitmix(first) + offset) + batch), 2**32)
    heads, queries, keys = (np.asarray(each).astype(np.uint32) for each in (heads, queries, keys))
    rows, columns = (queries + heads * 0x9E3779B9) * 0xC2B2AE35 + low, keys * 0x27D4EB2F + high
    bits = (rows ^ rows >> 16 ^ columns ^ columns >> 16) * 0x85EBCA6B
    uniform = ((bits ^ bits >> 15) * 0xC2B2AE3D + 2**31) >> 8
    return np.where(uniform >= int(np.float32(p) * 2**24), 1 / (1 - p) if p < 1 else 0.0, 0.0)
