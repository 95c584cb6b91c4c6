"""Errors that point at the Python line an op came from."""

from __future__ import annotations

from mlir import ir

from attnc.errors import CompileError


def error_at(op: ir.Operation | None, message: str, *notes: str) -> CompileError:
    """Return the error to raise. The last note should be a remedy that starts with "help:"."""
    location = None if op is None else op.location
    place = f"{location.filename}:{location.start_line}: " if location and location.is_a_file() else ""
    return CompileError("\n  ".join([f"{place}error: {message}", *notes]))
