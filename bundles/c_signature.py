"""A signature as the tables that c/launcher_arguments.c binds, and as the lines of a header's comment."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from attnc.compiler.gradients.sweep import gradient_name
from attnc.runtime.signature import Array, Declaration, Extent, Number, Signature

from .c_formulas import AXIS, Nodes
from .c_text import braces, string

_IN_PLACE = "q k v out lse cu_seqlens_q cu_seqlens_k q_lens kv_lens cache_lens page_table sinks"
# The fields of the public attnc_call, by the arguments that they give.
_FIELDS = {
    **{name: (name, "FIELD") for name in (*_IN_PLACE.split(), "q_offsets", "kv_offsets")},
    **{f"{side}_scale": (f"{side}_scales", "FIELD") for side in "qkv"},
    **{f"{side}_scale_value": (f"{side}_scale", "REAL") for side in "qkv"},
    **{name: (name, "INTEGER") for name in ("q_offset", "kv_offset", "max_q_len")},
    "scale": ("scale", "REAL"),
    "dropout_p": ("dropout_p", "REAL"),
    "num_splits": ("num_splits", "SPLITS"),
}
_GRADIENT_FIELDS = ("d_out", "d_lse", "d_q", "d_k", "d_v", "d_sinks")  # of attnc_gradients
REAL_NAMES = [name for name, (_, source) in _FIELDS.items() if source == "REAL"]


class _Place(NamedTuple):
    """Where a caller gives an argument."""

    source: str
    key: str  # a field's name, or a name in a list
    struct: str | None = None  # that has the field

    def label(self, quoted: Callable[[str], str] = '"{}"'.format) -> str:
        return self.key if self.struct else f"{self.source.lower()[:-1]} {quoted(self.key)}"


class Declarations:
    """The arguments of a forward call and any backward one. `tables` has the user's name for each table."""

    def __init__(self, signatures: Sequence[Signature], tables: Mapping[str, str]) -> None:
        forward, *backward = ([x.argument for x in each.arrays if x.argument] for each in signatures)
        self._places = {name: _Place(source, field, "call") for name, (field, source) in _FIELDS.items()}
        self._places |= {name: _Place("TABLES", key) for name, key in tables.items() if name in forward}
        self._places |= {name: _Place("ARRAYS", name) for name in forward if name not in self._places}
        for own in backward:
            self._places |= {name: _Place("FIELD", name, "gradients") for name in _GRADIENT_FIELDS}
            gradients = {gradient_name(name): key for name, key in tables.items()}
            self._places |= {name: _Place("D_TABLES", key) for name, key in gradients.items() if name in own}
            self._places |= {name: _Place("D_ARRAYS", name) for name in own if name not in self._places}
        self._arguments = list(self._places)

    def summary(self, arrays: Iterable[Array]) -> Iterator[str]:
        """Those that a call may give."""
        lines: dict[str, str] = {}
        for array in arrays:
            if array.argument:
                place = self._places[array.argument]
                label, is_table = place.label(string), place.source.endswith("TABLES")
                shown = f"{len(array.extents)}-d {array.dtypes[0]}" if is_table else str(array)
                is_new = is_table or lines.get(label, shown) == shown
                lines[label] = shown if is_new else f"{lines[label]} or {shown}"
        return (f"{label:<13} {shown}" for label, shown in lines.items())

    def arguments(self, nodes: Nodes) -> Iterator[str]:
        for argument, place in self._places.items():
            value = argument if place.source in ("REAL", "INTEGER", "SPLITS") else f"{argument}_rank"
            offset = f"offsetof(struct given, {place.struct}.{place.key})" if place.struct else 0
            names = nodes.name(f"has_{argument}"), nodes.name(value)
            yield braces([string(place.label()), string(place.key), f"FROM_{place.source}", offset, *names])

    def declarations(self, signature: Signature, nodes: Nodes) -> Iterator[str]:
        for declared in signature.declarations:
            for each in (*_sizes_named_by(declared), declared):
                fields = {"argument": -1, "value": -1, **self._fields(each, nodes)}
                yield braces(f".{name} = {value}" for name, value in fields.items())

    def _fields(self, each: Declaration, nodes: Nodes) -> dict[str, object]:
        if isinstance(each, Number):
            return {"kind": "DECLARES_NUMBER", "value": nodes.define(each), "name": nodes.name(each.name)}
        argument = each.argument if isinstance(each, Array) else each.about
        fields: dict[str, object] = {"when": nodes.add(each.when)}
        fields |= {} if argument is None else {"argument": self._arguments.index(argument)}
        if not isinstance(each, Array):
            values = {"value_count": len(each.values), "values": braces(map(nodes.add, each.values))}
            return fields | {"kind": "DECLARES_REFUSAL", "message": string(each.message), **values}
        return fields | {
            "kind": "DECLARES_ARRAY",
            "name": nodes.name(each.name),
            "value": -1 if each.otherwise is None else nodes.add(each.otherwise),
            "dtype": f"ATTNC_{each.dtypes[0].upper()}",
            "accepted_dtypes": " | ".join(f"1 << ATTNC_{dtype.upper()}" for dtype in each.dtypes),
            "access": f"ACCESS_{each.access.upper()}",
            **{flag: int(getattr(each, flag)) for flag in ("tiled", "in_words", "opaque")},
            "rank": len(each.extents),
            "extents": braces(_extent(extent, nodes) for extent in each.extents or [Extent()]),
        }


def _sizes_named_by(declared: Declaration) -> Iterator[Number]:
    """The launcher keeps sizes with their array, and an extent that is one of them needs it as a name."""
    for extent in declared.extents if isinstance(declared, Array) else ():
        if isinstance(extent.size, str) and AXIS.fullmatch(extent.size):
            yield Number(extent.size, extent.size)


def _extent(extent: Extent, nodes: Nodes) -> str:
    if isinstance(extent.size, str):
        name, size = nodes.name(extent.size), extent.extra
    else:
        name, size = -1, -1 if extent.size is None else extent.size + extent.extra
    return braces([name, size, f"GIVEN_{extent.given.upper()}"])
