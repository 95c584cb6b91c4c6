"""Calls a bundle's C functions with the arguments that its Python kernel takes."""

import ctypes
from ctypes import (
    POINTER,
    Structure,
    byref,
    c_char_p,
    c_double,
    c_int32,
    c_int64,
    c_size_t,
    c_uint64,
    c_void_p,
)
from dataclasses import dataclass

from attnc.runtime import frameworks
from attnc.runtime.arrays import Layout, dense_strides

from .c_programs import STRICT, run

# These numbers and layouts are promised to programs that are already compiled.
_IN_ORDER = "bool i8 u8 i16 i32 i64 e4m3 f16 bf16 f32 f64 e5m2"
DTYPES = {name: code for code, name in enumerate(_IN_ORDER.split(), 1)}
BAD_ARGUMENT, WRONG_GPU, DRIVER_ERROR = 1, 2, 3
NUMBER_OR_ARRAY = ("q_offset", "kv_offset", "q_scale", "k_scale", "v_scale")


class Array(Structure):
    _fields_ = (
        ("data", c_uint64),
        ("dtype", c_int32),
        ("ndim", c_int32),
        ("shape", c_int64 * 8),
        ("strides", POINTER(c_int64)),
    )


class Table(Structure):
    _fields_ = (("name", c_char_p), ("array", Array))


class Number(Structure):
    _fields_ = (("value", c_double), ("given", c_int64))


class Call(Structure):
    _fields_ = (
        ("size", c_size_t),
        *((name, Array) for name in ("q", "k", "v", "out", "lse", "cu_seqlens_q", "cu_seqlens_k", "q_lens")),
        *((name, Array) for name in ("kv_lens", "cache_lens", "page_table", "sinks")),
        *((name, Number) for name in ("scale", *NUMBER_OR_ARRAY)),
        *((f"{name}s", Array) for name in NUMBER_OR_ARRAY),
        ("num_splits", c_int64),
        ("tables", POINTER(Table)),
        ("table_count", c_size_t),
        ("arrays", POINTER(Table)),
        ("array_count", c_size_t),
        ("max_q_len", Number),
        ("dropout_p", Number),
    )


class Gradients(Structure):
    _fields_ = (
        ("size", c_size_t),
        *((name, Array) for name in ("d_out", "d_lse", "d_q", "d_k", "d_v", "d_sinks")),
        ("d_tables", POINTER(Table)),
        ("d_table_count", c_size_t),
        ("d_arrays", POINTER(Table)),
        ("d_array_count", c_size_t),
    )


FIRST_RELEASES_SIZE = Call.arrays.offset


@dataclass
class Ghost:
    """An array on a fake GPU. It has no memory, so it can be of any size."""

    dtype: str
    shape: tuple
    address: int
    strides: tuple | None = None
    device: int = 0

    def __dlpack__(self):
        raise NotImplementedError

    def for_c(self):
        strides = None if self.strides is None else (c_int64 * len(self.strides))(*self.strides)
        return Array(self.address, DTYPES[self.dtype], len(self.shape), self.shape, strides)


class Ghosts(frameworks.Framework):
    """Puts what Python allocates where the C call has it."""

    synchronous = False
    addresses: dict

    def describe(self, array):
        strides = dense_strides(array.shape) if array.strides is None else array.strides
        return array.address, Layout(array.shape, strides, array.dtype, array.device, array.address % 16)

    def empty(self, like, shape, dtype):
        address = self.addresses[dtype] if dtype in self.addresses else next(self.addresses["in turn"])
        return Ghost(dtype, shape, address, device=like.device), address


GHOSTS = frameworks.FRAMEWORKS[Ghost] = Ghosts()


class Refused(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


def c_call(arguments):
    call, others = Call(ctypes.sizeof(Call)), {}
    for name, value in arguments.items():
        name = {"kv_cache": "k", "kv_scale": "k_scale", "extra_kv_cache": "extra_k"}.get(name, name)
        if name == "tables":
            call.tables, call.table_count = _list(value)
        elif isinstance(value, tuple):
            call.out = value[0].for_c()
            others |= {f"out{n}": array for n, array in enumerate(value) if n}
        elif isinstance(value, Ghost) and not hasattr(call, name):
            others[name] = value
        elif isinstance(value, Ghost):
            setattr(call, name + "s" * (name in NUMBER_OR_ARRAY), value.for_c())
        elif value is not None:
            setattr(call, name, value if name == "num_splits" else Number(value, 1))
    if others:
        call.arrays, call.array_count = _list(others)
    return call


def _list(arrays):
    return (Table * len(arrays))(*(Table(name.encode(), x.for_c()) for name, x in arrays.items())), len(
        arrays
    )


def c_gradients(d_tables=None, **arrays):
    gradients, given = Gradients(ctypes.sizeof(Gradients)), {name: x for name, x in arrays.items() if x}
    for name in [name for name in given if hasattr(gradients, name)]:
        setattr(gradients, name, given.pop(name).for_c())
    gradients.d_tables, gradients.d_table_count = _list(d_tables or {})
    gradients.d_arrays, gradients.d_array_count = _list(given)
    return gradients


class Launcher:
    def __init__(self, folder, library):
        (source,) = folder.glob("*.c")
        # Undefined behaviour, such as an overflow or an index past an array, stops the process.
        checked = ["-fsanitize=undefined", "-fsanitize-undefined-trap-on-error"]
        run("cc", "-shared", "-fPIC", *STRICT, *checked, source, "-ldl", "-o", library)
        self._library, self._prefix = ctypes.CDLL(str(library)), source.stem

    def call(self, function, *arguments):
        error = ctypes.create_string_buffer(1024)
        if status := getattr(self._library, f"{self._prefix}_{function}")(*arguments, error):
            raise Refused(status, error.value.decode())

    def open(self):
        kernel = c_void_p()
        self.call("open", byref(kernel))
        return kernel

    def close(self, kernel):
        getattr(self._library, f"{self._prefix}_close")(kernel)

    def workspace_bytes(self, kernel, call):
        count = c_size_t()
        self.call("workspace_bytes", kernel, byref(call), byref(count))
        return count.value

    def launch(self, kernel, call, workspace=1 << 45, size=1 << 60, stream=0):
        self.call("launch", kernel, byref(call), c_void_p(workspace), c_size_t(size), c_void_p(stream))

    def backward_workspace_bytes(self, kernel, call, gradients):
        count = c_size_t()
        self.call("backward_workspace_bytes", kernel, byref(call), byref(gradients), byref(count))
        return count.value

    def backward(self, kernel, call, gradients, workspace=1 << 45, size=1 << 60, stream=0):
        memory = c_void_p(workspace), c_size_t(size), c_void_p(stream)
        self.call("backward", kernel, byref(call), gradients and byref(gradients), *memory)
