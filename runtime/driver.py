"""A GPU, through cuda-python's driver API. Nothing here waits for the device unless it says so."""

from __future__ import annotations

import ctypes
import threading
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from typing import Any

from ..errors import DeviceError
from .packing import TENSOR_MAP_BYTES, PackedLaunch
from .plan import Launch

# Values of cuda.h's CUtensorMapDataType (unsigned, by width), CUtensorMapSwizzle and CUtensorMapL2promotion.
_MAP_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
_MAP_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
# Bit 85 of a Blackwell tensor map, which the driver sets if the sizes look large. TMA then reads anywhere in
# the 128 KiB after the map's address for rows that are out of bounds, and our maps' sizes say nothing of the
# allocation's. The release notes of driver 595.71.05 give clearing it as the remedy.
_SPREADS_OUT_OF_BOUNDS_READS = 1 << 21
_PROMOTE_128_BYTES = 2
_FIRST_VERSION_WITH_TENSOR_MAPS = 12000
# Declared argument types would double a call's cost. Python integers go as C ints, so wrap every address.
_ENCODE_TILED = ctypes.CFUNCTYPE(ctypes.c_int)
_RoomForAlignedMap = ctypes.c_char * (2 * TENSOR_MAP_BYTES)
_UNIT_STEPS = array("I", [1] * 5).tobytes()
_REMEDIES = {
    "CUDA_ERROR_NO_DEVICE": "check nvidia-smi and CUDA_VISIBLE_DEVICES",
    "CUDA_ERROR_OUT_OF_MEMORY": "free some GPU memory",
    "CUDA_ERROR_INVALID_HANDLE": "check that the stream is alive and belongs to the arrays' GPU",
    "CUDA_ERROR_INVALID_IMAGE": "update the NVIDIA driver to one for CUDA 13",
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": "update the NVIDIA driver to one for CUDA 13",
    "CUDA_ERROR_JIT_COMPILER_NOT_FOUND": "install the whole NVIDIA driver, with libnvidia-ptxjitcompiler",
    "CUDA_ERROR_NO_BINARY_FOR_GPU": "compile for this GPU's target",
}


def _check(doing: str, result: tuple[Any, ...]) -> Any:
    if result[0]:
        name = result[0].name
        remedy = _REMEDIES.get(
            name, "an earlier kernel may have caused it: rerun with CUDA_LAUNCH_BLOCKING=1"
        )
        raise DeviceError(f"CUDA returned {name} while {doing}; {remedy}")
    return result[1] if len(result) > 1 else None


@cache
def _cuda() -> Any:
    try:
        from cuda.bindings import driver

        result = driver.cuInit(0)
    except Exception as error:  # cuda-python's error for a missing driver differs between versions
        raise DeviceError(
            f"the CUDA driver cannot be loaded ({str(error).splitlines()[0]}); install it and cuda-python, "
            "or pass host arrays to run in the simulator"
        ) from error
    _check("starting", result)
    return driver


class Gpu:
    """One device's primary context, which PyTorch, JAX and CuPy also use."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._cuda = cuda = _cuda()
        device = _check(f"opening cuda:{number}", cuda.cuDeviceGet(number))

        def attribute(name: str) -> int:
            which = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(_check(f"reading {name}", cuda.cuDeviceGetAttribute(which, device)))

        self.name = _check("reading its name", cuda.cuDeviceGetName(128, device)).split(b"\0")[0].decode()
        self.capability = (attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR"))
        self.sm_count, self.l2_bytes = attribute("MULTIPROCESSOR_COUNT"), attribute("L2_CACHE_SIZE")
        self.shared_bytes = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self._context = _check("opening its context", cuda.cuDevicePrimaryCtxRetain(device))
        self._context_handle = int(self._context)
        self._lock = threading.Lock()
        self._modules: dict[bytes, Any] = {}  # never unloaded: a captured graph may still launch them

    def __str__(self) -> str:
        return (
            f"cuda:{self.number}, a {self.name} of compute capability {'.'.join(map(str, self.capability))}"
        )

    def enter(self) -> bool:
        """Make this GPU the thread's current one. Return whether `leave` must undo that."""
        if int(self._cuda.cuCtxGetCurrent()[1] or 0) == self._context_handle:
            return False
        _check(f"switching to cuda:{self.number}", self._cuda.cuCtxPushCurrent(self._context))
        return True

    def leave(self) -> None:
        self._cuda.cuCtxPopCurrent()

    @contextmanager
    def _outside_capture(self) -> Iterator[None]:
        # While a graph is being captured, the driver refuses calls that might synchronize.
        exchange = self._cuda.cuThreadExchangeStreamCaptureMode
        relaxed = self._cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        previous = _check("setting the capture mode", exchange(relaxed))
        try:
            yield
        finally:
            exchange(previous)

    def load(self, image: bytes, launch: Launch) -> Any:
        """`image` is a cubin, or PTX that ends in a zero byte, which the driver then compiles."""
        if launch.shared_bytes > self.shared_bytes:
            raise DeviceError(
                f"{launch.function} needs {launch.shared_bytes} bytes of shared memory, and {self}, "
                f"gives a block {self.shared_bytes}; compile with a schedule of smaller tiles or fewer stages"
            )
        cuda, doing = self._cuda, f"loading {launch.function} on the {self.name}"
        with self._lock, self._outside_capture():
            if image not in self._modules:
                self._modules[image] = _check(doing, cuda.cuModuleLoadData(image))
            function = _check(doing, cuda.cuModuleGetFunction(self._modules[image], launch.function.encode()))
            if launch.shared_bytes:
                limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                _check(
                    f"asking for {launch.shared_bytes} bytes of shared memory",
                    cuda.cuFuncSetAttribute(function, limit, launch.shared_bytes),
                )
        return function

    def encode_tensor_map(
        self,
        address: int,
        element_bytes: int,
        dims: tuple[int, ...],
        strides: tuple[int, ...],
        box: tuple[int, ...],
        swizzle: int,
    ) -> bytes:
        room = _RoomForAlignedMap()
        skipped = -ctypes.addressof(room) % TENSOR_MAP_BYTES
        self.map_writer(element_bytes, dims, strides, box, swizzle, ctypes.addressof(room) + skipped)(address)
        return room.raw[skipped : skipped + TENSOR_MAP_BYTES]

    def map_writer(
        self,
        element_bytes: int,
        dims: tuple[int, ...],
        strides: tuple[int, ...],
        box: tuple[int, ...],
        swizzle: int,
        destination: int,
    ) -> Callable[[int], None]:
        """Return a function that encodes, at `destination` on the host, this tensor map over an address."""
        encode = partial(_encode_tiled(), ctypes.c_void_p(destination), _MAP_TYPES[element_bytes], len(dims))
        extents = (array("Q", dims).tobytes(), array("Q", strides).tobytes(), array("I", box).tobytes())
        # No interleave; zeros out of bounds.
        rest = (*extents, _UNIT_STEPS, 0, _MAP_SWIZZLES[swizzle], _PROMOTE_128_BYTES, 0)

        mode = ctypes.c_uint64.from_address(destination + 8) if self.capability[0] == 10 else None

        def write(address: int) -> None:
            if failure := encode(ctypes.c_void_p(address), *rest):
                raise DeviceError(
                    f"CUDA returned {self._cuda.CUresult(failure).name} for the tensor map at {address:#x} "
                    f"with sizes {dims}, byte strides {strides}, box {box} and swizzle {swizzle}; "
                    "make it contiguous"
                )
            if mode is not None:
                mode.value &= ~_SPREADS_OUT_OF_BOUNDS_READS

        return write

    def fill(self, address: int, word: int, count: int, stream: int) -> None:
        _check("filling memory", self._cuda.cuMemsetD32Async(address, word, count, stream))

    def launch(self, function: Any, packed: PackedLaunch, stream: int) -> None:
        launch, (x, y, z) = packed.launch, packed.grid
        if launch.cluster == 1 and not launch.overlaps:
            result = self._cuda.cuLaunchKernel(
                function, x, y, z, launch.threads, 1, 1, launch.shared_bytes, stream, packed.pointers, 0
            )
        else:
            config = _launch_config(
                packed.grid, launch.threads, launch.shared_bytes, launch.cluster, launch.overlaps, stream
            )
            result = self._cuda.cuLaunchKernelEx(config, function, packed.pointers, 0)
        if result[0]:
            _check(f"launching {launch.function} on a grid of {packed.grid}", result)

    def is_capturing(self, stream: int) -> bool:
        return bool(_check("asking about the stream", self._cuda.cuStreamIsCapturing(stream)))

    def synchronize(self, stream: int) -> None:
        _check("waiting for the stream", self._cuda.cuStreamSynchronize(stream))

    def read(self, address: int, count: int) -> bytearray:
        """Copy device memory to the host, and wait for it."""
        data = bytearray(count)
        if count:
            _check("copying to the host", self._cuda.cuMemcpyDtoH(data, address, count))
        return data


@lru_cache(maxsize=1024)
def _launch_config(
    grid: tuple[int, int, int], threads: int, shared_bytes: int, cluster: int, overlaps: bool, stream: int
) -> Any:
    """Building one costs more than the launch. The driver only reads it, so threads may share it."""
    cuda, attributes = _cuda(), []
    if cluster > 1:
        attribute = cuda.CUlaunchAttribute()
        attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        sizes = attribute.value.clusterDim
        sizes.x, sizes.y, sizes.z = cluster, 1, 1
        attributes.append(attribute)
    if overlaps:  # under capture, the driver turns this into a programmatic edge of the graph
        attribute = cuda.CUlaunchAttribute()
        attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        attributes.append(attribute)
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, cuda.CUstream(stream)
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


@cache
def _encode_tiled() -> Any:
    # cuda-python's own wrapper puts the map in a Python object, which is not aligned as the driver asks.
    result = _cuda().cuGetProcAddress(b"cuTensorMapEncodeTiled", _FIRST_VERSION_WITH_TENSOR_MAPS, 0)
    return _ENCODE_TILED(int(_check("finding cuTensorMapEncodeTiled", result)))


@cache
def open_gpu(number: int) -> Gpu:
    return Gpu(number)
