"""`attnc::merge`, and its gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._merge import merge as plain_merge
from .._spec import checked_out_dtype
from ..dtypes import LONG_NAMES
from ..errors import ArgumentError
from ._operators import check_tensors


def merge(
    outs: Tensor | Sequence[Tensor],
    lses: Tensor | Sequence[Tensor],
    sinks: Tensor | None = None,
    *,
    out_dtype: Any = None,
    target: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`attnc.merge`, as an operator that has gradients and that a graph can hold."""
    if sinks is not None:
        check_tensors(sinks=sinks)
    dtype = None if out_dtype is None else str(out_dtype)
    out, lse = torch.ops.attnc.merge(_stacked("outs", outs), _stacked("lses", lses), sinks, dtype, target)
    return out, lse


def _stacked(name: str, parts: Any) -> Tensor:
    for part in parts if isinstance(parts, (list, tuple)) else [parts]:
        check_tensors(**{name: part})
    if isinstance(parts, Tensor):
        return parts
    if not parts or any(
        (x.shape, x.dtype, x.device) != (parts[0].shape, parts[0].dtype, parts[0].device) for x in parts
    ):
        raise ArgumentError(f"{name} is empty or its parts differ; give parts of one shape, type and device")
    return torch.stack(list(parts))


@torch.library.custom_op(
    "attnc::merge",
    mutates_args=(),
    schema="(Tensor outs, Tensor lses, Tensor? sinks, str? out_dtype, str? target) -> (Tensor, Tensor)",
)
def _merge(outs: Tensor, lses: Tensor, sinks: Tensor | None, out_dtype: Any, target: Any) -> Any:
    return plain_merge(outs, lses, sinks, out_dtype=out_dtype, target=target)


@_merge.register_fake
def _fake_merge(outs: Tensor, lses: Tensor, sinks: Tensor | None, out_dtype: Any, target: Any) -> Any:
    dtype = outs.dtype if out_dtype is None else getattr(torch, LONG_NAMES[checked_out_dtype(out_dtype)])
    return outs.new_empty(outs.shape[1:], dtype=dtype), lses.new_empty(lses.shape[1:], dtype=torch.float32)


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], output[1])


def _backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
    """A merge is a softmax over the parts' LSEs. What a part with no keys holds has no effect."""
    outs, lses, sinks, lse = ctx.saved_tensors
    shift, has_keys = lse.masked_fill(lse == -torch.inf, 0), lses != -torch.inf
    weights, d_out = (lses.float() - shift).exp(), d_out.float()
    d_weights = torch.where(has_keys, (outs * d_out).sum(-1).mT, 0)
    d_total = d_lse - (weights * d_weights).sum(0)
    d_outs = torch.where(has_keys.mT[..., None], weights.mT[..., None] * d_out, 0)
    d_lses = torch.where(has_keys, weights * (d_weights + d_total), 0)
    d_sinks = None
    if ctx.needs_input_grad[2]:
        d_sinks = ((sinks[:, None].float() - shift).exp() * d_total).transpose(0, -2).flatten(1).sum(1)
    return d_outs, d_lses, d_sinks, None, None


_merge.register_autograd(_backward, setup_context=_save)
