"""The formats of a quantized cache of K and V. `latent.py` has those of MLA.

Column c of a token is its stored value, times its block's scale if it has one, times the array's own scale.
"""

from __future__ import annotations

from dataclasses import dataclass

from attnc.dtypes import ELEMENT_BITS
from attnc.errors import ArgumentError, shown
from attnc.runtime.plan import Formula


@dataclass(frozen=True)
class KVFormat:
    name: str
    dtype: str  # of the values. Two of 4 bits share a u8, the even column in its low half
    block: int | None = None  # columns that share an e4m3 scale, in `k_block_scale` and `v_block_scale`
    interleaves: bool = False  # V's scales, and not K's, are in the order of dialects/scale_order.py
    # The scales have no arrays of their own. Each page of K, and of V, has all its values, then its scales.
    holds_scales: bool = False

    @property
    def array_dtype(self) -> str:
        return "u8" if ELEMENT_BITS[self.dtype] < 8 else self.dtype

    def value_bytes(self, depth: int) -> int:
        return depth * ELEMENT_BITS[self.dtype] // 8

    def scale_count(self, depth: int) -> int:
        return depth // self.block if self.block else 0

    def width(self, depth: int) -> int:
        """The last axis of K or V."""
        return self.value_bytes(depth) + self.scale_count(depth) * self.holds_scales

    def depth(self, width: int) -> int | None:
        """Invert `width`."""
        depth = width * 256 // self.width(256)
        return depth if depth % (self.block or 1) == 0 and self.width(depth) == width else None

    def views(self, name: str, depth: int, heads: int, page_size: int) -> dict[str, Formula]:
        """If K or V holds its scales, return the names that a kernel reads, in terms of the whole array's.

        The values keep the order of its tokens and heads, and so do the scales.
        """
        if not self.holds_scales:
            return {}
        values, scales, width = self.value_bytes(depth), f"{name}_block_scale", self.width(depth)
        # An empty pool has no page to clamp an id to, so all give one address.
        names = {scales: f"{name} + ({page_size * heads * values} if {name}_size0 else 0)"}
        names |= {f"{scales}_size{axis}": f"{name}_size{axis}" for axis in range(3)}
        names |= {f"{scales}_size3": str(width - values), f"{scales}_stride3": "1"}
        names[f"{scales}_stride0"] = f"{name}_stride0"
        for array, own in ((name, values), (scales, width - values)):
            names |= {f"{array}_stride{axis}": f"{name}_stride{axis} // {width} * {own}" for axis in (1, 2)}
        return names


KV_FORMATS = {
    form.name: form
    for form in (
        KVFormat("e4m3", "e4m3"),
        KVFormat("e5m2", "e5m2"),
        KVFormat("nvfp4", "e2m1", 16),
        KVFormat("nvfp4_trtllm", "e2m1", 16, interleaves=True),
        KVFormat("nvfp4_vllm", "e2m1", 16, interleaves=True, holds_scales=True),
        KVFormat("nvfp4_vllm_linear", "e2m1", 16, holds_scales=True),
    )
}


def find_kv_format(name: object) -> KVFormat:
    if not isinstance(name, str) or name not in KV_FORMATS:
        raise ArgumentError(f"cache is {shown(name)}; name one of these formats: {', '.join(KV_FORMATS)}")
    return KV_FORMATS[name]
