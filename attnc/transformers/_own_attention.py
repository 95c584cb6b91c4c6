"""Recognizes layers that compute attention themselves, and never ask Transformers for an implementation."""

from __future__ import annotations

import inspect
import sys
from functools import cache
from types import FunctionType

import torch
from transformers import AttentionInterface

from ..errors import ArgumentError

_INTERFACE_NAMES = ("ALL_ATTENTION_FUNCTIONS", "AttentionInterface", "get_interface")
# Their base classes name the interface without attending.
_LIBRARY = ("torch.", "transformers.modeling_utils", "transformers.generation.", "transformers.integrations.")


def keep_own_layers(model: type, name: str) -> None:
    """Some models look a layer's class up by the attention's name, in a table that holds only their own."""
    for base in model.__mro__:
        for value in getattr(sys.modules.get(base.__module__), "__dict__", {}).values():
            if type(value) is dict and isinstance(value.get("eager"), type):
                value.setdefault(name, value["eager"])


def check_some_layer_calls_attnc(model: str, parts: list[torch.nn.Module]) -> None:
    """A model that would run without attnc must not seem to run with it."""
    layers = [layer for part in parts for layer in part.modules()]
    own = [type(layer).__name__ for layer in layers if "Attention" in type(layer).__name__]
    if own and not any(map(uses_interface, layers)):
        raise ArgumentError(
            f"{model} has attention code of its own ({own[-1]}), which never calls Transformers' "
            "AttentionInterface, so attnc cannot take its place; "
            'load it without attn_implementation="attnc", or with "eager"'
        )


def uses_interface(layer: torch.nn.Module) -> bool:
    return _names_interface(layer.__class__)


@cache
def _names_interface(kind: type) -> bool:
    """Follow the class's methods, and the functions of the same file that they name."""
    bases = [base for base in kind.__mro__ if not base.__module__.startswith(_LIBRARY)]
    pending = [member for base in bases for member in vars(base).values() if isinstance(member, FunctionType)]
    seen = set()
    while pending:
        function = inspect.unwrap(pending.pop())
        if function in seen or not isinstance(function, FunctionType):
            continue
        seen.add(function)
        for name in function.__code__.co_names:
            value = function.__globals__.get(name)
            if name in _INTERFACE_NAMES or isinstance(value, AttentionInterface):
                return True
            if isinstance(value, FunctionType) and value.__module__ == function.__module__:
                pending.append(value)
    return False
