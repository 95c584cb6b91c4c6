"""Packs a call's values into the parameters of a plan's launches, for a GPU and the simulator alike."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Callable
from typing import Any

from ..errors import ArgumentError
from .formulas import Names, compile_formulas
from .plan import Formula, Launch, Plan, Scalar, TensorMap

TENSOR_MAP_BYTES = 128
_CODES = {"i32": "i", "i64": "q", "f32": "f", "pointer": "Q"}

# (address, element bytes, dims, strides, box, swizzle) to the map's bytes.
Encoder = Callable[[int, int, tuple[int, ...], tuple[int, ...], tuple[int, ...], int], bytes]


class PackedLaunch:
    """One launch with its parameters' bytes. It never changes, so threads may share it."""

    __slots__ = ("_data", "_pointers", "_spans", "grid", "launch", "pointers")

    def __init__(
        self, launch: Launch, grid: tuple[int, int, int], data: bytes, spans: list[tuple[int, int]]
    ) -> None:
        self.launch, self.grid, self._spans = launch, grid, spans
        self._data = array("B", data)
        base = self._data.buffer_info()[0]
        self._pointers = array("Q", [base + start for start, _ in spans])
        self.pointers = self._pointers.buffer_info()[0]  # the driver's `void **kernelParams`

    @property
    def parameters(self) -> list[bytes]:
        return [self._data[start:stop].tobytes() for start, stop in self._spans]


class _LaunchPacker:
    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        formulas: list[Formula] = [p.value if isinstance(p, Scalar) else p.address for p in launch.parameters]
        self._maps = []
        layout, self._spans = "@", []
        for index, parameter in enumerate(launch.parameters):
            if isinstance(parameter, TensorMap):
                first, rank = len(formulas), len(parameter.dims)
                formulas += [*parameter.dims, *parameter.strides]
                self._maps.append(
                    (index, parameter, slice(first, first + rank), slice(first + rank, len(formulas)))
                )
                padding, code = -struct.calcsize(layout) % 64, f"{TENSOR_MAP_BYTES}s"
                layout += f"{padding}x{code}"
            else:
                code = _CODES[parameter.kind]
                layout += code
            stop = struct.calcsize(layout)
            self._spans.append((stop - struct.calcsize(code), stop))
        self._struct = struct.Struct(layout)
        self._evaluate = compile_formulas([*formulas, *(*launch.grid, "1", "1")[:3]])

    def pack(self, names: Names, encode: Encoder) -> PackedLaunch | None:
        values = self._evaluate(names)
        grid = (values[-3], values[-2], values[-1])
        if 0 in grid:
            return None
        parameters = list(values[: len(self._spans)])
        for index, tensor_map, dims, strides in self._maps:
            # The driver refuses an extent of 0. A kernel loads nothing from an empty array.
            extents = tuple([max(dim, 1) for dim in values[dims]]) if 0 in values[dims] else values[dims]
            parameters[index] = encode(
                values[index],
                tensor_map.element_bytes,
                extents,
                values[strides],
                tensor_map.box,
                tensor_map.swizzle,
            )
        try:
            return PackedLaunch(self.launch, grid, self._struct.pack(*parameters), self._spans)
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

    def pack(self, names: Names, encode: Encoder) -> list[PackedLaunch]:
        """Return the launches that have work to do, in stream order."""
        return [packed for launch in self._launches if (packed := launch.pack(names, encode))]
