"""Masks and score functions to check, each with a plain NumPy twin for the reference."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from attnc import lang, masks, scores, table

Function = Callable[..., Any]


@dataclass(frozen=True)
class Twins:
    """`build(put)` makes attnc's function, where `put` moves a NumPy array to the place of the inputs."""

    build: Callable[[Function], Function]
    plain: Function
    tables: dict[str, np.ndarray] = field(default_factory=dict)  # those of floats, which have gradients
    write: Function | None = None  # makes `plain` of them

    def reading(self, tables: dict[str, Any]) -> Function:
        """Return `plain`, with other arrays for the tables."""
        return self.write(**tables) if self.write else self.plain


@dataclass(frozen=True)
class Extents:
    """What a variant's arrays must cover."""

    q_lens: np.ndarray
    kv_lens: np.ndarray
    heads: int
    random: np.random.Generator
    q_offset: Any = None  # as the call gives them
    kv_offset: Any = None

    @property
    def batch(self) -> int:
        return len(self.q_lens)

    @property
    def queries(self) -> int:
        return int(self.q_lens.max(initial=1))

    @property
    def keys(self) -> int:
        return int(self.kv_lens.max(initial=1))

    @property
    def first_queries(self) -> np.ndarray:
        return np.broadcast_to(
            self.kv_lens - self.q_lens if self.q_offset is None else self.q_offset, self.batch
        )

    @property
    def first_keys(self) -> np.ndarray:
        return np.broadcast_to(0 if self.kv_offset is None else self.kv_offset, self.batch)

    @property
    def positions(self) -> int:
        return int(
            np.maximum(self.first_queries + self.q_lens, self.first_keys + self.kv_lens).max(initial=1)
        )

    def row(self, b: Any, q_idx: Any) -> Any:
        return q_idx - self.first_queries[b]

    def column(self, b: Any, kv_idx: Any) -> Any:
        return kv_idx - self.first_keys[b]

    def normal(self, *shape: int) -> np.ndarray:
        return self.random.standard_normal(shape, np.float32)


def built_in(function: Function, plain: Function) -> Twins:
    return Twins(lambda put: function, plain)


def user_function(write: Function, *arrays: np.ndarray) -> Twins:
    """`write(*arrays)` returns the function. attnc's copy gets the arrays as tables."""
    return Twins(lambda put: write(*(table(put(array)) for array in arrays)), write(*arrays))


def learned(build: Function, write: Function, **tables: np.ndarray) -> Twins:
    """`build` and `write` take the tables, and return attnc's function and the plain one."""
    return Twins(lambda put: build(*(table(put(x)) for x in tables.values())), write(**tables), tables, write)


def additive(bias: np.ndarray) -> Twins:
    """Add a [queries, keys] array. The queries' offset must be 0."""
    return learned(scores.bias, lambda bias: lambda s, b, h, i, j: s + bias[i, j], bias=bias)


def window(left: int | None, right: int | None) -> Twins:
    behind, ahead = (np.inf if reach is None else reach for reach in (left, right))
    return built_in(
        masks.sliding_window(left, right), lambda b, h, i, j: (i - j <= behind) & (j - i <= ahead)
    )


def documents(ids: np.ndarray) -> Twins:
    return Twins(lambda put: masks.document(put(ids)), lambda b, h, i, j: ids[b, i] == ids[b, j])


def _random_ids(at: Extents) -> np.ndarray:
    return np.cumsum(at.random.random((at.batch, at.positions)) < 1 / 90, axis=1, dtype=np.int32)


def _prefix_lm(at: Extents) -> Twins:
    lengths = (at.first_keys + at.kv_lens - at.random.integers(0, at.q_lens // 2 + 1)).astype(np.int32)
    return Twins(lambda put: masks.prefix_lm(put(lengths)), lambda b, h, i, j: (j < lengths[b]) | (j <= i))


def _tree(at: Extents) -> Twins:
    is_ancestor = np.tile(np.eye(at.queries, dtype=bool), (at.batch, 1, 1))
    for sequence in is_ancestor:
        for node in range(1, at.queries):
            sequence[node] |= sequence[at.random.integers(node)]
    bits = (is_ancestor.astype(np.int64) << np.arange(at.queries)).sum(-1)

    def plain(b: Any, h: Any, i: Any, j: Any) -> Any:
        node = at.row(b, j)
        return (node < 0) | (node < at.q_lens[b]) & is_ancestor[b, at.row(b, i), node.clip(0, at.queries - 1)]

    return Twins(lambda put: masks.tree(put(bits)), plain)


def _chunked_causal(at: Extents) -> Twins:
    mask = masks.all_of(masks.chunked(96), masks.causal())
    return built_in(mask, lambda b, h, i, j: (j >= i - i % 96) & (j <= i))


def _window_and_first_keys(at: Extents) -> Twins:
    mask = masks.any_of(masks.sliding_window(70), lambda b, h, q_idx, kv_idx: kv_idx < 4)
    return built_in(mask, lambda b, h, i, j: (j < 4) | ((j >= i - 70) & (j <= i)))


def _user_documents(at: Extents) -> Twins:
    return user_function(lambda ids: lambda b, h, i, j: (j <= i) & (ids[b, i] == ids[b, j]), _random_ids(at))


def _user_blocks(at: Extents) -> Twins:
    keep = at.random.random((at.heads, at.positions // 48 + 1, at.positions // 48 + 1)) < 0.6
    return user_function(lambda keep: lambda b, h, i, j: keep[h, i // 48, j // 48], keep)


def _user_local_indices(at: Extents) -> Twins:
    def mask(b: Any, h: Any, i: Any, j: Any) -> Any:
        return j - lang.kv_offset() < lang.kv_len() - (lang.q_len() - (i - lang.q_offset())) // 2

    return built_in(
        mask, lambda b, h, i, j: at.column(b, j) < at.kv_lens[b] - (at.q_lens[b] - at.row(b, i)) // 2
    )


def _alibi(at: Extents) -> Twins:
    slopes = np.exp2(-2 - 6 * np.arange(at.heads, dtype=np.float32) / at.heads)
    return learned(
        scores.alibi, lambda slopes: lambda s, b, h, i, j: s - slopes[h] * np.abs(i - j), slopes=slopes
    )


def _bias(at: Extents) -> Twins:
    def write(bias: Any) -> Function:
        return lambda s, b, h, i, j: s + bias[b, h, at.row(b, i), at.column(b, j)]

    return learned(scores.bias, write, bias=at.normal(at.batch, at.heads, at.queries, at.keys))


def _relative(at: Extents) -> Twins:
    def write(logits: Any) -> Function:
        return lambda s, b, h, i, j: (
            s + np.where((j <= i) & (i - j < 50), logits[h, np.clip(i - j, 0, 49)], 0)
        )

    return learned(scores.relative, write, logits=2 * at.normal(at.heads, 50))


def _user_temperature(at: Extents) -> Twins:
    def write(temperatures: Any, per_key: Any) -> Function:
        return lambda s, b, h, i, j: s * temperatures[b, h] + per_key[j]

    temperatures, per_key = 1 + at.normal(at.batch, at.heads) / 4, at.normal(at.positions).astype(np.float16)
    return learned(write, write, temperatures=temperatures, per_key=per_key)


def _ufuncs(s: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
    return np.where(j % 2 == 0, np.maximum(s, -0.5), 2 * np.tanh(s)) - np.log(1.0 + np.abs(i - j)) / 2


def _as_is(function: Function) -> Callable[[Extents], Twins]:
    return lambda at: built_in(function, function)


MASKS: dict[str, Callable[[Extents], Twins]] = {
    "causal": lambda at: built_in(masks.causal(), lambda b, h, i, j: j <= i),
    "window": lambda at: window(100, 0),
    "two-sided-window": lambda at: window(17, 40),
    "open-ended-window": lambda at: window(30, None),
    "chunked": lambda at: built_in(masks.chunked(80), lambda b, h, i, j: j - j % 80 == i - i % 80),
    "prefix-lm": _prefix_lm,
    "document": lambda at: documents(_random_ids(at)),
    "tree": _tree,
    "all-of": _chunked_causal,
    "any-of": _window_and_first_keys,
    "user-dilated": _as_is(lambda b, h, i, j: ((i - j) % 3 == 0) & (abs(i - j) < 150)),
    "user-per-head": _as_is(lambda b, h, i, j: (j <= i - 3 * b) & (j > i - 40 - 70 * (h % 3))),
    "user-documents": _user_documents,
    "user-blocks": _user_blocks,
    "user-stripes": _as_is(lambda b, h, i, j: ((i ^ j) & 256 == 0) & (j % 512 < 450)),
    "user-local-indices": _user_local_indices,
}
SCORES: dict[str, Callable[[Extents], Twins]] = {
    # The cap is low enough to bend normal scores: leaving it out must fail.
    "softcap": lambda at: built_in(scores.softcap(1.5), lambda s, b, h, i, j: 1.5 * np.tanh(s / 1.5)),
    "alibi": _alibi,
    "bias": _bias,
    "relative": _relative,
    "user-temperature": _user_temperature,
    "user-ufuncs": _as_is(_ufuncs),
}

# These index an array by q_idx, which is negative when queries outnumber keys.
NEED_A_KEY_PER_QUERY = frozenset({"document", "tree", "user-documents", "user-blocks"})
INDEX_BY_POSITION = NEED_A_KEY_PER_QUERY | {"user-temperature"}
MOST_TREE_QUERIES = 64
