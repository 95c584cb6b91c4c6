"""Builtin types as the dialects use them: a tensor is a tile of values, a memref a channel's slot."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from attnc.errors import CompileError

from .attributes import to_attribute, to_python
from .axes import EXTENTS, NAMES
from .layout import Layout, Shape

_WHOLE_SEQUENCE = ir.ShapedType.get_dynamic_size()

_SPELLINGS = {"bool": "i1", "u8": "i8", "e4m3": "f8E4M3FN", "e5m2": "f8E5M2", "e2m1": "f4E2M1FN"}
_SPELLINGS |= {"e8m0": "f8E8M0FNU"}


def scalar(name: str) -> ir.Type:
    return ir.Type.parse(_SPELLINGS.get(name, name))


def integer(bits: int) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


def i32() -> ir.Type:
    return integer(32)


def f32() -> ir.Type:
    return ir.F32Type.get()


def is_tile(type_: ir.Type) -> bool:
    return isinstance(type_, ir.RankedTensorType)


def is_slot(type_: ir.Type) -> bool:
    return isinstance(type_, ir.MemRefType)


def is_float(type_: ir.Type) -> bool:
    return isinstance(element_of(type_), ir.FloatType)


def element_of(type_: ir.Type) -> ir.Type:
    return type_.element_type if isinstance(type_, ir.ShapedType) else type_


def element_bits(type_: ir.Type) -> int:
    return int(element_of(type_).width)


def element_bytes(type_: ir.Type) -> int:
    return max(1, element_bits(type_) // 8)


def shape_of(type_: ir.Type) -> Shape:
    """Return (rows, columns); a scalar counts as (1, 1)."""
    if is_tile(type_) or is_slot(type_):
        rows, columns = type_.shape
        return (rows, columns) if rows > 0 and columns > 0 else _named_shape(type_)
    return 1, 1


def _named_shape(type_: ir.Type) -> Shape:
    names = iter(str(type_.encoding).strip('"').split(","))
    try:
        rows, columns = (
            EXTENTS[next(names, "")] if size == _WHOLE_SEQUENCE else size for size in type_.shape
        )
    except KeyError:
        raise CompileError(f'error: {type_} must name the axis of each ?, as in "query,key"') from None
    return rows, columns


def tile_type(shape: Shape, element: ir.Type, layout: Layout | None = None) -> ir.Type:
    if min(shape) < 0:
        names = to_attribute(",".join(NAMES[extent] for extent in shape if extent < 0))
        return ir.RankedTensorType.get(
            [_WHOLE_SEQUENCE if size < 0 else size for size in shape], element, names
        )
    encoding = None if layout is None else to_attribute(layout.to_data())
    return ir.RankedTensorType.get(list(shape), element, encoding)


def with_element(type_: ir.Type, element: ir.Type) -> ir.Type:
    return ir.RankedTensorType.get(type_.shape, element, type_.encoding) if is_tile(type_) else element


def layout_of(type_: ir.Type) -> Layout:
    return Layout.from_data(to_python(type_.encoding))


@dataclass(frozen=True)
class Slot:
    """What a memref type says: whose slot it is, and which of its columns are meant."""

    channel: str
    space: str  # "smem" or "tmem"
    column: int = 0
    # In SMEM, its rows lie end to end, with no swizzle, so no MMA can read it. In TMEM, they are not folded:
    # each group of lanes has whole rows, as an MMA of fewer than 128 rows needs of its left operand.
    plain: bool = False

    @staticmethod
    def of(type_: ir.Type) -> Slot:
        return Slot(**to_python(type_.memory_space))

    def holding(self, shape: Shape, element: ir.Type) -> ir.Type:
        place = {"channel": self.channel, "space": self.space, "column": self.column or None}
        place |= {"plain": self.plain or None}
        return ir.MemRefType.get(list(shape), element, memory_space=to_attribute(place))
