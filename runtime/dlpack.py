"""Reads the address and layout of any array that speaks DLPack, and describes attnc's own in it."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

from attnc.dtypes import ELEMENT_BYTES
from attnc.errors import ArgumentError

from .arrays import HOST, TMA_ALIGNMENT, Layout, dense_strides

CPU, CUDA = 1, 2
_HOST_DEVICES, _CUDA_DEVICES = (CPU, 3), (CUDA, 13)  # CPU and pinned; CUDA and managed
_TYPE_PREFIXES = {0: "i", 1: "u", 2: "f", 4: "bf"}
_SIZELESS_TYPES = {6: "bool", 10: "e4m3", 12: "e5m2"}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _ManagedTensor(ctypes.Structure):
    _fields_ = (("tensor", _Tensor), ("manager", ctypes.c_void_p), ("deleter", ctypes.c_void_p))


_CAPSULE_NAME = b"dltensor"  # a capsule points to its name, and does not copy it
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def read_dlpack(array: Any) -> tuple[int, Layout]:
    """Return the address and layout. The producer orders its pending work before the default stream."""
    capsule = array.__dlpack__()  # left unconsumed, so it releases the export when it is dropped
    tensor = _Tensor.from_address(_capsule_pointer(capsule, _CAPSULE_NAME))
    if tensor.device_type not in _HOST_DEVICES + _CUDA_DEVICES:
        raise ArgumentError(f"it is on DLPack device type {tensor.device_type}; move it to CUDA or the host")
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else dense_strides(shape)
    prefix = _TYPE_PREFIXES.get(tensor.code, f"DLPack type {tensor.code} of width ")
    dtype = _SIZELESS_TYPES.get(tensor.code, f"{prefix}{tensor.bits}")
    if tensor.lanes != 1:
        dtype += f"x{tensor.lanes}"
    device = HOST if tensor.device_type in _HOST_DEVICES else tensor.device_id
    address = tensor.data + tensor.byte_offset
    return address, Layout(shape, strides, dtype, device, address % TMA_ALIGNMENT)


class Export:
    """Memory, as DLPack describes it. It has no deleter, so it must outlive whatever takes its capsules."""

    def __init__(
        self, address: int, device: tuple[int, int], dtype: str, shape: Sequence[int], strides: Sequence[int]
    ) -> None:
        bits, extents = 8 * ELEMENT_BYTES[dtype], ctypes.c_int64 * len(shape)
        codes = {f"{prefix}{bits}": code for code, prefix in _TYPE_PREFIXES.items()}
        codes |= {name: code for code, name in _SIZELESS_TYPES.items()}
        tensor = _Tensor(
            address, *device, len(shape), codes[dtype], bits, 1, extents(*shape), extents(*strides)
        )
        self._managed = _ManagedTensor(tensor)

    def capsule(self) -> Any:
        return _new_capsule(ctypes.addressof(self._managed), _CAPSULE_NAME, None)
