"""MLIR attributes as plain Python data, and back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mlir import ir


def to_attribute(data: Any) -> ir.Attribute:
    """Convert numbers, strings, sequences and mappings. A mapping's None entries are left out."""
    if isinstance(data, ir.Attribute):
        return data
    if isinstance(data, ir.Type):
        return ir.TypeAttr.get(data)
    if isinstance(data, bool):
        return ir.BoolAttr.get(data)
    if isinstance(data, int):
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), data)
    if isinstance(data, float):
        return ir.FloatAttr.get(ir.F64Type.get(), data)
    if isinstance(data, str):
        return ir.StringAttr.get(data)
    if isinstance(data, Mapping):
        return ir.DictAttr.get({key: to_attribute(item) for key, item in data.items() if item is not None})
    return ir.ArrayAttr.get([to_attribute(item) for item in data])


def to_python(attribute: ir.Attribute) -> Any:
    if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr | ir.StringAttr | ir.TypeAttr):
        return attribute.value
    if isinstance(attribute, ir.UnitAttr):
        return True
    if isinstance(attribute, ir.DictAttr):
        return {attribute[i].name: to_python(attribute[i].attr) for i in range(len(attribute))}
    if isinstance(attribute, ir.ArrayAttr):
        return [to_python(item) for item in attribute]
    return attribute


def get_attribute(op: ir.Operation, name: str, default: Any = None) -> Any:
    attributes = op.attributes
    return to_python(attributes[name]) if name in attributes else default


def set_attribute(op: ir.Operation, name: str, data: Any) -> None:
    op.attributes[name] = to_attribute(data)


def attributes_of(op: ir.Operation) -> dict[str, ir.Attribute]:
    attributes = op.attributes
    return {attributes[i].name: attributes[i].attr for i in range(len(attributes))}
