"""vLLM's own `Attention` layer, with attnc chosen as a user would choose it."""

import pickle
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

import attnc
from attnc.commands.verify.formats import e2m1_values
from attnc.commands.verify.reference import reference

from ..support.backends import assert_right
from .engine import Engine, configured

# isort: split
from vllm.config import AttentionConfig
from vllm.model_executor.layers.attention.attention import Attention

HEADS, KV_HEADS, SCALE = 4, 2, 0.11
# Prefills; a chunk beside decodes; speculative tokens; decodes padded to a graph's size.
STEPS = [
    ([("a", 40), ("b", 7)], (0, 0)),
    ([("b", 1), ("c", 5), ("a", 70)], (0, 4)),
    ([("a", 3), ("b", 3), ("c", 3)], (1, 3)),
    ([("c", 1), ("a", 1), ("b", 1)], (5, 5)),
]


def layer_of(config, depth=64, **options):
    return Attention(
        HEADS, depth, SCALE, KV_HEADS, cache_config=config.cache_config, prefix="layers.0", **options
    )


def serve(engine, stored=lambda k, v: (k, v), **expected):
    """Request c starts with a's first two pages."""
    layer, history = engine.layer, {}
    for number, (batch, padding) in enumerate(STEPS):
        if number == 1:
            engine.share_prefix("c", "a", 32)
            history["c"] = [x[:32] for x in history["a"]]
        counts, widths = [count for _, count in batch], (layer.head_size, layer.head_size, layer.head_size_v)
        new = [
            torch.randn(sum(counts), heads, width)
            for heads, width in zip((HEADS, KV_HEADS, KV_HEADS), widths)
        ]
        out = engine.step(batch, [x.flatten(1) for x in new], padding).unflatten(1, (HEADS, -1))
        for (request, _), ours, q, k, v in zip(batch, *(x.split(counts) for x in (out, *new))):
            old = history.get(request, [x[:0] for x in stored(k, v)])
            history[request] = [torch.cat(pair) for pair in zip(old, stored(k, v))]
            keys, values = (x[None] for x in history[request])
            assert_right(reference(q[None], keys, values, scale=SCALE, **expected), ours[None])


def causal(b, h, i, j):
    return j <= i


@pytest.mark.parametrize("heads_first", [False, True])
def test_chunks_decodes_prefixes_and_speculative_tokens(folder, forbid_compiling, heads_first):
    with configured(folder) as config:
        engine = Engine(config, layer_of(config), heads_first)
        forbid_compiling()
        serve(engine, mask=causal)


def test_window_cap_and_sinks(folder, forbid_compiling):
    with configured(folder) as config:
        sinks = torch.nn.Parameter(torch.zeros(HEADS), requires_grad=False)
        layer = layer_of(config, per_layer_sliding_window=24, logits_soft_cap=2.0, sinks=sinks)
        engine = Engine(config, layer)
        forbid_compiling()
        sinks.normal_(2)  # new weights, as in reinforcement learning
        layer.process_weights_after_loading()
        functions = {
            "mask": lambda b, h, i, j: (j <= i) & (i - j < 24),
            "score": lambda s, *_: 2 * (s / 2).tanh(),
        }
        serve(engine, sinks=sinks, **functions)


@pytest.mark.slow
def test_depth_512_with_other_values_and_alibi(folder, forbid_compiling):
    with configured(folder) as config:
        slopes = torch.tensor([0.5, 0.25, 0.125, 0.0625])
        engine = Engine(config, layer_of(config, 512, head_size_v=256, alibi_slopes=slopes.tolist()))
        forbid_compiling()
        serve(engine, mask=causal, score=lambda s, b, h, i, j: s - slopes[h] * (i - j))


@pytest.mark.parametrize(("name", "own"), [("fp8", "e4m3"), ("fp8_e5m2", "e5m2"), ("nvfp4", "nvfp4")])
def test_quantized_caches(folder, forbid_compiling, name, own):
    with configured(folder, cache_dtype=name) as config:
        engine = Engine(config, layer := layer_of(config))
        forbid_compiling()
        scales = {"k_scale": float(layer._k_scale.fill_(0.03)), "v_scale": float(layer._v_scale.fill_(0.02))}

        def stored(k, v):
            cache = attnc.quantize(own, k=k, v=v, **scales)
            return [
                e2m1_values(cache[x], cache[f"{x}_block_scale"]) if own == "nvfp4" else cache[x] for x in "kv"
            ]

        serve(engine, stored, mask=causal, **scales)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"cache_dtype": "int8_per_token_head"}, {}, "kv_cache_dtype not supported"),
        ({"use_non_causal": True}, {}, "non-causal attention not supported"),
        ({}, {"attn_type": "encoder_only"}, "attention type encoder_only not supported"),
        ({}, {"depth": 640}, "head_size not supported"),
        ({}, {"dual_chunk_attention_config": {}}, "dual_chunk_attention_config is not supported"),
    ],
)
def test_what_it_lacks_is_refused_as_the_layer_is_made(folder, settings, options, message):
    with configured(folder, **settings) as config, pytest.raises((ValueError, attnc.Error), match=message):
        layer_of(config, **options)


def test_the_package_names_its_plugin():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert project["entry-points"]["vllm.general_plugins"] == {"attnc": "attnc.vllm:register"}


def test_a_spawned_process_reads_the_choice_before_its_plugins_load():
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).name)"
    choice = pickle.dumps(AttentionConfig(backend="ATTNC").backend)
    run = subprocess.run([sys.executable, "-c", code], input=choice, capture_output=True, check=True)
    assert run.stdout.split()[-1] == b"ATTNC"
