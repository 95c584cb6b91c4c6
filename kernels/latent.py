"""The formats of a latent attention's cache, and the declarations of a call that reads one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from attnc.dtypes import ELEMENT_BITS
from attnc.errors import ArgumentError, shown
from attnc.runtime.plan import Formula
from attnc.runtime.signature import LARGEST_COUNT, Array, Declaration, Extent, Number, Refusal

from .lists import EXTRA
from .signatures import IMPLIED, Batch, excluded, extents, head_scale, pages, queries

LATENT, ROTARY = 512, 64
DEPTH = LATENT + ROTARY
QUERY_BYTES = LATENT + 2 * ROTARY
BYTE_DTYPES = ("u8", "i8", "e4m3")  # what frameworks keep a row of mixed types in
SCALE_BYTES = {"f32": 4, "e8m0": 1, "e4m3": 1}

LABELS = {
    **{f"{pool}k": f"{pool}kv_cache" for pool in ("", EXTRA)},
    **{f"{pool}k_scale": f"{pool}kv_scale" for pool in ("", EXTRA)},
    "k_scale_value": "kv_scale",
}


@dataclass(frozen=True)
class CacheFormat:
    """A token's row. Its key is `head_dim` values, and the first `v_head_dim` are its value too."""

    name: str
    q_dtype: str
    dtype: str
    block: int | None = None  # columns that share a scale; None if the whole cache does
    rotary_at: int | None = None  # the byte where the last 64 values start, if they are BF16 among e4m3
    scales_at: int | None = None  # the byte where the scales start, if the cache holds them
    rotary_is_scaled: bool = False  # BF16 rotary values are multiplied by the token's scale
    head_dim: int = DEPTH
    v_head_dim: int = LATENT
    scale_dtype: str = "f32"
    # A page has each token's bytes before `scales_at`, and then each token's other bytes.
    scales_end_page: bool = False
    quantized_q: bool = False  # a query's row is like a token's, and has a scale too

    @property
    def is_bytes(self) -> bool:
        return (self.rotary_at, self.scales_at) != (None, None)

    @property
    def dtypes(self) -> tuple[str, ...]:
        """Those that the cache's array may have."""
        return BYTE_DTYPES if self.is_bytes else (self.dtype,)

    @property
    def depth(self) -> int:
        """How many values have the type `dtype`."""
        return self.head_dim if self.rotary_at is None else self.head_dim - ROTARY

    @property
    def width(self) -> int:
        """The cache's last axis."""
        scales = self.token_scales * SCALE_BYTES[self.scale_dtype]
        scales_end = 0 if self.scales_at is None else self.scales_at + scales + -scales % 8
        values = self.depth * ELEMENT_BITS[self.dtype] // 8 if self.is_bytes else self.depth
        return max(values, scales_end, 0 if self.rotary_at is None else self.rotary_at + 2 * ROTARY)

    @property
    def token_scales(self) -> int:
        return -(-self.depth // self.block) if self.block else 0

    @property
    def has_one_scale(self) -> bool:
        return self.dtype == "e4m3" and self.block is None

    @property
    def has_scale_array(self) -> bool:
        return self.block is not None and self.scales_at is None

    def sized(self, head_dim: int | None, v_head_dim: int | None) -> CacheFormat:
        """Return the format with another shape. None keeps its own."""
        head_dim = head_dim or self.head_dim
        if self.is_bytes and head_dim != self.head_dim:
            raise ArgumentError(
                f"q is {head_dim} deep, and the {self.name!r} format holds {self.head_dim} values; "
                "use a format of plain values, which takes any depth"
            )
        if v_head_dim is None and head_dim not in (LATENT, DEPTH):
            raise ArgumentError(
                f"q is {head_dim} deep, and not {DEPTH} or {LATENT}; say how many of a key's columns are its "
                "value, with v_head_dim="
            )
        v_head_dim, unit = v_head_dim or self.v_head_dim, 32 if self.q_dtype == "e4m3" else 16
        if v_head_dim > min(head_dim, LATENT) or (v_head_dim % unit and v_head_dim != head_dim):
            raise ArgumentError(
                f"v_head_dim is {v_head_dim}; give a multiple of {unit} up to {min(head_dim, LATENT)}"
            )
        return replace(self, head_dim=head_dim, v_head_dim=v_head_dim)

    def with_quantized_q(self) -> CacheFormat:
        if not self.rotary_is_scaled:
            raise ArgumentError(
                f"queries of {QUERY_BYTES} bytes go with the 'fp8_token' format, and this is {self.name!r}; "
                f"give q in {self.q_dtype}"
            )
        return replace(self, quantized_q=True)

    def views(self, pool: str = "") -> dict[str, Formula]:
        """Parts of a row that have another type are arrays over the cache's bytes. Return their names."""
        k, names = f"{pool}k", {}
        token_bytes = dict.fromkeys(("k_rope", "kv_scales"), f"{k}_stride1")
        starts: dict[str, object] = {"k_rope": self.rotary_at, "kv_scales": self.scales_at}
        if self.scales_end_page and self.scales_at:
            token_bytes = {"k_rope": str(self.scales_at), "kv_scales": str(self.width - self.scales_at)}
            starts["kv_scales"] = f"{k}_size1 * {self.scales_at}"
            names = dict.fromkeys((f"{k}_stride1", f"{k}_stride2"), str(self.scales_at))
        for part, width, columns in (
            ("k_rope", 2, ROTARY),
            ("kv_scales", SCALE_BYTES[self.scale_dtype], self.token_scales),
        ):
            if (
                starts[part] is not None
            ):  # an empty pool has no page to clamp an id to, so all give one address
                name, token = pool + part, token_bytes[part]
                strides = f"{k}_stride0", token, token if self.scales_end_page else f"{k}_stride2"
                names[name] = f"{k} + ({starts[part]} if {k}_size0 else 0)"
                names |= {f"{name}_size{axis}": f"{k}_size{axis}" for axis in range(3)}
                names |= {
                    f"{name}_stride{axis}": f"{k}_size0 and {strides[axis]} // {width}" for axis in range(3)
                }
                names |= {f"{name}_size3": str(columns), f"{name}_stride3": "1"}
        if self.quantized_q:
            names |= {"q_rope": f"q + {LATENT}", "q_rope_size3": str(ROTARY), "q_rope_stride3": "1"}
            names |= {f"q_rope_size{axis}": f"q_size{axis}" for axis in range(3)}
            names |= {f"q_rope_stride{axis}": f"q_stride{axis} // 2" for axis in range(3)}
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
_NO_ROTARY = CacheFormat("fp8_flashmla_nope", "bf16", "e4m3", 128, scales_at=512, head_dim=512)
_V41 = replace(_NO_ROTARY, name="fp8_flashmla_v41", block=32, scale_dtype="e8m0")
_FP4 = replace(_V41, name="nvfp4_flashmla_v41", dtype="e2m1", block=16, scale_dtype="e4m3", scales_at=256)
# Those whose keys are 512 deep. Several have rows of 528 bytes, or of 288, so they go only by name.
FORMATS_OF_512 = {
    form.name: form
    for form in (
        replace(_V41, name="fp8_flashmla_v4", block=64, rotary_at=448, scales_at=576, scales_end_page=True),
        _V41,
        replace(_V41, name="fp8_flashmla_v41_split", scales_end_page=True),
        _NO_ROTARY,
        _FP4,
        replace(_FP4, name="nvfp4_flashmla_v41_split", scales_end_page=True),
    )
}


def find_format(name: object) -> CacheFormat:
    known = FORMATS | FORMATS_OF_512
    if not isinstance(name, str) or name not in known:
        raise ArgumentError(f"cache is {shown(name)}; name one of these formats: {', '.join(known)}")
    return known[name]


def whole_pages(form: CacheFormat, k: str, count: str, argument: str) -> Refusal:
    is_whole = f"{k}_stride3 == 1 and ({k}_size1 == 1 or {k}_stride1 == {form.width})"
    is_aligned = f"({count} == 1 or {k}_stride0 >= 0 and {k}_stride0 % 16 == 0)"
    message = "each page must be contiguous, and start at a multiple of 16 bytes"
    return Refusal(f"{count} and not ({is_whole} and {is_aligned})", message, about=argument)


def _cache(form: CacheFormat, page_size: int | None, pool: str = "") -> Iterator[Declaration]:
    k, count = f"{pool}k", f"{pool}pages"
    remedy = f", the {form.name!r} format: write it with attnc.pack_mla_cache, or compile for its own"
    rows = extents(count, page_size, Extent(1, given="optional"), form.width)
    yield Array(k, k, form.dtypes, rows, tiled=True, opaque=form.scales_end_page, remedy=remedy)
    if form.scales_end_page:
        yield whole_pages(form, k, count, k)
    if form.has_scale_array:
        wanted = f"the {form.name!r} format takes f32[{{}}, {page_size}, {form.token_scales}]"
        yield Refusal("has_k_scale_value", f"kv_scale is {{}}; {wanted}", ("k_scale_value", count))
        scales, remedy = (
            extents(count, page_size, IMPLIED, form.token_scales),
            ", as attnc.pack_mla_cache returns it",
        )
        yield Array(f"{pool}kv_scales", f"{k}_scale", ("f32",), scales, remedy=remedy)


def _queries(batch: Batch, form: CacheFormat) -> Iterator[Declaration]:
    for each in queries(batch, form.q_dtype, QUERY_BYTES if form.quantized_q else form.head_dim):
        if form.quantized_q and isinstance(each, Array) and each.name == "q":
            each = replace(each, dtypes=BYTE_DTYPES, remedy=", as attnc.quantize writes it")
        yield each


def _query_scale(batch: Batch, form: CacheFormat) -> Iterator[Declaration]:
    if not form.quantized_q:
        yield from head_scale("q_scale", form.q_dtype, batch.q_heads, "q")
        return
    yield Refusal(
        "not has_q_scale", "q is quantized by token; give q_scale, an array with each token's scale"
    )
    scales = extents(*batch.query_rows, Extent(batch.q_heads, given="broadcast"))
    yield Array(
        "q_scale", "q_scale", ("f32",), scales, converts=True, remedy=", or one for all of a token's heads"
    )


def _slots(count: str, page_size: int, cache: str) -> Refusal:
    return Refusal(
        f"{count} * {page_size} > {LARGEST_COUNT}", f"give at most {LARGEST_COUNT} slots", about=cache
    )


def declarations(batch: Batch, form: CacheFormat) -> Iterator[Declaration]:
    """The cache is the argument `k`, and its scales are `k_scale`."""
    default = f"{form.head_dim} ** -0.5"
    yield Refusal(
        "not has_scale", f"scale is None; give the model's softmax scale, which need not be {default}"
    )
    if batch.lists is None:
        yield excluded("indices", 'this kernel walks no lists; compile it with indices="slots"')
    if batch.has_page_table:
        for name, shape in (("page_table", "batch, max_pages"), ("kv_lens", "batch")):
            yield Refusal(f"not has_{name}", f"{name} is None; give int32 or int64 of shape [{shape}]")
        yield from (
            *_queries(batch, form),
            *pages(batch),
            *_cache(form, batch.page_size),
        )
    else:
        yield excluded("page_table", 'indices names slots; drop it, or compile with indices="positions"')
        yield from (*_queries(batch, form), *_cache(form, batch.page_size))
        yield from (
            _slots("pages", batch.page_size or 1, "k"),
            Number("max_kv_len", f"pages * {batch.page_size}"),
        )
    if batch.lists and (size := batch.lists.second_page_size):
        yield from (*_cache(form, size, EXTRA), _slots(f"{EXTRA}pages", size, f"{EXTRA}k"))
    yield from _query_scale(batch, form)
    yield Refusal("has_v_scale_value", "v_scale was given, but the cache has one scale; drop it")
    if form.has_one_scale:
        yield from head_scale("k_scale", form.dtype, 1, "cache")
    elif not form.has_scale_array:
        reason = "holds its own scales" if form.block else "has no scales"
        message = f"kv_scale was given, but the {form.name!r} format {reason}; drop it"
        yield Refusal("has_k_scale or has_k_scale_value", message)
