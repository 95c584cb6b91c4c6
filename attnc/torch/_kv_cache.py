"""Addresses and updates FlashAttention's caches, with PyTorch's own kernels and no wait for the host."""

from __future__ import annotations

import contextlib
import os
from typing import Any

import torch
from torch import Tensor

from .._spec import DEPTH_MULTIPLE
from ..errors import ArgumentError
from ._conventions import check_rank
from ._scalars import integer

_LONGEST = torch.iinfo(torch.int32).max


def check_integers(name: str, tensor: Any, rank: int, q: Tensor) -> None:
    check_rank(rank, "[batch]" if rank == 1 else "[batch, max_pages]", **{name: tensor})
    if (
        tensor.shape[0] != q.shape[0]
        or tensor.dtype not in (torch.int32, torch.int64)
        or tensor.device != q.device
    ):
        raise ArgumentError(
            f"{name} is {_shown(tensor)}; give int32 or int64 on {q.device}, for {q.shape[0]} sequences"
        )


def page_table(q: Tensor, block_table: Tensor | None, cache_batch_idx: Tensor | None) -> Tensor | None:
    if cache_batch_idx is None:
        if block_table is not None:
            check_integers("block_table", block_table, 2, q)
        return block_table
    if block_table is not None:
        raise ArgumentError("block_table and cache_batch_idx were both given; index the table's rows instead")
    if isinstance(cache_batch_idx, Tensor):  # FlashAttention reads the first entries, whatever the shape
        cache_batch_idx = cache_batch_idx.flatten()[: q.shape[0]]
    check_integers("cache_batch_idx", cache_batch_idx, 1, q)
    return cache_batch_idx[:, None]  # each row of the cache is a page


def lengths_of(q: Tensor, cache_seqlens: Any) -> Tensor | None:
    if cache_seqlens is None:
        return None
    if not isinstance(cache_seqlens, Tensor):
        length = integer("cache_seqlens", cache_seqlens)
        if not -_LONGEST <= length <= _LONGEST:
            raise ArgumentError(f"cache_seqlens is {length}; give the number of tokens in the cache")
        return torch.full((q.shape[0],), length, dtype=torch.int32, device=q.device)
    lengths = cache_seqlens.to(q.device).expand(q.shape[0]) if cache_seqlens.ndim == 0 else cache_seqlens
    check_integers("cache_seqlens", lengths, 1, q)
    return lengths


def check_caches(q: Tensor, k_cache: Tensor, v_cache: Tensor, pages: Tensor | None) -> None:
    if k_cache.shape[:3] != v_cache.shape[:3] or (pages is None and k_cache.shape[0] < q.shape[0]):
        raise ArgumentError(
            f"k_cache is {_shown(k_cache)} and v_cache is {_shown(v_cache)}; give them the same tokens and "
            f"heads, and without a block_table or cache_batch_idx, a row for each of {q.shape[0]} sequences"
        )


def counting_from(starts: Tensor, count: int) -> Tensor:
    return starts[:, None] if count == 1 else starts[:, None] + torch.arange(count, device=starts.device)


def new_positions(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Any, v: Any, lengths: Tensor | None, pages: Tensor | None
) -> Tensor:
    """Return each new token's place in its sequence, having checked that both caches can take it."""
    if k is None or v is None or lengths is None:
        missing = "k" if k is None else "v" if v is None else "cache_seqlens"
        raise ArgumentError(f"{missing} is None; appending takes k, v and cache_seqlens together")
    check_rank(4, "[batch, new tokens, heads, depth]", k=k, v=v)
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        shape = (q.shape[0], k.shape[1], *cache.shape[2:])
        if new.shape != shape or new.dtype != cache.dtype or not new.device == cache.device == q.device:
            raise ArgumentError(
                f"{name} is {_shown(new)} and {name}_cache is {_shown(cache)}; "
                f"give {name} as {cache.dtype}{list(shape)}, with both on {q.device}"
            )
    positions = counting_from(lengths, k.shape[1])
    if _checks_contents(q):
        _check_range("cache_seqlens", "a new token's position", positions, _capacity(k_cache, pages))
        if pages is not None:
            used = pages.gather(1, positions.long() // k_cache.shape[1])
            _check_range("block_table or cache_batch_idx", "a new token's page", used, k_cache.shape[0])
    return positions


def write(
    k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Any, positions: Tensor, pages: Tensor | None
) -> None:
    if pages is None:
        rows, slots = torch.arange(k.shape[0], device=k.device)[:, None], positions
    else:
        page_size = k_cache.shape[1]
        rows, slots = pages.gather(1, positions.long() // page_size), positions % page_size
    # FlashAttention writes to a cache that was made in inference mode, from outside that mode too.
    is_frozen = not torch.compiler.is_compiling() and (k_cache.is_inference() or v_cache.is_inference())
    with torch.inference_mode() if is_frozen else contextlib.nullcontext():
        k_cache[rows, slots] = k
        v_cache[rows, slots] = v


def past_padding(
    k_cache: Tensor, v_cache: Tensor, pages: Tensor | None, lengths: Tensor | None, padding: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the caches as pages of one token, with a table and lengths that leave the left padding out.

    A mask would not do: the padding may hold NaN, and a weight of 0 times NaN is NaN.
    """
    capacity, page_size = _capacity(k_cache, pages), k_cache.shape[1]
    if lengths is not None and _checks_contents(padding):
        _check_range("cache_seqlens", "a sequence's length", lengths, capacity + 1)
    keys, values, pitch = _single_tokens(k_cache, v_cache)
    padding = padding.clamp(0, capacity)
    places = torch.arange(capacity, dtype=torch.int32, device=padding.device)
    if pages is None:
        pages = torch.arange(padding.shape[0], dtype=torch.int32, device=padding.device)[:, None]
    if pages.shape[1] == 1:
        table = padding[:, None].add(pages, alpha=pitch) + places
    else:
        positions = (padding[:, None] + places).clamp(max=capacity - 1)
        table = pages.gather(1, positions.long() // page_size) * pitch + positions % page_size
    ends = capacity if lengths is None else lengths.clamp(max=capacity)
    return keys, values, table, (ends - padding).clamp(min=0)


def _single_tokens(k_cache: Tensor, v_cache: Tensor) -> tuple[Tensor, Tensor, int]:
    """Return each cache as `[places, 1, heads, depth]`, and how many places apart its rows start."""
    (rows, tokens), (row_stride, token_stride) = k_cache.shape[:2], k_cache.stride()[:2]
    # `flatten` copies a cache with gaps between its rows. Under torch.compile, strides are not ours to keep.
    if (
        torch.compiler.is_compiling()
        or v_cache.stride()[:2] != (row_stride, token_stride)
        or 0 in (rows, tokens, token_stride)
        or row_stride % token_stride
        or k_cache.shape[3] % DEPTH_MULTIPLE  # padding the depth would copy the gaps too
    ):
        return k_cache.flatten(0, 1)[:, None], v_cache.flatten(0, 1)[:, None], tokens
    pitch = row_stride // token_stride
    keys, values = (
        cache.as_strided(((rows - 1) * pitch + tokens, *cache.shape[2:]), cache.stride()[1:])[:, None]
        for cache in (k_cache, v_cache)
    )
    return keys, values, pitch


def rotated(x: Tensor, positions: Tensor, cos: Any, sin: Any, interleaved: bool) -> Tensor:
    """Apply the rotary embedding to the leading columns of `[batch, tokens, heads, depth]`."""
    check_rank(2, "[positions, rotary_dim / 2]", rotary_cos=cos, rotary_sin=sin)
    half = cos.shape[1]
    if cos.shape != sin.shape or 2 * half > x.shape[-1] or not cos.device == sin.device == x.device:
        raise ArgumentError(
            f"rotary_cos is {_shown(cos)} and rotary_sin is {_shown(sin)}; give them one shape, "
            f"with at most {x.shape[-1] // 2} columns, on {x.device}"
        )
    if _checks_contents(x):
        _check_range("cache_seqlens", "a row of rotary_cos", positions, cos.shape[0])
    cos, sin = cos[positions].float()[:, :, None], sin[positions].float()[:, :, None]
    head = x[..., : 2 * half].float()
    first, second = (
        (head[..., 0::2], head[..., 1::2]) if interleaved else (head[..., :half], head[..., half:])
    )
    pairs = torch.stack([first * cos - second * sin, first * sin + second * cos], -1 if interleaved else -2)
    return torch.cat([pairs.flatten(-2).to(x.dtype), x[..., 2 * half :]], -1)


def _capacity(cache: Tensor, pages: Tensor | None) -> Any:
    return cache.shape[1] * (1 if pages is None else pages.shape[1])


def _checks_contents(like: Tensor) -> bool:
    """Follow the kernels' rule: always on the host, and on a GPU only under ATTNC_CHECK."""
    if torch.compiler.is_compiling() or type(like) is not Tensor:
        return False
    if not like.is_cuda:
        return bool(like.is_cpu)
    return (
        os.environ.get("ATTNC_CHECK", "0") not in ("0", "") and not torch.cuda.is_current_stream_capturing()
    )


def _check_range(name: str, what: str, indices: Tensor, count: int) -> None:
    outside = indices[(indices < 0) | (indices >= count)]
    if outside.numel():
        raise ArgumentError(
            f"{name} makes {what} {int(outside[0])}, which is not from 0 to {count - 1}; "
            "correct it or enlarge the array. The cache is unchanged"
        )


def _shown(tensor: Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)} on {tensor.device}"
