"""The formats of a latent attention's cache, and the binding of a call that reads one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from attnc.dtypes import ELEMENT_BYTES
from attnc.errors import ArgumentError, shown

from .arguments import Binding, Numbers, Signature
from .arrays import Layout, dense_layout
from .call import LARGEST_COUNT, tma_can_address

LATENT, ROTARY = 512, 64
DEPTH = LATENT + ROTARY
BYTE_DTYPES = ("u8", "i8", "e4m3")  # what frameworks keep a row of mixed types in

_LABELS = {"k": "kv_cache", "k_scale": "kv_scale", "kv_scales": "kv_scale"}


@dataclass(frozen=True)
class CacheFormat:
    """A token's row. It starts with the latent values."""

    name: str
    q_dtype: str
    dtype: str
    block: int | None = None  # columns that share a scale; None if the whole cache does
    rotary_at: int | None = None  # the byte where the rotary values start, if they are BF16 among e4m3
    scales_at: int | None = None  # the byte where the scales start, if the row holds them
    rotary_is_scaled: bool = False  # BF16 rotary values are multiplied by the token's scale

    @property
    def depth(self) -> int:
        """How many values have the type `dtype`."""
        return DEPTH if self.rotary_at is None else LATENT

    @property
    def width(self) -> int:
        """The cache's last axis."""
        return DEPTH if self.rotary_at is None else self.rotary_at + 2 * ROTARY

    @property
    def token_scales(self) -> int:
        return -(-self.depth // self.block) if self.block else 0

    @property
    def has_one_scale(self) -> bool:
        return self.dtype == "e4m3" and self.block is None

    @property
    def has_scale_array(self) -> bool:
        return self.block is not None and self.scales_at is None


FORMATS = {
    form.name: form
    for form in (
        CacheFormat("bf16", "bf16", "bf16"),
        CacheFormat("f16", "f16", "f16"),
        CacheFormat("fp8", "bf16", "e4m3"),
        CacheFormat("fp8_native", "e4m3", "e4m3"),
        *(CacheFormat(f"fp8_block{block}", "bf16", "e4m3", block) for block in (32, 64, 128)),
        CacheFormat("fp8_token", "bf16", "e4m3", LATENT, rotary_at=512, rotary_is_scaled=True),
        CacheFormat("fp8_flashmla", "bf16", "e4m3", 128, rotary_at=528, scales_at=512),
    )
}


def find_format(name: object) -> CacheFormat:
    if not isinstance(name, str) or name not in FORMATS:
        raise ArgumentError(f"cache is {shown(name)}; name one of these formats: {', '.join(FORMATS)}")
    return FORMATS[name]


def label(signature: Signature, name: str, numbers: Numbers) -> str:
    return _LABELS.get(name) or signature.label(name, numbers)


class LatentBinding(Binding):
    """The cache is given as `k`. Parts of its rows that have another type are views of the same bytes."""

    def __init__(
        self, signature: Signature, form: CacheFormat, given: Mapping[str, Layout], numbers: Numbers
    ) -> None:
        self._format = form
        super().__init__(signature, given, numbers)

    def label(self, name: str) -> str:
        return label(self.signature, name, self.numbers)

    def _bind_keys(self) -> None:
        form, cache, page_size = self._format, self.given["k"], self.signature.page_size
        assert page_size is not None
        dtypes = (form.dtype,) if form.rotary_at is None else BYTE_DTYPES
        shapes = ((page_size, form.width), (page_size, 1, form.width))
        if cache.shape[1:] not in shapes or cache.dtype not in dtypes:
            raise self._refuse(
                "k",
                f"this kernel takes the {form.name!r} format, {dtypes[0]}[pages, {page_size}, {form.width}]: "
                "write it with attnc.pack_mla_cache, or compile for its format and page size",
            )
        if cache.is_empty:
            self.borrowed.append("k")
        elif not tma_can_address(cache):
            self.copies["k"] = cache.dtype
        if cache.is_empty or "k" in self.copies:
            cache = dense_layout(cache.shape, cache.dtype, self.device)
        self._name_tiled("k", self._columns(cache, form.dtype, form.depth))
        if form.rotary_at is not None:
            self._name_tiled("k_rope", self._view("k_rope", cache, form.rotary_at, "bf16", ROTARY))
        if form.scales_at is not None:
            scales = self._view("kv_scales", cache, form.scales_at, "f32", form.token_scales)
            self.layouts["kv_scales"] = scales
            # An empty pool has no page to clamp an id to, so every id must give the same address.
            self._name("kv_scales", scales.shape, (0, 0, 0, 0) if cache.is_empty else scales.strides)

        self.ragged_keys = False
        self.max_kv_len = self._bind_integers("page_table", self.batch, "max_pages")[1] * page_size
        if self.max_kv_len > LARGEST_COUNT:
            raise self._refuse("page_table", f"its rows hold more than {LARGEST_COUNT} keys: slice it")
        self._bind_integers("kv_lens", self.batch)

    def _columns(self, cache: Layout, dtype: str, count: int) -> Layout:
        """Return the layout of `count` adjacent values in each row, as [pages, page_size, 1, count]."""
        strides = [step * ELEMENT_BYTES[cache.dtype] // ELEMENT_BYTES[dtype] for step in cache.strides[:2]]
        return Layout((*cache.shape[:2], 1, count), (*strides, count, 1), dtype, self.device)

    def _view(self, name: str, cache: Layout, offset: int, dtype: str, count: int) -> Layout:
        self.views[name] = ("k", 0 if cache.is_empty else offset)
        return self._columns(cache, dtype, count)

    def _bind_scales(self) -> None:
        form = self._format
        self._bind_scale("q_scale", form.q_dtype, self.signature.q_heads, "q")
        if form.has_one_scale:
            self._bind_scale("k_scale", form.dtype, 1, "cache")
        elif form.has_scale_array:
            self._bind_token_scales()
        elif self.numbers.k_scale is not None or "k_scale" in self.given:
            reason = "holds its own scales" if form.block else "has no scales"
            raise ArgumentError(f"kv_scale was given, but the {form.name!r} format {reason}; drop it")

    def _bind_token_scales(self) -> None:
        form, given = self._format, self.given.get("kv_scales")
        shape = (*self.given["k"].shape[:2], form.token_scales)
        if given is None or (given.shape, given.dtype) != (shape, "f32"):
            raise ArgumentError(
                f"kv_scale is {given or self.numbers.k_scale}; the {form.name!r} format takes "
                f"f32{list(shape)}, as attnc.pack_mla_cache returns it"
            )
        page, token, block = self._readable("kv_scales", "f32").strides
        self._name("kv_scales", (*shape[:2], 1, shape[2]), (page, token, 0, block))
