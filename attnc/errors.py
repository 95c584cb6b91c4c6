"""The errors that attnc raises. This module imports nothing, so every layer may use it."""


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
