"""The least that attnc needs of a GPU array: DLPack, and an array API that can allocate."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from attnc.dtypes import LONG_NAMES, dtype_name
from attnc.errors import DeviceError
from attnc.runtime import dlpack
from attnc.runtime.arrays import dense_strides
from attnc.runtime.driver import open_gpu

from ..verify.arithmetic import numpy_dtype


class Memory(Protocol):
    dlpack_device: tuple[int, int]

    def allocate(self, count: int) -> int: ...

    def copy(self, destination: int, source: int, count: int) -> None: ...


class GpuMemory:
    """Frees nothing: each check has a short process of its own."""

    def __init__(self, number: int) -> None:
        open_gpu(number).enter()
        from cuda.bindings import driver

        self._driver = driver
        self.dlpack_device = (dlpack.CUDA, number)

    def allocate(self, count: int) -> int:
        status, address = self._driver.cuMemAlloc(count)
        if status:
            raise DeviceError(
                f"CUDA returned {status.name} while allocating {count} bytes; free some GPU memory"
            )
        return int(address)

    def copy(self, destination: int, source: int, count: int) -> None:
        """With unified addressing, the driver knows which of the two is on the host."""
        (status,) = self._driver.cuMemcpy(destination, source, count)
        if status:
            raise DeviceError(
                f"CUDA returned {status.name} while copying {count} bytes; a kernel may have faulted"
            )


class DeviceArray:
    """A dense array, or a view of one with its axes permuted. Its `device` is its Memory."""

    def __init__(self, values: np.ndarray, device: Memory) -> None:
        values = np.ascontiguousarray(values)
        self.dtype, self.device = values.dtype, device
        self._address = device.allocate(max(values.nbytes, 1))
        device.copy(self._address, values.ctypes.data, values.nbytes)
        self._view(values.shape, dense_strides(values.shape))

    def _view(self, shape: Sequence[int], strides: Sequence[int]) -> None:
        self.shape, self._strides = tuple(shape), strides
        dtype = dtype_name(self.dtype)
        self._export = dlpack.Export(self._address, self.device.dlpack_device, dtype, shape, strides)

    def permuted(self, axes: Sequence[int]) -> DeviceArray:
        view = copy.copy(self)
        view._view([self.shape[axis] for axis in axes], [self._strides[axis] for axis in axes])
        return view

    def to_numpy(self) -> np.ndarray:
        raw = np.empty(math.prod(self.shape) * self.dtype.itemsize, np.uint8)
        self.device.copy(raw.ctypes.data, self._address, raw.nbytes)
        return np.ndarray(
            self.shape, self.dtype, raw, strides=[s * self.dtype.itemsize for s in self._strides]
        )

    def __dlpack__(self, **options: Any) -> Any:
        return self._export.capsule()

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device.dlpack_device

    def __array_namespace__(self) -> _Namespace:
        return _Namespace()


class _Namespace:
    permute_dims = staticmethod(DeviceArray.permuted)

    def __init__(self) -> None:
        vars(self).update({name: numpy_dtype(name) for name in LONG_NAMES.values()})

    def empty(self, shape: tuple[int, ...], *, dtype: np.dtype, device: Memory) -> DeviceArray:
        """Every bit is set, which is NaN in each float type, so that an unwritten result shows."""
        junk = np.full(math.prod(shape) * dtype.itemsize, 0xFF, np.uint8)
        return DeviceArray(junk.view(dtype).reshape(shape), device)
