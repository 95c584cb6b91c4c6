"""Seeded random arguments for `attnc.attention`. The tests and every command get theirs here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from attnc import quantize
from attnc.kernels.formats import KV_FORMATS

from . import storage
from .arrays import NUMPY, Arrays
from .latent import has_fp8_mmas, mla_reference
from .lists import is_listed, random_lists
from .programs import ProgramTwins
from .reference import Expected, reference
from .variants import MASKS, SCORES, Extents, Twins

# What Q is multiplied by, and how far the scores rise from a sequence's first key to its last.
SPREADS = {"normal": (1, 0), "sharp": (4, 0), "drifting": (3, 60)}
FP8_SCALES = (0.02, 0.07)
LARGEST_UNDER_FP8_SCALES = 8.0
BY_KEY = ("k", "v", "k_block_scale", "v_block_scale")
SCALES = ("q_scale", "k_scale", "v_scale", "out_scale")

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Scenario:
    q_lens: Sequence[int]
    kv_lens: Sequence[int]
    heads: int = 2
    kv_heads: int = 1
    depth: int = 64
    v_depth: int | None = None
    dtype: str = "bf16"
    mask: str | None = None  # a key of MASKS
    score: str | None = None  # a key of SCORES
    program: str | None = None  # a key of PROGRAMS
    sinks: bool = False
    ragged: bool = False  # otherwise unequal lengths are padded
    ragged_keys: bool | None = None  # by default, unpaged keys are stored as the queries are
    page_size: int | None = None
    fp8_scales: str | None = None  # "tensor", "head" or "sequence", for a quantized cache and an e4m3 q
    kv_format: str | None = None  # a key of KV_FORMATS. With scales and no format, the cache is e4m3
    fp8_mma: bool = False
    out_dtype: str | None = None
    q_offset: int | Sequence[int] | None = None
    kv_offset: int | Sequence[int] | None = None
    dropout_p: float | None = None
    block_size: tuple[int, int] | None = None  # of `key_blocks`
    listed: int = 4  # entries in each list
    list_heads: int = 1
    spread: str = "normal"  # a key of SPREADS
    traps: bool = True  # NaN and junk page ids wherever a right kernel does not look
    seed: int = 0

    def arguments(self, arrays: Arrays = NUMPY) -> Arguments:
        """Return `arrays`' kind of arrays, and Twins for the functions."""
        random = np.random.default_rng(self.seed)
        q_lens, kv_lens = np.array(self.q_lens, np.int32), np.array(self.kv_lens, np.int32)
        stale = np.nan if self.traps else 0.0

        q = arrays.normal(random, int(q_lens.sum()), self.heads, self.depth)
        queries, small = self._store_queries(q_lens)
        keys, of_keys = self._store_keys(kv_lens, random)
        small |= of_keys

        k = arrays.normal(random, int(kv_lens.sum()), self.kv_heads, self.depth)
        self._spread(q, k, kv_lens, arrays)
        unlisted = self._list_blocks(q_lens, kv_lens, small, random)
        cache = self.kv_format or ("e4m3" if self.fp8_scales or self.dtype == "e4m3" else None)
        arguments = self._typed(
            "k", keys.holding(_without(k, unlisted, arrays), arrays, stale), cache, random, arrays
        )
        del k  # it may be gigabytes
        v = arrays.normal(random, int(kv_lens.sum()), self.kv_heads, self.v_depth or self.depth)
        arguments |= self._typed(
            "v", keys.holding(_without(v, unlisted, arrays), arrays, stale), cache, random, arrays
        )
        form = "e4m3" if self.dtype == "e4m3" else None
        arguments |= self._typed("q", queries.holding(q, arrays, stale), form, random, arrays)
        arguments |= {"cache": self.kv_format} if self.kv_format else {}
        arguments |= {"fp8_mma": True} if self.fp8_mma else {}
        if self.out_dtype == "e4m3":
            small["out_scale"] = self._scales(self.heads, random)

        for name in ("q_offset", "kv_offset"):
            if (offset := getattr(self, name)) is not None:
                small[name] = offset if isinstance(offset, int) else np.array(offset, np.int32)
        at = Extents(q_lens, kv_lens, self.heads, random, small.get("q_offset"), small.get("kv_offset"))
        if self.sinks:
            # Near the log of the denominator, a sink that is dropped or counted twice shows.
            small["sinks"] = at.normal(self.heads) + np.float32(np.log(at.keys) - 1)
        if self.dropout_p:
            seed = np.random.default_rng(self.seed).integers(-(2**63), 2**63, 2)
            small |= {"dropout_p": self.dropout_p, "dropout_seed": seed}
        arguments |= placed(small, arrays.put)
        if self.out_dtype:
            arguments["out_dtype"] = self.out_dtype
        if self.mask:
            arguments["mask"] = MASKS[self.mask](at)
        if self.score:
            arguments["score"] = SCORES[self.score](at)
        if self.program:
            depths = self.depth, self.v_depth or self.depth
            arguments["program"] = ProgramTwins.drawn(self.program, self.heads, *depths, random)
        return arguments

    def _store_queries(self, lengths: np.ndarray) -> tuple[storage.Storage, Arguments]:
        if self.ragged:
            return storage.ragged(lengths), {"cu_seqlens_q": storage.offsets(lengths)}
        return storage.dense(lengths, self.traps), {"q_lens": lengths} if np.ptp(lengths) else {}

    def _store_keys(
        self, lengths: np.ndarray, random: np.random.Generator
    ) -> tuple[storage.Storage, Arguments]:
        if self.page_size:
            pages = storage.paged(lengths, self.page_size, random, self.traps)
            return pages, {"page_table": pages.page_table, "kv_lens": lengths}
        if self.ragged if self.ragged_keys is None else self.ragged_keys:
            return storage.ragged(lengths), {"cu_seqlens_k": storage.offsets(lengths)}
        return storage.dense(lengths, self.traps), {"kv_lens": lengths} if np.ptp(lengths) else {}

    def _list_blocks(
        self, q_lens: np.ndarray, kv_lens: np.ndarray, small: Arguments, random: np.random.Generator
    ) -> np.ndarray | None:
        """Add any lists to `small`. With traps, return which of the batch's keys none names."""
        if self.block_size is None:
            return None
        (queries, keys), tokens = self.block_size, q_lens.max() + storage.PADDING_TOKENS * self.traps
        shape = len(q_lens), self.list_heads, -(-int(tokens) // queries), self.listed
        lists = random_lists(random, shape, -(-kv_lens // keys), self.traps)
        small |= {"key_blocks": lists, "block_size": self.block_size}
        listed = [is_listed(own, keys, length) for own, length in zip(lists, kv_lens, strict=True)]
        return ~np.concatenate(listed) if self.traps else None

    def _spread(self, q: Any, k: Any, kv_lens: np.ndarray, arrays: Arrays) -> None:
        """The last column makes the drift, in values that BF16 holds, so that no wider type rounds them."""
        gain, rise = SPREADS[self.spread]
        q *= gain
        if rise:
            sequence, place = storage.positions(kv_lens)
            progress = place / np.maximum(kv_lens[sequence] - 1, 1) - 0.5
            q[..., -1] = size = round((rise * self.depth**0.5) ** 0.5)
            keys = rise * self.depth**0.5 / size * progress[:, None]
            k[..., -1] = arrays.put(NUMPY.cast(keys, "bf16").astype(np.float32))

    def _scales(self, heads: int, random: np.random.Generator) -> Any:
        by_head = self.fp8_scales in ("head", "sequence")
        scales = random.uniform(*FP8_SCALES, heads if by_head else 1).astype(np.float32)
        return scales if by_head else float(scales[0])

    def _typed(
        self, name: str, values: Any, form: str | None, random: np.random.Generator, arrays: Arrays
    ) -> Arguments:
        if form is None:
            return {name: arrays.cast(values, self.dtype)}
        scales = np.array(self._scales(values.shape[-2], random), np.float32)
        if self.spread != "normal":
            largest = np.nanmax(abs(arrays.get(values)), initial=LARGEST_UNDER_FP8_SCALES)
            scales *= np.float32(largest / LARGEST_UNDER_FP8_SCALES)
        if (block := KV_FORMATS[form].block) and self.traps:  # so that taking a neighbour's scale shows
            sizes = random.uniform(0.4, 1.4, (*values.shape[:-1], values.shape[-1] // block))
            values = values * arrays.put(sizes.astype(np.float32).repeat(block, -1))
        given = {name: values, f"{name}_scale": arrays.put(scales) if scales.ndim else float(scales)}
        typed = quantize(form, **given)
        del typed["cache"]
        if self.fp8_scales == "sequence":  # each then reads the same codes as other values
            heads = self.kv_heads if self.seed % 2 else len(scales)
            factors = random.uniform(0.5, 1.2, (len(self.q_lens), heads)).astype(np.float32)
            typed[f"{name}_scale"] = arrays.put(factors * scales[:heads])
        return typed


def _without(tokens: Any, unlisted: np.ndarray | None, arrays: Arrays) -> Any:
    if unlisted is not None:
        tokens[arrays.put(unlisted)] = np.nan
    return tokens


def placed(arguments: Arguments, put: Callable[[np.ndarray], Any]) -> Arguments:
    """Return the arguments for attnc, with `put` applied to each array."""

    def place(value: Any) -> Any:
        if isinstance(value, Twins | ProgramTwins):
            return value.build(put)
        if isinstance(value, tuple):
            return tuple(map(place, value))
        return put(value) if isinstance(value, np.ndarray) else value

    return {name: place(value) for name, value in arguments.items()}


def first_sequence(arguments: Arguments) -> Arguments:
    """Return the arguments of a batch that has only sequence 0."""
    kept = dict.fromkeys(("q_lens", "kv_lens", "page_table", "key_blocks", "q_offset", "kv_offset"), 1)
    kept |= dict.fromkeys(by_query := ("q", "indices", "extra_indices"), 1)
    if "page_table" not in arguments:
        kept |= dict.fromkeys(BY_KEY, 1)
    kept |= {name: 1 for name in SCALES if getattr(arguments.get(name), "ndim", 0) == 2}
    for offsets, names in (("cu_seqlens_q", by_query), ("cu_seqlens_k", BY_KEY)):
        if offsets in arguments:
            kept |= {offsets: 2, **dict.fromkeys(names, int(arguments[offsets][1]))}
    arrays = (name for name in kept if getattr(arguments.get(name), "ndim", 0))
    first = arguments | {name: arguments[name][: kept[name]] for name in arrays}
    lists = first.get("key_blocks")
    return first | {"key_blocks": tuple(each[:1] for each in lists)} if isinstance(lists, tuple) else first


def expected_for(arguments: Arguments, target: str = "", **options: Any) -> Expected:
    """Return the reference's result. Arguments that must not change a result are dropped.

    `target` matters only to MLA, where it decides whether the MMAs are FP8.
    """
    plain: Arguments = {
        name: value.plain if isinstance(value, Twins | ProgramTwins) else value
        for name, value in arguments.items()
        if name not in ("num_splits", "batch_invariant", "out", "out_dtype", "workspace")
    }
    if "kv_cache" in plain:
        return mla_reference(**plain, **options, fp8_mmas=has_fp8_mmas(plain["cache"], target))
    return reference(**plain, **options)
