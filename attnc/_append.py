"""Writes new keys and values to a cache."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from functools import cache as remembered
from numbers import Real
from typing import Any

from attnc.compiler import cache as kernel_cache
from attnc.compiler.pieces import AppendProblem
from attnc.compiler.targets import Target
from attnc.kernels import latent
from attnc.kernels.append import Append, Tokens, word_arrays, word_views
from attnc.kernels.formats import KVFormat, find_kv_format
from attnc.runtime.arrays import Layout
from attnc.runtime.call import Call, Numbers
from attnc.runtime.entry import Entry
from attnc.runtime.executor import Executor
from attnc.runtime.frameworks import describe, outline

from ._arguments import finite, listed
from ._entries import compiling
from ._mla import read_format
from ._targets import target_for
from ._untraced import untraced
from .dtypes import ELEMENT_BITS
from .errors import ArgumentError

_WIDE_FLOATS = ("bf16", "f16", "f32")
_REMEMBERED = 256
_executors: dict[Hashable, Executor] = {}  # by the outlines of a call's arrays, and its options


@untraced
def append(
    k: Any,
    v: Any,
    k_cache: Any,
    v_cache: Any,
    slots: Any = None,
    *,
    cache: str | None = None,
    k_scale: Any = None,
    v_scale: Any = None,
    k_block_scale: Any = None,
    v_block_scale: Any = None,
    cache_lens: Any = None,
    page_table: Any = None,
    rotary_cos: Any = None,
    rotary_sin: Any = None,
    rotary_interleaved: bool = False,
    positions: Any = None,
    q: Any = None,
    stream: Any = None,
    target: str | None = None,
) -> Any:
    """Write `k` and `v`, `[tokens, heads, depth]`, to their `slots` of the caches, in place.

    A slot is `page * page_size + offset`, and a negative one is skipped. With no `v_cache`, the cache is
    MLA's. It returns `q` rotated, if that is given. docs/serving.md describes every argument.
    """
    arrays: dict[str, Any] = {"new_k": k, "k_cache": k_cache}
    numbers = []
    optional = (("new_v", v), ("v_cache", v_cache), ("q", q), ("cos", rotary_cos), ("sin", rotary_sin))
    for name, array in (*optional, ("k_block_scale", k_block_scale), ("v_block_scale", v_block_scale)):
        if array is not None:
            arrays[name] = array
    places = (
        ("slots", slots),
        ("cache_lens", cache_lens),
        ("page_table", page_table),
        ("positions", positions),
    )
    for name, array in places:
        if array is not None:
            arrays[name] = listed(name, array)
    for name, scale in (("k_scale", k_scale), ("v_scale", v_scale)):
        if scale is not None and isinstance(scale, Real):
            numbers.append((f"{name}_value", finite(name, scale)))
        elif scale is not None:
            arrays[name] = listed(name, scale)
    return run_append(arrays, tuple(numbers), cache, bool(rotary_interleaved), stream, target)


def run_append(
    arrays: dict[str, Any],
    numbers: Numbers,
    cache: str | None,
    interleaved: bool,
    stream: Any = None,
    target: str | None = None,
    *,
    keys_alone: bool = False,
) -> Any:
    """The arrays and numbers have the names of `kernels/append.py`.

    Without a `v_cache`, the cache is MLA's, unless `keys_alone`.
    """
    executor = executor_for(arrays, cache, interleaved, target, keys_alone)
    results = executor.run(arrays, numbers, stream, _inspect)
    return results[0] if "q" in arrays else None


def executor_for(
    arrays: dict[str, Any], cache: str | None, interleaved: bool, target: str | None, keys_alone: bool = False
) -> Executor:
    is_latent = "v_cache" not in arrays and not keys_alone
    try:
        key: Hashable = (cache, interleaved, target, is_latent, *arrays, *_outlines(arrays, cache, is_latent))
        if executor := _executors.get(key):
            return executor
    except Exception:  # the checks below name the argument at fault
        key = None
    labels = {"new_k": "k", "new_v": "v", "cos": "rotary_cos", "sin": "rotary_sin"}
    layouts = {name: describe(labels.get(name, name), array) for name, array in arrays.items()}
    spec = _read_spec(layouts, cache, interleaved, is_latent)
    executor = _executor(spec, target_for(layouts["new_k"].device, target))
    if len(_executors) >= _REMEMBERED:
        _executors.clear()
    if key is not None:
        _executors[key] = executor
    return executor


def _outlines(arrays: dict[str, Any], cache: str | None, is_latent: bool) -> list[Hashable]:
    """A latent token has no axis of heads, so its outline would change with the number of tokens."""
    if not is_latent:
        found = [outline(arrays[name]) for name in ("new_k", "new_v", "q") if name in arrays]
    else:
        tokens = (arrays[name] for name in ("new_k", "new_v", "k_block_scale") if name in arrays)
        found = [(len(each.shape), each.shape[-1], each.dtype) for each in tokens]
        found += [outline(arrays["q"])] if "q" in arrays else []
        found += [len(arrays["slots"].shape)] if "slots" in arrays else []
    return [*found, outline(arrays["k_cache"], cache is not None), "cos" in arrays and arrays["cos"].dtype]


def _read_spec(layouts: dict[str, Layout], cache: str | None, interleaved: bool, is_latent: bool) -> Append:
    k, rows, by_slots = layouts["new_k"], layouts["k_cache"], "slots" in layouts
    if not by_slots and "cache_lens" not in layouts:
        raise ArgumentError("slots is None; give one for each token, or give cache_lens")
    if ("cos" in layouts) != ("sin" in layouts) or ("q" in layouts and "cos" not in layouts):
        raise ArgumentError("rotating needs both rotary_cos and rotary_sin; give them, or drop them and q")
    form: KVFormat | latent.CacheFormat
    if not is_latent:
        if "v_cache" in layouts and "new_v" not in layouts:
            raise ArgumentError("v is None, and v_cache is not; give both, or for an MLA cache, no v_cache")
        form, is_dense = _read_kv_format(rows, cache), len(k.shape) == 4 or not by_slots
        new = [
            _tokens(name, layouts[f"new_{name}"], is_dense, form)
            for name in "kv"
            if f"{name}_cache" in layouts
        ]
    else:
        if len(rows.shape) not in (3, 4):
            raise ArgumentError(f"k_cache is {rows}; give [pages, page_size, row], or a v_cache too")
        rotary_columns = latent.ROTARY if "new_v" in layouts else 0
        depth = (k.shape[-1] if k.shape else 0) + rotary_columns
        form = latent.find_format(cache or read_format("k_cache", rows, layouts.get("k_block_scale"), depth))
        form = form if form.is_bytes or depth <= 0 else replace(form, head_dim=depth)
        is_dense = not by_slots or len(layouts["slots"].shape) == 2
        depths = {"k": form.head_dim - rotary_columns} | ({"v": rotary_columns} if rotary_columns else {})
        new = [Tokens(_dtype(name, layouts[f"new_{name}"], form), 1, depths[name]) for name in depths]
    q = _tokens("q", layouts["q"], is_dense, KVFormat("e4m3", "e4m3")) if "q" in layouts else None
    if q and is_latent and q.depth < latent.ROTARY:
        raise ArgumentError(f"q is {layouts['q']}; give at least the {latent.ROTARY} rotary columns, last")
    rotary = layouts["cos"].dtype if "cos" in layouts else None
    rotary = rotary and (rotary if rotary in _WIDE_FLOATS else "f32")
    page_size = rows.shape[1] if getattr(form, "holds_scales", False) else None
    v = new[1] if len(new) > 1 else None
    return Append(form, new[0], v, q, is_dense, by_slots, rotary, interleaved and bool(rotary), page_size)


def _read_kv_format(rows: Layout, cache: str | None) -> KVFormat:
    if len(rows.shape) != 4:
        raise ArgumentError(f"k_cache is {rows}; give [pages, page_size, heads, depth]")
    if cache is None and rows.dtype in _WIDE_FLOATS:
        return KVFormat(rows.dtype, rows.dtype)
    if cache is None and rows.dtype not in ("e4m3", "e5m2"):
        raise ArgumentError(f"k_cache is {rows}; give a cache of floats, or name its format with cache=")
    return find_kv_format(rows.dtype if cache is None else cache)


def _dtype(name: str, layout: Layout, form: KVFormat | latent.CacheFormat) -> str:
    dtypes = _WIDE_FLOATS if form.block else tuple(dict.fromkeys((*_WIDE_FLOATS, form.dtype)))
    if layout.dtype not in dtypes:
        raise ArgumentError(f"{name} is {layout}; convert it to one of {', '.join(dtypes)}")
    return layout.dtype


def _tokens(name: str, layout: Layout, is_dense: bool, form: KVFormat) -> Tokens:
    if len(layout.shape) != 3 + is_dense or 0 in layout.shape[-2:]:
        axes = "[batch, tokens, heads, depth]" if is_dense else "[tokens, heads, depth]"
        raise ArgumentError(f"{name} is {layout}; give {axes}")
    if layout.shape[-1] % (form.block or 1):
        raise ArgumentError(f"{name} is {layout}; pad its depth to a multiple of {form.block}")
    return Tokens(_dtype(name, layout, form), *layout.shape[-2:])


@remembered
def _executor(spec: Append, target: Target) -> Executor:
    signature, in_words = spec.signature(), spec.problem(True)

    @remembered
    def entry(problem: AppendProblem) -> Entry:
        with compiling:
            compiled = kernel_cache.load_or_compile_append(problem, target)
        plan = compiled.plan.substituted(word_views(problem)).substituted(spec.views())
        return Entry(compiled.ptx, compiled.cubin, plan, signature, target)

    def choose(call: Call, sm_count: int) -> Entry:
        misfit = _not_in_words(call, in_words)
        stuck = [name for name, result in call.results.items() if result.argument and not result.in_place]
        is_packed = spec.form.block is not None or ELEMENT_BITS[spec.form.dtype] < 8
        for name in (*stuck, *([misfit] if misfit and is_packed else [])):
            raise ArgumentError(
                f"{call.label(name)} cannot be written where it lies; give it positive strides, "
                "and rows that are contiguous and aligned to 16 bytes"
            )
        return entry(spec.problem(False) if misfit else in_words)

    return Executor(signature, choose, target)


def _not_in_words(call: Call, problem: AppendProblem) -> str | None:
    """Return an array whose rows are not whole, aligned words."""
    for piece in problem.pieces:
        if piece.columns % piece.run or piece.first % piece.run:
            return piece.source
    for name, element, word in word_arrays(problem):
        if (layout := call.layouts.get(name)) is None:  # a part of the cache's rows
            continue
        steps = (
            size > 1 and stride * element % word for size, stride in zip(layout.shape[:3], layout.strides)
        )
        start = (
            0
            if name in call.copies or name not in call.arguments
            else call.given[call.arguments[name]].misalignment
        )
        if start % word or layout.strides[3] != 1 or any(steps):
            return name
    return None


def _inspect(call: Call, read: Any) -> None:
    from attnc.runtime.slots import check_slots  # imports NumPy, which a plain call on a GPU does not need

    check_slots(call, read)
