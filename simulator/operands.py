"""Bind the operands of a statement to rows of the register file, and consume its qualifiers."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from .errors import IllegalInstruction, Unsupported
from .image import Layout
from .lanes import ALL_LANES, Array, Lanes
from .machine import Warp
from .operations import Wait
from .ptx import split_operands, type_bits
from .special_registers import ADDRESS_OF, HIGH_HALF, SPECIAL_REGISTER
from .statements import Statement

# 32 bits of an operand: the name of a register or of its high half, or a constant.
Cell = str | int
Run = Callable[[Warp, Lanes], Wait | None]

SINK = "_"
_OFFSET = re.compile(r"([^+\s-]+)\s*(?:\+\s*(-?\s*\w+)|(-\s*\w+))?")
_TYPE = re.compile(r"pred|[bsu](?:8|16|32|64)|b128|f64|tf32|(?:b?f16|f32|[su]16|e4m3|e5m2)(?:x2)?")


class Rows:
    """Numbers the rows of the register file. Registers that never leave one run of arithmetic get none."""

    def __init__(self) -> None:
        self.numbers: dict[Cell, int] = {}

    def of(self, cell: Cell) -> int:
        return self.numbers.setdefault(cell, len(self.numbers))

    def array(self, cells: Iterable[Cell]) -> Array:
        return np.array([self.of(cell) for cell in cells], np.intp)


class Qualifiers:
    """The dotted parts of an opcode. Whatever no decoder takes is reported rather than ignored."""

    def __init__(self, opcode: str) -> None:
        self.name, *self.left = opcode.split(".")

    def take(self, *choices: str) -> str | None:
        for qualifier in self.left:
            if qualifier in choices:
                self.left.remove(qualifier)
                return qualifier
        return None

    def need(self, *choices: str) -> str:
        qualifier = self.take(*choices)
        if qualifier is None:
            raise Unsupported(f"the simulator knows this instruction only with .{' or .'.join(choices)}")
        return qualifier

    def flag(self, name: str) -> bool:
        return self.take(name) is not None

    def matching(self, pattern: str | re.Pattern[str]) -> str | None:
        return self.take(*(qualifier for qualifier in self.left if re.fullmatch(pattern, qualifier)))

    def type(self) -> str:
        name = self.matching(_TYPE)
        if name is None:
            raise Unsupported("the instruction's type is missing or unknown")
        return name

    def finish(self) -> None:
        if self.left:
            raise Unsupported(f"unknown qualifier .{self.left[0]}")


def immediate(text: str, kind: str) -> int | None:
    """The bits of a literal of type `kind`, or None if `text` is not a literal."""
    if not (text[0].isdigit() or text[0] in "-+"):
        return None
    text = text.replace(" ", "")
    bits = type_bits(kind)
    value: float
    if text[:2] in ("0f", "0F", "0d", "0D"):
        raw = bytes.fromhex(text[2:])
        if len(raw) * 8 == bits:
            return int.from_bytes(raw, "big")
        (value,) = struct.unpack(">f" if len(raw) == 4 else ">d", raw)
    elif kind in ("f32", "f64") and "x" not in text:
        value = float(text)
    else:
        number = int(re.sub(r"^0(?=\d)", "0o", text.rstrip("U")), 0)
        return int(number != 0) if kind == "pred" else number & ((1 << max(bits, 32)) - 1)
    return int.from_bytes(struct.pack(">d" if bits == 64 else ">f", value), "big")


def elements(operand: str) -> tuple[str, ...]:
    """The parts of `{a, b}` or `[a, b]`; anything else is its own only part."""
    return split_operands(operand[1:-1]) if operand[0] in "{[" else (operand,)


@dataclass
class Value:
    """An integer operand, or an address with its offset."""

    low: int
    high: int | None = None
    offset: int = 0

    def at(self, warp: Warp, lane: int) -> int:
        value: int = warp.rows.item(self.low, lane)
        if self.high is None:
            return (value + self.offset) & ALL_LANES
        high: int = warp.rows.item(self.high, lane)
        return ((high << 32 | value) + self.offset) & (2**64 - 1)

    def array(self, warp: Warp, lanes: Lanes) -> Array:
        values: Array = warp.rows[self.low][lanes.index].astype(np.uint64)
        if self.high is not None:
            values |= warp.rows[self.high][lanes.index].astype(np.uint64) << np.uint64(32)
        if self.offset:
            values += np.uint64(self.offset % 2**64)
            if self.high is None:
                values &= np.uint64(ALL_LANES)
        return values

    def each(self, warp: Warp, lanes: Lanes) -> list[int]:
        if lanes.count == 1 or (lanes.full and self._same_in_all_lanes(warp)):
            return [self.at(warp, lanes.first)] * lanes.count
        values: list[int] = self.array(warp, lanes).tolist()
        return values

    def uniform(self, warp: Warp, lanes: Lanes) -> int:
        if lanes.count > 1 and not self._same_in_all_lanes(warp) and len(set(self.each(warp, lanes))) > 1:
            raise IllegalInstruction("an operand that must be the same in every lane differs between lanes")
        return self.at(warp, lanes.first)

    def _same_in_all_lanes(self, warp: Warp) -> bool:
        low: bytes = warp.rows[self.low].tobytes()
        high: bytes = b"" if self.high is None else warp.rows[self.high].tobytes()
        return low[4:] == low[:-4] and high[4:] == high[:-4]


@dataclass
class Binder:
    """What a decoder works with. It notes the rows that the instruction uses, for the checks on registers."""

    statement: Statement
    rows: Rows
    layout: Layout
    qualifiers: Qualifiers
    # Rows that steer the instruction and so must be defined; rows that it only moves; rows that it writes.
    steering: list[int] = field(default_factory=list)
    moved: list[int] = field(default_factory=list)
    written: list[int] = field(default_factory=list)
    # The lanes that must execute the instruction together, if any.
    members: Value | None = None
    # Whether another warp may be affected, which makes this a good place to switch warps.
    signals: bool = False

    def operands(self, least: int, most: int | None = None) -> tuple[str, ...]:
        operands = self.statement.operands
        if not least <= len(operands) <= (most or least):
            raise Unsupported(f"the simulator does not know this instruction with {len(operands)} operands")
        return operands

    def register_bits(self, text: str) -> int | None:
        register = self.statement.scope.register(text)
        return register[1] if register else None

    def cells(self, text: str, kind: str = "b32") -> list[Cell]:
        """An operand of type `kind`, low half first."""
        wide = type_bits(kind) == 64
        if register := self.statement.scope.register(text):
            name, bits = register
            if bits > 64:
                raise Unsupported(f"registers of {bits} bits are not modelled")
            return [name, name + HIGH_HALF if bits == 64 else 0] if wide else [name]
        if text == SINK:
            return [SINK] * (1 + wide)
        number = immediate(text, kind)
        if number is None and (variable := self.layout.variables.get(text)):
            if variable.space in ("param", "local"):
                number = self.layout.offsets[text]
            else:
                high: Cell = 0 if variable.space == "shared" else ADDRESS_OF + text + HIGH_HALF
                return [ADDRESS_OF + text, high][: 1 + wide]
        if number is not None:
            return [number & ALL_LANES, number >> 32] if wide else [number]
        if SPECIAL_REGISTER.fullmatch(text):
            return [text, 0] if wide else [text]
        raise Unsupported(f"unknown operand '{text}'")

    def constant(self, text: str) -> int:
        number = immediate(text, "s64")
        if number is None:
            raise IllegalInstruction(f"'{text}' must be a constant")
        return number - (number >> 63 << 64)

    def value(self, text: str, kind: str = "b32") -> Value:
        rows = [self.rows.of(cell) for cell in self.cells(text, kind)]
        self.steering += rows
        return Value(*rows)

    def predicate(self, text: str) -> tuple[int, int]:
        """The row of `p` or `!p`, and the lane bits to flip."""
        return self.value(text.lstrip("!"), "pred").low, ALL_LANES if text[0] == "!" else 0

    def address(self, text: str) -> Value:
        """`[base + offset]`, with or without the brackets."""
        found = _OFFSET.fullmatch(text.strip("[] \t"))
        if found is None:
            raise Unsupported(f"cannot read the address '{text}'")
        value = self.value(found[1], "b32" if self.register_bits(found[1]) == 32 else "b64")
        value.offset = self.constant(found[2] or found[3] or "0")
        return value

    def sources(self, operand: str, kind: str = "b32") -> Array:
        rows = self.rows.array(cell for text in elements(operand) for cell in self.cells(text, kind))
        self.moved += rows.tolist()
        return rows

    def results(self, operand: str, kind: str = "b32") -> Array:
        cells = [cell for text in elements(operand) for cell in self.cells(text, kind)]
        if not all(isinstance(cell, str) for cell in cells):
            raise IllegalInstruction(f"'{operand}' cannot hold a result of type {kind}")
        rows = self.rows.array(cells)
        self.written += rows.tolist()
        return rows

    def whole_warp(self) -> None:
        self.members = Value(self.rows.of(ALL_LANES))

    def sync_aligned(self) -> None:
        self.qualifiers.need("sync")
        self.qualifiers.need("aligned")
        self.whole_warp()
