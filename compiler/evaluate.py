"""Evaluates a graph's masks and indices with NumPy, to check a call. It computes no attention."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .graph import Node, in_order

_DTYPES = {"bool": np.bool_, "i32": np.int32, "i64": np.int64, "f32": np.float32}
_MATRIX_OPS = ("operand", "row", "contract", "softmax", "lse", "mix", "reduce")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{op: getattr(np, op) for op in ("add", "mod", "abs", "exp", "exp2", "log", "log2", "tanh", "sqrt")},
    **{op: getattr(np, op) for op in ("sin", "cos", "floor", "ceil", "where", "pow")},
    **{op: getattr(np, f"bitwise_{op}") for op in ("and", "or", "xor", "not")},
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "floordiv": np.floor_divide,
    "min": np.minimum,
    "max": np.maximum,
    "neg": np.negative,
    "round": np.rint,
    "eq": np.equal,
    "ne": np.not_equal,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    **dict.fromkeys(("cast", "detach"), lambda x: x),
}


class Evaluation:
    """The values of nodes at some positions. A node that depends on Q, K or V has the value None."""

    def __init__(self, positions: Mapping[str, Any], read: Callable[[str], Any]) -> None:
        """`positions` has broadcastable arrays for `batch`, `query` and the graph's other leaves."""
        self._positions, self._read = positions, read
        self._values: dict[Node, Any] = {}

    def __getitem__(self, root: Node) -> Any:
        if root not in self._values:
            with np.errstate(all="ignore"):
                for node in in_order(root):
                    if node not in self._values:
                        value = self._compute(node, [self._values[arg] for arg in node.args])
                        self._values[node] = (
                            None if value is None else np.asarray(value).astype(_DTYPES[node.dtype])
                        )
        return self._values[root]

    def _compute(self, node: Node, args: list[Any]) -> Any:
        if node.op in _MATRIX_OPS or any(arg is None for arg in args):
            return None
        if node.op == "constant":
            return node.attrs["value"]
        if node.op == "lookup":
            array = self._read(node.attrs["array"])
            if array.size == 0:
                return 0
            wrapped = [np.where(i < 0, i + size, i) for i, size in zip(args, array.shape, strict=False)]
            return array[tuple(np.clip(i, 0, size - 1) for i, size in zip(wrapped, array.shape, strict=True))]
        return _FUNCTIONS[node.op](*args) if args else self._positions[node.op]

    def where_needed(self, roots: Sequence[Node], wanted: Node) -> Any:
        """Return the positions at which `wanted` can affect `roots`, which a guard or a mask may limit."""
        needed: dict[Node, Any] = dict.fromkeys(roots, np.True_)
        for node in reversed(list(in_order(*roots))):
            if node is wanted:
                break
            for index, arg in enumerate(node.args):
                needed[arg] = needed.get(arg, np.False_) | (
                    needed[node] & self._lets_through(node, index, wanted)
                )
        return needed[wanted]

    def _lets_through(self, node: Node, index: int, wanted: Node) -> Any:
        if node.op == "where" and index > 0:
            guard, passes = node.args[0], index == 1
        elif node.op in ("and", "or") and node.dtype == "bool":
            guard, passes = node.args[1 - index], node.op == "and"
        else:
            return np.True_
        # A guard that rests on the doubtful value cannot vouch for it.
        if self[guard] is None or any(part is wanted for part in in_order(guard)):
            return np.True_
        return self[guard] == passes
