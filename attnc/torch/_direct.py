"""Short routes for the drop-ins' plainest calls, whose checks would take longer than their launches.

Each returns None for a call that is anything more. The drop-in then checks, converts or refuses it as usual.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from .. import masks, scores
from .._append import executor_for, run_append
from .._arguments import sort_arguments
from .._attention import attention, latest
from ..errors import ArgumentError
from ._operators import Options, is_unwatched

Function = Callable[..., Any] | None
_REMEMBERED = 256
_SCALES = (float, type(None))
# A short path checks all of its arrays, so it needs no look at their shapes to be found.
_kernels: dict[Hashable, Any] = {}
_appends: dict[Hashable, Any] = {}


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Function, score: Function, keep: Any = None, **arguments: Any
) -> Any:
    """The functions must be self-contained, and nothing may be watching. None if `attention` refuses.

    If a short path takes the call, `keep` is given its arrays, then what `repeat.Keep` takes.
    """
    try:
        if kernel := _kernels.get((mask, score)):
            arrays, numbers = sort_arguments(kernel._sources, q, k, v, **arguments)
            if (
                results := kernel._executor.run_again(arrays, numbers, None, keep and partial(keep, arrays))
            ) is not None:
                return results
        results = attention(q, k, v, mask=mask, score=score, **arguments)
    except ArgumentError:
        return None
    if len(_kernels) >= _REMEMBERED:
        _kernels.clear()
    _kernels[mask, score] = latest.kernel()
    return results


def is_plain(q: Any, k: Any, v: Any) -> bool:
    if not (is_unwatched((q, k, v)) and type(k) is Tensor and type(v) is Tensor):
        return False
    return not ((q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled())


def sdpa(query: Any, key: Any, value: Any, is_causal: Any, scale: Any, enable_gqa: Any) -> Tensor | None:
    if not is_plain(query, key, value) or torch._C._is_any_autocast_enabled() or query.is_nested:
        return None
    if not (type(is_causal) is type(enable_gqa) is bool and query.ndim == key.ndim == value.ndim == 4):
        return None
    if key.is_nested or value.is_nested or not query.stride(3) == key.stride(3) == value.stride(3) == 1:
        return None
    (_, heads, queries, _), (_, kv_heads, keys, _) = query.shape, key.shape
    if not (enable_gqa or heads == kv_heads) or (is_causal and queries != keys):
        return None
    out, mask = torch.empty_like(query), masks.causal() if is_causal else None
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    return None if attend(q, k, v, mask, None, scale=scale, out=out.transpose(1, 2)) is None else out


def flex(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor | None:
    """The operands are in the kernel's types, and have been checked.

    `attention` itself refuses a captured tensor that requires a gradient.
    """
    if not is_plain(query, key, value) or value.shape[3] != query.shape[3]:
        return None
    if 0 in (strides := query.stride()) or not strides[3] == key.stride(3) == value.stride(3) == 1:
        return None
    out = torch.empty_like(query)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    try:
        attention(q, k, v, out=out.transpose(1, 2), **options)
    except ArgumentError:
        return None
    return out


def flash_step(
    q: Any, new: dict[str, Any], causal: Any, window: Any, softcap: Any, interleaved: Any, scale: Any
) -> Tensor | None:
    """Append any tokens, then attend. `new` has the names of `kernels/append.py`, and some are None."""
    k_cache, v_cache, k, v = new["k_cache"], new["v_cache"], new["new_k"], new["new_v"]
    functions = _flash_functions(q, k_cache, v_cache, causal, window, softcap)
    arrays = {name: array for name, array in new.items() if array is not None}
    if not (functions and type(interleaved) is bool and type(scale) in _SCALES):
        return None
    if type(lengths := new["cache_lens"]) is not Tensor:
        return None
    if k is v is new["cos"] is new["sin"] is None:
        return attend(
            q, k_cache, v_cache, *functions, scale=scale, kv_lens=lengths, page_table=new["page_table"]
        )
    if not type(k) is type(v) is Tensor:
        return None
    if not (k.dtype is v.dtype is k_cache.dtype and q.ndim == k.ndim == 4 and q.shape[1] == k.shape[1]):
        return None
    if "cos" in arrays:
        arrays["q"] = q
    numbers = (("queries_stay", 1),) if functions[0] is None else ()
    try:
        executor = _appends.get(interleaved)
        if (results := executor and executor.run_again(arrays, numbers, None)) is not None:
            rotated = results[0]
        else:
            rotated = run_append(arrays, numbers, None, interleaved)
            _appends[interleaved] = executor_for(arrays, None, interleaved, None)
    except ArgumentError:
        return None
    # If the attention refuses, the drop-in appends again, which changes nothing.
    where = {"cache_lens": lengths, "page_table": new["page_table"]}
    return attend(rotated if "q" in arrays else q, k_cache, v_cache, *functions, scale=scale, **where)


def _flash_functions(q: Any, k: Any, v: Any, causal: Any, window: Any, softcap: Any) -> Any:
    if not (is_plain(q, k, v) and type(window) is tuple and len(window) == 2):
        return None
    left, right = window
    if not (type(left) is type(right) is int and type(causal) is bool and type(softcap) is float):
        return None
    # FlashAttention lays its output out as q.
    if q.is_nested or not (q.is_contiguous() or q.stride() == tuple(sorted(q.stride(), reverse=True))):
        return None
    return _functions_of(left, 0 if causal else right, softcap)


@lru_cache(maxsize=_REMEMBERED)
def _functions_of(left: int, right: int, softcap: float) -> tuple[Function, Function]:
    reaches = [reach if reach >= 0 else None for reach in (left, right)]
    mask = None if reaches == [None, None] else masks.sliding_window(*reaches)
    return mask, scores.softcap(softcap) if softcap > 0 else None
