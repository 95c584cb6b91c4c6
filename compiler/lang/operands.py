"""Arrays with a row for each token, as a program's values. Dequantizing is ordinary mathematics."""

from __future__ import annotations

from ..graph import QUERIES
from .value import Value, apply, lookup, make


def operand(array: str, rows: int, columns: int, stored: str, block: int | None = None) -> Value:
    """With a `block`, each of the array's elements fills that many of the `columns`."""
    return make("operand", (), "f32", (rows, columns), array=array, stored=stored, block=block)


def dequantized(value: Value) -> Value:
    """An e4m3 array has a scale for each head."""
    attrs = value.node.attrs
    if attrs["stored"] != "e4m3":
        return value
    is_query = value.node.shape[0] == QUERIES
    head = make("head", (), "i32", (QUERIES, 1)) if is_query else make("kv_head", (), "i32")
    return apply("mul", value, lookup(f"{attrs['array']}_scale", "f32", (head,)))
