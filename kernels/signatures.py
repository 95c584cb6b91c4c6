"""The arrays and numbers of each kind of call. Only this file and the public C struct list them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from attnc.compiler.graph import Node
from attnc.compiler.lang.sources import Source
from attnc.dtypes import ELEMENT_BYTES, LARGEST_QUANTIZED
from attnc.runtime.signature import (
    HAS_WORK,
    LARGEST_COUNT,
    Array,
    Axis,
    Declaration,
    Extent,
    Lists,
    Number,
    Refusal,
    Signature,
)

from . import lists, tile_map
from .formats import KVFormat

PARTIALS = ("partial_out", "partial_max", "partial_sum")
IMPLIED = Extent(1, given="never")
_LABELS = {
    **{f"{side}_offsets": f"{side}_offset" for side in ("q", "kv")},
    **{f"{side}_scale_value": f"{side}_scale" for side in ("q", "k", "v", "out")},
}


class Written(NamedTuple):
    """One of a program's outputs."""

    dtype: str
    columns: int


@dataclass(frozen=True)
class Batch:
    """How a kernel's sequences lie in its arrays."""

    q_heads: int
    kv_heads: int
    ragged: bool = False
    max_q_len: int | None = None
    page_size: int | None = None
    lists: Lists | None = None
    has_page_table: bool = True  # if it has pages

    @property
    def query_rows(self) -> tuple[Extent, Extent]:
        return (IMPLIED if self.ragged else Extent("batch")), Extent("tokens")

    @property
    def axes(self) -> dict[str, Axis]:
        queries = Axis(
            self.q_heads,
            "q",
            "tokens",
            "max_q_len",
            "q_lens",
            "q_offsets",
            "q_offset",
            aligned="not has_q_offset",
            starts="cu_seqlens_q" if self.ragged else None,
        )
        keys = Axis(
            self.kv_heads,
            "k",
            "max_kv_len",
            "max_kv_len",
            "kv_lens",
            "kv_offsets",
            "kv_offset",
            adds_other="adds_new_keys",
            starts=None if self.page_size else "cu_seqlens_k",
            page_table="page_table" if self.page_size and self.has_page_table else None,
            page_size=self.page_size,
            lists=self.lists,
        )
        return {"query": queries, "key": keys}


def output_name(number: int) -> str:
    return f"out{number or ''}"


def extents(*sizes: Extent | int | str | None) -> tuple[Extent, ...]:
    return tuple(size if isinstance(size, Extent) else Extent(size) for size in sizes)


def excluded(argument: str, reason: str, when: str = "1") -> Refusal:
    return Refusal(f"has_{argument} and {when}", f"{_LABELS.get(argument, argument)} was given, but {reason}")


def _integers(name: str, *sizes: Extent | str, argument: str | None = None, when: str = "1") -> Array:
    return Array(name, argument or name, ("i32", "i64"), extents(*sizes), when=when, remedy=", or i64")


def _operand(name: str, dtype: str, *sizes: Extent | int | str, when: str = "1") -> Array:
    remedy = ", ending in heads and depth: convert or transpose it, or compile for its shape"
    return Array(name, name, (dtype,), extents(*sizes), tiled=True, when=when, remedy=remedy)


def queries(batch: Batch, dtype: str, depth: int) -> Iterator[Declaration]:
    q = _operand("q", dtype, *batch.query_rows, batch.q_heads, depth)
    yield Refusal(
        "has_max_q_len and max_q_len < 1", "max_q_len is {}; give 1 or more, or none", ("max_q_len",)
    )
    if batch.ragged:
        yield Refusal("not has_cu_seqlens_q", "this kernel takes a ragged batch; give cu_seqlens_q")
        yield excluded("q_lens", "cu_seqlens_q already gives the lengths; drop one of them")
        yield from (q, _integers("cu_seqlens_q", Extent("batch", extra=1)))
    else:
        yield excluded("cu_seqlens_q", "this kernel takes a dense batch; compile it with ragged=True")
        yield from (q, _integers("q_lens", "batch", when="has_q_lens"))
        if most := batch.max_q_len:
            yield Refusal(
                f"tokens > {most}", f"this kernel takes at most {most} tokens: raise max_q_len", (), "q"
            )
        message = "max_q_len is {}, and q has {} tokens a sequence; raise it, or drop it"
        yield Refusal("has_max_q_len and tokens > max_q_len", message, ("max_q_len", "tokens"))
    yield Number("total_q", "tokens" if batch.ragged else "batch * tokens")
    most = batch.max_q_len or LARGEST_COUNT
    yield Number("max_q_len", f"min(tokens, {most}, max_q_len if has_max_q_len else tokens)")
    yield Number(HAS_WORK, "batch > 0 and tokens > 0")


def pages(batch: Batch) -> Iterator[Declaration]:
    yield Refusal("not has_page_table", f"this kernel takes pages of {batch.page_size}; give page_table")
    yield excluded("cu_seqlens_k", "the keys are paged; give their lengths as kv_lens")
    yield _integers("page_table", "batch", "max_pages")
    yield Number("max_kv_len", f"max_pages * {batch.page_size}")
    too_long = f"its rows hold more than {LARGEST_COUNT} keys: slice it"
    yield Refusal(f"max_kv_len > {LARGEST_COUNT}", too_long, about="page_table")


def keys(
    batch: Batch, dtype: str, depths: Mapping[str, int], optional: Sequence[str], form: KVFormat | None = None
) -> Iterator[Declaration]:
    """`depths` has each array with a row for every key. A call may leave out those that are `optional`."""

    def operands(first: Extent | str, second: int | str, when: str = "1") -> Iterator[Declaration]:
        for name, depth in depths.items():
            condition = f"{when} and has_{name}" if name in optional else when
            if form and form.block:
                yield from _with_block_scales(name, form, (first, second, batch.kv_heads), depth, condition)
            else:
                yield _operand(name, dtype, first, second, batch.kv_heads, depth, when=condition)

    if batch.page_size:
        yield from (*pages(batch), *operands("pages", batch.page_size))
        return
    yield excluded("page_table", "this kernel takes unpaged keys; compile it with page_size=")
    yield Number("ragged_keys", "has_cu_seqlens_k or k_rank == 3" if batch.ragged else "has_cu_seqlens_k")
    for lengths in ("kv_lens", "cache_lens"):
        yield excluded(lengths, "cu_seqlens_k already gives the lengths; drop one of them", "ragged_keys")
    yield from (*operands(IMPLIED, "keys", "ragged_keys"), *operands("batch", "keys", "not ragged_keys"))
    yield Number("max_kv_len", "keys")
    yield _integers("cu_seqlens_k", Extent("batch", extra=1), when="has_cu_seqlens_k")
    if batch.ragged:  # self-attention needs the offsets only once
        shared = "ragged_keys and not has_cu_seqlens_k"
        yield Refusal(
            f"{shared} and keys != tokens", "give cu_seqlens_k to say where its sequences start", (), "k"
        )
        yield _integers("cu_seqlens_k", Extent("batch", extra=1), argument="cu_seqlens_q", when=shared)


def _with_block_scales(
    name: str, form: KVFormat, rows: tuple[Extent | int | str, ...], depth: int, when: str
) -> Iterator[Declaration]:
    remedy, width = (
        f", the {form.name!r} format at depth {depth}: write it with attnc.quantize",
        form.width(depth),
    )
    values = Array(
        name, name, (form.array_dtype,), extents(*rows, width), tiled=True, when=when, remedy=remedy
    )
    scales, count = f"{name}_block_scale", form.scale_count(depth)
    if not form.holds_scales:
        yield values
        yield Array(
            scales,
            scales,
            ("e4m3", "u8"),
            extents(*rows, count),
            in_words=count % 4 == 0,
            when=when,
            remedy=remedy,
        )
        return
    yield from (
        replace(values, opaque=True),
        excluded(scales, f"the {form.name!r} format holds its own; drop it"),
    )
    _, tokens, heads = rows

    def is_dense(outer: int, inner: int, count: object) -> str:
        wanted = {outer: f"{count} * {width}", inner: width}
        return " and ".join(
            f"({name}_size{axis} == 1 or {name}_stride{axis} == {wanted[axis]})" for axis in wanted
        )

    is_whole = f"{name}_stride3 == 1 and ({is_dense(1, 2, heads)} or {is_dense(2, 1, tokens)})"
    is_aligned = f"(pages == 1 or {name}_stride0 >= 0 and {name}_stride0 % 16 == 0)"
    message = "each page must be contiguous, by heads or by tokens, and start at a multiple of 16 bytes"
    yield Refusal(f"{when} and pages and not ({is_whole} and {is_aligned})", message, about=name)


def _positions() -> Iterator[Declaration]:
    yield excluded("kv_lens", "so was cache_lens; drop one of them", "has_cache_lens")
    for lengths in ("kv_lens", "cache_lens"):
        yield _integers("kv_lens", "batch", argument=lengths, when=f"has_{lengths}")
    yield Number("adds_new_keys", "has_cache_lens")
    for name, length in (("q_offset", "max_q_len"), ("kv_offset", "max_kv_len")):
        yield excluded(name, "so was its array; drop one of them", f"has_{name}s")
        yield _integers(f"{name}s", Extent("batch", given="optional"), when=f"has_{name}s")
        most = f"{LARGEST_COUNT} - {length}"
        message = (
            f"{name} is {{}}, and {{}} positions from there overflow 32 bits; give {-LARGEST_COUNT} to {{}}"
        )
        yield Refusal(f"not {-LARGEST_COUNT} <= {name} <= {most}", message, (name, length, most))


def head_scale(name: str, dtype: str, heads: int, holder: str) -> Iterator[Declaration]:
    """What an e4m3 array is multiplied by: one number, or one for each head."""
    number = f"{name}_value"
    if dtype != "e4m3":
        message = f"{name} is for an e4m3 {holder}, and this one is {dtype}; drop it"
        yield Refusal(f"has_{name} or has_{number}", message)
        return
    yield excluded(number, "so was its array; drop one of them", f"has_{name}")
    each, value = Extent(heads, given="broadcast"), f"{number} if has_{number} else 1.0"
    yield Array(name, name, ("f32",), (each,), converts=True, otherwise=value, remedy=", or one number")


def sequence_scale(name: str, dtype: str, batch: Batch, holder: str) -> Iterator[Declaration]:
    """One number, or one for each head, or for each sequence and head. The kernel sees the last.

    That of queries or outputs has an axis for each kind of head, and a call may give either.
    """
    number, is_by_query = f"{name}_value", holder != "cache"
    if dtype not in LARGEST_QUANTIZED:
        yield from head_scale(name, dtype, 0, holder)
        return
    yield excluded(number, "so was its array; drop one of them", f"has_{name}")
    heads = batch.q_heads if is_by_query else batch.kv_heads
    remedy = f", or one number, or any of [{heads}] and [batch, {heads}]"
    value, has_batch = f"{number} if has_{number} else 1.0", f"{name}_rank >= 2"

    def declared(when: str, *axes: tuple[int | str, bool]) -> Array:
        sizes = tuple(Extent(size, given="broadcast" if is_given else "never") for size, is_given in axes)
        return Array(name, name, ("f32",), sizes, converts=True, when=when, otherwise=value, remedy=remedy)

    own = [*([(batch.kv_heads, False)] if is_by_query else []), (heads, True)]
    yield declared(f"not {has_batch}", ("batch", False), *own)
    if is_by_query and batch.kv_heads != heads:
        any_heads = extents(Extent("batch", given="broadcast"), f"{name}_heads")
        yield Array(name, name, ("f32",), any_heads, "shape", converts=True, when=has_batch, remedy=remedy)
        by_group = f"{name}_heads == {batch.kv_heads}"
        yield declared(f"{has_batch} and {by_group}", ("batch", True), (batch.kv_heads, True), (heads, False))
        has_batch += f" and not {by_group}"
    yield declared(has_batch, ("batch", True), *own)


def _sinks(heads: int | str, wanted: bool) -> Iterator[Declaration]:
    if wanted:
        yield Refusal(
            "not has_sinks", f"this kernel has sinks; give sinks=, a logit for each of {heads} heads"
        )
        yield Array("sinks", "sinks", ("f32",), extents(heads), converts=True)
    else:
        yield excluded("sinks", "this kernel has none; compile it with sinks=True")


def _dropout(wanted: bool) -> Iterator[Declaration]:
    if not wanted:
        yield Refusal(
            "dropout_p != 0", "dropout_p is set, but this kernel has none; compile it with dropout=True"
        )
        return
    yield Refusal("not 0 <= dropout_p <= 1", "dropout_p is not a probability; give a number from 0 to 1")
    message = "dropout_p is set; give dropout_seed too, two int64 on q's device: a seed and an offset"
    yield Refusal("dropout_p != 0 and not has_dropout_seed", message)
    yield Array("dropout_seed", "dropout_seed", ("i64",), extents(2), otherwise="0")


def _table(name: str, source: Source) -> Iterator[Declaration]:
    sizes: list[int | str | None] = [None] * source.ndim
    sizes[-1:] = sizes[-1:] if source.row_length is None else [source.row_length]
    if source.size_of_axis is None:
        remedy = ", which it was compiled for"
        yield Array(name, name, (source.dtype,), extents(*sizes), tiled=source.by_rows, remedy=remedy)
        for axis in range(source.ndim - 1) if source.by_rows else ():
            yield Refusal(f"{HAS_WORK} and not {name}_size{axis}", "give it at least one row", about=name)
        return
    sizes[source.size_of_axis] = f"{name}_extent"
    yield Array(name, name, tuple(dict.fromkeys([source.dtype, *ELEMENT_BYTES])), extents(*sizes), "shape")
    yield Array(name, None, ("i32",), (), otherwise=f"{name}_extent")


def _results(
    batch: Batch, outputs: Sequence[Written], no_lse: str, no_partials: str
) -> Iterator[Declaration]:
    first, tokens = batch.query_rows
    for number, (dtype, columns) in enumerate(outputs):
        name, shape = output_name(number), extents(first, tokens, batch.q_heads, columns)
        remedy = ": give that, or set out_dtype" if columns > 1 else ""
        yield Array(name, name, (dtype,), shape, "write", tiled=columns > 1, remedy=remedy)
    if no_lse:
        yield Refusal("return_lse", f"return_lse is set, but {no_lse}")
        yield excluded("lse", no_lse)
    else:
        shape = extents(first, batch.q_heads, tokens)
        yield Array("lse", "lse", ("f32",), shape, "write", when="return_lse or has_lse")
    yield tile_map.RETURNED
    if no_partials:
        yield Refusal("return_partials", f"return_partials is set, but {no_partials}")
        return
    message = "return_partials is set, and the results' shapes need num_splits; give it, from 1 up"
    yield Refusal("return_partials and not num_splits", message)
    rows = extents(first, tokens, batch.q_heads, "num_splits")
    for name, shape in zip(PARTIALS, (extents(*rows, outputs[0].columns), rows, rows)):
        yield Array(name, None, ("f32",), shape, "write", when="return_partials")


def attention_signature(
    batch: Batch,
    operands: Iterable[Declaration],
    outputs: Sequence[Written],
    *,
    sinks: bool,
    tables: Mapping[str, Source],
    dropout: bool = False,
    mask: Node | None = None,
    no_lse: str = "",
    no_partials: str = "",
    labels: Mapping[str, str] | None = None,
) -> Signature:
    """`operands` declares the queries, keys and scales. `no_lse` and `no_partials` are reasons."""
    declarations = (
        *operands,
        *(
            lists.declarations(batch.lists, batch.q_heads, batch.kv_heads, batch.ragged)
            if batch.lists
            else ()
        ),
        *_positions(),
        *_sinks(batch.q_heads, sinks),
        *_dropout(dropout),
        *(each for name, source in tables.items() for each in _table(name, source)),
        *tile_map.declarations(None if batch.lists else mask, batch.q_heads, batch.ragged),
        *_results(batch, outputs, no_lse, no_partials),
    )
    names = {**_LABELS, **{name: source.label for name, source in tables.items()}, **(labels or {})}
    return Signature(declarations, names, batch.axes)


def plain_operands(
    batch: Batch,
    dtype: str,
    kv_dtype: str,
    head_dim: int,
    v_head_dim: int,
    reads_v: bool,
    form: KVFormat | None = None,
) -> Iterator[Declaration]:
    if batch.lists is None:
        yield excluded("key_blocks", "this kernel walks no lists; compile it with block_size=")
    elif len(batch.lists.entries) == 1:
        yield excluded("full_blocks", "this kernel takes one list; compile it with full_blocks=True")
    yield from queries(batch, dtype, head_dim)
    yield from keys(batch, kv_dtype, {"k": head_dim, "v": v_head_dim}, () if reads_v else ("v",), form)
    yield Number("scale", f"scale if has_scale else {head_dim**-0.5!r}")


def plain_scales(batch: Batch, dtype: str, kv_dtype: str, out_dtype: str) -> Iterator[Declaration]:
    yield from sequence_scale("q_scale", dtype, batch, "q")
    for name in ("k_scale", "v_scale"):
        yield from sequence_scale(name, kv_dtype, batch, "cache")
    yield from sequence_scale("out_scale", out_dtype, batch, "output")


def merge_signature(ragged: bool, dtype: str, depth: int, out_dtype: str, sinks: bool) -> Signature:
    first = IMPLIED if ragged else Extent("batch")
    out, lse = extents(first, "tokens", "heads", depth), extents(first, "heads", "tokens")
    declarations = (
        Array("parts", "parts", (dtype,), extents("part_count", *out)),
        Array("part_lses", "part_lses", ("f32",), extents("part_count", *lse), converts=True),
        *_sinks("heads", sinks),
        Array("out", None, (out_dtype,), out, "write", tiled=True),
        Array("lse", None, ("f32",), lse, "write"),
        Number(HAS_WORK, "out_size0 * tokens * heads > 0"),
    )
    return Signature(declarations, {"parts": "outs", "part_lses": "lses"})
