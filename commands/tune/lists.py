"""Lists for a spec that walks some. Each names all its sequence's keys, so the result is as without them."""

from __future__ import annotations

from typing import Any

import numpy as np

from attnc import Attention, MLADecode, pack_mla_cache
from attnc._mla_spec import format_of

from ..verify.arithmetic import arithmetic_for
from ..verify.arrays import Arrays
from ..verify.scenario import Arguments


def slots_of(page_table: np.ndarray, page_size: int, positions: np.ndarray) -> np.ndarray:
    """Any leading axes of the two arrays are the same."""
    pages = np.take_along_axis(page_table, positions.clip(0) // page_size, -1)
    return np.where(positions < 0, -1, pages * page_size + positions % page_size)


def _shuffled(counts: np.ndarray) -> np.ndarray:
    random, lists = np.random.default_rng(0), np.full((len(counts), counts.max()), -1, np.int32)
    for own, count in zip(lists, counts, strict=True):
        own[:count] = random.permutation(count)
    return lists


def with_lists(
    spec: Attention | MLADecode, given: Arguments, q_len: int, lengths: np.ndarray, arrays: Arrays
) -> Arguments:
    def repeated(lists: np.ndarray, *shape: int) -> Any:
        return arithmetic_for(given["q"]).module.broadcast_to(arrays.put(lists.astype(np.int32)), shape)

    if isinstance(spec, Attention):
        if spec.block_size is None:
            return given
        lists = _shuffled(counts := -(-lengths // spec.block_size[1]))
        rows = len(lengths), 1, -(-q_len // spec.block_size[0])
        blocks = repeated(lists[:, None, None], *rows, lists.shape[1]), repeated(counts[:, None, None], *rows)
        none_full = (blocks[0], repeated(np.zeros(1), *rows)) if spec.full_blocks else ()
        return given | {"key_blocks": (*blocks, *none_full)}
    if spec.indices is None:
        return given
    lists, found = _shuffled(lengths), dict(given)
    if spec.indices == "slots":
        lists = slots_of(arrays.get(given["page_table"]), spec.page_size, lists)
        found |= {"page_table": None, "kv_lens": None}
    by_token = repeated(lists[:, None], len(lengths), q_len, lists.shape[1])
    found["indices"] = by_token.reshape(-1, lists.shape[1]) if spec.ragged else by_token
    if spec.extra_page_size:  # its lists are empty
        tokens = arrays.full((1, spec.extra_page_size, format_of(spec).head_dim), 1, "f32")
        found["extra_kv_cache"], scales = pack_mla_cache(tokens, spec.cache)
        found |= {"extra_indices": found["indices"][..., :0]}
        found |= {"extra_kv_scale": scales} if getattr(scales, "ndim", 0) > 1 else {}
    return found
