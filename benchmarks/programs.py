"""Time the programs in examples/ against plain attention, on the shape of the benchmark's P3. It needs a GPU.

python benchmarks/programs.py

Each result is first compared with the same mathematics made from PyTorch's operations and plain attention.
"""

from __future__ import annotations

import runpy
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import torch

import attnc
from attnc.commands.bench.timing import Graph, time_in_turns

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
BATCH, TOKENS, Q_HEADS, KV_HEADS, DEPTH = 4, 8192, 32, 8, 128
HALF, ROUNDS = DEPTH // 2, 4

attention = partial(attnc.attention, mask=attnc.masks.causal(), scale=DEPTH**-0.5)


def fused(file: str, function: str, *arrays: Any, **tables: Any) -> Any:
    program = runpy.run_path(str(EXAMPLES / f"{file}.py"))[function]
    results = partial(attention, *arrays, program=program, tables=tables)
    return lambda: out[0] if isinstance(out := results(), tuple) else out


def rotated(q: Any, cos: Any, sin: Any) -> Any:
    first, second = torch.nn.functional.rms_norm(q.float(), [DEPTH], eps=1e-6).chunk(2, -1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(q.dtype)


def main() -> None:
    q, gates, k, v = (
        torch.randn(BATCH, TOKENS, heads, DEPTH, dtype=torch.bfloat16, device="cuda")
        for heads in (Q_HEADS, Q_HEADS, KV_HEADS, KV_HEADS)
    )
    angles, strength = 6 * torch.rand(TOKENS, HALF, device="cuda"), torch.rand(Q_HEADS, device="cuda")
    turn, plain = {"cos": angles.cos(), "sin": angles.sin()}, attention(q, k, v)
    first, second = (attention(*pair, v).float() for pair in zip(q.chunk(2, -1), k.chunk(2, -1)))
    contenders = {
        "plain": (partial(attention, q, k, v), plain),
        "rotated": (
            fused("rotated_queries", "rotated_attention", q, k, v, **turn),
            attention(rotated(q, **turn), k, v),
        ),
        "gated": (fused("gated_attention", "gated_attention", q, k, v, gates=gates), plain * gates.sigmoid()),
        "largest score": (fused("largest_score", "attention_and_largest", q, k, v), plain),
        "differential": (
            fused("differential_attention", "differential_attention", q, k, v, strength=strength),
            first - strength[:, None] * second,
        ),
    }
    graphs = {name: Graph(call) for name, (call, _) in contenders.items()}
    seconds = {name: statistics.median(each) for name, each in time_in_turns(graphs, ROUNDS).items()}
    print(torch.cuda.get_device_name())
    for name, (_, right) in contenders.items():
        error = float((graphs[name].result().float() - right).norm() / right.float().norm())
        speed = seconds["plain"] / seconds[name]
        print(
            f"{name:14} {seconds[name] * 1e6:6.0f} us, {speed:.3f} of plain's speed, differs by {error:.1e}"
        )


if __name__ == "__main__":
    main()
