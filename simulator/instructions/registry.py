"""The table from opcodes to their decoders."""

from __future__ import annotations

from collections.abc import Callable

from ..errors import Unsupported
from ..lanes import Lanes
from ..machine import Warp
from ..operands import Binder, Run

Decoder = Callable[[Binder], Run]
_DECODERS: dict[str, Decoder] = {}


def instruction(*prefixes: str) -> Callable[[Decoder], Decoder]:
    """Register a decoder for the opcodes that start with any of `prefixes`. The longest prefix wins."""

    def register(decoder: Decoder) -> Decoder:
        _DECODERS.update(dict.fromkeys(prefixes, decoder))
        return decoder

    return register


def decode_instruction(binder: Binder) -> Run:
    parts = binder.statement.opcode.split(".")
    for length in range(len(parts), 0, -1):
        if decoder := _DECODERS.get(".".join(parts[:length])):
            del binder.qualifiers.left[: length - 1]
            return decoder(binder)
    raise Unsupported("unknown instruction")


def no_effect(warp: Warp, lanes: Lanes) -> None:
    """For hints, and for orderings that the simulator's memory always has."""
