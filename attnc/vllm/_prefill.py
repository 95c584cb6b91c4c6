"""MLA's prefill, in which vLLM expands the latent values to a key and a value for each head."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum

from .. import masks
from .._spec import Attention
from . import NAME
from ._kernels import kernel_for, runs_on


def choose_for_prefill() -> None:
    """vLLM picks that backend apart, just after it makes a layer's own. A user's choice stands."""
    if NAME not in MLAPrefillBackendEnum.__members__:
        MLAPrefillBackendEnum.register(NAME, f"{__name__}.{Prefill.__name__}")
    config = get_current_vllm_config().attention_config
    if config.mla_prefill_backend is None:
        config.mla_prefill_backend = MLAPrefillBackendEnum[NAME]


class Prefill(MLAPrefillBackend):
    _kernels: list[Any] | None = None

    @staticmethod
    def get_name() -> str:
        return NAME

    @classmethod
    def supports_compute_capability(cls, device_capability: Any) -> bool:
        return runs_on(device_capability)

    def supports_out(self) -> bool:
        return True

    def kernels(self, device: torch.device) -> list[Any]:
        """Return the one for new tokens, and the one for the tokens before them."""
        if self._kernels is None:
            heads = {"q_heads": self.num_heads, "kv_heads": self.num_heads}
            depths = {
                "head_dim": self.qk_nope_head_dim + self.qk_rope_head_dim,
                "v_head_dim": self.v_head_dim,
            }
            fields = {**heads, **depths, "dtype": self.vllm_config.model_config.dtype, "ragged": True}
            self._kernels = [kernel_for(Attention(**fields, mask=x), device) for x in (masks.causal(), None)]
        return self._kernels

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Any:
        starts, kernel = self._prefill_metadata.query_start_loc, self.kernels(q.device)[0]
        return kernel(q, k, v, scale=self.scale, cu_seqlens_q=starts, return_lse=return_softmax_lse, out=out)

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> Any:
        starts = {"cu_seqlens_q": chunk.query_start_loc, "cu_seqlens_k": chunk.cu_seq_lens}
        return self.kernels(q.device)[1](q, k, v, scale=self.scale, **starts, return_lse=True, out=out)
