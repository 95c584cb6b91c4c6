"""A signature as the tables that c/launcher_arguments.c binds, and as the lines of a header's comment."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from attnc.runtime.signature import Array, Declaration, Extent, Number, Signature

from .c_formulas import Nodes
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
REAL_NAMES = [name for name, (_, source) in _FIELDS.items() if source == "REAL"]


class Declarations:
    """`tables` has the user's name for each argument that is a table. Any other array goes by its own."""

    def __init__(self, signature: Signature, tables: Mapping[str, str]) -> None:
        self._signature, self._tables = signature, tables
        declared = (array.argument for array in signature.arrays if array.argument)
        self._arguments = list(dict.fromkeys([*_FIELDS, *declared]))

    def _label(self, argument: str) -> str:
        if argument in _FIELDS:
            return _FIELDS[argument][0]
        return f'table "{self._tables[argument]}"' if argument in self._tables else f'array "{argument}"'

    def summary(self) -> Iterator[str]:
        """The arrays that a call may give."""
        lines: dict[str, str] = {}
        for array in self._signature.arrays:
            if array.argument and array.argument in self._tables:
                lines[f"table {string(self._tables[array.argument])}"] = (
                    f"{len(array.extents)}-d {array.dtypes[0]}"
                )
            elif array.argument:
                label, shown = self._label(array.argument), str(array)
                lines[label] = shown if lines.get(label, shown) == shown else f"{lines[label]} or {shown}"
        return (f"{label:<13} {shown}" for label, shown in lines.items())

    def arguments(self, nodes: Nodes) -> Iterator[str]:
        for argument in self._arguments:
            field, source = _FIELDS.get(argument, (None, "TABLES" if argument in self._tables else "ARRAYS"))
            value = argument if source in ("REAL", "INTEGER", "SPLITS") else f"{argument}_rank"
            place = f"offsetof(attnc_call, {field})" if field else 0
            texts = string(self._label(argument)), string(self._tables.get(argument, argument))
            yield braces([*texts, f"FROM_{source}", place, nodes.name(f"has_{argument}"), nodes.name(value)])

    def declarations(self, nodes: Nodes) -> Iterator[str]:
        for each in self._signature.declarations:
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


def _extent(extent: Extent, nodes: Nodes) -> str:
    if isinstance(extent.size, str):
        name, size = nodes.name(extent.size), extent.extra
    else:
        name, size = -1, -1 if extent.size is None else extent.size + extent.extra
    return braces([name, size, f"GIVEN_{extent.given.upper()}"])
