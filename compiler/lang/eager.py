"""The language's functions on real numbers, NumPy arrays and PyTorch tensors, in their own precision."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any


def _together(*things: Any) -> tuple[Any, list[Any]]:
    """Return the module that computes on `things`, and them as it takes them."""
    torch = sys.modules.get("torch")
    tensors = [thing for thing in things if torch is not None and isinstance(thing, torch.Tensor)]
    if torch is None or not tensors:
        import numpy as np

        return np, list(things)
    precise = any(tensor.dtype == torch.float64 for tensor in tensors)

    def as_tensor(thing: Any) -> Any:
        dtype = torch.float64 if precise and isinstance(thing, float) else None
        return torch.as_tensor(thing, dtype=dtype, device=tensors[0].device)

    return torch, [thing if isinstance(thing, torch.Tensor) else as_tensor(thing) for thing in things]


def _on_floats(name: str) -> Callable[[Any], Any]:
    def function(x: Any) -> Any:
        module, (array,) = _together(x)
        return getattr(module, name)(array * 1.0)

    return function


def _rounding(name: str) -> Callable[[Any], Any]:
    def function(x: Any) -> Any:
        is_float = isinstance(x, float) or "float" in str(getattr(x, "dtype", ""))
        return _on_floats(name)(x) if is_float else x

    return function


exp, exp2, log, log2 = _on_floats("exp"), _on_floats("exp2"), _on_floats("log"), _on_floats("log2")
tanh, sin, cos, sqrt = _on_floats("tanh"), _on_floats("sin"), _on_floats("cos"), _on_floats("sqrt")
floor, ceil = _rounding("floor"), _rounding("ceil")


def where(condition: Any, chosen: Any, other: Any) -> Any:
    module, (condition, chosen, other) = _together(condition, chosen, other)
    return module.where(condition != 0, chosen, other)[()]


def minimum(a: Any, b: Any) -> Any:
    module, arrays = _together(a, b)
    return module.minimum(*arrays)


def maximum(a: Any, b: Any) -> Any:
    module, arrays = _together(a, b)
    return module.maximum(*arrays)


def clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    raised = x if min is None else maximum(x, min)
    return raised if max is None else minimum(raised, max)


def relu(x: Any) -> Any:
    return maximum(x, 0)


def rsqrt(x: Any) -> Any:
    return 1 / sqrt(x)


def sigmoid(x: Any) -> Any:
    small = exp(-abs(x * 1.0))  # which cannot overflow
    return where(x >= 0, 1.0, small) / (1 + small)


def concat(parts: Sequence[Any], axis: int = -1) -> Any:
    module, arrays = _together(*parts)
    return module.concatenate(arrays, axis)


def softmax(scores: Any, sink: Any = None) -> Any:
    """Normalize the last axis. As in a kernel, a row with nothing visible gives zeros."""
    module, (scores, sink) = _together(scores, -math.inf if sink is None else sink)
    if not scores.shape[-1]:
        return scores
    largest = maximum(module.amax(scores, -1)[..., None], sink)
    largest = where(largest == -math.inf, 0.0, largest)
    weights = exp(scores - largest)
    total = weights.sum(-1)[..., None] + exp(sink - largest)
    return weights / where(total == 0, 1.0, total)
