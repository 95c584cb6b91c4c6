"""A GPU, through cuda-python's driver API. Nothing here waits for the device unless it says so.

The few functions that every call needs are called through ctypes, with arguments that were converted
beforehand, which takes a fraction of the time. They have no declared argument types, so a Python integer goes
as a C int, and every address must be wrapped.
"""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_void_p
from functools import cache, partial
from typing import Any, NamedTuple

from attnc.errors import DeviceError

from .arrays import host_bytes
from .locks import ForkSafeLock
from .packing import TENSOR_MAP_BYTES, PackedLaunch
from .plan import Launch, TensorMap

# Values of cuda.h's CUtensorMapDataType, CUtensorMapSwizzle and CUtensorMapL2promotion. Only an addition
# looks at the type, and it adds FP32.
_MAP_TYPES = {1: 0, 2: 1, 4: 7, 8: 4}
_MAP_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
# Bit 85 of a Blackwell tensor map, which the driver sets if the sizes look large. TMA then reads anywhere in
# the 128 KiB after the map's address for rows that are out of bounds, and our maps' sizes say nothing of the
# allocation's. The release notes of driver 595.71.05 give clearing it as the remedy.
_SPREADS_OUT_OF_BOUNDS_READS = 1 << 21
_BLACKWELL = range(10, 13)  # major compute capabilities
_PROMOTE_128_BYTES = 2
_LOW_ADDRESS_BITS = 0xFFF0
_FIRST_VERSION_WITH_TENSOR_MAPS = 12000
_LARGEST_PORTABLE_CLUSTER = 8
_CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6  # values of CUlaunchAttributeID
_MAY_WAIT, _NEVER_WAITS = (
    ctypes.CFUNCTYPE(ctypes.c_int),
    ctypes.PYFUNCTYPE(ctypes.c_int),
)  # which keeps the GIL
_Handle = ctypes.c_uint64 * 1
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


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_int), ("padding", ctypes.c_int), ("value", ctypes.c_uint * 16))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_uint64),
        ("attributes", ctypes.POINTER(_LaunchAttribute)),
        ("attribute_count", ctypes.c_uint),
    )


class MapEncoder(NamedTuple):
    """`encode(address)` makes a tensor map again, with the sizes that the other two then hold."""

    encode: Callable[[int], None]
    dims: Any
    strides: Any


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
        self._current_context = _bare("cuCtxGetCurrent", _NEVER_WAITS)
        self._lock = ForkSafeLock()
        self._modules: dict[bytes, Any] = {}  # never unloaded: a captured graph may still launch them

    def __str__(self) -> str:
        return (
            f"cuda:{self.number}, a {self.name} of compute capability {'.'.join(map(str, self.capability))}"
        )

    def enter(self) -> bool:
        """Make this GPU the thread's current one. Return whether `leave` must undo that."""
        self._current_context(current := _Handle())
        if current[0] == self._context_handle:
            return False
        _check(f"switching to cuda:{self.number}", self._cuda.cuCtxPushCurrent(self._context))
        return True

    def context_query(self) -> tuple[Callable[[], Any], Any, int]:
        """For one thread at a time: a query, the word that it fills, and what that is if this is current."""
        current = _Handle()
        return (
            partial(self._current_context, current),
            memoryview(current).cast("B").cast("Q"),
            self._context_handle,
        )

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
            if launch.cluster > _LARGEST_PORTABLE_CLUSTER:
                allowed = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
                _check(
                    f"asking for clusters of {launch.cluster}", cuda.cuFuncSetAttribute(function, allowed, 1)
                )
        return function

    def clusters_that_fit(self, function: Any, launch: Launch) -> int:
        """A cluster's SMs must lie in one GPC, so some SMs may be left over."""
        attributes, count = _attributes(launch.cluster, False), ctypes.c_int()
        config = _LaunchConfig(
            (launch.cluster, 1, 1), (launch.threads, 1, 1), launch.shared_bytes, 0, attributes, 1
        )
        ask = _bare("cuOccupancyMaxActiveClusters")
        with self._outside_capture():
            if failure := ask(ctypes.byref(count), c_void_p(int(function)), ctypes.byref(config)):
                _fail(f"asking how many clusters of {launch.function} fit", failure)
        if count.value < 1:
            raise DeviceError(
                f"{launch.function} needs clusters of {launch.cluster} CTAs, and none fits on {self}; "
                "compile with a schedule that has ctas=1 and fewer cluster_splits"
            )
        return count.value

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
        home = ctypes.addressof(room) + skipped
        extents = (array("Q", dims).tobytes(), array("Q", strides).tobytes(), array("I", box).tobytes())
        # No interleave; zeros out of bounds.
        rest = (*extents, _UNIT_STEPS, 0, _MAP_SWIZZLES[swizzle], _PROMOTE_128_BYTES, 0)
        encode = _bare("cuTensorMapEncodeTiled", _NEVER_WAITS)
        if failure := encode(c_void_p(home), _MAP_TYPES[element_bytes], len(dims), c_void_p(address), *rest):
            raise DeviceError(
                f"CUDA returned {self._cuda.CUresult(failure).name} for the tensor map at {address:#x} "
                f"with sizes {dims}, byte strides {strides}, box {box} and swizzle {swizzle}; "
                "make it contiguous"
            )
        if self.capability[0] in _BLACKWELL:
            _confine_reads(home)
        return room.raw[skipped : skipped + TENSOR_MAP_BYTES]

    def map_encoder(self, home: int, tensor_map: TensorMap) -> MapEncoder:
        """`home` is where the map lies on the host."""
        rank, start, is_blackwell = len(tensor_map.dims), c_void_p(), self.capability[0] == 10
        dims, strides = (ctypes.c_uint64 * rank)(), (ctypes.c_uint64 * rank)()
        box, swizzle = array("I", tensor_map.box).tobytes(), _MAP_SWIZZLES[tensor_map.swizzle]
        rest = (start, dims, strides, box, _UNIT_STEPS, 0, swizzle, _PROMOTE_128_BYTES, 0)
        arguments = (c_void_p(home), _MAP_TYPES[tensor_map.element_bytes], rank, *rest)
        encode_tiled = _bare("cuTensorMapEncodeTiled", _NEVER_WAITS)

        def encode(address: int) -> None:
            start.value = address
            if failure := encode_tiled(*arguments):
                _fail(f"making a tensor map with sizes {dims[:]} and byte strides {strides[:-1]}", failure)
            if is_blackwell:
                _confine_reads(home)

        return MapEncoder(encode, *(memoryview(words).cast("B").cast("Q") for words in (dims, strides)))

    def map_mover(self, home: int) -> Callable[[int], None]:
        """Return a function that points the tensor map at `home`, on the host, at another address."""
        replace, tensor_map, start = (
            _bare("cuTensorMapReplaceAddress", _NEVER_WAITS),
            c_void_p(home),
            c_void_p(),
        )
        is_blackwell = self.capability[0] in _BLACKWELL

        def move(address: int) -> None:
            start.value = address
            if failure := replace(tensor_map, start):
                _fail(f"moving a tensor map to {address:#x}", failure)
            if is_blackwell:
                _confine_reads(home)

        words = memoryview(host_bytes(home, TENSOR_MAP_BYTES)).cast("B").cast("Q")
        switched = self.enter()
        try:
            return partial(words.__setitem__, 0) if _moves_by_first_word(words, move) else move
        finally:
            if switched:
                self.leave()

    def fill(self, address: int, word: int, count: int, stream: int) -> None:
        if failure := _bare("cuMemsetD32Async")(c_void_p(address), word, c_void_p(count), c_void_p(stream)):
            _fail("filling memory", failure)

    def launcher(self, function: Any, packed: PackedLaunch) -> tuple[Callable[[int], None], Any]:
        """For one thread at a time: what launches `packed`, as it then is, on a stream; and its grid."""
        plan, attributes = packed.launch, _attributes(packed.launch.cluster, packed.overlaps)
        config = _LaunchConfig(
            packed.grid, (plan.threads, 1, 1), plan.shared_bytes, 0, attributes, len(attributes)
        )
        arguments = (ctypes.byref(config), c_void_p(int(function)), c_void_p(packed.pointers), None)
        launch_kernel = _bare("cuLaunchKernelEx")

        def launch(stream: int) -> None:
            config.stream = stream
            if failure := launch_kernel(*arguments):
                # Naming `packed` here keeps the parameters' memory alive.
                _fail(f"launching {packed.launch.function} on a grid of {tuple(config.grid)}", failure)

        return launch, memoryview(config.grid).cast("B").cast("I")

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


def _moves_by_first_word(words: memoryview, move: Callable[[int], None]) -> bool:
    """A tensor map is opaque. So watch the driver move this one, to see whether a store does the same."""
    address, *rest = original = words.tolist()
    try:
        for other in (address & ~_LOW_ADDRESS_BITS, address | _LOW_ADDRESS_BITS):
            move(other)
            if words.tolist() != [other, *rest]:
                return False
        return True
    except DeviceError:
        return False
    finally:
        words[:] = array("Q", original)


def _confine_reads(tensor_map: int) -> None:
    ctypes.c_uint64.from_address(tensor_map + 8).value &= ~_SPREADS_OUT_OF_BOUNDS_READS


@cache
def _attributes(cluster: int, overlaps: bool) -> Any:
    attributes = [_LaunchAttribute(_CLUSTER_DIMENSION, 0, (cluster, 1, 1))] if cluster > 1 else []
    if overlaps:  # under capture, the driver turns this into a programmatic edge of the graph
        attributes.append(_LaunchAttribute(_PROGRAMMATIC_STREAM_SERIALIZATION, 0, (1,)))
    return (_LaunchAttribute * len(attributes))(*attributes)


@cache
def _bare(name: str, prototype: Any = _MAY_WAIT) -> Any:
    result = _cuda().cuGetProcAddress(name.encode(), _FIRST_VERSION_WITH_TENSOR_MAPS, 0)
    if not (address := int(_check(f"finding {name}", result) or 0)):
        raise DeviceError(f"the CUDA driver has no {name}; update it to one for CUDA 13")
    return prototype(address)


def _fail(doing: str, status: int) -> None:
    _check(doing, (_cuda().CUresult(status),))


@cache
def open_gpu(number: int) -> Gpu:
    return Gpu(number)
