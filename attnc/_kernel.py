"""A compiled attention, and `compile`, which makes one."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from inspect import signature
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeVar, overload

from attnc.compiler import cache
from attnc.compiler.compiled import Compiled, Report
from attnc.compiler.lang.sources import Source
from attnc.compiler.lang.tracing import Trace
from attnc.compiler.schedule import Schedule
from attnc.compiler.targets import DEFAULT_TARGET, find_target
from attnc.runtime.call import Call, Numbers
from attnc.runtime.frameworks import FRAMEWORKS
from attnc.runtime.packing import PackedLaunch

from ._arguments import Captured, listed, sort_arguments
from ._backward import Gradients, LatentGradients, as_gradients, checked_names, given_arrays, gradient_arrays
from ._entries import Entries
from ._entry_set import EntrySet
from ._mla_spec import LatentEntries, MLADecode, trace_mla
from ._spec import Attention, trace_spec
from ._untraced import untraced
from .errors import ArgumentError, shown

if TYPE_CHECKING:
    from attnc.runtime.sequences import Read

_Entries = TypeVar("_Entries", bound=EntrySet)
# The keywords of MLA's lists, and the signature's names for them.
_TOKEN_LISTS = {
    "indices": "indices",
    "index_lens": "index_lens",
    "extra_kv_cache": "extra_k",
    "extra_kv_scale": "extra_k_scale",
    "extra_indices": "extra_indices",
    "extra_index_lens": "extra_index_lens",
}


class Partials(NamedTuple):
    """Each split's result, with the split as the leading axis. Its LSE is `max + log(sum)`."""

    out: Any
    max: Any
    sum: Any


class _KernelBase(Generic[_Entries]):
    """What kernels share, whatever arguments they are called with."""

    def __init__(self, entries: _Entries, trace: Trace) -> None:
        self._entries, self._executor = entries, entries.executor
        self._trace = trace
        self._sources: Mapping[str, Source | Captured] = trace.sources

    @property
    def entries(self) -> Mapping[str, Compiled]:
        """Every entry by name, the main one first. Looking one up compiles it."""
        return self._entries

    @property
    def backward_entries(self) -> Mapping[str, Compiled]:
        """Like `entries`, for the backward pass that computes every gradient."""
        return self._entries.backward()

    @property
    def ptx(self) -> str:
        return self._entries.main_entry().ptx

    @property
    def cubin(self) -> bytes:
        return self._entries.main_entry().cubin

    @property
    def report(self) -> Report:
        return self._entries.main_entry().report

    @property
    def passes(self) -> list[str]:
        return list(cache.import_pipeline().PASS_NAMES)

    def ir(self, after: str) -> str:
        """Return the main entry's MLIR after the pass named `after`."""
        if after not in self.passes:
            raise ArgumentError(
                f"after is {shown(after)}; name one of these passes: {', '.join(self.passes)}"
            )
        return self._entries.ir(after)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Compile every entry, and write them to `folder` as a bundle, for `attnc.load` or for C."""
        from ._build import save

        save(self._entries, self._trace, folder)

    def _reading(self, arrays: Mapping[str, Any]) -> Self:
        """Return this kernel with other arrays behind some of its lookups."""
        kernel = type(self)(self._entries, self._trace)
        kernel._sources = {**self._sources, **{name: Captured(array) for name, array in arrays.items()}}
        return kernel

    def _check_keywords(self, arguments: Mapping[str, Any], method: str = "workspace_bytes") -> None:
        known = _keywords(type(self).__call__)
        if unknown := sorted(arguments.keys() - known.keys()):
            raise ArgumentError(f"{method} got {unknown[0]}=; give only the arguments of the kernel's call")

    def _inspect(self, call: Call, read: Read) -> None:
        from ._inspection import inspect  # imports NumPy, which a plain call on a GPU does not need

        inspect(self._trace, call, read)


class Kernel(_KernelBase[_Entries]):
    """One attention for one target. `attnc.compile` makes it."""

    @untraced
    def __call__(
        self,
        q: Any,
        k: Any,
        v: Any,
        *,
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
        q_scale: Any = None,
        k_scale: Any = None,
        v_scale: Any = None,
        k_block_scale: Any = None,
        v_block_scale: Any = None,
        out_scale: Any = None,
        q_offset: Any = None,
        kv_offset: Any = None,
        tables: Mapping[str, Any] | None = None,
        dropout_p: float | None = None,
        dropout_seed: Any = None,
        max_q_len: int | None = None,
        num_splits: int | None = None,
        return_lse: bool = False,
        return_partials: bool = False,
        out: Any = None,
        workspace: Any = None,
        stream: Any = None,
    ) -> Any:
        """The arguments and results are those of `attnc.attention`."""
        arrays, numbers = sort_arguments(
            self._sources, q, k, v, scale, sinks, cu_seqlens_q, cu_seqlens_k, q_lens, kv_lens, page_table,
            q_scale, k_scale, v_scale, q_offset, kv_offset, tables, num_splits, return_lse, return_partials,
            out, workspace, cache_lens, max_q_len=max_q_len, dropout_p=dropout_p, dropout_seed=dropout_seed,
            key_blocks=key_blocks, tile_map=tile_map, return_tile_map=return_tile_map,
            k_block_scale=k_block_scale, v_block_scale=v_block_scale, out_scale=out_scale,
        )  # fmt: skip
        results = self._executor.run(arrays, numbers, stream, self._inspect)
        return with_partials(results) if return_partials else results

    @untraced
    def backward(
        self,
        d_out: Any,
        q: Any,
        k: Any,
        v: Any,
        out: Any,
        lse: Any,
        d_lse: Any = None,
        *,
        wanted: Collection[str] | None = None,
        stream: Any = None,
        **arguments: Any,
    ) -> Gradients:
        """Return the gradients of the inputs, or of those `wanted`. `arguments` are the forward call's."""
        self._check_keywords(arguments, "backward")
        known = gradient_arrays(self._entries.signature, self._trace.sources)
        entries = self._entries.backward(names := checked_names(wanted, known))
        arrays, numbers = sort_arguments(self._sources, q, k, v, **arguments)
        arrays |= given_arrays(d_out, out, lse, d_lse)
        results = entries.executor.run(arrays, numbers, stream, self._inspect)
        return as_gradients(Gradients, entries.signature, results, known, names)

    def backward_workspace_bytes(
        self,
        d_out: Any,
        q: Any,
        k: Any,
        v: Any,
        out: Any,
        lse: Any,
        d_lse: Any = None,
        *,
        wanted: Collection[str] | None = None,
        stream: Any = None,
        **arguments: Any,
    ) -> int:
        """Return the size of `workspace=` that `backward` needs. It reads no array's contents."""
        self._check_keywords(arguments, "backward_workspace_bytes")
        names = checked_names(wanted, gradient_arrays(self._entries.signature, self._trace.sources))
        arrays, numbers = sort_arguments(self._sources, q, k, v, **arguments)
        arrays |= given_arrays(d_out, out, lse, d_lse)
        return self._entries.backward(names).executor.workspace_bytes(arrays, numbers)

    def workspace_bytes(self, q: Any, k: Any, v: Any, *, stream: Any = None, **arguments: Any) -> int:
        """Return the size of `workspace=` for a call with these arguments. It reads no array's contents."""
        self._check_keywords(arguments)
        return self._executor.workspace_bytes(*sort_arguments(self._sources, q, k, v, **arguments))

    def _rehearse(self, q: Any, k: Any, v: Any, **arguments: Any) -> list[PackedLaunch]:
        return self._executor.rehearse(*sort_arguments(self._sources, q, k, v, **arguments))


class MLAKernel(_KernelBase[_Entries]):
    """One MLA decode for one target. `attnc.compile` makes it."""

    @untraced
    def __call__(
        self,
        q: Any,
        kv_cache: Any,
        page_table: Any,
        kv_lens: Any,
        *,
        scale: float,
        indices: Any = None,
        index_lens: Any = None,
        extra_kv_cache: Any = None,
        extra_kv_scale: Any = None,
        extra_indices: Any = None,
        extra_index_lens: Any = None,
        sinks: Any = None,
        cu_seqlens_q: Any = None,
        q_scale: Any = None,
        kv_scale: Any = None,
        q_offset: Any = None,
        kv_offset: Any = None,
        tables: Mapping[str, Any] | None = None,
        max_q_len: int | None = None,
        num_splits: int | None = None,
        return_lse: bool = False,
        return_partials: bool = False,
        out: Any = None,
        workspace: Any = None,
        stream: Any = None,
    ) -> Any:
        """The arguments and results are those of `attnc.mla_decode`."""
        arrays, numbers = sort_arguments(
            self._sources, q, kv_cache, None, scale, sinks, cu_seqlens_q, None, None, kv_lens, page_table,
            q_scale, kv_scale, None, q_offset, kv_offset, tables, num_splits, return_lse, return_partials,
            out, workspace, None, "kv_scale", max_q_len=max_q_len,
        )  # fmt: skip
        arrays |= _token_lists(
            indices, index_lens, extra_kv_cache, extra_kv_scale, extra_indices, extra_index_lens
        )
        results = self._executor.run(arrays, numbers, stream, self._inspect)
        return with_partials(results) if return_partials else results

    @untraced
    def backward(
        self,
        d_out: Any,
        q: Any,
        kv_cache: Any,
        page_table: Any,
        kv_lens: Any,
        out: Any,
        lse: Any,
        d_lse: Any = None,
        *,
        scale: float,
        wanted: Collection[str] | None = None,
        stream: Any = None,
        **arguments: Any,
    ) -> LatentGradients:
        """Return the gradients of the inputs, or of those `wanted`. `arguments` are the forward call's."""
        self._check_keywords(arguments, "backward")
        known = gradient_arrays(self._entries.signature, self._trace.sources)
        entries = self._entries.backward(names := checked_names(wanted, known))
        arrays, numbers = self._sort(q, kv_cache, page_table, kv_lens, scale=scale, **arguments)
        arrays |= given_arrays(d_out, out, lse, d_lse)
        results = entries.executor.run(arrays, numbers, stream, self._inspect)
        return as_gradients(LatentGradients, entries.signature, results, known, names)

    def backward_workspace_bytes(
        self,
        d_out: Any,
        q: Any,
        kv_cache: Any,
        page_table: Any,
        kv_lens: Any,
        out: Any,
        lse: Any,
        d_lse: Any = None,
        *,
        wanted: Collection[str] | None = None,
        stream: Any = None,
        **arguments: Any,
    ) -> int:
        """Return the size of `workspace=` that `backward` needs. It reads no array's contents."""
        self._check_keywords(arguments, "backward_workspace_bytes")
        names = checked_names(wanted, gradient_arrays(self._entries.signature, self._trace.sources))
        arrays, numbers = self._sort(q, kv_cache, page_table, kv_lens, **arguments)
        arrays |= given_arrays(d_out, out, lse, d_lse)
        return self._entries.backward(names).executor.workspace_bytes(arrays, numbers)

    def workspace_bytes(self, *arrays: Any, stream: Any = None, **arguments: Any) -> int:
        """Return the size of `workspace=` for a call with these arguments. It reads no array's contents."""
        self._check_keywords(arguments)
        return self._executor.workspace_bytes(*self._sort(*arrays, **arguments))

    def _rehearse(self, *arrays: Any, **arguments: Any) -> list[PackedLaunch]:
        return self._executor.rehearse(*self._sort(*arrays, **arguments))

    def _sort(
        self, q: Any, kv_cache: Any, page_table: Any, kv_lens: Any, kv_scale: Any = None, **others: Any
    ) -> tuple[dict[str, Any], Numbers]:
        cache = {
            "page_table": page_table,
            "kv_lens": kv_lens,
            "k_scale": kv_scale,
            "k_scale_label": "kv_scale",
        }
        lists = _token_lists(*(others.pop(name, None) for name in _TOKEN_LISTS))
        # A workspace's size does not depend on the scale.
        arrays, numbers = sort_arguments(
            self._sources, q, kv_cache, None, **cache, **{"scale": 1.0, **others}
        )
        return arrays | lists, numbers


def _token_lists(*arrays: Any) -> dict[str, Any]:
    given = zip(_TOKEN_LISTS.values(), arrays)
    return {name: listed(name, array) for name, array in given if array is not None}


@lru_cache
def _keywords(call: Callable[..., Any]) -> Mapping[str, Any]:
    return signature(call).parameters


def with_partials(results: tuple[Any, ...]) -> tuple[Any, ...]:
    """View the last three, [..., tokens, heads, splits], as a stack of outputs and stacks of LSEs."""
    *others, out, peak, total = results
    permute = FRAMEWORKS[type(out)].permute
    *batch, tokens, heads, splits = range(len(peak.shape))
    statistics = (permute(each, (splits, *batch, heads, tokens)) for each in (peak, total))
    return *others, Partials(permute(out, (splits, *batch, tokens, heads, splits + 1)), *statistics)


@overload
def compile(spec: Attention, target: str = ..., schedule: Schedule | None = ...) -> Kernel[Entries]: ...


@overload
def compile(spec: MLADecode, target: str = ..., schedule: Schedule | None = ...) -> MLAKernel[Entries]: ...


def compile(
    spec: Attention | MLADecode, target: str = DEFAULT_TARGET, schedule: Schedule | None = None
) -> Kernel[Entries] | MLAKernel[Entries]:
    """Compile `spec` for `target`, or find it in the cache. This needs no GPU."""
    if not isinstance(spec, (Attention, MLADecode)):
        raise ArgumentError(f"spec is a {type(spec).__name__}; give an attnc.Attention or attnc.MLADecode")
    if schedule is not None and not isinstance(schedule, Schedule):
        raise ArgumentError(
            f"schedule is a {type(schedule).__name__}; give an attnc.Schedule, "
            "such as kernel.report.schedule.replace(...)"
        )
    kernel = uncompiled(spec, target, schedule)
    kernel._entries.main_entry()
    return kernel


def uncompiled(
    spec: Attention | MLADecode, target: str, schedule: Schedule | None = None
) -> Kernel[Entries] | MLAKernel[Entries]:
    if isinstance(spec, MLADecode):
        trace = trace_mla(spec)
        return MLAKernel(LatentEntries(spec, trace, find_target(target), schedule), trace)
    trace = trace_spec(spec)
    return Kernel(Entries(spec, trace, find_target(target), schedule), trace)
