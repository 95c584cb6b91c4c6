"""Tiled tensor maps: the simulator's stand-in for `cuTensorMapEncodeTiled`, and the boxes they describe."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from .errors import IllegalInstruction, InvalidLaunch
from .lanes import Array
from .memory import Memory

TENSOR_MAP_BYTES = 128
_MAGIC = b"TMAP"
_MAX_RANK = 5
_LAYOUT = struct.Struct("<4sBBHQ5Q4Q5H")


def encode_tensor_map(
    *,
    address: int,
    element_bytes: int,
    dims: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    swizzle: int,
) -> bytes:
    """Describe a tensor to TMA, in 128 bytes that only the simulator can read.

    `dims` and `box` count elements, innermost first; `strides` are in bytes, for `dims[1:]`. Elements out of
    bounds load as zero and are not stored. What the driver would refuse raises `InvalidLaunch`.
    """
    rank = len(dims)

    def require(condition: bool, message: str) -> None:
        if not condition:
            raise InvalidLaunch(f"tensor map: {message}")

    require(1 <= rank <= _MAX_RANK, f"rank {rank} is not between 1 and {_MAX_RANK}")
    require(len(box) == rank, f"rank {rank} needs {rank} box sizes, not {len(box)}")
    require(len(strides) == rank - 1, f"rank {rank} needs {rank - 1} strides, not {len(strides)}")
    require(element_bytes in (1, 2, 4, 8), f"elements have 1, 2, 4 or 8 bytes, not {element_bytes}")
    require(swizzle in (0, 32, 64, 128), f"swizzle is 0, 32, 64 or 128, not {swizzle}")
    require(address >= 0 and address % 16 == 0, f"address {address:#x} is not a multiple of 16")
    require(all(1 <= size <= 2**32 for size in dims), f"dims {tuple(dims)} must be between 1 and 2**32")
    require(
        all(0 <= stride < 2**40 and stride % 16 == 0 for stride in strides),
        f"strides {tuple(strides)} must be multiples of 16 bytes below 2**40",
    )
    require(all(1 <= size <= 256 for size in box), f"box {tuple(box)} must be between 1 and 256")
    row = box[0] * element_bytes
    require(row % 16 == 0, f"a box row of {row} bytes is not a multiple of 16")
    require(not swizzle or row <= swizzle, f"a box row of {row} bytes exceeds the {swizzle}-byte swizzle")
    padding = [0] * (_MAX_RANK - rank)
    fields = [*dims, *padding, *strides, *padding, *box, *padding]
    return _LAYOUT.pack(_MAGIC, rank, element_bytes, swizzle, address, *fields).ljust(TENSOR_MAP_BYTES, b"\0")


@dataclass(frozen=True)
class TensorMap:
    address: int
    element_bytes: int
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int

    @property
    def box_bytes(self) -> int:
        return math.prod(self.box) * self.element_bytes

    def empty_box(self) -> Array:
        return np.zeros(self.box[::-1], f"u{self.element_bytes}")

    def address_of(self, corner: Sequence[int]) -> int:
        """The address of an element, before it wraps."""
        strides = (self.element_bytes, *self.strides)
        return self.address + sum(index * stride for index, stride in zip(corner, strides, strict=True))

    def window(
        self, memory: Memory, corner: Sequence[int], *, write: bool
    ) -> tuple[Array, tuple[slice, ...]] | None:
        """The part of the box at `corner` that is in bounds: a view of it, and its place in the box."""
        starts = [max(0, start) for start in corner]
        sizes = [
            min(origin + size, limit) - start
            for origin, size, limit, start in zip(corner, self.box, self.dims, starts, strict=True)
        ]
        if tuple(sizes) != self.box and not write:
            # For what is out of bounds the hardware still reads, from the map's address: an H100 faults if
            # nothing is there.
            memory.bytes_at(self.address, self.element_bytes, write=False)
        if min(sizes) <= 0:
            return None
        strides = (self.element_bytes, *self.strides)
        span = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        first = self.address_of(starts) % 2**64  # addresses wrap, which Triton's ragged descriptors rely on
        data = memory.bytes_at(first, span + self.element_bytes, write=write)
        view: Array = np.ndarray(sizes[::-1], f"u{self.element_bytes}", data, 0, strides[::-1])
        inside = [
            slice(start - origin, start - origin + size)
            for origin, start, size in zip(corner, starts, sizes, strict=True)
        ]
        return view, tuple(inside[::-1])


@lru_cache(maxsize=256)
def decode_tensor_map(encoded: bytes) -> TensorMap:
    magic, rank, element_bytes, swizzle, address, *fields = _LAYOUT.unpack_from(encoded)
    if magic != _MAGIC:
        raise IllegalInstruction("the tensor map operand does not point at the result of encode_tensor_map")
    dims, strides, box = fields[:rank], fields[5 : 4 + rank], fields[9 : 9 + rank]
    return TensorMap(address, element_bytes, tuple(dims), tuple(strides), tuple(box), swizzle)
