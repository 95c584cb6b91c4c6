"""The peers, and which of them meet attnc on each case. Nothing here imports them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

from .cases import Case

OURS = "attnc"


@dataclass(frozen=True)
class Peer:
    title: str
    can_run: Callable[[Case], bool]
    # Unless it is asked for by name, a peer skips cases on which it trails others and costs time to compile.
    may_lead: Callable[[Case], bool] = lambda case: True
    # For a peer that compiles on first use: cases that give the same value share one compilation.
    kernel_of: Callable[[Case], Hashable] | None = None
    packages: tuple[str, ...] = ()  # any of which may provide it


def _is_ordinary(case: Case) -> bool:
    return case.depth <= 256 and not case.kv_format


def _fits_sdpa(case: Case) -> bool:
    """PyTorch's call takes no lengths, and its causal mask starts at the top left."""
    has_its_mask = case.variant == "full" or (case.variant == "causal" and case.is_prefill)
    return _is_ordinary(case) and case.has_equal_lengths and has_its_mask


def _fits_flashinfer(case: Case) -> bool:
    has_its_types = case.kv_format in (None, "e4m3") and not case.fp8_mma
    return case.cache == "bf16" or (case.depth <= 256 and case.variant != "alibi" and has_its_types)


def _flashinfer_module(case: Case) -> Hashable:
    variant = case.variant if case.variant in ("window", "softcap") else None
    return case.depth, case.v_depth, case.kv_format, case.is_decode, variant


PEERS = {
    "fa3": Peer(
        "FA3",
        lambda case: (
            case.cache == "bf16"
            or (case.fp8_mma and case.is_prefill)
            or (_is_ordinary(case) and case.variant != "alibi")
        ),
        packages=("fa3-fwd", "flash-attn-3"),
    ),
    "fa4": Peer("FA4", _is_ordinary, kernel_of=lambda case: case.name, packages=("flash-attn-4",)),
    "cudnn": Peer("cuDNN", _fits_sdpa),
    "flashinfer": Peer(
        "FlashInfer",
        _fits_flashinfer,
        may_lead=lambda case: case.page_size is not None,
        kernel_of=_flashinfer_module,
        packages=("flashinfer-python",),
    ),
    "flashmla": Peer(
        "FlashMLA",
        lambda case: case.q_heads % 64 == 0 if case.listed else case.cache in ("bf16", "fp8_native"),
        packages=("sgl-flash-mla",),
    ),
    "flex": Peer(
        "Flex",
        lambda case: case.is_prefill and case.has_equal_lengths and not case.kv_format,
        may_lead=lambda case: case.has_user_function or case.depth > 256,
        kernel_of=lambda case: case.name,
    ),
    "fa2": Peer("FA2", _fits_sdpa, may_lead=lambda case: False),
}


def _training_peers(case: Case, asked: Sequence[str] | None) -> list[str]:
    """Only these have a backward pass, and only up to depth 256."""
    able = ("fa4",) if case.deterministic else ("fa4", "cudnn", "flex", "fa2") if case.depth <= 256 else ()
    return [name for name in peers_for(replace(case, trains=False), asked) if name in able]


def peers_for(case: Case, asked: Sequence[str] | None) -> list[str]:
    if case.trains:
        return _training_peers(case, asked)
    only = "flashmla" if case.listed else "flex" if case.has_block_mask else None
    return [
        name
        for name, peer in PEERS.items()
        if only in (None, name)
        and peer.can_run(case)
        and (peer.may_lead(case) if asked is None else name in asked)
    ]
