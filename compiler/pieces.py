"""What is compiled into a kernel that writes new tokens to a cache: the pieces of a token's row."""

from __future__ import annotations

from dataclasses import dataclass

from attnc.dtypes import ELEMENT_BITS

WIDEST_WORD = 8  # bytes


@dataclass(frozen=True)
class BlockScales:
    """Each block of columns is divided by what brings its largest to the top of the stored type's range."""

    columns: int
    array: str
    stored: str
    start: int = 0
    interleaved: bool = False  # in the order of dialects/scale_order.py


@dataclass(frozen=True)
class Piece:
    """Some columns of each head, from `source`, [batch, tokens, heads, depth], to `array`."""

    source: str
    dtype: str
    heads: int
    first: int
    columns: int
    array: str
    stored: str
    start: int = 0
    is_cached: bool = True  # it goes to the token's slot. Otherwise `array` has the axes of `source`
    is_rotated: bool = False
    scale: str | None = None  # the argument that it is divided by: a number, or one for each head
    blocks: BlockScales | None = None
    follower: Piece | None = None  # is divided by the scale of this piece's one block

    @property
    def run(self) -> int:
        """The adjacent columns that a thread takes, if it moves words. A block must lie in one warp."""
        return max(8, self.blocks.columns // 32 if self.blocks else 0)

    def word_bytes(self, dtype: str) -> int:
        return min(WIDEST_WORD, self.run * ELEMENT_BITS[dtype] // 8)


@dataclass(frozen=True)
class AppendProblem:
    pieces: tuple[Piece, ...]
    by_slots: bool  # else tokens follow `cache_lens`, in the pages of `page_table` or in their own row
    rotary_dtype: str | None = None
    interleaved: bool = False  # the columns that rotate together are neighbours
    in_words: bool = False  # else a thread moves one element, which needs no alignment


def as_words(array: str, word_bytes: int) -> str:
    """Name a view of the array whose elements are integers of that size."""
    return f"{array}_as_i{8 * word_bytes}"
