"""What `attnc.append` writes for each format of a cache, and the declarations of its call."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from attnc.compiler.pieces import AppendProblem, BlockScales, Piece, as_words
from attnc.dialects.scale_order import INTERLEAVED_TOKENS
from attnc.dtypes import ELEMENT_BITS
from attnc.errors import ArgumentError
from attnc.runtime.plan import Formula
from attnc.runtime.signature import (
    HAS_WORK,
    LARGEST_COUNT,
    Array,
    Declaration,
    Extent,
    Number,
    Refusal,
    Signature,
)

from .formats import KVFormat
from .latent import ROTARY, CacheFormat, whole_pages
from .signatures import IMPLIED, excluded, extents

_LABELS = {
    **{f"new_{side}": side for side in "kv"},
    **{f"{side}_scale_value": f"{side}_scale" for side in "kv"},
    **{name: f"rotary_{name}" for name in ("cos", "sin")},
}
_MOST_ELEMENTS = LARGEST_COUNT - 2**10  # threads are numbered in 32 bits, to the end of their last CTA


@dataclass(frozen=True)
class Tokens:
    """An array of new tokens."""

    dtype: str
    heads: int
    depth: int


@dataclass(frozen=True)
class Append:
    """All that a call's kernel and signature depend on."""

    form: KVFormat | CacheFormat  # an unquantized cache is a KVFormat of its type
    k: Tokens
    v: Tokens | None  # for a latent cache, the rotary values if `k` lacks them
    q: Tokens | None
    is_dense: bool  # new tokens have a batch axis
    by_slots: bool
    rotary_dtype: str | None
    interleaved: bool
    page_size: int | None  # only if the format's bytes depend on it

    @property
    def is_latent(self) -> bool:
        return isinstance(self.form, CacheFormat)

    def problem(self, in_words: bool) -> AppendProblem:
        form, rotates = self.form, self.rotary_dtype is not None
        pieces = [*(self._latent(form) if isinstance(form, CacheFormat) else self._keys_and_values(form))]
        if q := self.q:
            whole = Piece("q", q.dtype, q.heads, 0, q.depth, "rotated_q", q.dtype, is_cached=False)
            plain = q.depth - ROTARY if self.is_latent else 0
            pieces += [replace(whole, columns=plain)] if plain else []
            pieces.append(
                replace(whole, first=plain, start=plain, columns=q.depth - plain, is_rotated=rotates)
            )
        return AppendProblem(tuple(pieces), self.by_slots, self.rotary_dtype, self.interleaved, in_words)

    def _sides(self) -> Iterator[tuple[str, Tokens]]:
        return ((name, new) for name, new in (("k", self.k), ("v", self.v)) if new)

    def _is_quantized(self, new: Tokens) -> bool:
        return ELEMENT_BITS[self.form.dtype] <= 8 and new.dtype != self.form.dtype

    def _keys_and_values(self, form: KVFormat) -> Iterator[Piece]:
        for name, new in self._sides():
            interleaves, scales = form.interleaves and name == "v", f"{name}_block_scale"
            yield Piece(
                *(f"new_{name}", new.dtype, new.heads, 0, new.depth, name, form.dtype),
                is_rotated=name == "k" and self.rotary_dtype is not None,
                scale=f"{name}_scale" if self._is_quantized(new) else None,
                blocks=BlockScales(form.block, scales, "e4m3", 0, interleaves) if form.block else None,
            )

    def _latent(self, form: CacheFormat) -> Iterator[Piece]:
        scale = "k_scale" if form.has_one_scale and self._is_quantized(self.k) else None
        blocks = BlockScales(form.block, "kv_scales", form.scale_dtype) if form.block else None
        whole = Piece("new_k", self.k.dtype, 1, 0, form.head_dim, "k", form.dtype, scale=scale, blocks=blocks)
        is_uniform = form.rotary_at is None and not form.head_dim % (form.block or 1)
        if is_uniform and not (self.v or self.rotary_dtype):
            yield whole
            return
        cut = form.head_dim - ROTARY
        if cut <= 0 or cut % (form.block or 1):
            raise ArgumentError(
                f"tokens are {form.head_dim} deep, and the {form.name!r} format cannot store their last "
                f"{ROTARY} columns apart; give whole blocks in k alone, already rotated"
            )
        latent = replace(whole, columns=cut)
        rotary = replace(whole, first=cut, start=cut, columns=ROTARY, is_rotated=bool(self.rotary_dtype))
        if self.v:
            rotary = replace(rotary, source="new_v", dtype=self.v.dtype, first=0)
        if form.rotary_at is not None:
            rotary = replace(rotary, array="k_rope", stored="bf16", start=0, blocks=None)
        elif blocks:
            rest = replace(blocks, columns=min(blocks.columns, ROTARY), start=cut // blocks.columns)
            rotary = replace(rotary, blocks=rest)
        yield from [replace(latent, follower=rotary)] if form.rotary_is_scaled else [latent, rotary]

    def views(self) -> dict[str, Formula]:
        """Return the names of the arrays that lie inside a cache's bytes."""
        if isinstance(self.form, CacheFormat):
            return self.form.views()
        form, page_size = self.form, self.page_size or 0
        each = (form.views(name, new.depth, new.heads, page_size) for name, new in self._sides())
        return {name: formula for views in each for name, formula in views.items()}

    def signature(self) -> Signature:
        return Signature((*self._new_tokens(), *self._caches(), *self._places(), *self._rotation()), _LABELS)

    def _rows(self, tokens: str) -> tuple[Extent, Extent]:
        return Extent("batch") if self.is_dense else IMPLIED, Extent(tokens)

    def _new_tokens(self) -> Iterator[Declaration]:
        # Only whole words are quantized by blocks, so such a call copies what is not aligned.
        is_tiled = self.form.block is not None
        for name, new in (("new_k", self.k), ("new_v", self.v), ("q", self.q)):
            if new is None:
                continue
            heads = Extent(new.heads, given="optional" if self.is_latent and name != "q" else "always")
            rows = self._rows("q_tokens" if name == "q" and not self.by_slots else "tokens")
            shape = extents(*rows, heads, new.depth)
            yield Array(name, name, (new.dtype,), shape, tiled=is_tiled, remedy=", with the tokens of k")
            too_many = f"{name}_size0 * {name}_size1 * {new.heads * new.depth} > {_MOST_ELEMENTS}"
            yield Refusal(too_many, f"a call takes at most {_MOST_ELEMENTS} elements: split it", about=name)
            if name == "q":
                yield Array("rotated_q", None, (new.dtype,), shape, "write")
        yield Number(HAS_WORK, "new_k_size0 * (new_k_size1 + q_size1) > 0")

    def _caches(self) -> Iterator[Declaration]:
        form, pages = self.form, extents("pages", self.page_size or "page_size")
        remedy = f", for these tokens in the {form.name!r} format"
        dtypes: tuple[str, ...]
        if isinstance(form, CacheFormat):
            rows = extents(*pages, Extent(1, 0, "optional"), form.width)
            yield Array("k", "k_cache", form.dtypes, rows, "write", remedy=remedy)
            yield from [whole_pages(form, "k", "pages", "k_cache")] * form.scales_end_page
            if form.has_scale_array:
                yield from _block_scales(
                    "kv_scales", "k_block_scale", ("f32",), (*pages, IMPLIED, form.token_scales)
                )
            yield from _own_scale("k_scale", 1, form.has_one_scale and self._is_quantized(self.k))
        else:
            for name, new in self._sides():
                width = form.width(new.depth) if form.block else new.depth
                dtypes = (form.array_dtype, *(("u8",) if ELEMENT_BITS[form.dtype] == 8 else ()))
                yield Array(
                    name,
                    f"{name}_cache",
                    dtypes,
                    extents(*pages, new.heads, width),
                    "write",
                    remedy=remedy,
                )
                if form.block and not form.holds_scales:
                    scales, shape = f"{name}_block_scale", (*pages, new.heads, form.scale_count(new.depth))
                    yield from _block_scales(scales, scales, ("e4m3", "u8"), shape)
                if form.holds_scales:
                    page = f"max({name}_stride1 * k_size1, {name}_stride2 * {new.heads * (new.heads > 1)})"
                    is_dense = f"{page} == k_size1 * {new.heads * width}"
                    yield Refusal(
                        f"not {is_dense}", "make each of its pages contiguous", about=f"{name}_cache"
                    )
                yield from _own_scale(f"{name}_scale", new.heads, self._is_quantized(new))
            if form.interleaves:
                message = f"the {form.name!r} format needs pages of a multiple of {INTERLEAVED_TOKENS} tokens"
                yield Refusal(f"k_size1 % {INTERLEAVED_TOKENS}", message, about="k_cache")
        yield Refusal(
            f"k_size0 * k_size1 > {LARGEST_COUNT}", f"give at most {LARGEST_COUNT} slots", about="k_cache"
        )

    def _places(self) -> Iterator[Declaration]:
        if self.by_slots:
            for name in ("cache_lens", "page_table"):
                yield excluded(name, "slots already says where the tokens go; drop one of them")
            yield _integers("slots", *self._rows("tokens"))
            if self.rotary_dtype:
                yield Refusal("not has_positions", "rotary_cos needs each token's position; give positions")
                yield _integers("positions", *self._rows("tokens"))
            return
        yield excluded("positions", "cache_lens already gives them; drop it")
        yield _integers("cache_lens", Extent("batch"))
        yield replace(_integers("page_table", Extent("batch"), Extent("max_pages")), when="has_page_table")
        message = "give it a row for each of {} sequences, or a page_table"
        yield Refusal("not has_page_table and pages < batch", message, ("batch",), "k_cache")

    def _rotation(self) -> Iterator[Declaration]:
        if not self.rotary_dtype:
            return
        for name in ("cos", "sin"):
            yield Array(name, name, (self.rotary_dtype,), extents("angles", "half"), converts=True)
        most = (ROTARY if self.is_latent else min(self.k.depth, (self.q or self.k).depth)) // 2
        yield Refusal(
            f"not angles or not 0 < half <= {most}", f"give it rows of 1 to {most} columns", about="cos"
        )


def _integers(name: str, *sizes: Extent) -> Array:
    return Array(name, name, ("i32", "i64"), sizes, remedy=", or i64")


def _block_scales(
    name: str, argument: str, dtypes: tuple[str, ...], shape: tuple[Any, ...]
) -> Iterator[Declaration]:
    yield Refusal(f"not has_{argument}", f"this format has scales for blocks; give {argument}, to be written")
    yield Array(name, argument, dtypes, extents(*shape), "write")


def _own_scale(name: str, heads: int, applies: bool) -> Iterator[Declaration]:
    if applies:
        each = (Extent(heads, given="broadcast"),)
        yield Array(name, name, ("f32",), each, converts=True, when=f"has_{name}", remedy=", or one number")
        yield Refusal(f"has_{name}_value and {name}_value == 0", f"{name} is 0; give what can be divided by")
    else:
        yield Refusal(
            f"has_{name} or has_{name}_value", f"{name} was given, but nothing is divided by it; drop it"
        )


def word_arrays(problem: AppendProblem) -> Iterator[tuple[str, int, int]]:
    """Yield each array that is moved in words, with the bytes of its elements and of those words."""
    for piece in problem.pieces:
        for each in filter(None, (piece, piece.follower)):
            for array, dtype in ((each.source, each.dtype), (each.array, each.stored)):
                yield array, max(ELEMENT_BITS[dtype] // 8, 1), piece.word_bytes(dtype)


def word_views(problem: AppendProblem) -> dict[str, Formula]:
    names: dict[str, Formula] = {}
    for array, element, word in word_arrays(problem):
        view = as_words(array, word)
        names |= {view: array, f"{view}_stride3": "1"}
        names |= {f"{view}_stride{axis}": f"{array}_stride{axis} * {element} // {word}" for axis in range(3)}
    return names
