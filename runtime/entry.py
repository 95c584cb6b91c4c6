"""One compiled entry of a kernel, and its launches on a GPU."""

from __future__ import annotations

from typing import Any, Protocol

from .driver import Gpu
from .formulas import Names
from .packing import Packer
from .plan import Launch, Plan


class Architecture(Protocol):
    """What the runtime needs to know of a target."""

    @property
    def name(self) -> str: ...

    @property
    def capability(self) -> tuple[int, int]: ...

    def runs_on(self, capability: tuple[int, int]) -> bool: ...


class Entry:
    def __init__(self, ptx: str, cubin: bytes, plan: Plan, target: Architecture) -> None:
        self.ptx, self.packer = ptx, Packer(plan)
        self._cubin, self._target = cubin, target
        self._functions: dict[tuple[Gpu, str], Any] = {}

    def function(self, gpu: Gpu, launch: Launch) -> Any:
        key = (gpu, launch.function)
        if key not in self._functions:
            native = gpu.capability == self._target.capability
            self._functions[key] = gpu.load(self._cubin if native else self.ptx.encode() + b"\0", launch)
        return self._functions[key]


class Launches:
    """A call's launches, packed once and then moved to each later call's addresses.

    The driver copies parameters at launch, so they may change right after it, but only one thread at a time
    may hold this.
    """

    def __init__(self, entry: Entry, gpu: Gpu, names: Names, addresses: dict[str, int]) -> None:
        self._gpu, self._names, self._addresses = gpu, {**names, **addresses}, addresses
        launches = entry.packer.pack(self._names, gpu.encode_tensor_map)
        self._launches = [(entry.function(gpu, packed.launch), packed) for packed in launches]
        self._movers = [packed.mover(self._names, gpu.map_writer) for packed in launches]

    def move(self, addresses: dict[str, int]) -> None:
        if addresses != self._addresses:
            self._names.update(addresses)
            for move in self._movers:
                move(self._names)
            self._addresses = addresses

    def launch(self, stream: int) -> None:
        for function, packed in self._launches:
            self._gpu.launch(function, packed, stream)
