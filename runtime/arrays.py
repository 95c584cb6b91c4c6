"""What the runtime knows about an array, whichever framework made it."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

from attnc.dtypes import ELEMENT_BYTES, LONG_NAMES

HOST = -1  # the device number of host memory
TMA_ALIGNMENT = 16
_LARGEST_TMA_STRIDE = 2**40 - 1


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements; negative where a kernel cannot follow them
    dtype: str
    device: int
    misalignment: int = 0  # the address, modulo TMA_ALIGNMENT
    writable: bool = True

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def span_bytes(self) -> int:
        """From the first element to the end of the last."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return 0 if self.is_empty else (last + 1) * ELEMENT_BYTES[self.dtype]

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size or 1
    return tuple(reversed(strides))


def dense_layout(shape: tuple[int, ...], dtype: str, device: int) -> Layout:
    return Layout(shape, dense_strides(shape), dtype, device)


def element_strides(byte_strides: Sequence[int], element_bytes: int) -> tuple[int, ...]:
    return tuple([-1 if stride % element_bytes else stride // element_bytes for stride in byte_strides])


def describe_device(device: int) -> str:
    return "the host" if device == HOST else f"cuda:{device}"


def numpy_dtype(dtype: str) -> Any:
    import numpy as np

    if dtype in ("bf16", "e4m3", "e5m2"):
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, LONG_NAMES[dtype]))
    return np.dtype(LONG_NAMES[dtype])


def host_bytes(address: int, count: int) -> Any:
    """Return host memory as a buffer, without a copy."""
    return (ctypes.c_uint8 * count).from_address(address)


def numpy_view(memory: Any, layout: Layout) -> Any:
    import numpy as np

    dtype = numpy_dtype(layout.dtype)
    if layout.is_empty:
        return np.empty(layout.shape, dtype)
    return np.ndarray(layout.shape, dtype, memory, strides=[s * dtype.itemsize for s in layout.strides])


def has_aligned_rows(layout: Layout, alignment: int) -> bool:
    if layout.misalignment % alignment or layout.strides[-1] != 1:
        return False
    element = ELEMENT_BYTES[layout.dtype]
    return all(
        size <= 1 or (0 <= stride * element <= _LARGEST_TMA_STRIDE and stride * element % alignment == 0)
        for size, stride in zip(layout.shape[:-1], layout.strides, strict=False)
    )
