"""Packs a call's values into the parameters of a plan's launches, for a GPU and the simulator alike."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Callable
from functools import partial
from typing import Any

from ..errors import ArgumentError
from .formulas import Names, addresses_in, compile_formulas
from .plan import Formula, Launch, Plan, Scalar, TensorMap

TENSOR_MAP_BYTES = 128
_CODES = {"i32": "i", "i64": "q", "f32": "f", "pointer": "Q"}

# (element bytes, dims, strides, box, swizzle)
MapShape = tuple[int, tuple[int, ...], tuple[int, ...], tuple[int, ...], int]
# An address and a MapShape's fields, to the map's bytes.
Encoder = Callable[[int, int, tuple[int, ...], tuple[int, ...], tuple[int, ...], int], bytes]
# A MapShape's fields and the host address where the map lies, to a function that points it at an address.
MapWriter = Callable[
    [int, tuple[int, ...], tuple[int, ...], tuple[int, ...], int, int], Callable[[int], None]
]


class PackedLaunch:
    """One launch with its parameters' bytes."""

    __slots__ = ("_data", "_packer", "_pointers", "_shapes", "grid", "launch", "pointers")

    def __init__(
        self, packer: _LaunchPacker, grid: tuple[int, int, int], data: bytes, shapes: dict[int, MapShape]
    ) -> None:
        self.launch, self.grid, self._packer, self._shapes = packer.launch, grid, packer, shapes
        room = array("B", bytes(len(data) + TENSOR_MAP_BYTES))
        skipped = -room.buffer_info()[0] % TENSOR_MAP_BYTES  # the driver writes maps only where aligned
        self._data = memoryview(room)[skipped : skipped + len(data)]
        self._data[:] = data
        self._pointers = array("Q", [room.buffer_info()[0] + skipped + start for start, _ in packer.spans])
        self.pointers = self._pointers.buffer_info()[0]  # the driver's `void **kernelParams`

    @property
    def parameters(self) -> list[bytes]:
        return [self._data[start:stop].tobytes() for start, stop in self._packer.spans]

    def mover(self, names: Names, map_writer: MapWriter) -> Callable[[Names], None]:
        """Return a function that rewrites, in place, the parameters that new addresses change.

        `names` are those that it was packed with. The same arrays must be present from call to call.
        """
        packer, writers = self._packer, []
        for index in packer.moving:
            parameter = self.launch.parameters[index]
            if isinstance(parameter, Scalar):
                pack_into = struct.Struct(_CODES[parameter.kind]).pack_into
                write: Callable[[Any], None] = partial(pack_into, self._data, packer.spans[index][0])
            else:
                write = map_writer(*self._shapes[index], self._pointers[index])
            writers.append(write)
        evaluate = packer.evaluate_moving
        current = evaluate(names)

        def move(names: Names) -> None:
            nonlocal current
            values = evaluate(names)
            for write, old, new in zip(writers, current, values):
                if old != new:
                    write(new)
            current = values

        return move


class _LaunchPacker:
    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        formulas: list[Formula] = [p.value if isinstance(p, Scalar) else p.address for p in launch.parameters]
        addresses = [addresses_in(formula) for formula in formulas]
        self.addresses: set[str] = set().union(*addresses)
        self.moving = [index for index, read in enumerate(addresses) if read]
        self.evaluate_moving = compile_formulas([formulas[index] for index in self.moving])
        self._maps = []
        layout, self.spans = "@", []
        for index, parameter in enumerate(launch.parameters):
            if isinstance(parameter, TensorMap):
                first, rank = len(formulas), len(parameter.dims)
                formulas += [*parameter.dims, *parameter.strides]
                self._maps.append(
                    (index, parameter, slice(first, first + rank), slice(first + rank, len(formulas)))
                )
                padding, code = -struct.calcsize(layout) % TENSOR_MAP_BYTES, f"{TENSOR_MAP_BYTES}s"
                layout += f"{padding}x{code}"
            else:
                code = _CODES[parameter.kind]
                layout += code
            stop = struct.calcsize(layout)
            self.spans.append((stop - struct.calcsize(code), stop))
        self._struct = struct.Struct(layout)
        self._evaluate = compile_formulas([*formulas, *(*launch.grid, "1", "1")[:3]])

    def pack(self, names: Names, encode: Encoder) -> PackedLaunch | None:
        values = self._evaluate(names)
        grid = (values[-3], values[-2], values[-1])
        if 0 in grid:
            return None
        parameters = list(values[: len(self.spans)])
        shapes: dict[int, MapShape] = {}
        for index, tensor_map, dims, strides in self._maps:
            # The driver refuses an extent of 0. A kernel loads nothing from an empty array.
            extents = tuple([max(dim, 1) for dim in values[dims]]) if 0 in values[dims] else values[dims]
            shapes[index] = (
                tensor_map.element_bytes,
                extents,
                values[strides],
                tensor_map.box,
                tensor_map.swizzle,
            )
            parameters[index] = encode(values[index], *shapes[index])
        try:
            return PackedLaunch(self, grid, self._struct.pack(*parameters), shapes)
        except (struct.error, OverflowError):
            self._name_the_misfit(parameters)
            raise

    def _name_the_misfit(self, values: list[Any]) -> None:
        for parameter, value in zip(self.launch.parameters, values, strict=True):
            if isinstance(parameter, Scalar):
                try:
                    struct.pack(_CODES[parameter.kind], value)
                except (struct.error, OverflowError):
                    raise ArgumentError(
                        f"{parameter.value} is {value}, which does not fit the kernel's {parameter.kind} "
                        "parameter; split the call into smaller ones"
                    ) from None


class Packer:
    def __init__(self, plan: Plan) -> None:
        self.workspace_and_zeroed_bytes = compile_formulas([plan.workspace_bytes, plan.zeroed_bytes])
        self._launches = [_LaunchPacker(launch) for launch in plan.launches]
        self.addresses = {name for launch in self._launches for name in launch.addresses}

    def pack(self, names: Names, encode: Encoder) -> list[PackedLaunch]:
        """Return the launches that have work to do, in stream order."""
        return [packed for launch in self._launches if (packed := launch.pack(names, encode))]
