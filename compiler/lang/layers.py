"""What NumPy and PyTorch build from reductions and products, for programs: norms, softmaxes and einsum."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from attnc.errors import shown

from . import functions as f
from . import matrices
from .lines import trace_error
from .protocols import call
from .value import Value

RMS_EPSILON = 2.0**-23  # PyTorch's default for FP32


def transpose(x: Any, *axes: Any) -> Value:
    """Two axes are exchanged, as in PyTorch."""
    if axes and (any(type(axis) is not int for axis in axes) or sorted(axis % 2 for axis in axes) != [0, 1]):
        raise trace_error(f"a matrix has no axes {shown(axes)} to exchange", "write x.T")
    return matrices.transpose(x)


def size(x: Any) -> Callable[..., Any]:
    return lambda dim=None: matrices.shape(x) if dim is None else matrices.shape(x)[dim]


def softmax(x: Any, dim: Any = -1, dtype: Any = None, *, _stacklevel: int = 0) -> Value:
    def normalized(value: Value, over: str) -> Value:
        is_weights = over == "key" and value.node.columns == 1
        return matrices.softmax(value) if is_weights else f.exp(value - matrices.log_sum_exp(value, over))

    return _keeping_shape(normalized, x, dim)


def log_softmax(x: Any, dim: Any = -1, dtype: Any = None, *, _stacklevel: int = 0) -> Value:
    return _keeping_shape(lambda value, over: value - matrices.log_sum_exp(value, over), x, dim)


def _keeping_shape(function: Callable[[Value, str], Value], x: Any, dim: Any) -> Value:
    result = matrices.reduction(function, x, dim)
    return Value(result.node, getattr(x, "transposed", False) is True)


def norm(x: Any, p: Any = None, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
    power, axis = options.get("ord", p), options.get("axis", dim)
    if power not in (None, "fro", 1, 2, float("inf")):
        raise trace_error(f"a norm of order {shown(power)} is not built in", "write (abs(x) ** p).sum(-1)")
    if power in (1, float("inf")):
        return call("sum" if power == 1 else "amax", abs(x), axis)
    return f.sqrt(call("sum", x * x, axis))


def normalize(x: Any, p: Any = 2, dim: Any = 1, eps: float = 1e-12, out: None = None) -> Any:
    return x / f.maximum(norm(x, p, dim), eps)


def _over_columns(x: Any, shape: Any) -> None:
    if list(shape) != [matrices.shape(x)[-1]]:
        raise trace_error(f"{x!r} cannot be normalized over {shown(shape)}", "give [x.shape[-1]]")


def rms_norm(x: Any, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Any:
    _over_columns(x, normalized_shape)
    scaled = x * f.rsqrt((x * x).mean(-1) + (RMS_EPSILON if eps is None else eps))
    return scaled if weight is None else scaled * weight


def layer_norm(x: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    scaled = rms_norm(x - x.mean(-1), normalized_shape, weight, eps)
    return scaled if bias is None else scaled + bias


def einsum(equation: str, *operands: Any) -> Value:
    """A product of two matrices, either of which may be transposed."""
    matrices_given = (
        operands[0] if len(operands) == 1 and isinstance(operands[0], (tuple, list)) else operands
    )
    inputs, _, kept = equation.replace(" ", "").replace("...", "").partition("->")
    left, _, right = inputs.partition(",")
    summed = set(left) & set(right)
    is_product = len(matrices_given) == len(set(left)) == len(set(right)) == len(left) == len(right) == 2
    if not (is_product and len(summed) == 1 and sorted(kept) == sorted(set(left) ^ set(right))):
        raise trace_error(
            f"einsum got {shown(equation)}, which is no product of two matrices",
            'a program sees one head of one sequence: write "qd,kd->qk" or "qk,kd->qd"',
        )
    sides = sorted(zip((left, right), matrices_given), key=lambda side: kept[0] not in side[0])
    a, b = (x if axes[place] in summed else transpose(x) for (axes, x), place in zip(sides, (1, 0)))
    return matrices.product(a, b)
