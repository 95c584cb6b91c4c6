"""The benchmark's cases, each with the floor that it must reach and the target of its tuning."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from ..errors import ArgumentError

HOST = "host"
PEERS = {"cudnn": "cuDNN", "flex": "Flex", "fa2": "FA2", "flashinfer": "FlashInfer"}


@dataclass(frozen=True)
class Goal:
    ratio: float
    of: str  # a peer, a ceiling ("GEMM" or "read"), or the name of another case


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

    @property
    def batch(self) -> int:
        return len(self.kv_lens)

    @property
    def is_decode(self) -> bool:
        return self.q_len == 1

    @property
    def compared_case(self) -> str | None:
        """The case that this one's goals are ratios of. The two are timed in alternation."""
        return next((goal.of for goal in (self.floor, self.target) if goal and goal.of in CASES), None)

    @property
    def cache_bytes(self) -> int:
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


def _all_cases() -> list[Case]:
    p3 = _prefill("P3", (4, 8192), (32, 8), 128, "causal", Goal(0.90, "cudnn"), Goal(1.08, "cudnn"))
    p7 = _prefill("P7", (1, 8192), (64, 64), 192, "causal", Goal(0.85, "cudnn"), Goal(1.05, "cudnn"))
    d1 = _decode("D1", [8192] * 64, (32, 8), 128, Goal(0.90, "read"), Goal(1.00, "cudnn"))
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
    ]


CASES = {case.name: case for case in _all_cases()}


def select(words: Iterable[str]) -> list[str]:
    """Turn names, and the letters P, V and D for whole families, into case names."""
    known = [*CASES, HOST]
    chosen: list[str] = []
    for word in words:
        matches = [name for name in known if word.lower() in (name.lower(), name[0].lower())]
        if not matches:
            raise ArgumentError(f"there is no case {word!r}; use P, V, D or any of {', '.join(known)}")
        chosen += [name for name in matches if name not in chosen]
    return chosen
