"""The errors that attnc raises. This module imports nothing of attnc, so every layer may use it."""

import reprlib
from typing import Any


class Error(Exception):
    """Base of every error that attnc raises."""


class ArgumentError(Error):
    """An argument of a call, or a field of a spec, cannot be used."""


class TraceError(Error):
    """A program, mask or score function does something that cannot be compiled."""


class CompileError(Error):
    """A program and a schedule cannot be turned into a kernel."""


class DeviceError(Error):
    """The GPU or its driver cannot run the kernel."""


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring, self.maxother = 3, 100, 100

    def repr1(self, x: Any, level: int) -> str:
        if isinstance(x, int) and x.bit_length() > 128:
            return f"an integer of {x.bit_length()} bits"
        if hasattr(type(x), "dtype") and isinstance(shape := getattr(x, "shape", None), tuple) and shape:
            return f"an array of {str(x.dtype).removeprefix('torch.')}{list(shape)}"
        return super().repr1(x, level)


def shown(value: object) -> str:
    """Quote a user's value in a message: in short, and an array by its type and shape alone."""
    return _Brief().repr(value)
