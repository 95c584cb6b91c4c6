"""Seeded random arguments for `attnc.mla_decode`: a Scenario whose keys are written in a cache format."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from attnc import pack_mla_cache
from attnc.kernels.latent import find_format

from .arithmetic import arithmetic_for
from .arrays import NUMPY, Arrays
from .latent import VALUE_BYTES_FIRST
from .lists import PAST_THE_END
from .scenario import Arguments, Scenario

SCALE = 192**-0.5  # DeepSeek's, before its correction for long contexts
NAN_BYTE = 0xFF  # in every float type
_OWN_FIELDS = ("cache", "indices", "index_lens", "extra_page_size", "quantized_q")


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
    depth: int | None = None  # by default, the format's
    v_depth: int | None = None
    indices: str | None = None  # "slots" or "positions"
    listed: int = 70  # entries in each list
    index_lens: bool = False
    extra_page_size: int | None = None
    quantized_q: bool = False
    spread: str = "normal"
    traps: bool = True
    seed: int = 0

    def unpacked(self, arrays: Arrays = NUMPY) -> Arguments:
        """Return the arguments with `q` and `kv_cache` still in FP32, for a test to change."""
        depth = self.depth or find_format(self.cache).head_dim
        fields = {name: value for name, value in vars(self).items() if name not in _OWN_FIELDS}
        fields |= {"depth": depth, "block_size": self.indices and (1, 1), "v_depth": 8, "dtype": "f32"}
        arguments = Scenario(**fields).arguments(arrays)
        del arguments["v"]
        arguments |= {
            "kv_cache": self._varied(arguments.pop("k"), arrays),
            "cache": self.cache,
            "scale": SCALE,
        }
        if self.v_depth:
            arguments["v_head_dim"] = self.v_depth
        if self.indices:
            arguments |= self._lists(arguments, arrays, "", self.indices)
        if self.extra_page_size:
            fields |= {
                "page_size": self.extra_page_size,
                "listed": self.listed // 2 + 1,
                "seed": self.seed + 1,
            }
            extra = Scenario(**fields).arguments(arrays)
            arguments |= self._lists(extra, arrays, "extra_", "slots")
            arguments["extra_kv_cache"] = self._varied(extra["k"], arrays)
        return arguments

    def _varied(self, keys: Any, arrays: Arrays) -> Any:
        """Each token and block has a size of its own, so that taking a neighbour's scale shows."""
        tokens = keys[:, :, 0]
        if self.traps:
            shape = *tokens.shape[:2], -(-tokens.shape[2] // 32)
            sizes = np.random.default_rng(self.seed).uniform(0.4, 1.4, shape).astype(np.float32)
            sizes = sizes.repeat(32, -1)[..., : tokens.shape[2]]
            if self.spread == "drifting":
                sizes[..., -1] = 1
            tokens *= arrays.put(sizes)
        return tokens

    def _lists(self, arguments: Arguments, arrays: Arrays, pool: str, named: str) -> Arguments:
        """Turn a Scenario's blocks of one key into a list for each query. For slots, its table goes too."""
        lists, _ = arrays.get(arguments.pop("key_blocks"))[:, 0], arguments.pop("block_size")
        if named == "slots":
            table, lengths = (arrays.get(arguments[name]) for name in ("page_table", "kv_lens"))
            size, is_key = (
                (self.extra_page_size if pool else self.page_size) or 1,
                lists < lengths[:, None, None],
            )
            pages = table[np.arange(len(table))[:, None, None], np.where(is_key, lists.clip(0), 0) // size]
            lists = np.where(lists < 0, lists, np.where(is_key, pages * size + lists % size, PAST_THE_END))
            arguments |= {"page_table": None, "kv_lens": None}
        lists = (
            np.concatenate([own[:n] for own, n in zip(lists, self.q_lens)])
            if self.ragged
            else lists[:, : self.q_lens[0]]
        )
        found = {f"{pool}indices": lists.astype(np.int32)}
        if self.index_lens:
            shape = lists.shape[: 1 if pool else -1]
            found[f"{pool}index_lens"] = np.random.default_rng(self.seed).integers(
                -1, lists.shape[-1] + 9, shape, np.int32
            )
        return {name: arrays.put(array) for name, array in found.items()}

    def arguments(self, arrays: Arrays = NUMPY) -> Arguments:
        return packed(self.unpacked(arrays), self.quantized_q)


def _written(tokens: Any, cache: str, one_scale: Any = None) -> tuple[Any, Any]:
    """A token of NaN gets NaN in every value and scale."""
    xp = arithmetic_for(tokens).module
    unused = xp.isnan(tokens).all(-1)
    rows, scale = pack_mla_cache(tokens, cache, kv_scale=one_scale)
    if first := VALUE_BYTES_FIRST.get(cache):
        size, width = rows.shape[1:]
        owners = np.concatenate([np.arange(size).repeat(count) for count in (first, width - first)])
        rows[unused[:, owners.tolist()].reshape(rows.shape)] = NAN_BYTE
    else:
        rows.view(xp.uint8)[unused] = NAN_BYTE
    if getattr(scale, "ndim", 0) == 3:
        scale[unused] = np.nan
    return rows, scale


def packed(arguments: Arguments, quantized_q: bool = False) -> Arguments:
    """Write `q` and the caches in their format."""
    cache = arguments["cache"]
    q, q_scale = pack_mla_cache(arguments["q"], cache if cache in ("f16", "fp8_native") else "bf16")
    written = {"q": q, "q_scale": None if q_scale is None else float(q_scale)}
    if quantized_q:
        q, scales = pack_mla_cache(arguments["q"], cache)
        written = {"q": q, "q_scale": scales[..., 0]}
    written["kv_cache"], written["kv_scale"] = _written(arguments["kv_cache"], cache)
    if "extra_kv_cache" in arguments:
        shared = written["kv_scale"] if find_format(cache).has_one_scale else None
        written["extra_kv_cache"], scale = _written(arguments["extra_kv_cache"], cache, shared)
        written["extra_kv_scale"] = scale if shared is None else None
    return arguments | {name: value for name, value in written.items() if value is not None}
