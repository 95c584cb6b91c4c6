"""FlashAttention-3's append, where queries or new keys are ragged, or rotate from positions of their own."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _kv_cache
from ._append import append
from ._conventions import check_rank


def append_after(
    lengths: Any,
    pages: Tensor | None,
    arrays: dict[str, Any],
    rotation: tuple[Any, Any, bool],
    queries_stay: bool,
    q_starts: Tensor | None,
    k_starts: Tensor | None,
    angles: Tensor | None,
) -> Tensor:
    """As `_kv_cache.append_after`. `angles` has the row of the rotary tables for each first new token."""
    _kv_cache.check_new_tokens(arrays, lengths, rotation)
    q, (cos, sin, interleaved), size = arrays.pop("q"), rotation, arrays["k_cache"].shape[1]
    if k_starts is not None:
        check_rank(1, "[batch + 1] offsets", cu_seqlens_k_new=k_starts)
        _kv_cache.check_integers("cu_seqlens_k_new[1:]", k_starts[1:], 1, lengths)
    check_rank(4 if k_starts is None else 3, "[total, heads, depth] with cu_seqlens_k_new", k=arrays["new_k"])
    sequence, step, is_real = _places(arrays["new_k"], k_starts)
    position = lengths[sequence] + step
    if pages is None:
        pages = torch.arange(lengths.shape[0], device=lengths.device)[:, None]
    if _kv_cache.checks_contents(q):
        _kv_cache.check_range(
            "cache_seqlens", "a new token's position", position[is_real], pages.shape[1] * size
        )
    page = pages[sequence, (position // size).clamp(0, pages.shape[1] - 1)]
    is_kept = is_real & (position >= 0) & (position < pages.shape[1] * size)
    arrays["slots"] = torch.where(is_kept, page * size + position % size, -1)
    if cos is None:
        append(arrays, interleaved, False)
        return q
    angles = lengths if angles is None else angles
    append({**arrays, "cos": cos, "sin": sin, "positions": angles[sequence] + step}, interleaved, False)

    # The queries have other tokens, so they go with keys of their own, which are all skipped.
    sequence, step, _ = _places(q, q_starts)
    for side in "kv":
        cache = arrays[f"{side}_cache"]
        arrays[f"new_{side}"] = cache.new_zeros(cache.shape[2:]).expand(*q.shape[:-2], -1, -1)
    positions = angles[sequence] + step * (not queries_stay)
    arrays.update(q=q, cos=cos, sin=sin, positions=positions, slots=torch.full_like(positions, -1))
    rotated = append(arrays, interleaved, False)
    assert rotated is not None
    return rotated


def _places(tokens: Tensor, starts: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Return each token's sequence, its number there, and whether it is in one at all."""
    first = torch.arange(tokens.shape[0], device=tokens.device)
    if starts is None:
        sequence, step = torch.meshgrid(
            first, torch.arange(tokens.shape[1], device=first.device), indexing="ij"
        )
        return sequence, step, step >= 0
    sequence = (torch.searchsorted(starts.long(), first, right=True) - 1).clamp(0, starts.shape[0] - 2)
    return sequence, first - starts[sequence], (first >= starts[0]) & (first < starts[-1])
