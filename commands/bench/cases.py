"""The benchmark's cases, each with the floor that it must reach and the target of its tuning."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from attnc.errors import ArgumentError

HOST = "host"
PEERS = {"cudnn": "cuDNN", "flex": "Flex", "fa2": "FA2", "flashinfer": "FlashInfer", "flashmla": "FlashMLA"}
BEST_PEER = "best peer"
LATENT_TOKEN_BYTES = {"bf16": 1152, "fp8_native": 576, "fp8_flashmla": 656}


@dataclass(frozen=True)
class Goal:
    ratio: float
    of: str  # a peer, BEST_PEER, a ceiling ("GEMM" or "read"), or the name of another case


@dataclass(frozen=True)
class Case:
    name: str
    q_len: int
    kv_lens: tuple[int, ...]
    q_heads: int
    kv_heads: int
    depth: int
    v_depth: int
    variant: str
    floor: Goal | None
    target: Goal | None
    peers: tuple[str, ...]
    page_size: int | None = None
    ragged: bool = False
    fp8_cache: bool = False
    cache: str | None = None  # the format of an MLA case's cache

    @property
    def batch(self) -> int:
        return len(self.kv_lens)

    @property
    def is_decode(self) -> bool:
        return self.q_len == 1

    @property
    def counts_bytes(self) -> bool:
        """Whether its rate is GB/s of cache read. With many heads, MLA is bound by its FLOPs."""
        return self.is_decode and not (self.cache and self.q_heads > 64)

    @property
    def compared_case(self) -> str | None:
        """The case that this one's goals are ratios of. The two are timed in alternation."""
        return next((goal.of for goal in (self.floor, self.target) if goal and goal.of in CASES), None)

    @property
    def cache_bytes(self) -> int:
        if self.cache:
            return sum(self.kv_lens) * LATENT_TOKEN_BYTES[self.cache]
        return sum(self.kv_lens) * self.kv_heads * (self.depth + self.v_depth) * (1 if self.fp8_cache else 2)

    def __str__(self) -> str:
        shortest, longest = min(self.kv_lens), max(self.kv_lens)
        keys = str(longest) if shortest == longest else f"{shortest}..{longest}"
        depth = str(self.depth) if self.depth == self.v_depth else f"{self.depth}/{self.v_depth}"
        words = [f"{self.batch} x {keys}", f"{self.q_heads}/{self.kv_heads} heads", f"depth {depth}"]
        words += [] if self.is_decode else [self.variant]
        words += [f"pages of {self.page_size}"] if self.page_size else []
        words += ["ragged"] if self.ragged else []
        words += ["FP8 cache"] if self.fp8_cache else []
        words += [f"{self.q_len} query token(s)", f"{self.cache} cache"] if self.cache else []
        return ", ".join(words)


def _prefill(
    name: str,
    size: tuple[int, int],
    heads: tuple[int, int],
    depth: int,
    variant: str,
    floor: Goal,
    target: Goal,
) -> Case:
    batch, tokens = size
    peers = ("cudnn", "flex", "fa2")
    return Case(name, tokens, (tokens,) * batch, *heads, depth, depth, variant, floor, target, peers)


def _decode(
    name: str, kv_lens: list[int], heads: tuple[int, int], depth: int, floor: Goal, target: Goal
) -> Case:
    peers = ("cudnn", "flashinfer")
    return Case(name, 1, tuple(kv_lens), *heads, depth, depth, "full", floor, target, peers, page_size=16)


def _latent(name: str, size: tuple[int, int], heads: int, tokens: int, floor: Goal, target: float) -> Case:
    (batch, keys), variant = size, "causal" if tokens > 1 else "full"
    goals, peers = (floor, Goal(target, BEST_PEER)), ("flashmla", "flashinfer")
    return Case(name, tokens, (keys,) * batch, heads, 1, 576, 512, variant, *goals, peers, 64, cache="bf16")


def _latent_cases() -> list[Case]:
    m1 = _latent("M1", (128, 8192), 16, 1, Goal(0.80, "read"), 1.03)
    m2 = _latent("M2", (128, 8192), 128, 1, Goal(0.65, "GEMM"), 1.03)
    peers = ("flashmla",)
    return [
        m1,
        m2,
        _latent("M3", (128, 8192), 128, 2, Goal(0.65, "GEMM"), 1.05),
        _latent("M4", (1, 32768), 128, 1, Goal(0.75, BEST_PEER), 1.10),
        replace(m1, name="M1-fp8", cache="fp8_native", floor=None, target=Goal(1.7, "M1"), peers=peers),
        replace(m2, name="M2-fp8", cache="fp8_native", floor=None, target=Goal(1.3, "M2"), peers=peers),
        replace(m1, name="M1-656", cache="fp8_flashmla", floor=None, target=None, peers=()),
    ]


def _all_cases() -> list[Case]:
    p3 = _prefill("P3", (4, 8192), (32, 8), 128, "causal", Goal(0.90, "cudnn"), Goal(1.08, "cudnn"))
    p7 = _prefill("P7", (1, 8192), (64, 64), 192, "causal", Goal(0.85, "cudnn"), Goal(1.05, "cudnn"))
    d1 = _decode("D1", [8192] * 64, (32, 8), 128, Goal(0.90, "read"), Goal(1.00, "cudnn"))
    o5 = _latent("O5", (75, 5555), 128, 1, Goal(0.65, "GEMM"), 1.03)
    skewed = [32768] * 4 + [512 + 37 * i for i in range(124)]
    return [
        _prefill("P1", (4, 8192), (32, 32), 64, "full", Goal(0.85, "cudnn"), Goal(1.05, "cudnn")),
        _prefill("P2", (4, 8192), (16, 16), 128, "full", Goal(0.90, "cudnn"), Goal(1.02, "cudnn")),
        p3,
        _prefill("P4", (32, 1024), (32, 8), 128, "causal", Goal(0.85, "cudnn"), Goal(1.10, "cudnn")),
        _prefill("P5", (2, 8192), (16, 8), 256, "causal", Goal(0.85, "cudnn"), Goal(1.03, "cudnn")),
        _prefill("P6", (1, 8192), (32, 4), 512, "causal", Goal(0.55, "GEMM"), Goal(0.80, "GEMM")),
        replace(p7, v_depth=128),
        replace(p3, name="V1", variant="window", floor=Goal(1.1, "flex"), target=Goal(1.5, "flex")),
        replace(p3, name="V2", variant="softcap", floor=Goal(1.5, "flex"), target=Goal(2.3, "flex")),
        replace(p3, name="V3", variant="alibi", floor=Goal(1.1, "flex"), target=Goal(1.4, "flex")),
        replace(p3, name="V4", variant="documents", floor=Goal(1.1, "flex"), target=Goal(1.6, "flex")),
        replace(p3, name="P3-paged", page_size=16, floor=Goal(0.95, "P3"), target=None, peers=()),
        replace(p3, name="P3-ragged", ragged=True, floor=Goal(0.95, "P3"), target=None, peers=()),
        d1,
        _decode("D2", [131072], (32, 8), 128, Goal(0.80, "read"), Goal(1.03, "cudnn")),
        _decode("D3", [4096], (32, 8), 128, Goal(0.80, "cudnn"), Goal(1.15, "cudnn")),
        _decode("D4", skewed, (32, 8), 128, Goal(0.75, "read"), Goal(0.95, "read")),
        _decode("D5", [8192] * 64, (64, 8), 64, Goal(0.85, "read"), Goal(1.00, "cudnn")),
        _decode("D6", [8192] * 16, (32, 4), 512, Goal(0.80, "read"), Goal(0.93, "read")),
        replace(d1, name="D1-fp8", fp8_cache=True, floor=None, target=Goal(1.8, "D1"), peers=("flashinfer",)),
        replace(d1, name="D1-page1", page_size=1, floor=None, target=Goal(0.85, "D1"), peers=("flashinfer",)),
        *_latent_cases(),
        # Off the grid of round numbers, each with the goals of the case that it is nearest to.
        _prefill("O1", (3, 5000), (28, 4), 128, "causal", Goal(0.90, "cudnn"), Goal(1.08, "cudnn")),
        _prefill("O2", (21, 1300), (40, 8), 128, "causal", Goal(0.85, "cudnn"), Goal(1.10, "cudnn")),
        _decode("O3", [11111] * 37, (28, 4), 128, Goal(0.90, "read"), Goal(1.00, "cudnn")),
        _decode("O4", [50001] * 3, (40, 8), 128, Goal(0.80, "read"), Goal(1.03, "cudnn")),
        o5,
        replace(o5, name="O6", kv_lens=tuple(1000 + 1237 * i % 8000 for i in range(64))),
    ]


CASES = {case.name: case for case in _all_cases()}


def select(words: Iterable[str]) -> list[str]:
    """Turn names, and the letters P, V, D, M and O for whole families, into case names."""
    known = [*CASES, HOST]
    chosen: list[str] = []
    for word in words:
        matches = [name for name in known if word.lower() in (name.lower(), name[0].lower())]
        if not matches:
            raise ArgumentError(f"there is no case {word!r}; use P, V, D, M, O or any of {', '.join(known)}")
        chosen += [name for name in matches if name not in chosen]
    return chosen
