"""Addresses and updates FlashAttention's caches, with no wait for the host."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import Tensor

from .._spec import DEPTH_MULTIPLE
from ..errors import ArgumentError
from ._append import append
from ._conventions import check_rank, in_terms_of
from ._operators import check_tensors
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


def check_new_tokens(arrays: dict[str, Any], lengths: Any, rotation: tuple[Any, Any, bool]) -> None:
    for name, value in (("k", arrays["new_k"]), ("v", arrays["new_v"]), ("cache_seqlens", lengths)):
        if value is None:
            raise ArgumentError(f"{name} is None; appending takes k, v and cache_seqlens together")
    for name, new, cache in (("k", "new_k", "k_cache"), ("v", "new_v", "v_cache")):
        if getattr(arrays[new], "dtype", None) != arrays[cache].dtype:
            check_tensors(**{name: arrays[new]})
            raise ArgumentError(f"{name} is {_shown(arrays[new])}; convert it to {arrays[cache].dtype}")
    if rotation[0] is not None or rotation[1] is not None:
        check_tensors(rotary_cos=rotation[0], rotary_sin=rotation[1])


def append_after(
    lengths: Tensor | None,
    pages: Tensor | None,
    arrays: dict[str, Any],
    rotation: tuple[Any, Any, bool],
    queries_stay: bool,
    table: str,
) -> Tensor:
    """Write the new keys and values after each sequence's `lengths`, and return q, rotated if they are.

    `arrays` has those five, under the names of `attnc.append`. `table` is the drop-in's name for `pages`.
    """
    check_new_tokens(arrays, lengths, rotation)
    q, (cos, sin, interleaved) = arrays.pop("q"), rotation
    arrays["cache_lens"] = lengths
    if pages is not None:
        arrays["page_table"] = pages
    if cos is not None:
        arrays.update(q=q, cos=cos, sin=sin)
    names = {"cache_lens": "cache_seqlens", "page_table": table}
    rotated = in_terms_of(names, append, arrays, interleaved, queries_stay)
    return q if rotated is None else rotated


def visible(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, pages: Any, lengths: Any, padding: Tensor | None
) -> tuple[Tensor, Tensor, Any, Any]:
    """Return the caches, table and lengths without the rows past the batch, or any left padding."""
    if pages is None and k_cache.shape[0] > q.shape[0]:
        k_cache, v_cache = k_cache[: q.shape[0]], v_cache[: q.shape[0]]
    if padding is None:
        return k_cache, v_cache, pages, lengths
    return _past_padding(k_cache, v_cache, pages, lengths, padding)


def _past_padding(
    k_cache: Tensor, v_cache: Tensor, pages: Tensor | None, lengths: Tensor | None, padding: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the caches as pages of one token, with a table and lengths that leave the left padding out.

    A mask would not do: the padding may hold NaN, and a weight of 0 times NaN is NaN.
    """
    capacity, page_size = _capacity(k_cache, pages), k_cache.shape[1]
    if lengths is not None and checks_contents(padding):
        check_range("cache_seqlens", "a sequence's length", lengths, capacity + 1)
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


def _capacity(cache: Tensor, pages: Tensor | None) -> Any:
    return cache.shape[1] * (1 if pages is None else pages.shape[1])


def checks_contents(like: Tensor) -> bool:
    """Follow the kernels' rule: always on the host, and on a GPU only under ATTNC_CHECK."""
    if torch.compiler.is_compiling() or type(like) is not Tensor:
        return False
    if not like.is_cuda:
        return bool(like.is_cpu)
    return (
        os.environ.get("ATTNC_CHECK", "0") not in ("0", "") and not torch.cuda.is_current_stream_capturing()
    )


def check_range(name: str, what: str, indices: Tensor, count: int) -> None:
    outside = indices[(indices < 0) | (indices >= count)]
    if outside.numel():
        raise ArgumentError(
            f"{name} makes {what} {int(outside[0])}, which is not from 0 to {count - 1}; "
            "correct it or enlarge the array"
        )


def _shown(tensor: Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)} on {tensor.device}"
