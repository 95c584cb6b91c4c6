"""Named axes. It imports no MLIR, as the tracer uses it too.

A value of a program has at most two of the axes query, key and column, and they broadcast by name. Its shape
is (rows, columns), in which QUERIES and KEYS stand for all of a sequence's: (QUERIES, KEYS), (QUERIES, n),
(KEYS, n), (QUERIES, 1), (1, KEYS), (1, n) or (1, 1).
"""

from __future__ import annotations

from collections.abc import Iterable

Shape = tuple[int, int]

QUERIES, KEYS = -1, -2
EXTENTS = {"query": QUERIES, "key": KEYS}
NAMES = {extent: name for name, extent in EXTENTS.items()}


def other_axis(name: str) -> str:
    return "key" if name == "query" else "query"


def columns_of(shape: Shape) -> int:
    return 1 if shape[1] == KEYS else shape[1]


def shape_over(extents: Iterable[int], columns: int = 1) -> Shape:
    """Return the shape with those of QUERIES and KEYS that are among `extents`."""
    present = set(extents)
    if columns != 1:
        return next((extent for extent in NAMES if extent in present), 1), columns
    return QUERIES if QUERIES in present else 1, KEYS if KEYS in present else 1


def joint_shape(shapes: Iterable[Shape]) -> Shape | None:
    """Return the shape that all broadcast to, or None if there is none."""
    extents: set[int] = set()
    widths: set[int] = set()
    for shape in shapes:
        extents.update(shape)
        widths.add(columns_of(shape))
    widths.discard(1)
    if len(widths) > 1 or (widths and extents >= NAMES.keys()):
        return None
    return shape_over(extents, *widths)
