"""Time decode from each format of a cache, in the shapes of the benchmark's D1 and M1. Needs a GPU."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import attnc
from attnc.commands.bench.timing import Graph, measure_ceilings, time_in_turns
from attnc.kernels.latent import FORMATS, FORMATS_OF_512

KEYS = 8192
# A title, the arguments that hold the cache and any quantized q, and the call that takes them.
Decode = tuple[str, dict[str, Any], Callable[..., Any]]


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def shuffled_pages(batch: int, size: int) -> dict[str, torch.Tensor]:
    table = torch.randperm(batch * KEYS // size, dtype=torch.int32, device="cuda").view(batch, -1)
    return {"page_table": table, "kv_lens": torch.full((batch,), KEYS, dtype=torch.int32, device="cuda")}


def keys_and_values(batch: int = 64, page_size: int = 16) -> Iterator[Decode]:
    q, (k, v) = normal(batch, 1, 32, 128), normal(2, batch * KEYS // page_size, page_size, 8, 128)
    call = partial(attnc.attention, q=q, **shuffled_pages(batch, page_size))
    yield "bf16", {"k": k, "v": v}, call
    for name in ("e4m3", "e5m2", "nvfp4"):
        yield name, attnc.quantize(name, k=k, v=v), call
    yield "e4m3, fp8_mma", attnc.quantize("e4m3", q=q, k=k, v=v), partial(call, fp8_mma=True)


def latents(batch: int = 128, page_size: int = 64) -> Iterator[Decode]:
    for name, form in (FORMATS | FORMATS_OF_512).items():
        if not name.endswith("_split"):
            q, tokens = (
                normal(batch, 1, 16, form.head_dim),
                normal(batch * KEYS // page_size, page_size, form.head_dim),
            )
            call = partial(attnc.mla_decode, scale=form.head_dim**-0.5, **shuffled_pages(batch, page_size))
            given = attnc.quantize(name, q=q if form.q_dtype == "e4m3" else None, kv_cache=tokens)
            yield f"MLA {name}", given, partial(call, q=q.half() if form.q_dtype == "f16" else q)


def main() -> None:
    ceiling = measure_ceilings(rounds=1)["read"]
    print(f"{torch.cuda.get_device_name()} reads {ceiling:,.0f} GB/s")
    for family in (keys_and_values, latents):
        for title, given, call in family():
            seconds = statistics.median(
                time_in_turns({title: Graph(partial(call, **given))}, rounds=1)[title]
            )
            size = sum(each.nbytes for name, each in given.items() if name != "q" and torch.is_tensor(each))
            print(
                f"{title}: {seconds * 1e6:.0f} µs, {size / seconds / 1e9 / ceiling:.2f} of that", flush=True
            )


if __name__ == "__main__":
    main()
