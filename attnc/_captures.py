"""Reads all that a function's trace can depend on, so that it is traced again only when that has changed.

It follows the names in the function's code to their present values, and into the functions that it calls.
Whatever it does not know to be plain data or a pure function makes it give up, and the caller then traces.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache, partial, reduce
from operator import attrgetter
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from attnc.compiler.lang.protocols import FUNCTIONS, Traced
from attnc.compiler.lang.tables import Table

_MOST_PARTS = 512  # reading more takes as long as tracing
_REMEMBERED_CODES = 1024
_PLAIN = frozenset({type(None), bool, int, str, bytes, range, type(...)})
_PURE_BUILTINS = (
    *(
        all,
        any,
        bool,
        callable,
        dict,
        divmod,
        enumerate,
        filter,
        float,
        frozenset,
        int,
        isinstance,
        len,
        list,
    ),
    *(map, range, reduce, reversed, set, slice, sorted, tuple, zip),
)
_MATHEMATICAL = ("builtins", "_operator", "numpy", "torch")  # their functions that the language has are pure
_LANGUAGE = "attnc.compiler.lang"
_UNFOLLOWED = frozenset(
    {"IMPORT_NAME", "LOAD_BUILD_CLASS", "STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL"}
)
_TENSOR_FACTS = frozenset({"shape", "ndim", "dtype", "device", "size", "dim", "numel", "__len__"})


class Captures(NamedTuple):
    """Functions with equal keys trace alike, but for reading each its own `arrays`."""

    key: Hashable
    arrays: list[Any]


class _Unknown(Exception):
    pass


def captures(*functions: Any) -> Captures | None:
    """None if the functions reach something whose changes cannot be seen."""
    reader = _Reader()
    try:
        for function in functions:
            # An object may be called here. Anywhere else, code could read attributes that no name shows.
            is_object = function is not None and type(function) is not FunctionType
            is_object = is_object and type(type(function).__call__) is FunctionType
            reader.add(function.__call__ if is_object else function)
    except Exception:  # such as a name with no value yet. Tracing reports it if it matters
        return None
    return Captures(tuple(reader.parts), reader.arrays)


def is_unchanged(before: Captures, after: Captures | None) -> bool:
    """A function that changes what it captured must run at every call."""
    return (
        after is not None
        and after.key == before.key
        and [*map(id, after.arrays)] == [*map(id, before.arrays)]
    )


class _Reader:
    __slots__ = ("arrays", "parts", "seen")

    def __init__(self) -> None:
        self.parts: list[Any] = []
        self.arrays: list[Any] = []
        self.seen: dict[int, tuple[int, Any]] = {}  # it keeps each alive, so that no other takes its id

    def add(self, value: Any) -> None:
        kind: Any = type(value)
        if kind in _PLAIN:
            self.parts += kind, value
        elif len(self.parts) > _MOST_PARTS:
            raise _Unknown
        else:
            _adder(kind)(self, value)

    def is_new(self, value: Any) -> bool:
        """Whether two names have one value shows in a trace."""
        if known := self.seen.get(id(value)):
            self.parts += "again", known[0]
        else:
            self.seen[id(value)] = len(self.parts), value
        return not known

    def function(self, function: Any, owner: Any = None) -> None:
        marks = function.__dict__
        is_promised = marks and marks.get("_self_contained") is True and "__wrapped__" not in marks
        if is_promised or _is_of_the_language(function):
            self.parts.append(function)
            return
        if owner is None and not self.is_new(function):
            return
        reads = _reads_of(function.__code__, owner is not None)
        self.parts.append(reads)
        for place, follow in reads.places:
            if type(place) is int:
                value = function.__closure__[place].cell_contents if place >= 0 else owner
            elif (value := function.__globals__.get(place, self)) is self:
                value = function.__builtins__[place]
            self.add(follow(value) if follow else value)
        if function.__defaults__ or function.__kwdefaults__ or marks:
            self.add((function.__defaults__, function.__kwdefaults__, marks))

    def method(self, method: Any) -> None:
        if type(method.__func__) is not FunctionType:
            raise _Unknown
        self.function(method.__func__, method.__self__)

    def partial(self, function: Any) -> None:
        self.parts.append(partial)
        self.add((function.func, function.args, function.keywords, function.__dict__))

    def builtin(self, function: Any) -> None:
        owner = getattr(function, "__self__", None)
        if owner is None or isinstance(owner, ModuleType):
            self.pure(function)
        else:  # a method, as of a dict
            self.parts += "method", function.__name__
            self.add(owner)

    def pure(self, function: Any) -> None:
        if not _is_pure(function):
            raise _Unknown
        self.parts.append(function)

    def constant(self, value: Any) -> None:
        self.parts += type(value), value

    def number(self, value: Any) -> None:
        self.parts += type(value), repr(value)  # as text, NaN equals itself and 0.0 differs from -0.0

    def items(self, values: Any) -> None:
        self.parts += type(values), len(values)
        for value in values:
            self.add(value)

    def mapping(self, values: Any) -> None:
        self.parts.append(dict)
        self.items(tuple(values.items()))

    def table(self, table: Any) -> None:
        """A trace cannot see a table's contents, nor any size but that of a row which it reads whole."""
        self.parts += Table, table._name, table._dtype, table.ndim, table._row_length, table._broadcasts
        if table._array is not None and self.is_new(table._array):
            self.arrays.append(table._array)

    def tensor(self, tensor: Any) -> None:
        if tensor.__dict__:
            raise _Unknown
        self.parts += type(tensor), tensor.dtype, tensor.shape, tensor.device
        if self.is_new(tensor):
            self.arrays.append(tensor)

    def unknown(self, value: Any) -> None:
        raise _Unknown


@cache
def _adder(kind: type) -> Callable[[_Reader, Any], None]:
    known: dict[type, Callable[[_Reader, Any], None]] = {
        **dict.fromkeys((tuple, list, set, frozenset), _Reader.items),
        FunctionType: _Reader.function,
        MethodType: _Reader.method,
        BuiltinFunctionType: _Reader.builtin,
        partial: _Reader.partial,
        type: _Reader.pure,
        float: _Reader.number,
        dict: _Reader.mapping,
        Table: _Reader.table,
    }
    if torch := sys.modules.get("torch"):
        known |= dict.fromkeys((torch.Tensor, torch.nn.Parameter), _Reader.tensor)
        known |= dict.fromkeys((torch.dtype, torch.device, torch.Size), _Reader.constant)
    if (numpy := sys.modules.get("numpy")) and kind.__module__.partition(".")[0] == "numpy":
        if issubclass(kind, (numpy.number, numpy.bool_)):
            return _Reader.number
        if not issubclass(kind, numpy.ndarray):  # whose contents a trace may read unseen
            return _Reader.constant if issubclass(kind, numpy.dtype) else _Reader.pure
    return known.get(kind, _Reader.unknown)


def _is_of_the_language(function: Any) -> bool:
    """Not those that it makes around a user's array."""
    is_inside = function.__globals__.get("__package__") == _LANGUAGE
    return is_inside and (not function.__closure__ or hasattr(function, "__wrapped__"))


@cache
def _is_pure(function: Any) -> bool:
    if isinstance(function, type) and (issubclass(function, Exception) or function.__module__ == "numpy"):
        return issubclass(function, Exception) or issubclass(function, sys.modules["numpy"].generic)
    package = (getattr(function, "__module__", None) or type(function).__module__).partition(".")[0]
    is_mathematics = (
        package in _MATHEMATICAL and function.__name__.strip("_").removeprefix("special_") in FUNCTIONS
    )
    return is_mathematics or package == "math" or function in _PURE_BUILTINS


class _Reads:
    """What one piece of code reads from outside: each is a place, and what gets its attributes.

    A place is a global's name, a cell's number, or -1 for a method's `self`.
    """

    def __init__(self, code: CodeType, is_method: bool) -> None:
        self.code = code
        cells = {name: number for number, name in enumerate(code.co_freevars)}
        cells |= {code.co_varnames[0]: -1} if is_method and code.co_argcount else {}
        chains = dict.fromkeys(_chains(code, cells))
        self.places = [(place, attrgetter(".".join(names)) if names else None) for place, *names in chains]
        if is_method and not code.co_argcount:
            raise _Unknown


_known_reads: dict[tuple[int, bool], _Reads | CodeType] = {}  # code alone cannot be followed


def _reads_of(code: CodeType, is_method: bool) -> _Reads:
    reads = _known_reads.get((id(code), is_method))
    if reads is None:
        if len(_known_reads) >= _REMEMBERED_CODES:
            _known_reads.clear()
        _known_reads[id(code), is_method] = code
        reads = _known_reads[id(code), is_method] = _Reads(code, is_method)
    if type(reads) is not _Reads:
        raise _Unknown
    return reads


def _chains(code: CodeType, cells: dict[str, int]) -> Iterator[tuple[Any, ...]]:
    """Yield each outer name that the code reads, with the attributes that it takes at once."""
    if any(name.startswith("__") or name == "_array" for name in code.co_names):
        raise _Unknown
    chain: tuple[Any, ...] = ()
    for step in dis.get_instructions(code):
        op, names = step.opname, step.argval if isinstance(step.argval, tuple) else (step.argval,)
        if op == "EXTENDED_ARG":
            continue
        if chain and op in ("LOAD_ATTR", "LOAD_METHOD") and not step.is_jump_target:
            chain += names
            continue
        if chain:
            yield chain
        chain = ()
        is_variable = "FAST" in op or "DEREF" in op
        outer = [cells[name] for name in names if name in cells] if is_variable else []
        if op in _UNFOLLOWED or (outer and ("STORE" in op or "DELETE" in op)):
            raise _Unknown
        if op == "LOAD_GLOBAL":
            chain = names
        elif outer:  # from Python 3.13, one instruction may load two variables
            yield from ((place,) for place in outer[: -1 if names[-1] in cells else None])
            chain = (outer[-1],) if names[-1] in cells else ()
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _chains(inner, {name: cells[name] for name in inner.co_freevars if name in cells})


@contextmanager
def watching_tensors() -> Iterator[list[Any]]:
    """Collect what PyTorch really computes in the block, as a trace that used it holds tensors' contents."""
    computed: list[Any] = []
    if (torch := sys.modules.get("torch")) is None:
        yield computed
        return

    class Watch(torch.overrides.TorchFunctionMode):  # type: ignore[name-defined]
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
            if name not in _TENSOR_FACTS and not any(issubclass(kind, Traced) for kind in types):
                computed.append(function)
            return function(*args, **(kwargs or {}))

    with Watch():
        yield computed
