"""Keeps `torch.compile` out of a call, which then runs as a graph break."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def untraced(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Dynamo would follow a call into the compiler and the simulator, and swap their NumPy for PyTorch."""

    @wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if "torch._dynamo" in sys.modules and (torch := sys.modules["torch"]).compiler.is_dynamo_compiling():
            torch._dynamo.graph_break(msg="a graph cannot hold this attnc call; use attnc.torch's operators")
            disabled: Callable[_Arguments, _Result] = torch.compiler.disable(function)
            return disabled(*args, **kwargs)
        return function(*args, **kwargs)

    return call
