"""Where calls run: in the simulator, or on a GPU through PyTorch."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from random import Random
from typing import Any

from attnc._targets import target_for
from attnc.compiler.targets import find_target
from attnc.runtime.simulation import simulating

from ...verify.arrays import NUMPY, Arrays, TorchArrays

# Simulated calls are small. On few SMs they take the entries of large ones, and on many those in clusters.
SM_COUNTS = (2, 4, 16, 32)


class Simulator:
    arrays: Arrays = NUMPY

    def __init__(self, target: str) -> None:
        self.target = find_target(target).name

    def new_stream(self) -> Any:
        return None

    @contextmanager
    def running(self, seed: int) -> Iterator[None]:
        with simulating(seed=seed, sm_count=Random(seed).choice(SM_COUNTS), progress=False):
            yield


class Gpu:
    def __init__(self, device: int) -> None:
        self.arrays: Arrays = TorchArrays(f"cuda:{device}")
        self.target = target_for(device, None).name
        self._cuda = importlib.import_module("torch").cuda
        self._cuda.set_device(device)

    def new_stream(self) -> Any:
        return self._cuda.Stream()

    @contextmanager
    def running(self, seed: int) -> Iterator[None]:
        """A call may not be on its arrays' stream, and a fault must show at its own call."""
        self._cuda.synchronize()
        yield
        self._cuda.synchronize()


Site = Simulator | Gpu
