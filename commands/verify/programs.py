"""Programs to check, and their reference: the same Python, run on float64 NumPy arrays for one head."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from attnc import table
from attnc.lang import concat, exp, inf, relu, rsqrt, sigmoid, tanh, where
from attnc.lang import softmax as exact_softmax

from .arithmetic import E4M3, NumpyArithmetic
from .tape import Taped

Function = Callable[..., Any]
PERIOD = 37  # the tables' rows, which positions wrap around


def softmax(scores: Any, sink: Any = None) -> Any:
    """The baseline of FP8 MMAs rounds each row's weights to e4m3, with the largest as 1."""
    weights = exact_softmax(scores, sink=sink)
    if not (isinstance(scores, _Rounding) and scores.rounds_weights):
        return weights
    largest = np.asarray(weights).max(-1, keepdims=True, initial=1e-300)
    return (NumpyArithmetic().rounded(np.asarray(weights) / largest, E4M3) * largest).view(type(scores))


def _scores(q: Any, k: Any, at: Any) -> Any:
    return where(at.visible, at.score((q @ k.T) * at.scale), -inf)


def _kept(weights: Any, at: Any) -> Any:
    """The reference must be shown where dropout applies. attnc finds that itself."""
    return weights * at.dropout_factors if hasattr(at, "dropout_factors") else weights


def _weights(q: Any, k: Any, at: Any) -> Any:
    return _kept(softmax(_scores(q, k, at), sink=at.sink), at)


def _normalized(x: Any) -> Any:
    return x * rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def _halves(x: Any) -> tuple[Any, Any]:
    return x[:, : x.shape[-1] // 2], x[:, x.shape[-1] // 2 :]


def _rotated(x: Any, positions: Any, t: Any) -> Any:
    (first, second), cos, sin = _halves(x), t.cos[positions % PERIOD], t.sin[positions % PERIOD]
    return concat([first * cos - second * sin, second * cos + first * sin])


def _differential(q: Any, k: Any, v: Any, at: Any, t: Any) -> Any:
    first, second = (_weights(*pair, at) for pair in zip(_halves(q), _halves(k)))
    return first @ v - t.strength[at.head] * (second @ v)


def _subtracted(q: Any, k: Any, v: Any, at: Any, t: Any) -> Any:
    first, second = (_weights(*pair, at) for pair in zip(_halves(q), _halves(k)))
    return _normalized((first - 0.5 * second) @ v) * t.gain


def _linear(q: Any, k: Any, v: Any, at: Any, t: Any) -> Any:
    weights = where(at.visible, at.score((relu(q) + 0.1) @ (relu(k) + 0.1).T) ** 2, 0.0)
    return _kept(weights / (weights.sum(-1, keepdims=True) + 1.0), at) @ v


def _cosine(q: Any, k: Any, v: Any, at: Any, t: Any) -> Any:
    q_norm, k_norm = (rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) for x in (q, k))
    scores = at.score((q @ k.T) * at.scale * q_norm * k_norm.T)
    return _kept(softmax(where(at.visible, scores, -inf), sink=at.sink), at) @ v


def _highest(x: Any, least: float = -inf) -> Any:
    """NumPy has no maximum of no keys."""
    return x.max(-1, keepdims=True, **({"initial": least} if isinstance(x, np.ndarray) else {}))


def _largest(q: Any, k: Any, v: Any, at: Any, t: Any) -> Any:
    scores = _scores(q, k, at)
    return _kept(softmax(scores, sink=at.sink), at) @ v, _highest(scores)


def _statistics(q: Any, k: Any, v: Any, at: Any, t: Any) -> Any:
    weights = _weights(q, k, at)
    distance = (weights * abs(at.query - at.key)).sum(-1, keepdims=True)
    count = where(at.visible, 1.0 + 0 * at.key, 0.0).sum(-1, keepdims=True) + 0 * distance
    return distance, _highest(weights, 0.0), count


def _two_values(q: Any, k: Any, v: Any, at: Any, t: Any) -> Any:
    weights = _weights(q, k, at)
    return concat([weights @ v, tanh(weights @ k)]), (weights @ v).sum(-1, keepdims=True)


def _swapped(q: Any, k: Any, v: Any, at: Any, t: Any) -> Any:
    first, second = _halves(_weights(q, k, at) @ v)
    return concat([second, first * sigmoid(second)])


def _dropped(q: Any, k: Any, v: Any, at: Any, t: Any) -> Any:
    return where((at.query % 5 * 2 + at.key % 5 * 3) % 5 != 0, _weights(q, k, at) / 0.8, 0.0) @ v


# Each has one softmax and one output, and its results over parts of the keys can be merged.
MERGEABLE: dict[str, Function] = {
    "scaled": lambda q, k, v, at, t: (
        _kept(softmax(where(at.visible, at.score((q * at.scale) @ k.T), -inf), at.sink), at) @ v
    ),
    "rotated": lambda q, k, v, at, t: _weights(_rotated(_normalized(q), at.query, t), k, at) @ v,
    "rotated keys": lambda q, k, v, at, t: _weights(q, _rotated(_normalized(k), at.key, t), at) @ v,
    "gated": lambda q, k, v, at, t: (_weights(q, k, at) @ v) * sigmoid(t.gates[at.head, at.query % PERIOD]),
    "exponential values": lambda q, k, v, at, t: _weights(q, k, at) @ exp(v * 0.5),
    "table of values": lambda q, k, v, at, t: _weights(q, k, at) @ (v + t.gates[at.kv_head, at.key % PERIOD]),
    "cosine": _cosine,
    "dropped": _dropped,
}
PROGRAMS: dict[str, Function] = {
    **MERGEABLE,
    "differential": _differential,
    "subtracted": _subtracted,
    "linear": _linear,
    "largest": _largest,
    "statistics": _statistics,
    "two values": _two_values,
    "swapped": _swapped,
    "residual": lambda q, k, v, at, t: _weights(q, k, at) @ k + _normalized(q),
}
_TABLES = {
    **dict.fromkeys(("rotated", "rotated keys"), ("cos", "sin")),
    **dict.fromkeys(("gated", "table of values"), ("gates",)),
    "differential": ("strength",),
    "subtracted": ("gain",),
}
# These compute an operand of their scores, which is then rounded.
ROUND_SCORES = {"rotated", "rotated keys"}
# These cut a depth in two, so it must be a multiple of 16.
HALVE_DEPTHS = {"rotated", "rotated keys", "differential", "subtracted", "swapped"}


class _Rows:
    """A table for the reference. A program's positions are a column or a row, which its rows replace."""

    def __init__(self, array: Any) -> None:
        self._array = array if isinstance(array, Taped) else array.astype(np.float64)

    def __getitem__(self, index: Any) -> Any:
        found = self._array[index]
        return found.reshape(-1, found.shape[-1]) if found.ndim == 3 else found


class _Rounding(np.ndarray):
    """An array whose products round their operands, as the tensor cores do."""

    dtype_of_products: str
    rounds_weights: bool
    spared: tuple[np.ndarray, ...]  # and their slices, which a kernel multiplies as they are stored

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        result = super().__array_function__(function, types, args, kwargs)
        return result.view(type(self)) if isinstance(result, np.ndarray) else result

    def __matmul__(self, other: Any) -> Any:
        left, right = (
            x
            if any(np.may_share_memory(x, each) for each in self.spared)
            else NumpyArithmetic().rounded(x, self.dtype_of_products)
            for x in map(np.asarray, (self, other))
        )
        return (left @ right).view(type(self))

    def __rmatmul__(self, other: Any) -> Any:
        return np.asarray(other).view(type(self)) @ self


@dataclass(frozen=True)
class ProgramTwins:
    """A function of (q, k, v, at, t), as those of PROGRAMS are, and the tables that it finds in `t`."""

    function: Function
    tables: dict[str, np.ndarray]

    @staticmethod
    def drawn(name: str, heads: int, depth: int, v_depth: int, random: np.random.Generator) -> ProgramTwins:
        angles = random.uniform(0, 6, (PERIOD, depth // 2))
        tables: dict[str, np.ndarray] = {
            "cos": np.cos(angles).astype(np.float32),
            "sin": np.sin(angles).astype(np.float32),
            "gates": random.standard_normal((heads, PERIOD, v_depth)).astype(np.float16),
            "strength": random.uniform(0.2, 0.8, heads).astype(np.float32),
            "gain": random.uniform(0.5, 1.5, v_depth).astype(np.float32),
        }
        return ProgramTwins(PROGRAMS[name], {key: tables[key] for key in _TABLES.get(name, ())})

    def build(self, put: Function) -> Function:
        """`put` moves an array to the place of the inputs."""
        tables = SimpleNamespace(**{key: table(put(array)) for key, array in self.tables.items()})
        return lambda q, k, v, at: self.function(q, k, v, at, tables)

    def reading(self, tables: dict[str, Any]) -> Function:
        """Return `plain`, with other arrays for the tables."""
        return replace(self, tables=tables).plain

    def plain(self, q: Any, k: Any, v: Any, at: Any, dtype: str | None) -> tuple[Any, ...]:
        """With a `dtype`, products round their operands to it."""
        if dtype is not None and isinstance(q, Taped):
            rounding = partial(NumpyArithmetic().rounded, dtype=dtype)
            q, k, v = (Taped(x.value, (x, rounding), products=rounding) for x in (q, k, v))
        elif dtype is not None:
            kind = type(
                "Rounding",
                (_Rounding,),
                {
                    "dtype_of_products": "float16" if dtype == E4M3 else dtype,
                    "rounds_weights": dtype == E4M3,
                    "spared": (q, k, v) if at.spares_inputs else (),
                },
            )
            q, k, v = (x.view(kind) for x in (q, k, v))
        tables = {key: array if array.ndim == 1 else _Rows(array) for key, array in self.tables.items()}
        results = self.function(q, k, v, at, SimpleNamespace(**tables))
        return results if isinstance(results, tuple) else (results,)
