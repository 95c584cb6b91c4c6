"""Stand-ins for traced values that Dynamo can follow.

Dynamo cannot run attnc's tracer, and a function cannot be an operator's argument. So under `torch.compile` a
traced function is called on empty tensors, each marked with the operation that made it. Dynamo then
guards whatever the function captured, and its tensors become inputs of the operator like any others. The
stand-ins are tensors because Dynamo knows only some of Python's operators on other objects.
"""

from __future__ import annotations

import contextlib
import operator
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch._dynamo.exc import unimplemented
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import ConstantVariable, TensorVariable, UserFunctionVariable
from torch.overrides import TorchFunctionMode

from attnc.compiler.lang import eager
from attnc.compiler.lang.protocols import call
from attnc.compiler.lang.rows import ShortRow
from attnc.compiler.lang.sources import SCALAR_OF_STORED
from attnc.compiler.lang.tables import Table, broadcasting, table
from attnc.compiler.lang.value import as_value, make

from .. import lang
from ..dtypes import LONG_NAMES, dtype_name
from ..errors import TraceError

SEQUENCE = ("q_len", "kv_len", "q_offset", "kv_offset")
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
# The names that `x += y` and its like arrive under.
_IN_PLACE = {f"__i{name}__": name for name in _BINARY} | {
    f"{name}_": name for name in ("add", "sub", "mul", "div", "floor_divide", "remainder", "pow")
}
_OF_MATRICES = ("T", "mT", "shape", "depth", "values")
_OTHERS = ("getitem", "matmul", "neg", "pos", "invert", "lt", "le", "gt", "ge", "eq", "ne")
_OPERATORS = tuple(
    (getattr(operator, f"__{name}__"), f"__{name}__")
    for name in (*_BINARY, *(f"i{name}" for name in _BINARY), *_OTHERS)
)


class Symbol:
    """The result of the operation `name`, as `compiler/lang/frameworks.py` or `_steps.py` spells it."""

    def __init__(self, name: str, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None) -> None:
        self.name, self.args, self.kwargs = name, args, kwargs or {}
        self.serial, self.step = -1, -1  # the latest recording to hold it, and its place there


def stand_in(symbol: Symbol, dtype: str) -> torch.Tensor:
    # On the meta device, a result that escaped the recording cannot pass for a captured tensor.
    tensor = torch.empty((), dtype=getattr(torch, LONG_NAMES[dtype]), device="meta")
    tensor._attnc_symbol = symbol
    return tensor


def resolved(value: Any) -> Any:
    """Return the symbol of a stand-in, and anything else as it is."""
    if isinstance(value, (tuple, list)):
        return tuple([resolved(item) for item in value])
    if isinstance(value, slice):
        return Symbol("slice", resolved((value.start, value.stop, value.step)))
    if value is Ellipsis:
        return Symbol("ellipsis")
    if isinstance(value, np.ndarray):  # Dynamo runs NumPy's functions on tensors, unseen by modes
        value = torch.as_tensor(value)
    if not _has_stand_in((value,)):
        # `device=q_idx.device` must mean the CPU, whose scalars combine with tensors of any device.
        return "cpu" if isinstance(value, torch.device) and value.type == "meta" else value
    symbol = getattr(value, "_attnc_symbol", None)
    if symbol is None:
        raise TraceError(
            "under torch.compile, a traced function used a value that was changed in place, or that "
            "attnc did not see made; write x = x + y, and use torch's or attnc.lang's functions, not NumPy's"
        )
    return symbol


class Recorder(TorchFunctionMode):
    """Notes each operation on stand-ins, in place of running it. A program's has `shapes` to ask."""

    def __init__(self, shapes: Any) -> None:
        super().__init__()
        self._shapes = shapes

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name_of(function)
        if name == "__get__":
            return function(*args, **kwargs)
        if not _has_stand_in((*args, *kwargs.values())):
            return function(*args, **{key: resolved(value) for key, value in kwargs.items()})
        if name == "size" and self._shapes is not None:
            shape = self._shapes.of(resolved(args[0]))
            return shape[args[1]] if len(args) > 1 else shape
        if name == "__getitem__":
            return _index(*args)
        if function is torch.Tensor.where:
            args = (*args[1:2], args[0], *args[2:])
        result = _apply(_IN_PLACE.get(name, name), tuple(args), kwargs)
        if name in _IN_PLACE and _has_stand_in(args[:1]):
            args[0]._attnc_symbol = None  # PyTorch would change its aliases, and the tracer would not
        return result


def _name_of(function: Any) -> Any:
    if torch.compiler.is_exporting():  # Dynamo then gives Python's operators, and cannot read their names
        for known, name in _OPERATORS:
            if function is known:
                return name
    return function.__name__


def _has_stand_in(values: tuple[Any, ...] | list[Any]) -> bool:
    for value in values:
        if (
            _has_stand_in(value)
            if isinstance(value, (tuple, list))
            else isinstance(value, torch.Tensor) and value.is_meta
        ):
            return True
    return False


def _index(array: Any, index: Any) -> torch.Tensor:
    stored = array._dtype if isinstance(array, Table) else str(array.dtype)
    return stand_in(Symbol("__getitem__", resolved((array, index))), _scalar_dtype(stored))


def _apply(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    if name in SEQUENCE:
        return stand_in(Symbol(name), "i32")
    examples = [(key, _example(value)) for key, value in (*enumerate(args), *kwargs.items())]
    symbol = Symbol(name, resolved(args), {key: resolved(value) for key, value in kwargs.items()})
    return stand_in(symbol, _result_dtype(name, tuple(examples)))


def _example(value: Any) -> Any:
    """Return a constant that decides a result's type as `value` does."""
    if isinstance(value, torch.Tensor):
        return (str(value.dtype),)
    if isinstance(value, Table):
        return (value._dtype,)
    if isinstance(value, (torch.dtype, torch.device)):
        return str(resolved(value))
    if value is None or isinstance(value, (bool, str, type)):
        return value
    return -1 if isinstance(value, int) else 1.0  # -1 is an axis too


@torch.compiler.assume_constant_result
def _scalar_dtype(stored: str) -> str:
    return SCALAR_OF_STORED.get(dtype_name(stored), "f32")


@torch.compiler.assume_constant_result
def _result_dtype(name: str, examples: tuple[tuple[int | str, Any], ...]) -> str:
    """Ask the real tracer, so that `x.to(y.dtype)` means what it does there."""
    # A stand-in may be a row, and a row of one value serves as either.
    values = {
        key: ShortRow([make("score", (), _scalar_dtype(x[0]))]) if isinstance(x, tuple) else x
        for key, x in examples
    }
    args = [values.pop(position) for position in range(len(values)) if position in values]
    try:
        return as_value(call(name, *args, **values)).node.dtype  # type: ignore[arg-type]
    except Exception:  # the replay meets the same fault, and reports it as an attnc.Error
        return "f32"


def _operation(name: str) -> Callable[..., torch.Tensor]:
    def operation(*args: Any, **kwargs: Any) -> torch.Tensor:
        given = (*args, *kwargs.values())
        if name == "concat":
            given = tuple(given[0])
        tensors = [value for value in given if isinstance(value, (torch.Tensor, Table))]
        if tensors and all(isinstance(value, torch.Tensor) and not value.is_meta for value in tensors):
            return getattr(eager, name)(*args, **kwargs)
        return _apply("own_softmax" if name == "softmax" else name, args, kwargs)

    return operation


def _operate(_: Table, name: str, operands: tuple[Any, ...]) -> torch.Tensor:
    return _apply(name, operands, {})


def _table_shape(array: Table) -> tuple[torch.Tensor, ...]:
    return tuple([stand_in(Symbol("size", (array, axis)), "i32") for axis in range(array.ndim)])


def _broadcasting(array: Any) -> Table:
    source = table(array)
    if source._array is None:
        copy = Table(name=source._name, dtype=source._dtype, ndim=source.ndim, row_length=source._row_length)
    else:
        copy = Table(source._array)
    copy._broadcasts = True
    return copy


def _abs(value: Any, /) -> Any:
    """PyTorch 2.13's Dynamo does not show Python's `abs` to modes."""
    return value.abs() if isinstance(value, torch.Tensor) and value.is_meta else operator.abs(value)


def _attribute(value: torch.Tensor, name: str) -> Any:
    if name == "shape" or name == "depth":
        return value.size() if name == "shape" else value.size()[-1]
    if name == "values":
        return value
    return stand_in(Symbol("T", (resolved(value),)), _scalar_dtype(str(value.dtype)))


def _is_stand_in(variable: TensorVariable) -> bool:
    if variable.device is None or variable.device.type != "meta":
        return False
    changes = InstructionTranslator.current_tx().output.side_effects
    return bool(changes.has_pending_mutation_of_attr(variable, "_attnc_symbol"))


def _with_matrices(attribute_of: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo shows no mode that a tensor's attribute is read."""

    def attribute(variable: TensorVariable, tx: Any, name: str) -> Any:
        if name not in _OF_MATRICES or not _is_stand_in(variable):
            return attribute_of(variable, tx, name)
        return UserFunctionVariable(_attribute).call_function(
            tx, [variable, ConstantVariable.create(name)], {}
        )

    return attribute


def _refusing_stand_ins(hash_of: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo hashes a tensor by identity and shows that to no mode, so `h in {0}` would quietly be False."""

    def checked(variable: TensorVariable, *args: Any) -> Any:
        if _is_stand_in(variable):
            unimplemented(  # a graph break, after which the real tracer names the line
                gb_type="attnc: a traced value has no hash",
                context="a mask, a score function or a program",
                explanation="A set or a dict cannot look up a value that is known only in the kernel.",
                hints=["Write (x == 0) | (x == 3) for a set, and index a tensor for a dict."],
            )
        return hash_of(variable, *args)

    return checked


def _teach_dynamo() -> None:
    """Give Dynamo versions of the language's functions that make stand-ins. Eager code is not affected."""
    substitutes: dict[Any, Any] = {Table.shape.fget: _table_shape}  # type: ignore[attr-defined]
    substitutes[broadcasting] = _broadcasting
    for name in set(lang.__all__) - {"inf", "program", "table"}:
        substitutes[getattr(lang, name)] = _operation(name)
    for original, substitute in substitutes.items():
        torch.compiler.substitute_in_graph(original, skip_signature_check=True)(substitute)
    with contextlib.suppress(ValueError):  # it has a substitute already
        torch.compiler.substitute_in_graph(abs, can_constant_fold_through=True, skip_signature_check=True)(
            _abs
        )
    # substitute_in_graph does not reach methods.
    Table.__getitem__._torchdynamo_inline = _index  # type: ignore[attr-defined]
    Table._operate._torchdynamo_inline = _operate  # type: ignore[attr-defined]
    for name in {"hash_impl", "get_python_hash"} & vars(TensorVariable).keys():  # by PyTorch's version
        setattr(TensorVariable, name, _refusing_stand_ins(getattr(TensorVariable, name)))
    TensorVariable.var_getattr = _with_matrices(TensorVariable.var_getattr)  # type: ignore[method-assign]
    # Dynamo skips the caches of the built-in functions, which only save time.
    skipped = r"(?s)Dynamo detected .*lru_cache.*File .*\b(kernels/(masks|scores)|attnc/torch/_flash)\.py"
    warnings.filterwarnings("ignore", skipped, UserWarning)


_teach_dynamo()
