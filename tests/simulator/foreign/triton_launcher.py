"""Compile a Triton or Gluon kernel with no GPU, and pack its arguments as Triton's own launcher does."""

import os
import struct
from dataclasses import dataclass

import numpy as np

os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource

from attnc.simulator import Memory, encode_tensor_map

from .case import Case

TYPE_NAMES = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "float32": "fp32",
    "float64": "fp64",
    "float8_e4m3fn": "fp8e4nv",
    "float8_e5m2": "fp8e5",
    "int8": "i8",
    "int32": "i32",
    "int64": "i64",
}
SWIZZLE_BYTES = (0, 32, 64, 128)
# Triton leaves out the tcgen05 fences.
OMISSIONS = ("tcgen05_fence",)


@dataclass
class Tiled:
    """An array passed as a tensor descriptor. Gluon also needs its layout in shared memory."""

    array: np.ndarray
    block: tuple
    layout: object = None
    # In elements, where the descriptor's differ from the array's.
    shape: tuple = None
    strides: tuple = None


def type_of(argument):
    if isinstance(argument, Tiled):
        layout = f",{argument.layout!r}" if argument.layout else ""
        block = ",".join(map(str, argument.block))
        return f"tensordesc<{TYPE_NAMES[argument.array.dtype.name]}[{block}]{layout}>"
    if isinstance(argument, np.ndarray):
        return "*" + TYPE_NAMES[argument.dtype.name]
    return "i32" if isinstance(argument, int) else "fp32"


def pack(argument, name, memory, tensor_maps):
    if isinstance(argument, np.ndarray):
        return [struct.pack("Q", memory.add(argument, name))]
    if not isinstance(argument, Tiled):
        return [struct.pack("i" if isinstance(argument, int) else "f", argument)]
    array, described = argument.array, next(tensor_maps)
    shape = argument.shape or array.shape
    strides = argument.strides or [stride // array.itemsize for stride in array.strides]
    tensor_map = encode_tensor_map(
        address=memory.add(array, name),
        element_bytes=described["elem_size"],
        dims=shape[::-1],
        strides=[stride * array.itemsize for stride in strides[-2::-1]],
        box=described["block_size"][::-1],
        swizzle=SWIZZLE_BYTES[described["swizzle"]],
    )
    sizes = [struct.pack("i", size) for size in shape]
    return [tensor_map, *sizes, *(struct.pack("q", stride) for stride in strides)]


def build(kernel, arch, arguments, constants=None, grid=(1, 1, 1), omissions=(), **options):
    constants = constants or {}
    named = dict(zip(kernel.arg_names, arguments))
    signature = {name: type_of(value) for name, value in named.items()} | dict.fromkeys(
        constants, "constexpr"
    )
    hints = {
        (position,): [["tt.divisibility", 16]]
        for position, value in enumerate(arguments)
        if isinstance(value, np.ndarray) or (isinstance(value, int) and value % 16 == 0)
    }
    source = (GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, signature, constants, hints)
    compiled = triton.compile(source, target=GPUTarget("cuda", arch, 32), options={"num_warps": 4, **options})
    metadata, memory = compiled.metadata, Memory()
    tensor_maps = iter(metadata.tensordesc_meta or ())
    params = [piece for name, value in named.items() for piece in pack(value, name, memory, tensor_maps)]
    scratch_pointers = [bytes(8)] * 2
    launch_options = {
        "grid": (grid[0] * metadata.num_ctas, *grid[1:]),
        "block": (32 * metadata.num_warps, 1, 1),
        "cluster": (metadata.num_ctas, 1, 1),
        "params": params + scratch_pointers,
        "shared_bytes": metadata.shared,
        "omissions": (*OMISSIONS, *omissions),
    }
    return Case(compiled.asm["ptx"], metadata.name, memory, launch_options)
