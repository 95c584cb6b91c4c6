"""Checks the arguments of a merge, and binds them to the names that its plan's formulas read."""

from __future__ import annotations

from collections.abc import Mapping

from .arrays import Layout
from .call import FLOATS, Call


def merge_label(name: str) -> str:
    return {"parts": "outs", "part_lses": "lses"}.get(name, name)


class MergeBinding(Call):
    """`parts` is dense or ragged, and of the type and depth that the kernel was compiled for."""

    first = "parts"

    def __init__(self, given: Mapping[str, Layout], out_dtype: str) -> None:
        super().__init__(given)
        count, *batch, tokens, heads, _ = given["parts"].shape
        wanted = (count, *batch, heads, tokens)
        if given["part_lses"].shape != wanted or given["part_lses"].dtype not in FLOATS:
            raise self._refuse(
                "part_lses", f"outs is {given['parts']}, so give floats of shape {list(wanted)}"
            )
        for name, dtype in (("parts", given["parts"].dtype), ("part_lses", "f32")):
            sizes, strides = self._readable(name, dtype)[:2]
            if not batch:
                sizes, strides = (sizes[0], 1, *sizes[1:]), (strides[0], 0, *strides[1:])
            self._name(name, sizes, strides)
        if "sinks" in given:
            self._bind_per_head("sinks", heads, ((heads,),))
        self.names["batch"] = batch[0] if batch else 1
        self._bind_out(given["parts"].shape[1:], out_dtype)
        self._bind_lse()

    def label(self, name: str) -> str:
        return merge_label(name)
