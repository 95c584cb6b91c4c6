"""How each peer runs a workload. A function does its one-off set-up, and returns the call to time."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from attnc.errors import Error

Call = Callable[[], Any]


def import_peer(*names: str) -> Any:
    """Return the first of the modules that is installed."""
    for name in names:
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):  # it is there, and lacks something that it needs
                raise
    raise Error("it is not installed")
