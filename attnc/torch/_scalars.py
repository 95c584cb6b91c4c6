"""Reads a drop-in's numbers and flags from whatever holds one, as the originals' bindings do.

Python's own numbers pass untouched, so that `torch.compile` may keep them symbolic.
"""

from __future__ import annotations

import reprlib
from typing import Any

import torch

from ..errors import ArgumentError

_NOT_ONE_VALUE = (TypeError, ValueError, RuntimeError, OverflowError)


def number(name: str, value: Any) -> Any:
    if isinstance(value, (float, int, torch.SymFloat, torch.SymInt)):
        return value
    if isinstance(value, (str, bytes)):
        raise _wrong(name, value, "a number")
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except _NOT_ONE_VALUE:
        raise _wrong(name, value, "a number") from None


def optional_number(name: str, value: Any) -> Any:
    return None if value is None else number(name, value)


def integer(name: str, value: Any) -> Any:
    if isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool):
        return value
    try:
        held = value.item() if hasattr(value, "item") else value
        whole = int(held)
    except _NOT_ONE_VALUE:
        raise _wrong(name, value, "an integer") from None
    if whole != held and not hasattr(held, "__index__"):
        raise _wrong(name, value, "an integer")
    return whole


def flag(name: str, value: Any) -> bool:
    try:
        return True if value else False  # noqa: SIM210 (Dynamo would keep `bool`'s result symbolic)
    except _NOT_ONE_VALUE:
        raise _wrong(name, value, "True or False") from None


def _wrong(name: str, value: Any, wanted: str) -> ArgumentError:
    shown = f"an array of shape {list(value.shape)}" if getattr(value, "ndim", 0) else reprlib.repr(value)
    return ArgumentError(f"{name} is {shown}; give {wanted}")
