"""`attnc run`: one call of a spec or a bundle, on arrays from files."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from attnc._kernel import compile
from attnc._load import load
from attnc._targets import best_target, target_for
from attnc.bundles.folder import MANIFEST
from attnc.compiler.targets import TARGETS
from attnc.dtypes import dtype_name
from attnc.errors import ArgumentError, DeviceError
from attnc.kernels.signatures import output_name
from attnc.runtime.arrays import HOST, numpy_dtype
from attnc.runtime.driver import open_gpu

from . import array_files
from .selftest.device_array import DeviceArray, GpuMemory
from .spec_files import load_spec

_TABLE = "tables."
_NOT_FROM_FILES = ("tables", "return_lse", "return_partials", "out", "workspace", "stream")
_INTEGERS = (
    "cu_seqlens_q",
    "cu_seqlens_k",
    "q_lens",
    "kv_lens",
    "cache_lens",
    "page_table",
    "q_offset",
    "kv_offset",
    "dropout_seed",
)
_ALWAYS_NUMBERS = ("scale", "num_splits", "dropout_p")
_FLOATS = ("e4m3", "e5m2", "f16", "bf16", "f32", "f64")


def run(
    source: str, inputs: Sequence[str], output: str, *, lse: bool, device: str | None, target: str | None
) -> str:
    """Return a line that says what ran, and where."""
    destination = Path(output)
    array_files.check_destination(destination)
    arrays = _read_all([Path(name) for name in inputs], destination)
    kernel, number, target = _open(source, _parse_device(device), target)
    arguments = _arguments(kernel, arrays)
    results = _call(kernel, arguments, lse) if number == HOST else _run_on_gpu(kernel, number, arguments, lse)
    named = dict(zip([*map(output_name, range(len(results) - lse)), "lse"], results))
    array_files.write(destination, named)
    written = ", ".join(f"{name} {list(array.shape)}" for name, array in named.items())
    place = "in the simulator" if number == HOST else f"on cuda:{number} ({open_gpu(number).name})"
    return f"{destination}: {written}; ran {target} {place}"


def _read_all(paths: Sequence[Path], destination: Path) -> dict[str, np.ndarray]:
    arrays: dict[str, np.ndarray] = {}
    for path in paths:
        read = array_files.read(path)
        if os.path.exists(destination) and path.samefile(destination):
            raise ArgumentError(f"the output would replace the input {path}; give it another name")
        if repeated := read.keys() & arrays.keys():
            raise ArgumentError(f"{path} and an earlier input both have {min(repeated)}; drop one of them")
        arrays |= read
    return arrays


def _parse_device(text: str | None) -> int | None:
    if text is None or text == "simulator":
        return None if text is None else HOST
    if not (text.isascii() and text.isdigit() and len(text) < 6):
        raise ArgumentError(f"--device is {text!r}; give a GPU's number, or simulator")
    return int(text)


def _default_device(targets: Collection[str]) -> int:
    try:
        capability = open_gpu(0).capability
    except DeviceError:
        return HOST
    return (
        0 if best_target(capability) and any(TARGETS[name].runs_on(capability) for name in targets) else HOST
    )


def _open(source: str, device: int | None, target: str | None) -> tuple[Any, int, str]:
    """Return the kernel, its device and its target."""
    if os.path.isdir(source) or os.path.basename(source) == MANIFEST:
        kernel = load(source if os.path.isdir(source) else Path(source).parent, target=target)
        architecture = kernel._entries.architecture
        device = _default_device([each.name for each in architecture.targets]) if device is None else device
        return kernel, device, architecture.for_device(device).name
    if source.lower().endswith(array_files.SUFFIXES) or not (":" in source or os.path.exists(source)):
        raise ArgumentError(
            f"{source} is no bundle's folder and no file of specs; give one before the inputs"
        )
    _, spec = load_spec(source)
    device = _default_device([target] if target else TARGETS) if device is None else device
    target = target_for(device, target).name
    return compile(spec, target), device, target


def _arguments(kernel: Any, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    signature, form = kernel._entries.signature, kernel._entries.cache_format
    parameters = inspect.signature(kernel.__call__).parameters
    tables = {source.name: source.dtype for source in kernel._trace.sources.values() if source.name}
    known = [
        *(name for name in parameters if name not in _NOT_FROM_FILES),
        *(_TABLE + name for name in tables),
    ]
    dtypes = {
        **{signature.label(a.name): a.dtypes[0] for a in signature.arrays if a.tiled and len(a.dtypes) == 1},
        "num_splits": "i64",
        **dict.fromkeys(("sinks", "q_scale", "k_scale", "v_scale", "kv_scale", "out_scale"), "f32"),
        **dict.fromkeys(_INTEGERS, "i64"),
        **{_TABLE + name: dtype for name, dtype in tables.items()},
    }
    # A misspelt name would otherwise give a plausible, wrong output.
    if unknown := [name for name in arrays if name not in known]:
        raise ArgumentError(f"the inputs have {unknown[0]!r}, which is no argument; use: {', '.join(known)}")
    needed = [
        name
        for name in known
        if name not in parameters or parameters[name].default is inspect.Parameter.empty
    ]
    if missing := [
        name for name in needed if name not in arrays and (name != "v" or "v" in kernel._trace.operands)
    ]:
        raise ArgumentError(f"the inputs lack {', '.join(missing)}; add an array of that name for each")

    arguments: dict[str, Any] = {"tables": {}} if form else {"tables": {}, "v": None}
    for name, array in arrays.items():
        if dtype_name(array.dtype) not in _FLOATS and array.dtype.kind not in "biu":
            raise ArgumentError(f"{name} holds {array.dtype}; give real numbers")
        array = _converted(name, array, dtypes[name]) if name in dtypes else array
        if name.startswith(_TABLE):
            arguments["tables"][name.removeprefix(_TABLE)] = array
        elif name in _ALWAYS_NUMBERS and array.size != 1:
            raise ArgumentError(f"{name} has shape {list(array.shape)}; give one number")
        elif name in _ALWAYS_NUMBERS or (array.ndim == 0 and name.endswith(("_scale", "_offset"))):
            arguments[name] = array.item()
        else:
            arguments[name] = array
    return arguments


def _converted(name: str, array: np.ndarray, dtype: str) -> np.ndarray:
    """Floats are rounded, with a note. Any other conversion must keep every value."""
    found = dtype_name(array.dtype)
    if found == dtype:
        return array
    if dtype in _FLOATS and found not in _FLOATS and name in ("q", "k", "v", "kv_cache"):
        # They may be the bits of floats, or quantized values.
        raise ArgumentError(f"{name} holds {found}, and the kernel takes {dtype}; save it as floats")
    with np.errstate(all="ignore"):
        exact = array.astype(np.float64) if found in _FLOATS else array
        result = exact.astype(numpy_dtype(dtype))
        back = result.astype(np.float64) if dtype in _FLOATS else result
        lost = np.isfinite(exact) & ~np.isfinite(back) if dtype in _FLOATS else back != exact
    if lost.any():
        remedy = (
            "divide it by a scale, and give that scale" if dtype in ("e4m3", "e5m2") else "change the value"
        )
        raise ArgumentError(
            f"{name} holds {exact[lost].flat[0]}, which the kernel's {dtype} cannot; {remedy}"
        )
    if dtype in _FLOATS and array.ndim and not np.array_equal(back, exact, equal_nan=True):
        print(f"attnc: {name} is rounded from {found} to the kernel's {dtype}", file=sys.stderr)
    return result


def _call(kernel: Any, arguments: dict[str, Any], lse: bool) -> list[Any]:
    results = kernel(**arguments, return_lse=lse)
    return list(results) if isinstance(results, tuple) else [results]


def _run_on_gpu(kernel: Any, number: int, arguments: dict[str, Any], lse: bool) -> list[np.ndarray]:
    memory = GpuMemory(number)

    def put(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: put(item) for name, item in value.items()}
        return DeviceArray(value, memory) if isinstance(value, np.ndarray) and value.ndim else value

    # One call can afford to check its lengths and indices, as a simulated one does.
    os.environ.setdefault("ATTNC_CHECK", "1")
    return [result.to_numpy() for result in _call(kernel, put(arguments), lse)]
