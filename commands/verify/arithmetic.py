"""The few float64 operations that the reference needs, on NumPy arrays or on PyTorch tensors."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from .tape import Taped, gradients, plain

TF32 = "tf32"
E4M3 = "float8_e4m3fn"

# A function's results, and the function from their gradients to those of its inputs.
Pullback = tuple[list[Any], Callable[[Sequence[Any]], list[Any]]]


def _to_tf32(bits: Any) -> Any:
    """Round FP32's 23 bits of fraction to the nearest 10, with ties away from zero."""
    return (bits + 0x1000) & ~0x1FFF


class NumpyArithmetic:
    scores_at_once = 1 << 22

    def __init__(self) -> None:
        self.module: Any = np

    def wide(self, values: Any) -> Any:
        return np.asarray(values).astype(np.float64)

    def indices(self, values: Any) -> Any:
        return np.asarray(values, np.int64)

    def rounded(self, values: Any, dtype: str) -> Any:
        if isinstance(values, Taped):
            return values.rounded(lambda each: self.rounded(each, dtype))
        if dtype == TF32:
            return _to_tf32(values.astype(np.float32).view(np.int32)).view(np.float32).astype(np.float64)
        return values.astype(numpy_dtype(dtype)).astype(np.float64)

    def stored(self, values: Any, dtype: str) -> Any:
        return values.astype(numpy_dtype(dtype))

    def reinterpreted(self, values: Any, dtype: str) -> Any:
        return np.ascontiguousarray(values).view(numpy_dtype(dtype))

    def take(self, values: Any, indices: Any) -> Any:
        return values[indices]

    def to_numpy(self, values: Any) -> np.ndarray:
        return np.asarray(values)

    def pullback(self, function: Callable[..., list[Any]], inputs: Sequence[Any]) -> Pullback:
        results = function(*(taped := [Taped(each) for each in inputs]))
        return [plain(result) for result in results], lambda d_results: gradients(results, d_results, taped)


class TorchArithmetic:
    """Stays on the tensors' device, where float64 is quick enough for a benchmark's shapes."""

    scores_at_once = 1 << 26

    def __init__(self, device: Any) -> None:
        self.module: Any = importlib.import_module("torch")
        self.device = device

    def wide(self, values: Any) -> Any:
        return self.module.as_tensor(values, dtype=self.module.float64, device=self.device)

    def indices(self, values: Any) -> Any:
        return self.module.as_tensor(values, dtype=self.module.int64, device=self.device)

    def rounded(self, values: Any, dtype: str) -> Any:
        if dtype == TF32:
            return _to_tf32(values.float().view(self.module.int32)).view(self.module.float32).double()
        return values.to(getattr(self.module, dtype)).double()

    def stored(self, values: Any, dtype: str) -> Any:
        return values.to(getattr(self.module, dtype))

    def reinterpreted(self, values: Any, dtype: str) -> Any:
        return values.contiguous().view(getattr(self.module, dtype))

    def take(self, values: Any, indices: Any) -> Any:
        # PyTorch indexes FP8 tensors on some devices only, but bytes on all of them.
        if values.element_size() == 1:
            return values.view(self.module.uint8)[indices].view(values.dtype)
        return values[indices]

    def to_numpy(self, values: Any) -> np.ndarray:
        return np.asarray(values.cpu().numpy())

    def pullback(self, function: Callable[..., list[Any]], inputs: Sequence[Any]) -> Pullback:
        with self.module.enable_grad():
            results, back = self.module.func.vjp(function, *inputs)
        return results, lambda d_results: list(back([self.wide(each) for each in d_results]))


Arithmetic = NumpyArithmetic | TorchArithmetic


def arithmetic_for(array: Any) -> Arithmetic:
    is_tensor = type(array).__module__.partition(".")[0] == "torch"
    return TorchArithmetic(array.device) if is_tensor else NumpyArithmetic()


def dtype_name(array: Any) -> str:
    """Return the name that NumPy and PyTorch share, such as `bfloat16`."""
    return str(array.dtype).removeprefix("torch.")


def numpy_dtype(name: str) -> np.dtype:
    return np.dtype(getattr(ml_dtypes, name, name))
