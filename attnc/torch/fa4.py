"""Drop-ins for FlashAttention-4's `flash_attn.cute`. Each returns the output, and the LSE or None.

The arguments that only tune its kernels or its scheduler change no result, so they are ignored.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from . import _flash_later
from ._conventions import refuse
from ._operators import Options
from ._scalars import flag

__all__ = ["TensorwiseScales", "flash_attn_func", "flash_attn_varlen_func"]

_NAMES = {"sinks": "learnable_sink", **{f"{side}_scale": f"scales.{side}" for side in "qkv"}}
_IN_PYTHON = ("cannot read CuTe", "write the function in Python, for attnc.torch.attention's mask= or score=")
_UNSUPPORTED = {
    **dict.fromkeys(("score_mod", "mask_mod"), _IN_PYTHON),
    "block_sparse_tensors": ("takes other lists", "give attnc.torch.attention its key_blocks="),
    "gather_kv_indices": ("takes lists of keys elsewhere", "give attnc.mla_decode its indices="),
}


class TensorwiseScales(NamedTuple):
    """What FP8 inputs are multiplied by: `[batch, kv_heads]` each, or None for 1."""

    q: Tensor | None = None
    k: Tensor | None = None
    v: Tensor | None = None


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int | None] = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: Any = None,
    score_mod_bwd: Any = None,
    mask_mod: Any = None,
    aux_tensors: Any = None,
    aux_scalars: Any = None,
    block_sparse_tensors: Any = None,
    block_sparse_tensors_bwd: Any = None,
    return_lse: bool = False,
    gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: int | None = None,
    config: Any = None,
    scales: Any = None,
) -> tuple[Tensor, Tensor | None]:
    """Attention over `[batch, tokens, heads, depth]`."""
    _refuse_any(score_mod, mask_mod, block_sparse_tensors, gather_kv_indices)
    options = _options(
        q, softmax_scale, causal, window_size, softcap, num_splits, learnable_sink, deterministic
    )
    return _attend(q, k, v, qv, options, scales, return_lse)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    min_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int | None] = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: Any = None,
    score_mod_bwd: Any = None,
    mask_mod: Any = None,
    block_sparse_tensors: Any = None,
    aux_tensors: Any = None,
    aux_scalars: Any = None,
    return_lse: bool = False,
    scheduler_metadata: Any = None,
    seqlen_k_per_split: int | None = None,
    disable_scheduler_metadata: bool = False,
    gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: int | None = None,
    config: Any = None,
    scales: Any = None,
) -> tuple[Tensor, Tensor | None]:
    """Attention in which queries and keys may each be dense or ragged, and keys paged."""
    _refuse_any(score_mod, mask_mod, block_sparse_tensors, gather_kv_indices)
    options = _options(
        q, softmax_scale, causal, window_size, softcap, num_splits, learnable_sink, deterministic
    )
    options.update(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, q_lens=seqused_q, kv_lens=seqused_k)
    options.update(_flash_later.bound(max_seqlen_q), page_table=page_table)
    if seqlen_k_per_split is not None:  # which is there to make the bits repeat in any batch
        options.update(batch_invariant=True, num_splits=None)
    return _attend(q, k, v, qv, options, scales, return_lse)


def _refuse_any(*values: Any) -> None:
    for (name, (lack, remedy)), value in zip(_UNSUPPORTED.items(), values):
        if value is not None:
            raise refuse(name, lack, remedy)


def _options(
    q: Any, scale: Any, causal: Any, window: Any, softcap: Any, splits: Any, sinks: Any, deterministic: Any
) -> Options:
    if isinstance(window, (tuple, list)):
        window = [-1 if reach is None else reach for reach in window]
    options = _flash_later.options_for(q, scale, causal, window, 0.0 if softcap is None else softcap, splits)
    return {**options, "sinks": sinks, "deterministic": flag("deterministic", deterministic)}


def _attend(
    q: Tensor, k: Tensor, v: Tensor, qv: Any, options: Options, scales: Any, return_lse: Any
) -> tuple[Tensor, Tensor | None]:
    if scales is not None:
        if getattr(scales, "_fields", None) != TensorwiseScales._fields:
            raise refuse(f"scales of type {type(scales).__name__}", "has no MXFP8", "give TensorwiseScales")
        options.update(_flash_later.descales(q, k, tuple(scales)))
    learns = q.requires_grad or getattr(k, "requires_grad", False) or getattr(v, "requires_grad", False)
    if not (flag("return_lse", return_lse) or learns):
        return _flash_later.attend(q, k, v, qv, options, **_NAMES), None
    out, lse = _flash_later.attend(q, k, v, qv, {**options, "return_lse": True}, **_NAMES)
    return out, lse if qv is None else lse.transpose(-1, -2)
