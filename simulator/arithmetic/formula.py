"""Lane-wise functions of rows, and the encodings of PTX types in rows of 32-bit words."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from ..lanes import Array
from ..ptx import SMALL_FLOATS, type_bits

Function = Callable[..., Any]
# Indices into `Warp.views`.
UNSIGNED, SIGNED, FLOAT = range(3)
_VIEWS = {"pred": UNSIGNED, "b32": UNSIGNED, "u32": UNSIGNED, "s32": SIGNED, "f32": FLOAT}


def _any_input(values: list[Array], marks: list[Array]) -> Array:
    return reduce(np.maximum, marks)


@dataclass(frozen=True, eq=False)
class Formula:
    """`function` takes one array for each input row and returns one for each output row."""

    function: Function
    input_views: tuple[int, ...]
    output_views: tuple[int, ...]
    # Which lanes of the result are undefined, given the inputs and their marks.
    follow_marks: Callable[[list[Array], list[Array]], Array] = _any_input


class Assignment(NamedTuple):
    """`results = formula(operands)`, cell by cell. With no formula it is a copy."""

    formula: Formula | None
    results: Sequence[str | int]
    operands: Sequence[str | int]


class Signature(NamedTuple):
    """A decoded arithmetic opcode. With `halves`, the formula applies to each 32 bits of its operands."""

    formula: Formula
    result: str
    operands: tuple[str, ...]
    halves: bool = False


SELECT = Formula(
    lambda chosen, other, condition: np.where(condition, chosen, other),
    (UNSIGNED,) * 3,
    (UNSIGNED,),
    lambda values, marks: np.maximum(np.where(values[2], marks[0], marks[1]), marks[2]),
)


def numpy_type(kind: str) -> np.dtype[Any]:
    if kind in SMALL_FLOATS:
        return np.dtype(SMALL_FLOATS[kind])
    return np.dtype({"s": "i", "f": "f"}.get(kind[0], "u") + str(max(type_bits(kind) // 8, 1)))


def _reader(kind: str) -> Function:
    """From rows to values. Small floats widen to f32; a packed pair becomes two neighbouring values."""
    if kind in _VIEWS:
        return lambda row: row
    element = kind.removesuffix("x2")
    dtype = numpy_type(element)
    if dtype.itemsize == 8:
        return lambda low, high: (high.astype(np.uint64) << np.uint64(32) | low).view(dtype)
    word = np.dtype(f"u{type_bits(kind) // 8}")
    if element in SMALL_FLOATS:
        return lambda row: row.astype(word).view(dtype).astype(np.float32)
    return lambda row: row.astype(word).view(dtype)


def _writer(kind: str) -> Function:
    if kind in _VIEWS:
        return lambda values: values
    dtype = numpy_type(kind.removesuffix("x2"))
    if dtype.itemsize == 8:

        def split(values: Array) -> tuple[Array, Array]:
            words = np.ascontiguousarray(values, dtype).view(np.uint32)
            return words[..., 0::2], words[..., 1::2]

        return split
    if dtype.kind in "iu" and not kind.endswith("x2"):
        return lambda values: values.astype(dtype)
    word = np.dtype(f"u{type_bits(kind) // 8}")
    return lambda values: np.ascontiguousarray(values, dtype).view(word)


def typed(function: Function, result: str, *operands: str) -> Signature:
    """The signature of `function`, which works on arrays of the NumPy types that match the PTX types."""
    widths = [2 if type_bits(kind) == 64 else 1 for kind in operands]
    inputs = tuple(
        _VIEWS.get(kind, UNSIGNED) for kind, n in zip(operands, widths, strict=True) for _ in range(n)
    )
    outputs = (_VIEWS.get(result, UNSIGNED),) * (2 if type_bits(result) == 64 else 1)
    if all(kind in _VIEWS for kind in (result, *operands)):
        return Signature(Formula(function, inputs, outputs), result, operands)
    write = _writer(result)
    readers = [
        (_reader(kind), slice(sum(widths[:position]), sum(widths[: position + 1])))
        for position, kind in enumerate(operands)
    ]

    def on_rows(*rows: Array) -> Any:
        return write(function(*[read(*rows[span]) for read, span in readers]))

    return Signature(Formula(on_rows, inputs, outputs), result, operands)
