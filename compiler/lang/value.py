"""Traced values: Python's operators, type promotion and broadcasting."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from ..graph import BIT_OPS, COMPARISONS, FLOAT_OPS, KEYS, QUERIES, SCALAR_DTYPES, SHIFT_OPS, Node
from .lines import current_line, trace_error

_RANK = {dtype: rank for rank, dtype in enumerate(SCALAR_DTYPES)}
# On booleans NumPy and PyTorch read these as logic.
_AS_LOGIC = {"add": "or", "max": "or", "mul": "and", "min": "and"}


def _operator(op: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        return apply(op, other, self) if reflected else apply(op, self, other)

    return method


class Value:
    """A number for each query and key, known only when the kernel runs."""

    __slots__ = ("node",)

    def __init__(self, node: Node) -> None:
        self.node = node

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", True)
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")

    def __eq__(self, other: object) -> Value:  # type: ignore[override]
        return apply("eq", self, other)

    def __ne__(self, other: object) -> Value:  # type: ignore[override]
        return apply("ne", self, other)

    def __hash__(self) -> int:
        return id(self)

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __pos__(self) -> Value:
        return self

    def __abs__(self) -> Value:
        return apply("abs", self)

    def __invert__(self) -> Value:
        return apply("not", self)

    def __pow__(self, exponent: Any) -> Value:
        return _call("pow", self, exponent)

    def __rpow__(self, base: Any) -> Value:
        return _call("pow", base, self)

    def __divmod__(self, other: Any) -> tuple[Value, Value]:
        return self // other, self % other

    def __round__(self) -> Value:
        return _call("round", self)

    def __floor__(self) -> Value:
        return _call("floor", self)

    def __ceil__(self) -> Value:
        return _call("ceil", self)

    def __matmul__(self, operand: Any) -> Value:
        from .operands import mix

        return mix(self, operand)

    def __bool__(self) -> NoReturn:
        raise trace_error(
            "a traced value has no truth value, so `if`, `and`, `or`, `not`, `min`, `max` "
            "and `a < b < c` cannot use it",
            "write where(condition, a, b), &, |, ~, minimum, maximum and (a < b) & (b < c)",
        )

    def __float__(self) -> NoReturn:
        raise trace_error(
            "a traced value is not a Python number, so float() and the `math` module cannot use it",
            "use the function of attnc.lang, NumPy or torch instead, such as np.exp; convert with .float()",
        )

    def __index__(self) -> NoReturn:
        raise trace_error(
            "a traced value is not a Python integer, so it cannot index a list, bound a range or go to int()",
            "index attnc.table(array) instead; convert with .int()",
        )

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise trace_error(
            "a traced value cannot index, or become, a NumPy array", "index attnc.table(array) instead"
        )

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Value:
        return _call(
            ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}", *args, **kwargs
        )

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Value:
        return _call(function.__name__, *args, **kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Value:
        return _call(function.__name__, *args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Any:
        from .frameworks import attribute

        return attribute(self, name)

    def __repr__(self) -> str:
        return f"<traced {self.node.dtype} {describe_shape(self.node.shape)}>"


def _call(name: str, *args: Any, **kwargs: Any) -> Value:
    from .frameworks import call

    return call(name, *args, **kwargs)


def make(op: str, args: Iterable[Value], dtype: str, shape: tuple[int, int] = (1, 1), **attrs: Any) -> Value:
    return Value(Node(op, tuple([arg.node for arg in args]), dtype, shape, attrs, current_line()))


def describe_shape(shape: tuple[int, int]) -> str:
    names = {QUERIES: "queries", KEYS: "keys"}
    return f"[{', '.join(names.get(extent, str(extent)) for extent in shape)}]"


def broadcast_shape(values: Iterable[Value]) -> tuple[int, int]:
    rows = columns = 1
    for value in values:
        r, c = value.node.shape
        if (1 not in (r, rows) and r != rows) or (1 not in (c, columns) and c != columns):
            raise trace_error(
                f"shapes {describe_shape((rows, columns))} and {describe_shape((r, c))} do not broadcast",
                "use what depends on the key before `@ v`, not after it",
            )
        rows, columns = (rows if r == 1 else r), (columns if c == 1 else c)
    return rows, columns


def _nearest_f32(number: float) -> float:
    try:
        return float(struct.unpack("f", struct.pack("f", number))[0])
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def constant(number: float, dtype: str | None = None) -> Value:
    if dtype is None:
        dtype = "bool" if isinstance(number, bool) else "f32" if isinstance(number, float) else "i32"
        if dtype == "i32" and not -(2**31) <= number < 2**31:
            dtype = "i64"
    if dtype in ("i32", "i64"):
        half = 2 ** (int(dtype[1:]) - 1)
        if not -half <= number < half:
            raise trace_error(f"{number} does not fit in {dtype}", "write it as a float")
    value = _nearest_f32(number) if dtype == "f32" else bool(number) if dtype == "bool" else int(number)
    return make("constant", (), dtype, value=value)


def constant_of(value: Value) -> Any:
    """Return the number that `value` is known to be, or None."""
    return value.node.attrs["value"] if value.node.op == "constant" else None


def as_value(thing: Any) -> Value:
    if type(thing) is Value:
        return thing
    if isinstance(thing, (int, float)):
        return constant(thing)
    from .tables import scalar_from

    return scalar_from(thing)


def cast(thing: Any, dtype: str) -> Value:
    value = as_value(thing)
    if value.node.dtype == dtype:
        return value
    if value.node.op == "constant":
        return constant(constant_of(value), dtype)
    if dtype == "bool":
        return apply("ne", value, 0)
    return make("cast", (value,), dtype, value.node.shape)


def common_dtype(values: Iterable[Value]) -> str:
    return max([value.node.dtype for value in values], key=_RANK.__getitem__)


def apply(op: str, *things: Any) -> Value:
    """Trace one of the graph's elementwise ops, promoting its arguments to one type."""
    values = [as_value(thing) for thing in things]
    dtype, shape = common_dtype(values), broadcast_shape(values)
    if dtype == "bool":
        op = _AS_LOGIC.get(op, op)
    if op in FLOAT_OPS:
        dtype = "f32"
    elif dtype == "f32" and (op in BIT_OPS or op in SHIFT_OPS):
        raise trace_error(
            f"bitwise `{op}` needs booleans or integers, and got a float",
            "put comparisons in parentheses, as in (a < b) & (c < d), or convert with .int()",
        )
    elif dtype == "bool" and op not in BIT_OPS:
        dtype = "i32"
    if dtype == "bool" and op in ("and", "or"):
        for value, other in (values, values[::-1]):
            if constant_of(value) is (op == "and"):
                return other
    if op in ("floordiv", "mod") and dtype != "f32" and constant_of(values[1]) == 0:
        raise trace_error("integer division by zero", "divide by a number that is not 0")
    return make(op, [cast(value, dtype) for value in values], "bool" if op in COMPARISONS else dtype, shape)


def where(condition: Any, chosen: Any, other: Any) -> Value:
    """Return `chosen` where `condition` holds, and `other` elsewhere."""
    test, branches = cast(condition, "bool"), [as_value(chosen), as_value(other)]
    dtype, shape = common_dtype(branches), broadcast_shape([test, *branches])
    branches = [cast(branch, dtype) for branch in branches]
    if constant_of(test) is True and branches[0].node.shape == shape:
        return branches[0]
    return make("where", (test, *branches), dtype, shape)
