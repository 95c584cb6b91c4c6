"""A traced program: whole-sequence mathematics as a graph, with no MLIR in sight.

`dialects/axes.py` explains a node's shape, whose axes are named.

| op | args | attrs | dtype, shape |
|---|---|---|---|
| constant | | value | any scalar dtype, (1, 1) |
| scale, dropout_p | | | f32, (1, 1) |
| batch, kv_head, q_len, kv_len, q_offset, kv_offset | | | i32, (1, 1) |
| head, query | | | i32, (QUERIES, 1); `query` is q_offset + i |
| key | | | i32, (1, KEYS); kv_offset + j |
| in_second_list | | | bool, (QUERIES, KEYS): the pair is met through the second of two lists |
| key_pool, key_page, key_slot | | | i32, (1, KEYS): where a listed key's row lies. For scatters |
| operand | | array, stored, block, interleaved | f32, (QUERIES or KEYS, n): a row for each token |
| vector | | array, heads_first, optional, part | f32, (QUERIES, 1) or (1, KEYS): an array with no columns |
| lookup | an integer for each axis | array, stored | the scalar dtype that holds `stored` |
| row | an integer for each axis but the last | array, stored | the same, with columns |
| slice | one with columns | start | its dtype |
| concat | some with columns, of one dtype and the same rows | | their dtype |
| broadcast | one | | its dtype, and a larger shape |
| contract | (QUERIES, n) and (KEYS, n) | rounded | f32, (QUERIES, KEYS) |
| mix | (QUERIES, KEYS) and (KEYS or QUERIES, n) | rounded | f32, (QUERIES or KEYS, n) |
| reduce | one of f32 | kind: sum or max; over: an axis, or column | f32, without that axis |
| softmax | f32 scores, and optionally an f32 sink logit | | f32, (QUERIES, KEYS) |
| lse | a softmax | | f32, (QUERIES, 1): the log of its denominator |
| detach | one of f32 | | the same, but no gradient flows through it |
| cast, where, and the sets below | of one dtype, `where`'s condition aside | | by broadcasting |

An operand with a `block` holds scales, each of which fills that many columns. A product
rounds both its arguments to the type `rounded`. A lookup wraps negative indices as Python does, then clamps
them.

A softmax is used only by `lse`, and as the first argument of a mix or of a sum over keys, alone or times a
factor. Nothing else that has the key axis depends on a reduction over it, so one pass over the keys is
enough.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from attnc.dialects.axes import KEYS as KEYS
from attnc.dialects.axes import QUERIES as QUERIES
from attnc.dialects.axes import columns_of
from attnc.runtime.signature import Axis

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

    @property
    def columns(self) -> int:
        return columns_of(self.shape)


def in_order(*roots: Node, stop: Callable[[Node], bool] | None = None) -> Iterator[Node]:
    """Yield every node under `roots` once, arguments first. It looks under none where `stop` holds."""
    done: set[Node] = set()
    stack = list(reversed(roots))
    while stack:
        node = stack[-1]
        waiting = [] if stop and stop(node) else [arg for arg in node.args if arg not in done]
        if waiting:
            stack.extend(reversed(waiting))
        elif stack.pop() not in done:
            done.add(node)
            yield node


def rebuilt(root: Node, change: Callable[[Node], Node], stop: Callable[[Node], bool]) -> Node:
    """Apply `change` from the leaves up, to each node with its new arguments. Those at `stop` are kept."""
    new: dict[Node, Node] = {}
    for node in in_order(root, stop=stop):
        new[node] = node if stop(node) else change(replace(node, args=tuple(new[arg] for arg in node.args)))
    return new[root]


def without_repeats(roots: Sequence[Node]) -> list[Node]:
    """Return the same values, with one node for all that compute the same."""
    new: dict[Node, Node] = {}
    distinct: dict[Hashable, Node] = {}
    for node in in_order(*roots):
        args = tuple(new[arg] for arg in node.args)
        structure = node.op, node.dtype, node.shape, repr(sorted(node.attrs.items())), args
        if structure not in distinct:
            distinct[structure] = replace(node, args=args)
        new[node] = distinct[structure]
    return [new[root] for root in roots]


def attached(roots: Sequence[Node]) -> list[Node]:
    """Leave out each `detach`, which means something only to differentiation."""
    new: dict[Node, Node] = {}
    for node in in_order(*roots):
        args = tuple(new[arg] for arg in node.args)
        new[node] = (
            args[0] if node.op == "detach" else node if args == node.args else replace(node, args=args)
        )
    return [new[root] for root in roots]


def fingerprint(*roots: Node) -> str:
    """Return text that differs whenever the mathematics does, and not with what it computes twice."""
    numbers: dict[Node, int] = {}
    lines: dict[str, int] = {}
    for node in in_order(*roots):
        line = f"{node.op} {[numbers[arg] for arg in node.args]} {node.dtype} {node.shape}"
        numbers[node] = lines.setdefault(f"{line} {sorted(node.attrs.items())}", len(lines))
    return "\n".join([*lines, str([numbers[root] for root in roots])])


def unsliced(node: Node) -> tuple[Node, int]:
    """Return what `node` is some columns of, and the first of them."""
    return (node.args[0], node.attrs["start"]) if node.op == "slice" else (node, 0)


@dataclass(frozen=True)
class Output:
    """An array that a program writes, [batch, tokens, heads, columns]."""

    array: str
    value: Node
    stored: str
    heads_first: bool = False  # it is [batch, heads, tokens]
    padding: float = 0.0  # for rows past a sequence's length
    # If the value is linear in a softmax's one mix: where a call may ask for each split's value, maximum and
    # sum.
    partials: tuple[str, ...] = ()
    start: int = 0  # the array's column for the value's first
    optional: bool = False  # a call may leave the array out
    adds: bool = False  # the value is a mix over the resident axis, and each work item adds its share


@dataclass(frozen=True)
class Scatter:
    """Combines each element of `value` into array[indices], in any order."""

    array: str
    value: Node
    indices: tuple[Node, ...]
    kind: str = "sum"  # or "max"
    by_rows: bool = False  # the value's column is one more index


@dataclass(frozen=True)
class Problem:
    """Everything that is compiled into one entry, the target and the schedule aside."""

    outputs: tuple[Output, ...]
    queries: Axis
    keys: Axis
    resident: str = "query"  # the axis of the outputs' rows. The other is streamed
    positive_scale: bool = True  # lets the row maximum be taken before scaling
    batch_invariant: bool | str = False  # or "tokens"
    most_queries: int | None = None  # of a sequence. Only the choice of a schedule reads it
    maps_tiles: bool = True  # if a node is marked for that, and no axis has lists
    scatters: tuple[Scatter, ...] = ()
    # With keys resident: the parts that a group's heads are cut into. Each has work items of its own, and an
    # index of its own after the head's in the outputs.
    group_parts: int = 1

    @property
    def roots(self) -> list[Node]:
        scattered = (node for each in self.scatters for node in (each.value, *each.indices))
        return [*(output.value for output in self.outputs), *scattered]

    @property
    def nodes(self) -> list[Node]:
        return list(in_order(*self.roots))

    @property
    def q_heads(self) -> int:
        return self.queries.heads

    @property
    def kv_heads(self) -> int:
        return self.keys.heads

    @property
    def page_size(self) -> int | None:
        return self.keys.page_size


@dataclass(frozen=True)
class MergeProblem:
    """Everything that is compiled into a kernel that merges results over disjoint sets of keys."""

    depth: int
    dtype: str
    out_dtype: str
    sinks: bool
