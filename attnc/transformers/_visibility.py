"""Which keys a layer's queries see, from its mask, its flags and the documents of a packed batch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from .. import masks
from ..errors import ArgumentError
from ..torch import _materialized, _recording
from ..torch._operators import Options, replayed
from ..torch._packing import Packed
from . import _documents
from ._masks import Pattern, filled, pattern_of

REPLAYED = "replayed"  # among options that have a recording: the same options, with its function instead


class Layer:
    """What one layer's call says about its keys, apart from its mask."""

    def __init__(
        self, module: Any, query: Tensor, key: Tensor, is_causal: bool, keywords: dict[str, Any]
    ) -> None:
        self.shape = (*query.shape[:3], key.shape[2])  # of the scores
        self.device, self.is_causal, self.window = query.device, is_causal, keywords.get("sliding_window")
        self.attends_across = not is_causal and (
            query.shape[2] != key.shape[2]
            or "Cross" in type(module).__name__
            or getattr(module, "is_cross_attention", False)
            or getattr(module, "is_decoder", False)
        )
        self.stated = [keywords.get(name) for name in ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")]
        # A text model's keywords may reach its vision tower too.
        config, positions = keywords.get(_documents.POSITIONS, (None, None))
        self.model_positions = positions if getattr(module, "config", config) is config else None
        self.positions = (
            keywords.get("position_ids") if self.model_positions is None else self.model_positions
        )


def options_for(mask: Any, layer: Layer) -> tuple[Options, Tensor | None]:
    """Return the call's options, and the mask if it must be added to the scores."""
    batch, _, queries, keys = layer.shape
    pattern = pattern_of(mask)
    if pattern is not None:
        # Some models give one mask of padding to layers with different queries.
        if (
            pattern.shape[0] == batch
            and pattern.shape[3] == keys
            and (pattern.is_full or pattern.shape[2] == queries)
        ):
            return _from_pattern(pattern, layer), None
        if pattern.shape[3] != keys or (pattern.is_full and pattern.padding is None):
            return _for_other_keys(pattern, layer), None
    return _from_tensor_or_flags(filled(mask), layer)


def _from_tensor_or_flags(mask: Any, layer: Layer) -> tuple[Options, Tensor | None]:
    batch, _, queries, keys = layer.shape
    if mask is not None:
        _materialized.check_broadcasts("attention_mask", mask, layer.shape)
        mask = mask[(None,) * (4 - mask.ndim)].expand(batch, -1, -1, -1)
    ids = _stated_documents(layer)
    if ids is None and queries == keys and not layer.attends_across:
        ids = _documents_beside(mask, layer)

    options: Options = {}
    if mask is None:
        # A model that makes no mask leaves it to these flags.
        if layer.is_causal:
            reach = None if layer.window is None else layer.window - 1
            if queries > 1 or reach is not None:
                # As for "sdpa", several queries start at the first key, and a single one comes last.
                options = {"mask": masks.sliding_window(reach), "q_offset": 0 if queries > 1 else keys - 1}
    elif mask.dtype == torch.bool:
        options, mask = _materialized.options_for(mask, *layer.shape[1:]), None
    if ids is not None:
        apart = masks.document(_documents.by_position(ids, 0, keys).to(layer.device))
        options.update(mask=masks.all_of(options["mask"], apart) if "mask" in options else apart, q_offset=0)
    return options, mask


def _documents_beside(mask: Tensor | None, layer: Layer) -> Tensor | None:
    """An image's positions may repeat, and a mask for each query may join what positions would part."""
    batch, _, queries, _ = layer.shape
    positions = layer.model_positions
    if mask is None:
        return _documents.from_positions(positions, None, batch, queries) if layer.is_causal else None
    if positions is None or mask.shape[2] != 1:
        return None
    return _documents.from_positions(
        positions, mask if mask.dtype == torch.bool else mask == 0, batch, queries
    )


def _from_pattern(pattern: Pattern, layer: Layer) -> Options:
    markers = [*layer.stated, layer.positions]
    if pattern.shape[2] != layer.shape[2]:
        recording = pattern.recording
    elif torch.compiler.is_compiling():  # a checkpointed layer may not change the pattern
        recording = _with_documents(pattern, layer)
    else:
        if pattern.packed is None or any(new is not old for new, old in zip(markers, pattern.packed[0])):
            pattern.packed = markers, _with_documents(pattern, layer)
        recording = pattern.packed[1]
    if recording is None:
        return {}
    if torch.compiler.is_compiling():
        return _on_device(pattern, recording, layer)
    if pattern.ready is None or pattern.ready[0] is not recording or pattern.ready[1] != layer.device:
        options = _on_device(pattern, recording, layer)
        pattern.ready = recording, layer.device, {**options, REPLAYED: replayed(options)}
    return dict(pattern.ready[2])


def _on_device(pattern: Pattern, recording: Packed, layer: Layer) -> Options:
    """The layers of one model may be on several devices."""
    text, tensors, integers, floats = recording
    recording = (text, [tensor.to(layer.device) for tensor in tensors], integers, floats)
    q_offset, kv_offset = [
        offset.to(layer.device) if isinstance(offset, Tensor) else offset
        for offset in (pattern.q_offset, pattern.kv_offset)
    ]
    return {"recordings": {"mask": recording}, "q_offset": q_offset, "kv_offset": kv_offset}


def _with_documents(pattern: Pattern, layer: Layer) -> Packed | None:
    ids = any_documents(pattern, layer)
    if ids is None:
        return pattern.recording
    apart = masks.document(_documents.by_position(ids, pattern.q_offset, pattern.kv_offset + layer.shape[3]))
    return _recording.record("mask", masks.all_of(pattern.function, apart))


def any_documents(pattern: Pattern, layer: Layer) -> Tensor | None:
    ids = _stated_documents(layer)
    if ids is not None or layer.attends_across or layer.positions is pattern.unpacked:
        return ids
    batch, _, queries, _ = layer.shape
    return _documents.from_positions(layer.positions, pattern.padding, batch, queries)


def _stated_documents(layer: Layer) -> Tensor | None:
    batch, _, queries, keys = layer.shape
    of_queries, of_keys, numbers = layer.stated
    if of_queries is None and of_keys is None and numbers is None:
        return None
    if layer.attends_across:
        raise ArgumentError(
            f"cu_seq_lens_q or seq_idx packs the batch, but this layer's {queries} queries attend to {keys} "
            "keys of another sequence, whose documents are unknown; pad the batch in place of packing it"
        )
    if of_queries is None and of_keys is None:
        return _documents.from_numbers(numbers, batch, queries)
    return _documents.from_offsets(of_queries, of_keys, batch, queries)


def _for_other_keys(pattern: Pattern, layer: Layer) -> Options:
    """Transformers sizes a mask by one layer's cache, and keys may have been dropped from some layers.

    Nothing says which went. That does not matter if the mask hides only what comes later.
    """
    _, _, queries, keys = layer.shape
    length = pattern.kv_offset + pattern.shape[3]
    in_window = pattern.window is not None and max(length, keys) <= pattern.window
    if (pattern.is_causal or pattern.is_full or in_window) and _has_no_padding(pattern):
        if pattern.is_full:
            return {}
        ends_with_queries = not isinstance(pattern.q_offset, Tensor) and pattern.q_offset + queries == length
        if ends_with_queries and any_documents(pattern, layer) is None:
            return {"mask": masks.causal()}
    raise ArgumentError(
        f"this layer has {keys} keys, but the model made its mask for {pattern.shape[3]}, and the mask hides "
        "some by position (padding, a window or documents); keep the same keys in every layer's cache"
    )


def _has_no_padding(pattern: Pattern) -> bool:
    if pattern.padding is None:
        return True
    if is_tracing(pattern.padding):
        torch._assert_async(
            pattern.padding.all(), "with padding, every layer's cache must hold the same keys"
        )
        return True
    return bool(pattern.padding.all())
