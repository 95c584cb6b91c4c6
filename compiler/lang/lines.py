"""Finds the line of the author's Python that a traced operation, or a failure, belongs to."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import cache
from types import FrameType

from attnc.errors import TraceError

_LANGUAGE_FOLDER = os.path.dirname(__file__) + os.sep
_FRAMEWORKS = ("torch", "numpy", "jax", "cupy")


@cache
def _is_library(file: str, module: str) -> bool:
    # PyTorch's own mask combinators are an author's code as far as we are concerned.
    framework = module.partition(".")[0] in _FRAMEWORKS and "attention" not in module
    return framework or file.startswith(_LANGUAGE_FOLDER)


def _is_authors(frame: FrameType) -> bool:
    return not _is_library(frame.f_code.co_filename, frame.f_globals.get("__name__", ""))


def _is_attnc(module: str | None) -> bool:
    return (module or "").partition(".")[0] == "attnc"


def _is_users(frame: FrameType) -> bool:
    """A built-in function's line may label an operation, but is never to blame for an error."""
    return _is_authors(frame) and not _is_attnc(frame.f_globals.get("__name__"))


def current_line(accepts: Callable[[FrameType], bool] = _is_authors) -> tuple[str, int]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not accepts(frame):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)


def raising_line(error: BaseException) -> tuple[str, int] | None:
    line, traceback = None, error.__traceback__
    while traceback is not None:
        if _is_users(traceback.tb_frame):
            line = (traceback.tb_frame.f_code.co_filename, traceback.tb_lineno)
        traceback = traceback.tb_next
    return line


def defining_line(function: object) -> tuple[str, int]:
    code = getattr(function, "__code__", None)
    if code is None or _is_attnc(function.__module__):
        return current_line(_is_users)
    return code.co_filename, code.co_firstlineno


def diagnostic(line: tuple[str, int], message: str, remedy: str) -> str:
    import linecache

    source = linecache.getline(*line).strip()
    quoted = f"\n    {source}" if source else ""
    return f"{line[0]}:{line[1]}: error: {message}{quoted}\n  help: {remedy}"


def trace_error(message: str, remedy: str, line: tuple[str, int] | None = None) -> TraceError:
    error = TraceError(diagnostic(line or current_line(_is_users), message, remedy))
    vars(error)["wording"] = message, remedy
    return error


def moved(error: TraceError, line: tuple[str, int]) -> TraceError:
    message, remedy = vars(error)["wording"]
    return trace_error(message, remedy, line)
