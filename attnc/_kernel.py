"""A compiled attention, and `compile`, which makes one."""

from __future__ import annotations

import os
from collections.abc import Mapping
from inspect import signature
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

from attnc.compiler import cache
from attnc.compiler.compiled import Compiled, Report
from attnc.compiler.lang.tracing import Trace
from attnc.compiler.schedule import Schedule
from attnc.compiler.targets import DEFAULT_TARGET, find_target
from attnc.runtime.arguments import Binding, Numbers
from attnc.runtime.frameworks import describe
from attnc.runtime.packing import PackedLaunch

from ._entries import Entries, EntrySet
from ._mla_spec import LatentEntries, MLADecode, trace_mla
from ._spec import Attention, trace_spec
from ._untraced import untraced
from .errors import ArgumentError, shown

if TYPE_CHECKING:
    from attnc.runtime.sequences import Read

_LARGEST_SCALE = 1e38  # so that it is still finite in FP32 when multiplied by log2(e)
_Entries = TypeVar("_Entries", bound=EntrySet)


class _KernelBase(Generic[_Entries]):
    """What kernels share, whatever arguments they are called with."""

    def __init__(self, entries: _Entries, trace: Trace) -> None:
        self._entries, self._executor = entries, entries.executor
        self._trace, self._sources = trace, trace.sources
        self._table_names = {source.name for source in trace.sources.values()}

    @property
    def entries(self) -> Mapping[str, Compiled]:
        """Every entry by name, the main one first. Looking one up compiles it."""
        return self._entries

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
        from attnc.bundles.build import save

        save(self._entries, self._trace, folder)

    def _check_keywords(self, arguments: Mapping[str, Any]) -> None:
        known = signature(type(self).__call__).parameters
        if unknown := sorted(arguments.keys() - known.keys()):
            raise ArgumentError(
                f"workspace_bytes got {unknown[0]}=; give only the arguments of the kernel's call"
            )

    def _inspect(self, call: Binding, read: Read) -> None:
        from ._inspection import inspect  # imports NumPy, which a plain call on a GPU does not need

        inspect(self._trace, call, read)

    def _sort(
        self,
        q: Any,
        k: Any,
        v: Any,
        scale: Any = None,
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
        tables: Any = None,
        num_splits: Any = None,
        return_lse: Any = False,
        return_partials: Any = False,
        out: Any = None,
        workspace: Any = None,
        cache_lens: Any = None,
    ) -> tuple[dict[str, Any], Numbers]:
        """Separate a call's arrays, under the launch plan's names, from its numbers.

        It runs on every call, where a loop over the optional arguments would be a tenth of the cost.
        """
        if cache_lens is not None:
            if kv_lens is not None:
                raise ArgumentError("kv_lens and cache_lens were both given; drop one of them")
            kv_lens = cache_lens
        arrays = {"q": q, "k": k} if v is None else {"q": q, "k": k, "v": v}
        if sinks is not None:
            arrays["sinks"] = listed("sinks", sinks)
        if cu_seqlens_q is not None:
            arrays["cu_seqlens_q"] = listed("cu_seqlens_q", cu_seqlens_q)
            if cu_seqlens_k is None and _is_self_attention(q, k):
                cu_seqlens_k = cu_seqlens_q
        if cu_seqlens_k is not None:
            arrays["cu_seqlens_k"] = listed("cu_seqlens_k", cu_seqlens_k)
        if q_lens is not None:
            arrays["q_lens"] = listed("q_lens", q_lens)
        if kv_lens is not None:
            arrays["kv_lens"] = listed("kv_lens" if cache_lens is None else "cache_lens", kv_lens)
        if page_table is not None:
            arrays["page_table"] = listed("page_table", page_table)
        if out is not None:
            arrays["out"] = out
        if workspace is not None:
            arrays["workspace"] = workspace
        if num_splits is not None and not (_is_integer(num_splits) and 0 <= num_splits < 2**16):
            raise ArgumentError(
                f"num_splits is {shown(num_splits)}; give an integer from 1 to 65535, or None"
            )
        numbers = (
            None if scale is None else _finite("scale", scale),
            None if q_offset is None else _offset("q_offset", q_offset, arrays),
            None if kv_offset is None else _offset("kv_offset", kv_offset, arrays),
            None if q_scale is None else _fp8_scale("q_scale", q_scale, arrays),
            None if k_scale is None else _fp8_scale("k_scale", k_scale, arrays),
            None if v_scale is None else _fp8_scale("v_scale", v_scale, arrays),
            0 if num_splits is None else int(num_splits),
            bool(return_lse),
            bool(return_partials),
            self._add_tables(tables, arrays) if self._sources or tables is not None else (),
            cache_lens is not None,
        )
        return arrays, tuple.__new__(Numbers, numbers)  # which skips a constructor in Python

    def _add_tables(self, tables: Any, arrays: dict[str, Any]) -> tuple[tuple[str, int], ...]:
        """Add the arrays that the program looks up to `arrays`, and return the sizes that it reads."""
        if tables is not None:
            if not isinstance(tables, Mapping):
                raise ArgumentError(f"tables is a {type(tables).__name__}; give a dict from names to arrays")
            for name in tables.keys() - self._table_names:
                known = ", ".join(sorted(filter(None, self._table_names))) or "none"
                raise ArgumentError(
                    f"tables has {name!r}, which no function reads; the named tables are: {known}"
                )
        sizes = []
        for name, source in self._sources.items():
            array = source.array
            if array is None:
                if tables is None or source.name not in tables:
                    raise ArgumentError(
                        f"a function reads table {source.name!r}; give tables={{{source.name!r}: array}}"
                    )
                array = tables[source.name]
            if source.row_length is not None:
                source.check_row_length(describe(source.label, array).shape)
            if source.size_of_axis is None:
                arrays[name] = array
                continue
            shape = describe(source.label, array).shape
            if len(shape) != source.ndim:
                raise ArgumentError(f"{source.label} has shape {list(shape)}; give {source.ndim} axes")
            sizes.append((name, shape[source.size_of_axis]))
        return tuple(sizes)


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
        q_scale: Any = None,
        k_scale: Any = None,
        v_scale: Any = None,
        q_offset: Any = None,
        kv_offset: Any = None,
        tables: Mapping[str, Any] | None = None,
        num_splits: int | None = None,
        return_lse: bool = False,
        return_partials: bool = False,
        out: Any = None,
        workspace: Any = None,
        stream: Any = None,
    ) -> Any:
        """The arguments and results are those of `attnc.attention`."""
        arrays, numbers = self._sort(
            q, k, v, scale, sinks, cu_seqlens_q, cu_seqlens_k, q_lens, kv_lens, page_table, q_scale, k_scale,
            v_scale, q_offset, kv_offset, tables, num_splits, return_lse, return_partials, out, workspace,
            cache_lens,
        )  # fmt: skip
        return self._executor.run(arrays, numbers, stream, self._inspect)

    def workspace_bytes(self, q: Any, k: Any, v: Any, *, stream: Any = None, **arguments: Any) -> int:
        """Return the size of `workspace=` for a call with these arguments. It reads no array's contents."""
        self._check_keywords(arguments)
        return self._executor.workspace_bytes(*self._sort(q, k, v, **arguments))

    def _rehearse(self, q: Any, k: Any, v: Any, **arguments: Any) -> list[PackedLaunch]:
        return self._executor.rehearse(*self._sort(q, k, v, **arguments))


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
        sinks: Any = None,
        cu_seqlens_q: Any = None,
        q_scale: Any = None,
        kv_scale: Any = None,
        q_offset: Any = None,
        kv_offset: Any = None,
        tables: Mapping[str, Any] | None = None,
        num_splits: int | None = None,
        return_lse: bool = False,
        return_partials: bool = False,
        out: Any = None,
        workspace: Any = None,
        stream: Any = None,
    ) -> Any:
        """The arguments and results are those of `attnc.mla_decode`."""
        arrays, numbers = self._sort_latent(
            q, kv_cache, page_table, kv_lens, scale, sinks, cu_seqlens_q, q_scale, kv_scale,
            q_offset, kv_offset, tables, num_splits, return_lse, return_partials, out, workspace,
        )  # fmt: skip
        return self._executor.run(arrays, numbers, stream, self._inspect)

    def workspace_bytes(self, *arrays: Any, stream: Any = None, **arguments: Any) -> int:
        """Return the size of `workspace=` for a call with these arguments. It reads no array's contents."""
        self._check_keywords(arguments)
        return self._executor.workspace_bytes(*self._sort_latent(*arrays, **arguments))

    def _rehearse(self, *arrays: Any, **arguments: Any) -> list[PackedLaunch]:
        return self._executor.rehearse(*self._sort_latent(*arrays, **arguments))

    def _sort_latent(
        self,
        q: Any,
        kv_cache: Any,
        page_table: Any,
        kv_lens: Any,
        scale: Any = 1.0,  # a workspace's size does not depend on it
        sinks: Any = None,
        cu_seqlens_q: Any = None,
        q_scale: Any = None,
        kv_scale: Any = None,
        q_offset: Any = None,
        kv_offset: Any = None,
        tables: Any = None,
        num_splits: Any = None,
        return_lse: Any = False,
        return_partials: Any = False,
        out: Any = None,
        workspace: Any = None,
    ) -> tuple[dict[str, Any], Numbers]:
        if scale is None:
            raise ArgumentError("scale is None; give the model's softmax scale, which is not 576 ** -0.5")
        if page_table is None or kv_lens is None:
            name, shape = ("page_table", "batch, max_pages") if page_table is None else ("kv_lens", "batch")
            raise ArgumentError(f"{name} is None; give int32 or int64 of shape [{shape}]")
        token_scales = None
        if isinstance(kv_scale, Real):
            kv_scale = _finite("kv_scale", kv_scale)
        elif self._entries.format and self._entries.format.has_scale_array:
            token_scales, kv_scale = kv_scale, None
        else:
            kv_scale = listed("kv_scale", kv_scale)
        arrays, numbers = self._sort(
            q, kv_cache, None, scale, sinks, None, None, None, kv_lens, page_table, q_scale, kv_scale,
            None, q_offset, kv_offset, tables, num_splits, return_lse, return_partials, out, workspace,
        )  # fmt: skip
        if cu_seqlens_q is not None:
            arrays["cu_seqlens_q"] = listed("cu_seqlens_q", cu_seqlens_q)
        if token_scales is not None:
            arrays["kv_scales"] = listed("kv_scale", token_scales)
        return arrays, numbers


def _is_self_attention(q: Any, k: Any) -> bool:
    q_shape, k_shape = tuple(getattr(q, "shape", ())), tuple(getattr(k, "shape", ()))
    return len(q_shape) == len(k_shape) == 3 and q_shape[:1] == k_shape[:1]


def listed(name: str, array: Any) -> Any:
    """Let a list stand for a host array."""
    if not isinstance(array, (list, tuple)):
        return array
    import numpy as np

    try:
        return np.asarray(
            array, np.float32 if name == "sinks" or name.endswith("_scale") else None if array else np.int32
        )
    except (TypeError, ValueError, OverflowError) as error:
        raise ArgumentError(f"{name} is not a list of numbers ({error}); give an array") from None


def _is_integer(value: Any) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def _finite(name: str, value: Any) -> float:
    is_number = type(value) is float or isinstance(value, Real)
    if not (is_number and abs(value) <= _LARGEST_SCALE):
        raise ArgumentError(
            f"{name} is {shown(value)}; give a finite Python number, at most {_LARGEST_SCALE} in size"
        )
    return float(value)


def _offset(name: str, value: Any, arrays: dict[str, Any]) -> int | None:
    if _is_integer(value):
        return int(value)
    if isinstance(value, Real):
        raise ArgumentError(
            f"{name} is {shown(value)}; give an integer, or an array with one for each sequence"
        )
    arrays[f"{name}s"] = listed(name, value)
    return None


def _fp8_scale(name: str, value: Any, arrays: dict[str, Any]) -> float | None:
    if isinstance(value, Real):
        return _finite(name, value)
    arrays[name] = listed(name, value)
    return None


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
    kernel: Kernel[Entries] | MLAKernel[Entries]
    if isinstance(spec, MLADecode):
        trace = trace_mla(spec)
        kernel = MLAKernel(LatentEntries(spec, trace, find_target(target), schedule), trace)
    else:
        trace = trace_spec(spec)
        kernel = Kernel(Entries(spec, trace, find_target(target), schedule), trace)
    kernel._entries.main_entry()
    return kernel
