"""Packs a call's values into the parameters of a plan's launches, for a GPU and the simulator alike."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Callable, Iterable, Set
from itertools import pairwise
from typing import Any, NamedTuple

from attnc.errors import ArgumentError

from .formulas import Names, compile_formulas, evaluator, parse
from .plan import Formula, Launch, Plan, Scalar, TensorMap

TENSOR_MAP_BYTES = 128
_CODES = {"i32": "i", "i64": "q", "f32": "f", "pointer": "Q"}

# An address, and a map's element bytes, dims, strides, box and swizzle, to the map's bytes.
Encoder = Callable[[int, int, tuple[int, ...], tuple[int, ...], tuple[int, ...], int], bytes]


class Place:
    """Some bytes past an array's unknown address. A formula can add to it, or ask if it is there."""

    __slots__ = ("array", "offset")

    def __init__(self, array: str, offset: int = 0) -> None:
        self.array, self.offset = array, offset

    def __add__(self, distance: object) -> Place:
        return Place(self.array, self.offset + distance) if type(distance) is int else NotImplemented

    __radd__ = __add__

    def __eq__(self, other: object) -> bool:
        raise TypeError("the address is not known")


class Followers(NamedTuple):
    """The parameters of a launch that follow an array's address."""

    places: dict[int, Place]  # by the parameter's number
    pointers: dict[int, memoryview]  # each is a view of one 64-bit word
    maps: dict[int, int]  # each is the host address of a tensor map


class Values(NamedTuple):
    """What a launch's formulas give."""

    grid: tuple[Any, ...]
    parameters: tuple[Any, ...]  # for a tensor map, its address
    maps: dict[int, tuple[tuple[Any, ...], tuple[Any, ...]]]  # dims and strides, by the parameter's number


class PackedLaunch:
    """One launch with its parameters' bytes."""

    __slots__ = ("_data", "_packer", "_pointers", "grid", "launch", "overlaps", "pointers")

    def __init__(self, packer: _LaunchPacker, grid: tuple[int, int, int], data: bytes) -> None:
        self.launch, self.grid, self._packer = packer.launch, grid, packer
        self.overlaps = False  # the Packer knows whether the previous launch runs
        room = array("B", bytes(len(data) + TENSOR_MAP_BYTES))
        skipped = -room.buffer_info()[0] % TENSOR_MAP_BYTES  # the driver writes maps only where aligned
        self._data = memoryview(room)[skipped : skipped + len(data)]
        self._data[:] = data
        self._pointers = array("Q", [room.buffer_info()[0] + skipped + start for start, _ in packer.spans])
        self.pointers = self._pointers.buffer_info()[0]  # the driver's `void **kernelParams`

    @property
    def parameters(self) -> list[bytes]:
        return [self._data[start:stop].tobytes() for start, stop in self._packer.spans]

    def scalar(self, index: int) -> Any:
        """Return a view of one parameter, as a sequence of one number."""
        parameter, (start, stop) = self.launch.parameters[index], self._packer.spans[index]
        assert isinstance(parameter, Scalar)
        return self._data[start:stop].cast(_CODES[parameter.kind])  # type: ignore[call-overload]

    def reads_an_address(self, index: int) -> bool:
        return index in self._packer.moving

    def followers(self, names: Names, arrays: Iterable[str]) -> Followers | None:
        """Say what must be rewritten when `arrays` move; or None, if a formula does more than add to one."""
        packer, found = self._packer, Followers({}, {}, {})
        try:
            values = packer.evaluate_moving({**names, **{array: Place(array) for array in arrays}})
        except TypeError:
            return None
        for index, value in zip(packer.moving, values):
            parameter = self.launch.parameters[index]
            if not isinstance(value, Place):
                continue
            found.places[index] = value
            if isinstance(parameter, TensorMap):
                found.maps[index] = self._pointers[index]
            elif parameter.kind == "pointer":
                found.pointers[index] = self.scalar(index)
            else:
                return None
        return found


class _LaunchPacker:
    def __init__(self, launch: Launch, arrays: Set[str]) -> None:
        self.launch = launch
        formulas: list[Formula] = [p.value if isinstance(p, Scalar) else p.address for p in launch.parameters]
        addresses = [parse(formula)[1] & arrays for formula in formulas]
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

    def values(self, names: Names) -> Values | None:
        """None if the launch has no work."""
        values = self._evaluate(names)
        if 0 in values[-3:]:
            return None
        maps = {index: (values[dims], values[strides]) for index, _, dims, strides in self._maps}
        return Values(values[-3:], values[: len(self.spans)], maps)

    def pack(self, names: Names, encode: Encoder) -> PackedLaunch | None:
        if (values := self.values(names)) is None:
            return None
        parameters = list(values.parameters)
        for index, tensor_map, _, _ in self._maps:
            dims, strides = values.maps[index]
            # The driver refuses an extent of 0. A kernel loads nothing from an empty array.
            extents = tuple([dim or 1 for dim in dims]) if 0 in dims else dims
            parameters[index] = encode(
                parameters[index],
                tensor_map.element_bytes,
                extents,
                strides,
                tensor_map.box,
                tensor_map.swizzle,
            )
        try:
            return PackedLaunch(self, values.grid, self._struct.pack(*parameters))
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
    def __init__(self, plan: Plan, arrays: Set[str]) -> None:
        """`arrays` has the names that stand for addresses."""
        self.workspace_bytes = evaluator(plan.workspace_bytes)
        self._launches = [_LaunchPacker(launch, arrays) for launch in plan.launches]
        self.addresses = {name for launch in self._launches for name in launch.addresses}

    def values(self, names: Names) -> list[Values]:
        """Return those of the launches that `pack` would."""
        return [values for launch in self._launches if (values := launch.values(names))]

    def pack(self, names: Names, encode: Encoder) -> list[PackedLaunch]:
        """Return the launches that have work to do, in stream order."""
        packed = [launch.pack(names, encode) for launch in self._launches]
        for earlier, later in pairwise(packed):
            if earlier and later:
                later.overlaps = later.launch.overlaps
        return [launch for launch in packed if launch]
