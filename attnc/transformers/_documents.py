"""Finds the documents of a packed batch, in which several share a row.

Documents are given as ids, `[batch, tokens]`, or as None where no row has more than one.
"""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from ..errors import ArgumentError

# A model passes keywords that it does not know down to its attention, but may keep `position_ids` to itself.
# This one holds them, after the configuration of the part whose tokens they number.
POSITIONS = "attnc_position_ids"
# Its `positions` were just found to start no document. The mask that is being made takes them, so that its
# layers need not wait for the GPU to be told again.
unpacked = threading.local()


def from_positions(positions: Any, padding: Tensor | None, batch: int, tokens: int) -> Tensor | None:
    """Start a document wherever the positions return to their lowest.

    Padding repeats positions too. So beside a padding mask, as in Transformers' FlashAttention, only a single
    row that has no padding counts as packed.
    """
    if tokens == 1 or not _is_per_token(positions, batch, tokens) or (padding is not None and batch > 1):
        return None
    if not is_tracing(positions):  # one copy takes the host less time than the launches below
        on_host = positions.cpu().numpy()
        if (on_host[:, 1:] > on_host[:, :-1]).all():
            return None
    starts = positions == positions.amin(1, keepdim=True)
    if padding is not None:
        starts = starts & padding.all().to(starts.device)
    if not is_tracing(starts) and not starts[:, 1:].any():
        return None
    return starts.cumsum(1, dtype=torch.int32).expand(batch, -1)


def from_numbers(numbers: Any, batch: int, tokens: int) -> Tensor:
    if not _is_per_token(numbers, batch, tokens):
        raise ArgumentError(f"seq_idx must number each token's document; give a [{batch}, {tokens}] tensor")
    return numbers.expand(batch, -1)


def from_offsets(of_queries: Any, of_keys: Any, batch: int, tokens: int) -> Tensor:
    """The offsets count through all the rows."""
    offsets = check_offsets(of_queries, of_keys, batch * tokens)
    places = torch.arange(batch * tokens, dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(offsets, places, right=True, out_int32=True).view(batch, tokens)


def check_offsets(of_queries: Any, of_keys: Any, total: int) -> Tensor:
    offsets = torch.as_tensor(of_keys if of_queries is None else of_queries)
    of_keys = offsets if of_keys is None else torch.as_tensor(of_keys, device=offsets.device)
    problem = (
        "cu_seq_lens_q and cu_seq_lens_k must be equal, and rise from 0 to the number of tokens; "
        "for others, call attnc.torch.flash_attn_varlen_func"
    )
    if offsets.ndim != 1 or len(offsets) < 2 or offsets.shape != of_keys.shape:
        raise ArgumentError(f"{problem} (their shapes are {list(offsets.shape)} and {list(of_keys.shape)})")
    spans = (offsets[0] == 0) & (offsets[-1] == total)
    valid = spans & (offsets.diff() >= 0).all() & (offsets == of_keys).all()
    if is_tracing(valid):
        torch._assert_async(valid, problem)
    elif not valid:
        ends = f"they end at {int(offsets[-1])} and {int(of_keys[-1])}, with {total} tokens"
        raise ArgumentError(f"{problem} ({ends})")
    return offsets


def by_position(ids: Tensor, q_offset: Any, positions: int) -> Tensor:
    """Extend the queries' ids to every position of the sequence. Cached keys belong to the first document."""
    q_offset = q_offset.to(ids.device) if isinstance(q_offset, Tensor) else q_offset
    return ids[:, (torch.arange(positions, device=ids.device) - q_offset).clamp(0, ids.shape[1] - 1)]


def _is_per_token(tensor: Any, batch: int, tokens: int) -> bool:
    if not isinstance(tensor, Tensor) or tensor.ndim != 2:
        return False
    return bool(tensor.shape[1] == tokens and (tensor.shape[0] == 1 or tensor.shape[0] == batch))
