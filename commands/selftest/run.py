"""Run the checks and print the report.

Each check and timing has a process of its own. A fault poisons a CUDA context and a hang never returns, and
the report matters most when one of those happens.
"""

from __future__ import annotations

import os
import platform
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from importlib import metadata
from pathlib import Path

from attnc._targets import target_for
from attnc.errors import ArgumentError, DeviceError, Error
from attnc.runtime.driver import Gpu, open_gpu

from ..bench.cases import CASES
from .checks import CHECKS
from .device_array import GpuMemory
from .timings import TIMED, time_case

SECONDS_PER_CHECK = 180
MOST_PROCESSES = 8
PACKAGES = ("attnc", "xtc-mlir-python-bindings", "nvidia-cuda-nvcc", "cuda-bindings", "numpy", "ml_dtypes")


def selftest(device: int = 0, only: str = "", report: Path | None = None) -> bool:
    """A `report` gets each line as it is printed, and timings follow the checks."""
    names = [name for name in CHECKS if only.lower() in name.lower()]
    if not names:
        raise ArgumentError(f"no check's name holds {only!r}; the checks are: {'; '.join(CHECKS)}")
    try:
        gpu = open_gpu(device)
    except DeviceError as error:
        raise DeviceError(f"attnc selftest needs a GPU, and cannot open one: {error}") from error

    with _printer(report) as say:
        say("```", *_describe(gpu), "")
        failures = 0
        with ThreadPoolExecutor(min(MOST_PROCESSES, len(os.sched_getaffinity(0)))) as pool:
            for name, (passed, line) in zip(names, pool.map(lambda name: run_apart(name, device), names)):
                say(f"{'pass' if passed else 'FAIL'}  {name:<30}{line}")
                failures += not passed
        say("", f"{len(names) - failures} passed, {failures} failed")
        if report:
            say("", "Median times of a call, with the host's share and its wait:")
            for name in TIMED:
                timed, line = run_apart(name, device)
                say(f"{'time' if timed else 'none'}  {name:<30}{line}")
        say("```")
    return not failures


@contextmanager
def _printer(report: Path | None) -> Iterator[Callable[..., None]]:
    def say(*lines: str) -> None:
        print(*lines, sep="\n", flush=True)
        print(*lines, sep="\n", flush=True, file=copy)

    with ExitStack() as stack:
        try:
            copy = stack.enter_context(open(report or os.devnull, "w", encoding="utf-8"))
        except OSError as error:
            raise ArgumentError(f"--report: cannot write {report}: {error.strerror}; name another") from None
        yield say


def _describe(gpu: Gpu) -> list[str]:
    from cuda.bindings import driver

    capability = ".".join(map(str, gpu.capability))
    target = target_for(gpu.number, None).name
    cuda = driver.cuDriverGetVersion()[1]
    return [
        f"GPU       {gpu.name}, compute capability {capability}, {gpu.sm_count} SMs; target {target}",
        f"Driver    CUDA {cuda // 1000}.{cuda % 1000 // 10}",
        f"Host      Python {platform.python_version()}, {platform.platform()}",
        f"Packages  {', '.join(f'{name} {_version(name)}' for name in PACKAGES)}",
    ]


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(unknown)"


def run_apart(name: str, device: int) -> tuple[bool, str]:
    # -P: a folder named attnc in the working directory must not hide the installed package.
    command = [sys.executable, "-P", "-m", __name__, name, str(device)]
    try:
        process = subprocess.run(command, capture_output=True, text=True, timeout=SECONDS_PER_CHECK)
    except subprocess.TimeoutExpired:
        return False, f"no result after {SECONDS_PER_CHECK} s; the kernel may hang"
    crash = f"exit status {process.returncode}: {' '.join(process.stderr.strip().splitlines()[-3:])}"
    return process.returncode == 0, " ".join(process.stdout.split()) or crash


def _run_here(name: str, device: int) -> int:
    try:
        memory = GpuMemory(device)
        passed, line = CHECKS[name].run(memory) if name in CHECKS else (True, time_case(CASES[name], memory))
    except Error as error:
        passed, line = False, f"{type(error).__name__}: {error}"
    print(line)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(_run_here(sys.argv[1], int(sys.argv[2])))
