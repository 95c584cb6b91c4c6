"""Seeded random arguments for `attnc.attention`, with NaN wherever a right kernel does not look."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from attnc.dtypes import LONG_NAMES

from .arithmetic import numpy_dtype
from .latent import has_fp8_mmas, mla_reference
from .reference import Expected, reference
from .variants import MASKS, SCORES, Extents, Twins

JUNK_PAGE = 2**31 - 5
PADDING_TOKENS = 3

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
    sinks: bool = False
    ragged: bool = False  # otherwise unequal lengths are padded
    page_size: int | None = None
    fp8_scales: str | None = None  # "tensor" or "head", for an e4m3 cache, and for an e4m3 q
    out_dtype: str | None = None
    seed: int = 0

    def arguments(self) -> Arguments:
        """Return NumPy arrays, and Twins for the functions."""
        random = np.random.default_rng(self.seed)
        q_lens, kv_lens = np.array(self.q_lens, np.int32), np.array(self.kv_lens, np.int32)
        at = Extents(q_lens, kv_lens, self.heads, random)
        arguments: Arguments = {}

        dtype = numpy_dtype(LONG_NAMES[self.dtype])
        q = self._stored([at.normal(n, self.heads, self.depth) for n in q_lens])
        if self.ragged:
            arguments["cu_seqlens_q"] = _offsets(q_lens)
        elif len(set(self.q_lens)) > 1:
            arguments["q_lens"] = q_lens

        if self.page_size:
            arguments["page_table"] = _shuffled_pages(-(-kv_lens // self.page_size), random)
        if self.ragged and not self.page_size:
            arguments["cu_seqlens_k"] = _offsets(kv_lens)
        elif self.page_size or len(set(self.kv_lens)) > 1:
            arguments["kv_lens"] = kv_lens
        for name, depth in (("k", self.depth), ("v", self.v_depth or self.depth)):
            sequences = [at.normal(n, self.kv_heads, depth) for n in kv_lens]
            if self.page_size:
                values = _paged(sequences, arguments["page_table"], self.page_size)
            else:
                values = self._stored(sequences)
            if self.fp8_scales or self.dtype == "e4m3":
                arguments |= self._quantized(name, values, random)
            else:
                arguments[name] = values.astype(dtype)
        arguments |= self._quantized("q", q, random) if self.dtype == "e4m3" else {"q": q.astype(dtype)}
        if self.out_dtype:
            arguments["out_dtype"] = self.out_dtype

        if self.sinks:
            # Near the log of the denominator, a sink that is dropped or counted twice shows.
            arguments["sinks"] = at.normal(self.heads) + np.float32(np.log(at.keys) - 1)
        if self.mask:
            arguments["mask"] = MASKS[self.mask](at)
        if self.score:
            arguments["score"] = SCORES[self.score](at)
        return arguments

    def _quantized(self, name: str, values: np.ndarray, random: np.random.Generator) -> Arguments:
        per_head = self.fp8_scales == "head"
        scales = random.uniform(0.02, 0.07, values.shape[-2] if per_head else 1).astype(np.float32)
        return {
            name: (values / scales[:, None]).astype(numpy_dtype(LONG_NAMES["e4m3"])),
            f"{name}_scale": scales if per_head else float(scales[0]),
        }

    def _stored(self, sequences: list[np.ndarray]) -> np.ndarray:
        if self.ragged:
            return np.concatenate(sequences)
        lengths = {len(sequence) for sequence in sequences}
        tokens = max(lengths) + (PADDING_TOKENS if len(lengths) > 1 else 0)
        padded = np.full((len(sequences), tokens, *sequences[0].shape[1:]), np.nan, np.float32)
        for row, sequence in zip(padded, sequences):
            row[: len(sequence)] = sequence
        return padded


def _offsets(lengths: np.ndarray) -> np.ndarray:
    return np.cumsum([0, *lengths], dtype=np.int32)


def _shuffled_pages(counts: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Leave page 0 unused: it is where a clamped or zeroed id points."""
    table = np.full((len(counts), counts.max() + 2), JUNK_PAGE, np.int32)
    table[:, -1] = -7
    table[np.arange(table.shape[1]) < counts[:, None]] = 1 + random.permutation(counts.sum())
    return table


def _paged(sequences: list[np.ndarray], table: np.ndarray, page_size: int) -> np.ndarray:
    used = sum(-(-len(sequence) // page_size) for sequence in sequences)
    pool = np.full((used + 2, page_size, *sequences[0].shape[1:]), np.nan, np.float32)
    for pages, sequence in zip(table, sequences):
        tokens = np.arange(len(sequence))
        pool[pages[tokens // page_size], tokens % page_size] = sequence
    return pool


def placed(arguments: Arguments, put: Callable[[np.ndarray], Any]) -> Arguments:
    """Return the arguments for attnc, with `put` applied to each array."""

    def place(value: Any) -> Any:
        if isinstance(value, Twins):
            return value.build(put)
        return put(value) if isinstance(value, np.ndarray) else value

    return {name: place(value) for name, value in arguments.items()}


def expected_for(arguments: Arguments, target: str = "", **options: Any) -> Expected:
    """Return the reference's result. Arguments that must not change a result are dropped.

    `target` matters only to MLA, where it decides whether the MMAs are FP8.
    """
    plain: Arguments = {
        name: value.plain if isinstance(value, Twins) else value
        for name, value in arguments.items()
        if name not in ("num_splits", "batch_invariant", "out", "out_dtype", "workspace")
    }
    if "kv_cache" in plain:
        return mla_reference(**plain, **options, fp8_mmas=has_fp8_mmas(plain["cache"], target))
    return reference(**plain, **options)
