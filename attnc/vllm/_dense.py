"""The backend for layers that cache keys and values. One ragged call serves prefills and decodes together."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm import envs
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    MultipleOf,
)

from attnc.compiler.lang import table
from attnc.kernels.formats import KV_FORMATS

from .. import masks, scores
from .._append import append
from .._spec import DEPTH_MULTIPLE, LARGEST_DEPTH, Attention
from ..dtypes import LONG_NAMES
from ..errors import ArgumentError
from . import NAME
from ._kernels import compile_together, kernel_for, runs_on

PAGE_MULTIPLE, PAGE_SIZE = 16, 64
_ALIBI = scores.alibi(table(name="slopes", dtype="f32", ndim=1))
# vLLM's names for quantized caches, and attnc's.
_QUANTIZED = {"fp8": "e4m3", "fp8_e4m3": "e4m3", "fp8_e5m2": "e5m2", "nvfp4": "nvfp4_vllm_linear"}


class DenseBackend(AttentionBackend):
    supported_kv_cache_dtypes = ["auto", "float16", "bfloat16", *_QUANTIZED]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[DenseImpl]:
        return DenseImpl

    @staticmethod
    def get_builder_cls() -> type[DenseBuilder]:
        return DenseBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(PAGE_MULTIPLE)]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return max(default_block_size, PAGE_SIZE)  # a tile then takes fewer copies

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        """A page of NVFP4 has all the heads of K, and then all those of V."""
        if spec.state_content_bytes is not None or not spec.kv_quant_mode.is_nvfp4:
            return spec
        if spec.head_size != spec.head_size_v:
            raise ArgumentError("nvfp4 with K and V of two depths is not supported by ATTNC; use fp8")
        width = KV_FORMATS[_QUANTIZED["nvfp4"]].width(spec.head_size)
        return replace(spec, num_head_slots=2 * spec.num_kv_heads, state_content_bytes=width)

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size % DEPTH_MULTIPLE == 0 and head_size <= LARGEST_DEPTH

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return cls.supports_head_size(head_size_v)

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return runs_on(capability)

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True


@dataclass
class DenseMetadata:
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    # vLLM's own code reads these.
    slot_mapping: Tensor
    num_actual_tokens: int
    max_query_len: int
    max_seq_len: int


class DenseBuilder(AttentionMetadataBuilder):
    # The kernels read every length on the device, so a graph replays any batch that fits its arrays.
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        page_size, device = kv_cache_spec.block_size, torch.device(device)
        compile_together(
            [(layer.impl.kernel(layer, page_size, device), layer.impl.scale) for layer in layers]
        )
        for layer in layers:
            layer.impl.compile_append(layer, kv_cache_spec, device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        common = common_attn_metadata
        if common.causal is not True:
            raise ArgumentError("non-causal attention is not supported by ATTNC; choose another backend")
        where = (common.query_start_loc, common.seq_lens, common.block_table_tensor, common.slot_mapping)
        return DenseMetadata(*where, common.num_actual_tokens, common.max_query_len, common.max_seq_len)


class _Cache(NamedTuple):
    k: Tensor
    v: Tensor


class DenseImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        both = {"alibi_slopes with logits_soft_cap": alibi_slopes is not None and logits_soft_cap or None}
        for name in (name for name, value in (others | both).items() if value is not None):
            raise ArgumentError(f"this model's {name} is not supported by ATTNC; choose another backend")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.kv_cache_dtype, self.sinks = float(scale), kv_cache_dtype, sinks
        self.kv_sharing_target_layer_name, self.attn_type = kv_sharing_target_layer_name, attn_type
        self.sliding_window = (-1, -1) if sliding_window is None else (sliding_window - 1, 0)
        self._mask = masks.sliding_window(None if sliding_window is None else sliding_window - 1)
        self._score = scores.softcap(logits_soft_cap) if logits_soft_cap else None
        self._slopes, self._cache = alibi_slopes, _QUANTIZED.get(kv_cache_dtype)
        self._arguments: dict[str, Any] = {"scale": self.scale, "sinks": sinks}
        self._kernels: dict[int, Any] = {}  # by the size of a page

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """Converting the sinks at each call would be a launch. A captured graph must see new weights too."""
        if self.sinks is None:
            return
        if (converted := self._arguments["sinks"]) is self.sinks or converted.device != self.sinks.device:
            self._arguments["sinks"] = self.sinks.detach().float()
        else:
            converted.copy_(self.sinks.detach())

    def kernel(self, layer: Any, page_size: int, device: torch.device) -> Any:
        if page_size not in self._kernels:
            spec = Attention(
                q_heads=self.num_heads,
                kv_heads=self.num_kv_heads,
                head_dim=self.head_size,
                v_head_dim=layer.head_size_v,
                dtype=layer.dtype,
                kv_dtype=None if self._cache else layer.kv_cache_torch_dtype,
                cache=self._cache,
                page_size=page_size,
                ragged=True,
                mask=self._mask,
                score=self._score if self._slopes is None else _ALIBI,
                sinks=self.sinks is not None,
                batch_invariant="tokens" if envs.VLLM_BATCH_INVARIANT else False,
            )
            if self._slopes is not None:
                slopes = torch.as_tensor(self._slopes, dtype=torch.float32, device=device)
                self._arguments["tables"] = {"slopes": slopes}
            self._kernels[page_size] = kernel_for(spec, device)
        return self._kernels[page_size]

    def compile_append(self, layer: Any, spec: Any, device: torch.device) -> None:
        """Write one token of padding to a page of its own."""
        width = spec.state_content_size_bytes // spec.dtype.itemsize
        page = torch.empty(1, spec.num_heads, spec.block_size, width, dtype=spec.dtype, device=device)
        depths = (self.head_size, layer.head_size_v)
        k, v = (page.new_zeros(1, self.num_kv_heads, depth, dtype=layer.dtype) for depth in depths)
        self.do_kv_cache_update(layer, k, v, page, page.new_full((1,), -1, dtype=torch.int64))

    def _split(self, kv_cache: Tensor) -> _Cache:
        """vLLM's is `[pages, heads, page_size, K and V]`. The views stay on it, and so are freed with it."""
        views: _Cache | None = getattr(kv_cache, "attnc_views", None)
        if views is None:
            views = kv_cache.attnc_views = _Cache(*self._views_of(kv_cache.detach()))
        return views

    def _views_of(self, cache: Tensor) -> tuple[Tensor, Tensor]:
        form = KV_FORMATS[self._cache] if self._cache else None
        if form is None or not form.holds_scales:
            rows = cache.view(getattr(torch, LONG_NAMES[form.dtype]) if form else cache.dtype).transpose(1, 2)
            return rows[..., : self.head_size], rows[..., self.head_size :]
        _, heads, tokens, width = cache.shape
        if max(cache.stride(1) * heads, cache.stride(2) * tokens) != heads * tokens * width:
            raise ArgumentError("nvfp4 needs contiguous pages; choose a KV cache layout such as LBHNC")
        rows = cache.as_strided(cache.shape, (cache.stride(0), tokens * width, width, 1)).transpose(1, 2)
        return rows[:, :, : heads // 2], rows[:, :, heads // 2 :]

    def _scales(self, layer: Any) -> dict[str, Tensor]:
        return {"k_scale": layer._k_scale, "v_scale": layer._v_scale} if self._cache else {}

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if not kv_cache.numel():  # memory is being profiled
            return
        if (tokens := slot_mapping.shape[0]) < key.shape[0]:
            key, value = key[:tokens], value[:tokens]
        append(key, value, *self._split(kv_cache), slot_mapping, cache=self._cache, **self._scales(layer))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: DenseMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise ArgumentError("a quantized output is not supported by ATTNC; turn off fuse_attn_quant")
        if attn_metadata is None:  # memory is being profiled
            return output.zero_()
        k, v = self._split(kv_cache)
        self.kernel(layer, k.shape[1], query.device)(
            query,
            k,
            v,
            cu_seqlens_q=attn_metadata.query_start_loc,
            kv_lens=attn_metadata.seq_lens,
            page_table=attn_metadata.block_table,
            out=output,
            **self._arguments,
            **self._scales(layer),
        )
        return output
