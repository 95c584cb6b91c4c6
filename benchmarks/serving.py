"""Time what `attnc bench` leaves out of serving. Needs a GPU: `python benchmarks/serving.py [PART ...]`."""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import attnc
import attnc.torch
from attnc.commands.bench.timing import Graph, time_in_turns

PROMPT, STEPS = 1024, 2
ROUNDS = {1: 121, 16: 7}  # by batch. Times that wait for the host are noisy
LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
}


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def race(title: str, calls: dict[str, Callable[[], Any]]) -> None:
    seconds = time_in_turns({name: Graph(call) for name, call in calls.items()}, rounds=2)
    print(
        f"{title}:", ", ".join(f"{name} {statistics.median(x) * 1e6:.1f} µs" for name, x in seconds.items())
    )


def append() -> None:
    for keys in (512, 1024, 4096):
        q, new, angles = normal(1, 1, 32, 128), normal(1, 1, 8, 128), normal(keys, 64)
        lengths = torch.tensor([keys - 1], dtype=torch.int32, device="cuda")
        arrays = q, *normal(2, 1, keys, 8, 128)
        step = partial(attnc.torch.flash_attn_with_kvcache, *arrays, cache_seqlens=lengths, causal=True)
        race(
            f"{keys} keys", {"alone": step, "with append and rotary": partial(step, new, new, angles, angles)}
        )


def tokens() -> None:
    for batch, queries, keys in ((2, 4096, 4096), (64, 1, 4096), (1, 1, 32768)):
        arrays = normal(batch, queries, 32, 128), *normal(2, batch, keys, 8, 128)
        call = partial(attnc.attention, *arrays, mask=attnc.masks.causal())
        race(
            f"{batch} × {queries} over {keys}",
            {"default": call, "tokens": partial(call, batch_invariant="tokens")},
        )


@torch.no_grad()
def generation_seconds(model: Any, batch: int) -> tuple[float, float]:
    """Return those of a prefill and of a decode step. Every second prompt is padded."""

    def clock() -> float:
        torch.cuda.synchronize()
        return time.perf_counter()

    ids = torch.randint(model.config.vocab_size, (batch, PROMPT), device="cuda")
    mask = torch.ones(batch, PROMPT + STEPS, dtype=torch.long, device="cuda")
    mask[1::2, :100] = 0
    start = clock()
    cache = model(ids, attention_mask=mask[:, :PROMPT], logits_to_keep=1).past_key_values
    middle = clock()
    for step in range(1, STEPS + 1):
        model(ids[:, :1], attention_mask=mask[:, : PROMPT + step], past_key_values=cache)
    return middle - start, (clock() - middle) / STEPS


def llama() -> None:
    from transformers import AutoModelForCausalLM, LlamaConfig

    import attnc.transformers  # noqa: F401 (it registers the name)

    build = partial(AutoModelForCausalLM.from_config, dtype=torch.bfloat16)
    with torch.device("cuda"):
        models = {
            name: build(LlamaConfig(**LLAMA_1B), attn_implementation=name).eval()
            for name in ("attnc", "sdpa")
        }
    for batch, count in ROUNDS.items():
        found: dict[str, list[tuple[float, float]]] = {name: [] for name in models}
        for number in range(2 + count):  # the first two compile
            for name in [*models][:: -1 if number % 2 else 1]:
                found[name].append(generation_seconds(models[name], batch))
        for name, rounds in found.items():
            prefill, step = (statistics.median(each) * 1e3 for each in zip(*rounds[2:]))
            print(f"{name} at batch {batch}: prefill {prefill:.2f} ms, decode step {step:.2f} ms")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (append, tokens, llama)}
    for name in sys.argv[1:] or parts:
        parts[name]()
