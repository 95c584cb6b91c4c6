"""Time attention-gym's masks and score functions beside compiled FlexAttention. Needs a GPU, and `attn_gym`.

python benchmarks/attention_gym.py [NAME ...]

Calls are timed with their host's work. Each result is first compared with FlexAttention's.
"""

from __future__ import annotations

import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from attn_gym import masks, mods
from attn_gym.masks import vsa
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import attnc
import attnc.torch
from attnc.commands.bench.timing import Eager, time_in_turns

TOKENS, HEADS, DEPTH, SIDE = 16384, 16, 128, 128
BLOCKS = TOKENS // 128
LARGEST_ERROR = 2**-7  # both sides round their weights and results to BF16

normal, put = partial(torch.randn, device="cuda"), partial(torch.tensor, device="cuda")


def integers(end: int, *shape: int) -> torch.Tensor:
    return torch.randint(end, shape, dtype=torch.int32, device="cuda")


def for_all_heads(table: torch.Tensor) -> torch.Tensor:
    return table.repeat(1, HEADS, 1, 1)


def offsets() -> torch.Tensor:
    return put([0, 1500, 2100, 5000, 5700, 9000, 11111, 14000, TOKENS])


def tree() -> torch.Tensor:
    """Whether each node of a binary tree descends from another."""
    node, ancestors = torch.arange(TOKENS, device="cuda"), torch.eye(TOKENS, dtype=torch.bool, device="cuda")
    above = node
    for _ in range(TOKENS.bit_length()):
        above = (above - 1).clamp(min=0) // 2
        ancestors[node, above] = True
    return ancestors


MASKS: dict[str, Callable[[], Any]] = {
    "causal": lambda: masks.causal_mask,
    "window": lambda: masks.generate_sliding_window(1024),
    "dilated": lambda: masks.generate_dilated_sliding_window(1024, 4),
    "global": lambda: masks.generate_global_sliding_window(512, torch.arange(TOKENS, device="cuda") < 64),
    "prefix": lambda: masks.generate_prefix_lm_mask(2000),
    "documents": lambda: masks.generate_doc_mask_mod(masks.causal_mask, offsets()),
    "packed": lambda: masks.generate_packed_causal_doc_mask_mod(offsets()),
    "shared-prefix": lambda: masks.generate_shared_prefix_mask_mod(offsets(), put([0, 0, 0, 3, 3, 3, 6, 6])),
    "batchify": lambda: masks.batchify_mask_mod(masks.causal_mask, 2048),
    "diffusion": lambda: masks.generate_block_diffusion_mask(TOKENS // 2, 32),
    "flamingo": lambda: masks.generate_vision_cross_attention_mask_mod(offsets().unfold(0, 2, 1), 2048),
    "jetspec-tree": lambda: masks.generate_jetspec_tree_causal_mask_mod(4096, tree()),
    "jetspec-training": lambda: masks.generate_jetspec_training_mask_mod(4096, 16),
    "natten": lambda: masks.generate_natten(SIDE, SIDE, 13, 13),
    "natten-tiled": lambda: masks.generate_tiled_natten(SIDE, SIDE, 13, 13, 8, 8),
    "natten-morton": lambda: masks.generate_morton_natten(SIDE, SIDE, 13, 13),
    "sta-2d": lambda: masks.generate_sta_mask_mod_2d((SIDE, SIDE), (48, 48), (16, 16)),
    "sta-3d": lambda: masks.generate_sta_mask_mod_3d((16, 32, 32), (12, 24, 24), (4, 8, 8)),
    "svg-spatial": lambda: masks.generate_spatial_head_mask_mod(256, 12, 1344),
    "svg-temporal": lambda: masks.generate_temporal_head_mask_mod(256, 12, 1344),
    "vsa-map": lambda: vsa.generate_vsa_block_map_mask_mod(
        for_all_heads(integers(10, BLOCKS, BLOCKS) == 0), 128
    ),
    "vsa-padding": lambda: vsa.generate_vsa_padding_mask_mod(96 + integers(33, BLOCKS), 128),
}
SCORES: dict[str, Callable[[], Any]] = {
    "alibi": lambda: mods.generate_alibi_bias(HEADS),
    "softcap": lambda: mods.generate_tanh_softcap(30),
    "softcap-approx": lambda: mods.generate_tanh_softcap(30, approx=True),
    "activation": mods.generate_activation_score_mod,
    "sandwich": lambda: mods.generate_sandwich_bias(HEADS, TOKENS, device="cuda"),
    "graphormer": lambda: mods.generate_graphormer_spatial_bias(
        normal(HEADS, 8), integers(8, 1, TOKENS, TOKENS)
    ),
}


def contenders(name: str) -> dict[str, Eager]:
    torch.manual_seed(0)
    torch.compiler.reset()
    arrays = [normal(1, HEADS, TOKENS, DEPTH, dtype=torch.bfloat16) for _ in "qkv"]
    direct = partial(attnc.attention, *(each.transpose(1, 2) for each in arrays))
    if name in SCORES:
        score = SCORES[name]()
        options, direct = {"score_mod": score}, partial(direct, score=score)
    else:
        mask = MASKS[name]()
        options = {"block_mask": create_block_mask(mask, 1, None, TOKENS, TOKENS)}
        direct = partial(direct, mask=mask, tile_map=direct(mask=mask, return_tile_map=True)[1])
    return {
        "Flex": Eager(partial(torch.compile(flex_attention, dynamic=False), *arrays, **options)),
        "flex_attention": Eager(partial(attnc.torch.flex_attention, *arrays, **options)),
        "attention": Eager(lambda: direct().transpose(1, 2)),
    }


def race(name: str, calls: dict[str, Eager]) -> None:
    theirs = calls["Flex"].result().float()
    error = float(
        torch.stack([(each.result() - theirs).norm() for each in calls.values()]).max() / theirs.norm()
    )
    if not error < LARGEST_ERROR:
        sys.exit(f"{name}: a result differs from FlexAttention's by {error:.0e} of its norm")
    flex, drop_in, direct = map(statistics.median, time_in_turns(calls, rounds=1).values())
    speeds = f"flex_attention {flex / drop_in:.2f}, attention {flex / direct:.2f}"
    print(f"{name:17} Flex {flex * 1e6:6.0f} µs; {speeds} times as fast; differ by {error:.0e}", flush=True)


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    for name in sys.argv[1:] or MASKS | SCORES:
        race(name, contenders(name))
