"""Checks a call against its kernel's signature, and binds the names that a plan's formulas read."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

from attnc.dtypes import ELEMENT_BYTES, FLOAT_DTYPES
from attnc.errors import ArgumentError

from .arrays import HOST, TMA_ALIGNMENT, Layout, dense_layout, describe_device, has_aligned_rows
from .formulas import evaluator
from .signature import HAS_WORK, LARGEST_COUNT, Array, Extent, Number, Refusal, Signature

WORD_BYTES = 4
Numbers = tuple[tuple[str, float], ...]  # the arguments that are not arrays


class Result(NamedTuple):
    """An array that the kernel writes."""

    argument: str | None  # None if the call gives none, and it must be allocated
    shape: tuple[int, ...]
    dtype: str
    in_place: bool  # else it is written to new memory, and copied to any argument


class Call:
    """Everything about a call that follows from its layouts and numbers, its addresses aside.

    `given` is by argument, and its first array decides the device. The other mappings are by name.
    """

    def __init__(self, signature: Signature, given: Mapping[str, Layout], numbers: Numbers) -> None:
        self.signature, self.given = signature, given
        self.first = next(iter(given))
        self.device = given[self.first].device
        self.names: dict[str, Any] = {}
        self.arguments: dict[str, str] = {}  # where each array that was given comes from
        self.layouts: dict[str, Layout] = {}  # of the memory that the kernel touches, with all its axes
        self.copies: dict[str, str] = {}  # inputs that it cannot read in place, and their copies' types
        self.constants: dict[str, bytes | None] = {}  # to put on the device; None for a host array's
        self.borrowed: list[str] = []  # empty arrays, which take the address of `lender`
        self.results: dict[str, Result] = {}
        self._unused = dict.fromkeys(given.keys() - {"workspace"})
        for argument, layout in given.items():
            self.names |= {f"has_{argument}": 1, f"{argument}_rank": len(layout.shape)}
        for argument, number in numbers:
            self.names |= {f"has_{argument}": 1, argument: number}
        for each in signature.declarations:
            if isinstance(each, Number):
                self.names[each.name] = self.evaluate(each.value)
            elif self.evaluate(each.when):
                self._refuse(each) if isinstance(each, Refusal) else self._bind(each)
        for argument in self._unused:
            raise ArgumentError(f"{signature.label(argument)} was given, but this kernel takes none; drop it")
        if "workspace" in given:
            self._check_device("workspace")
        self.has_work = bool(self.names[HAS_WORK])

    @property
    def lender(self) -> str:
        """A masked loop reads a tile even of an empty array. Only in a backward call can the first be one."""
        first, *others = self.arguments
        is_empty = self.layouts[first].is_empty
        return max(others, key=lambda name: self.layouts[name].span_bytes) if is_empty else first

    def evaluate(self, formula: str) -> Any:
        return evaluator(formula)(self.names)[0]

    def label(self, name: str) -> str:
        """Return what the user calls an array."""
        return self.signature.label(self.arguments.get(name, name))

    def _error(self, argument: str, remedy: str) -> ArgumentError:
        return ArgumentError(f"{self.signature.label(argument)} is {self.given[argument]}; {remedy}")

    def _refuse(self, refusal: Refusal) -> None:
        message = refusal.message
        for value in refusal.values:
            message = message.replace("{}", str(self.evaluate(value)), 1)
        raise self._error(refusal.about, message) if refusal.about else ArgumentError(message)

    def _check_device(self, argument: str) -> None:
        if (device := self.given[argument].device) != self.device:
            first = f"{self.signature.label(self.first)} is on {describe_device(self.device)}"
            raise ArgumentError(
                f"{self.signature.label(argument)} is on {describe_device(device)} and {first}; "
                "put them on one device"
            )

    def _bind(self, array: Array) -> None:
        if array.argument and array.argument in self.given:
            self._unused.pop(array.argument, None)
            self._bind_given(array, array.argument)
            return
        if array.otherwise is None and array.access != "write":
            label = self.signature.label(str(array.argument))
            raise ArgumentError(f"{label} is None, and this kernel needs it; give {self._wanted(array)}")
        dtype, sizes = array.dtypes[0], tuple(self._size(extent) or 0 for extent in array.extents)
        if array.otherwise is not None:
            code = "<f4x" if dtype == "f32" else "<i4x"
            self.constants[array.name] = struct.pack(code, self.evaluate(array.otherwise))
            self._name(array, Layout(sizes, (0,) * len(sizes), dtype, self.device))
            return
        shape = tuple(size for size, extent in zip(sizes, array.extents) if extent.given != "never")
        self.results[array.name] = Result(None, shape, dtype, in_place=False)
        self._name(array, self._with_all_axes(array, dense_layout(shape, dtype, self.device)))

    def _bind_given(self, array: Array, argument: str) -> None:
        layout = self.given[argument]
        converted = array.converts and layout.dtype in FLOAT_DTYPES
        if not (self._match(array, layout.shape) and (converted or layout.dtype in array.dtypes)):
            raise self._error(argument, f"this kernel takes {self._wanted(array)}{array.remedy}")
        if any(size > LARGEST_COUNT for size in layout.shape):
            raise self._error(argument, f"no axis may be longer than {LARGEST_COUNT}")
        if array.access == "shape":
            return
        # PyTorch lets a scalar on the CPU meet tensors of any device.
        if not (layout.device == HOST and not layout.shape and layout.dtype in array.dtypes):
            self._check_device(argument)
        self.arguments[array.name] = argument
        placed = self._writable(array, argument) if array.access == "write" else self._readable(array, layout)
        self._name(array, self._with_all_axes(array, placed))

    def _size(self, extent: Extent) -> int | None:
        size = self.names.get(extent.size) if isinstance(extent.size, str) else extent.size
        return None if size is None else size + extent.extra

    def _wanted(self, array: Array) -> str:
        shown = (
            extent
            for extent in array.extents
            if extent.given != "never" and extent != Extent(1, 0, "optional")
        )
        sizes = (extent if (size := self._size(extent)) is None else size for extent in shown)
        return f"{array.dtypes[0]}[{', '.join(map(str, sizes))}]"

    def _match(self, array: Array, shape: tuple[int, ...]) -> bool:
        """If the shape fits, bind the extents' new names."""
        extents, found = _present(array, len(shape)), {}
        for extent, size in zip((extent for extent in extents if extent), shape):
            wanted = self._size(extent)
            if wanted is None and isinstance(extent.size, str):
                found[extent.size] = size - extent.extra
            if wanted not in (None, size) and not (extent.given == "broadcast" and size == 1):
                return False
        fits = len(extents) - extents.count(None) == len(shape) and all(size >= 0 for size in found.values())
        self.names |= found if fits else {}
        return fits

    def _with_all_axes(self, array: Array, layout: Layout) -> Layout:
        own, sizes, strides = zip(layout.shape, layout.strides), [], []
        for extent, present in zip(array.extents, _present(array, len(layout.shape))):
            size, stride = next(own) if present else (None, 0)
            wanted = self._size(extent)
            sizes.append(size or 0 if wanted is None else wanted)
            strides.append(stride if size == sizes[-1] else 0)
        for axis in reversed(range(len(sizes) - 1)) if array.tiled else ():
            if sizes[axis] <= 1:  # frameworks leave any stride on such an axis
                strides[axis] = max(sizes[axis + 1] * strides[axis + 1], sizes[-1])
        return Layout(tuple(sizes), tuple(strides), layout.dtype, self.device)

    def _name(self, array: Array, layout: Layout) -> None:
        self.layouts[array.name] = layout
        words = ELEMENT_BYTES[layout.dtype] // ELEMENT_BYTES[array.dtypes[0]]
        for axis, size in enumerate(layout.shape):
            self.names[f"{array.name}_size{axis}"] = size
            self.names[f"{array.name}_stride{axis}"] = layout.strides[axis] * words

    def _readable(self, array: Array, layout: Layout) -> Layout:
        """Return the layout in which the kernel reads an input, and arrange any copy."""
        dtype = layout.dtype if layout.dtype in array.dtypes else array.dtypes[0]
        if layout.is_empty and array.tiled:
            self.borrowed.append(array.name)
        elif layout.is_empty or layout.device != self.device:
            self.constants[array.name] = bytes(8) if layout.is_empty else None
            return Layout(layout.shape, (0,) * len(layout.shape), dtype, self.device)
        elif dtype == layout.dtype and _can_address(array, layout):
            return layout
        elif array.opaque:
            raise self._error(str(array.argument), f"its address must be a multiple of {TMA_ALIGNMENT} bytes")
        else:
            self.copies[array.name] = dtype
        return dense_layout(layout.shape, dtype, self.device)

    def _writable(self, array: Array, argument: str) -> Layout:
        layout = self.given[argument]
        repeats = any(size > 1 and stride == 0 for size, stride in zip(layout.shape, layout.strides))
        if not layout.is_empty and (repeats or not layout.writable):
            remedy = "it is read-only, or its elements share memory: give a fresh array, or none"
            raise self._error(argument, remedy)
        in_place = layout.is_empty or _can_address(array, layout)
        self.results[array.name] = Result(argument, layout.shape, layout.dtype, in_place)
        return layout if in_place else dense_layout(layout.shape, layout.dtype, self.device)


def _present(array: Array, rank: int) -> list[Extent | None]:
    """The array's extents, with None for those that an argument of this rank leaves out."""
    is_whole = rank == sum(extent.given != "never" for extent in array.extents)
    return [
        extent if extent.given == "always" or (is_whole and extent.given != "never") else None
        for extent in array.extents
    ]


def _can_address(array: Array, layout: Layout) -> bool:
    if array.opaque:
        return not layout.misalignment
    if array.tiled or array.in_words:
        return has_aligned_rows(layout, TMA_ALIGNMENT if array.tiled else WORD_BYTES)
    is_forward = all(stride >= 0 for stride in layout.strides)
    return is_forward and not layout.misalignment % ELEMENT_BYTES[layout.dtype]
