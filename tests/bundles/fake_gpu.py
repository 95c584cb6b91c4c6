"""GPUs behind fake_libcuda.c, which record what they are asked to do, or do it in the simulator."""

import ctypes
import struct
import threading
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import NamedTuple

from attnc import simulator
from attnc.bundles.manifest import without_lines
from attnc.runtime.plan import Scalar

from .c_programs import fake_libcuda

# Each one's capability, SMs, L2 and shared memory.
GPUS = {
    "H100": (9, 0, 132, 50 << 20, 232_448),
    "B200": (10, 0, 148, 126 << 20, 232_448),
    "A100": (8, 0, 108, 40 << 20, 166_912),
    "A10": (8, 6, 72, 6 << 20, 101_376),
    "T4": (7, 5, 40, 4 << 20, 65_536),
    "small H100": (9, 0, 4, 50 << 20, 232_448),
    "B300": (10, 3, 148, 126 << 20, 232_448),
    "RTX 5090": (12, 0, 170, 96 << 20, 101_376),
}
NUMBERS = {name: number for number, name in enumerate(GPUS)}
MAP = struct.Struct("<2Q5Q4Q5I6B14x")
_BYTES = {"i32": 4, "f32": 4, "i64": 8, "pointer": 8}
_LAUNCH_FAILED = 719


class Fill(NamedTuple):
    address: int
    word: int
    count: int
    stream: int


class Launched(NamedTuple):
    entry: str
    is_ptx: bool
    function: str
    grid: tuple
    block: tuple
    shared_bytes: int
    cluster: tuple
    overlaps: int
    stream: int
    parameters: list


class _Events(threading.local):
    def __init__(self):
        self.list = []


class FakeGpus:
    """A process can load only one libcuda, so make this in one of its own."""

    def __init__(self, folder):
        self.library = library = ctypes.CDLL(str(fake_libcuda(folder)))
        for number, gpu in enumerate(GPUS.values()):
            (c_int * 5 * 16).in_dll(library, "gpus")[number][:] = gpu
        self._events, self._images, self._found, self.allocations = _Events(), {}, {}, {}
        self.simulates, self.launch_result = False, 0
        self._hooks = {
            "on_launch": CFUNCTYPE(c_int, c_void_p, c_char_p, POINTER(c_uint), c_uint64, POINTER(c_void_p))(
                self._on_launch
            ),
            "on_fill": CFUNCTYPE(None, c_uint64, c_uint, c_size_t, c_uint64)(self._on_fill),
            "on_allocate": CFUNCTYPE(None, c_uint64, c_size_t)(self.allocations.__setitem__),
        }
        for name, hook in self._hooks.items():
            c_void_p.in_dll(library, name).value = ctypes.cast(hook, c_void_p).value

    def variable(self, name):
        return c_int.in_dll(self.library, name)

    def make_current(self, gpu):
        self.library.cuCtxSetCurrent(c_void_p(gpu and 100 + NUMBERS[gpu]))

    @property
    def context(self):
        context = c_void_p()
        self.library.cuCtxGetCurrent(ctypes.byref(context))
        return context.value

    def learn(self, kernel):
        """A launch names only its code, and the plan says how long its parameters are."""
        self._found.clear()
        sets = [kernel._entries, *([kernel._entries.backward()] if kernel._entries.has_backward else [])]
        for target, build in (each for entries in sets for each in entries.builds(None).items()):
            for name, _, compiled in build.entries:
                self._images[compiled.cubin] = f"{target} {name}", False, compiled
                self._images[without_lines(compiled.ptx).encode() + b"\0"] = (
                    f"{target} {name}",
                    True,
                    compiled,
                )

    def events(self):
        """Return and forget what this thread has queued."""
        events, self._events.list = self._events.list, []
        for event in events:
            if isinstance(event, Exception):
                raise event
        return events

    def _identify(self, image):
        memcmp = ctypes.CDLL(None).memcmp
        if image not in self._found:
            same = (code for code in self._images if not memcmp(c_void_p(image), code, c_size_t(len(code))))
            self._found[image] = self._images[next(same)]
        return self._found[image]

    def _on_fill(self, *fill):
        address, word, count, _ = fill
        self._events.list.append(Fill(*fill))
        if self.simulates:
            (c_uint * count).from_address(address)[:] = [word] * count

    def _on_launch(self, image, function, sizes, stream, pointers):
        try:
            entry, is_ptx, compiled = self._identify(image)
            wanted = function.decode(), sizes[7]
            (launch,) = (each for each in compiled.plan.launches if (each.function, each.cluster) == wanted)
            lengths = [_BYTES[each.kind] if isinstance(each, Scalar) else 128 for each in launch.parameters]
            parameters = [ctypes.string_at(pointers[i], length) for i, length in enumerate(lengths)]
            grid, block, cluster = (tuple(sizes[start : start + 3]) for start in (0, 3, 7))
            launched = Launched(
                entry, is_ptx, launch.function, grid, block, sizes[6], cluster, sizes[10], stream, parameters
            )
            self._events.list.append(launched)
            if self.simulates:
                self._simulate(compiled.ptx, launched)
            return self.launch_result
        except Exception as error:
            self._events.list.append(error)
            return _LAUNCH_FAILED

    def _simulate(self, ptx, launched):
        memory = simulator.Memory()
        for address, size in self.allocations.items():
            memory.map(hex(address), address, size, writable=True)
        simulator.launch(
            ptx,
            launched.function,
            grid=launched.grid,
            block=launched.block,
            params=[_for_simulator(data) if len(data) == 128 else data for data in launched.parameters],
            memory=memory,
            shared_bytes=launched.shared_bytes,
            cluster=launched.cluster,
        )


def _for_simulator(data):
    address, _, *values, rank, kind, swizzle, _, _, _ = MAP.unpack(data)
    return simulator.encode_tensor_map(
        address=address,
        element_bytes={0: 1, 1: 2, 7: 4, 4: 8}[kind],
        dims=tuple(values[:rank]),
        strides=tuple(values[5 : 4 + rank]),
        box=tuple(values[9 : 9 + rank]),
        swizzle=(0, 32, 64, 128)[swizzle],
    )
