"""What every kind of call shares: the plan's names that it binds, and the memory that it needs."""

from __future__ import annotations

import struct
from collections.abc import Collection, Mapping
from typing import Any

from attnc.dtypes import ELEMENT_BYTES, OUTPUT_DTYPES
from attnc.errors import ArgumentError

from .arrays import HOST, TMA_ALIGNMENT, Layout, dense_layout, dense_strides, describe_device

LARGEST_COUNT = 2**31 - 1  # lengths and positions are 32-bit in a kernel
FLOATS = ("f16", "bf16", "f32", "f64")
_LARGEST_TMA_STRIDE = 2**40 - 1


class Call:
    """Everything about a call that follows from its layouts and numbers, its addresses aside."""

    first: str  # the array that decides the device, and the framework of the results

    def __init__(self, given: Mapping[str, Layout], tables: Collection[str] = ()) -> None:
        self.given, self.device = given, given[self.first].device
        self.names: dict[str, Any] = {}
        self.layouts: dict[str, Layout] = {}  # of the memory that the kernel touches
        self.copies: dict[str, str] = {}  # inputs that it cannot read in place, and their copies' types
        self.constants: dict[str, bytes | None] = {}  # to put on the device; None for a host array's
        self.borrowed: list[str] = []  # empty arrays, which take the first array's address
        self.views: dict[str, tuple[str, int]] = {}  # each lies in another array, at an offset in bytes
        self.statistics: dict[str, tuple[int, ...]] = {}  # the shapes of the f32 results beside `out`
        self._check_devices(tables)

    @property
    def has_work(self) -> bool:
        return not self.given[self.first].is_empty

    def label(self, name: str) -> str:
        """Return what the user calls an array."""
        return name

    def _refuse(self, name: str, remedy: str) -> ArgumentError:
        return ArgumentError(f"{self.label(name)} is {self.given[name]}; {remedy}")

    def _check_devices(self, tables: Collection[str]) -> None:
        for name, layout in self.given.items():
            # PyTorch lets a scalar on the CPU meet tensors of any device.
            host_scalar = name in tables and layout.device == HOST and not layout.shape
            if layout.device != self.device and not host_scalar:
                raise ArgumentError(
                    f"{self.label(name)} is on {describe_device(layout.device)} and {self.label(self.first)} "
                    f"is on {describe_device(self.device)}; put them on one device"
                )
            if name != "workspace" and max(layout.shape, default=0) > LARGEST_COUNT:
                raise self._refuse(name, f"no axis may be longer than {LARGEST_COUNT}")

    def _name(self, name: str, sizes: tuple[int, ...], strides: tuple[int, ...]) -> None:
        for axis, size in enumerate(sizes):
            self.names[f"{name}_size{axis}"] = size
            self.names[f"{name}_stride{axis}"] = strides[axis]

    def _name_tiled(self, name: str, layout: Layout) -> None:
        self.layouts[name] = layout
        sizes, strides = (1, *layout.shape)[-4:], [0, *layout.strides][-4:]
        for axis in (2, 1, 0):
            if sizes[axis] <= 1:  # frameworks leave any stride on such an axis
                strides[axis] = max(sizes[axis + 1] * strides[axis + 1], sizes[3])
        self._name(name, sizes, tuple(strides))

    def _readable(self, name: str, dtype: str) -> Layout:
        """Return the layout in which the kernel reads `name`'s elements, arranging a copy if it must."""
        layout = self.given[name]
        if layout.is_empty or layout.device != self.device:
            self.constants[name] = bytes(8) if layout.is_empty else None
            layout = Layout(layout.shape, (0,) * len(layout.shape), dtype, self.device)
        elif (
            layout.dtype != dtype
            or min(layout.strides, default=0) < 0
            or layout.misalignment % ELEMENT_BYTES[dtype]
        ):
            self.copies[name] = dtype
            layout = dense_layout(layout.shape, dtype, self.device)
        self.layouts[name] = layout
        return layout

    def _constant(self, name: str, dtype: str, value: float, shape: tuple[int, ...]) -> None:
        self.constants[name] = struct.pack("<f4x" if dtype == "f32" else "<i4x", value)
        self.layouts[name] = layout = Layout(shape, (0,) * len(shape), dtype, self.device)
        self._name(name, shape, layout.strides)

    def _bind_per_head(self, name: str, heads: int, shapes: tuple[tuple[int, ...], ...]) -> None:
        if self.given[name].shape not in shapes or self.given[name].dtype not in FLOATS:
            raise self._refuse(
                name, f"give floats of shape {' or '.join(str(list(shape)) for shape in shapes)}"
            )
        layout = self._readable(name, "f32")
        self._name(name, (heads,), layout.strides if layout.shape == (heads,) else (0,))

    def _bind_out(self, shape: tuple[int, ...], dtype: str) -> None:
        self.out_shape, self.out_dtype = shape, dtype
        dense, out = dense_layout(shape, dtype, self.device), self.given.get("out")
        if out is not None and (out.shape, out.dtype) != (shape, dtype):
            other_type = out.shape == shape and out.dtype in OUTPUT_DTYPES
            raise self._refuse("out", f"give {dense}" + (f", or set out_dtype={out.dtype!r}" * other_type))
        if out is not None and not out.is_empty and (not out.writable or _overlaps_itself(out)):
            raise self._refuse(
                "out", "it is read-only, or its elements share memory: give a fresh array, or none"
            )
        self.writes_in_place = out is not None and (out.is_empty or tma_can_address(out))
        self._name_tiled("out", out if out is not None and self.writes_in_place else dense)

    def _bind_statistic(self, name: str, shape: tuple[int, ...]) -> None:
        self.statistics[name] = shape
        self.layouts[name] = dense_layout(shape, "f32", self.device)

    def _bind_lse(self) -> None:
        *batch, tokens, heads, _ = self.out_shape
        self._bind_statistic("lse", (*batch, heads, tokens))
        shape = (*(batch or [1]), heads, tokens)
        self._name("lse", shape, dense_strides(shape))


def tma_can_address(layout: Layout) -> bool:
    if layout.misalignment or layout.strides[-1] != 1:
        return False
    element = ELEMENT_BYTES[layout.dtype]
    return all(
        size <= 1 or (0 <= stride * element <= _LARGEST_TMA_STRIDE and stride * element % TMA_ALIGNMENT == 0)
        for size, stride in zip(layout.shape[:-1], layout.strides, strict=False)
    )


def _overlaps_itself(layout: Layout) -> bool:
    return any(size > 1 and stride == 0 for size, stride in zip(layout.shape, layout.strides, strict=True))
