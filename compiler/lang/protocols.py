"""Python's, NumPy's and PyTorch's protocols on what is traced.

Each either names one of the language's functions, or is refused. None may keep Python's default, which would
answer by the object's identity and so quietly compile the wrong thing.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, Self

from attnc.dtypes import LONG_NAMES

from .lines import trace_error
from .sources import current_recording, has_matrices

# By their NumPy and PyTorch names. They are written with the operators below, and frameworks.py adds them.
FUNCTIONS: dict[str, Callable[..., Any]] = {}
ATTRIBUTES: dict[str, Callable[[Any], Any]] = {}  # of a program's matrices
_IN_PROGRAMS = {
    name: remedy
    for names, remedy in {
        "chunk split": "slice the columns, as in x[:, :64] and x[:, 64:]",
        "std var": "write the variance as ((x - x.mean(-1)) ** 2).mean(-1)",
        "tril triu": "write where(at.key <= at.query, x, 0), or give mask=",
        "dropout": "give dropout_p= to the call",
        "cdist": "write its square as (q * q).sum(-1) - 2 * (q @ k.T) + (k * k).sum(-1).T",
        "cumsum cumprod topk sort argmax": "a program can only sum over the keys, or take their maximum",
    }.items()
    for name in names.split()
}


def call(name: str, *args: Any, **kwargs: Any) -> Any:
    """Trace the NumPy or PyTorch function, operator or method called `name`."""
    plain = name.removeprefix("special_").removeprefix("linalg_")
    if plain.startswith("__"):
        plain = plain.strip("_")
        if plain not in FUNCTIONS and plain.startswith("r"):
            plain, args = plain[1:], args[::-1]
    if plain == "contains":
        _refuse_membership()
    if plain not in FUNCTIONS:
        raise trace_error(
            f"`{name}` cannot be applied to a traced value",
            _IN_PROGRAMS[plain]
            if plain in _IN_PROGRAMS and has_matrices()
            else "use elementwise functions that return a new value; docs/language.md lists them",
        )
    if not args and "input" in kwargs:
        args = (kwargs.pop("input"),)
    return FUNCTIONS[plain](*args, **kwargs)


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Operators, *others: Any) -> Any:
        return self._operate(name, (*others, self) if reflected else (self, *others))

    return method


def _refuse_membership(*_: Any) -> NoReturn:
    raise trace_error(
        "`in` needs an answer now, and a traced value is known only when the kernel runs",
        "write isin(x, [0, 3]) with NumPy or torch, (x == 0) | (x == 3), or (table[i] == x).any(-1)",
    )


class Operators:
    __slots__ = ()

    def _operate(self, name: str, operands: tuple[Any, ...]) -> Any:
        """`name` is that of Python's `operator` module."""
        return FUNCTIONS[name](*operands)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("lshift"), _operator("lshift", True)
    __rshift__, __rrshift__ = _operator("rshift"), _operator("rshift", True)
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __eq__, __ne__ = _operator("eq"), _operator("ne")
    __neg__, __pos__ = _operator("neg"), _operator("pos")
    __abs__, __invert__ = _operator("abs"), _operator("invert")
    __contains__ = _refuse_membership


class Traced(Operators):
    """What has no contents until the kernel runs."""

    __slots__ = ()

    def _scalar_dtype(self) -> str:
        raise NotImplementedError

    __floor__, __ceil__, __trunc__ = _operator("floor"), _operator("ceil"), _operator("trunc")
    __getitem__ = _operator("getitem")

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __round__(self, ndigits: int | None = None) -> Any:
        if ndigits is not None:
            raise trace_error(
                "a traced value can be rounded only to a whole number",
                "write round(x * 100) / 100, for two places",
            )
        return call("round", self)

    def __copy__(self) -> Self:
        return self  # nothing changes it in place

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __bool__(self) -> NoReturn:
        raise trace_error(
            "a traced value has no truth value, so `if`, `and`, `or`, `not`, `in`, `min`, `max`, `any`, "
            "`all`, `sorted` and `a < b < c` cannot use it",
            "write where(condition, a, b), &, |, ~, isin(x, [0, 3]), minimum, maximum, row.any(-1) "
            "and (a < b) & (b < c)",
        )

    def __hash__(self) -> NoReturn:
        raise trace_error(
            "a traced value has no hash, so a set, a dict or a cached function cannot look it up",
            "write isin(x, [0, 3]) with NumPy or torch for a set, and attnc.table(array)[x] for a dict",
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

    def __iter__(self) -> NoReturn:
        raise trace_error(
            "a traced value is not a sequence, so it has no length and cannot be iterated",
            "use attnc.lang.q_len() and kv_len(); reduce a table's row with .any(-1), .all(-1) or .sum(-1)",
        )

    __len__ = __reversed__ = __iter__

    def __format__(self, specification: str = "") -> str:
        if current_recording() is None:
            return repr(self)
        raise trace_error(
            "a traced value has no digits, so it cannot become text",
            "compare it with numbers, or index attnc.table(array); print(repr(x)) shows its type",
        )

    __str__ = __format__

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise trace_error(
            "a traced value has no contents to pickle", "use it inside the function that got it"
        )

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise trace_error(
            "a traced value cannot index, or become, a NumPy array", "index attnc.table(array) instead"
        )

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return call(ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}", *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return call(function.__name__, *args, **kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call(function.__name__, *args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Any:
        if name == "where":
            return lambda condition, other: call("where", condition, self, other)
        if name in FUNCTIONS or (name in _IN_PROGRAMS and has_matrices()):
            return partial(call, name, self)
        if name in ATTRIBUTES and has_matrices():
            return ATTRIBUTES[name](self)
        if name == "dtype":
            long_name = LONG_NAMES[self._scalar_dtype()]
            return getattr(sys.modules["torch"], long_name) if "torch" in sys.modules else long_name
        if name == "device":
            return "cpu"  # scalars made on it combine with tensors of any device
        raise AttributeError(f"a traced value has no attribute {name!r}")
