"""The benchmark's workloads."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from attnc.errors import ArgumentError
from attnc.kernels.formats import KV_FORMATS

from . import block_masks

HOST = "host"
LATENT_TOKEN_BYTES = {"bf16": 1152, "fp8_native": 576, "fp8_flashmla": 656}
SOFTCAP = 50.0
DOCUMENT_TOKENS = 1500
MOST_DRAFT_TOKENS = 8


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    q_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]
    q_heads: int = 32
    kv_heads: int = 8
    depth: int = 128
    v_depth: int = 128
    variant: str = "causal"  # or "full"; or a user function: "window", "softcap", "alibi" or "documents"
    window: int = 0  # the keys that a query sees under that variant
    trains: bool = False  # it is a forward and a backward pass
    deterministic: bool = False
    spread: str = "normal"  # of the scores, as a Scenario names it
    page_size: int | None = None
    ragged: bool = False
    kv_format: str | None = None
    fp8_mma: bool = False  # Q, K and V are e4m3, and are multiplied so
    cache: str | None = None  # the format of an MLA case's cache
    listed: int = 0  # the keys that `indices` names for each query

    @property
    def batch(self) -> int:
        return len(self.kv_lens)

    @property
    def q_len(self) -> int:
        return max(self.q_lens)

    @property
    def is_decode(self) -> bool:
        return self.q_len <= MOST_DRAFT_TOKENS

    @property
    def is_prefill(self) -> bool:
        return self.q_lens == self.kv_lens

    @property
    def has_equal_lengths(self) -> bool:
        return len(set(zip(self.q_lens, self.kv_lens))) == 1

    @property
    def has_user_function(self) -> bool:
        return self.variant not in ("full", "causal")

    @property
    def has_block_mask(self) -> bool:
        """Both sides are then `flex_attention`, and are timed with their host's work."""
        return self.variant in block_masks.VARIANTS

    @property
    def counts_bytes(self) -> bool:
        """Whether its rate is GB/s of cache read. With many heads, MLA is bound by its FLOPs."""
        return self.is_decode and not (self.cache and self.q_heads > 64)

    def _visible_keys(self) -> Iterable[tuple[np.ndarray, np.ndarray]]:
        """Yield, for each sequence, where each query's keys start and stop."""
        for q_len, kv_len in zip(self.q_lens, self.kv_lens):
            position = np.arange(kv_len - q_len, kv_len)
            starts = {
                "window": np.maximum(position + 1 - self.window, 0),
                "documents": position - position % DOCUMENT_TOKENS,
            }
            stops = np.full(q_len, kv_len) if self.variant == "full" else position + 1
            yield starts.get(self.variant, 0 * position), stops

    @property
    def flops(self) -> int:
        pairs = sum(int((stops - starts).sum()) for starts, stops in self._visible_keys())
        if self.has_block_mask:
            pairs = self.batch * block_masks.visible_pairs(self.variant, self.q_len)
        pairs = sum(self.q_lens) * self.listed or pairs
        # A backward pass has five products, to the forward one's two.
        return (7 if self.trains else 2) * pairs * self.q_heads * (self.depth + self.v_depth)

    @property
    def cache_bytes(self) -> int:
        tokens = sum(int(stops[-1] - starts[0]) for starts, stops in self._visible_keys())
        if self.cache:
            return (sum(self.q_lens) * self.listed or tokens) * LATENT_TOKEN_BYTES[self.cache]
        form, depth = KV_FORMATS.get(self.kv_format or ""), self.depth + self.v_depth
        return (
            tokens
            * self.kv_heads
            * (form.value_bytes(depth) + form.scale_count(depth) if form else 2 * depth)
        )

    def __str__(self) -> str:
        size = f"{self.batch} × {_span(self.kv_lens)}"
        if self.listed:
            keys = f"{self.listed:,} of {_span(self.kv_lens)} keys"
            return f"{self.batch} × {self.q_len:,} tokens, {self.q_heads} heads, {keys}"
        if self.cache:
            return f"{size}, {self.q_heads} heads"
        depth = str(self.depth) if self.depth == self.v_depth else f"{self.depth}/{self.v_depth}"
        return f"{size}, {self.q_heads}/{self.kv_heads} heads of {depth}"


def _span(lengths: Sequence[int]) -> str:
    return "–".join(f"{length:,}" for length in sorted({min(lengths), max(lengths)}))


def _prefill(
    name: str, title: str, lengths: list[int], heads: tuple[int, int] = (32, 8), depth: int = 128
) -> Case:
    return Case(name, title, tuple(lengths), tuple(lengths), *heads, depth, depth)


def _encoder(name: str, title: str, lengths: list[int], heads: int, depth: int) -> Case:
    return replace(_prefill(name, title, lengths, (heads, heads), depth), variant="full")


def _decode(
    name: str, title: str, kv_lens: list[int], heads: tuple[int, int] = (32, 8), depth: int = 128
) -> Case:
    return Case(name, title, (1,) * len(kv_lens), tuple(kv_lens), *heads, depth, depth, "full", page_size=16)


def _latent(name: str, title: str, kv_lens: list[int], heads: int = 128) -> Case:
    return replace(_decode(name, title, kv_lens, (heads, 1), 576), v_depth=512, page_size=64, cache="bf16")


def _unequal(count: int) -> list[int]:
    return [600 + 911 * i % 7000 for i in range(count)]


def _prefill_cases() -> list[Case]:
    p3 = _prefill("P3", "Causal prefill", [8192] * 4)
    packed = [20 + 53 * i % 300 for i in range(256)]
    return [
        _encoder("P1", "No mask, depth 64", [8192] * 4, 32, 64),
        _encoder("P2", "No mask, depth 128", [8192] * 4, 16, 128),
        p3,
        _prefill("P4", "Many short prompts", [1024] * 32),
        _prefill("P5", "Causal prefill, depth 256", [8192] * 2, (16, 8), 256),
        _prefill("P6", "Causal prefill, depth 512", [8192], (32, 4), 512),
        replace(_prefill("P7", "MLA prefill", [8192], (64, 64), 192), v_depth=128),
        replace(p3, name="P8", title="Sharp scores", spread="sharp"),
        replace(p3, name="P9", title="Scores that rise with position", spread="drifting"),
        replace(p3, name="P3-paged", title="Prefill over pages of 16", page_size=16),
        replace(p3, name="P3-ragged", title="Prefill as a ragged batch", ragged=True),
        replace(_encoder("E7", "Packed encoder batch, no mask", packed, 16, 64), ragged=True),
        _encoder("E8", "Vision encoder, no mask", [197] * 256, 12, 64),
        _prefill("E9", "One short prompt", [512]),
        _prefill("O1", "Long prompts of odd sizes", [5000] * 3, (28, 4)),
        _prefill("O2", "Short prompts of odd sizes", [1300] * 21, (40, 8)),
        replace(p3, name="V1", title="Sliding window of 1,024", variant="window", window=1024),
        replace(p3, name="V2", title="Soft cap", variant="softcap"),
        replace(p3, name="V3", title="ALiBi", variant="alibi"),
        replace(p3, name="V4", title="Packed documents of 1,500", variant="documents"),
    ]


def _fp8_cases() -> list[Case]:
    shapes = {case.name: case for case in _prefill_cases()}
    return [
        replace(
            shapes[like], name=name, title=f"{shapes[like].title}, in FP8", kv_format="e4m3", fp8_mma=True
        )
        for name, like in (("F1", "P2"), ("F2", "P3"), ("F3", "P5"))
    ]


def _training_cases(forward: dict[str, Case]) -> list[Case]:
    cases = [
        replace(forward[name], name=f"B{number}", title=f"Training: {forward[name].title}", trains=True)
        for number, name in enumerate(("P1", "P2", "P3", "P4", "P5", "P7", "V2", "V4", "P6"), 1)
    ]
    return [
        *cases,
        replace(cases[2], name="B3-deterministic", title="Training: Deterministic", deterministic=True),
    ]


def _decode_cases() -> list[Case]:
    d1 = _decode("D1", "Paged decode", [8192] * 64)
    e1 = _decode("E1", "Chunks of 1,500 and 512 with 96 decodes", [6000, 2048, *_unequal(96)])
    e2 = _decode("E2", "Decode as a ragged batch", _unequal(96))
    e3 = _decode("E3", "Speculative decode of 4 tokens", _unequal(32), (64, 8))
    e5 = _decode("E5", "Decode under a window of 128", _unequal(96), (64, 8), 64)
    return [
        d1,
        _decode("D2", "Decode of one long sequence", [131072]),
        _decode("D3", "Decode of one short sequence", [4096]),
        _decode("D4", "A few long among many short", [32768] * 4 + [512 + 37 * i for i in range(124)]),
        _decode("D5", "Decode, depth 64", [8192] * 64, (64, 8), 64),
        _decode("D6", "Decode, depth 512", [8192] * 16, (32, 4), 512),
        replace(d1, name="D1-fp8", title="Decode from an FP8 cache", kv_format="e4m3"),
        replace(d1, name="D1-fp8-mma", title="Decode in FP8 MMAs", kv_format="e4m3", fp8_mma=True),
        replace(d1, name="D1-nvfp4", title="Decode from an NVFP4 cache", kv_format="nvfp4_vllm"),
        replace(d1, name="D1-page1", title="Decode over pages of 1", page_size=1),
        replace(e1, q_lens=(1500, 512, *[1] * 96), variant="causal", ragged=True),
        replace(e2, variant="causal", ragged=True),
        replace(e3, q_lens=(4,) * 32, variant="causal"),
        _decode("E4", "Decode of many short sequences", [512] * 256),
        replace(e5, variant="window", window=128),
        _decode("E6", "Decode with one KV head", [2048] * 8, (8, 1)),
        _decode("O3", "Decode of odd sizes", [11111] * 37, (28, 4)),
        _decode("O4", "Long decode of odd sizes", [50001] * 3, (40, 8)),
    ]


def _latent_cases() -> list[Case]:
    m1 = _latent("M1", "MLA decode, few heads", [8192] * 128, heads=16)
    m2 = _latent("M2", "MLA decode", [8192] * 128)
    return [
        m1,
        m2,
        replace(m2, name="M3", title="MLA decode of 2 tokens", q_lens=(2,) * 128, variant="causal"),
        _latent("M4", "MLA decode of one sequence", [32768]),
        replace(m1, name="M1-fp8", title="MLA decode in FP8, few heads", cache="fp8_native"),
        replace(m2, name="M2-fp8", title="MLA decode in FP8", cache="fp8_native"),
        replace(m1, name="M1-656", title="MLA decode from 656-byte tokens", cache="fp8_flashmla"),
        _latent("O5", "MLA decode of odd sizes", [5555] * 75),
        _latent("O6", "MLA decode of unequal lengths", [1000 + 1237 * i % 8000 for i in range(64)]),
    ]


def _sparse_cases() -> list[Case]:
    s1 = replace(_latent("S1", "Top-k decode of 2 tokens", [16384] * 128), cache="fp8_flashmla", listed=2048)
    s2 = replace(s1, name="S2", title="Top-k decode", q_lens=(1,) * 32, kv_lens=(16384,) * 32, q_heads=64)
    s4 = _prefill("S4", "A tenth of the blocks, at random", [16384], (16, 16))
    return [
        replace(s1, q_lens=(2,) * 128),
        s2,
        replace(s2, name="S2-16", title="Top-k decode, few heads", q_heads=16),
        replace(_latent("S3", "Top-k prefill", [32768]), q_lens=(4096,), page_size=1, listed=2048),
        replace(s4, variant="blocks"),
        replace(s4, name="S5", title="Neighbourhoods of 13 × 13", variant="neighbourhood"),
    ]


_FAMILIES = _prefill_cases, _fp8_cases, _decode_cases, _latent_cases, _sparse_cases
CASES = {case.name: case for family in _FAMILIES for case in family()}
CASES |= {case.name: case for case in _training_cases(CASES)}
FAMILIES = ", ".join(sorted({name[0] for name in CASES}))


def select(words: Iterable[str]) -> list[str]:
    """Turn names, and first letters for whole families, into case names."""
    known = [*CASES, HOST]
    chosen: list[str] = []
    for word in words:
        matches = [name for name in known if word.lower() in (name.lower(), name[0].lower())]
        if not matches:
            raise ArgumentError(f"there is no case {word!r}; use any of {FAMILIES}, {', '.join(known)}")
        chosen += [name for name in matches if name not in chosen]
    return chosen
