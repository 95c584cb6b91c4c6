"""The description of an attention, from which a kernel is compiled."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any

from attnc.compiler.dropout import with_dropout
from attnc.compiler.graph import KEYS, QUERIES
from attnc.compiler.lang.tracing import Position, Trace, refuse_factory, trace
from attnc.compiler.lang.value import make
from attnc.dialects.scale_order import INTERLEAVED_TOKENS
from attnc.kernels.formats import KV_FORMATS, KVFormat, find_kv_format
from attnc.kernels.lists import MOST_LISTED, block_lists
from attnc.kernels.programs import softmax_attention
from attnc.runtime.call import LARGEST_COUNT
from attnc.runtime.signature import Lists

from .dtypes import ELEMENT_BITS, OUTPUT_DTYPES, dtype_name
from .errors import ArgumentError, shown

# The types that K and V may have under each type of Q.
KV_DTYPES = {
    "bf16": ("bf16", "e4m3", "e5m2"),
    "f16": ("f16", "e4m3", "e5m2"),
    "f32": ("f32",),
    "e4m3": ("e4m3", "e5m2"),
}
DEPTH_MULTIPLE = 8  # TMA moves rows of whole 16 bytes, so narrower types need more
LARGEST_FP8_MMA_DEPTH = 256
LARGEST_DEPTH = 512
# A program may slice a deeper array, as latent attention does with its 576 columns.
LARGEST_SLICED_DEPTH = 1024


@dataclass(frozen=True, kw_only=True)
class Attention:
    """What is compiled into a kernel. Batch, lengths, strides and scale are given at each call."""

    q_heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    v_head_dim: int | None = None
    dtype: Any = "bf16"
    kv_dtype: Any = None
    out_dtype: Any = None
    page_size: int | None = None
    ragged: bool = False
    max_q_len: int | None = None
    mask: Callable[..., Any] | None = None
    score: Callable[..., Any] | None = None
    sinks: bool = False
    batch_invariant: bool | str = False
    program: Callable[..., Any] | None = None
    backward: bool = False
    deterministic: bool = False
    dropout: bool = False
    block_size: tuple[int, int] | None = None
    shared_blocks: bool = False
    full_blocks: bool = False
    cache: str | None = None
    fp8_mma: bool = False

    def __post_init__(self) -> None:
        for name in ("q_heads", "kv_heads", "head_dim", "v_head_dim", "page_size", "max_q_len"):
            check_count(self, name, optional=name in ("v_head_dim", "page_size", "max_q_len"))
        if self.q_heads % self.kv_heads:
            raise ArgumentError(
                f"q has {self.q_heads} heads and k has {self.kv_heads}; make q_heads a multiple of kv_heads "
                "(arrays are [batch, tokens, heads, depth])"
            )
        self._check_types()
        self._check_depths()
        for name in (field.name for field in fields(self) if field.type == "bool"):
            value = getattr(self, name)
            if not (isinstance(value, int) or type(value).__name__ == "bool") or value not in (0, 1):
                raise ArgumentError(f"{name} is a {type(value).__name__}; give True or False")
            object.__setattr__(self, name, bool(value))
        object.__setattr__(self, "batch_invariant", checked_invariance(self.batch_invariant))
        for name in ("mask", "score", "program"):
            check_function(name, getattr(self, name))
        if self.block_size is not None:
            object.__setattr__(self, "block_size", checked_block_size(self.block_size))
        elif self.shared_blocks or self.full_blocks:
            raise ArgumentError("shared_blocks and full_blocks describe lists of blocks; give block_size too")
        if self.fp8_mma:
            self._check_fp8_mma()

    def _check_cache(self, form: KVFormat) -> None:
        if self.dtype == "f32":
            raise ArgumentError(f"q's dtype is f32, and cache is {form.name!r}; convert q to bf16 or f16")
        if self.kv_dtype is not None and dtype_name(self.kv_dtype) != form.array_dtype:
            raise ArgumentError(
                f"k's dtype (kv_dtype) is {dtype_name(self.kv_dtype)}, and the {form.name!r} format takes "
                f"{form.array_dtype}[..., {form.width(self.head_dim)}]; write it with attnc.quantize"
            )
        object.__setattr__(self, "kv_dtype", form.array_dtype)
        unit = INTERLEAVED_TOKENS if form.interleaves else 1
        if (form.interleaves or form.holds_scales) and (self.page_size is None or self.page_size % unit):
            pages = f"pages of a multiple of {unit} tokens" if unit > 1 else "pages"
            raise ArgumentError(
                f"page_size is {self.page_size}, and the {form.name!r} format has {pages}; "
                "give those, with page_table, or use cache='nvfp4'"
            )

    def _check_fp8_mma(self) -> None:
        if (self.dtype, stored_dtype(self)) != ("e4m3", "e4m3"):
            raise ArgumentError(
                f"fp8_mma is set, but q is {self.dtype} and k is {self.cache or stored_dtype(self)}; "
                "make q, k and v e4m3, as attnc.quantize('e4m3', q=q, k=k, v=v) does, or drop fp8_mma"
            )
        if (depth := max(self.head_dim, self.v_head_dim or 0)) > LARGEST_FP8_MMA_DEPTH:
            raise ArgumentError(
                f"fp8_mma goes to depth {LARGEST_FP8_MMA_DEPTH}, and this is {depth}; drop it"
            )

    def _check_types(self) -> None:
        dtype = dtype_name(self.dtype)
        if dtype not in KV_DTYPES:
            raise ArgumentError(f"q's dtype is {dtype}; use one of {', '.join(KV_DTYPES)}")
        object.__setattr__(self, "dtype", dtype)
        if self.cache is not None:
            self._check_cache(find_kv_format(self.cache))
        elif self.kv_dtype is not None:
            kv_dtype = dtype_name(self.kv_dtype)
            if kv_dtype not in KV_DTYPES[dtype]:
                raise ArgumentError(
                    f"q's dtype is {dtype} and k's (kv_dtype) is {kv_dtype}; "
                    f"use {' or '.join(KV_DTYPES[dtype])} keys, or convert q"
                    + ("; name a 4-bit cache's format, as in cache='nvfp4'" if kv_dtype == "u8" else "")
                )
            object.__setattr__(self, "kv_dtype", kv_dtype)
        if self.out_dtype is not None:
            object.__setattr__(self, "out_dtype", checked_out_dtype(self.out_dtype))

    def _check_depths(self) -> None:
        multiple, form = DEPTH_MULTIPLE * max(1, 16 // ELEMENT_BITS[stored_dtype(self)]), kv_format(self)
        if form and form.block and form.interleaves:
            multiple = form.block * INTERLEAVED_TOKENS
        if self.out_dtype == "e4m3":
            multiple = max(multiple, 2 * DEPTH_MULTIPLE)
        largest = LARGEST_DEPTH if self.program is None else LARGEST_SLICED_DEPTH
        for name, depth in (("head_dim", self.head_dim), ("v_head_dim", self.v_head_dim)):
            if depth is not None and (depth % multiple or depth > largest):
                remedy = (
                    "split the depth"
                    if depth > largest
                    else f"pad it with zeros to {depth + -depth % multiple}"
                )
                raise ArgumentError(
                    f"{name} is {depth}, and must be a multiple of {multiple} up to {largest}; {remedy}"
                )


def checked_invariance(value: Any) -> bool | str:
    if isinstance(value, str) and value == "tokens":
        return "tokens"
    if (isinstance(value, int) or type(value).__name__ == "bool") and value in (0, 1):
        return bool(value)
    raise ArgumentError(f"batch_invariant is {shown(value)}; give True, False or 'tokens'")


def check_count(spec: object, name: str, optional: bool) -> None:
    value = getattr(spec, name)
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or not 0 < int(value) <= LARGEST_COUNT:
        raise ArgumentError(f"{name} is {shown(value)}; give an integer from 1 to {LARGEST_COUNT}")
    object.__setattr__(spec, name, int(value))


def checked_block_size(size: Any) -> tuple[int, int]:
    pair = tuple(size) if isinstance(size, tuple | list) else (size, size)
    are_counts = all(
        isinstance(x, Integral) and not isinstance(x, bool) and 0 < int(x) <= MOST_LISTED for x in pair
    )
    if len(pair) != 2 or not are_counts:
        raise ArgumentError(
            f"block_size is {shown(size)}; give (queries, keys), two integers from 1 to {MOST_LISTED}"
        )
    return int(pair[0]), int(pair[1])


def lists_of(spec: Attention) -> Lists | None:
    by_head = spec.q_heads > spec.kv_heads and not spec.shared_blocks
    return spec.block_size and block_lists(spec.block_size, by_head, spec.full_blocks)


def checked_out_dtype(dtype: Any, allowed: tuple[str, ...] = (*OUTPUT_DTYPES, "e4m3")) -> str:
    name = dtype_name(dtype)
    if name not in allowed:
        raise ArgumentError(f"out_dtype is {name}; use one of {', '.join(allowed)}")
    return name


def kv_format(spec: Attention) -> KVFormat | None:
    return KV_FORMATS.get(spec.cache or "")


def stored_dtype(spec: Attention) -> str:
    """Of the values of K and V."""
    return form.dtype if (form := kv_format(spec)) else str(spec.kv_dtype or spec.dtype)


def output_dtype(spec: Attention) -> str:
    return str(spec.out_dtype or ("bf16" if spec.dtype == "e4m3" else spec.dtype))


def check_function(name: str, function: Any) -> None:
    if function is not None and not callable(function):
        remedy = {
            "mask": "give a function mask(b, h, q_idx, kv_idx), such as attnc.masks.causal()",
            "score": "give a function score(s, b, h, q_idx, kv_idx), such as attnc.scores.bias(array)",
            "program": "give a function of (q, k, v, at), written in attnc.lang",
        }[name]
        raise ArgumentError(f"{name} is a {type(function).__name__}; {remedy}")
    refuse_factory(f"{name} is", function)


def _in_partial_blocks(mask: Callable[..., Any]) -> Callable[..., Any]:
    def keeps(*_: Any) -> Any:
        return Position(mask, None, False).visible | make("in_second_list", (), "bool", (QUERIES, KEYS))

    return keeps


def trace_spec(spec: Attention) -> Trace:
    form = kv_format(spec)
    traced = trace(
        spec.program or softmax_attention,
        head_dim=spec.head_dim,
        v_head_dim=spec.v_head_dim,
        dtype=spec.dtype,
        kv_dtype=stored_dtype(spec),
        mask=_in_partial_blocks(spec.mask) if spec.mask and spec.full_blocks else spec.mask,
        score=spec.score,
        sinks=spec.sinks,
        block=form.block if form else None,
        interleaves=bool(form and form.interleaves),
        fp8_mma=spec.fp8_mma,
        scales_output=spec.out_dtype == "e4m3",
    )
    return with_dropout(traced) if spec.dropout else traced
