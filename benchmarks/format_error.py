"""Measure each format's error: attnc's result against float64 attention on the unrounded values.

python benchmarks/format_error.py [--model NAME]

It prints rows for docs/precision.md. It needs PyTorch and Transformers, and runs on a GPU if there is one.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import attnc
from attnc.kernels.latent import FORMATS, FORMATS_OF_512

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEYS, QUERIES, LAYER_STEP = 512, 16, 3
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WHERE = {} if DEVICE == "cuda" else {"target": "sm_90a"}
# The format, and whether Q and the products are in FP8 too.
ROWS = (("bf16", False), ("e4m3", False), ("e4m3", True), ("e5m2", False), ("nvfp4", False))

Operands = tuple[torch.Tensor, ...]  # [1, tokens, heads, depth], in FP32


def activations(name: str) -> list[Operands]:
    """What some of the model's layers attend with, over the start of the licence's text."""
    found: list[Operands] = []

    def record(module: Any, q: Any, k: Any, v: Any, *arguments: Any, **options: Any) -> Any:
        found.append(tuple(x.transpose(1, 2) for x in (q[:, :, -QUERIES:], k, v)))
        return sdpa_attention_forward(module, q, k, v, *arguments, **options)

    AttentionInterface.register("recorded", record)
    model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="recorded", dtype=torch.float32)
    text = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
    model.base_model(AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :KEYS])
    return found[::LAYER_STEP]


def exact(q: Any, k: Any, v: Any, scale: float) -> Any:
    q, k, v = (x.double().transpose(1, 2) for x in (q, k, v))
    visible = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(q, k, v, visible, scale=scale, enable_gqa=True).transpose(1, 2)


def relative_error(out: Any, right: Any) -> float:
    return float((out.cpu().double() - right).norm() / right.norm())


def error_of(cache: str, fp8_mma: bool, operands: Operands) -> float:
    q, k, v = (x.to(DEVICE) for x in operands)
    arguments = {"q": q.bfloat16(), "k": k.bfloat16(), "v": v.bfloat16()}
    if cache != "bf16":
        arguments |= attnc.quantize(cache, q=q if fp8_mma else None, k=k, v=v)
    out = attnc.attention(**arguments, mask=attnc.masks.causal(), fp8_mma=fp8_mma, num_splits=1, **WHERE)
    return relative_error(out, exact(*operands, q.shape[-1] ** -0.5))


def latent_errors() -> Iterator[tuple[str, int, float]]:
    """Yield each format's name, the bytes of a token and its scales, and the error."""
    for name, form in (FORMATS | FORMATS_OF_512).items():
        if name.endswith("_split"):  # the same values as another's, in another order
            continue
        torch.manual_seed(0)
        q, tokens = torch.randn(1, 1, 16, form.head_dim), torch.randn(KEYS // 64, 64, form.head_dim)
        keys, scale = tokens.reshape(1, KEYS, 1, -1), form.head_dim**-0.5
        in_fp8, placed = form.q_dtype == "e4m3", q.to(DEVICE)
        arguments = {"q": placed.half() if form.q_dtype == "f16" else placed.bfloat16()}
        arguments |= attnc.quantize(name, q=placed if in_fp8 else None, kv_cache=tokens.to(DEVICE))
        table, lengths = torch.arange(KEYS // 64, device=DEVICE)[None], torch.tensor([KEYS], device=DEVICE)
        out = attnc.mla_decode(
            **arguments, page_table=table, kv_lens=lengths, scale=scale, num_splits=1, **WHERE
        )
        size = sum(
            x[0, 0].nbytes for x in map(arguments.get, ("kv_cache", "kv_scale")) if getattr(x, "ndim", 0)
        )
        yield name, size, relative_error(out, exact(q, keys, keys[..., : form.v_head_dim], scale))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    layers = activations(parser.parse_args().model)
    normal = tuple(map(torch.randn_like, layers[0]))
    print("| Format | Normal values | The model: median layer | Worst layer |\n|---|---|---|---|")
    for cache, fp8_mma in ROWS:
        errors = torch.tensor([error_of(cache, fp8_mma, operands) for operands in layers])
        figures = error_of(cache, fp8_mma, normal), float(errors.quantile(0.5)), float(errors.max())
        print(f"| {cache}{', fp8_mma' * fp8_mma} | {' | '.join(f'{x:.1%}' for x in figures)} |", flush=True)
    print("\n| MLA's format | Bytes | Normal values |\n|---|---|---|")
    for name, size, error in latent_errors():
        print(f"| {name} | {size} | {error:.2%} |", flush=True)


if __name__ == "__main__":
    main()
