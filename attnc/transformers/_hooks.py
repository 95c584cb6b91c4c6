"""Wraps some of Transformers' functions, for what its interfaces never tell an attention.

None of them changes anything for a model that does not ask for attnc.
"""

from __future__ import annotations

import functools
import inspect
import sys
import traceback
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, masking_utils
from transformers.generation.continuous_batching import cache, continuous_api, initialization

from . import _documents, _own_attention

NAME, PAGED_NAME = "attnc", "paged|attnc"
_ASKS_FOR_FLASH = "is_flash_attention_requested"


def install() -> None:
    choose = PreTrainedModel.get_correct_attn_implementation
    PreTrainedModel.get_correct_attn_implementation = _preparing_for_attnc(choose)
    PreTrainedModel.post_init = _refusing_models_without_attnc(PreTrainedModel.post_init)
    masking_utils._preprocess_mask_arguments = _finding_documents(masking_utils._preprocess_mask_arguments)
    manager = continuous_api.ContinuousBatchingManager
    manager.switch_to_cb_friendly_attn = _keeping_attnc(manager.switch_to_cb_friendly_attn)
    check = initialization.ensure_decode_fast_path_is_available
    initialization.ensure_decode_fast_path_is_available = _allowing_block_tables(check)
    for module in (cache, initialization):  # they then plan for no masks, and capture CUDA graphs
        _count_as_flash(vars(module), lambda config: config._attn_implementation == PAGED_NAME)


def _keeping_attnc(switch: Callable[..., None]) -> Callable[..., None]:
    """Continuous batching would take any FlashAttention that is installed."""

    @wraps(switch)
    def wrapper(manager: Any, model: Any) -> None:
        if model.config._attn_implementation == NAME:
            model.set_attn_implementation(PAGED_NAME)
            manager._original_attn_impl = NAME
        switch(manager, model)

    return wrapper


def _allowing_block_tables(check: Callable[..., None]) -> Callable[..., None]:
    @wraps(check)
    def wrapper(config: Any, *args: Any, **kwargs: Any) -> None:
        if config._attn_implementation != PAGED_NAME:
            check(config, *args, **kwargs)

    return wrapper


def _count_as_flash(scope: dict[str, Any], applies: Callable[[Any], bool]) -> None:
    """Make one module's question, whether a configuration asks for FlashAttention, true where `applies`."""
    ask = scope[_ASKS_FOR_FLASH]

    def wrapper(config: Any = None, *args: Any, **kwargs: Any) -> bool:
        is_ours = config is not None and not args and not kwargs and applies(config)
        return bool(is_ours or ask(config, *args, **kwargs))

    scope[_ASKS_FOR_FLASH] = wrapper


@functools.cache
def _give_all_images_at_once(layer: Any, config: Any) -> None:
    """A vision or audio tower gives FlashAttention offsets, and calls any other attention for each image."""
    forward = inspect.unwrap(layer.forward)
    code = getattr(forward, "__code__", None)
    if code is None or _ASKS_FOR_FLASH not in code.co_names or _ASKS_FOR_FLASH not in forward.__globals__:
        return
    if any("cu_seq_lens_q" in (each if type(each) is tuple else (each,)) for each in code.co_consts):
        _count_as_flash(
            forward.__globals__, lambda own: own.__class__ is config and own._attn_implementation == NAME
        )


def _preparing_for_attnc(choose: Callable[..., str]) -> Callable[..., str]:
    """`choose` runs before a model makes its layers, and whenever its attention is changed."""

    @wraps(choose)
    def wrapper(model: Any, *args: Any, **kwargs: Any) -> str:
        chosen = choose(model, *args, **kwargs)
        if chosen == NAME:
            _own_attention.keep_own_layers(type(model), NAME)
            _forward_positions(model)
        return chosen

    return wrapper


def _forward_positions(model: Any) -> None:
    """Hook the modules that may keep `position_ids` to themselves: the model, and its attention layers."""
    layers = [layer for layer in model.modules() if _own_attention.uses_interface(layer)]
    for layer in layers:
        classes: tuple[Any, Any] = type(layer), type(getattr(layer, "config", None))
        _give_all_images_at_once(*classes)
    for module in (model, *layers):
        signature = inspect.getfullargspec(inspect.unwrap(type(module).forward))
        takes_both = signature.varkw and "position_ids" in signature.args and hasattr(module, "config")
        if takes_both and _pass_positions_down not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_pass_positions_down, with_kwargs=True)


def _pass_positions_down(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    positions = kwargs.get("position_ids")
    if module.config._attn_implementation != NAME or not isinstance(positions, Tensor):
        return None
    if positions.ndim != 2 or positions.shape[1] == 1:
        return None
    return args, {**kwargs, _documents.POSITIONS: (module.config, positions)}


def _refusing_models_without_attnc(post_init: Callable[..., None]) -> Callable[..., None]:
    @wraps(post_init)
    def wrapper(model: Any) -> None:
        parts = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
        asking = [part for part in parts if part.config._attn_implementation == NAME]
        # Another part of a larger model may still use attnc.
        if asking and not _is_being_built_into_another(model):
            _own_attention.check_some_layer_calls_attnc(type(model).__name__, asking)
        if model.config._attn_implementation == NAME:
            _forward_positions(model)
        post_init(model)

    return wrapper


def _is_being_built_into_another(model: Any) -> bool:
    frames = traceback.walk_stack(sys._getframe())
    owners = (frame.f_locals.get("self") for frame, _ in frames if frame.f_code.co_name == "__init__")
    return any(isinstance(owner, PreTrainedModel) and owner is not model for owner in owners)


def _finding_documents(preprocess: Callable[..., Any]) -> Callable[..., Any]:
    """Transformers looks for packed documents only without a cache, and models make a cache by default.

    Looking in the attention is not enough: some layers compute with the mask before they attend.
    """

    def wrapper(
        config: Any, inputs_embeds: Any, attention_mask: Any, past_key_values: Any, position_ids: Any,
        *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        found = preprocess(
            config, inputs_embeds, attention_mask, past_key_values, position_ids, *args, **kwargs
        )
        is_ready, padding, ids, queries, keys, q_offset, kv_offset = found
        if config._attn_implementation != NAME or is_ready or ids is not None:
            return found
        ids = _documents.from_positions(position_ids, padding, inputs_embeds.shape[0], queries)
        if not torch.compiler.is_compiling():
            _documents.unpacked.positions = position_ids if ids is None else None
        if ids is not None:
            ids = _documents.by_position(ids, q_offset, kv_offset + keys)
        return is_ready, padding, ids, queries, keys, q_offset, kv_offset

    return wrapper
