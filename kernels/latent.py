"""The formats of a latent attention's cache, and the declarations of a call that reads one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from attnc.errors import ArgumentError, shown
from attnc.runtime.plan import Formula
from attnc.runtime.signature import Array, Declaration, Extent, Refusal

from .signatures import IMPLIED, Batch, extents, head_scale, pages, queries

LATENT, ROTARY = 512, 64
DEPTH = LATENT + ROTARY
BYTE_DTYPES = ("u8", "i8", "e4m3")  # what frameworks keep a row of mixed types in

LABELS = {"k": "kv_cache", "k_scale": "kv_scale", "k_scale_value": "kv_scale"}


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

    def views(self) -> dict[str, Formula]:
        """Parts of a row that have another type are arrays over the cache's bytes. Return their names."""
        names = {}
        for name, start, width, columns in (
            ("k_rope", self.rotary_at, 2, ROTARY),
            ("kv_scales", self.scales_at, 4, self.token_scales),
        ):
            if start is not None:  # an empty pool has no page to clamp an id to, so all give one address
                names[name] = f"k + ({start} if k_size0 else 0)"
                names |= {f"{name}_size{axis}": f"k_size{axis}" for axis in range(3)}
                names |= {
                    f"{name}_stride{axis}": f"k_size0 and k_stride{axis} // {width}" for axis in range(3)
                }
                names |= {f"{name}_size3": str(columns), f"{name}_stride3": "1"}
        return names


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


def declarations(batch: Batch, form: CacheFormat) -> Iterator[Declaration]:
    """The cache is the argument `k`, and its scales are `k_scale`."""
    yield Refusal("not has_scale", "scale is None; give the model's softmax scale, which is not 576 ** -0.5")
    for name, shape in (("page_table", "batch, max_pages"), ("kv_lens", "batch")):
        yield Refusal(f"not has_{name}", f"{name} is None; give int32 or int64 of shape [{shape}]")
    yield from (*queries(batch, form.q_dtype, DEPTH), *pages(batch))
    remedy = f", the {form.name!r} format: write it with attnc.pack_mla_cache, or compile for its own"
    dtypes = (form.dtype,) if form.rotary_at is None else BYTE_DTYPES
    rows = extents("pages", batch.page_size, Extent(1, given="optional"), form.width)
    yield Array("k", "k", dtypes, rows, tiled=True, remedy=remedy)
    yield from head_scale("q_scale", form.q_dtype, batch.q_heads, "q")
    yield Refusal("has_v_scale_value", "v_scale was given, but the cache has one scale; drop it")
    if form.has_one_scale:
        yield from head_scale("k_scale", form.dtype, 1, "cache")
    elif form.has_scale_array:
        wanted = f"the {form.name!r} format takes f32[{{}}, {batch.page_size}, {form.token_scales}]"
        yield Refusal("has_k_scale_value", f"kv_scale is {{}}; {wanted}", ("k_scale_value", "pages"))
        scales = extents("pages", batch.page_size, IMPLIED, form.token_scales)
        yield Array("kv_scales", "k_scale", ("f32",), scales, remedy=", as attnc.pack_mla_cache returns it")
    else:
        reason = "holds its own scales" if form.block else "has no scales"
        message = f"kv_scale was given, but the {form.name!r} format {reason}; drop it"
        yield Refusal("has_k_scale or has_k_scale_value", message)
