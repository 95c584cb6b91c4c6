"""Run the checks and print the report.

Each check has a process of its own. A fault poisons a CUDA context and a hang never returns, and the report
matters most when one of those happens.
"""

from __future__ import annotations

import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

from attnc._targets import target_for
from attnc.errors import ArgumentError, DeviceError, Error
from attnc.runtime.driver import Gpu, open_gpu

from .checks import CHECKS
from .device_array import GpuMemory

SECONDS_PER_CHECK = 180
MOST_PROCESSES = 8
PACKAGES = ("attnc", "xtc-mlir-python-bindings", "nvidia-cuda-nvcc", "cuda-bindings", "numpy", "ml_dtypes")


def selftest(device: int = 0, only: str = "") -> bool:
    names = [name for name in CHECKS if only.lower() in name.lower()]
    if not names:
        raise ArgumentError(f"no check's name holds {only!r}; the checks are: {'; '.join(CHECKS)}")
    try:
        gpu = open_gpu(device)
    except DeviceError as error:
        raise DeviceError(f"attnc selftest needs a GPU, and cannot open one: {error}") from error

    print("```", *_describe(gpu), "", sep="\n", flush=True)
    failures = 0
    with ThreadPoolExecutor(min(MOST_PROCESSES, len(os.sched_getaffinity(0)))) as pool:
        for name, (passed, line) in zip(names, pool.map(lambda name: run_apart(name, device), names)):
            print(f"{'pass' if passed else 'FAIL'}  {name:<30}{line}", flush=True)
            failures += not passed
    print(f"\n{len(names) - failures} passed, {failures} failed\n```")
    return not failures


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
        passed, line = CHECKS[name].run(GpuMemory(device))
    except Error as error:
        passed, line = False, f"{type(error).__name__}: {error}"
    print(line)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(_run_here(sys.argv[1], int(sys.argv[2])))
