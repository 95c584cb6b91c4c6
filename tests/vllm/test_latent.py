"""vLLM's own `MLAAttention` layer."""

import pytest
import torch

import attnc
from attnc.commands.verify.latent import dequantized

from ..frameworks.common import assert_as_accurate
from .engine import DEEPSEEK, Engine, configured

# isort: split
from vllm.model_executor.layers.attention import mla_attention, sparse_mla_attention
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.v1.attention.backend import CommonAttentionMetadata

HEADS, SCALE, CHOSEN = 4, 0.09, 4
# Prefills; decodes, one of several tokens, beside a chunk that has a context; decodes padded for a graph.
STEPS = [
    ([("b", 7), ("a", 130)], (0, 0)),
    ([("b", 1), ("c", 3), ("a", 129)], (0, 0)),
    ([("c", 1), ("a", 1), ("b", 1)], (1, 1)),
]


class Expansion(torch.nn.Linear):
    quant_method = None

    def __init__(self):
        super().__init__(512, HEADS * 256, bias=False)
        self.weight.normal_(0, 512**-0.5)

    def forward(self, latent):
        return super().forward(latent), None


def layer_of(config, **options):
    sizes = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "kv_lora_rank": 512}
    others = {"q_lora_rank": None, "kv_b_proj": Expansion(), "cache_config": config.cache_config}
    return MLAAttention(HEADS, SCALE, **sizes | others | options, prefix="layers.0")


@pytest.fixture
def operators_of_the_gpu(monkeypatch):
    """vLLM gathers a prefill's context, and merges two results, with kernels of its own."""

    def gather(src_cache, dst, block_table, seq_starts, scale=None, **named):
        ends = named.get("cu_seq_lens", named.get("workspace_starts")).tolist()
        form = "fp8_flashmla" if src_cache.shape[-1] == 656 else "plain"
        for pages, first, start, end in zip(block_table, seq_starts, ends, ends[1:]):
            rows = src_cache[pages].flatten(0, 1)[first : first + end - start]
            dst[start:end] = dequantized(rows, form, scale if src_cache.itemsize == 1 else None)

    def merge(output, prefix_output, prefix_lse, suffix_output, suffix_lse):
        share = (prefix_lse - suffix_lse).sigmoid().T[..., None]
        output.copy_(share * prefix_output + (1 - share) * suffix_output)

    monkeypatch.setattr(mla_attention.ops, "gather_and_maybe_dequant_cache", gather)
    monkeypatch.setattr(mla_attention.ops, "cp_gather_and_upconvert_fp8_kv_cache", gather)
    monkeypatch.setattr(mla_attention, "merge_attn_states", merge)


def attend(q, tokens, weight, dtype, visible=None):
    q, tokens, weight = (x.to(dtype) for x in (q, tokens, weight))
    k, v = (tokens[:, :512] @ weight.T).unflatten(1, (HEADS, 256)).split(128, -1)
    k = torch.cat([k, tokens[:, None, 512:].expand(-1, HEADS, -1)], -1)
    if visible is None:
        visible = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
    weights = (torch.einsum("qhd,khd->hqk", q, k) * SCALE).masked_fill(~visible, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, v).flatten(1)


def held_exactly(count, form):
    """Tokens that the format stores unchanged, so that prefill and decode see the same ones."""
    tokens = torch.randn(count, 576).clamp(-3, 3)
    if form == "auto":
        return tokens
    tokens[:, :512:128] = 3.5  # which makes each block's scale 2 ** -7
    return (tokens * 128).to(torch.float8_e4m3fn).bfloat16() / 128


@pytest.mark.parametrize("form", ["auto", "fp8", pytest.param("fp8_ds_mla", marks=pytest.mark.slow)])
def test_prefills_chunks_and_decodes(folder, forbid_compiling, operators_of_the_gpu, form):
    with configured(folder, DEEPSEEK, form, block_size=64) as config:
        engine, history = Engine(config, layer := layer_of(config)), {}
        assert layer.prefill_backend.get_name() == "ATTNC"
        forbid_compiling()
        layer._k_scale.fill_(2**-7 if form == "fp8" else 1)
        for number, (batch, padding) in enumerate(STEPS):
            if number == 1:
                engine.share_prefix("c", "a", 64)
                history["c"] = history["a"][:64]
            counts = [count for _, count in batch]
            q, tokens = torch.randn(sum(counts), HEADS, 192), held_exactly(sum(counts), form)
            shape = (sum(counts) + padding[1], HEADS * 128)
            out = engine.step(batch, [q, tokens[:, :512], tokens[:, None, 512:]], padding, output_shape=shape)
            for (request, _), ours, own, new in zip(batch, *(x.split(counts) for x in (out, q, tokens))):
                history[request] = seen = torch.cat([history.get(request, new[:0]), new])
                wanted = (
                    attend(own, seen, layer.kv_b_proj.weight, x) for x in (torch.float64, torch.bfloat16)
                )
                assert_as_accurate(ours, *wanted)


@pytest.mark.parametrize("form", ["auto", "fp8_ds_mla"])
def test_each_token_attends_to_the_keys_that_the_indexer_chose(folder, forbid_compiling, monkeypatch, form):
    monkeypatch.setattr(sparse_mla_attention, "get_tensor_model_parallel_world_size", lambda: 1)
    monkeypatch.setattr(
        CommonAttentionMetadata, "token_to_req_indices", lambda self, buffer: None
    )  # Triton's
    with configured(folder, DEEPSEEK | {"index_topk": CHOSEN}, form, block_size=64) as config:
        chosen, history = torch.zeros(32, CHOSEN, dtype=torch.int32), {}
        engine = Engine(config, layer := layer_of(config, use_sparse=True, topk_indices_buffer=chosen))
        forbid_compiling()
        for batch, padding in [([("b", 2), ("a", 7)], (0, 0)), ([("a", 1), ("b", 1)], (1, 1))]:
            counts = [count for _, count in batch]
            q, tokens = torch.randn(sum(counts), HEADS, 192), held_exactly(sum(counts), form)
            wanted, lists = {torch.float64: [], torch.bfloat16: []}, iter(chosen.fill_(-1))
            for (request, _), own, new in zip(batch, q.split(counts), tokens.split(counts)):
                history[request] = seen = torch.cat([history.get(request, new[:0]), new])
                visible = torch.zeros(len(new), len(seen), dtype=torch.bool)
                for position, row in enumerate(visible, len(seen) - len(new)):
                    keys = torch.randperm(position + 1)[:CHOSEN]
                    row[keys], next(lists)[: len(keys)] = True, keys
                for dtype, outs in wanted.items():
                    outs.append(attend(own, seen, layer.kv_b_proj.weight, dtype, visible))
            shape = (sum(counts) + padding[1], HEADS * 128)
            out = engine.step(batch, [q, tokens[:, :512], tokens[:, None, 512:]], padding, output_shape=shape)
            assert_as_accurate(out, *map(torch.cat, wanted.values()))


@pytest.mark.parametrize(
    ("cache", "options", "message"),
    [
        ("auto", {"kv_lora_rank": 256}, "head_size not supported"),
        ("auto", {"kv_lora_rank": 448, "qk_rope_head_dim": 128}, "kv_lora_rank is 448"),
        ("auto", {"sliding_window": 64}, "sliding window not supported"),
        ("nvfp4_ds_mla", {}, "kv_cache_dtype not supported"),
    ],
)
def test_what_it_lacks_is_refused_as_the_layer_is_made(folder, cache, options, message):
    with (
        configured(folder, DEEPSEEK, cache) as config,
        pytest.raises((ValueError, attnc.Error), match=message),
    ):
        layer_of(config, **options)
