"""What a kernel accepts, as plain data. `call.py` binds it in Python, and a bundle's launcher in C.

A call gives *arguments*, which are arrays or numbers. Before any declaration, each argument `x` that is given
binds the name `has_x` to 1; a number also binds `x`, and an array `x_rank`. The declarations then run in
order, and each may read the names bound before it. A name that nothing binds is 0.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from .plan import Formula

LARGEST_COUNT = 2**31 - 1  # lengths and positions are 32-bit in a kernel
HAS_WORK = "has_work"  # every signature binds it. If it is 0, nothing is launched


@dataclass(frozen=True)
class Extent:
    """The size of one axis: a number, a name, or None for any. The first array to have a name binds it."""

    size: int | str | None = None
    extra: int = 0  # entries beyond that size
    # Whether the caller's array has this axis. If not, the kernel sees every index give the same element.
    # A "broadcast" axis may be left out, or have one entry.
    given: Literal["always", "never", "optional", "broadcast"] = "always"

    def __str__(self) -> str:
        return f"{self.size or 'any'}{f' + {self.extra}' if self.extra else ''}"


@dataclass(frozen=True)
class Array:
    """Binds `name` to the address, and `name_size0`, `name_stride0` (in elements) and so on.

    An empty array still has an address that can be read.
    """

    name: str
    argument: str | None  # None if no call gives it
    dtypes: tuple[str, ...]  # the kernel's type, then any others whose low bytes it reads where they lie
    extents: tuple[Extent, ...]
    access: Literal["read", "write", "shape"] = "read"  # "shape" binds the extents' names and no more
    tiled: bool = False  # its last axis is contiguous, and its address and other strides are 16-byte aligned
    in_words: bool = False  # the same, with 4 bytes in place of 16
    # With `tiled`: a copy would lose the order of its bytes, so only its address is checked.
    opaque: bool = False
    converts: bool = False  # Python makes a copy of any other type of float
    when: Formula = "1"  # other calls leave it out
    otherwise: Formula | None = None  # every element's value, if the argument is not given
    remedy: str = ""  # for an argument of another shape or type

    def __str__(self) -> str:
        return f"{self.dtypes[0]}[{', '.join(str(each) for each in self.extents if each.given != 'never')}]"


@dataclass(frozen=True)
class Number:
    name: str
    value: Formula


@dataclass(frozen=True)
class Refusal:
    when: Formula
    message: str  # each {} in it shows one of `values`
    values: tuple[Formula, ...] = ()
    about: str | None = None  # an array argument, whose type and shape open the message


Declaration = Array | Number | Refusal
_KINDS: dict[str, Any] = {kind.__name__.lower(): kind for kind in (Array, Number, Refusal)}


@dataclass(frozen=True)
class Lists:
    """Each block of the other axis's tokens meets only those blocks of this axis's that its lists name.

    A block that is named again counts again. An entry that is negative, or past the last block, names none.
    """

    entries: tuple[str, ...]  # one or two arrays, [batch, heads, the other axis's blocks, n]
    counts: tuple[str, ...]  # for each, an optional array of how many entries count
    block: int = 1
    other_block: int = 1
    by_head: bool = False  # the heads of a group may have different lists
    follow_rows: bool = False  # the first and third indices are those of the other axis's holder
    second_pool: str | None = None  # the second list names slots of the arrays whose names start with this
    second_page_size: int | None = None
    starts: tuple[str, ...] = ()  # if given, a head's lists lie end to end, and these say where each starts


@dataclass(frozen=True)
class Axis:
    """How a sequence's queries, or its keys, are found. The strings are arrays' names, or formulas."""

    heads: int
    holder: str  # an array with a row for each token
    capacity: Formula  # the tokens of one sequence or, with `starts`, of the batch
    longest: Formula  # the most that one sequence may have
    lengths: str  # optional, [batch]
    offsets: str  # optional, [batch]: the position of each sequence's first token
    offset: Formula  # in place of that array
    aligned: Formula | None = None  # if it holds, in place of both: the two axes end at the same position
    adds_other: Formula | None = None  # 1 if `lengths` leaves out a token for each of the other axis's
    starts: str | None = None  # [batch + 1], if the sequences lie end to end
    page_table: str | None = None  # [batch, pages], if they lie in pages
    page_size: int | None = None  # without a table, every sequence has the whole pool
    lists: Lists | None = None


@dataclass(frozen=True)
class Signature:
    declarations: tuple[Declaration, ...]
    labels: Mapping[str, str] = field(default_factory=dict)  # what users call an argument, if not its name
    axes: Mapping[str, Axis] = field(default_factory=dict)

    @property
    def arrays(self) -> list[Array]:
        return [each for each in self.declarations if isinstance(each, Array)]

    @property
    def addresses(self) -> frozenset[str]:
        """The names that a call binds to addresses."""
        return frozenset(array.name for array in self.arrays) | {"workspace"}

    def label(self, argument: str) -> str:
        return self.labels.get(argument, argument)

    def formulas(self) -> Iterator[Formula]:
        for each in self.declarations:
            yield from formulas_of(each)

    def to_data(self) -> dict[str, Any]:
        return {
            "declarations": [
                {"kind": type(each).__name__.lower(), **asdict(each)} for each in self.declarations
            ],
            "labels": dict(self.labels),
            "axes": {name: asdict(axis) for name, axis in self.axes.items()},
        }

    @staticmethod
    def from_data(data: Mapping[str, Any]) -> Signature:
        axes = {name: _axis(axis) for name, axis in data["axes"].items()}
        return Signature(tuple(map(_declaration, data["declarations"])), dict(data["labels"]), axes)


def formulas_of(declaration: Declaration) -> tuple[Formula, ...]:
    """The first is the condition, or a number's value."""
    if isinstance(declaration, Number):
        return (declaration.value,)
    if isinstance(declaration, Refusal):
        return declaration.when, *declaration.values
    return (declaration.when,) if declaration.otherwise is None else (declaration.when, declaration.otherwise)


def _with_tuples(data: Mapping[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in data.items()}


def _axis(data: Mapping[str, Any]) -> Axis:
    lists = data.get("lists") and Lists(**_with_tuples(data["lists"]))
    return Axis(**{**data, "lists": lists})


def _declaration(data: Mapping[str, Any]) -> Declaration:
    fields = _with_tuples(data)
    if "extents" in fields:
        fields["extents"] = tuple(Extent(**extent) for extent in fields["extents"])
    declaration: Declaration = _KINDS[fields.pop("kind")](**fields)
    return declaration
