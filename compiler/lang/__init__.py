"""The tracing language: Python functions become the graphs of `compiler/graph.py`."""

from math import inf

from .functions import (
    ceil,
    clamp,
    cos,
    exp,
    exp2,
    floor,
    kv_len,
    kv_offset,
    log,
    log2,
    maximum,
    minimum,
    q_len,
    q_offset,
    relu,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    tanh,
)
from .operands import softmax
from .tables import table
from .tracing import program
from .value import where

__all__ = [
    "ceil",
    "clamp",
    "cos",
    "exp",
    "exp2",
    "floor",
    "inf",
    "kv_len",
    "kv_offset",
    "log",
    "log2",
    "maximum",
    "minimum",
    "program",
    "q_len",
    "q_offset",
    "relu",
    "rsqrt",
    "sigmoid",
    "sin",
    "softmax",
    "sqrt",
    "table",
    "tanh",
    "where",
]
