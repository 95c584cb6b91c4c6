"""Measure the error of FP8 products over 131,072 unsplit keys, beside FlashAttention-3's, on Hopper."""

from __future__ import annotations

import math
from typing import Any

import torch

import attnc
from attnc.commands.bench.peers import import_peer

KEYS, DEPTH, KV_HEADS = 2**17, 128, 2


def inputs(has_needle: bool) -> dict[str, Any]:
    """The values have a mean of 3. A needle is one key with most of the weight, and a value of -4."""
    torch.manual_seed(0)
    shapes = (1, 2 * KV_HEADS), (KEYS, KV_HEADS), (KEYS, KV_HEADS)
    q, k, v = (torch.randn(1, *shape, DEPTH, device="cuda") for shape in shapes)
    v += 3
    if has_needle:
        q[:] = query = q[0, 0, 0].clone()
        k[0, 5], v[0, 5] = query * (math.log(KEYS) + 2.7) * DEPTH**0.5 / query.square().sum(), -4
    return attnc.quantize("e4m3", q=q, k=k, v=v)


def main() -> None:
    fa3 = import_peer("flash_attn_interface", "fa3_fwd_interface").flash_attn_func
    for title, has_needle in (("A common mean", False), ("One key holds the answer", True)):
        given = inputs(has_needle)
        scales = {name: float(given[f"{name}_scale"]) for name in "qkv"}
        q, k, v = ((given[name].double() * scales[name]).transpose(1, 2) for name in "qkv")
        weights = torch.softmax(q.reshape(1, KV_HEADS, -1, DEPTH) @ k.mT * DEPTH**-0.5, -1)
        exact = (weights @ v).reshape(given["q"].shape)
        descales = {
            f"{name}_descale": torch.full((1, KV_HEADS), scales[name], device="cuda") for name in "qkv"
        }
        theirs = fa3(*(given[name] for name in "qkv"), num_splits=1, **descales)
        outs = {
            "attnc": attnc.attention(**given, mask=attnc.masks.causal(), fp8_mma=True, num_splits=1),
            "FA3": theirs[0] if isinstance(theirs, tuple) else theirs,
        }
        print(
            f"{title}:",
            ", ".join(f"{name} {(x - exact).norm() / exact.norm():.2%}" for name, x in outs.items()),
        )


if __name__ == "__main__":
    main()
