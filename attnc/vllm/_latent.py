"""The backend for multi-head latent attention."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport, MultipleOf

from attnc.kernels.latent import DEPTH, FORMATS, LATENT, ROTARY

from .. import masks
from .._append import append
from .._mla_spec import MLADecode
from .._targets import best_target
from ..dtypes import dtype_name
from ..errors import ArgumentError
from . import NAME
from ._dense import PAGE_MULTIPLE, PAGE_SIZE
from ._kernels import compile_together, kernel_for
from ._prefill import Prefill, choose_for_prefill

# vLLM's names for quantized caches, and attnc's.
_QUANTIZED = {"fp8": "fp8", "fp8_e4m3": "fp8", "fp8_ds_mla": "fp8_flashmla"}


class LatentBackend(MLACommonBackend):
    supported_kv_cache_dtypes = ["auto", "float16", "bfloat16", *_QUANTIZED]

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type:
        return LatentImpl

    @staticmethod
    def get_builder_cls() -> type:
        return LatentBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(PAGE_MULTIPLE)]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return max(default_block_size, PAGE_SIZE)

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [DEPTH]

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        target = best_target((capability.major, capability.minor))
        return target is not None and target.mma != "mma_sync"

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *others: Any
    ) -> str | None:
        needs_bf16 = kv_cache_dtype in _QUANTIZED and dtype != torch.bfloat16
        return f"an MLA cache in {kv_cache_dtype} needs a bfloat16 model" if needs_bf16 else None


class LatentCache:
    """What an implementation does with the cache, whichever keys it then reads."""

    kv_cache_dtype: str

    def set_up(self, kv_lora_rank: int) -> None:
        if kv_lora_rank != LATENT:
            raise ArgumentError(
                f"kv_lora_rank is {kv_lora_rank}, and ATTNC takes {LATENT}; choose another backend"
            )
        self.supports_quant_query_input = False
        self.format = FORMATS[_QUANTIZED.get(self.kv_cache_dtype) or dtype_name(torch.get_default_dtype())]
        choose_for_prefill()

    def scale_of(self, layer: Any) -> Tensor | None:
        return layer._k_scale if self.format.has_one_scale else None

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if not kv_cache.numel():  # memory is being profiled
            return
        slots, has_scale = slot_mapping.flatten(), self.format.has_one_scale
        if (tokens := slots.shape[0]) < k_pe.shape[0]:
            kv_c_normed, k_pe = kv_c_normed[:tokens], k_pe[:tokens]
        rows, scale = (kv_cache.view(torch.float8_e4m3fn), k_scale) if has_scale else (kv_cache, None)
        append(kv_c_normed, k_pe, rows, None, slots, cache=self.format.name, k_scale=scale)


def compile_layers(builder: Any, layer_names: list[str], page_size: int, device: torch.device) -> None:
    layers = [builder.vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
    kernels = [(layer.impl.kernel(page_size, device), layer.scale) for layer in layers]
    if isinstance(prefill := builder._prefill_backend, Prefill):
        kernels += [(kernel, prefill.scale) for kernel in prefill.kernels(device)]
    compile_together(kernels)
    spec = builder.kv_cache_spec
    page = torch.empty(1, spec.block_size, layers[0].impl.format.width, dtype=spec.dtype, device=device)
    token = page.new_zeros(1, DEPTH, dtype=builder.model_config.dtype).split([LATENT, ROTARY], -1)
    padding = page.new_full((1,), -1, dtype=torch.int64)
    layers[0].impl.do_kv_cache_update(*token, page, padding, layers[0].kv_cache_dtype, layers[0]._k_scale)


@dataclass
class DecodeMetadata(MLACommonDecodeMetadata):
    query_start_loc: Tensor


class LatentBuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    # Up to so many queries, reading the cache as it is costs less than expanding it for each head.
    reorder_batch_threshold = 128

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        compile_layers(self, layer_names, kv_cache_spec.block_size, torch.device(device))

    def _build_decode(
        self, block_table_tensor: Tensor, seq_lens_device: Tensor, query_start_loc_device: Tensor, **_: Any
    ) -> DecodeMetadata:
        return DecodeMetadata(block_table_tensor, seq_lens_device, None, query_start_loc_device)


class LatentImpl(LatentCache, MLACommonImpl):
    supports_pcp = False

    def __init__(self, **layer: Any) -> None:
        super().__init__(**layer)
        self.set_up(layer["kv_lora_rank"])
        self._kernels: dict[int, Any] = {}  # by the size of a page

    def kernel(self, page_size: int, device: torch.device) -> Any:
        if page_size not in self._kernels:
            fields = {"ragged": True, "max_q_len": None, "mask": masks.causal(), "page_size": page_size}
            spec = MLADecode(heads=self.num_heads, cache=self.format.name, **fields)  # type: ignore[arg-type]
            self._kernels[page_size] = kernel_for(spec, device)
        return self._kernels[page_size]

    def forward_mqa(self, q: Any, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any) -> Any:
        q, decode = torch.cat(q, -1) if isinstance(q, tuple) else q, attn_metadata.decode
        out = self.kernel(kv_c_and_k_pe_cache.shape[1], q.device)(
            q,
            kv_c_and_k_pe_cache,
            decode.block_table,
            decode.seq_lens,
            scale=self.scale,
            cu_seqlens_q=decode.query_start_loc,
            kv_scale=self.scale_of(layer),
        )
        return out, None
