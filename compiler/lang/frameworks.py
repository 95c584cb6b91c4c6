"""NumPy's and PyTorch's names for the language's functions, and the methods of a tensor."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from attnc.dtypes import dtype_name

from . import functions as f
from . import layers, matrices, rows
from .lines import trace_error
from .protocols import ATTRIBUTES, FUNCTIONS
from .sources import SCALAR_OF_STORED, has_matrices
from .value import Value, apply, as_value, cast, where


def _logical(op: str) -> Callable[..., Value]:
    return lambda *args: apply(op, *(cast(arg, "bool") for arg in args))


def _with_alpha(op: str) -> Callable[..., Value]:
    return lambda a, b, alpha=1: apply(op, a, b if alpha == 1 else apply("mul", b, alpha))


def _scalar_dtype(like: Any, *choices: Any) -> str:
    """Return the type named by the first choice that is a dtype or a tensor, else that of `like`."""
    for choice in choices:
        if isinstance(choice, Value):
            return choice.node.dtype
        name = dtype_name(choice if isinstance(choice, type) else getattr(choice, "dtype", choice))
        if name in SCALAR_OF_STORED:
            return SCALAR_OF_STORED[name]
        if choice is not None and not name.startswith(("cpu", "cuda")):
            raise trace_error(f"cannot convert to {name}", "use a boolean, signed integer or float type")
    return as_value(like).node.dtype


def _convert(x: Any, *choices: Any, dtype: Any = None, **placement: Any) -> Value:
    return cast(x, _scalar_dtype(x, dtype, *choices))


def _filled(like: Any, fill_value: Any, dtype: Any = None, **placement: Any) -> Value:
    return cast(fill_value, _scalar_dtype(like, dtype))


def _clip(x: Any, a_min: Any = None, a_max: Any = None, min: Any = None, max: Any = None) -> Value:
    return f.clamp(x, min if a_min is None else a_min, max if a_max is None else a_max)


def _where(condition: Any, input: Any, other: Any) -> Value:
    return where(condition, input, other)


def _reduction(of_entries: Callable[..., Value], of_matrix: Callable[..., Value]) -> Callable[..., Any]:
    short = rows.reduction(of_entries)

    def reduced(x: Any, *args: Any, **kwargs: Any) -> Any:
        if has_matrices() and not matrices.is_short(x):
            return matrices.reduction(of_matrix, x, *args, **kwargs)
        return short(x, *args, **kwargs)

    return reduced


def _extreme(op: str, reduced: Callable[..., Any]) -> Callable[..., Any]:
    """`max` takes a second tensor in PyTorch, but a plain integer there is an axis, as in NumPy."""
    pairwise = rows.over_rows(partial(apply, op))

    def extreme(x: Any, *args: Any, **kwargs: Any) -> Any:
        if "other" in kwargs or (args and not isinstance(args[0], (int, tuple, type(None)))):
            return pairwise(x, *args, *kwargs.values())
        return reduced(x, *args, **kwargs)

    return extreme


def _product(a: Any, b: Any) -> Value:
    is_matrix = has_matrices() and (type(a) is Value or type(b) is Value)
    return matrices.product(a, b) if is_matrix else rows.dot(a, b)


def _subscript(thing: Any, index: Any) -> Any:
    return matrices.subscript(thing, index) if has_matrices() else rows.subscript(thing, index)


_EXTREMES = {
    "max": _reduction(partial(rows.fold, "max"), matrices.largest),
    "min": _reduction(partial(rows.fold, "min"), lambda x, over: -matrices.largest(-x, over)),
}
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": _with_alpha("add"),
    "sub subtract": _with_alpha("sub"),
    "mul multiply": partial(apply, "mul"),
    "div divide true_divide truediv": f.divide,
    "floor_divide floordiv": partial(apply, "floordiv"),
    "remainder mod": partial(apply, "mod"),
    "neg negative": partial(apply, "neg"),
    "abs absolute fabs": partial(apply, "abs"),
    "pos positive copy clone contiguous item": as_value,
    "detach": matrices.detach,
    "minimum fmin": f.minimum,
    "maximum fmax": f.maximum,
    "eq equal": partial(apply, "eq"),
    "ne not_equal": partial(apply, "ne"),
    "lt less": partial(apply, "lt"),
    "le less_equal": partial(apply, "le"),
    "gt greater": partial(apply, "gt"),
    "ge greater_equal": partial(apply, "ge"),
    "and bitwise_and": partial(apply, "and"),
    "or bitwise_or": partial(apply, "or"),
    "xor bitwise_xor": partial(apply, "xor"),
    "invert bitwise_not": partial(apply, "not"),
    "lshift left_shift bitwise_left_shift": partial(apply, "shl"),
    "rshift right_shift bitwise_right_shift": partial(apply, "shr"),
    **{f"logical_{op}": _logical(op) for op in ("and", "or", "xor", "not")},
    **{name: getattr(f, name) for name in ("exp", "exp2", "log", "log2", "sin", "cos", "tanh", "sqrt")},
    **{name: getattr(f, name) for name in ("rsqrt", "floor", "ceil", "trunc", "fmod", "sign", "erf")},
    **{name: getattr(f, name) for name in ("log1p", "expm1", "softplus", "logaddexp", "gelu")},
    "round rint": f.nearest,
    "pow power": f.power,
    "float_power": lambda a, b: f.power(cast(a, "f32"), b),
    "sigmoid expit": f.sigmoid,
    "relu": lambda x, inplace=False: f.relu(x),
    "elu": lambda x, alpha=1.0, inplace=False: where(x > 0, x, alpha * f.expm1(x)),
    "silu": lambda x, inplace=False: f.sigmoid(x) * x,
    "logsigmoid log_sigmoid": lambda x: -f.softplus(-as_value(x)),
    "square": lambda x: f.power(x, 2),
    "reciprocal": lambda x: 1.0 / as_value(x),
    "log10": lambda x: f.log2(x) * math.log10(2),
    "tan": lambda x: f.sin(x) / f.cos(x),
    "sinh": lambda x: 0.5 * (f.expm1(x) - f.expm1(-as_value(x))),
    "cosh": lambda x: 0.5 * (f.exp(x) + f.exp(-as_value(x))),
    "hypot": lambda a, b: f.sqrt(f.power(a, 2.0) + f.power(b, 2.0)),
    "isnan": lambda x: ~apply("eq", x, x),
    "isinf": lambda x: apply("abs", x) == math.inf,
    "isfinite": lambda x: apply("abs", x) < math.inf,
    "clamp clip": _clip,
    "clamp_min": lambda x, min: f.maximum(x, min),
    "clamp_max": lambda x, max: f.minimum(x, max),
    "where": _where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "to astype type type_as": _convert,
    "bool": lambda x: cast(x, "bool"),
    "int short": lambda x: cast(x, "i32"),
    "long": lambda x: cast(x, "i64"),
    "float double half bfloat16": lambda x: cast(x, "f32"),
    "full_like new_tensor": _filled,
    "zeros_like": lambda x, **options: _filled(x, 0, **options),
    "ones_like": lambda x, **options: _filled(x, 1, **options),
    "new_full": lambda x, size, fill_value, **options: _filled(x, fill_value, **options),
    "new_zeros": lambda x, size=(), **options: _filled(x, 0, **options),
    "new_ones": lambda x, size=(), **options: _filled(x, 1, **options),
}
_ON_WHOLE_ROWS: dict[str, Callable[..., Any]] = {
    "any": _reduction(rows.any_of, lambda x, over: matrices.largest(cast(x != 0, "f32"), over) > 0),
    "all": _reduction(rows.all_of, lambda x, over: ~(matrices.largest(cast(x == 0, "f32"), over) > 0)),
    "sum": _reduction(rows.total, matrices.total),
    "mean": _reduction(lambda entries: rows.total(entries) / len(entries), matrices.mean),
    "logsumexp": partial(matrices.reduction, matrices.log_sum_exp),
    **{f"a{op}": reduced for op, reduced in _EXTREMES.items()},
    **{op: _extreme(op, reduced) for op, reduced in _EXTREMES.items()},
    "concat concatenate cat": matrices.concat,
    **{name: getattr(layers, name) for name in ("softmax", "log_softmax", "einsum")},
    **{name: getattr(layers, name) for name in ("normalize", "rms_norm", "layer_norm")},
    "norm vector_norm": layers.norm,
    "t transpose swapaxes": layers.transpose,
    "dot vdot inner vecdot": rows.dot,
    "matmul": _product,
    "isin": rows.isin,
    "unsqueeze expand_dims": rows.unsqueeze,
    "squeeze": rows.squeeze,
    "getitem": _subscript,
}

FUNCTIONS.update(
    {name: rows.over_rows(function) for names, function in _ELEMENTWISE.items() for name in names.split()},
    **{name: function for names, function in _ON_WHOLE_ROWS.items() for name in names.split()},
)
ATTRIBUTES.update(
    T=matrices.transpose,
    mT=matrices.transpose,
    shape=matrices.shape,
    size=layers.size,
    depth=lambda x: matrices.shape(x)[-1],
    values=as_value,  # of PyTorch's max and min
)
