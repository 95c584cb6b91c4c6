"""Which target a call's kernel is compiled for."""

from __future__ import annotations

from attnc.compiler.targets import DEFAULT_TARGET, TARGETS, Target, find_target
from attnc.runtime.arrays import HOST
from attnc.runtime.driver import open_gpu

from .errors import DeviceError


def best_target(capability: tuple[int, int]) -> Target | None:
    usable = [target for target in TARGETS.values() if target.runs_on(capability)]
    return max(usable, key=lambda target: target.capability, default=None)


def target_for(device: int, name: str | None) -> Target:
    if name is not None or device == HOST:
        return find_target(DEFAULT_TARGET if name is None else name)
    gpu = open_gpu(device)
    if target := best_target(gpu.capability):
        return target
    raise DeviceError(
        f"attnc has kernels for {', '.join(TARGETS)}, and none runs on {gpu}; "
        "use a newer GPU, or host arrays and the simulator"
    )
