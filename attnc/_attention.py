"""Attention in one call: the spec is read off the arguments, and its kernel is remembered."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Mapping
from numbers import Real
from typing import Any

from attnc.kernels.formats import find_kv_format
from attnc.runtime.arrays import Layout
from attnc.runtime.frameworks import describe, outline

from ._arguments import block_arrays, draft_tokens, sort_arguments
from ._backward import Gradients
from ._entries import Entries
from ._kernel import Kernel, with_partials
from ._recall import Form, Recall
from ._spec import Attention, checked_block_size, checked_invariance, checked_out_dtype, trace_spec
from ._targets import target_for
from ._untraced import untraced
from .dtypes import ELEMENT_BITS
from .errors import ArgumentError

_recall = Recall(Attention, trace_spec, Entries, Kernel)
# Its `kernel` is that of the thread's last call: weakly, as it may hold the arrays that a mask captured.
latest = threading.local()


@untraced
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Callable[..., Any] | None = None,
    score: Callable[..., Any] | None = None,
    program: Callable[..., Any] | None = None,
    scale: float | None = None,
    sinks: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    q_lens: Any = None,
    kv_lens: Any = None,
    cache_lens: Any = None,
    page_table: Any = None,
    key_blocks: Any = None,
    tile_map: Any = None,
    return_tile_map: bool = False,
    block_size: tuple[int, int] | None = None,
    q_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    cache: str | None = None,
    k_block_scale: Any = None,
    v_block_scale: Any = None,
    fp8_mma: bool = False,
    out_scale: Any = None,
    q_offset: Any = None,
    kv_offset: Any = None,
    tables: Mapping[str, Any] | None = None,
    dropout_p: float | None = None,
    dropout_seed: Any = None,
    max_q_len: int | None = None,
    num_splits: int | None = None,
    batch_invariant: bool | str = False,
    return_lse: bool = False,
    return_partials: bool = False,
    out_dtype: Any = None,
    out: Any = None,
    workspace: Any = None,
    stream: Any = None,
    target: str | None = None,
) -> Any:
    """Return softmax(mask(score(scale · q kᵀ))) v, then its log-sum-exp and its splits if they are asked for.

    A `program` takes the place of that formula. Arrays are `[batch, tokens, heads, depth]`. CUDA arrays run
    on their GPU; host arrays run the kernel for `target` in the simulator. docs/api.md describes every
    argument.
    """
    options = (
        cu_seqlens_q is not None,
        page_table is not None,
        sinks is not None,
        checked_invariance(batch_invariant),
    )
    lists = None if key_blocks is None and block_size is None else _outline_of_lists(key_blocks, block_size)
    drafts = draft_tokens(q, max_q_len) if not (batch_invariant or fp8_mma) else None
    form = _form_of(q, k, v, (*options, cache, bool(fp8_mma), out_dtype, target, lists, drafts))
    if dropout_p is not None:
        form = _with_dropout(form, dropout_p)
    kernel = _recall.kernel_for(form, tables, mask=mask, score=score, program=program)
    latest.kernel = weakref.ref(kernel)
    # By position, and not through the kernel's call: passing so many keywords takes longer than a launch.
    arrays, numbers = sort_arguments(
        kernel._sources, q, k, v, scale, sinks, cu_seqlens_q, cu_seqlens_k, q_lens, kv_lens, page_table,
        q_scale, k_scale, v_scale, q_offset, kv_offset, tables, num_splits, return_lse, return_partials,
        out, workspace, cache_lens, "k_scale", max_q_len, dropout_p, dropout_seed, key_blocks,
        tile_map=tile_map, return_tile_map=return_tile_map,
        k_block_scale=k_block_scale, v_block_scale=v_block_scale, out_scale=out_scale,
    )  # fmt: skip
    results = kernel._executor.run(arrays, numbers, stream, kernel._inspect)
    return with_partials(results) if return_partials else results


@untraced
def attention_backward(
    d_out: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    d_lse: Any = None,
    *,
    mask: Callable[..., Any] | None = None,
    score: Callable[..., Any] | None = None,
    program: Callable[..., Any] | None = None,
    batch_invariant: bool | str = False,
    deterministic: bool = False,
    cache: str | None = None,
    fp8_mma: bool = False,
    block_size: tuple[int, int] | None = None,
    out_dtype: Any = None,
    target: str | None = None,
    **arguments: Any,
) -> Gradients:
    """`Kernel.backward` for a call of `attention`."""
    given = (arguments.get(name) is not None for name in ("cu_seqlens_q", "page_table", "sinks"))
    lists = block_size and _outline_of_lists(arguments.get("key_blocks"), block_size)
    form = _form_of(q, k, v, (*given, False, cache, bool(fp8_mma), out_dtype, target, lists, None))
    form = _with_dropout(form, arguments.get("dropout_p"))
    fields = {**form.fields, "backward": True, "deterministic": bool(deterministic or batch_invariant)}
    form = _recall.new_form(None, fields, form.target)
    kernel: Kernel[Entries] = _recall.kernel_for(
        form, arguments.get("tables"), mask=mask, score=score, program=program
    )
    return kernel.backward(d_out, q, k, v, out, lse, d_lse, **arguments)


def _outline_of_lists(key_blocks: Any, block_size: Any) -> tuple[tuple[int, int], int, bool]:
    """Return the block size, the lists' heads, and whether full blocks have lists of their own."""
    if key_blocks is None or block_size is None:
        raise ArgumentError("key_blocks and block_size=(queries, keys) go together; give both, or neither")
    arrays = block_arrays(key_blocks)
    shape = getattr(arrays["key_blocks"], "shape", None) or describe("key_blocks", arrays["key_blocks"]).shape
    return checked_block_size(block_size), shape[-3] if len(shape) > 2 else 1, "full_blocks" in arrays


def _form_of(q: Any, k: Any, v: Any, options: tuple[Any, ...]) -> Form:
    try:
        key: Hashable = (outline(q), outline(k, options[1]), outline(v), options)
        if form := _recall.forms.get(key):
            return form
    except Exception:  # the checks below, or the kernel's, name the argument at fault
        key = None
    ragged, paged, sinks, batch_invariant, cache, fp8_mma, out_dtype, target_name, lists, drafts = options
    layouts = describe("q", q), describe("k", k), describe("v", v)
    fields = _read_shapes(*layouts, ragged, paged) | {"sinks": sinks, "batch_invariant": batch_invariant}
    fields |= {"cache": cache, "fp8_mma": fp8_mma}
    if drafts and ELEMENT_BITS.get(fields["kv_dtype"], 16) <= 8:  # its widening can then stay in registers
        fields["max_q_len"] = drafts
    if cache is not None:  # with no depth that fits, the kernel says what it takes
        fields["v_head_dim"] = find_kv_format(cache).depth(fields["v_head_dim"])
    fields["out_dtype"] = None if out_dtype is None else checked_out_dtype(out_dtype)
    if lists:
        size, heads, has_full_blocks = lists
        shared = heads != fields["q_heads"]
        fields |= {"block_size": size, "shared_blocks": shared, "full_blocks": has_full_blocks}
    return _recall.new_form(key, fields, target_for(layouts[0].device, target_name))


def _with_dropout(form: Form, probability: Any) -> Form:
    """The kernel's call refuses what is not a number."""
    drops = isinstance(probability, Real) and probability != 0
    return _recall.new_form(None, {**form.fields, "dropout": True}, form.target) if drops else form


def _read_shapes(q: Layout, k: Layout, v: Layout, ragged: bool, paged: bool) -> dict[str, Any]:
    if len(q.shape) != (3 if ragged else 4):
        raise ArgumentError(
            f"q is {q}; give [batch, tokens, heads, depth], or [total, heads, depth] with cu_seqlens_q"
        )
    for name, layout in (("k", k), ("v", v)):
        if len(layout.shape) not in ((4,) if paged else (3, 4)):
            raise ArgumentError(
                f"{name} is {layout}; give [batch, keys, heads, depth], [total, heads, depth] with "
                "cu_seqlens_k, or [pages, page_size, heads, depth] with page_table"
            )
    return {
        "q_heads": q.shape[-2],
        "kv_heads": k.shape[-2],
        "head_dim": q.shape[-1],
        "v_head_dim": v.shape[-1],
        "dtype": q.dtype,
        "kv_dtype": k.dtype,
        "page_size": k.shape[1] if paged else None,
        "ragged": ragged,
    }
