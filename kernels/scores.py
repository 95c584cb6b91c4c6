"""Built-in score functions. Each returns a function `score(s, b, h, q_idx, kv_idx)` of the scaled score."""

from __future__ import annotations

from functools import lru_cache
from numbers import Real
from typing import Any

from attnc.compiler.lang import kv_offset, q_offset, tanh, where
from attnc.compiler.lang.tables import broadcasting, per_sequence
from attnc.compiler.lang.tracing import Function, factory, self_contained
from attnc.errors import ArgumentError, shown

__all__ = ["alibi", "bias", "relative", "softcap"]

_LARGEST_CAP = 1e37  # so that the cap and its reciprocal are both normal numbers in FP32


@factory("attnc.scores.softcap(cap)")
def softcap(cap: float) -> Function:
    """Replace s with `cap * tanh(s / cap)`."""
    if not isinstance(cap, Real) or not 1 / _LARGEST_CAP <= cap <= _LARGEST_CAP:
        raise ArgumentError(
            f"softcap's cap is {shown(cap)}; give a number from {1 / _LARGEST_CAP:g} to {_LARGEST_CAP:g}, "
            "or no score function for none"
        )
    return _softcap(float(cap))


@lru_cache(maxsize=256)
def _softcap(cap: float) -> Function:
    return self_contained(lambda s, b, h, q_idx, kv_idx: tanh(s * (1 / cap)) * cap)


@factory("attnc.scores.alibi(slopes)")
def alibi(slopes: Any) -> Function:
    """Subtract `slopes[h] * |q_idx - kv_idx|`. `slopes` is `[heads]` or `[batch, heads]`."""
    slope = per_sequence("alibi's slopes", slopes, axes=("heads",))
    return lambda s, b, h, q_idx, kv_idx: s - slope(b, h) * abs(q_idx - kv_idx)


@factory("attnc.scores.bias(tensor)")
def bias(tensor: Any) -> Function:
    """Add `tensor`: `[queries, keys]`, `[batch, queries, keys]` or `[batch, heads, queries, keys]`.

    Rows and columns count from each sequence's first query and key. Axes of size 1 broadcast.
    """
    table = broadcasting(tensor)
    if table.ndim not in (2, 3, 4):
        raise ArgumentError(f"bias's tensor has {table.ndim} axes; give [(batch, (heads,)) queries, keys]")

    def score(s: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return s + table[(*(b, h)[: table.ndim - 2], q_idx - q_offset(), kv_idx - kv_offset())]

    return score


@factory("attnc.scores.relative(table)")
def relative(table: Any) -> Function:
    """Add `table[..., h, q_idx - kv_idx]` for distances from 0 to the table's extent, and nothing for others.

    `table` is `[heads, extent]`, `[queries, heads, extent]` or `[batch, queries, heads, extent]`.
    """
    logits = broadcasting(table)
    if logits.ndim not in (2, 3, 4):
        raise ArgumentError(
            f"relative's table has {logits.ndim} axes; give [((batch,) queries,) heads, extent]"
        )

    def score(s: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        distance = q_idx - kv_idx
        logit = logits[(b, q_idx - q_offset(), h, distance)[-logits.ndim :]]
        return s + where((distance >= 0) & (distance < logits.shape[-1]), logit, 0.0)

    return score
