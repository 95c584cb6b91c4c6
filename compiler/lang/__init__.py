"""The tracing language: Python functions become the graphs of `compiler/graph.py`."""

from collections.abc import Callable, Sequence
from functools import wraps
from math import inf
from typing import Any

from . import eager, frameworks, functions, matrices, value  # noqa: F401 (frameworks adds the operators' meanings)
from .functions import kv_len, kv_offset, q_len, q_offset
from .protocols import Traced
from .rows import over_rows
from .sources import current_recording
from .tables import real_arrays, table
from .tracing import program


def _traced_or_real(traced: Callable[..., Any], takes_rows: bool = True) -> Callable[..., Any]:
    real, symbolic = getattr(eager, traced.__name__), over_rows(traced) if takes_rows else traced

    @wraps(traced)
    def function(*args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values())
        if current_recording() is not None or any(isinstance(thing, Traced) for thing in given):
            return symbolic(*args, **kwargs)
        arrays = real_arrays(given)
        return real(*arrays[: len(args)], **dict(zip(kwargs, arrays[len(args) :], strict=True)))

    return function


ceil = _traced_or_real(functions.ceil)
clamp = _traced_or_real(functions.clamp)
cos = _traced_or_real(functions.cos)
exp = _traced_or_real(functions.exp)
exp2 = _traced_or_real(functions.exp2)
floor = _traced_or_real(functions.floor)
log = _traced_or_real(functions.log)
log2 = _traced_or_real(functions.log2)
maximum = _traced_or_real(functions.maximum)
minimum = _traced_or_real(functions.minimum)
relu = _traced_or_real(functions.relu)
rsqrt = _traced_or_real(functions.rsqrt)
sigmoid = _traced_or_real(functions.sigmoid)
sin = _traced_or_real(functions.sin)
sqrt = _traced_or_real(functions.sqrt)
tanh = _traced_or_real(functions.tanh)
softmax = _traced_or_real(matrices.softmax, takes_rows=False)
where = _traced_or_real(value.where)


def concat(parts: Sequence[Any], axis: int = -1) -> Any:
    """Put `parts` side by side, as the columns of one matrix."""
    return (eager if current_recording() is None else matrices).concat(parts, axis)


__all__ = [
    "ceil",
    "clamp",
    "concat",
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
