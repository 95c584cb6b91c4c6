"""The backend for latent attention over the keys that an indexer chose for each token."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.sparse_mla_attention import (
    SparseMLACommonImpl,
    SparseMLACommonMetadata,
    SparseMLACommonMetadataBuilder,
)
from vllm.v1.attention.backend import AttentionCGSupport

from .._mla_spec import MLADecode
from ._kernels import kernel_for
from ._latent import LatentBackend, LatentCache, compile_layers


class SparseBackend(LatentBackend):
    @staticmethod
    def get_impl_cls() -> type:
        return SparseImpl

    @staticmethod
    def get_builder_cls() -> type:
        return SparseBuilder

    @classmethod
    def is_sparse(cls) -> bool:
        return True


class SparseBuilder(SparseMLACommonMetadataBuilder):
    metadata_cls = SparseMLACommonMetadata
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)
        compile_layers(self, layer_names, kv_cache_spec.block_size, torch.device(device))


class SparseImpl(LatentCache, SparseMLACommonImpl):
    """The kernel finds the indexer's positions through the page table, so vLLM need not convert them."""

    supports_pcp = supports_dense_mha_prefill = False

    def __init__(self, **layer: Any) -> None:
        super().__init__(**layer)
        self.set_up(layer["kv_lora_rank"])
        self._kernels: dict[int, Any] = {}  # by the size of a page

    def kernel(self, page_size: int, device: torch.device) -> Any:
        if page_size not in self._kernels:
            fields = {"ragged": True, "max_q_len": None, "indices": "positions", "page_size": page_size}
            spec = MLADecode(heads=self.num_heads, cache=self.format.name, **fields)  # type: ignore[arg-type]
            self._kernels[page_size] = kernel_for(spec, device)
        return self._kernels[page_size]

    def forward_mqa(self, q: Any, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any) -> Any:
        q = torch.cat(q, -1) if isinstance(q, tuple) else q
        out = self.kernel(kv_c_and_k_pe_cache.shape[1], q.device)(
            q,
            kv_c_and_k_pe_cache,
            attn_metadata.block_table,
            attn_metadata.seq_lens,
            scale=self.scale,
            cu_seqlens_q=attn_metadata.query_start_loc,
            indices=self.topk_indices_buffer[: len(q)],
            kv_scale=self.scale_of(layer),
        )
        return out, None
