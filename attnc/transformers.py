"""Importing this module gives Transformers `attn_implementation="attnc"`. See docs/frameworks.md."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from ._extras import require

require("transformers", "5.17")
require("torch", "2.10")

import torch
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from attnc.compiler.lang.tables import broadcasting

from . import lang, masks, scores
from .errors import ArgumentError
from .torch import _conventions, _materialized, _recording

__all__: list[str] = []

_NAME = "attnc"
# Keywords that would change the result, and what attnc lacks for each. Models pass many others that do not.
_UNSUPPORTED = {
    "output_attentions": "never stores the attention weights",
    "head_mask": "never stores the attention weights",
    "indices": "has no top-k sparse attention",
    "block_indices": "has no top-k sparse attention",
}


class _NotATensor(ArgumentError, AttributeError):
    """It is an AttributeError so that `hasattr` still works on a mask."""


class _Mask:
    """Stands for a model's 4-D mask: its function, recorded once for all the layers, and where it starts."""

    ndim = 4

    def __init__(self, recording: Any, shape: tuple[int, ...], q_offset: Any, kv_offset: Any) -> None:
        self.recording, self.shape, self.q_offset, self.kv_offset = recording, shape, q_offset, kv_offset

    def options(self, query: torch.Tensor, key: torch.Tensor) -> dict[str, Any]:
        if key.shape[2] != self.shape[3]:
            self._refuse()
        # The layers of one model may be on several devices.
        text, tensors, integers, floats = self.recording
        recording = (text, [tensor.to(query.device) for tensor in tensors], integers, floats)
        q_offset, kv_offset = [
            offset.to(query.device) if isinstance(offset, torch.Tensor) else offset
            for offset in (self.q_offset, self.kv_offset)
        ]
        return {"recordings": {"mask": recording}, "q_offset": q_offset, "kv_offset": kv_offset}

    def _refuse(self, *_: Any) -> NoReturn:
        raise _NotATensor(
            "this model computes with its attention mask, which attnc keeps as a function; "
            'load it with attn_implementation="eager"'
        )

    __getattr__ = __getitem__ = __add__ = __radd__ = _refuse


def _make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: Any = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Any = None,
    **kwargs: Any,
) -> _Mask:
    if isinstance(attention_mask, _Mask):  # `generate` makes a static cache's masks before the model does
        return attention_mask
    if attention_mask is not None:
        padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        mask_function = masks.all_of(mask_function, _without_padding(padding))
    # A static cache's length is a tensor, which the cache raises in place before the layer attends.
    q_offset, kv_offset = [
        offset.reshape(()).clone() if isinstance(offset, torch.Tensor) else offset
        for offset in (q_offset, kv_offset)
    ]
    recording = _recording.record("mask", mask_function)
    return _Mask(recording, (batch_size, 1, q_length, kv_length), q_offset, kv_offset)


def _without_padding(real: torch.Tensor) -> Callable[..., Any]:
    """`real` is `[batch, positions]`. Its extents decide every tile but those that hold an edge or a hole."""
    start, run, end = _materialized.extents(real)
    # Read as if by query too, it needs no summary of its tiles, which would be a second launch in each layer.
    pairs = broadcasting(real[:, None])

    def mask(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return (kv_idx >= start[b]) & (kv_idx < end[b]) & ((kv_idx >= run[b]) | pairs[b, q_idx, kv_idx])

    return mask


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    _conventions.refuse_dropout("dropout", dropout)
    for name, lack in _UNSUPPORTED.items():
        if kwargs.get(name) is not None and kwargs[name] is not False:
            raise _conventions.refuse(name, lack, 'use attn_implementation="eager"')
    query, key, value = _conventions.autocast(query, key, value)
    shape = (*query.shape[:3], key.shape[2])

    options: dict[str, Any] = {}
    biases = [] if position_bias is None else [("position_bias", position_bias)]
    if isinstance(attention_mask, _Mask):
        options = attention_mask.options(query, key)
    elif attention_mask is None:
        # A model that makes no mask leaves it to this flag, as it does for "sdpa".
        if shape[2] > 1 and (getattr(module, "is_causal", True) if is_causal is None else is_causal):
            options = {"mask": masks.causal(), "q_offset": 0}
    elif getattr(attention_mask, "dtype", None) == torch.bool:
        options = _materialized.options_for(_broadcast("attention_mask", attention_mask, shape), *shape[1:])
    else:
        biases.append(("attention_mask", attention_mask))

    cap = scores.softcap(softcap) if softcap else None
    tensors = [_broadcast(name, bias, shape).expand(shape) for name, bias in biases]
    options.update(score=_adding(tensors, cap) if tensors else cap, scale=scaling, sinks=s_aux)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    return _conventions.attend_any_depth(q, k, v, options), None


def _broadcast(name: str, tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    _materialized.check_broadcasts(name, tensor, shape)
    return tensor[(None,) * (4 - tensor.ndim)].expand(shape[0], -1, -1, -1)


def _adding(biases: list[torch.Tensor], cap: Callable[..., Any] | None) -> Callable[..., Any]:
    def score(s: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        s = s if cap is None else cap(s, b, h, q_idx, kv_idx)
        for bias in biases:
            s = s + bias[b, h, q_idx - lang.q_offset(), kv_idx - lang.kv_offset()]
        return s

    return score


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _make_mask)
