"""Arrays with a row for each token, as a program's values. Dequantizing is ordinary mathematics."""

from __future__ import annotations

from typing import Any

from attnc.dtypes import LARGEST_QUANTIZED, NIBBLE_FACTOR

from ..graph import QUERIES
from .value import Value, apply, lookup, make


def operand(array: str, rows: int, columns: int, stored: str, block: int | None = None, **more: Any) -> Value:
    """With a `block`, each of the array's elements fills that many of the `columns`."""
    return make("operand", (), "f32", (rows, columns), array=array, stored=stored, block=block, **more)


def dequantized(value: Value) -> Value:
    """An e4m3 array of a latent attention has a scale for each head."""
    attrs = value.node.attrs
    if attrs["stored"] != "e4m3":
        return value
    is_query = value.node.shape[0] == QUERIES
    head = make("head", (), "i32", (QUERIES, 1)) if is_query else make("kv_head", (), "i32")
    return apply("mul", value, lookup(f"{attrs['array']}_scale", "f32", (head,)))


def scale_of_each_query() -> Value:
    """One for each of q's rows, at the same place in an array of its own."""
    batch, start, offset = (make(name, (), "i32") for name in ("batch", "query_start", "q_offset"))
    query, head = (make(name, (), "i32", (QUERIES, 1)) for name in ("query", "head"))
    return lookup("q_scale", "f32", (batch, apply("add", apply("sub", query, offset), start), head))


def scale_of(array: str, rows: int) -> Value:
    """One for each sequence and head. That of queries may be given by either kind of head."""
    heads = [
        make("kv_head", (), "i32"),
        *([make("head", (), "i32", (QUERIES, 1))] if rows == QUERIES else []),
    ]
    return lookup(f"{array}_scale", "f32", (make("batch", (), "i32"), *heads))


def quantized_operand(
    array: str, rows: int, columns: int, stored: str, block: int | None = None, interleaved: bool = False
) -> Value:
    """Its values, times the e4m3 scale of each `block` of columns, times its own scale if it has one."""
    value = operand(array, rows, columns, stored)
    if block:
        scales = operand(f"{array}_block_scale", rows, columns, "e4m3", block, interleaved=interleaved)
        value = apply("mul", value, apply("mul", scales, NIBBLE_FACTOR))
        return apply("mul", value, apply("mul", scale_of(array, rows), 1 / NIBBLE_FACTOR))
    return apply("mul", value, scale_of(array, rows)) if stored in LARGEST_QUANTIZED else value
