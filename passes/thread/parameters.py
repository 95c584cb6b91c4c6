"""A function's parameters, gathered as its code asks for them, and the arrays that they describe."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

from mlir import ir
from mlir.dialects import llvm

from attnc.dialects import tile
from attnc.dialects.types import element_bytes, i32, integer, scalar
from attnc.dialects.values import Val, constant

GLOBAL_SPACE, SHARED_SPACE, TENSOR_SPACE, CLUSTER_SPACE = 1, 3, 6, 7
WORKSPACE_ALIGNMENT = 256
TENSOR_MAP_BYTES, TENSOR_MAP_ALIGNMENT = 128, 64


def pointer_type(space: int = 0) -> ir.Type:
    return llvm.PointerType.get(space)


def offset_pointer(base: ir.Value, distance: Val, element: ir.Type) -> ir.Value:
    dynamic_index = -(2**31)
    return llvm.getelementptr(base.type, base, [distance.ssa], [dynamic_index], element, None)


def _product(formulas: Sequence[str]) -> str:
    if all(formula.isdigit() for formula in formulas):
        return str(math.prod(map(int, formulas)))
    return f"({' * '.join(formulas)})"


class Workspace:
    """Scratch arrays laid end to end."""

    def __init__(self, arrays: list[tile.Scratch]) -> None:
        self._names: dict[str, str] = {}
        self.size = "0"
        for array in arrays:
            sizes = [size if size.isdigit() else f"max(1, {size})" for size in array.sizes]
            given = array.array if array.may_be_given else "0"
            self._names[array.array] = f"({given} or workspace + {self.size})"
            for axis, size in enumerate(sizes):
                self._names[f"{array.array}_size{axis}"] = size
                self._names[f"{array.array}_stride{axis}"] = _product(sizes[axis + 1 :])
            length = " * ".join([*sizes, str(element_bytes(scalar(array.stored)))])
            if array.needed_if is not None:
                length = f"({length} if ({array.needed_if}) else 0)"
            self.size += f" + cdiv({length}, {WORKSPACE_ALIGNMENT}) * {WORKSPACE_ALIGNMENT}"

    def holds(self, array: str) -> bool:
        return array in self._names

    def resolve(self, formula: str) -> str:
        return re.sub(r"\w+", lambda name: self._names.get(name[0], name[0]), formula)


class Parameters:
    def __init__(self, entry: ir.Block, workspace: Workspace) -> None:
        self._entry, self._workspace = entry, workspace
        self.described: list[dict[str, Any]] = []

    def _add(self, description: dict[str, Any], type_: ir.Type) -> ir.Value:
        if description not in self.described:
            self.described.append(description)
            self._entry.add_argument(type_, ir.Location.unknown())
        return self._entry.arguments[self.described.index(description)]

    def is_scratch(self, array: str) -> bool:
        return self._workspace.holds(array)

    def number(self, formula: str, type_: ir.Type) -> Val:
        formula = self._workspace.resolve(formula)
        if formula.isdigit():
            return constant(int(formula), type_)
        return Val(self._add({"kind": str(type_), "value": formula}, type_))

    def tensor_map(self, description: dict[str, Any]) -> ir.Value:
        resolve = self._workspace.resolve
        lists = {field: list(map(resolve, description[field])) for field in ("dims", "strides")}
        return self._add({**description, **lists, "address": resolve(description["address"])}, pointer_type())

    def element_address(
        self, array: str, element: ir.Type, indices: Sequence[Val], rank: int, contiguous: bool = False
    ) -> ir.Value:
        """The last axis's stride is taken as 32 bits, so the index that varies most costs one instruction."""
        address = self._add(
            {"kind": "pointer", "value": self._workspace.resolve(array)}, pointer_type(GLOBAL_SPACE)
        )
        wide = integer(64)
        for axis, index in enumerate(indices):
            is_last = axis == rank - 1
            stride = self.number(
                "1" if is_last and contiguous else f"{array}_stride{axis}", i32() if is_last else wide
            )
            address = offset_pointer(address, index.to(wide) * stride.to(wide), element)
        return address

    def tensor_maps(self) -> list[ir.Value]:
        return [
            self._entry.arguments[i] for i, description in enumerate(self.described) if "box" in description
        ]

    def argument_attributes(self) -> list[dict[str, Any]]:
        by_value = {
            "llvm.byval": ir.Type.parse(f"!llvm.array<{TENSOR_MAP_BYTES} x i8>"),
            "llvm.align": TENSOR_MAP_ALIGNMENT,
            "nvvm.grid_constant": ir.UnitAttr.get(),
        }
        return [by_value if "box" in description else {} for description in self.described]
