"""Runs a plan's launches on host arrays, in the simulator."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from attnc.errors import ArgumentError, DeviceError

from .packing import PackedLaunch

LIMIT_VARIABLE = "ATTNC_SIMULATOR_LIMIT"
DEFAULT_LIMIT = 2**28  # query-key pairs


@dataclass(frozen=True)
class Simulation:
    """The simulated GPU. It has few SMs, so that even small problems make persistent kernels loop."""

    sm_count: int = 4  # even, so that CTA pairs fill it
    l2_bytes: int = 50 << 20
    seed: int = 0
    transform: Callable[[str], str] | None = None  # edits the PTX before it runs
    options: Mapping[str, Any] = field(default_factory=dict)  # more keywords for `simulator.launch`
    results: list[Any] | None = None

    @staticmethod
    def encode_tensor_map(
        address: int,
        element_bytes: int,
        dims: tuple[int, ...],
        strides: tuple[int, ...],
        box: tuple[int, ...],
        swizzle: int,
    ) -> bytes:
        from attnc import simulator

        with _as_attnc_errors():
            return simulator.encode_tensor_map(
                address=address,
                element_bytes=element_bytes,
                dims=dims,
                strides=strides,
                box=box,
                swizzle=swizzle,
            )

    def run(
        self,
        ptx: str,
        launches: list[PackedLaunch],
        regions: Mapping[str, tuple[int, int, bool]],
        omissions: tuple[str, ...] = (),
    ) -> None:
        """Run `launches` in order. `regions` has each array's address, size and whether it may be written."""
        from attnc.simulator.arithmetic.conversions import before_rounding

        from .overflow import Overflows

        overflows = Overflows()
        # An edited kernel's overflows say nothing of the call.
        token = before_rounding.set(None if self.transform else overflows)
        try:
            self._launch_all(ptx, launches, regions, omissions)
            if overflows.largest:
                output, overflows.replaces = _results(regions), True
                replace(self, results=None)._launch_all(ptx, launches, regions, omissions)
                overflows.check(output, _results(regions))
        finally:
            before_rounding.reset(token)

    def _launch_all(
        self,
        ptx: str,
        launches: list[PackedLaunch],
        regions: Mapping[str, tuple[int, int, bool]],
        omissions: tuple[str, ...],
    ) -> None:
        from attnc import simulator

        memory = simulator.Memory()
        for name, (address, size, writable) in regions.items():
            memory.map(name, address, size, writable=writable)
        result = None
        for packed in launches:
            launch = packed.launch
            with _as_attnc_errors():
                result = simulator.launch(
                    self.transform(ptx) if self.transform else ptx,
                    launch.function,
                    grid=packed.grid,
                    block=(launch.threads, 1, 1),
                    params=packed.parameters,
                    memory=memory,
                    shared_bytes=launch.shared_bytes,
                    cluster=(launch.cluster, 1, 1),
                    seed=self.seed,
                    roles={role: range(*warps) for role, warps in launch.roles.items()},
                    overlaps=result if packed.overlaps else None,
                    **{"progress": True, "omissions": omissions, **self.options},
                )
            if self.results is not None:
                self.results.append(result)


def _results(regions: Mapping[str, tuple[int, int, bool]]) -> bytes:
    written = (region[:2] for name, region in regions.items() if region[2] and name != "workspace")
    return b"".join(ctypes.string_at(*region) for region in written)


@contextmanager
def _as_attnc_errors() -> Iterator[None]:
    from attnc.simulator import SimulationError

    try:
        yield
    except SimulationError as error:
        raise DeviceError(f"the simulator stopped ({type(error).__name__}): {error}") from error


_current: ContextVar[Simulation | None] = ContextVar("simulation", default=None)


def current_simulation() -> Simulation:
    return _current.get() or Simulation()


@contextmanager
def simulating(
    *, seed: int = 0, sm_count: int = 4, transform: Callable[[str], str] | None = None, **options: Any
) -> Iterator[list[Any]]:
    """For tests: change how host arrays run inside the block, and collect each launch's `Result`."""
    results: list[Any] = []
    token = _current.set(
        Simulation(sm_count, seed=seed, transform=transform, options=options, results=results)
    )
    try:
        yield results
    finally:
        _current.reset(token)


def check_work(pairs: int) -> None:
    text = os.environ.get(LIMIT_VARIABLE) or str(DEFAULT_LIMIT)
    try:
        limit = float(text)
    except ValueError:
        raise ArgumentError(f"{LIMIT_VARIABLE} is {text!r}; set it to a number, such as 1e9 or inf") from None
    if pairs > limit:
        raise ArgumentError(
            f"host arrays run in the simulator, and this call has about {pairs:.2g} query-key pairs, "
            f"past its limit of {limit:.2g}; move the arrays to a GPU, shrink them, or raise {LIMIT_VARIABLE}"
        )
