"""The names of steps. It imports no MLIR, as schedules use it too.

A step is a kind, then qualifiers: "load.k.0", "scores.1", "accumulate.0.v2". A number is the part of the work
item that it serves. A word is the array that it loads or widens; or, in a program with several products or
sums, the name of one: that of the streamed array that it multiplies by, and a count if another has that name.
"""

from __future__ import annotations

from collections.abc import Iterable

PLAN = "plan"
# Each CTA of a pair has some rows of keys, but some columns of values. Keys that are values too are loaded
# twice, and the steps of the second time have this word. With swapped operands, all steps for values have it.
MIXED = "mixed"
KINDS = (
    PLAN,
    "load",
    "widen",
    "hold",
    "scores",
    "weights",
    "sum",
    "narrow",
    "rescale",
    "accumulate",
    "flush",
    "publish",
    "contribute",
    "offer",
    "add",
    "totals",
    "finish",
)


def covers(name: str, step: str) -> bool:
    """A name stands for each step of its kind that has its qualifiers: "load.k" covers "load.k.0"."""
    (kind, *wanted), (own_kind, *qualifiers) = name.split("."), step.split(".")
    return kind == own_kind and set(wanted) <= set(qualifiers)


def best_match(names: Iterable[str], step: str) -> str | None:
    """Of two that cover it with as many qualifiers, the one with a word counts before one with a number."""

    def exactness(name: str) -> tuple[int, int]:
        return name.count("."), len(words_of(name))

    return max((name for name in names if covers(name, step)), key=exactness, default=None)


def words_of(name: str) -> list[str]:
    return [qualifier for qualifier in name.split(".")[1:] if qualifier[:1].isalpha()]
