"""Reads the specs that a Python file names, for the commands that take `specs.py` or `specs.py:name`."""

from __future__ import annotations

import os
import sys
import traceback
from pathlib import Path
from types import ModuleType

from attnc._mla_spec import MLADecode
from attnc._spec import Attention
from attnc.errors import ArgumentError

_MODULE_NAME = "__attnc_specs__"  # not "__main__", so a script's own work is left out


def load_specs(argument: str) -> dict[str, Attention | MLADecode]:
    """Run the file, and return the spec that is named, or else all whose names do not start with `_`."""
    path, name = _split(argument)
    variables = _run(path)
    specs = {key: value for key, value in variables.items() if isinstance(value, (Attention, MLADecode))}
    public = {key: spec for key, spec in specs.items() if not key.startswith("_")}
    if name in specs:
        return {name: specs[name]}
    if name is None and public:
        return public
    remedy = f"name one of: {', '.join(public)}" if public else "add a line `prefill = attnc.Attention(...)`"
    if name is None:
        raise ArgumentError(f"{path} names no attnc.Attention or attnc.MLADecode at its top level; {remedy}")
    found = f"is a {type(variables[name]).__name__}, not a spec" if name in variables else "is not defined"
    raise ArgumentError(f"{name!r} in {path} {found}; {remedy}")


def load_spec(argument: str) -> tuple[str, Attention | MLADecode]:
    """Return the name and the spec that `argument` means, for a command that takes only one."""
    first, *others = specs = load_specs(argument)
    if others:
        raise ArgumentError(f"{argument} names {', '.join(specs)}; choose one, as in {argument}:{first}")
    return first, specs[first]


def _split(argument: str) -> tuple[Path, str | None]:
    path, colon, name = argument.rpartition(":")
    if colon and not os.path.exists(argument) and (name.isidentifier() or os.path.isfile(path)):
        return Path(path), name
    return Path(argument), None


def _run(path: Path) -> dict[str, object]:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise ArgumentError(
            f"{path} cannot be read ({error.strerror}); give a Python file of specs"
        ) from None
    module = ModuleType(_MODULE_NAME)
    module.__file__ = filename = str(path)
    sys.modules[_MODULE_NAME] = module  # dataclasses look their module up
    # As for a script. It stays, because a mask may import its neighbours while it is traced.
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.insert(0, folder)
    try:
        exec(compile(source, filename, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == filename
        ]
        line = lines[-1] if lines else getattr(error, "lineno", None)
        place = f"{path}:{line}" if line else path
        raise ArgumentError(f"{place}: {type(error).__name__}: {error}") from error
    return vars(module)
