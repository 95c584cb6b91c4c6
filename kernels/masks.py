"""Built-in masks. Each returns a function `mask(b, h, q_idx, kv_idx)` that is True for visible keys."""

from __future__ import annotations

from functools import lru_cache, reduce
from numbers import Integral
from operator import and_, or_
from typing import Any

from attnc.compiler.lang import maximum, q_len, q_offset
from attnc.compiler.lang.tables import per_sequence
from attnc.compiler.lang.tracing import Function, factory, is_self_contained, refuse_factory, self_contained
from attnc.errors import ArgumentError, shown

__all__ = ["all_of", "any_of", "causal", "chunked", "document", "prefix_lm", "sliding_window", "tree"]

# Positions are 32-bit, so a longer reach hides nothing and would only overflow.
_LONGEST_REACH = 2**30


@factory("attnc.masks.causal()")
def causal() -> Function:
    """Keep `kv_idx <= q_idx`."""
    return _window(None, 0)


@factory("attnc.masks.sliding_window(left)")
def sliding_window(left: int | None, right: int | None = 0) -> Function:
    """Keep `q_idx - left <= kv_idx <= q_idx + right`. None lifts that side's limit."""
    return _window(_reach("left", left), _reach("right", right))


def _reach(name: str, reach: Any) -> int | None:
    if reach is None:
        return None
    if not isinstance(reach, Integral) or int(reach) < 0:
        raise ArgumentError(
            f"sliding_window's {name} is {shown(reach)}; give an integer from 0, or None for no limit"
        )
    return int(reach) if int(reach) < _LONGEST_REACH else None


@lru_cache(maxsize=256)
def _window(left: int | None, right: int | None) -> Function:
    def mask(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        after_start = left is None or kv_idx >= q_idx - left
        before_end = right is None or kv_idx <= (q_idx + right if right else q_idx)
        return after_start & before_end

    return self_contained(mask)


@factory("attnc.masks.chunked(size)")
def chunked(size: int) -> Function:
    """Keep keys in the query's own chunk of `size` positions. Combine it with `causal` to hide later ones."""
    if not isinstance(size, Integral) or not 0 < int(size) < 2**63:
        raise ArgumentError(f"chunked's size is {shown(size)}; give an integer from 1 to 2**63 - 1")
    return _chunks(int(size))


@lru_cache(maxsize=256)
def _chunks(size: int) -> Function:
    return self_contained(lambda b, h, q_idx, kv_idx: q_idx // size == kv_idx // size)


@factory("attnc.masks.prefix_lm(lengths)")
def prefix_lm(lengths: Any) -> Function:
    """Keep each sequence's first `lengths` keys (a number, or `[batch]`), and later ones causally."""
    if isinstance(lengths, Integral):
        return lambda b, h, q_idx, kv_idx: (kv_idx < lengths) | (kv_idx <= q_idx)
    length = per_sequence("prefix_lm's lengths", lengths, axes=(), integers=True)
    return lambda b, h, q_idx, kv_idx: (kv_idx < length(b)) | (kv_idx <= q_idx)


@factory("attnc.masks.document(ids)")
def document(ids: Any) -> Function:
    """Keep keys whose id equals the query's. `ids` is `[positions]` or `[batch, positions]`."""
    id_at = per_sequence("document's ids", ids, axes=("positions",), integers=True)
    return lambda b, h, q_idx, kv_idx: id_at(b, q_idx) == id_at(b, kv_idx)


@factory("attnc.masks.tree(bits)")
def tree(bits: Any) -> Function:
    """Keep the keys before the queries, and query j's key where bit j of the query's entry is set.

    `bits` is `[queries]` or `[batch, queries]`: int32 for up to 32 queries, int64 for up to 64.
    """
    ancestors = per_sequence("tree's bits", bits, axes=("queries",), integers=True)

    def mask(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        node = kv_idx - q_offset()
        is_ancestor = (ancestors(b, q_idx - q_offset()) >> maximum(node, 0)) & 1 != 0
        return (node < 0) | ((node < q_len()) & is_ancestor)

    return mask


@factory("attnc.masks.all_of(*masks)")
def all_of(*masks: Function) -> Function:
    """Keep what every one of `masks` keeps."""
    return _combine("all_of", masks)


@factory("attnc.masks.any_of(*masks)")
def any_of(*masks: Function) -> Function:
    """Keep what at least one of `masks` keeps."""
    return _combine("any_of", masks)


def _combine(name: str, masks: tuple[Function, ...]) -> Function:
    for mask in masks:
        if not callable(mask):
            raise ArgumentError(f"{name} got {shown(mask)}; give mask functions, each as its own argument")
        refuse_factory(f"{name} got", mask)
    return (
        _fixed_combination(name, masks) if all(map(is_self_contained, masks)) else _combination(name, masks)
    )


def _combination(name: str, masks: tuple[Function, ...]) -> Function:
    join, identity = (and_, True) if name == "all_of" else (or_, False)
    return lambda b, h, q_idx, kv_idx: reduce(join, (mask(b, h, q_idx, kv_idx) for mask in masks), identity)


@lru_cache(maxsize=256)
def _fixed_combination(name: str, masks: tuple[Function, ...]) -> Function:
    return self_contained(_combination(name, masks))
