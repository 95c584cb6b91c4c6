"""Compare vLLM engines on attnc and on their default backend, with random models. Needs a GPU, and vLLM.

python benchmarks/vllm_engine.py [MODEL ...]    # exits with 1 if results differ by more than BF16's error
"""

from __future__ import annotations

import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

VOCABULARY, NEW_TOKENS, TURNS = 32000, 128, 3
MOST_ROW_ERROR, MOST_MEAN_DIFFERENCE = 2**-6, 2**-5
SMALL = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 2, "num_attention_heads": 16}
LARGE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **LARGE}
MODELS = {
    "depth-64": LLAMA | {"num_attention_heads": 32, "num_key_value_heads": 8},
    "depth-128": LLAMA | {"num_attention_heads": 16, "num_key_value_heads": 4},
    "sinks": SMALL
    | {"model_type": "granite", "architectures": ["GraniteForCausalLM"], "num_key_value_heads": 2}
    | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 128}
    | {"attention_multiplier": 0.125},
    "mla": SMALL
    | {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"], "num_key_value_heads": 16}
    | {"first_k_dense_replace": 2, "q_lora_rank": 512, "num_nextn_predict_layers": 0},
}
TIMED = ("depth-64", "depth-128")
FOR_TIMING = {
    "kv_cache_memory_bytes": 9 << 30,
    "max_num_batched_tokens": 8192,
    "enable_prefix_caching": False,
}
# With one size of page, both engines find the same prefixes, and so compute the same rows.
FOR_CHECKING = {"kv_cache_memory_bytes": 1 << 28, "max_num_batched_tokens": 1024, "block_size": 64}

llm: Any = None  # each process has one engine


def start(model: str, backend: str | None) -> None:
    global llm
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    DummyModelLoader.load_weights = lambda _, model, config: draw_weights(model)
    with tempfile.TemporaryDirectory() as folder:
        config = MODELS[model] | {"vocab_size": VOCABULARY, "max_position_embeddings": 8192}
        Path(folder, "config.json").write_text(json.dumps(config))
        llm = LLM(
            folder,
            attention_backend=backend,
            dtype="bfloat16",
            load_format="dummy",
            skip_tokenizer_init=True,
            gpu_memory_utilization=0.05,
            max_model_len=4352,
            max_num_seqs=128,
            compilation_config={"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
            **(FOR_TIMING if model in TIMED else FOR_CHECKING),
        )


def draw_weights(model: Any) -> None:
    """vLLM's dummy weights are so small that attention would be uniform."""
    import torch

    for name, weight in model.named_parameters():
        generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
        if "norm" in name:
            weight.data.fill_(1)
        else:
            deviation = weight.shape[-1] ** -0.5 if weight.ndim == 2 and "embed" not in name else 1
            weight.data.normal_(0, deviation, generator=generator)


def prompts(count: int) -> list[dict[str, list[int]]]:
    generator = np.random.default_rng(0)
    lengths = generator.integers(100, 4001, count)
    return [{"prompt_token_ids": generator.integers(VOCABULARY, size=n).tolist()} for n in lengths]


def results() -> tuple[np.ndarray, np.ndarray]:
    """Return the first layer's attention outside graphs, and the log-probabilities of some forced tokens."""
    from vllm import SamplingParams

    rows: list[np.ndarray] = []

    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    first = next(layer for layer in layers if hasattr(layer, "impl"))
    forward = first.forward

    def recording(*arguments: Any, **keywords: Any) -> Any:
        out = forward(*arguments, **keywords)
        rows.append(out.float().flatten(1).cpu().numpy())
        return out

    first.forward = recording  # some models call it without its hooks
    forced = [SamplingParams(max_tokens=32, allowed_token_ids=[10 + n], logprobs=0) for n in range(6)]
    # The second time, a prefix cache has most of each prompt.
    answers = [each.outputs[0] for _ in range(2) for each in llm.generate(prompts(6), forced, use_tqdm=False)]
    del first.forward
    found = [step[token].logprob for each in answers for token, step in zip(each.token_ids, each.logprobs)]
    return np.concatenate(rows), np.array(found)


def tokens_a_second() -> float:
    from vllm import SamplingParams

    batch, began = prompts(128), time.perf_counter()
    llm.generate(batch, SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True), use_tqdm=False)
    return len(batch) * NEW_TOKENS / (time.perf_counter() - began)


def engines(model: str) -> list[Callable[..., Any]]:
    """Return a way to submit work to attnc's engine, and one to the default's."""
    pool = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"), start)
    return [pool((model, backend)).submit for backend in ("ATTNC", None)]


def agree(model: str, both: list[Callable[..., Any]]) -> bool:
    (rows, logs), (their_rows, their_logs) = (each.result() for each in [submit(results) for submit in both])
    error = (np.linalg.norm(rows - their_rows, axis=1) / np.linalg.norm(their_rows, axis=1)).max()
    difference = np.abs(logs - their_logs).mean()
    print(f"{model}: the worst of {len(rows)} rows differs by {error:.2%}, and log-probabilities", end=" ")
    print(f"by {difference:.4f} on average; their deviation is {their_logs.std():.2f}", flush=True)
    return bool(error <= MOST_ROW_ERROR and difference <= MOST_MEAN_DIFFERENCE)


def race(model: str, both: list[Callable[..., Any]]) -> None:
    turns = [[submit(tokens_a_second).result() for submit in both] for _ in range(TURNS)]
    ours, theirs = map(statistics.median, zip(*turns))
    print(f"{model}: {ours:,.0f} tokens a second to {theirs:,.0f}, ratio {ours / theirs:.3f}", flush=True)


def compare(model: str) -> bool:
    both = engines(model)
    is_right = agree(model, both)
    if model in TIMED:
        race(model, both)
    return is_right


if __name__ == "__main__":
    verdicts = [compare(model) for model in sys.argv[1:] or MODELS]
    sys.exit(0 if all(verdicts) else 1)
