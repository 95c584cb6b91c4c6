"""Mask and score functions as data that an operator can take, and back.

A recording is a packed list of steps `(name, args, kwargs)`, of which the last is the result. An argument
`{"step": "n"}` is step n's value. A name is one of `compiler/lang/frameworks.py` or of `_OWN_STEPS`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import torch

from attnc.compiler.graph import KEYS, QUERIES, Node, in_order
from attnc.compiler.lang.protocols import call
from attnc.compiler.lang.sources import Source, recording, tables_given
from attnc.compiler.lang.tables import Table, broadcasting
from attnc.compiler.lang.tracing import Position, self_contained
from attnc.compiler.lang.value import make

from .. import lang
from .._spec import check_function
from ..errors import ArgumentError
from ._packing import Packed, pack, unpack
from ._symbols import SEQUENCE, Recorder, Symbol, resolved, stand_in

_POSITIONS = ("batch", "head", "query", "key")
_OWN_STEPS: dict[str, Callable[..., Any]] = {
    "__getitem__": lambda table, index: table[index],
    "size": lambda table, axis: table.shape[axis],
    "broadcasting": broadcasting,
    "result": lambda value: value,
    "__pos__": lambda value: value,
    "slice": slice,
    "ellipsis": lambda: ...,
    **{name: getattr(lang, name) for name in SEQUENCE},
}
_SPELLED = {"not": "invert", "shl": "lshift", "shr": "rshift"}  # the graph's ops that have other names


def record(role: str, function: Any, tables: Mapping[str, Any] | None = None) -> Packed:
    """Record `function`, which is a "mask" or a "score", with its named tables bound."""
    check_function(role, function)
    if not torch.compiler.is_dynamo_compiling():
        return _record_with_tracer(role, function, tables)
    arguments = [stand_in(Symbol(name), "i32") for name in _POSITIONS]
    if role == "score":
        arguments.insert(0, stand_in(Symbol("score"), "f32"))
    # Dynamo cannot resume inside a loop. So a graph break in the function makes all of this run again without
    # Dynamo, and no stand-in reaches eager code.
    for _ in range(1):
        with Recorder():
            result = function(*arguments)
        result = resolved(result)
    return _packed(result, tables)


def _packed(result: Any, tables: Mapping[str, Any] | None) -> Packed:
    steps: list[Any] = []
    pending = [Symbol("result", (result,))]
    while pending:  # not by recursion, as a function may be thousands of operations deep
        symbol = pending[-1]
        waiting = _unrecorded((*symbol.args, *symbol.kwargs.values()))
        if waiting:
            pending.extend(waiting[::-1])
        else:
            _add_step(pending.pop(), steps, tables or {})
    return pack(steps)


def _unrecorded(values: tuple[Any, ...]) -> list[Symbol]:
    found: list[Symbol] = []
    for value in values:
        if isinstance(value, tuple):
            found += _unrecorded(value)
        elif isinstance(value, Symbol) and value.step is None:
            found.append(value)
    return found


@torch.compiler.disable
def _record_with_tracer(role: str, function: Any, tables: Mapping[str, Any] | None) -> Packed:
    """Where Dynamo is not running, the real tracer can be, and its errors name the author's line."""
    with tables_given(tables), recording() as recorded:
        if role == "mask":
            result = Position(function, None, False).visible
        else:
            result = Position(None, function, False).score(make("score", (), "f32", (QUERIES, KEYS)))
    symbols: dict[Node, Symbol] = {}
    for node in in_order(result.node):
        symbols[node] = _from_node(node, tuple(symbols[arg] for arg in node.args), recorded.sources)
    return _packed(symbols[result.node], tables)


def _from_node(node: Node, args: tuple[Symbol, ...], sources: dict[str, Source]) -> Symbol:
    if node.op == "constant":
        return Symbol("to", (node.attrs["value"], node.dtype))
    if node.op == "cast":
        return Symbol("to", (*args, node.dtype))
    if node.op != "lookup":
        return Symbol(_SPELLED.get(node.op, node.op), args)
    source = sources[node.attrs["array"]]
    named = source.array is None
    table = Table(name=source.name, dtype=source.dtype, ndim=source.ndim) if named else Table(source.array)
    if source.size_of_axis is not None:
        return Symbol("size", (table, source.size_of_axis))
    return Symbol("__getitem__", (broadcasting(table) if source.broadcasts else table, args))


def _add_step(value: Any, steps: list[Any], tables: Mapping[str, Any]) -> Any:
    """Append `value`'s step, if it needs one, and return what stands for it in another's arguments."""
    if isinstance(value, tuple):
        return tuple([_add_step(item, steps, tables) for item in value])
    if isinstance(value, Table):
        array = _array_of(value, tables)
        return _add_step(Symbol("broadcasting", (array,)), steps, tables) if value._broadcasts else array
    if not isinstance(value, Symbol):
        return value
    if value.step is None:
        args = value.args
        if value.name not in _OWN_STEPS:
            args = tuple([_as_number(arg) for arg in args])
        args = _add_step(args, steps, tables)
        kwargs = {name: _add_step(arg, steps, tables) for name, arg in value.kwargs.items()}
        value.step = len(steps)
        steps.append((value.name, args, kwargs))
    return {"step": str(value.step)}


def _as_number(arg: Any) -> Any:
    """A tensor of one element counts as a number, while a table's rank says that it must be indexed."""
    return arg.reshape(()) if isinstance(arg, torch.Tensor) and arg.ndim and arg.numel() == 1 else arg


def _array_of(table: Table, tables: Mapping[str, Any]) -> Any:
    if table._name is None:
        return table._array
    if table._name not in tables:
        raise ArgumentError(f"a function reads table '{table._name}'; give it in tables=")
    return tables[table._name]


def replay(role: str, packed: Packed) -> tuple[Callable[..., Any], dict[str, torch.Tensor]]:
    """Return the function, and the tables to call it with. It holds no tensor, so it is traced only once."""
    text, tensors, integers, floats = packed
    tables = {f"{role}'s tensor {position}": tensor for position, tensor in enumerate(tensors)}
    declared = tuple([(name, tensor.dtype, tensor.ndim) for name, tensor in tables.items()])
    # As text, NaN equals itself and 0.0 differs from -0.0.
    return _function(role, text, declared, tuple(integers), tuple(map(repr, floats))), tables


@lru_cache(maxsize=256)
def _function(
    role: str, text: str, declared: tuple[Any, ...], integers: tuple[int, ...], floats: tuple[str, ...]
) -> Callable[..., Any]:
    tables = [Table(name=name, dtype=dtype, ndim=ndim) for name, dtype, ndim in declared]
    steps = unpack(text, tables, integers, [float(number) for number in floats])

    def function(*arguments: Any) -> Any:
        given = dict(zip(("score", *_POSITIONS) if role == "score" else _POSITIONS, arguments, strict=True))
        values: list[Any] = []

        def filled(arg: Any) -> Any:
            if isinstance(arg, tuple):
                return tuple(map(filled, arg))
            return values[int(arg["step"])] if isinstance(arg, dict) else arg

        for name, args, kwargs in steps:
            if name in given:
                values.append(given[name])
            elif name in _OWN_STEPS:
                values.append(_OWN_STEPS[name](*filled(args)))
            else:
                keywords = {keyword: filled(arg) for keyword, arg in kwargs.items()}
                values.append(call(name, *filled(args), **keywords))
        return values[-1]

    return self_contained(function)
