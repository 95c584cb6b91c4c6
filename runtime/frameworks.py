"""Reads, allocates and copies the arrays of each framework, without importing any."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from attnc.dtypes import LONG_NAMES, dtype_name
from attnc.errors import ArgumentError, shown

from .arrays import HOST, TMA_ALIGNMENT, Layout, dense_strides, element_strides, numpy_dtype

_LEGACY_STREAM = 1  # CUDA's other name for stream 0

# An expression of an array, {0}, and the values that are its {1} and so on. It gives the address of an array
# with the type and layout of the one that it was made from. For any other, it is false or raises.
Guard = tuple[str, tuple[Any, ...]]
# From an array, a shape and its dense strides: a new array of a fixed type beside it, and its address.
Allocator = Callable[[Any, tuple[tuple[int, ...], tuple[int, ...]]], tuple[Any, int]]


class Framework:
    """Any DLPack producer. The subclasses know their framework's allocator and streams."""

    # Shows no stream, so a call waits for its inputs, and for its kernel before it returns.
    synchronous = True

    def describe(self, array: Any) -> tuple[int, Layout]:
        from .dlpack import read_dlpack

        return read_dlpack(array)

    def probe(self, array: Any) -> tuple[int, Hashable]:
        """Return the address, and something that differs whenever the layout does. Runs on every call."""
        return self.describe(array)

    def measure(self, array: Any) -> tuple[int, tuple[int, ...], tuple[int, ...], Hashable]:
        """Return the address, the shape, the strides, and something that differs whenever the rest does."""
        address, layout = self.describe(array)
        return address, layout.shape, layout.strides, layout[2:]

    def outline(self, array: Any, paged: bool) -> Hashable:
        """Return what differs with the type, the device, the rank and the sizes that are no lengths."""
        layout = self.describe(array)[1]
        return len(layout.shape), layout.shape[-2:], paged and layout.shape[1], layout.dtype, layout.device

    def guard(self, array: Any) -> Guard:
        kind, layout = type(array), self.probe(array)[1]
        return "type({0}) is {1} and (found := {2}({0}))[1] == {3} and found[0]", (kind, self.probe, layout)

    def allocator(self, like: Any, dtype: str) -> Allocator:
        return lambda like, sizes: self.empty(like, sizes[0], dtype)

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str) -> tuple[Any, int]:
        """Return a new dense array on the device of `like`, and its address."""
        namespace = like.__array_namespace__() if hasattr(like, "__array_namespace__") else None
        if not hasattr(namespace, LONG_NAMES[dtype]):
            raise ArgumentError(
                f"this call needs a new {dtype}{list(shape)}, and {type(like).__name__} has no array API to "
                "allocate one; pass out= and workspace=, or convert the arrays to PyTorch, JAX or CuPy"
            )
        assert namespace is not None
        array = namespace.empty(shape, dtype=getattr(namespace, LONG_NAMES[dtype]), device=like.device)
        return array, self.probe(array)[0]

    def dense_copy(self, array: Any, dtype: str) -> tuple[Any, int]:
        copy, _ = self.empty(array, self.describe(array)[1].shape, dtype)
        self.assign(copy, array)
        return copy, self.probe(copy)[0]

    def assign(self, destination: Any, source: Any) -> None:
        destination[...] = source

    def stack(self, arrays: Sequence[Any]) -> Any:
        return _array_api(arrays[0], "stack")(list(arrays))

    def permute(self, array: Any, axes: tuple[int, ...]) -> Any:
        return _array_api(array, "permute_dims")(array, axes)

    def current_stream(self, device: int) -> int:
        return 0

    def on_stream(self, stream: int, device: int) -> AbstractContextManager[Any]:
        """Give allocations and copies to `stream`, so that memory is not reused while a kernel has it."""
        return nullcontext()


def _array_api(array: Any, name: str) -> Any:
    namespace = array.__array_namespace__() if hasattr(array, "__array_namespace__") else None
    if not hasattr(namespace, name):
        raise ArgumentError(
            f"this call needs the array API's {name}, which {type(array).__name__} lacks; "
            "convert the arrays to PyTorch, JAX or CuPy"
        )
    return getattr(namespace, name)


class NumPy(Framework):
    def describe(self, array: Any) -> tuple[int, Layout]:
        address, strides = array.ctypes.data, element_strides(array.strides, array.itemsize or 1)
        dtype = dtype_name(array.dtype)
        return address, Layout(
            array.shape, strides, dtype, HOST, address % TMA_ALIGNMENT, array.flags.writeable
        )

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str) -> tuple[Any, int]:
        array = sys.modules["numpy"].empty(shape, numpy_dtype(dtype))
        return array, array.ctypes.data


class PyTorch(Framework):
    synchronous = False

    def __init__(self) -> None:
        self._torch = torch = sys.modules["torch"]
        self._dtypes = {short: getattr(torch, long, None) for short, long in LONG_NAMES.items()}
        # Building a torch.cuda.Stream takes several microseconds.
        if hasattr(torch._C, "_cuda_getCurrentRawStream"):
            self.current_stream = torch._C._cuda_getCurrentRawStream  # type: ignore[method-assign]

    def probe(self, array: Any) -> tuple[int, Hashable]:
        if array.requires_grad and self._torch.is_grad_enabled():
            raise ArgumentError("it requires a gradient; call attnc.torch's function, or use torch.no_grad()")
        address = array.data_ptr()
        return address, (array.shape, array.stride(), array.dtype, array.device, address % TMA_ALIGNMENT)

    def measure(self, array: Any) -> tuple[int, tuple[int, ...], tuple[int, ...], Hashable]:
        address, is_learned = array.data_ptr(), array.requires_grad and self._torch.is_grad_enabled()
        return (
            address,
            array.shape,
            array.stride(),
            (array.dtype, array.device, address % TMA_ALIGNMENT, is_learned),
        )

    def outline(self, array: Any, paged: bool) -> Hashable:
        *lengths, heads, depth = array.shape
        return len(lengths), heads, depth, paged and array.shape[1], array.dtype, array.device

    def guard(self, array: Any) -> Guard:
        """Dynamo's own check is the quicker, but it also fails when a mode such as inference has changed."""
        expression = (
            "({8}({0}) and {0}.get_device() == {9}"
            " or type({0}) is {1} and {0}.dtype is {2} and {0}.shape == {3} and {0}.stride() == {4}"
            " and {0}.device == {5} and not ({0}.requires_grad and {6}()))"
            f" and (found := {{0}}.data_ptr()) % {TMA_ALIGNMENT} == {{7}} and found"
        )
        layout = (type(array), array.dtype, array.shape, array.stride(), array.device)
        misalignment, quickly = (
            array.data_ptr() % TMA_ALIGNMENT,
            (self._quick_check(array), array.get_device()),
        )
        return expression, (*layout, self._torch.is_grad_enabled, misalignment, *quickly)

    def _quick_check(self, array: Any) -> Callable[[Any], bool]:
        with suppress(AttributeError, TypeError):
            if not array.requires_grad:  # else whether gradients are enabled must be asked at each call
                sizes, strides = [list(array.shape)], [list(array.stride())]
                guards = self._torch._C._dynamo.guards.TensorGuards
                return guards(array, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check  # type: ignore[no-any-return]
        return lambda other: False

    def allocator(self, like: Any, dtype: str) -> Allocator:
        """Inductor's own way to allocate skips the dispatcher. It knows only the current device."""
        torch, general = self._torch, super().allocator(like, dtype)
        if type(like) is not torch.Tensor or not like.is_cuda:
            return general
        try:
            allocate, current_device = torch._C._dynamo.guards._empty_strided_cuda, torch._C._cuda_getDevice
        except AttributeError:
            return general
        own_dtype, device = self._dtypes[dtype], like.get_device()

        def new(like: Any, sizes: tuple[tuple[int, ...], tuple[int, ...]]) -> tuple[Any, int]:
            if current_device() != device:
                return general(like, sizes)
            array = allocate(sizes[0], sizes[1], own_dtype)
            return array, array.data_ptr()

        return new

    def describe(self, array: Any) -> tuple[int, Layout]:
        if not (array.is_cuda or array.is_cpu):
            raise ArgumentError(f"it is on {array.device}; move it to CUDA or the CPU")
        address, device = array.data_ptr(), array.get_device() if array.is_cuda else HOST
        if not address and array.numel():
            raise ArgumentError("it has no memory, as under torch.compile; call attnc outside of tracing")
        dtype = dtype_name(array.dtype)
        return address, Layout(tuple(array.shape), array.stride(), dtype, device, address % TMA_ALIGNMENT)

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str) -> tuple[Any, int]:
        # PyTorch takes longer to parse a tuple of sizes than to allocate.
        array = like.new_empty(*(shape or [()]), dtype=self._dtypes[dtype])
        return array, array.data_ptr()

    def assign(self, destination: Any, source: Any) -> None:
        destination.copy_(source)

    def stack(self, arrays: Sequence[Any]) -> Any:
        return self._torch.stack(list(arrays))

    def permute(self, array: Any, axes: tuple[int, ...]) -> Any:
        return array.permute(axes)

    def current_stream(self, device: int) -> int:
        return int(self._torch.cuda.current_stream(device).cuda_stream)

    def on_stream(self, stream: int, device: int) -> AbstractContextManager[Any]:
        cuda = self._torch.cuda
        # ExternalStream takes a handle of 0 to mean that there is none.
        default = stream in (0, _LEGACY_STREAM)
        context: AbstractContextManager[Any] = cuda.stream(
            cuda.default_stream(device) if default else cuda.ExternalStream(stream, device)
        )
        return context


class _StreamHandle:
    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


class CuPy(Framework):
    synchronous = False

    def __init__(self) -> None:
        self._cupy = sys.modules["cupy"]

    def outline(self, array: Any, paged: bool) -> Hashable:
        return array.ndim, array.shape[-2:], paged and array.shape[1], array.dtype, array.device.id

    def probe(self, array: Any) -> tuple[int, Hashable]:
        address = array.data.ptr
        return address, (array.shape, array.strides, array.dtype, array.device.id, address % TMA_ALIGNMENT)

    def describe(self, array: Any) -> tuple[int, Layout]:
        address, strides = array.data.ptr, element_strides(array.strides, array.itemsize)
        dtype = dtype_name(array.dtype)
        return address, Layout(array.shape, strides, dtype, array.device.id, address % TMA_ALIGNMENT)

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str) -> tuple[Any, int]:
        with like.device:
            array = self._cupy.empty(shape, numpy_dtype(dtype))
        return array, array.data.ptr

    def assign(self, destination: Any, source: Any) -> None:
        with destination.device:
            destination[...] = source

    def stack(self, arrays: Sequence[Any]) -> Any:
        with arrays[0].device:
            return self._cupy.stack(arrays)

    def permute(self, array: Any, axes: tuple[int, ...]) -> Any:
        return array.transpose(axes)

    def current_stream(self, device: int) -> int:
        return int(self._cupy.cuda.get_current_stream(device).ptr)

    @contextmanager
    def on_stream(self, stream: int, device: int) -> Iterator[None]:
        cuda = self._cupy.cuda
        with cuda.Device(device):
            if stream in (0, _LEGACY_STREAM):
                external = cuda.Stream.null
            elif hasattr(cuda.Stream, "from_external"):
                external = cuda.Stream.from_external(_StreamHandle(stream))
            else:
                external = cuda.ExternalStream(stream, device)
            with external:
                yield


class Jax(Framework):
    def __init__(self) -> None:
        self._jax = sys.modules["jax"]

    def describe(self, array: Any) -> tuple[int, Layout]:
        if isinstance(array, self._jax.core.Tracer):
            raise ArgumentError("it is being traced; call attnc outside of jax.jit, jax.grad and jax.vmap")
        device, *others = array.devices()
        if others or device.platform not in ("cpu", "gpu", "cuda"):
            raise ArgumentError(f"it is on {array.devices()}; put it on one CUDA GPU or the CPU")
        address = array.block_until_ready().unsafe_buffer_pointer()
        number = HOST if device.platform == "cpu" else device.local_hardware_id
        dtype = dtype_name(array.dtype)
        return address, Layout(
            array.shape, self._strides(array), dtype, number, address % TMA_ALIGNMENT, False
        )

    def _strides(self, array: Any) -> tuple[int, ...]:
        layout = getattr(getattr(array, "format", None), "layout", None)
        order = list(getattr(layout, "major_to_minor", range(array.ndim)))
        strides = dense_strides([array.shape[axis] for axis in order])
        return tuple(strides[order.index(axis)] for axis in range(array.ndim))

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str) -> tuple[Any, int]:
        # Nothing else holds this array yet, so a kernel may write it.
        (device,) = like.devices()
        array = self._jax.numpy.zeros(shape, numpy_dtype(dtype), device=device)
        return array, array.block_until_ready().unsafe_buffer_pointer()

    def dense_copy(self, array: Any, dtype: str) -> tuple[Any, int]:
        copy = self._jax.numpy.array(array.reshape(-1), numpy_dtype(dtype), copy=True)
        return copy, copy.block_until_ready().unsafe_buffer_pointer()


class _ByArrayType(dict[type, Framework]):
    def __missing__(self, kind: type) -> Framework:
        packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
        known = {"numpy": NumPy, "torch": PyTorch, "cupy": CuPy, "jax": Jax, "jaxlib": Jax}
        found: list[type[Framework]] = [known[package] for package in known if package in packages]
        if not hasattr(kind, "__dlpack__") and found != [Jax]:
            raise ArgumentError(f"it is a {kind.__name__}; give a PyTorch, JAX, CuPy, NumPy or DLPack array")
        self[kind] = framework = found[0]() if found else Framework()
        return framework


FRAMEWORKS = _ByArrayType()


def unusable(name: str, error: Exception) -> ArgumentError:
    reason = str(error) if isinstance(error, ArgumentError) else f"{error}; give a plain strided array"
    return ArgumentError(f"{name} cannot be used: {reason}")


def describe(name: str, array: Any) -> Layout:
    try:
        return FRAMEWORKS[type(array)].describe(array)[1]
    except Exception as error:
        raise unusable(name, error) from error


def outline(array: Any, paged: bool = False) -> Hashable:
    return FRAMEWORKS[type(array)].outline(array, paged)


def stream_handle(stream: Any) -> int:
    """Return the CUstream behind a framework's stream object."""
    if hasattr(stream, "cuda_stream"):
        handle = stream.cuda_stream
    elif hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    elif hasattr(stream, "ptr"):
        handle = stream.ptr
    else:
        handle = int(stream) if type(stream).__name__ in ("CUstream", "cudaStream_t") else stream
    if type(handle) is not int or not 0 <= handle < 2**64:
        raise ArgumentError(
            f"stream is {shown(stream)}; give a PyTorch, CuPy or cuda-python stream, or its handle"
        )
    return handle
