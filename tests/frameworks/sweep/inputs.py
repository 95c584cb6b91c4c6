"""Guesses a model's inputs from its signature, and runs it on them."""

import copy
import inspect

import torch

from .tiny import WORDS

BATCH, TOKENS, PADDING = 2, 16, 5
DOCUMENTS = (9, 7)
LARGEST_IMAGE = 384


def _field(config, *names, default=None):
    """Look in the configuration, and then in those of its parts."""
    parts = [getattr(config, name, None) for name in config.sub_configs]
    values = (getattr(part, name, None) for part in (config, *parts) for name in names)
    return next((value for value in values if value), default)


def _real(length, on_left):
    real = torch.ones(BATCH, length, dtype=torch.long)
    real[1, : length * PADDING // TOKENS] = 0
    return real if on_left else real.flip(1)


def candidates(model):
    """Yield inputs that the model may take, the fullest first."""
    config, names = model.config, inspect.signature(model.forward).parameters
    torch.manual_seed(1)
    tokens = torch.randint(10, WORDS, (BATCH, TOKENS))
    is_decoder = "past_key_values" in names and not _field(config, "is_encoder_decoder")
    is_decoder = is_decoder and getattr(config, "is_decoder", True)
    text = {"input_ids": tokens, "attention_mask": _real(TOKENS, on_left=is_decoder)}

    size = _field(config, "image_size", default=64)
    size = (size, size) if isinstance(size, int) else tuple(size)[-2:] if len(size) > 1 else (size[0],) * 2
    channels, frames = _field(config, "num_channels", default=3), _field(config, "num_frames", default=2)
    bins = _field(
        config, "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", default=80
    )
    whole = 2 * _field(config, "max_source_positions", default=32)  # Whisper takes only its full length
    shapes = [
        ("pixel_values", (channels, *size), None),
        ("pixel_values", (frames, channels, *size), None),
        ("pixel_values_videos", (frames, channels, *size), None),
        ("input_values", (5200,), 5200),
        ("input_values", (1, 5200), None),
        ("input_values", (_field(config, "max_length", default=64), bins), None),
        ("input_features", (96, bins), 96),
        ("input_features", (bins, whole), None),
        ("input_features", (bins, whole), whole),
        ("input_features", (96, 2 * _field(config, "input_dim", default=80)), 96),
        ("past_values", (_field(config, "context_length", default=32), 1), None),
    ]
    masked = next((name for name in names if name.endswith("features_mask")), "attention_mask")
    if max(size) > LARGEST_IMAGE:
        shapes = [entry for entry in shapes if not entry[0].startswith("pixel")]
    signals = [
        {name: torch.randn(BATCH, *shape)} | ({masked: _real(length, False)} if length else {})
        for name, shape, length in shapes
        if name in names
    ]
    if "grid_thw" in names and "input_ids" not in names:  # two images of 4 x 4 patches, in one sequence
        side, deep = (
            _field(config, "patch_size", default=14),
            _field(config, "temporal_patch_size", default=1),
        )
        grid = {"grid_thw": torch.tensor([[1, 4, 4]] * BATCH)}
        shapes = [(channels * deep * side * side,), (channels, side, side)]
        grid["merge_sizes"] = torch.ones(BATCH, dtype=torch.long)
        signals = [{next(iter(names)): torch.randn(16 * BATCH, *shape)} | grid for shape in shapes]
    if "spatial_shapes" in names:  # patches, of which the second image has fewer
        patches = torch.randn(BATCH, 16, channels * _field(config, "patch_size") ** 2)
        shapes = torch.tensor([[4, 4], [1, 16 - PADDING]])
        signals = [
            {"pixel_values": patches, "pixel_attention_mask": _real(16, False), "spatial_shapes": shapes}
        ]
    choices = [*(signal | text for signal in signals), text] if "input_ids" in names else []
    # Some eager attentions give NaN for a row of padding.
    unpadded = [
        signal | {"attention_mask": torch.ones_like(signal["attention_mask"])}
        for signal in signals
        if "attention_mask" in signal
    ]
    for choice in [*choices, *signals, *unpadded]:
        if "decoder_input_ids" in names:
            choice = choice | {"decoder_input_ids": tokens[:, :7]}
        yield {name: value for name, value in choice.items() if name in names}


def _first_result(output):
    if isinstance(output, dict) and "matching_scores" in output:  # near 0 here, and swayed by any rounding
        return output["hidden_states"][-1]
    values = (
        output.values() if isinstance(output, dict) else output if isinstance(output, tuple) else [output]
    )
    for value in values:
        if isinstance(value, (dict, tuple)) and value:
            return _first_result(value)
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            return value
    raise ValueError("it returns no floating-point tensor")


@torch.no_grad()
def prefill(model, inputs):
    """The result, without the rows of padding, which mean nothing."""
    torch.manual_seed(2)  # some models draw noise
    result, real = _first_result(model(**inputs)), inputs.get("attention_mask")
    return result[real.bool()] if real is not None and result.shape[:2] == real.shape else result


@torch.no_grad()
def filled_cache(model, inputs):
    cache = model(**inputs, use_cache=True).past_key_values
    if cache is None:
        raise ValueError("it has no cache")
    return cache


@torch.no_grad()
def decode(model, inputs, cache):
    if "decoder_input_ids" in inputs:
        step = inputs | {"decoder_input_ids": inputs["decoder_input_ids"][:, :1]}
    else:
        real = torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)
        step = {"input_ids": inputs["input_ids"][:, -2:-1], "attention_mask": real}
    return _first_result(model(**step, past_key_values=copy.deepcopy(cache), use_cache=True))


def _documents(inputs):
    documents = inputs["input_ids"][:1].split(DOCUMENTS, dim=1)
    return [(tokens, torch.arange(tokens.shape[1])[None]) for tokens in documents]


@torch.no_grad()
def packed(model, inputs):
    tokens, positions = (torch.cat(parts, dim=1) for parts in zip(*_documents(inputs)))
    return _first_result(model(input_ids=tokens, position_ids=positions))


@torch.no_grad()
def one_by_one(model, inputs):
    outputs = [
        model(input_ids=tokens, position_ids=positions, attention_mask=torch.ones_like(tokens))
        for tokens, positions in _documents(inputs)
    ]
    return torch.cat([_first_result(output) for output in outputs], dim=1)
