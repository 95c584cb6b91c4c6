"""attnc compiles attention, written as mathematics in Python, to cubins for Blackwell and Hopper."""

from importlib import import_module
from typing import TYPE_CHECKING

from .errors import Error

if TYPE_CHECKING:
    from attnc.compiler.lang import table
    from attnc.compiler.schedule import Schedule

    from . import lang, masks, scores
    from ._append import append
    from ._attention import attention
    from ._kernel import compile
    from ._load import load
    from ._merge import merge
    from ._mla import mla_decode
    from ._mla_spec import MLADecode
    from ._quantize import pack_mla_cache, quantize
    from ._spec import Attention

__version__ = "0.1.0"

__all__ = [
    "Attention",
    "Error",
    "MLADecode",
    "Schedule",
    "append",
    "attention",
    "compile",
    "lang",
    "load",
    "masks",
    "merge",
    "mla_decode",
    "pack_mla_cache",
    "quantize",
    "scores",
    "table",
]

# Loaded on first use, so that importing one layer, such as the simulator, does not import the others.
_HOMES = {
    "Attention": "._spec",
    "MLADecode": "._mla_spec",
    "Schedule": ".compiler.schedule",
    "append": "._append",
    "attention": "._attention",
    "compile": "._kernel",
    "load": "._load",
    "merge": "._merge",
    "mla_decode": "._mla",
    "pack_mla_cache": "._quantize",
    "quantize": "._quantize",
    "table": ".compiler.lang",
}


def __dir__() -> list[str]:
    return sorted(__all__)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'attnc' has no attribute {name!r}")
        module = import_module(_HOMES.get(name, f".{name}"), __name__)
        globals()[name] = value = getattr(module, name) if name in _HOMES else module
        return value
