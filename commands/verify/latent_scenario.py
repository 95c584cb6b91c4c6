"""Seeded random arguments for `attnc.mla_decode`: a Scenario whose keys are written in a cache format."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from attnc import pack_mla_cache

from .arithmetic import arithmetic_for
from .arrays import NUMPY, Arrays
from .scenario import Arguments, Scenario

SCALE = 192**-0.5  # DeepSeek's, before its correction for long contexts
NAN_BYTE = 0xFF  # in every float type


@dataclass(frozen=True)
class LatentScenario:
    q_lens: Sequence[int]
    kv_lens: Sequence[int]
    heads: int = 16
    cache: str = "bf16"
    page_size: int = 64
    ragged: bool = False  # unequal query lengths need it
    mask: str | None = None
    score: str | None = None
    sinks: bool = False
    q_offset: int | Sequence[int] | None = None
    kv_offset: int | Sequence[int] | None = None
    spread: str = "normal"
    traps: bool = True
    seed: int = 0

    def unpacked(self, arrays: Arrays = NUMPY) -> Arguments:
        """Return the arguments with `q` and `kv_cache` still in FP32, for a test to change."""
        fields = {name: value for name, value in vars(self).items() if name != "cache"}
        arguments = Scenario(**fields, depth=576, v_depth=8, dtype="f32").arguments(arrays)
        del arguments["v"]
        tokens = arguments.pop("k")[:, :, 0]
        if self.traps:  # each token and block has a size of its own, so that taking a neighbour's scale shows
            blocks = np.random.default_rng(self.seed).uniform(0.4, 1.4, (*tokens.shape[:2], 18))
            sizes = blocks.astype(np.float32).repeat(32, -1)
            if self.spread == "drifting":
                sizes[..., -1] = 1
            tokens *= arrays.put(sizes)
        return arguments | {"kv_cache": tokens, "cache": self.cache, "scale": SCALE}

    def arguments(self, arrays: Arrays = NUMPY) -> Arguments:
        return packed(self.unpacked(arrays))


def packed(arguments: Arguments) -> Arguments:
    """Write `q` and `kv_cache` in their format. A token of NaN gets NaN in every value and scale."""
    cache, xp = arguments["cache"], arithmetic_for(arguments["q"]).module
    unused = xp.isnan(arguments["kv_cache"]).all(-1)
    kv_cache, kv_scale = pack_mla_cache(arguments["kv_cache"], cache)
    kv_cache.view(xp.uint8)[unused] = NAN_BYTE
    if getattr(kv_scale, "ndim", 0) == 3:
        kv_scale[unused] = np.nan
    q, q_scale = pack_mla_cache(arguments["q"], cache if cache in ("f16", "fp8_native") else "bf16")
    scales = {"kv_scale": kv_scale, "q_scale": None if q_scale is None else float(q_scale)}
    given = {name: scale for name, scale in scales.items() if scale is not None}
    return arguments | {"q": q, "kv_cache": kv_cache, **given}
