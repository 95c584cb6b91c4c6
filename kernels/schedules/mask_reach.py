"""Whether a program's masks keep the keys that lie long before a query, as a causal mask does.

Only speed depends on the answer, and in doubt it is no.
"""

from __future__ import annotations

from collections.abc import Iterable

from attnc.compiler.graph import KEYS, Node

# How a value grows with the key's position, and with the sequence's length. None if it is not linear in them.
Slopes = tuple[int, int] | None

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
        if _is_mask(node) and not (keeps[node.args[0]] and node.args[2].op == "constant"):
            return False
    return True


def _is_mask(node: Node) -> bool:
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
