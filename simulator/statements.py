"""One PTX statement, and the block whose names it can use."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

_QUOTED_CHARACTERS = 150
_NUMBERED = re.compile(r"(.*?)(\d+)")


@dataclass
class Scope:
    """The registers and labels of one `{ }` block."""

    parent: Scope | None
    number: int
    registers: dict[str, int] = field(default_factory=dict)
    register_ranges: dict[str, tuple[int, int]] = field(default_factory=dict)
    labels: dict[str, int] = field(default_factory=dict)
    branch_tables: dict[str, list[str]] = field(default_factory=dict)

    def register(self, name: str) -> tuple[str, int] | None:
        """A register's name, made unique in the entry, and its width in bits."""
        bits = self.registers.get(name)
        if bits is None and self.register_ranges and (numbered := _NUMBERED.fullmatch(name)):
            width, count = self.register_ranges.get(numbered[1], (0, 0))
            if int(numbered[2]) < count:
                bits = self.registers[name] = width
        if bits is not None:
            return (f"{name}@{self.number}" if self.number else name), bits
        return self.parent.register(name) if self.parent else None

    def label(self, name: str) -> int | None:
        if name in self.labels:
            return self.labels[name]
        return self.parent.label(name) if self.parent else None

    def branch_table(self, name: str) -> list[str] | None:
        if name in self.branch_tables:
            return self.branch_tables[name]
        return self.parent.branch_table(name) if self.parent else None


@dataclass(eq=False, slots=True)
class Statement:
    index: int
    line: int
    text: str
    source: str | None
    scope: Scope
    guard: str | None = None
    opcode: str = ""
    operands: tuple[str, ...] = ()

    def __str__(self) -> str:
        text = " ".join(self.text.split())
        if len(text) > _QUOTED_CHARACTERS:
            text = f"{text[: _QUOTED_CHARACTERS - 55]} ... {text[-50:]}"
        source = f" (from {self.source})" if self.source else ""
        return f"PTX line {self.line}{source}: {text}"
