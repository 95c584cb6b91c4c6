"""One compiled entry of a kernel, and its launches on a GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from .driver import Gpu
from .formulas import Names
from .locks import lazy_property
from .packing import Packer
from .plan import Launch, Plan
from .signature import Signature


class Architecture(Protocol):
    """What the runtime needs to know of a target."""

    @property
    def name(self) -> str: ...

    @property
    def capability(self) -> tuple[int, int]: ...

    def runs_on(self, capability: tuple[int, int]) -> bool: ...


class Entry:
    def __init__(
        self,
        ptx: str,
        cubin: bytes,
        plan: Plan,
        signature: Signature,
        target: Architecture,
        omissions: tuple[str, ...] = (),
    ) -> None:
        self.ptx, self.packer = ptx, Packer(plan, signature.addresses)
        self.omissions = omissions  # of the simulator's checks, for the code of an old bundle
        self._cubin, self._target = cubin, target
        self._functions: dict[tuple[Gpu, str], Any] = {}
        self._clustered = [launch for launch in plan.launches if launch.cluster > 1]
        self._sm_counts: dict[Gpu, int] = {}

    def sm_count(self, gpu: Gpu) -> int:
        """Count the SMs that this entry's clusters can fill at once. A larger grid would need two waves."""
        if not (self._clustered and self._target.runs_on(gpu.capability)):
            return gpu.sm_count
        if gpu not in self._sm_counts:
            switched = gpu.enter()
            try:
                filled = [
                    launch.cluster * gpu.clusters_that_fit(self.function(gpu, launch), launch)
                    for launch in self._clustered
                ]
            finally:
                if switched:
                    gpu.leave()
            self._sm_counts[gpu] = min(gpu.sm_count, *filled)
        return self._sm_counts[gpu]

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
        self.addresses = addresses
        launches = entry.packer.pack({**names, **addresses}, gpu.encode_tensor_map)
        self.launchers = [gpu.launcher(entry.function(gpu, packed.launch), packed) for packed in launches]
        followers = [each for packed in launches if (each := packed.followers(names, addresses))]
        self.can_move = len(followers) == len(launches)
        self.pointers = [(word, at.array, at.offset) for each in followers for word, at in each.pointers]
        self._gpu, self._maps = gpu, [pair for each in followers for pair in each.maps]

    @lazy_property
    def maps(self) -> list[tuple[Callable[[int], None], str, int]]:
        """Made on first need, as many shapes come only once."""
        return [(self._gpu.map_mover(home), at.array, at.offset) for home, at in self._maps]

    def launch(self, addresses: dict[str, int], stream: int) -> None:
        """The same arrays must be present from call to call."""
        previous, self.addresses = self.addresses, addresses
        if addresses is not previous:
            for word, array, offset in self.pointers:
                word[0] = addresses[array] + offset
            for move, array, offset in self.maps:
                if addresses[array] != previous[array]:
                    move(addresses[array] + offset)
        for launch in self.launchers:
            launch(stream)
