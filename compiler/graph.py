"""A traced program: whole-sequence mathematics as a graph, with no MLIR in sight.

A node's shape is (rows, columns). An extent is 1, QUERIES, KEYS or a depth. Extents of 1 broadcast.

| op | args | attrs | dtype, shape |
|---|---|---|---|
| constant | | value | any scalar dtype, (1, 1) |
| scale | | | f32, (1, 1) |
| batch, kv_head, q_len, kv_len, q_offset, kv_offset | | | i32, (1, 1) |
| head, query | | | i32, (QUERIES, 1); `query` is q_offset + i |
| key | | | i32, (1, KEYS); kv_offset + j |
| operand | | array, start, depth, stored | the MMA's dtype, (QUERIES or KEYS, width) |
| lookup | one i32 or i64 index per axis | array, stored | the scalar dtype that holds `stored` |
| contract | (QUERIES, d) and (KEYS, d) operands | | f32, (QUERIES, KEYS) |
| mix | f32 weights and a (KEYS, d) operand | | f32, (QUERIES, d) |
| softmax | f32 scores, and optionally an f32 sink logit | | f32, (QUERIES, KEYS) |
| cast, where, and the sets below | of one dtype, `where`'s condition aside | | by broadcasting |

An operand is the columns from `start` of an array that is `depth` wide and holds `stored` values. With the
attrs `scales` and `block`, each `block` columns of a row are multiplied by one entry of the array `scales`.
A lookup wraps negative indices as Python does, then clamps them to the array.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

QUERIES = -1
KEYS = -2

SCALAR_DTYPES = ("bool", "i32", "i64", "f32")
STORED_DTYPES = ("bool", "i8", "u8", "i16", "i32", "i64", "e4m3", "f16", "bf16", "f32", "f64")

# `floordiv` and `mod` round as Python does. Integer division by zero gives an unspecified value.
NUMERIC_OPS = frozenset({"add", "sub", "mul", "floordiv", "mod", "min", "max", "neg", "abs"})
FLOAT_OPS = frozenset(
    {
        "div",
        "pow",
        "exp",
        "exp2",
        "log",
        "log2",
        "tanh",
        "sqrt",
        "rsqrt",
        "sin",
        "cos",
        "floor",
        "ceil",
        "round",
    }
)
BIT_OPS = frozenset({"and", "or", "xor", "not"})  # on bool or integers
SHIFT_OPS = frozenset({"shl", "shr"})  # counts past the width shift every bit out
COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})


@dataclass(frozen=True, eq=False)
class Node:
    op: str
    args: tuple[Node, ...]
    dtype: str
    shape: tuple[int, int]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    line: tuple[str, int] = ("", 0)  # the Python file and line that made it


def in_order(root: Node) -> Iterator[Node]:
    """Yield every node under `root` once, arguments first."""
    done: set[Node] = set()
    stack = [root]
    while stack:
        node = stack[-1]
        waiting = [arg for arg in node.args if arg not in done]
        if waiting:
            stack.extend(reversed(waiting))
        elif stack.pop() not in done:
            done.add(node)
            yield node


def fingerprint(root: Node) -> str:
    """Return text that differs whenever the mathematics does."""
    numbers: dict[Node, int] = {}
    lines = []
    for node in in_order(root):
        numbers[node] = len(numbers)
        args = [numbers[arg] for arg in node.args]
        lines.append(f"{node.op} {args} {node.dtype} {node.shape} {sorted(node.attrs.items())}")
    return "\n".join(lines)


@dataclass(frozen=True)
class Problem:
    """Everything that is compiled into one entry, the target and the schedule aside."""

    output: Node
    q_heads: int
    kv_heads: int
    out_dtype: str
    ragged_queries: bool = False
    ragged_keys: bool = False
    page_size: int | None = None
    positive_scale: bool = True  # lets the row maximum be taken before scaling
    batch_invariant: bool = False


@dataclass(frozen=True)
class MergeProblem:
    """Everything that is compiled into a kernel that merges results over disjoint sets of keys."""

    depth: int
    dtype: str
    out_dtype: str
    sinks: bool
