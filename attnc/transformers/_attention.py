"""The function that a layer calls through Transformers' `AttentionInterface`."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from attnc.compiler.lang.tables import Table, broadcasting

from .. import lang, scores
from ..errors import ArgumentError
from ..torch import _conventions, _direct, _materialized, _operators
from . import _chosen, _ragged, _visibility
from ._masks import Mask

_USE_EAGER = 'use attn_implementation="eager"'
BY_QUERY = ("position_bias", "indices", "block_indices")  # keywords that only a dense batch can take
# Keywords that would change the result, and what attnc lacks for each. Models pass many others that do not.
_UNSUPPORTED = {
    "output_attentions": "never stores the attention weights",
    "head_mask": "never stores the attention weights",
    "cache": 'takes a paged cache only as "paged|attnc", to which generate_batch switches',
}


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    keep = None
    if isinstance(s_aux, Tensor):
        s_aux = s_aux.float()  # no short path converts them
    is_short = type(attention_mask) is Mask and position_bias is None and not dropout
    if is_short and not torch.compiler.is_compiling() and (pattern := attention_mask.pattern).tensor is None:
        tensors = (query, key, value) if s_aux is None else (query, key, value, s_aux)
        flags = is_causal, getattr(module, "is_causal", None), s_aux is None, torch.is_grad_enabled()
        traits = type(module), id(getattr(module, "config", None)), scaling, softcap, *flags, *keywords
        if (out := pattern.next_layer.attend(traits, keywords, tensors)) is not None:
            return out, None
        keep = partial(pattern.next_layer.keep, traits, keywords, tensors)
    read_by_eager = refuse_keywords(module, keywords)
    _conventions.check_rank(4, "[batch, heads, tokens, depth]", query=query, key=key, value=value)
    query, key, value = _conventions.autocast(query, key, value)
    if is_causal is None:
        # Without a mask, eager attention sees every key, and "sdpa" is causal.
        is_causal = getattr(module, "is_causal", not read_by_eager)
    layer = _visibility.Layer(module, query, key, bool(is_causal), keywords)
    has_only_mask = position_bias is None and all(keywords.get(name) is None for name in BY_QUERY)
    ragged = _ragged.options_for(attention_mask, layer) if has_only_mask else None
    options, stored = (ragged, None) if ragged else _visibility.options_for(attention_mask, layer)
    plain = options.pop(_visibility.REPLAYED, None)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    cap = scores.softcap(softcap) if softcap else None
    if plain and has_only_mask and not dropout and _direct.is_plain(q, k, v):
        # Whether a layer that is not causal attends across depends on more than its traits.
        out = _direct.attend(q, k, v, score=cap, keep=is_causal and keep, scale=scaling, sinks=s_aux, **plain)
        if out is not None:
            return out, None

    given = [("position_bias", position_bias), ("attention_mask", stored)]
    biases = [_broadcast(name, bias, layer.shape) for name, bias in given if bias is not None]
    options.update(_chosen.options_for(module, keywords, query, key, _adding(biases, cap) if biases else cap))
    options.update(scale=scaling, sinks=s_aux)
    # Some layers give their rate even in evaluation, where eager attention does not apply it.
    if getattr(module, "training", True):
        options.update(_operators.dropout(query, "dropout", dropout))
    if ragged:
        out = _conventions.attend_any_depth(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), options)
        return out.unflatten(0, q.shape[:2]), None
    return _conventions.attend_any_depth(q, k, v, options), None


def refuse_keywords(module: torch.nn.Module, keywords: dict[str, Any]) -> tuple[str, ...]:
    """Return the parameters of the layer's eager attention."""
    read_by_eager = _eager_parameters(type(module).__module__)
    for name, value in keywords.items():
        if value is None or value is False:
            continue
        if name in _UNSUPPORTED:
            raise _conventions.refuse(name, _UNSUPPORTED[name], _USE_EAGER)
        if name in read_by_eager and name != "sliding_window":  # the mask holds that
            raise ArgumentError(
                f"{name} is not supported: {type(module).__name__}'s eager attention reads it, "
                f"and attnc does not know its meaning; {_USE_EAGER}"
            )
    return read_by_eager


@torch.compiler.assume_constant_result
def _eager_parameters(source: str) -> tuple[str, ...]:
    """The parameters of the eager attention beside a layer, which show a keyword that is new to attnc."""
    eager = getattr(sys.modules.get(source), "eager_attention_forward", None)
    return () if eager is None else _parameters(eager)


@cache
def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def _broadcast(name: str, tensor: Tensor, shape: tuple[int, ...]) -> Table:
    """An expanded bias would have a gradient of the expanded size."""
    _materialized.check_broadcasts(name, tensor, shape)
    return broadcasting(tensor[(None,) * (len(shape) - tensor.ndim)])


def _adding(biases: list[Table], cap: Callable[..., Any] | None) -> Callable[..., Any]:
    def score(s: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        s = s if cap is None else cap(s, b, h, q_idx, kv_idx)
        for bias in biases:
            s = s + bias[b, h, q_idx - lang.q_offset(), kv_idx - lang.kv_offset()]
        return s

    return score
