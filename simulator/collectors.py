"""The tensor core's collector buffers, from which an MMA may take an operand that an earlier one read."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from .errors import IllegalInstruction, Place, Race
from .lanes import Array


@dataclass
class Fill:
    operand: Hashable
    place: Place
    # What the MMA that filled the buffer read, once it has run.
    values: list[Array] | None = None

    def read(self, values: list[Array]) -> None:
        """Reuse is only permitted, so the result is defined only if memory still has what the buffer has."""
        if self.values is None:
            self.values = [each.copy() for each in values]
        elif not all(np.array_equal(*pair, equal_nan=True) for pair in zip(self.values, values, strict=True)):
            raise Race(
                f"this operand has changed in memory since its collector buffer was filled\n"
                f"  by {self.place}\n  help: use ::fill again"
            )


class Collectors:
    """One CTA's buffers: `a`, and for `.ws`, `b0` to `b3`."""

    def __init__(self) -> None:
        self._fills: dict[str, Fill] = {}

    def apply(self, buffer: str, action: str, operand: Hashable, place: Place) -> Fill | None:
        """Follow one MMA's qualifier, and return the fill that it makes or reuses."""
        fill = self._fills.pop(buffer, None)
        if action == "discard":
            return None
        if action == "fill":
            fill = Fill(operand, place)
        elif fill is None:
            raise IllegalInstruction(
                f"collector::{buffer}::{action} needs a fill that is still valid, and the buffer is empty\n"
                "  help: use ::fill first; ::lastuse, ::discard and an MMA with no qualifier end a fill"
            )
        elif fill.operand != operand:
            raise IllegalInstruction(
                f"collector::{buffer}::{action} names another operand than the buffer was filled with\n"
                f"  by {fill.place}"
            )
        if action != "lastuse":
            self._fills[buffer] = fill
        return fill
