"""What a pass is: a named function that rewrites a kernel, and reads its settings from the IR."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from mlir import ir

from attnc.dialects import pipe
from attnc.dialects.attributes import attributes_of, to_python
from attnc.dialects.axes import EXTENTS, other_axis
from attnc.dialects.declare import Op
from attnc.dialects.diagnostics import error_at
from attnc.dialects.traversal import blocks_of, ops_in, walk

OpT = TypeVar("OpT", bound=Op)


class Settings:
    """A dictionary attribute of the module. A pass reads few fields, so each is converted on first use."""

    def __init__(self, module: ir.Module, name: str) -> None:
        self._name = name
        self._fields: Any = attributes_of(module.operation).get(name, {})
        self._converted: dict[str, Any] = {}

    def __getattr__(self, field: str) -> Any:
        if field not in self._fields:
            raise error_at(None, f"the module's {self._name} attribute needs the field `{field}`")
        return self.get(field)

    def get(self, field: str, default: Any = None) -> Any:
        if field not in self._converted:
            if field not in self._fields:
                return default
            self._converted[field] = to_python(self._fields[field])
        return self._converted[field]


class Kernel:
    """A module whose functions are launched in order."""

    def __init__(self, module: ir.Module) -> None:
        self.module = module
        self.target = Settings(module, "attn.target")
        self.schedule = Settings(module, "attn.schedule")
        self.problem = Settings(module, "attn.problem")
        self._axes = {name: Settings(module, f"attn.{name}") for name in EXTENTS}

    def axis(self, name: str) -> Settings:
        """How a sequence's queries or keys are found: the fields of `Axis` in runtime/signature.py."""
        return self._axes[name]

    @property
    def resident(self) -> str:
        return str(self.problem.get("resident", "query"))

    @property
    def streamed(self) -> str:
        return other_axis(self.resident)

    @property
    def mma(self) -> str:
        return str(self.schedule.get("mma") or self.target.mma)

    @property
    def copies(self) -> str:
        return str(self.schedule.get("copies", "tma"))

    @property
    def functions(self) -> list[ir.Operation]:
        return [op for op in ops_in(self.module.body) if op.name == "func.func"]

    @property
    def roles(self) -> list[pipe.Role]:
        return [role for function in self.functions for role in roles_of(function)]

    def find(self, kind: type[OpT]) -> list[OpT]:
        return find(self.module.operation, kind)


def find(root: ir.Operation, kind: type[OpT]) -> list[OpT]:
    name = kind.op_name
    return [kind(op) for op in walk(root) if op.name == name]


def _at_top(function: ir.Operation, kind: type[OpT]) -> list[OpT]:
    return [kind(op) for block in blocks_of(function) for op in ops_in(block) if op.name == kind.op_name]


def roles_of(function: ir.Operation) -> list[pipe.Role]:
    return _at_top(function, pipe.Role)


def channels_of(function: ir.Operation) -> dict[str, pipe.Channel]:
    return {channel.name: channel for channel in _at_top(function, pipe.Channel)}


Pass = Callable[[Kernel], None]
PASSES: dict[str, Pass] = {}


def register_pass(name: str) -> Callable[[Pass], Pass]:
    def register(function: Pass) -> Pass:
        PASSES[name] = function
        return function

    return register
