"""cuDNN, FlashAttention-2 and FlexAttention, as PyTorch ships them."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention

from ..workload import Workload
from . import Call

# FlexAttention's default tiles overflow shared memory past depth 256.
FLEX_SMALL_TILES = {"BLOCK_M": 64, "BLOCK_N": 32, "num_stages": 2, "num_warps": 8}


def _heads_first(work: Workload) -> list[Any]:
    return [array.transpose(1, 2) for array in work.dense]


def _sdpa_call(work: Workload, backend: Any) -> Call:
    case, arrays = work.case, _heads_first(work)
    options = {"is_causal": case.variant == "causal", "enable_gqa": case.q_heads != case.kv_heads}

    def call() -> Any:
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(*arrays, **options).transpose(1, 2)

    return call


def cudnn_call(work: Workload) -> Call:
    return _sdpa_call(work, SDPBackend.CUDNN_ATTENTION)


def fa2_call(work: Workload) -> Call:
    return _sdpa_call(work, SDPBackend.FLASH_ATTENTION)


def flex_call(work: Workload) -> Call:
    case, arrays = work.case, _heads_first(work)
    # Past its limit of recompilations, torch.compile would fall back to a slow, unfused FlexAttention.
    torch.compiler.reset()
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    options: dict[str, Any] = {"score_mod": work.score, "enable_gqa": case.q_heads != case.kv_heads}
    if work.mask is not None:
        options["block_mask"] = work.block_mask
    if case.depth > 256:
        options["kernel_options"] = FLEX_SMALL_TILES
    return lambda: compiled(*arrays, **options).transpose(1, 2)
