"""Turns a packed batch into one ragged call, in which each document is a sequence."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from ..torch._operators import Options
from . import _documents, _visibility
from ._bands import Band
from ._masks import Pattern, pattern_of

_checked: tuple[Any, ...] = (lambda: None,)  # the last offsets that were found valid, and for what


def options_for(mask: Any, layer: _visibility.Layer) -> Options | None:
    """None unless there are documents, and the mask hides nothing else but by distance."""
    batch, _, queries, keys = layer.shape
    if queries != keys or queries == 1 or layer.attends_across:
        return None
    if mask is None:
        reach = layer.window - 1 if layer.is_causal and layer.window is not None else None
        band, starts = Band(reach, 0 if layer.is_causal else None), _beside_no_mask(layer)
    else:
        pattern = pattern_of(mask)
        if pattern is None or pattern.band is None or torch.compiler.is_compiling():
            return None
        offsets = (pattern.q_offset, pattern.kv_offset)
        if pattern.shape != (batch, 1, queries, keys) or any(type(x) is not int or x for x in offsets):
            return None
        markers = [*layer.stated, layer.positions]
        if pattern.ragged is None or any(new is not old for new, old in zip(markers, pattern.ragged[0])):
            pattern.ragged = markers, _beside_a_band(pattern, pattern.band, layer)
        band, starts = pattern.band, pattern.ragged[1]
    return None if starts is None else {"mask": band.mask, "cu_seqlens_q": starts.to(layer.device)}


def _beside_no_mask(layer: _visibility.Layer) -> Tensor | None:
    """A vision tower gives the same offsets to every layer, and checking them waits for the GPU."""
    global _checked
    batch, _, tokens, _ = layer.shape
    starts: Any = layer.stated[0]
    of_keys: Any = layer.stated[1]
    if batch != 1 or not isinstance(starts, Tensor) or starts.dtype not in (torch.int32, torch.int64):
        return None
    if torch.compiler.is_compiling() or of_keys is not starts:
        _documents.check_offsets(starts, of_keys, tokens)
        return starts
    state = (tokens, starts.is_inference() or starts._version)
    if _checked[0]() is not starts or _checked[1] != state:
        _documents.check_offsets(starts, of_keys, tokens)
        _checked = weakref.ref(starts), state
    return starts


def _beside_a_band(pattern: Pattern, band: Band, layer: _visibility.Layer) -> Tensor | None:
    batch, _, tokens, _ = layer.shape
    found = _visibility.any_documents(pattern, layer)
    numbers = [ids.expand(batch, -1)[:, :tokens] for ids in (*band.ids, found) if ids is not None]
    if not numbers or is_tracing(numbers[0]) or (pattern.padding is not None and not pattern.padding.all()):
        return None
    steps = torch.stack([ids.to(layer.device).long().diff(dim=1) for ids in numbers])
    if (steps < 0).any():  # a document may then come back after another
        return None
    is_first = torch.nn.functional.pad((steps != 0).any(0), (1, 0), value=True).flatten()
    return torch.nn.functional.pad(is_first, (0, 1), value=True).nonzero()[:, 0]
