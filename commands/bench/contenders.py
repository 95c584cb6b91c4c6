"""How attnc and each peer run a workload.

Each function does its one-off set-up, and returns a call that gives the output in attnc's layout.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from attnc import compile
from attnc._targets import target_for

from .specs import spec_of
from .workload import Workload

Call = Callable[[], Any]

FLASHINFER_WORKSPACE_BYTES = 256 << 20
# FlexAttention's default tiles overflow shared memory past depth 256.
FLEX_SMALL_TILES = {"BLOCK_M": 64, "BLOCK_N": 32, "num_stages": 2, "num_warps": 8}


class UnsupportedError(Exception):
    """The library has no way to express the case."""


def device_target() -> str:
    return target_for(torch.cuda.current_device(), None).name


def import_peer(module: str) -> Any:
    package = module.partition(".")[0]
    if importlib.util.find_spec(package) is None:
        raise UnsupportedError("is not installed")
    return importlib.import_module(module)


def attnc_call(work: Workload, schedule: Any = None) -> Call:
    kernel = compile(spec_of(work.case, work.mask, work.score), target=device_target(), schedule=schedule)
    return lambda: kernel(*work.arrays, **work.arguments)


def _sdpa_call(work: Workload, backend: Any) -> Call:
    case = work.case
    if case.variant not in ("full", "causal"):
        raise UnsupportedError("takes no mask or score function through PyTorch")
    if len(set(case.kv_lens)) > 1:
        raise UnsupportedError("takes no unequal lengths through PyTorch")
    arrays = work.heads_first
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
    case = work.case
    # Past its limit of recompilations, torch.compile would fall back to a slow, unfused FlexAttention.
    torch.compiler.reset()
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    options: dict[str, Any] = {"score_mod": work.score, "enable_gqa": case.q_heads != case.kv_heads}
    if work.mask is not None:
        batch = case.batch if case.variant == "documents" else None
        options["block_mask"] = create_block_mask(
            work.mask, batch, None, case.q_len, case.kv_lens[0], device=work.device
        )
    if case.depth > 256:
        options["kernel_options"] = FLEX_SMALL_TILES
    arrays = work.heads_first
    return lambda: compiled(*arrays, **options).transpose(1, 2)


def flashinfer_call(work: Workload) -> Call:
    flashinfer = import_peer("flashinfer")
    case, (q, k, v) = work.case, work.arrays
    if case.depth > 256:
        raise UnsupportedError("is not run past depth 256")
    page_size, table, lengths = k.shape[1], work.arguments["page_table"], work.arguments["kv_lens"]
    counts = (lengths + page_size - 1) // page_size
    workspace = torch.zeros(FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8, device=work.device)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, "NHD", use_tensor_cores=True)
    # FlashInfer plans on the host, which a CUDA graph cannot hold, so its time leaves planning out.
    wrapper.plan(
        torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int(),
        table[torch.arange(table.shape[1], device=work.device) < counts[:, None]],
        ((lengths - 1) % page_size + 1).int(),
        case.q_heads,
        case.kv_heads,
        case.depth,
        page_size,
        q_data_type=q.dtype,
        kv_data_type=k.dtype,
    )
    scales = {name: float(work.arguments[name]) for name in ("k_scale", "v_scale") if name in work.arguments}
    return lambda: wrapper.run(q[:, 0], (k, v), **scales)[:, None]


PEER_CALLS = {"cudnn": cudnn_call, "flex": flex_call, "fa2": fa2_call, "flashinfer": flashinfer_call}
