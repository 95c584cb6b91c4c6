"""The declarations of a mask's map, which a call may compute, return or be given."""

from __future__ import annotations

from collections.abc import Iterator

from attnc.compiler.graph import Node
from attnc.compiler.lang.opacity import depends_on, is_marked
from attnc.dialects.tile_map import CELL, IS_USED, MAP, SIZES
from attnc.runtime.signature import Array, Declaration, Extent, Number, Refusal

from .schedules.entries import SHORT_ROWS

MOST_BYTES = 2**28
_PER_SEQUENCE = ("q_lens", "kv_lens", "cache_lens", "q_offsets", "kv_offsets")
_EXTENTS = tuple(map(Extent, SIZES))

RETURNED = Array(MAP, None, ("u8",), _EXTENTS, "write", when=f"return_{MAP}")


def declarations(mask: Node | None, q_heads: int, ragged: bool) -> Iterator[Declaration]:
    """A call whose mask needs no map still takes and returns one, so that its caller need not know."""
    sizes, is_used = ["1"] * len(SIZES), "0"
    if mask is not None and is_marked(mask):
        differs = " or ".join(["ragged_keys", *(f"has_{name}" for name in _PER_SEQUENCE)])
        sizes = [
            "1" if ragged else "batch" if depends_on(mask, "batch") else f"(batch if {differs} else 1)",
            str(q_heads if depends_on(mask, "head", "kv_head") else 1),
            f"(tokens // {CELL} + batch)" if ragged else f"cdiv(tokens, {CELL})",
            f"cdiv(max_kv_len, {CELL})",
        ]
        is_long = f"batch > 0 and min(max_q_len, total_q // batch) > {SHORT_ROWS} and max_kv_len > {2 * CELL}"
        is_used = f"1 if {is_long} and {' * '.join(sizes)} <= {MOST_BYTES} else 0"
    yield Number(IS_USED, is_used)
    yield from (Number(name, f"{size} if {IS_USED} else 1") for name, size in zip(SIZES, sizes, strict=True))
    yield Refusal(
        f"has_{MAP} and return_{MAP}", f"{MAP} was given, and return_{MAP} is set; drop one of them"
    )
    remedy = f", as return_{MAP} gave it for the same mask and shapes"
    yield Array(MAP, MAP, ("u8",), _EXTENTS, when=f"has_{MAP}", remedy=remedy)
    is_dense = " and ".join(
        f"({size} == 1 or {MAP}_stride{axis} == {' * '.join(('1', *SIZES[axis + 1 :]))})"
        for axis, size in enumerate(SIZES)
    )
    yield Refusal(f"has_{MAP} and not ({is_dense})", "make it contiguous", about=MAP)
