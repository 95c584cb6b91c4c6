"""Which masks interval arithmetic cannot class well, so that their tiles are worth a map.

Only speed depends on the answer.
"""

from __future__ import annotations

from dataclasses import replace

from attnc.dialects.tile_map import CELL, MARK

from ..graph import COMPARISONS, KEYS, QUERIES, Node, in_order

PAIRS = (QUERIES, KEYS)
MOST_BOUNDED = 200  # operations. Bounds on many more would take too long to compile
MOST_READS_BY_KEY = 2  # each costs a launch, and the bounds of several seldom describe a tile
_MONOTONIC = frozenset({"add", "sub", "mul", "min", "max", "neg", "abs", "where", "cast", *COMPARISONS})
_LOGICAL = frozenset({"and", "or", "xor", "not"})


def _is_bounded(node: Node) -> bool:
    """Whether bounds on its arguments give close bounds on it."""
    if node.op in ("floordiv", "shr"):
        return node.dtype != "f32" and node.args[1].shape == (1, 1)
    return node.dtype != "f32" and (node.op in _MONOTONIC or (node.op in _LOGICAL and node.dtype == "bool"))


def _reads_by_cells(node: Node) -> bool:
    def is_coarse(index: Node) -> bool:
        divisor = index.args[1].attrs.get("value") if index.op == "floordiv" else None
        return index.shape == (1, 1) or bool(
            divisor and divisor % CELL == 0 and index.args[0].op in ("query", "key")
        )

    return node.op == "lookup" and all(map(is_coarse, node.args))


def obstacle(mask: Node) -> Node | None:
    """Return the first operation that hides which tiles are empty or full, if there is one.

    What depends on only the query, or only the key, has its least and greatest value found for each tile.
    That is enough to compare it, as documents' ids are compared, but not to compute with it.
    """
    hidden: dict[Node, Node] = {}  # for what lies along one axis, the first such operation in it
    compared: set[Node] = set()
    nodes = list(in_order(mask))
    if mask.shape == PAIRS and sum(bool(node.args) for node in nodes) > MOST_BOUNDED:
        return mask
    for node in nodes:
        causes = [hidden[arg] for arg in node.args if arg in hidden]
        if node.shape != PAIRS:
            if node.shape != (1, 1) and node.args and (causes or not _is_bounded(node)):
                hidden[node] = causes[0] if causes else node
        elif node.args and not (_is_bounded(node) or _reads_by_cells(node)):
            return node
        else:
            by_key = [arg for arg in node.args if arg in hidden and KEYS in arg.shape]
            compared.update(by_key)
            is_compared = node.op in COMPARISONS or node.dtype == "bool"
            is_read = all(hidden[arg].op == "lookup" for arg in by_key)
            if by_key and not (is_compared and is_read and len(compared) <= MOST_READS_BY_KEY):
                return hidden[by_key[0]]
    return None


def marked(mask: Node) -> Node:
    return replace(mask, attrs={**mask.attrs, MARK: True}) if obstacle(mask) else mask


def is_marked(node: Node) -> bool:
    return bool(node.attrs.get(MARK))


def depends_on(mask: Node, *positions: str) -> bool:
    return any(node.op in positions for node in in_order(mask))
