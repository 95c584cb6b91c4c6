"""Dropout, as ordinary mathematics on a traced graph.

Whether a weight is kept is a hash of the seed and of its position, so it is the same in any tiling and in the
backward pass. A pair costs seven integer instructions: the rest is shared by a query, a key or a sequence.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from .graph import Node, in_order
from .lang.lines import trace_error
from .lang.tracing import Position, Trace
from .lang.value import Value, constant, constant_of, lookup, make, where


def _signed(bits: int, width: int) -> int:
    return bits - (bits >> (width - 1) << width)


def _folded(x: Any, shift: int, width: int = 32) -> Any:
    """Mix the high bits into the low ones. The mask makes the shift a logical one."""
    return x ^ ((x >> shift) & ((1 << (width - shift)) - 1))


def _scrambled(x: Any) -> Any:
    """SplitMix64's step."""
    x = _folded(x + _signed(0x9E3779B97F4A7C15, 64), 30, 64) * _signed(0xBF58476D1CE4E5B9, 64)
    return _folded(_folded(x, 27, 64) * _signed(0x94D049BB133111EB, 64), 31, 64)


def is_kept(p: Any, seed: Any, offset: Any, batch: Any, head: Any, query: Any, key: Any) -> Any:
    """Take traced values or PyTorch tensors. The seed and the offset have 64 bits, and positions 32."""
    state = _scrambled(_scrambled(_scrambled(seed) + offset) + batch)
    # The golden ratio keeps the rows of up to 256 heads millions apart.
    row = (query + head * _signed(0x9E3779B9, 32)) * _signed(0xC2B2AE35, 32) + state.int()
    column = key * 0x27D4EB2F + (state >> 32).int()
    bits = (_folded(row, 16) ^ _folded(column, 16)) * _signed(0x85EBCA6B, 32)
    return _folded(bits, 15) * _signed(0xC2B2AE3D, 32) >= ((p * 2.0**24).int() - 2**23) * 2**8


def with_dropout(trace: Trace) -> Trace:
    """Drop the weights of each product with values. Softmaxes, and so the LSE, are left as they are."""
    at, p = Position(None, None, False), make("dropout_p", (), "f32")
    seed = [lookup("dropout_seed", "i64", (constant(word),)) for word in (0, 1)]
    kept = where(is_kept(p, seed[0], seed[1], at.batch, at.head, at.query, at.key), 1.0, 0.0)
    gain = where(p < 1.0, 1.0 / (1.0 - p), 0.0)  # after the sum, where it cannot overflow FP16
    new: dict[Node, Node] = {}
    for node in in_order(*trace.outputs):
        args = tuple(new[arg] for arg in node.args)
        if node.op == "mix" and args[0].op != "constant":
            new[node] = (Value(replace(node, args=(_times(args[0], kept), args[1]))) * gain).node
        else:
            new[node] = node if args == node.args else replace(node, args=args)
    if all(new[output] is output for output in trace.outputs):
        remedy = "drop dropout_p; it applies to the weights in weights @ v"
        raise trace_error("the program multiplies no weights by values", remedy, trace.outputs[0].line)
    return replace(trace, outputs=tuple(new[output] for output in trace.outputs))


def _times(weights: Node, kept: Value) -> Node:
    """A softmax takes only one factor, and a mask is known by being outermost."""
    args = list(weights.args)
    if weights.op == "mul" and (inner := [arg.op == "softmax" for arg in args]).count(True) == 1:
        number = inner.index(False)
    elif weights.op == "where" and 0 in (constants := [constant_of(Value(arg)) for arg in args[1:]]):
        number = 2 - constants.index(0)
    else:
        product: Value = Value(weights) * kept
        return product.node
    args[number] = _times(args[number], kept)
    return replace(weights, args=tuple(args), shape=kept.node.shape)
