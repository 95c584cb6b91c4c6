"""One compiled entry of a kernel, and its launches on a GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeVar

from .driver import Gpu
from .formulas import Names
from .locks import lazy_property
from .packing import Packer
from .plan import Launch, Plan
from .signature import Signature

_Item = TypeVar("_Item")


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
        self._functions: dict[tuple[Gpu, str, int], Any] = {}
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
        key = (gpu, launch.function, launch.cluster)
        if key not in self._functions:
            native = gpu.capability == self._target.capability
            self._functions[key] = gpu.load(self._cubin if native else self.ptx.encode() + b"\0", launch)
        return self._functions[key]


def _joined(by_launch: Iterable[dict[int, _Item]]) -> dict[tuple[int, int], _Item]:
    """The keys are a launch's number, and its parameter's."""
    return {(number, index): item for number, items in enumerate(by_launch) for index, item in items.items()}


class Launches:
    """A call's launches, packed once and then moved to each later call's addresses.

    The driver copies parameters at launch, so they may change right after it, but only one thread at a time
    may hold this.
    """

    def __init__(self, entry: Entry, gpu: Gpu, names: Names, addresses: dict[str, int]) -> None:
        self.addresses, self.packer, self._gpu = addresses, entry.packer, gpu
        self.packed = entry.packer.pack({**names, **addresses}, gpu.encode_tensor_map)
        launchers = [gpu.launcher(entry.function(gpu, each.launch), each) for each in self.packed]
        self.launchers, self.grids = [each[0] for each in launchers], [each[1] for each in launchers]
        followers = [each for packed in self.packed if (each := packed.followers(names, addresses))]
        self.can_move = len(followers) == len(self.packed)
        self.places = _joined(each.places for each in followers)
        self.words = _joined(each.pointers for each in followers)
        self.map_homes = _joined(each.maps for each in followers)

    @lazy_property
    def movers(self) -> dict[tuple[int, int], Callable[[int], None]]:
        """Made on first need, as many shapes come only once."""
        return {where: self._gpu.map_mover(home) for where, home in self.map_homes.items()}

    def launch(self, addresses: dict[str, int], stream: int) -> None:
        """The same arrays must be present from call to call."""
        previous, self.addresses = self.addresses, addresses
        if addresses is not previous:
            for where, at in self.places.items():
                if where in self.words:
                    self.words[where][0] = addresses[at.array] + at.offset
                elif addresses[at.array] != previous[at.array]:
                    self.movers[where](addresses[at.array] + at.offset)
        for launch in self.launchers:
            launch(stream)
