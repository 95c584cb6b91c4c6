"""Attention in one call: the spec is read off the arguments, and its kernel is remembered."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from ._entries import Entries
from ._kernel import Kernel
from ._spec import Attention, check_function, checked_out_dtype, trace_spec
from ._targets import target_for
from .compiler.graph import fingerprint
from .compiler.lang.tracing import is_self_contained
from .compiler.targets import Target
from .errors import ArgumentError
from .runtime.arrays import Layout
from .runtime.frameworks import FRAMEWORKS, describe


class _Form(NamedTuple):
    """What a call's arguments say of its kernel, the functions aside."""

    fields: dict[str, Any]
    target: Target
    key: Hashable


_REMEMBERED = 256
_forms: dict[Hashable, _Form] = {}  # by the layouts of q, k and v, and the options
_entries: dict[Hashable, Entries] = {}  # by what was traced
_kernels: dict[Hashable, Kernel] = {}  # by the functions themselves, when they need no second trace


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Callable[..., Any] | None = None,
    score: Callable[..., Any] | None = None,
    scale: float | None = None,
    sinks: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    q_lens: Any = None,
    kv_lens: Any = None,
    page_table: Any = None,
    q_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    q_offset: Any = None,
    kv_offset: Any = None,
    tables: Mapping[str, Any] | None = None,
    num_splits: int | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    return_partials: bool = False,
    out_dtype: Any = None,
    out: Any = None,
    workspace: Any = None,
    stream: Any = None,
    target: str | None = None,
) -> Any:
    """Return softmax(mask(score(scale · q kᵀ))) v, then its log-sum-exp and its splits if they are asked for.

    Arrays are `[batch, tokens, heads, depth]`. CUDA arrays run on their GPU; host arrays run the kernel for
    `target` in the simulator. docs/api.md describes every argument.
    """
    options = (cu_seqlens_q is not None, page_table is not None, sinks is not None, bool(batch_invariant))
    kernel = _kernel_for(_form_of(q, k, v, (*options, out_dtype, target)), mask, score)
    return kernel(
        q,
        k,
        v,
        scale=scale,
        sinks=sinks,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        q_lens=q_lens,
        kv_lens=kv_lens,
        page_table=page_table,
        q_scale=q_scale,
        k_scale=k_scale,
        v_scale=v_scale,
        q_offset=q_offset,
        kv_offset=kv_offset,
        tables=tables,
        num_splits=num_splits,
        return_lse=return_lse,
        return_partials=return_partials,
        out=out,
        workspace=workspace,
        stream=stream,
    )


def _form_of(q: Any, k: Any, v: Any, options: tuple[Any, ...]) -> _Form:
    try:
        probes = [FRAMEWORKS[type(array)].probe(array)[1] for array in (q, k, v)]
        key: Hashable = (*probes, options)
        if form := _forms.get(key):
            return form
    except Exception:  # the checks below, or the kernel's, name the argument at fault
        key = None
    ragged, paged, sinks, batch_invariant, out_dtype, target_name = options
    layouts = describe("q", q), describe("k", k), describe("v", v)
    fields = _read_shapes(*layouts, ragged, paged) | {"sinks": sinks, "batch_invariant": batch_invariant}
    fields["out_dtype"] = None if out_dtype is None else checked_out_dtype(out_dtype)
    target = target_for(layouts[0].device, target_name)
    form = _Form(fields, target, (target.name, *fields.values()))
    if key is not None:
        _remember(_forms, key, form)
    return form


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


def _remember(memory: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(memory) >= _REMEMBERED:
        memory.clear()
    memory[key] = value


def _kernel_for(form: _Form, mask: Any, score: Any) -> Kernel:
    check_function("mask", mask)
    check_function("score", score)
    fields, target, shapes = form
    # Any other function is traced at every call, as what it captured may have changed.
    fixed = is_self_contained(mask) and is_self_contained(score)
    if fixed and (kernel := _kernels.get((shapes, mask, score))):
        return kernel
    spec = Attention(**fields, mask=mask, score=score)
    trace = trace_spec(spec)
    tables = tuple((source.label, source.size_of_axis) for source in trace.sources.values())
    key = (shapes, fingerprint(trace.output), tables)
    entries = _entries.get(key)
    if entries is None:
        entries = Entries(spec, trace, target, None)
        _remember(_entries, key, entries)
    kernel = Kernel(entries, trace)
    if fixed:
        _remember(_kernels, (shapes, mask, score), kernel)
    return kernel
