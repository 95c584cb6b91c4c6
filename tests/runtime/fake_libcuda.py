"""A stand-in for libcuda.so.1, beneath the real cuda-python. Its "device memory" is host memory.

A few lines of C hand every symbol look-up to Python. Load it only in a process of its own.
"""

import ctypes
import subprocess
import threading
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint32, c_uint64, c_void_p
from types import SimpleNamespace

SHIM = """
void *(*resolve)(const char *);
int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long flags, int *status) {
    *function = resolve(name);
    if (!__builtin_strcmp(name, "cuGetProcAddress")) *function = cuGetProcAddress_v2;
    if (status) *status = *function ? 0 : 1;
    return 0;
}
"""
CAPABILITIES = [(9, 0), (9, 0), (7, 5), (8, 0), (8, 6)]
SM_COUNT, L2_BYTES = 132, 50 << 20
CLUSTERED_SMS = 128
INVALID_VALUE, INVALID_CONTEXT = 1, 201
GLOBAL_MODE, RELAXED_MODE = 0, 2
CLUSTER_DIMENSION, PROGRAMMATIC_SERIALIZATION = 4, 6


class Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("pad", c_int), ("value", c_uint * 16))


class Config(ctypes.Structure):
    _fields_ = (
        ("sizes", c_uint * 7),
        ("stream", c_void_p),
        ("attrs", POINTER(Attribute)),
        ("count", c_uint),
    )


def takes(*types):
    def mark(method):
        method.prototype = ctypes.CFUNCTYPE(c_int, *types)
        return method

    return mark


class Thread(threading.local):
    def __init__(self):
        self.contexts, self.mode = [], GLOBAL_MODE


class FakeDriver:
    def __init__(self, folder):
        library = folder / "libcuda.so.1"
        command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", library]
        subprocess.run(command, input=SHIM.encode(), check=True)
        self.thread, self.parameter_sizes = Thread(), []
        self.functions, self.shared_limits = [None], {}
        self.reset()
        self._callbacks = {
            name.encode(): method.prototype(getattr(self, name))
            for name, method in vars(FakeDriver).items()
            if hasattr(method, "prototype")
        }
        self._resolve = ctypes.CFUNCTYPE(c_void_p, c_char_p)(
            lambda name: ctypes.cast(self._callbacks.get(name), c_void_p).value
        )
        self._library = ctypes.CDLL(str(library))
        c_void_p.in_dll(self._library, "resolve").value = ctypes.cast(self._resolve, c_void_p).value

    def reset(self):
        self.events, self.launches, self.capturing, self.launch_result = [], [], False, 0
        self.maps_note_alignment = False

    @property
    def device(self):
        return self.thread.contexts[-1] - 100 if self.thread.contexts else None

    @takes(c_uint)
    def cuInit(self, flags):
        return 0

    @takes(POINTER(c_int))
    def cuDriverGetVersion(self, version):
        version[0] = 13000
        return 0

    @takes(POINTER(c_int), c_int)
    def cuDeviceGet(self, device, number):
        device[0] = number
        return 0

    @takes(c_void_p, c_int, c_int)
    def cuDeviceGetName(self, name, size, device):
        ctypes.memmove(name, b"Fake GPU\0", 9)
        return 0

    @takes(POINTER(c_int), c_int, c_int)
    def cuDeviceGetAttribute(self, value, which, device):
        major, minor = CAPABILITIES[device]
        shared_bytes = 101_376 if minor else 232_448
        value[0] = {75: major, 76: minor, 16: SM_COUNT, 38: L2_BYTES, 97: shared_bytes}[which]
        return 0

    @takes(POINTER(c_uint64), c_int)
    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = 100 + device
        return 0

    @takes(POINTER(c_uint64))
    def cuCtxGetCurrent(self, context):
        context[0] = self.thread.contexts[-1] if self.thread.contexts else 0
        return 0

    @takes(c_uint64)
    def cuCtxPushCurrent(self, context):
        self.thread.contexts.append(context)
        return 0

    @takes(POINTER(c_uint64))
    def cuCtxPopCurrent(self, context):
        context[0] = self.thread.contexts.pop()
        return 0

    @takes(POINTER(c_int))
    def cuThreadExchangeStreamCaptureMode(self, mode):
        mode[0], self.thread.mode = self.thread.mode, mode[0]
        return 0

    @takes(POINTER(c_uint64), c_char_p)
    def cuModuleLoadData(self, module, image):
        self.events.append(("load", image, self.device, self.thread.mode))
        module[0] = 1
        return INVALID_CONTEXT if self.device is None else 0

    @takes(POINTER(c_uint64), c_uint64, c_char_p)
    def cuModuleGetFunction(self, function, module, name):
        self.functions.append((name.decode(), self.device))
        function[0] = len(self.functions) - 1
        return 0

    @takes(c_uint64, c_int, c_int)
    def cuFuncSetAttribute(self, function, which, value):
        self.shared_limits[function] = value
        return 0 if which == 8 else INVALID_VALUE

    @takes(
        c_uint64, c_int, c_uint32, c_uint64, *[POINTER(c_uint64)] * 2, *[POINTER(c_uint32)] * 2, *[c_int] * 4
    )
    def cuTensorMapEncodeTiled(
        self, out, kind, rank, address, dims, strides, box, steps, layout, swizzle, l2, fill
    ):
        dims, strides = dims[:rank], strides[: rank - 1]
        if self.device is None:
            return INVALID_CONTEXT
        if out % 64 or address % 16 or 0 in dims or any(s % 16 for s in strides) or set(steps[:rank]) != {1}:
            return INVALID_VALUE
        self.events.append(("encode", address))
        words = (c_uint64 * 16)(*(address, kind, swizzle, layout + fill, *dims, *strides, *box[:rank])[:16])
        ctypes.memmove(out, words, 128)
        return 0

    @takes(POINTER(c_uint64), c_uint64)
    def cuTensorMapReplaceAddress(self, words, address):
        if self.device is None:
            return INVALID_CONTEXT
        if ctypes.addressof(words.contents) % 64 or address % 16:
            return INVALID_VALUE
        self.events.append(("move", address))
        words[0] = address
        if self.maps_note_alignment:
            words[15] = address % 128
        return 0

    @takes(c_uint64, c_uint, c_size_t, c_uint64)
    def cuMemsetD32Async(self, address, word, count, stream):
        (c_uint32 * count).from_address(address)[:] = [word] * count
        self.events.append(("fill", word, count, stream))
        return 0

    @takes(c_uint64, *[c_uint] * 7, c_uint64, POINTER(c_void_p), c_void_p)
    def cuLaunchKernel(
        self, function, x, y, z, threads, ty, tz, shared, stream, pointers, extra, attributes=None
    ):
        name, device = self.functions[function]
        if device != self.device:
            return INVALID_CONTEXT
        if shared > self.shared_limits.get(function, 48 << 10) or (ty, tz, extra) != (1, 1, None):
            return INVALID_VALUE
        params = [ctypes.string_at(pointers[i], size) for i, size in enumerate(self.parameter_sizes)]
        self.events.append(("launch", stream))
        self.launches.append(
            SimpleNamespace(
                name=name,
                device=device,
                grid=(x, y, z),
                threads=threads,
                stream=stream,
                params=params,
                cluster=(attributes or {}).get(CLUSTER_DIMENSION),
                overlaps=(attributes or {}).get(PROGRAMMATIC_SERIALIZATION) == (1, 0, 0),
            )
        )
        return self.launch_result

    @takes(POINTER(Config), c_uint64, POINTER(c_void_p), c_void_p)
    def cuLaunchKernelEx(self, config, function, pointers, extra):
        config = config[0]
        attributes = {each.id: tuple(each.value[:3]) for each in config.attrs[: config.count]}
        return self.cuLaunchKernel(function, *config.sizes, config.stream or 0, pointers, extra, attributes)

    @takes(POINTER(c_int), c_uint64, POINTER(Config))
    def cuOccupancyMaxActiveClusters(self, count, function, config):
        self.events.append(("occupancy", self.thread.mode))
        count[0] = CLUSTERED_SMS // config[0].attrs[0].value[0]
        return 0 if self.functions[function][1] == self.device else INVALID_CONTEXT

    @takes(c_uint64, POINTER(c_int))
    def cuStreamIsCapturing(self, stream, status):
        status[0] = self.capturing
        return 0

    @takes(c_uint64)
    def cuStreamSynchronize(self, stream):
        self.events.append(("synchronize", stream))
        return 0

    @takes(c_void_p, c_uint64, c_size_t)
    def cuMemcpyDtoH(self, host, device, count):
        ctypes.memmove(host, device, count)
        return 0
