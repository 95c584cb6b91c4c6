"""Traced functions as data that an operator can take, and back.

A recording is a packed list of steps `(name, args, kwargs)`, of which the last is the result. An argument
`{"step": "n"}` is step n's value. A name is one of `compiler/lang/frameworks.py`, of `_OWN_STEPS`, or of the
function's arguments. Exported programs store these names, so none may change its meaning.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import torch

from attnc.compiler.lang import matrices, rows, streaming
from attnc.compiler.lang.protocols import call
from attnc.compiler.lang.tables import Table, broadcasting
from attnc.compiler.lang.tracing import Position, self_contained

from .. import lang
from ..errors import ArgumentError
from ._packing import Packed, pack, unpack
from ._symbols import SEQUENCE, Symbol

POSITIONS = ("batch", "head", "query", "key")
OF_PROGRAMS = (*POSITIONS, "kv_head", "scale", "sink", "visible")  # the attributes of `at`
_OWN_STEPS: dict[str, Callable[..., Any]] = {
    "__getitem__": lambda table, index: table[index],
    "size": lambda table, axis: table.shape[axis],
    "broadcasting": broadcasting,
    "result": lambda value: value,
    "__pos__": lambda value: value,
    "slice": slice,
    "ellipsis": lambda: ...,
    **{name: getattr(lang, name) for name in SEQUENCE},
    "T": matrices.transpose,
    "row": lambda table, index: rows.as_columns(table[index]),
    "own_softmax": matrices.softmax,
    "weights": streaming.softmax,  # one that the program did not write
    "lse": streaming.lse,
    "mix": matrices.mix,
    "reduce": matrices.reduced,
}


def packed(result: Any, tables: Mapping[str, Any] | None, serial: int = 0) -> Packed:
    """Each time that the same symbols are packed needs another `serial`."""
    steps: list[Any] = []
    pending = [Symbol("result", (result,))]
    while pending:  # not by recursion, as a function may be thousands of operations deep
        symbol = pending[-1]
        waiting = _unrecorded((*symbol.args, *symbol.kwargs.values()), serial)
        if waiting:
            pending.extend(waiting[::-1])
        else:
            _add_step(pending.pop(), steps, tables or {}, serial)
    return pack(steps)


def _unrecorded(values: tuple[Any, ...], serial: int) -> list[Symbol]:
    found: list[Symbol] = []
    for value in values:
        if isinstance(value, tuple):
            found += _unrecorded(value, serial)
        elif isinstance(value, Symbol) and value.serial != serial:
            found.append(value)
    return found


def _add_step(value: Any, steps: list[Any], tables: Mapping[str, Any], serial: int) -> Any:
    """Append `value`'s step, if it needs one, and return what stands for it in another's arguments."""
    if isinstance(value, tuple):
        return tuple([_add_step(item, steps, tables, serial) for item in value])
    if isinstance(value, Table):
        array = _array_of(value, tables)
        if not value._broadcasts:
            return array
        value = Symbol("broadcasting", (array,))
    if not isinstance(value, Symbol):
        return value
    if value.serial != serial:
        args = value.args
        if value.name not in _OWN_STEPS:
            args = tuple([_as_number(arg) for arg in args])
        args = _add_step(args, steps, tables, serial)
        kwargs = {name: _add_step(arg, steps, tables, serial) for name, arg in value.kwargs.items()}
        value.serial, value.step = serial, len(steps)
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


def table_name(role: str, position: int) -> str:
    return f"{role}'s tensor {position}"


def replay(role: str, recording: Packed) -> tuple[Callable[..., Any], dict[str, torch.Tensor]]:
    """Return the function, and the tables to call it with. It holds no tensor, so it is traced only once."""
    text, tensors, integers, floats = recording
    tables = {table_name(role, position): tensor for position, tensor in enumerate(tensors)}
    declared = tuple([(name, tensor.dtype, tensor.ndim) for name, tensor in tables.items()])
    # As text, NaN equals itself and 0.0 differs from -0.0.
    return function_of(role, text, declared, tuple(map(int, integers)), tuple(map(repr, floats))), tables


@lru_cache(maxsize=256)
def function_of(
    role: str, text: str, declared: tuple[Any, ...], integers: tuple[int, ...], floats: tuple[str, ...]
) -> Callable[..., Any]:
    tables = [Table(name=name, dtype=dtype, ndim=ndim) for name, dtype, ndim in declared]
    steps = unpack(text, tables, integers, [float(number) for number in floats])

    def run(given: Mapping[str, Any], at: Position | None = None) -> Any:
        values: list[Any] = []

        def filled(arg: Any) -> Any:
            if isinstance(arg, tuple):
                return tuple(map(filled, arg))
            return values[int(arg["step"])] if isinstance(arg, dict) else arg

        for name, args, kwargs in steps:
            keywords = {keyword: filled(arg) for keyword, arg in kwargs.items()}
            if name in given:
                values.append(given[name])
            elif at is not None and name in OF_PROGRAMS:
                values.append(getattr(at, name))
            elif at is not None and name == "scored":
                values.append(at.score(*filled(args)))
            elif name in _OWN_STEPS:
                values.append(_OWN_STEPS[name](*filled(args), **keywords))
            else:
                values.append(call(name, *filled(args), **keywords))
        return values[-1]

    if role == "program":
        return self_contained(lambda q, k, v, at: run({"q": q, "k": k, "v": v}, at))
    names = ("score", *POSITIONS) if role == "score" else POSITIONS
    return self_contained(lambda *arguments: run(dict(zip(names, arguments, strict=True))))
