"""Reads and writes named arrays in .npz and .safetensors files."""

from __future__ import annotations

import contextlib
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from attnc.errors import ArgumentError
from attnc.runtime.arrays import numpy_dtype

SUFFIXES = (".npz", ".safetensors")

_SAFETENSORS_TYPES = {
    **{name.upper(): numpy_dtype(name) for name in ("bool", "i8", "u8", "i16", "i32", "i64")},
    **{name.upper(): numpy_dtype(name) for name in ("f16", "bf16", "f32", "f64")},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (16, 32, 64)},
    "F8_E4M3": numpy_dtype("e4m3"),
    "F8_E5M2": numpy_dtype("e5m2"),
}
# NumPy has no names for these types, and saves them as bare bytes.
_UNNAMED_TYPES = {2: numpy_dtype("bf16"), 1: numpy_dtype("e4m3")}


def read(path: Path) -> dict[str, np.ndarray]:
    """The contents decide the format, whatever the file is called. Nothing is unpickled."""
    try:
        with path.open("rb") as file:
            start = file.read(9)
        if start.startswith((b"PK\3\4", b"PK\5\6")):
            return _read_npz(path)
        if start[8:] == b"{":  # after the header's length
            return _read_safetensors(path)
    except OSError as error:
        raise ArgumentError(f"{path} cannot be read ({error.strerror or error}); check the path") from error
    except ArgumentError:
        raise
    except Exception as error:  # each library has its own errors for damaged files
        raise ArgumentError(
            f"{path} is damaged, or holds more than numbers ({error}); save it again"
        ) from error
    what = "holds one array with no name" if start.startswith(b"\x93NUMPY") else "is in neither format"
    raise ArgumentError(f"{path} {what}; give a .npz or .safetensors file, as from np.savez(file, q=q, ...)")


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(path) as archive:
        # macOS adds entries of its own to an archive.
        members = [name for name in archive.namelist() if not name.startswith(("__MACOSX/", "."))]
        if other := next((name for name in members if not name.endswith(".npy")), None):
            raise ArgumentError(f"{path} holds {other}, which is not an array; write it with np.savez")
        arrays = {}
        for member in members:
            with archive.open(member) as file:
                array = np.lib.format.read_array(file, allow_pickle=False)
            if array.dtype.kind == "V" and not array.dtype.names and array.itemsize in _UNNAMED_TYPES:
                array = array.view(_UNNAMED_TYPES[array.itemsize])
            native = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
            arrays[member.removesuffix(".npy")] = native
    return arrays


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    import safetensors

    arrays = {}
    # Its NumPy reader has no BF16 or e4m3.
    for name, tensor in sorted(safetensors.deserialize(path.read_bytes()), key=lambda item: item[0]):
        if tensor["dtype"] not in _SAFETENSORS_TYPES:
            raise ArgumentError(
                f"{name} in {path} is {tensor['dtype']}; use one of {', '.join(_SAFETENSORS_TYPES)}"
            )
        arrays[name] = np.frombuffer(tensor["data"], _SAFETENSORS_TYPES[tensor["dtype"]]).reshape(
            tensor["shape"]
        )
    return arrays


def check_destination(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise ArgumentError(f"the output is {path}; end its name with {' or '.join(SUFFIXES)}")
    if os.path.isdir(path) or not os.access(path.parent, os.W_OK) or not os.path.isdir(path.parent):
        raise ArgumentError(f"{path} cannot be written; name a file in a folder that exists")


def write(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """A .npz file gets BF16 as FP32, which holds it exactly. The file appears only when it is whole."""
    final = Path(os.path.realpath(path))
    partial = final.with_name(f".attnc-{os.urandom(8).hex()}.partial")
    try:
        with partial.open("wb") as file:
            if path.suffix.lower() == ".npz":
                named = {name: a.astype("f4") if a.dtype.kind == "V" else a for name, a in arrays.items()}
                np.savez(file, **named)  # type: ignore[arg-type]
            else:
                import safetensors.numpy

                file.write(safetensors.numpy.save({name: a.copy("C") for name, a in arrays.items()}))
        partial.replace(final)
    except OSError as error:
        raise ArgumentError(f"{path} cannot be written ({error.strerror}); choose another place") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
