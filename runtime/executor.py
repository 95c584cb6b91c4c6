"""Runs one call: on the arrays' GPU, or in the simulator if they are on the host.

A call on a GPU must cost microseconds. So what follows from its layouts (checks, the choice of entry) is
remembered by those layouts, with its packed parameters, in which only the addresses are then rewritten.
A plain call that comes again then takes the shorter path of `repeat.py`, and so do new lengths, through
`resize.py`, once a few have come.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from attnc.dtypes import ELEMENT_BYTES
from attnc.errors import ArgumentError, DeviceError

from .arrays import HOST, Layout, dense_strides, host_bytes, numpy_view
from .call import Call, Numbers
from .driver import Gpu, open_gpu
from .entry import Architecture, Entry, Launches
from .frameworks import FRAMEWORKS, Framework, describe, stream_handle, unusable
from .packing import PackedLaunch
from .repeat import WORKSPACE_ALIGNMENT, Keep, Repeat, can_repeat, checks_contents, make_repeat
from .resize import Bound, Dimension, dimensions, family_of, make_resizer
from .signature import Signature
from .simulation import Simulation, current_simulation

if TYPE_CHECKING:
    from .sequences import Read

_REMEMBERED_CALLS = 512
_REPEATS_TRIED = 4  # for one shape of the first array
_SHAPES_BEFORE_RESIZING = 2  # making a resizer takes as long as binding twenty calls
_MOST_RESIZERS = 16  # for calls with the same arguments
_SOME_ADDRESS = 1 << 40
_JUNK = 0xFF  # NaN in every float type


# Returns the entry that serves a call on a GPU with so many SMs.
Choose = Callable[[Call, int], Entry]
# Refuses a call for what its arrays hold, which takes reading them on the host.
Inspect = Callable[[Call, "Read"], None]


class _Prepared:
    """A call's binding and entry, and the memory that it needs."""

    def __init__(self, call: Call, device: Gpu | Simulation, entry: Entry | None) -> None:
        self.call, self.entry = call, entry
        self.gpu = device if isinstance(device, Gpu) else None
        sm_count = entry.sm_count(self.gpu) if entry and self.gpu else device.sm_count
        self.names = {**call.names, "sm_count": sm_count, "l2_bytes": device.l2_bytes}
        self.idle: list[Launches] = []  # a call takes one out while it launches, so threads share none
        self.repeat: Repeat | None = None
        self.workspace_bytes = 0
        if entry is not None:
            present = dict.fromkeys([*call.layouts, "workspace"], _SOME_ADDRESS)
            (self.workspace_bytes,) = entry.packer.workspace_bytes(self.names | present)
        # The spare bytes let a workspace start anywhere.
        self.padded_workspace_bytes = self.workspace_bytes and self.workspace_bytes + WORKSPACE_ALIGNMENT


class _Family:
    """What has changed among calls that differ only in their sizes and numbers."""

    def __init__(self, first: dict[Dimension, Any]) -> None:
        self.first, self.shapes = first, 0
        self.varying: set[Dimension] = set()
        self.repeats: list[Repeat] = []


class Executor:
    """A call's result is the one array that it writes, or a tuple of them in the signature's order."""

    def __init__(self, signature: Signature, choose: Choose, target: Architecture) -> None:
        self._signature, self._choose, self._target = signature, choose, target
        self._prepared: dict[Hashable, _Prepared] = {}
        self._repeats: dict[Hashable, tuple[Repeat, ...]] = {}  # the latest first
        self._families: dict[Hashable, _Family] = {}
        self._resizing: dict[Hashable, tuple[Repeat, ...]] = {}  # by the arguments' names
        self._last: Repeat = lambda *_: None

    def workspace_bytes(self, arrays: dict[str, Any], numbers: Numbers) -> int:
        arrays = {name: array for name, array in arrays.items() if name != "workspace"}
        return self._prepare(arrays, numbers).padded_workspace_bytes

    def rehearse(self, arrays: dict[str, Any], numbers: Numbers) -> list[PackedLaunch]:
        """For tests: pack a call, with the arrays' GPU encoding its tensor maps, whatever the target."""
        prepared = self._prepare(arrays, numbers, any_gpu=True)
        if prepared.entry is None:
            return []
        addresses = {name: FRAMEWORKS[type(array)].probe(array)[0] for name, array in arrays.items()}
        _held = self._allocate(prepared, arrays, addresses, FRAMEWORKS[type(arrays[prepared.call.first])])
        device = prepared.gpu or current_simulation()
        switched = prepared.gpu is not None and prepared.gpu.enter()
        try:
            return prepared.entry.packer.pack(prepared.names | addresses, device.encode_tensor_map)
        finally:
            if switched and prepared.gpu is not None:
                prepared.gpu.leave()

    def run(self, arrays: dict[str, Any], numbers: Numbers, stream: Any, inspect: Inspect | None) -> Any:
        """`arrays` must start with the signature's first."""
        if (results := self._last(arrays, numbers, stream)) is not None:
            return results
        kind = _kind_of(arrays, numbers)
        if (results := self._run_another(arrays, numbers, stream, kind)) is not None:
            return results
        return self._run_in_full(arrays, numbers, stream, inspect, kind)

    def run_again(
        self, arrays: dict[str, Any], numbers: Numbers, stream: Any, keep: Keep | None = None
    ) -> Any:
        """Like `run`, but it returns None, and launches nothing, if no short path takes the call."""
        if (results := self._last(arrays, numbers, stream, keep)) is not None:
            return results
        return self._run_another(arrays, numbers, stream, _kind_of(arrays, numbers), keep)

    def _run_another(
        self, arrays: dict[str, Any], numbers: Numbers, stream: Any, kind: Hashable, keep: Keep | None = None
    ) -> Any:
        for repeat in self._repeats.get(kind, ()) + self._resizing.get(tuple(arrays), ()):
            if repeat is not self._last and (results := repeat(arrays, numbers, stream, keep)) is not None:
                self._last = repeat
                return results
        return None

    def _run_in_full(
        self, arrays: dict[str, Any], numbers: Numbers, stream: Any, inspect: Inspect | None, kind: Hashable
    ) -> Any:
        addresses: dict[str, int] = {}
        parts: list[Hashable] = [numbers, *arrays]
        try:
            for name, array in arrays.items():
                addresses[name], layout = FRAMEWORKS[type(array)].probe(array)
                parts.append(layout)
        except Exception as error:
            raise unusable(self._signature.label(name), error) from error
        key = tuple(parts)
        prepared = self._prepared.get(key)
        is_new = prepared is None
        if prepared is None:
            prepared = self._prepare(arrays, numbers)
            if prepared.gpu is not None:
                _remember(self._prepared, key, prepared)
        elif kind is not None:
            repeat = self._repeat_for(prepared, arrays, numbers, kind)
            if repeat and (results := repeat(arrays, numbers, stream)) is not None:
                return results

        framework, gpu = FRAMEWORKS[type(arrays[prepared.call.first])], prepared.gpu
        if gpu is None:
            if stream is not None:
                raise ArgumentError(
                    "stream was given, but the arrays are on the host, where calls are simulated; drop it"
                )
            return self._simulate(prepared, arrays, addresses, framework, inspect)
        current = framework.current_stream(gpu.number)
        handle = current if stream is None else stream_handle(stream)
        if handle != current:
            with framework.on_stream(handle, gpu.number):
                return self._launch(prepared, gpu, arrays, addresses, framework, handle, inspect)
        results = self._launch(prepared, gpu, arrays, addresses, framework, handle, inspect)
        if is_new and prepared.idle and can_repeat(prepared.call, arrays) and not checks_contents():
            self._learn(prepared, gpu, arrays, numbers)
        return results

    def _learn(self, prepared: _Prepared, gpu: Gpu, arrays: dict[str, Any], numbers: Numbers) -> None:
        """Note which sizes are new, and make a short path on which those may be anything."""
        call, names = prepared.call, tuple(arrays)
        key, sizes = family_of(call, arrays, numbers), dimensions(call, numbers)
        family = self._families.setdefault(key, _Family(sizes))
        changed = {each for each, size in sizes.items() if size != family.first[each]}
        family.shapes += 1
        others = self._resizing.get(names, ())
        if not changed <= family.varying:  # its earlier short paths are special cases of the next
            others = tuple(repeat for repeat in others if repeat not in family.repeats)
            family.varying, family.repeats = family.varying | changed, []
        if family.shapes <= _SHAPES_BEFORE_RESIZING or len(others) >= _MOST_RESIZERS:
            return
        try:
            launches = prepared.idle.pop()
        except IndexError:  # another thread has them
            return

        def bind(layouts: dict[str, Layout], numbers: Numbers) -> Bound:
            bound = self._bind(layouts, numbers)
            return Bound(bound.call, bound.names, bound.padded_workspace_bytes)

        resizer = make_resizer(bind, call, arrays, numbers, family.varying, gpu, launches)
        repeat = make_repeat(call, arrays, numbers, gpu, launches, prepared.padded_workspace_bytes, resizer)
        family.repeats.append(repeat)
        self._resizing[names] = (repeat, *others)

    def _repeat_for(
        self, prepared: _Prepared, arrays: dict[str, Any], numbers: Numbers, kind: Hashable
    ) -> Repeat | None:
        """Return the short path of a call that has come again, unless that was just tried."""
        if prepared.repeat is None:
            if prepared.gpu is None or not can_repeat(prepared.call, arrays):
                return None
            try:
                launches = prepared.idle.pop()
            except IndexError:  # they cannot move, or another thread has them
                return None
            size = prepared.padded_workspace_bytes
            prepared.repeat = make_repeat(prepared.call, arrays, numbers, prepared.gpu, launches, size)
        known = self._repeats.get(kind, ())
        if prepared.repeat in known:
            return None
        _remember(self._repeats, kind, (prepared.repeat, *known[: _REPEATS_TRIED - 1]))
        return prepared.repeat

    def _prepare(self, arrays: dict[str, Any], numbers: Numbers, any_gpu: bool = False) -> _Prepared:
        layouts = {name: describe(self._signature.label(name), array) for name, array in arrays.items()}
        return self._bind(layouts, numbers, any_gpu)

    def _bind(self, layouts: dict[str, Layout], numbers: Numbers, any_gpu: bool = False) -> _Prepared:
        call = Call(self._signature, layouts, numbers)
        device = current_simulation() if call.device == HOST else open_gpu(call.device)
        if isinstance(device, Gpu) and not (any_gpu or self._target.runs_on(device.capability)):
            raise DeviceError(
                f"this kernel is for {self._target.name}, and {call.label(call.first)} is on {device}; "
                "compile for that GPU's target"
            )
        entry = self._choose(call, device.sm_count) if call.has_work else None
        prepared = _Prepared(call, device, entry)
        if "workspace" in layouts:
            _check_workspace(layouts["workspace"], prepared.padded_workspace_bytes)
        return prepared

    def _allocate(
        self, prepared: _Prepared, arrays: dict[str, Any], addresses: dict[str, int], framework: Framework
    ) -> dict[str, Any]:
        """Make the results, copies and scratch memory. `addresses` goes from the arguments' to the plan's."""
        call = prepared.call
        first, given = arrays[call.first], addresses.copy()
        addresses.clear()
        addresses.update((name, given[argument]) for name, argument in call.arguments.items())
        held = {}
        for name, (argument, shape, dtype, in_place) in call.results.items():
            like = first if argument is None else arrays[argument]
            if argument is not None and call.has_work:
                _check_is_apart(call, name, given)
            held[name], addresses[name] = (
                (like, addresses[name]) if in_place else FRAMEWORKS[type(like)].empty(like, shape, dtype)
            )
        if prepared.entry is None:
            return held
        if prepared.workspace_bytes:
            if "workspace" in arrays:
                start = given["workspace"]
            else:
                held["workspace"], start = framework.empty(first, (prepared.padded_workspace_bytes,), "u8")
            addresses["workspace"] = start + -start % WORKSPACE_ALIGNMENT
        _rearrange(call, arrays, addresses, framework, held)
        return held

    def _launch(
        self,
        prepared: _Prepared,
        gpu: Gpu,
        arrays: dict[str, Any],
        addresses: dict[str, int],
        framework: Framework,
        stream: int,
        inspect: Inspect | None,
    ) -> Any:
        held, entry = self._allocate(prepared, arrays, addresses, framework), prepared.entry
        if entry is None:
            return _results(prepared.call, arrays, held)
        switched = gpu.enter()
        try:
            if framework.synchronous and stream:
                gpu.synchronize(0)  # where DLPack producers order their work
            for address, word in held.get("words", ()):
                gpu.fill(address, word, 1, stream)
            if inspect and checks_contents() and not gpu.is_capturing(stream):
                gpu.synchronize(stream)
                inspect(prepared.call, _reader(prepared.call, addresses, gpu.read))
            try:
                launches = prepared.idle.pop()
            except IndexError:
                launches = Launches(entry, gpu, prepared.names, addresses)
            launches.launch(addresses, stream)
            if launches.can_move:
                prepared.idle.append(launches)
            if framework.synchronous:
                gpu.synchronize(stream)
        finally:
            if switched:
                gpu.leave()
        return _results(prepared.call, arrays, held)

    def _simulate(
        self,
        prepared: _Prepared,
        arrays: dict[str, Any],
        addresses: dict[str, int],
        framework: Framework,
        inspect: Inspect | None,
    ) -> Any:
        call, entry, simulation = prepared.call, prepared.entry, current_simulation()
        held = self._allocate(prepared, arrays, addresses, framework)
        if entry is None:
            return _results(call, arrays, held)
        for address, word in held.get("words", ()):
            ctypes.c_uint32.from_address(address).value = word
        if inspect:
            inspect(call, _reader(call, addresses, host_bytes))

        written = {array.name for array in call.signature.arrays if array.access == "write"}
        regions = {
            name: (
                addresses[name],
                8 if name in call.constants else layout.span_bytes,
                name in written,
            )
            for name, layout in call.layouts.items()
        }
        if prepared.workspace_bytes:
            regions["workspace"] = (addresses["workspace"], prepared.workspace_bytes, True)
        # A GPU's allocator returns old data, so a kernel that relies on zeros must fail here too.
        for name, (address, size, _) in regions.items():
            if name == "workspace" or (name in call.results and not call.results[name].in_place):
                ctypes.memset(address, _JUNK, size)
        launches = entry.packer.pack(prepared.names | addresses, simulation.encode_tensor_map)
        simulation.run(entry.ptx, launches, regions, entry.omissions)
        return _results(call, arrays, held)


def _kind_of(arrays: dict[str, Any], numbers: Numbers) -> Hashable:
    """None if the first array has no shape."""
    try:
        return numbers, len(arrays), *next(iter(arrays.values())).shape
    except Exception:
        return None


def _check_is_apart(call: Call, result: str, given: dict[str, int]) -> None:
    for name, argument in call.arguments.items():
        is_same = given[argument] == given[call.arguments[result]]
        if is_same and name != result and not call.given[argument].is_empty:
            raise ArgumentError(
                f"{call.label(result)} is the same memory as {call.label(name)}; give another array"
            )


def _rearrange(
    call: Call, arrays: dict[str, Any], addresses: dict[str, int], framework: Framework, held: dict[str, Any]
) -> None:
    """Find a place for each input that the kernel cannot read where it was given."""
    for name, dtype in call.copies.items():
        array = arrays[call.arguments[name]]
        held[name], addresses[name] = FRAMEWORKS[type(array)].dense_copy(array, dtype)
    for name in call.borrowed:
        addresses[name] = addresses[call.lender]
    if call.constants:
        held["constants"], start = framework.empty(arrays[call.first], (2 * len(call.constants),), "i32")
        held["words"] = words = []
        for index, (name, data) in enumerate(call.constants.items()):
            if data is None:
                data = ctypes.string_at(addresses[name], ELEMENT_BYTES[call.layouts[name].dtype])
            addresses[name] = start + 8 * index
            count = 2 if ELEMENT_BYTES[call.layouts[name].dtype] == 8 else 1
            for offset, word in enumerate(struct.unpack("<II", data.ljust(8, b"\0"))[:count]):
                words.append((addresses[name] + 4 * offset, word))


def _remember(memory: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(memory) >= _REMEMBERED_CALLS:
        memory.clear()  # atomic, which evicting the oldest is not
    memory[key] = value


def _results(call: Call, arrays: dict[str, Any], held: dict[str, Any]) -> Any:
    results = []
    for name, result in call.results.items():
        results.append(array := held[name] if result.argument is None else arrays[result.argument])
        if array is not held[name]:
            FRAMEWORKS[type(array)].assign(array, held[name])
    return results[0] if len(results) == 1 else tuple(results)


def _check_workspace(layout: Layout, needed: int) -> None:
    dense = layout.dtype in ELEMENT_BYTES and (
        layout.is_empty or layout.strides == dense_strides(layout.shape)
    )
    if needed and not (dense and layout.writable and layout.span_bytes >= needed):
        raise ArgumentError(
            f"workspace is {layout}, and this call needs {needed} writable, contiguous bytes; "
            "size it with the kernel's workspace_bytes or backward_workspace_bytes, or give none"
        )


def _reader(call: Call, addresses: dict[str, int], fetch: Callable[[int, int], Any]) -> Read:
    contents: dict[str, Any] = {}

    def read(name: str) -> Any:
        if name not in contents:
            layout = call.layouts[name]
            contents[name] = numpy_view(fetch(addresses[name], layout.span_bytes), layout)
        return contents[name]

    return read
