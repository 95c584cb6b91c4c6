"""The gradient of a pool of keys that lists name. As a table's is, it is added up where each row was read."""

from __future__ import annotations

from collections.abc import Iterable

from attnc.errors import ArgumentError

from ..graph import KEYS, QUERIES, Node
from ..lang.matrices import MIXED_MULTIPLE
from ..lang.value import Value, constant, make
from .sweep import Read
from .terms import Term

COMPUTES_ON_KEYS = (
    "this program computes on the rows of listed keys, and so has no gradients; only multiply by k and v, or "
    f"by their columns from a multiple of {MIXED_MULTIPLE}, and do the rest to the cache before the call"
)


def check_plain_keys(nodes: Iterable[Node]) -> None:
    """What is computed from a key goes to an array first, and a pool's row has no one position for that."""
    for node in nodes:
        if KEYS in node.shape and QUERIES not in node.shape:
            is_read = node.op == "operand" or (node.op == "slice" and node.args[0].op == "operand")
            if not is_read and any(each.columns > 1 for each in (node, *node.args)):
                raise ArgumentError(COMPUTES_ON_KEYS)


def read_of_pool(array: str, gradient: Node, is_second: bool | None) -> Read:
    """`is_second` is None if there is only one pool."""
    page, slot, pool = (make(f"key_{name}", (), "i32", (1, KEYS)) for name in ("page", "slot", "pool"))
    conditions = () if is_second is None else (((pool != 0).node, is_second),)
    indices = page.node, slot.node, constant(0).node
    return Read(array, Term(Value(gradient), gradient.shape, conditions), indices, by_rows=True)
