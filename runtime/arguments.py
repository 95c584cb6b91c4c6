"""Checks a call's shapes, types and devices, and binds them to the names that a plan's formulas read."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..dtypes import ELEMENT_BYTES
from ..errors import ArgumentError
from .arrays import HOST, TMA_ALIGNMENT, Layout, dense_layout, describe_device

LARGEST_COUNT = 2**31 - 1  # lengths and positions are 32-bit in a kernel
_LARGEST_TMA_STRIDE = 2**40 - 1
_FLOATS = ("f16", "bf16", "f32", "f64")


class TableType(NamedTuple):
    label: str  # what the user calls it
    dtype: str
    ndim: int


@dataclass(frozen=True)
class Signature:
    """What a kernel was compiled to accept."""

    q_heads: int
    kv_heads: int
    head_dim: int
    v_head_dim: int
    out_depth: int
    dtype: str
    kv_dtype: str
    page_size: int | None = None
    ragged: bool = False
    max_q_len: int | None = None
    sinks: bool = False
    reads_v: bool = True
    has_lse: bool = True
    tables: Mapping[str, TableType] = field(default_factory=dict)

    def label(self, name: str) -> str:
        return self.tables[name].label if name in self.tables else name.replace("_offsets", "_offset")


class Numbers(NamedTuple):
    """A call's arguments that are not arrays."""

    scale: float | None = None
    q_offset: int | None = None
    kv_offset: int | None = None
    k_scale: float | None = None
    v_scale: float | None = None
    num_splits: int = 0
    return_lse: bool = False
    table_sizes: tuple[tuple[str, int], ...] = ()  # each is looked up as a 0-d table


class Binding:
    """Everything about a call that follows from its layouts and numbers, its addresses aside."""

    def __init__(self, signature: Signature, given: Mapping[str, Layout], numbers: Numbers) -> None:
        self.signature, self.given, self.numbers = signature, given, numbers
        self.device = given["q"].device
        self.names: dict[str, Any] = {}
        self.layouts: dict[str, Layout] = {}  # of the memory that the kernel touches
        self.copies: dict[str, str] = {}  # inputs that it cannot read in place, and their copies' types
        self.constants: dict[str, bytes | None] = {}  # to put on the device; None for a host array's
        self.borrowed: list[str] = []  # empty arrays, which take q's address

        self._check_devices()
        self._bind_queries()
        self._bind_keys()
        self._bind_positions()
        self._bind_sinks_and_scales()
        self._bind_tables()
        self._bind_results()

    @property
    def has_work(self) -> bool:
        return self.batch > 0 and not self.given["q"].is_empty

    def _refuse(self, name: str, remedy: str) -> ArgumentError:
        return ArgumentError(f"{self.signature.label(name)} is {self.given[name]}; {remedy}")

    def _exclude(self, name: str, reason: str) -> None:
        if name in self.given:
            raise ArgumentError(f"{name} was given, but {reason}")

    def _check_devices(self) -> None:
        for name, layout in self.given.items():
            # PyTorch lets a scalar on the CPU meet tensors of any device.
            host_scalar = name in self.signature.tables and layout.device == HOST and not layout.shape
            if layout.device != self.device and not host_scalar:
                raise ArgumentError(
                    f"{self.signature.label(name)} is on {describe_device(layout.device)} and q is on "
                    f"{describe_device(self.device)}; put them on one device"
                )
            if name != "workspace" and max(layout.shape, default=0) > LARGEST_COUNT:
                raise self._refuse(name, f"no axis may be longer than {LARGEST_COUNT}")

    def _name(self, name: str, sizes: tuple[int, ...], strides: tuple[int, ...]) -> None:
        for axis, size in enumerate(sizes):
            self.names[f"{name}_size{axis}"] = size
            self.names[f"{name}_stride{axis}"] = strides[axis]

    def _bind_operand(
        self, name: str, dtype: str, leading: tuple[Any, ...], heads: int, depth: int
    ) -> Layout:
        """Bind q, k or v. `leading` has each size before the heads, or a word where any will do."""
        layout, wanted = self.given[name], (*leading, heads, depth)
        if not _fits(layout.shape, wanted) or layout.dtype != dtype:
            raise self._refuse(
                name,
                f"this kernel takes {dtype}[{', '.join(map(str, wanted))}], ending in heads and depth: "
                "convert or transpose it, or compile for its shape",
            )
        if layout.is_empty:
            self.borrowed.append(name)
        elif not _tma_can_address(layout):
            self.copies[name] = dtype
        moved = layout.is_empty or name in self.copies
        self._name_tiled(name, dense_layout(layout.shape, dtype, self.device) if moved else layout)
        return layout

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

    def _bind_integers(self, name: str, *wanted: Any) -> tuple[int, ...]:
        given = self.given[name]
        if not _fits(given.shape, wanted) or given.dtype not in ("i32", "i64"):
            raise self._refuse(name, f"give int32 or int64 of shape [{', '.join(map(str, wanted))}]")
        layout = self._readable(name, given.dtype)
        # The kernel reads the low word of each little-endian int64 where it lies.
        words = ELEMENT_BYTES[layout.dtype] // 4
        self._name(name, layout.shape, tuple(stride * words for stride in layout.strides))
        return layout.shape

    def _bind_queries(self) -> None:
        kernel = self.signature
        if kernel.ragged:
            if "cu_seqlens_q" not in self.given:
                raise ArgumentError("this kernel takes a ragged batch; give cu_seqlens_q")
            self._exclude("q_lens", "cu_seqlens_q already gives the lengths; drop one of them")
            q = self._bind_operand("q", kernel.dtype, ("total",), kernel.q_heads, kernel.head_dim)
            self.batch = self._bind_integers("cu_seqlens_q", "batch + 1")[0] - 1
            if self.batch < 0:
                raise self._refuse("cu_seqlens_q", "give batch + 1 offsets, the first of them 0")
            self.total_q = q.shape[0]
            self.max_q_len = min(self.total_q, kernel.max_q_len or LARGEST_COUNT)
            return
        self._exclude("cu_seqlens_q", "this kernel takes a dense batch; compile it with ragged=True")
        q = self._bind_operand("q", kernel.dtype, ("batch", "tokens"), kernel.q_heads, kernel.head_dim)
        self.batch, self.max_q_len = q.shape[:2]
        self.total_q = self.batch * self.max_q_len
        if kernel.max_q_len is not None and self.max_q_len > kernel.max_q_len:
            raise self._refuse("q", f"this kernel takes at most {kernel.max_q_len} tokens: raise max_q_len")
        if "q_lens" in self.given:
            self._bind_integers("q_lens", self.batch)

    def _bind_keys(self) -> None:
        kernel, given = self.signature, self.given
        self.ragged_keys = "cu_seqlens_k" in given
        leading: tuple[Any, ...] = (self.batch, "keys")
        if kernel.page_size is not None:
            if "page_table" not in given:
                raise ArgumentError(f"this kernel takes pages of {kernel.page_size}; give page_table")
            self._exclude("cu_seqlens_k", "the keys are paged; give their lengths as kv_lens")
            leading = ("pages", kernel.page_size)
        else:
            self._exclude("page_table", "this kernel takes unpaged keys; compile it with page_size=")
        if self.ragged_keys:
            self._exclude("kv_lens", "cu_seqlens_k already gives the lengths; drop one of them")
            self._bind_integers("cu_seqlens_k", self.batch + 1)
            leading = ("total",)
        elif kernel.ragged and kernel.page_size is None and len(given["k"].shape) == 3:
            raise self._refuse("k", "give cu_seqlens_k to say where its sequences start")

        k = self._bind_operand("k", kernel.kv_dtype, leading, kernel.kv_heads, kernel.head_dim)
        if "v" in given:
            self._bind_operand("v", kernel.kv_dtype, k.shape[:-2], kernel.kv_heads, kernel.v_head_dim)
        elif kernel.reads_v:
            raise ArgumentError("v is None, and the program reads it; give an array")
        self.max_kv_len = k.shape[-3]
        if kernel.page_size is not None:
            max_pages = self._bind_integers("page_table", self.batch, "max_pages")[1]
            self.max_kv_len = max_pages * kernel.page_size
            if self.max_kv_len > LARGEST_COUNT:
                raise self._refuse("page_table", f"its rows hold more than {LARGEST_COUNT} keys: slice it")
            if "kv_lens" not in given:
                self._constant("kv_lens", "i32", self.max_kv_len, (self.batch,))
        if "kv_lens" in given:
            self._bind_integers("kv_lens", self.batch)

    def _bind_positions(self) -> None:
        numbers = self.numbers
        for name in ("q_offsets", "kv_offsets"):
            if name in self.given and self.given[name].shape:
                self._bind_integers(name, self.batch)
            elif name in self.given:
                self._bind_integers(name)
                self._name(name, (self.batch,), (0,))
        for name, offset, length in (
            ("q_offset", numbers.q_offset, self.max_q_len),
            ("kv_offset", numbers.kv_offset, self.max_kv_len),
        ):
            if offset and not -LARGEST_COUNT <= offset <= LARGEST_COUNT - length:
                raise ArgumentError(
                    f"{name} is {offset}, and {length} positions from there overflow 32 bits; lower it"
                )
            self.names[name] = offset or 0
        self.scale = self.signature.head_dim**-0.5 if numbers.scale is None else numbers.scale
        self.names.update(
            batch=self.batch,
            scale=self.scale,
            num_splits=numbers.num_splits,
            has_q_offset=int(numbers.q_offset is not None or "q_offsets" in self.given),
        )

    def _bind_per_head(self, name: str, heads: int, shapes: tuple[tuple[int, ...], ...]) -> None:
        if self.given[name].shape not in shapes or self.given[name].dtype not in _FLOATS:
            raise self._refuse(
                name, f"give floats of shape {' or '.join(str(list(shape)) for shape in shapes)}"
            )
        layout = self._readable(name, "f32")
        self._name(name, (heads,), layout.strides if layout.shape == (heads,) else (0,))

    def _bind_sinks_and_scales(self) -> None:
        kernel = self.signature
        if not kernel.sinks:
            self._exclude("sinks", "this kernel has none; compile it with sinks=True")
        elif "sinks" not in self.given:
            raise ArgumentError(
                f"this kernel has sinks; give sinks=, a logit for each of {kernel.q_heads} heads"
            )
        else:
            self._bind_per_head("sinks", kernel.q_heads, ((kernel.q_heads,),))
        for name, number in (("k_scale", self.numbers.k_scale), ("v_scale", self.numbers.v_scale)):
            if kernel.kv_dtype != "e4m3":
                if number is not None or name in self.given:
                    raise ArgumentError(
                        f"{name} is for an e4m3 cache, and this one is {kernel.kv_dtype}; drop it"
                    )
            elif name in self.given:
                self._bind_per_head(name, kernel.kv_heads, ((kernel.kv_heads,), (1,), ()))
            else:
                self._constant(name, "f32", 1.0 if number is None else number, (kernel.kv_heads,))

    def _bind_tables(self) -> None:
        for name, table in self.signature.tables.items():
            if (self.given[name].dtype, len(self.given[name].shape)) != (table.dtype, table.ndim):
                raise self._refuse(
                    name, f"the kernel was compiled for a {table.ndim}-d array of {table.dtype}"
                )
            layout = self._readable(name, table.dtype)
            self._name(name, tuple(max(size, 1) for size in layout.shape), layout.strides)
        for name, size in self.numbers.table_sizes:
            self._constant(name, "i32", size, ())

    def _bind_results(self) -> None:
        kernel, tokens = self.signature, self.given["q"].shape[:-2]
        self.out_shape = (*tokens, kernel.q_heads, kernel.out_depth)
        dense, out = dense_layout(self.out_shape, kernel.dtype, self.device), self.given.get("out")
        if out is not None and (out.shape, out.dtype) != (dense.shape, dense.dtype):
            raise self._refuse("out", f"give {dense}")
        if out is not None and not out.is_empty and (not out.writable or _overlaps_itself(out)):
            raise self._refuse(
                "out", "it is read-only, or its elements share memory: give a fresh array, or none"
            )
        self.writes_in_place = out is not None and (out.is_empty or _tma_can_address(out))
        self._name_tiled("out", out if out is not None and self.writes_in_place else dense)

        self.lse_shape = None
        if self.numbers.return_lse:
            if not kernel.has_lse:
                raise ArgumentError("return_lse is set, but the program has no softmax; drop it")
            self.lse_shape = (*tokens[:-1], kernel.q_heads, tokens[-1])
            self.layouts["lse"] = layout = dense_layout((1, *self.lse_shape)[-3:], "f32", self.device)
            self._name("lse", layout.shape, layout.strides)


def _fits(shape: tuple[int, ...], wanted: tuple[Any, ...]) -> bool:
    matches = (isinstance(want, str) or want == size for want, size in zip(wanted, shape))
    return len(shape) == len(wanted) and all(matches)


def _tma_can_address(layout: Layout) -> bool:
    if layout.misalignment or layout.strides[-1] != 1:
        return False
    element = ELEMENT_BYTES[layout.dtype]
    return all(
        size <= 1 or (0 <= stride * element <= _LARGEST_TMA_STRIDE and stride * element % TMA_ALIGNMENT == 0)
        for size, stride in zip(layout.shape[:-1], layout.strides, strict=False)
    )


def _overlaps_itself(layout: Layout) -> bool:
    return any(size > 1 and stride == 0 for size, stride in zip(layout.shape, layout.strides, strict=True))
