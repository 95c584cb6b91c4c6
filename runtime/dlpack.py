"""Reads the address and layout of any array that speaks DLPack."""

from __future__ import annotations

import ctypes
from typing import Any

from ..errors import ArgumentError
from .arrays import HOST, TMA_ALIGNMENT, Layout, dense_strides

_HOST_DEVICES, _CUDA_DEVICES = (1, 3), (2, 13)  # CPU and pinned; CUDA and managed
_TYPE_PREFIXES = {0: "i", 1: "u", 2: "f", 4: "bf"}
_SIZELESS_TYPES = {6: "bool", 10: "e4m3"}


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


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def read_dlpack(array: Any) -> tuple[int, Layout]:
    """Return the address and layout. The producer orders its pending work before the default stream."""
    capsule = array.__dlpack__()  # left unconsumed, so it releases the export when it is dropped
    tensor = _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))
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
