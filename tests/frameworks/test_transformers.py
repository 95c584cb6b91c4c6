"""Whole models with `attn_implementation="attnc"`, against their eager attention."""

import copy

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import attnc
import attnc.transformers
from attnc.runtime.simulation import simulating

from .common import compiled, heads_first, qkv, quick, thorough

SMALL = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.15,  # the default leaves attention nearly uniform, which would hide mistakes
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
WINDOWED = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "llama": ("LlamaConfig", {}),
    # Every expert is used, so that rounding cannot change which ones are.
    "gpt-oss": ("GptOssConfig", {**WINDOWED, "num_local_experts": 2, "num_experts_per_tok": 2}),
    "gemma2": ("Gemma2Config", {**WINDOWED, "head_dim": 256, "attn_logit_softcapping": 2.0}),
    "gemma4": (
        "Gemma4TextConfig",
        {
            **WINDOWED,
            "head_dim": 256,
            "global_head_dim": 512,
            "vocab_size_per_layer_input": 96,
            "hidden_size_per_layer_input": 8,
        },
    ),
}


def random_model(name, device, copies=1):
    """Its weights are FP32 values that BF16 and FP16 hold."""
    kind, fields = MODELS[name]
    fields = SMALL | fields
    fields |= {key: fields[key] * copies for key in ("num_hidden_layers", "layer_types") if key in fields}
    config = getattr(transformers, kind)(**fields)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    for parameter_name, parameter in model.requires_grad_(False).named_parameters():
        if parameter_name.endswith("sinks"):
            parameter.normal_(2, 1)
        if parameter_name.endswith("q_norm.weight"):
            parameter.fill_(0.08)  # Gemma 4 does not scale its scores
        parameter.copy_(parameter.bfloat16().half())
    return model.eval().to(device)


def converted(model, dtype, implementation):
    model = copy.deepcopy(model)
    for parameter in model.parameters():  # not the buffers, which hold the rotary frequencies
        parameter.data = parameter.data.to(dtype)
    model.set_attn_implementation(implementation)
    return model


def left_padded(device, length=43):
    tokens = torch.randint(2, 96, (3, length))
    real = torch.arange(length) >= torch.tensor([0, 7, length - 5])[:, None]
    return (tokens * real).to(device), real.long().to(device)


@torch.no_grad()
def forced_logits(model, tokens, real, steps=3, cache=None):
    """Prefill all but the last tokens, then decode those. Returns each phase's real tokens' logits."""
    positions, prompt = (real.cumsum(1) - 1).clamp(min=0), tokens.shape[1] - steps
    pieces = []
    for start, stop in [(0, prompt), *((i, i + 1) for i in range(prompt, tokens.shape[1]))]:
        result = model(
            tokens[:, start:stop],
            attention_mask=real[:, :stop],
            position_ids=positions[:, start:stop],
            past_key_values=cache,
            use_cache=True,
        )
        cache = result.past_key_values
        assert result.logits.isfinite().all()
        pieces.append(result.logits[real[:, start:stop].bool()].float())
    return pieces[0], torch.cat(pieces[1:])


def assert_as_close(actual, exact, baseline):
    """Allow twice the error that eager attention has in the same type, which must itself be small."""
    __tracebackhide__ = True
    for ours, right, theirs in zip(actual, exact, baseline, strict=True):
        assert (theirs - right).norm() < 0.05 * (right - right.mean()).norm(), "these inputs prove nothing"
        assert (ours - right).norm() <= 2 * (theirs - right).norm()
        assert (ours - right).abs().max() <= 3 * (theirs - right).abs().max()


def check(model, run, dtype=torch.bfloat16):
    __tracebackhide__ = True
    actual, baseline = (run(converted(model, dtype, name)) for name in ("attnc", "eager"))
    assert_as_close(actual, run(model), baseline)


def test_distilgpt2s_first_layers_in_the_simulator():
    from transformers.models.gpt2.modeling_gpt2 import eager_attention_forward

    def with_fp16_inputs(name, attention, masks):
        def cast(module, query, key, value, mask, **options):
            mask = mask.clamp(min=-6e4).half() if isinstance(mask, torch.Tensor) else mask
            return attention(module, query.half(), key.half(), value.half(), mask, **options)[0].float(), None

        transformers.AttentionInterface.register(name, cast)
        transformers.AttentionMaskInterface.register(name, transformers.AttentionMaskInterface()[masks])

    with_fp16_inputs("attnc-fp16", transformers.AttentionInterface()["attnc"], "attnc")
    with_fp16_inputs("eager-fp16", eager_attention_forward, "eager")
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        name, padding_side="left", pad_token="<|endoftext|>"
    )
    texts = ["The quick brown fox jumps over the lazy dog, and then", "One, two, three, four"]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    assert not batch.attention_mask.all()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="attnc", n_layer=2)

    logits = []
    with simulating() as launches:
        for implementation in ("attnc-fp16", "eager", "eager-fp16"):
            model.set_attn_implementation(implementation)
            logits.append(forced_logits(model, batch.input_ids, batch.attention_mask, steps=2))
    assert len(launches) >= 3 * model.config.n_layer
    assert_as_close(*logits)
    for ours, right in zip(*logits[:2]):
        assert torch.equal(ours.argmax(-1), right.argmax(-1))


@thorough
@pytest.mark.parametrize("name", MODELS)
def test_left_padded_prefill_and_decode(device, name):
    batch = left_padded(device)
    check(random_model(name, device), lambda model: forced_logits(model, *batch))


@thorough
def test_padding_anywhere(device):
    tokens, real = left_padded(device)
    real[0, 20:31], real[1, 35:40] = 0, 0
    check(random_model("llama", device), lambda model: forced_logits(model, tokens, real))


@thorough
def test_fp32_model(device):
    """TF32 keeps as many bits as FP16 does."""
    model, batch = random_model("llama", device), left_padded(device)
    variants = converted(model, torch.float32, "attnc"), model, converted(model, torch.float16, "eager")
    assert_as_close(*(forced_logits(variant, *batch) for variant in variants))


@thorough
@pytest.mark.parametrize("name", ["llama", "gpt-oss"])
def test_static_cache(device, name):
    batch = left_padded(device)
    check(
        random_model(name, device),
        lambda model: forced_logits(model, *batch, cache=transformers.StaticCache(model.config, 64)),
    )


@thorough
def test_full_graph(device):
    batch = left_padded(device)

    def run(model):
        cache = transformers.StaticCache(model.config, 64)
        if model.config._attn_implementation == "attnc":
            cache.early_initialization(3, 2, 64, torch.bfloat16, device)
            model = compiled(model, device, backend="aot_eager")
        return forced_logits(model, *batch, cache=cache)

    check(random_model("llama", device), run)


@thorough
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(device, cache):
    """On a GPU, `generate` compiles a static cache's steps into CUDA graphs."""
    model, (tokens, real) = random_model("llama", device), left_padded(device, 40)
    result = converted(model, torch.bfloat16, "attnc").generate(
        tokens,
        attention_mask=real,
        max_new_tokens=5,
        do_sample=False,
        cache_implementation=cache,
        output_logits=True,
        return_dict_in_generate=True,
    )
    forced = result.sequences[:, :-1], torch.nn.functional.pad(real, (0, 4), value=1)
    exact, baseline = (
        forced_logits(variant, *forced, steps=4)[1:]
        for variant in (model, converted(model, torch.bfloat16, "eager"))
    )
    assert_as_close([torch.cat(result.logits[1:])], exact, baseline)


@thorough
def test_packed_sequences_and_whole_masks(device):
    model, (tokens, _) = random_model("llama", device), left_padded(device)
    positions = torch.cat([torch.arange(30), torch.arange(13)]).to(device)[None]
    check(model, lambda model: [model(tokens, position_ids=positions, use_cache=False).logits.float()])

    hidden = torch.rand(3, 1, 43, 43).to(device).fill_(1).triu(5) > 0
    added = torch.zeros(hidden.shape, device=device).masked_fill(hidden, -torch.inf)
    check(model, lambda model: [model(tokens, attention_mask=added.to(model.dtype)).logits.float()])
    as_booleans = converted(model, torch.bfloat16, "attnc")(tokens, attention_mask=~hidden).logits.float()
    baseline = converted(model, torch.bfloat16, "eager")(
        tokens, attention_mask=added.bfloat16()
    ).logits.float()
    assert_as_close([as_booleans], [model(tokens, attention_mask=added).logits], [baseline])


@thorough
def test_encoder_and_decoder_with_position_biases(device):
    config = transformers.T5Config(vocab_size=96, d_model=64, d_kv=64, d_ff=64, num_layers=1, num_heads=4)
    tokens, real = left_padded(device)

    def run(dtype, implementation):
        torch.manual_seed(1)
        model = transformers.AutoModelForSeq2SeqLM.from_config(
            copy.deepcopy(config), attn_implementation=implementation
        )
        for name, parameter in model.requires_grad_(False).named_parameters():
            if "relative_attention_bias" in name:
                parameter.normal_(0, 2)
        model = model.eval().bfloat16().to(device, dtype)
        return [model(tokens, attention_mask=real, decoder_input_ids=tokens[:, -20:]).logits.float()]

    assert_as_close(run(torch.bfloat16, "attnc"), run(torch.float32, "eager"), run(torch.bfloat16, "eager"))


def test_refusals():
    model, (tokens, real) = (
        converted(random_model("llama", "cpu"), torch.bfloat16, "attnc"),
        left_padded("cpu"),
    )
    with pytest.raises(attnc.Error, match="output_attentions"):
        model(tokens, attention_mask=real, output_attentions=True)


def flattened(device, lengths=(9, 1, 7), **options):
    documents = [torch.randint(2, 96, (length,)) for length in lengths]
    batch = transformers.DataCollatorWithFlattening(**options)([{"input_ids": x.tolist()} for x in documents])
    del batch["labels"]
    batch = {name: x.to(device) if torch.is_tensor(x) else x for name, x in batch.items()}
    return [document[None].to(device) for document in documents], batch


def check_documents(model, documents, run):
    """Each document must get the logits that it has alone."""
    __tracebackhide__ = True
    exact, baseline = (
        [torch.cat([variant(tokens).logits for tokens in documents], dim=1).float()]
        for variant in (model, converted(model, torch.bfloat16, "eager"))
    )
    assert_as_close([run(converted(model, torch.bfloat16, "attnc")).logits.float()], exact, baseline)


@pytest.fixture
def ragged_calls(monkeypatch):
    """The offsets of each attention call, or None."""
    seen, attend = [], attnc.torch._conventions.attend_any_depth

    def noting(q, k, v, options):
        if not (q.is_cuda and torch.cuda.is_current_stream_capturing()):  # which allows no copy to the host
            seen.append(options["cu_seqlens_q"].tolist() if "cu_seqlens_q" in options else None)
        return attend(q, k, v, options)

    monkeypatch.setattr(attnc.torch._conventions, "attend_any_depth", noting)
    return seen


@quick
@pytest.mark.parametrize("offsets", [False, True])
def test_flattened_batch(device, offsets, ragged_calls):
    documents, batch = flattened(device, return_flash_attn_kwargs=offsets)
    check_documents(random_model("llama", device), documents, lambda model: model(**batch))
    assert ragged_calls == [[0, 9, 10, 17]] * 2


@thorough
def test_the_images_of_a_vision_tower_are_one_call(device, ragged_calls):
    from transformers.models.qwen2_vl import modeling_qwen2_vl as qwen

    config = qwen.Qwen2VLVisionConfig(depth=2, embed_dim=128, num_heads=2, hidden_size=32, patch_size=2)
    config.initializer_range = 0.15
    tower = qwen.Qwen2VisionTransformerPretrainedModel._from_config(config, attn_implementation="eager")
    for parameter in tower.requires_grad_(False).eval().to(device).parameters():
        parameter.copy_(parameter.bfloat16())
    grids, pixels = torch.tensor([[1, 4, 6], [2, 2, 4]], device=device), torch.randn(40, 24, device=device)
    check(tower, lambda tower: [tower(pixels.bfloat16(), grids).last_hidden_state.float()])
    assert ragged_calls == [[0, 24, 32, 40]] * 2


@thorough
@pytest.mark.parametrize("name", ["llama", "gpt-oss"])
def test_generate_batch(device, name, ragged_calls, monkeypatch):
    """Prompts are cut into chunks, and join a batch that is already decoding."""
    planner = transformers.generation.continuous_batching.cache.PagedAttentionMemoryHandler
    monkeypatch.setattr(planner, "get_available_memory", lambda *_: 2**28)  # on a CPU, it would ask psutil
    model, prompts = random_model(name, device), [torch.randint(2, 96, (n,)).tolist() for n in (5, 40, 17)]
    ours = converted(model, torch.bfloat16, "attnc")
    batching = {"block_size": 16, "num_blocks": 32, "max_batch_tokens": 24, "return_logprobs": True}
    if name == "gpt-oss":  # its eager experts wait for the host, so no graph can hold them
        batching["use_cuda_graph"] = False
    results = ours.generate_batch(
        prompts,
        transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(**batching),
        progress_bar=False,
    ).values()
    assert sorted(result.prompt_ids for result in results) == sorted(prompts)
    assert ours.config._attn_implementation == "attnc" and (None in ragged_calls) == (name == "llama")

    def chosen(variant):
        for result in results:
            tokens = torch.tensor([result.prompt_ids + result.generated_tokens], device=device)
            yield (
                variant(tokens).logits[0, -7:-1].float().log_softmax(-1).gather(1, tokens[0, -6:, None])[:, 0]
            )

    exact, baseline = (torch.cat([*chosen(x)]) for x in (model, converted(model, torch.bfloat16, "eager")))
    actual = torch.tensor([each for result in results for each in result.logprobs], device=device)
    assert (actual - exact).norm() <= 2 * (baseline - exact).norm() < 0.3 * (exact - exact.mean()).norm()


@thorough
@pytest.mark.parametrize(
    "form", ["offsets alone", "numbers alone", "mask of ones", "static cache", "compiled", "window"]
)
def test_other_flattened_batches(device, form):
    documents, batch = flattened(
        device,
        (20, 1, 14),
        return_position_ids="alone" not in form,  # rotary embeddings see only distances
        return_flash_attn_kwargs=form in ("offsets alone", "compiled"),
        return_seq_idx=form == "numbers alone",
    )
    model = random_model("gpt-oss" if form == "window" else "llama", device)
    if form == "mask of ones":
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    if form == "static cache":
        batch["past_key_values"] = transformers.StaticCache(model.config, 64)

    def run(model):
        return (compiled(model, device, backend="aot_eager") if form == "compiled" else model)(**batch)

    check_documents(model, documents, run)


@pytest.mark.parametrize("wrong", [{"cu_seq_lens_k": [0, 9, 12, 17]}, {"cu_seq_lens_q": [0, 9, 10, 16]}])
def test_offsets_that_do_not_fit_are_refused(wrong):
    _, batch = flattened("cpu", return_flash_attn_kwargs=True)
    model = converted(random_model("llama", "cpu"), torch.bfloat16, "attnc")
    with pytest.raises(attnc.Error, match="cu_seq_lens_q and cu_seq_lens_k must be equal.* 17 tokens"):
        model(**batch | {name: torch.tensor(offsets) for name, offsets in wrong.items()})


@thorough
def test_packed_text_does_not_part_an_image(device):
    """The text has as many tokens as the image has patches, and its keywords reach the image's layers."""
    text, vision = (transformers.LlamaConfig(attn_implementation="attnc") for _ in range(2))
    layer = torch.nn.Module()
    layer.config, layer.is_causal = vision, False
    q, k, v = heads_first(*qkv(device, batch=1, queries=16, keys=16))
    mask = transformers.masking_utils.create_bidirectional_mask(vision, q[:, 0], None)
    positions = torch.arange(16, device=device)[None] % 9

    def attend(config):
        keywords = {attnc.transformers._documents.POSITIONS: (config, positions)}
        return transformers.AttentionInterface()["attnc"](layer, q, k, v, mask, **keywords)[0]

    whole = attnc.attention(*(x.transpose(1, 2) for x in (q, k, v)))
    assert torch.equal(attend(text), whole) and not torch.allclose(attend(vision), whole, atol=0.1)


def cache_with_a_short_layer(model, tokens, real, layer):
    cache = converted(model, model.dtype, "sdpa")(tokens, attention_mask=real).past_key_values
    short = cache.layers[layer]
    short.keys, short.values = short.keys[:, :, 2:], short.values[:, :, 2:]
    return cache


@thorough
@pytest.mark.parametrize("layer", [0, 1])
def test_a_layer_with_fewer_keys(device, layer):
    """The first layer decides the mask's size, so the other's keys are then too many for it."""
    model, tokens = random_model("llama", device), torch.randint(2, 96, (3, 8), device=device)

    def run(dtype, implementation):
        variant = converted(model, dtype, implementation)
        cache = cache_with_a_short_layer(variant, tokens[:, :-1], None, layer)
        return [variant(tokens[:, -1:], past_key_values=cache).logits.float()]

    assert_as_close(run(torch.bfloat16, "attnc"), run(torch.float32, "sdpa"), run(torch.bfloat16, "sdpa"))


def test_a_layer_with_fewer_keys_is_refused_beside_padding():
    model, (tokens, real) = random_model("llama", "cpu"), left_padded("cpu")
    cache = cache_with_a_short_layer(model, tokens[:, :-1], real[:, :-1], layer=1)
    attention, mask = model.model.layers[1].self_attn, causal_mask(real, queries=1, cache=cache)
    query, key = torch.zeros(3, 4, 1, 64), torch.zeros(3, 2, 41, 64)
    with pytest.raises(attnc.Error, match="has 41 keys, but the model made its mask for 43"):
        transformers.AttentionInterface()["attnc"](attention, query, key, key, mask)


def causal_mask(real, implementation="attnc", queries=None, cache=None):
    config = transformers.LlamaConfig(attn_implementation=implementation)
    hidden = real.new_empty(len(real), queries or real.shape[1], 0, dtype=torch.bfloat16)
    return transformers.masking_utils.create_causal_mask(config, hidden, real, cache)


USES = {
    "index": lambda mask: mask[:, 0, -3:],
    "compare": lambda mask: (mask == 0).all(2),
    "add": lambda mask: torch.ones(43) + mask,
    "join": lambda mask: torch.cat([mask, mask], dim=-1),
    "keyword": lambda mask: torch.add(torch.ones(()), other=mask),
    "convert": lambda mask: mask.to(torch.float32),
    "move": lambda mask: mask.to("cpu").clone(),
    "property": lambda mask: mask.mT,
}


@pytest.mark.parametrize("use", USES)
def test_the_mask_is_a_tensor_when_used_as_one(use):
    _, real = left_padded("cpu")
    mask, right = causal_mask(real), causal_mask(real, "eager")
    assert isinstance(mask, torch.Tensor) and (mask.shape, mask.dtype) == (right.shape, right.dtype)
    assert mask.to(mask.device).size(-1) == 43 and mask.pattern.tensor is None, "nothing is stored before"
    assert torch.equal(USES[use](mask), USES[use](right))


@thorough
@pytest.mark.parametrize("compile_it", [False, True])
def test_a_mask_edited_in_place(device, compile_it):
    tokens, real = left_padded(device)

    def run(model):
        def edited(tokens, real):
            hidden = model.model.embed_tokens(tokens)
            mask = transformers.masking_utils.create_causal_mask(model.config, hidden, real, None)
            mask[:, :, 20:, 8:18].fill_(-torch.inf)
            return model(tokens, attention_mask=mask, use_cache=False).logits

        is_compiled = compile_it and model.config._attn_implementation == "attnc"
        function = compiled(edited, device, backend="aot_eager") if is_compiled else edited
        return [function(tokens, real)[real.bool()].float()]

    check(random_model("llama", device), run)


@thorough
def test_a_mask_made_outside_compiled_code(device):
    """`generate` makes a static cache's masks so."""
    tokens, real = left_padded(device)

    def run(model):
        implementation = model.config._attn_implementation
        mask = causal_mask(real, implementation)
        function = compiled(model, device, backend="aot_eager") if implementation == "attnc" else model
        logits = function(tokens, attention_mask=mask, use_cache=False).logits
        assert implementation == "eager" or mask.pattern.tensor is None
        return [logits[real.bool()].float()]

    check(random_model("llama", device), run)


@thorough
def test_a_graph_break_between_layers(device):
    tokens, real = left_padded(device)

    def run(model):
        if model.config._attn_implementation == "attnc":
            model.model.layers[1].register_forward_pre_hook(torch.compiler.disable(lambda *_: None))
            model = torch.compile(model, backend="aot_eager")
        return [model(tokens, attention_mask=real).logits[real.bool()].float()]

    check(random_model("llama", device), run)


@thorough
def test_export(device):
    tokens, real = left_padded(device)

    def run(model):
        arguments = {"input_ids": tokens, "attention_mask": real, "use_cache": False}
        if model.config._attn_implementation == "attnc":
            model = torch.export.export(model, (), arguments).module()
        return [model(**arguments).logits[real.bool()].float()]

    check(random_model("llama", device), run)


def eager_attention_forward(module, query, key, value, attention_mask, temperature=None, **kwargs):
    """Stands for the eager attention of a model whose layers are in this file."""


@pytest.mark.parametrize("name", ["temperature", "head_mask"])
def test_a_keyword_that_changes_the_result_is_refused_by_name(name):
    class Layer(torch.nn.Module):
        pass

    q = torch.zeros(1, 2, 4, 64, dtype=torch.float16)
    with pytest.raises(attnc.Error, match=f"^{name} is not supported"):
        transformers.AttentionInterface()["attnc"](Layer(), q, q, q, None, **{name: torch.ones(2)})


@pytest.mark.parametrize(
    ("kind", "layer"),
    [("bloom", "Bloom"), ("mpt", "Mpt"), ("falcon", "Falcon"), ("gptj", "GPTJ"), ("xglm", "XGLM")],
)
def test_a_model_with_its_own_attention_is_refused(kind, layer):
    """It never asks for attnc's, so it must not run as if it had."""
    sizes = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.AutoConfig.for_model(kind, **sizes)
    with pytest.raises(attnc.Error, match=rf"code of its own \({layer}Attention\).*eager"):
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation="attnc")
    assert transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def test_a_part_with_its_own_attention_keeps_it():
    text = transformers.AutoConfig.for_model("falcon", vocab_size=96, num_hidden_layers=1)
    config = transformers.LlavaConfig(text_config=text, vision_config={"num_hidden_layers": 1})
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config, attn_implementation="attnc")
    assert type(model.language_model.h[0].self_attention).__name__ == "FalconAttention"
    assert model.vision_tower.config._attn_implementation == "attnc"


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "gpt-oss", "gemma2"])
def test_later_layers_take_a_short_path_to_the_same_bits(name, monkeypatch):
    """The layers of these models differ in their windows and sinks."""
    from attnc.transformers._next_layer import NextLayer

    model = converted(random_model(name, "cuda", copies=3), torch.bfloat16, "attnc")
    tokens, attend, taken = torch.randint(2, 96, (2, 40), device="cuda"), NextLayer.attend, []

    def noting(*arguments):
        taken.append(attend(*arguments))
        return taken[-1]

    with torch.no_grad():
        monkeypatch.setattr(NextLayer, "attend", lambda *_: None)
        expected = model(tokens).logits
        monkeypatch.setattr(NextLayer, "attend", noting)
        assert torch.equal(model(tokens).logits, expected)
    assert sum(out is not None for out in taken) >= 4
