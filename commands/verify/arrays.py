"""Where a scenario's arrays are made: in NumPy, or in PyTorch on a device, where gigabytes take no time."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from attnc.dtypes import LONG_NAMES
from attnc.errors import DeviceError

from .arithmetic import dtype_name, numpy_dtype


class NumpyArrays:
    def normal(self, random: np.random.Generator, *shape: int) -> Any:
        return random.standard_normal(shape, np.float32)

    def full(self, shape: tuple[int, ...], value: float, dtype: str = "f32") -> Any:
        return np.full(shape, value, numpy_dtype(LONG_NAMES[dtype]))

    def cast(self, values: Any, dtype: str) -> Any:
        return values.astype(numpy_dtype(LONG_NAMES[dtype]))

    def put(self, array: np.ndarray) -> Any:
        return array

    def get(self, array: Any) -> np.ndarray:
        return np.asarray(array)


class TorchArrays:
    def __init__(self, device: Any) -> None:
        try:
            self._torch = torch = importlib.import_module("torch")
        except ImportError:
            raise DeviceError("this needs PyTorch; install a build of it for CUDA") from None
        self._device = torch.device(device)
        if self._device.type == "cuda" and not torch.cuda.is_available():
            raise DeviceError("this needs a GPU that PyTorch can use; install a build of it for CUDA")

    def normal(self, random: np.random.Generator, *shape: int) -> Any:
        generator = self._torch.Generator(self._device).manual_seed(int(random.integers(2**62)))
        return self._torch.randn(shape, dtype=self._torch.float32, device=self._device, generator=generator)

    def full(self, shape: tuple[int, ...], value: float, dtype: str = "f32") -> Any:
        element = getattr(self._torch, LONG_NAMES[dtype])
        return self._torch.full(shape, value, dtype=element, device=self._device)

    def cast(self, values: Any, dtype: str) -> Any:
        return values.to(getattr(self._torch, LONG_NAMES[dtype]))

    def put(self, array: np.ndarray) -> Any:
        """Copy the whole buffer under a view, so that its strides, offset and surroundings survive."""
        torch, dtype, owner = self._torch, getattr(self._torch, array.dtype.name), array
        if array.size == 0:
            return torch.empty(array.shape, dtype=dtype, device=self._device)
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        raw = torch.from_numpy(owner.ravel("K").view(np.uint8).copy()).to(self._device)
        strides = [stride // array.itemsize for stride in array.strides]
        offset = (array.ctypes.data - owner.ctypes.data) // array.itemsize
        return raw.view(dtype).as_strided(array.shape, strides, offset)

    def get(self, array: Any) -> np.ndarray:
        return np.asarray(array.cpu().double().numpy().astype(numpy_dtype(dtype_name(array))))


Arrays = NumpyArrays | TorchArrays
NUMPY = NumpyArrays()
