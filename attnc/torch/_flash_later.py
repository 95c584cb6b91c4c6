"""What FlashAttention-3 and -4 have in common, beyond version 2."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from attnc.kernels.latent import LATENT, ROTARY

from .._spec import LARGEST_DEPTH, LARGEST_FP8_MMA_DEPTH
from ..errors import ArgumentError
from ._conventions import attend_any_depth, check_rank, in_terms_of, refuse
from ._flash import flash_options
from ._operators import Options, check_tensors, mla_decode
from ._scalars import integer

_NAMES = {
    "scale": "softmax_scale",
    "q_lens": "seqused_q",
    "kv_lens": "seqused_k",
    "max_q_len": "max_seqlen_q",
}
_SCALES = ("q_scale", "k_scale", "v_scale")
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def options_for(q: Any, scale: Any, causal: Any, window_size: Any, softcap: Any, num_splits: Any) -> Options:
    check_tensors(q=q)
    options = flash_options(q, 0, scale, causal, window_size, softcap, None)
    options.pop("out_order", None)
    options["num_splits"] = max(integer("num_splits", num_splits or 0), 0)
    return options


def descales(q: Tensor, k: Any, scales: tuple[Any, Any, Any]) -> Options:
    """The originals ignore those of inputs that are not FP8, and engines always give them."""
    dtypes = (q.dtype, *[getattr(k, "dtype", None)] * 2)
    return {name: scale for name, scale, dtype in zip(_SCALES, scales, dtypes) if dtype in _FP8}


def bound(max_seqlen_q: Any) -> Options:
    """A tensor is not read, as that would wait for the GPU."""
    return {"max_q_len": max_seqlen_q} if type(max_seqlen_q) is int and max_seqlen_q > 0 else {}


def attend(q: Tensor, k: Any, v: Any, qv: Any, options: Options, /, **names: str) -> Any:
    """The options are `attnc.attention`'s, but a side may have both its offsets and its lengths."""
    options = {name: value for name, value in options.items() if value is not None}
    ragged_q, ragged_k = "cu_seqlens_q" in options, "cu_seqlens_k" in options
    check_rank(3 if ragged_q else 4, "[total, heads, depth] with cu_seqlens_q, or else a batch axis too", q=q)
    check_rank(
        3 if ragged_k else 4, "[total, heads, depth] with cu_seqlens_k, or else one more axis", k=k, v=v
    )
    if not ragged_q:
        options.pop("max_q_len", None)
    run = attend_any_depth if qv is None else _with_qv
    operands = (q, k, v) if qv is None else (q, k, v, qv)
    if (
        q.dtype == k.dtype == _FP8[0]
        and qv is None
        and max(q.shape[-1], v.shape[-1]) <= LARGEST_FP8_MMA_DEPTH
    ):
        options["fp8_mma"] = True
    if ragged_k and "kv_lens" in options and not ragged_q:
        batch, tokens = q.shape[:2]
        if qv is not None:
            raise refuse("qv", "takes it beside ragged keys only with cu_seqlens_q", "give that")
        starts = torch.arange(batch + 1, dtype=torch.int32, device=q.device) * tokens
        result = attend(q.flatten(0, 1), k, v, None, {**options, "cu_seqlens_q": starts}, **names)
        out = (result[0] if options.get("return_lse") else result).unflatten(0, (batch, tokens))
        return (
            (out, result[1].unflatten(1, (batch, tokens)).transpose(0, 1))
            if options.get("return_lse")
            else out
        )
    if (ragged_q and "q_lens" in options) or (ragged_k and "kv_lens" in options):
        options = _with_fillers(k, options)
    return in_terms_of({**_NAMES, **names}, run, *operands, options)


def _with_fillers(k: Tensor, options: Options) -> Options:
    """After each sequence come two more: its unused queries with no keys, and its unused keys with none."""
    options = {name: value for name, value in options.items() if name != "max_q_len"}

    def parted(starts: Tensor, used: Tensor | None, is_first: bool) -> Tensor:
        ends = starts[1:] if used is None else torch.minimum(starts[:-1] + used, starts[1:]).to(starts.dtype)
        thirds = torch.stack([starts[:-1], ends, starts[1:] if is_first else ends], 1)
        return torch.cat([thirds.flatten(), starts[-1:]])

    starts = options["cu_seqlens_q"]
    options["cu_seqlens_q"] = parted(starts, options.pop("q_lens", None), True)
    if "cu_seqlens_k" in options:
        options["cu_seqlens_k"] = parted(options["cu_seqlens_k"], options.pop("kv_lens", None), False)
    else:
        table, lengths = _as_pages(k, options, starts.shape[0] - 1)
        options["page_table"] = table.repeat_interleave(3, 0)
        options["kv_lens"] = torch.nn.functional.pad(lengths[:, None], (0, 2)).flatten()
    for name in _SCALES:
        if getattr(options.get(name), "ndim", 0) == 2:
            options[name] = options[name].repeat_interleave(3, 0)
    return options


def _as_pages(k: Tensor, options: Options, batch: int) -> tuple[Tensor, Tensor]:
    """Each row of a dense cache is a page."""
    table, lengths = options.get("page_table"), options.get("kv_lens")
    if table is None:
        table = torch.arange(batch, dtype=torch.int32, device=k.device)[:, None]
    if lengths is None:
        lengths = table.new_full((batch,), table.shape[1] * k.shape[1])
    return table, lengths


def _with_qv(q: Tensor, k: Tensor, v: Tensor, qv: Tensor, options: Options) -> Any:
    """The scores are q kᵀ + qv vᵀ, which is one product of the joined columns."""
    check_tensors(qv=qv)
    if qv.shape != (*q.shape[:-1], v.shape[-1]) or k.shape[:-1] != v.shape[:-1]:
        raise ArgumentError(
            f"qv has shape {list(qv.shape)}; give it the tokens and heads of q, and the depth of v"
        )
    if options.keys() & set(_SCALES):
        raise refuse("qv with descales", "scales the parts of a latent cache together", "call mla_decode")
    q, depth = torch.cat([qv, q], -1), k.shape[-1] + v.shape[-1]
    options = {"scale": depth**-0.5, **options}
    if depth <= LARGEST_DEPTH:
        return attend_any_depth(q, _joined(v, k), v, options)
    is_latent = (
        (v.shape[-2:], k.shape[-1]) == ((1, LATENT), ROTARY) and k.ndim == 4 and "q_lens" not in options
    )
    if not is_latent:
        raise refuse(
            f"qv with depths of {k.shape[-1]} and {v.shape[-1]}",
            f"joins them up to {LARGEST_DEPTH}, or as one dense or paged head of {ROTARY} and {LATENT}",
            "write it as a program",
        )
    batch = options["cu_seqlens_q"].shape[0] - 1 if q.ndim == 3 else q.shape[0]
    rest = {name: options[name] for name in options if name not in ("page_table", "kv_lens", "deterministic")}
    return mla_decode(q, _joined(v, k), *_as_pages(k, options, batch), **rest)


def _joined(left: Tensor, right: Tensor) -> Tensor:
    """Engines give two slices of one cache, which is then not copied."""
    if not torch.compiler.is_compiling() and not (left.requires_grad or right.requires_grad):
        follows = right.data_ptr() == left.data_ptr() + left.shape[-1] * left.element_size()
        is_shared = left.untyped_storage().data_ptr() == right.untyped_storage().data_ptr()
        if follows and is_shared and left.stride() == right.stride() and left.stride(-1) == 1:
            return left.as_strided((*left.shape[:-1], left.shape[-1] + right.shape[-1]), left.stride())
    return torch.cat([left, right], -1)
