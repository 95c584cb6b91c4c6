"""Marks that follow uninitialized data.

Shared and tensor memory start out filled with NaNs and marked. Reading them is harmless, as kernels often
compute on padding and then discard it, so the mark follows the data until it reaches something that matters.
A mark is 0 for defined data, or else names the statement that first read the unwritten memory.
"""

from __future__ import annotations

import numpy as np

from .lanes import Array
from .statements import Statement

MARK = np.uint16
NEVER_WRITTEN = 0xFFFF


def read_by(marks: Array, statement: Statement) -> Array | None:
    """The marks that data gets when `statement` reads it, or None if it is all defined."""
    if not np.count_nonzero(marks):
        return None
    return np.where(marks == NEVER_WRITTEN, MARK(min(statement.index + 1, NEVER_WRITTEN - 1)), marks)


def origin(marks: Array, statements: list[Statement]) -> str:
    index = int(marks.max()) - 1
    if index >= min(len(statements), NEVER_WRITTEN - 2):
        return "it comes from memory that was never written"
    return f"it was first read at {statements[index]}"


def of_product(rows: Array | None, columns: Array | None, shape: tuple[int, int]) -> Array | None:
    """The marks of a matrix product, from the marks of its factors' rows and columns."""
    if rows is None and columns is None:
        return None
    marks = np.zeros(shape, MARK)
    if rows is not None:
        np.maximum(marks, rows[:, None], out=marks)
    if columns is not None:
        np.maximum(marks, columns[None, :], out=marks)
    return marks


def either(first: Array | None, second: Array | None) -> Array | None:
    if first is None or second is None:
        return second if first is None else first
    marks: Array = np.maximum(first, second)
    return marks
