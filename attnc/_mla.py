"""MLA decode in one call: the spec is read off the arguments, and its kernel is remembered."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

from attnc.kernels.latent import BYTE_DTYPES, DEPTH, FORMATS, FORMATS_OF_512, QUERY_BYTES
from attnc.runtime.arrays import Layout
from attnc.runtime.frameworks import describe, outline

from ._arguments import draft_tokens, listed
from ._backward import LatentGradients
from ._kernel import MLAKernel
from ._mla_spec import LatentEntries, MLADecode, trace_mla
from ._recall import Form, Recall
from ._spec import checked_invariance
from ._targets import target_for
from ._untraced import untraced
from .errors import ArgumentError

_recall = Recall(MLADecode, trace_mla, LatentEntries, MLAKernel)


@untraced
def mla_decode(
    q: Any,
    kv_cache: Any,
    page_table: Any,
    kv_lens: Any,
    *,
    scale: float,
    mask: Callable[..., Any] | None = None,
    score: Callable[..., Any] | None = None,
    program: Callable[..., Any] | None = None,
    indices: Any = None,
    index_lens: Any = None,
    extra_kv_cache: Any = None,
    extra_kv_scale: Any = None,
    extra_indices: Any = None,
    extra_index_lens: Any = None,
    v_head_dim: int | None = None,
    sinks: Any = None,
    cache: str | None = None,
    cu_seqlens_q: Any = None,
    q_scale: Any = None,
    kv_scale: Any = None,
    q_offset: Any = None,
    kv_offset: Any = None,
    tables: Mapping[str, Any] | None = None,
    max_q_len: int | None = None,
    num_splits: int | None = None,
    batch_invariant: bool | str = False,
    return_lse: bool = False,
    return_partials: bool = False,
    out: Any = None,
    workspace: Any = None,
    stream: Any = None,
    target: str | None = None,
) -> Any:
    """Return multi-head latent attention over a paged cache, then its LSE and splits if they are asked for.

    `q` is `[batch, tokens, heads, 576]` and the output is 512 deep, unless `v_head_dim` says otherwise. The
    cache's format is read off the arrays unless `cache` names it. docs/mla.md describes the rest.
    """
    kv_scale, invariance = listed("kv_scale", kv_scale), checked_invariance(batch_invariant)
    options = (cache, cu_seqlens_q is not None, sinks is not None, invariance, target)
    drafts, lists = (
        None if invariance else draft_tokens(q, max_q_len),
        _lists(indices, page_table, extra_kv_cache),
    )
    form = _form_of(q, kv_cache, kv_scale, (*options, *lists, v_head_dim, drafts))
    kernel = _recall.kernel_for(form, tables, mask=mask, score=score, program=program)
    return kernel(
        q,
        kv_cache,
        page_table,
        kv_lens,
        scale=scale,
        indices=indices,
        index_lens=index_lens,
        extra_kv_cache=extra_kv_cache,
        extra_kv_scale=extra_kv_scale,
        extra_indices=extra_indices,
        extra_index_lens=extra_index_lens,
        sinks=sinks,
        cu_seqlens_q=cu_seqlens_q,
        q_scale=q_scale,
        kv_scale=kv_scale,
        q_offset=q_offset,
        kv_offset=kv_offset,
        tables=tables,
        max_q_len=max_q_len,
        num_splits=num_splits,
        return_lse=return_lse,
        return_partials=return_partials,
        out=out,
        workspace=workspace,
        stream=stream,
    )


@untraced
def mla_backward(
    d_out: Any,
    q: Any,
    kv_cache: Any,
    page_table: Any,
    kv_lens: Any,
    out: Any,
    lse: Any,
    d_lse: Any = None,
    *,
    mask: Callable[..., Any] | None = None,
    score: Callable[..., Any] | None = None,
    program: Callable[..., Any] | None = None,
    v_head_dim: int | None = None,
    cache: str | None = None,
    batch_invariant: bool | str = False,
    deterministic: bool = False,
    target: str | None = None,
    **arguments: Any,
) -> LatentGradients:
    """`MLAKernel.backward` for a call of `mla_decode`."""
    given = arguments.get
    options = (cache, given("cu_seqlens_q") is not None, given("sinks") is not None, False, target)
    lists = _lists(given("indices"), page_table, given("extra_kv_cache"))
    form = _form_of(q, kv_cache, listed("kv_scale", given("kv_scale")), (*options, *lists, v_head_dim, None))
    fields = {**form.fields, "backward": True, "deterministic": bool(deterministic or batch_invariant)}
    kernel: MLAKernel[LatentEntries] = _recall.kernel_for(
        _recall.new_form(None, fields, form.target), given("tables"), mask=mask, score=score, program=program
    )
    return kernel.backward(d_out, q, kv_cache, page_table, kv_lens, out, lse, d_lse, **arguments)


def _lists(indices: Any, page_table: Any, extra_kv_cache: Any) -> tuple[str | None, int | None]:
    """Return the spec's `indices` and `extra_page_size`."""
    named = None if indices is None else "slots" if page_table is None else "positions"
    return named, None if extra_kv_cache is None else _page_size("extra_kv_cache", extra_kv_cache)


def _page_size(name: str, cache: Any) -> int:
    shape = getattr(cache, "shape", None) or describe(name, cache).shape
    if len(shape) not in (3, 4):
        raise ArgumentError(f"{name} is {describe(name, cache)}; give [pages, page_size, row]")
    return int(shape[1])


def _form_of(q: Any, kv_cache: Any, kv_scale: Any, options: tuple[Any, ...]) -> Form:
    scales = None if kv_scale is None or isinstance(kv_scale, Real) else kv_scale
    try:
        key: Hashable = (outline(q), outline(kv_cache, True), getattr(scales, "shape", None), options)
        if form := _recall.forms.get(key):
            return form
    except Exception:  # the checks below, or the kernel's, name the argument at fault
        key = None
    cache, ragged, sinks, batch_invariant, target_name, indices, extra_page_size, v_head_dim, drafts = options
    queries, rows = describe("q", q), describe("kv_cache", kv_cache)
    if len(queries.shape) != (3 if ragged else 4):
        raise ArgumentError(
            f"q is {queries}; give [batch, tokens, heads, 576], or [total, heads, 576] with cu_seqlens_q"
        )
    page_size, depth = _page_size("kv_cache", kv_cache), queries.shape[-1]
    # Rows of 640 e4m3 values are plain ones, unless the cache's are not.
    is_plain = queries.dtype == rows.dtype == "e4m3" and cache != "fp8_token"
    quantized_q = depth == QUERY_BYTES and queries.dtype in BYTE_DTYPES and not is_plain
    depth = DEPTH if quantized_q else depth
    if cache is None:
        cache = read_format("kv_cache", rows, None if scales is None else describe("kv_scale", scales), depth)
        cache = "fp8_native" if (cache, queries.dtype) == ("fp8", "e4m3") else cache
    fields = {
        "heads": queries.shape[-2],
        "cache": cache,
        "page_size": page_size,
        "ragged": ragged,
        "max_q_len": drafts
        if drafts and rows.dtype in BYTE_DTYPES and drafts * queries.shape[-2] <= 32
        else None,
        "sinks": sinks,
        "batch_invariant": batch_invariant,
        "head_dim": depth,
        "v_head_dim": v_head_dim,
        "indices": indices,
        "extra_page_size": extra_page_size,
        "quantized_q": quantized_q,
    }
    MLADecode(**fields)  # refuses a field before it is hashed
    return _recall.new_form(key, fields, target_for(queries.device, target_name))


def read_format(name: str, rows: Layout, scales: Layout | None, depth: int = DEPTH) -> str:
    known = (x if x.is_bytes else replace(x, head_dim=depth) for x in (FORMATS | FORMATS_OF_512).values())
    fitting = [
        x for x in known if (x.head_dim, x.width) == (depth, rows.shape[-1]) and rows.dtype in x.dtypes
    ]
    if not fitting:
        sizes = " or ".join(map(str, {576: (640, 656), 512: (288, 528, 584)}.get(depth, ())))
        raise ArgumentError(
            f"{name} is {rows}, which is no format's shape for a depth of {depth}; "
            f"give rows of {depth} bf16, f16 "
            f"or e4m3 values, {f'or of {sizes} bytes, ' * bool(sizes)}as attnc.pack_mla_cache writes them"
        )
    if len(fitting) > 1 and fitting[0].is_bytes:
        names = ", ".join(form.name for form in fitting)
        raise ArgumentError(f"{name} is {rows}, as several formats are; name one with cache=: {names}")
    if len(fitting) == 1:
        return fitting[0].name
    if scales is None or len(scales.shape) < 2:
        return "fp8"
    by_count = {form.token_scales: form.name for form in fitting if form.block}
    if scales.shape[-1] not in by_count:
        counts = "{}, {} or {}".format(*(form.token_scales for form in fitting if form.block))
        raise ArgumentError(
            f"kv_scale is {scales}; give one number, or [pages, page_size, n] where n is {counts}, "
            "for blocks of 32, 64 or 128"
        )
    return by_count[scales.shape[-1]]
