"""Whether a program's masks keep the keys that lie long before a query, as a causal mask does, or a window.

Only speed depends on the answer, and in doubt it is no.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from attnc.compiler.graph import KEYS, Node

# How a value grows with the key's position, and with the sequence's length. None if it is not linear in them.
Slopes = tuple[int, int] | None
_Sum = tuple[int, int, int] | None  # so many times the key's position and the query's, and a constant

_LEAVES = {"key": (1, 0), "query": (0, 1), "q_offset": (0, 1), "kv_len": (0, 1)}
_TRUE_IF_FIRST_IS_LESS = {"lt": True, "le": True, "gt": False, "ge": False}


def sees_old_keys(nodes: Iterable[Node]) -> bool:
    """`nodes` come after their arguments."""
    slopes: dict[Node, Slopes] = {}
    keeps: dict[Node, bool] = {}
    for node in nodes:
        slopes[node] = _slopes(node, [slopes[arg] for arg in node.args])
        if node.shape[1] != KEYS:
            keeps[node] = node.op == "constant" and bool(node.attrs["value"])
        elif node.op in ("and", "or"):
            keeps[node] = (all if node.op == "and" else any)(keeps[arg] for arg in node.args)
        elif node.op in _TRUE_IF_FIRST_IS_LESS:
            less, more = (slopes[arg] for arg in node.args[:: 1 if _TRUE_IF_FIRST_IS_LESS[node.op] else -1])
            keeps[node] = _difference(less, more) == (1, -1)
        else:
            keeps[node] = False
        if is_mask(node) and not (keeps[node.args[0]] and node.args[2].op == "constant"):
            return False
    return True


def is_mask(node: Node) -> bool:
    is_choice = node.op == "where" and node.dtype == "f32" and node.args[0].shape[1] == KEYS
    return is_choice and any(arg.op == "constant" for arg in node.args[1:])


def _slopes(node: Node, args: list[Slopes]) -> Slopes:
    if node.op == "sub":
        return _difference(*args)
    if node.op == "add":
        return _difference(args[0], _difference((0, 0), args[1]))
    return _LEAVES.get(node.op, (0, 0)) if all(arg == (0, 0) for arg in args) else None


def _difference(first: Slopes, second: Slopes) -> Slopes:
    return first and second and (first[0] - second[0], first[1] - second[1])


def window_keys(nodes: Iterable[Node]) -> int | None:
    """Return how far before its query a key may lie, if a mask limits that by a constant."""
    sums: dict[Node, _Sum] = {}
    reaches: dict[Node, float] = {}
    least = math.inf
    for node in nodes:
        sums[node], reaches[node] = _sum(node, [sums[arg] for arg in node.args]), math.inf
        if node.op in ("and", "or"):
            reaches[node] = (min if node.op == "and" else max)(reaches[arg] for arg in node.args)
        elif node.op in _TRUE_IF_FIRST_IS_LESS:
            less, more = (sums[arg] for arg in node.args[:: 1 if _TRUE_IF_FIRST_IS_LESS[node.op] else -1])
            if less and more and (more[0] - less[0], more[1] - less[1]) == (1, -1):
                reaches[node] = max(1, more[2] - less[2])
        elif is_mask(node) and node.args[2].op == "constant" and node.args[2].attrs["value"] == -math.inf:
            least = min(least, reaches[node.args[0]])
    return None if least == math.inf else int(least)


def _sum(node: Node, args: list[_Sum]) -> _Sum:
    if node.op in ("add", "sub") and args[0] and args[1]:
        key, query, number = (a + b if node.op == "add" else a - b for a, b in zip(args[0], args[1]))
        return key, query, number
    if node.op == "constant" and node.dtype in ("i32", "i64"):
        return 0, 0, int(node.attrs["value"])
    return {"key": (1, 0, 0), "query": (0, 1, 0)}.get(node.op)
