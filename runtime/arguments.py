"""Checks a call's shapes, types and devices, and binds them to the names that a plan's formulas read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from attnc.dtypes import ELEMENT_BYTES
from attnc.errors import ArgumentError, shown

from .arrays import Layout, dense_layout
from .call import LARGEST_COUNT, Call, tma_can_address


class TableType(NamedTuple):
    label: str  # what the user calls it
    dtype: str
    ndim: int


@dataclass(frozen=True)
class Signature:
    """What a kernel was compiled to accept."""

    q_heads: int
    kv_heads: int
    head_dim: int
    v_head_dim: int
    out_depth: int
    dtype: str
    kv_dtype: str
    out_dtype: str
    page_size: int | None = None
    ragged: bool = False
    max_q_len: int | None = None
    sinks: bool = False
    reads_v: bool = True
    has_lse: bool = True
    tables: Mapping[str, TableType] = field(default_factory=dict)

    def label(self, name: str, numbers: Numbers) -> str:
        if name == "kv_lens" and numbers.adds_new_keys:
            return "cache_lens"
        return self.tables[name].label if name in self.tables else name.replace("_offsets", "_offset")


class Numbers(NamedTuple):
    """A call's arguments that are not arrays."""

    scale: float | None = None
    q_offset: int | None = None
    kv_offset: int | None = None
    q_scale: float | None = None
    k_scale: float | None = None
    v_scale: float | None = None
    num_splits: int = 0
    return_lse: bool = False
    return_partials: bool = False
    table_sizes: tuple[tuple[str, int], ...] = ()  # each is looked up as a 0-d table
    adds_new_keys: bool = False  # the array "kv_lens" was given as cache_lens


class Binding(Call):
    """A call of an attention kernel."""

    first = "q"

    def __init__(self, signature: Signature, given: Mapping[str, Layout], numbers: Numbers) -> None:
        self.signature, self.numbers = signature, numbers
        super().__init__(given, signature.tables)
        self._bind_queries()
        self._bind_keys()
        self._bind_positions()
        self._bind_sinks()
        self._bind_scales()
        self._bind_tables()
        self._bind_results()

    @property
    def has_work(self) -> bool:
        return self.batch > 0 and not self.given["q"].is_empty

    def label(self, name: str) -> str:
        return self.signature.label(name, self.numbers)

    def _exclude(self, name: str, reason: str) -> None:
        if name in self.given:
            raise ArgumentError(f"{self.label(name)} was given, but {reason}")

    def _bind_operand(
        self, name: str, dtype: str, leading: tuple[Any, ...], heads: int, depth: int
    ) -> Layout:
        """Bind q, k or v. `leading` has each size before the heads, or a word where any will do."""
        layout, wanted = self.given[name], (*leading, heads, depth)
        if not _fits(layout.shape, wanted) or layout.dtype != dtype:
            raise self._refuse(
                name,
                f"this kernel takes {dtype}[{', '.join(map(str, wanted))}], ending in heads and depth: "
                "convert or transpose it, or compile for its shape",
            )
        if layout.is_empty:
            self.borrowed.append(name)
        elif not tma_can_address(layout):
            self.copies[name] = dtype
        moved = layout.is_empty or name in self.copies
        self._name_tiled(name, dense_layout(layout.shape, dtype, self.device) if moved else layout)
        return layout

    def _bind_integers(self, name: str, *wanted: Any) -> tuple[int, ...]:
        given = self.given[name]
        if not _fits(given.shape, wanted) or given.dtype not in ("i32", "i64"):
            raise self._refuse(name, f"give int32 or int64 of shape [{', '.join(map(str, wanted))}]")
        layout = self._readable(name, given.dtype)
        # The kernel reads the low word of each little-endian int64 where it lies.
        words = ELEMENT_BYTES[layout.dtype] // 4
        self._name(name, layout.shape, tuple(stride * words for stride in layout.strides))
        return layout.shape

    def _bind_queries(self) -> None:
        kernel = self.signature
        if kernel.ragged:
            if "cu_seqlens_q" not in self.given:
                raise ArgumentError("this kernel takes a ragged batch; give cu_seqlens_q")
            self._exclude("q_lens", "cu_seqlens_q already gives the lengths; drop one of them")
            q = self._bind_operand("q", kernel.dtype, ("total",), kernel.q_heads, kernel.head_dim)
            self.batch = self._bind_integers("cu_seqlens_q", "batch + 1")[0] - 1
            if self.batch < 0:
                raise self._refuse("cu_seqlens_q", "give batch + 1 offsets, the first of them 0")
            self.total_q = q.shape[0]
            self.max_q_len = min(self.total_q, kernel.max_q_len or LARGEST_COUNT)
            return
        self._exclude("cu_seqlens_q", "this kernel takes a dense batch; compile it with ragged=True")
        q = self._bind_operand("q", kernel.dtype, ("batch", "tokens"), kernel.q_heads, kernel.head_dim)
        self.batch, self.max_q_len = q.shape[:2]
        self.total_q = self.batch * self.max_q_len
        if kernel.max_q_len is not None and self.max_q_len > kernel.max_q_len:
            raise self._refuse("q", f"this kernel takes at most {kernel.max_q_len} tokens: raise max_q_len")
        if "q_lens" in self.given:
            self._bind_integers("q_lens", self.batch)

    def _bind_keys(self) -> None:
        kernel, given = self.signature, self.given
        self.ragged_keys = "cu_seqlens_k" in given
        leading: tuple[Any, ...] = (self.batch, "keys")
        if kernel.page_size is not None:
            if "page_table" not in given:
                raise ArgumentError(f"this kernel takes pages of {kernel.page_size}; give page_table")
            self._exclude("cu_seqlens_k", "the keys are paged; give their lengths as kv_lens")
            leading = ("pages", kernel.page_size)
        else:
            self._exclude("page_table", "this kernel takes unpaged keys; compile it with page_size=")
        if self.ragged_keys:
            self._exclude("kv_lens", "cu_seqlens_k already gives the lengths; drop one of them")
            self._bind_integers("cu_seqlens_k", self.batch + 1)
            leading = ("total",)
        elif kernel.ragged and kernel.page_size is None and len(given["k"].shape) == 3:
            raise self._refuse("k", "give cu_seqlens_k to say where its sequences start")

        k = self._bind_operand("k", kernel.kv_dtype, leading, kernel.kv_heads, kernel.head_dim)
        if "v" in given:
            self._bind_operand("v", kernel.kv_dtype, k.shape[:-2], kernel.kv_heads, kernel.v_head_dim)
        elif kernel.reads_v:
            raise ArgumentError("v is None, and the program reads it; give an array")
        self.max_kv_len = k.shape[-3]
        if kernel.page_size is not None:
            max_pages = self._bind_integers("page_table", self.batch, "max_pages")[1]
            self.max_kv_len = max_pages * kernel.page_size
            if self.max_kv_len > LARGEST_COUNT:
                raise self._refuse("page_table", f"its rows hold more than {LARGEST_COUNT} keys: slice it")
            if "kv_lens" not in given:
                self._constant("kv_lens", "i32", self.max_kv_len, (self.batch,))
        if "kv_lens" in given:
            self._bind_integers("kv_lens", self.batch)

    def _bind_positions(self) -> None:
        numbers = self.numbers
        for name in ("q_offsets", "kv_offsets"):
            if name in self.given and self.given[name].shape:
                self._bind_integers(name, self.batch)
            elif name in self.given:
                self._bind_integers(name)
                self._name(name, (self.batch,), (0,))
        for name, offset, length in (
            ("q_offset", numbers.q_offset, self.max_q_len),
            ("kv_offset", numbers.kv_offset, self.max_kv_len),
        ):
            if offset and not -LARGEST_COUNT <= offset <= LARGEST_COUNT - length:
                raise ArgumentError(
                    f"{name} is {shown(offset)}, and {length} positions from there overflow 32 bits; "
                    f"give {-LARGEST_COUNT} to {LARGEST_COUNT - length}"
                )
            self.names[name] = offset or 0
        self.scale = self.signature.head_dim**-0.5 if numbers.scale is None else numbers.scale
        self.names.update(
            batch=self.batch,
            scale=self.scale,
            num_splits=numbers.num_splits,
            adds_new_keys=int(numbers.adds_new_keys),
            has_q_offset=int(numbers.q_offset is not None or "q_offsets" in self.given),
        )

    def _bind_sinks(self) -> None:
        kernel = self.signature
        if not kernel.sinks:
            self._exclude("sinks", "this kernel has none; compile it with sinks=True")
        elif "sinks" not in self.given:
            raise ArgumentError(
                f"this kernel has sinks; give sinks=, a logit for each of {kernel.q_heads} heads"
            )
        else:
            self._bind_per_head("sinks", kernel.q_heads, ((kernel.q_heads,),))

    def _bind_scales(self) -> None:
        kernel = self.signature
        self._bind_scale("q_scale", kernel.dtype, kernel.q_heads, "q")
        self._bind_scale("k_scale", kernel.kv_dtype, kernel.kv_heads, "cache")
        self._bind_scale("v_scale", kernel.kv_dtype, kernel.kv_heads, "cache")

    def _bind_scale(self, name: str, dtype: str, heads: int, holder: str) -> None:
        number = getattr(self.numbers, name)
        if dtype != "e4m3":
            if number is not None or name in self.given:
                raise ArgumentError(f"{name} is for an e4m3 {holder}, and this one is {dtype}; drop it")
        elif name in self.given:
            self._bind_per_head(name, heads, tuple(dict.fromkeys([(heads,), (1,), ()])))
        else:
            self._constant(name, "f32", 1.0 if number is None else number, (heads,))

    def _bind_tables(self) -> None:
        for name, table in self.signature.tables.items():
            if (self.given[name].dtype, len(self.given[name].shape)) != (table.dtype, table.ndim):
                raise self._refuse(
                    name, f"the kernel was compiled for a {table.ndim}-d array of {table.dtype}"
                )
            layout = self._readable(name, table.dtype)
            self._name(name, tuple(max(size, 1) for size in layout.shape), layout.strides)
        for name, size in self.numbers.table_sizes:
            self._constant(name, "i32", size, ())

    def _bind_results(self) -> None:
        kernel, tokens = self.signature, self.given["q"].shape[:-2]
        self._bind_out((*tokens, kernel.q_heads, kernel.out_depth), kernel.out_dtype)
        for name in ("return_lse", "return_partials"):
            if getattr(self.numbers, name) and not kernel.has_lse:
                raise ArgumentError(f"{name} is set, but the program has no softmax; drop it")
        if self.numbers.return_lse:
            self._bind_lse()
        if self.numbers.return_partials:
            if not self.numbers.num_splits:
                raise ArgumentError(
                    "return_partials is set, and the results' shapes need num_splits; give it, from 1 up"
                )
            rows = (*tokens, kernel.q_heads, self.numbers.num_splits)
            self._bind_statistic("partial_out", (*rows, kernel.out_depth))
            self._bind_statistic("partial_max", rows)
            self._bind_statistic("partial_sum", rows)


def _fits(shape: tuple[int, ...], wanted: tuple[Any, ...]) -> bool:
    matches = (isinstance(want, str) or want == size for want, size in zip(wanted, shape))
    return len(shape) == len(wanted) and all(matches)
