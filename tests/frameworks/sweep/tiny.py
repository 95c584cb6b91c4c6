"""Shrinks any architecture's default configuration, by the usual names of its fields.

All get the same heads and depth where their fields allow it, so that they share kernels.
"""

import dataclasses
import re
from functools import cache

import torch
import transformers
from transformers.models.auto import modeling_auto

HEADS, DEPTH, LAYERS, WORDS, WINDOW = 2, 64, 2, 96, 8
WIDTH = HEADS * DEPTH
MOST_PARAMETERS = 100e6

# The first pattern that matches a whole name gives the value of that field, if it holds a positive integer.
SIZES = {
    r"(.*_)?(hidden_size|d_model|embed_dim|embedding_size|hidden_dim)|n_embd|emb_dim|dim|d_embed": WIDTH,
    r"word_embed_proj_dim|embedding_dim|cross_attention_dim|projection_dim|output_dim|pooler_fc_size": WIDTH,
    r"mamba_(n|num)_heads": 4,
    r"(num_|n_)?(\w+_)?(attention_heads|key_value_heads)(_\w+)?|(\w+_)?(num|n)_(kv_)?heads?": HEADS,
    r"qk_(rope|nope)_head_dim": DEPTH // 2,
    r"(v_|global_|swa_|swa_v_|qk_|attention_)?head_dim|d_kv|kv_channels|d_head|dim_head": DEPTH,
    r"(\w+_)?(intermediate_size|ffn_dim|d_ff|ffn_hidden_size|mlp_dim|lora_rank)(_mlp)?|dff|d_inner": 64,
    r"(\w+_)?(num|n)_(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers|depth": LAYERS,
    r"sliding_window(_size)?|attention_chunk_size|local_attention": WINDOW,
    # Every expert is used, so that rounding cannot change which ones are.
    r"(moe_)?(num|n)_(local_|routed_)?experts|num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"max_source_positions|prediction_length|mamba_d_state|mamba_chunk_size": 16,
    r"n_shared_experts": 1,
    r"(\w+_)?vocab_size(_per_layer_input)?": WORDS,
}
OFTEN_UNSET = (
    r"num_experts_per_tok|n_(routed|shared)_experts|prediction_length|head_dim|num_key_value_heads|vocab_size"
)
UNDECLARED = ("rope_theta", "dropout_rate", "attention_multiplier", "out_features", "out_indices")
# What the defaults of one architecture lack.
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}}
SPECIAL = {
    "audio-spectrogram-transformer": {"max_length": 36, "num_mel_bins": 36},
    "bamba": {"attn_layer_indices": [1], "mamba_d_head": 64},
    "chameleon": {"vocabulary_map": {"<image>": 3}},
    "dbrx": {"attn_config": {"kv_n_heads": HEADS, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v32": {"index_topk": 5, "index_head_dim": DEPTH, "index_n_heads": 32},  # fewer would tie at 0
    "ernie4_5_vl_moe_text": {"rope_parameters": _MROPE["rope_parameters"] | {"mrope_section": [12, 12, 8]}},
    "esm": {"pad_token_id": 1, "mask_token_id": 2},
    "falcon_h1": {"mamba_d_ssm": 256, "mamba_d_head": 64},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "glm4v_moe_text": {"head_dim": 2 * DEPTH},
    "granitemoehybrid": _HYBRID | {"mamba_d_head": 64},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "lightglue": {"output_hidden_states": True, "descriptor_dim": WIDTH},
    "mimo_v2_flash": {"num_key_value_heads": 1, "head_dim": 192},
    "nemotron_h": {"layers_block_type": ["mamba", "attention"], "mamba_num_heads": 8},
    "qwen2_5_omni_text": _MROPE,
    "qwen2_5_vl_text": _MROPE,
    "qwen2_vl_text": _MROPE,
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": DEPTH,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "sam3_lite_text_text_model": {"num_hidden_layers": 3},
    "sam3_vit_model": {"window_size": 4},
    "sam3_detr_decoder": {"num_queries": 15},
    "swin": {
        "window_size": 2,
        "embed_dim": WIDTH,
        "depths": [2],
        "num_heads": [HEADS],
        "image_size": 16,
        "out_features": None,
        "out_indices": None,
    },
    "videomae": {"num_frames": 2},
    "videoprism_vision_model": {"num_frames": 2, "image_size": 72},
    "vivit": {"num_frames": 2, "image_size": 64},
    "xmod": {"default_language": "en_XX"},
    "yolos": {"num_detection_tokens": 3},
    "zaya": {"num_experts_per_tok": 1},
}
# Lists with an entry for each layer.
PER_LAYER = r"\w*layer_types|layers_block_type|no_rope_layers|indexer_types|\w+_pattern|\w+_per_layer"


@cache
def architectures():
    """Map each model type to a class's name: its bare model's if it has one."""
    mappings = [value for name, value in vars(modeling_auto).items() if name.endswith("_MAPPING_NAMES")]
    found = {}
    for mapping in [*mappings, modeling_auto.MODEL_MAPPING_NAMES]:
        found |= {kind: names if isinstance(names, str) else names[0] for kind, names in mapping.items()}
    return {kind: name for kind, name in sorted(found.items()) if not name.endswith("Config")}


def architecture(kind):
    return getattr(transformers, architectures()[kind])


def _fields(config):
    """What the configuration's class takes. The other attributes are derived from those."""
    names = {field.name for field in dataclasses.fields(config)} | {"model_type", *UNDECLARED}
    fields = {name: value for name, value in config.to_dict().items() if name in names}
    fields.pop("per_layer_config", None)
    for name, part in vars(config).items():
        if isinstance(part, transformers.PreTrainedConfig):
            fields[name] = _fields(part)
    return fields


def _shrunk(fields, keep):
    """Fields whose names match the pattern `keep` stay as they are."""
    result = {}
    for name, value in fields.items():
        if isinstance(value, dict):
            value = _shrunk(value, keep)
        elif not isinstance(name, str) or re.fullmatch(keep, name):
            pass
        elif name == "head_dim" and value and value == fields.get("qk_rope_head_dim"):
            value = DEPTH // 2
        elif name == "image_size" and value and (patch := fields.get("patch_size")):
            side = (16 if "depths" in fields else 4) * (patch if type(patch) is int else patch[-1])
            value = side if type(value) is int else [side, side]
        elif name in ("hidden_size", "embed_dim") and "depths" in fields:
            pass  # the heads and widths of its stages go together
        elif name == "intermediate_size" and isinstance(value, list):
            value = 64
        elif (type(value) is int and value > 0) or (value is None and re.fullmatch(OFTEN_UNSET, name)):
            value = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), value)
            if name.endswith(("_token_id", "_token_index")) and value >= WORDS:
                value = 1 + value % 7
        elif name == "mrope_section" and value:
            pairs = int(DEPTH * fields.get("partial_rotary_factor", 1)) // 2
            value = [pairs // 4, pairs // 4, pairs // 2]
        elif isinstance(value, (list, tuple)) and len(value) > LAYERS and re.fullmatch(PER_LAYER, name):
            value = [value[0], next((other for other in value if other != value[0]), value[0])]
        result[name] = value
    return result | SPECIAL.get(fields.get("model_type"), {})


def configurations(kind):
    """Yield makers of configurations, the smallest first. Some need their depth or their widths."""
    default = transformers.AutoConfig.for_model(kind)
    depth = rf".*layers?|depth|{PER_LAYER}"
    widths = rf"(?!({depth}|.*vocab_size|.*_token_(id|index)|image_size|.*intermediate_size|.*expert.*)$).*"
    for keep in ("", depth, widths):
        yield lambda keep=keep: type(default).from_dict(_shrunk(_fields(default), keep))


def build(kind, config, implementation):
    """The weights depend only on the configuration, and are large enough for attention to be selective."""
    with torch.device("meta"):
        count = architecture(kind)._from_config(config(), attn_implementation=implementation).num_parameters()
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count / 1e6:.0f} million parameters")
    torch.manual_seed(0)
    model = architecture(kind)._from_config(config(), attn_implementation=implementation, dtype=torch.float32)
    for layer in model.requires_grad_(False).modules():
        for weights in layer.parameters(recurse=False):
            if weights.is_floating_point() and weights.ndim < 2:
                weights.add_(0.1 * torch.randn_like(weights))  # gates often start at 0
            elif isinstance(layer, torch.nn.Embedding):
                weights.normal_()
            elif isinstance(layer, (torch.nn.Linear, transformers.Conv1D)):
                weights.normal_(0, weights.shape[-1] ** -0.5)
    return model.eval()
