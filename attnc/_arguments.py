"""Sorts a public call's arguments into the arrays and numbers that a signature binds."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

from attnc.compiler.lang.sources import Source
from attnc.kernels.lists import BLOCK_LISTS, COUNTS
from attnc.kernels.signatures import output_name
from attnc.runtime.call import Numbers

from .errors import ArgumentError, shown

_LARGEST_SCALE = 1e38  # so that it is still finite in FP32 when multiplied by log2(e)
_BLOCK_ARRAYS = [name for entries in BLOCK_LISTS for name in (entries, COUNTS[entries])]


class Captured(NamedTuple):
    """An array that a function holds, in place of the one that it held when it was traced."""

    array: Any
    name: None = None


def sort_arguments(
    sources: Mapping[str, Source | Captured],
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
    k_scale_label: str = "k_scale",
    max_q_len: Any = None,
    dropout_p: Any = None,
    dropout_seed: Any = None,
    key_blocks: Any = None,
    *,
    k_block_scale: Any = None,
    v_block_scale: Any = None,
    out_scale: Any = None,
    tile_map: Any = None,
    return_tile_map: Any = False,
) -> tuple[dict[str, Any], Numbers]:
    """It runs on every call, where a loop over the optional arguments would be a tenth of the cost."""
    arrays = {"q": q, "k": k} if v is None else {"q": q, "k": k, "v": v}
    numbers: Numbers = () if scale is None else (("scale", finite("scale", scale)),)
    if sinks is not None:
        arrays["sinks"] = listed("sinks", sinks)
    if cu_seqlens_q is not None:
        arrays["cu_seqlens_q"] = listed("cu_seqlens_q", cu_seqlens_q)
    if cu_seqlens_k is not None:
        arrays["cu_seqlens_k"] = listed("cu_seqlens_k", cu_seqlens_k)
    if q_lens is not None:
        arrays["q_lens"] = listed("q_lens", q_lens)
    if kv_lens is not None:
        arrays["kv_lens"] = listed("kv_lens", kv_lens)
    if cache_lens is not None:
        arrays["cache_lens"] = listed("cache_lens", cache_lens)
    if page_table is not None:
        arrays["page_table"] = listed("page_table", page_table)
    if key_blocks is not None:
        arrays |= block_arrays(key_blocks)
    if tile_map is not None:
        arrays["tile_map"] = tile_map
    if return_tile_map:
        numbers += (("return_tile_map", 1),)
    if q_offset is not None:
        numbers += _offset("q_offset", q_offset, arrays)
    if kv_offset is not None:
        numbers += _offset("kv_offset", kv_offset, arrays)
    if q_scale is not None:
        numbers += _fp8_scale("q_scale", "q_scale", q_scale, arrays)
    if k_scale is not None:
        numbers += _fp8_scale("k_scale", k_scale_label, k_scale, arrays)
    if v_scale is not None:
        numbers += _fp8_scale("v_scale", "v_scale", v_scale, arrays)
    if out_scale is not None:
        numbers += _fp8_scale("out_scale", "out_scale", out_scale, arrays)
    if k_block_scale is not None:
        arrays["k_block_scale"] = k_block_scale
    if v_block_scale is not None:
        arrays["v_block_scale"] = v_block_scale
    if sources or tables is not None:
        arrays |= _tables(sources, tables)
    if isinstance(out, tuple):
        arrays |= {output_name(number): each for number, each in enumerate(out) if each is not None}
    elif out is not None:
        arrays["out"] = out
    if workspace is not None:
        arrays["workspace"] = workspace
    if max_q_len is not None:
        if not _is_integer(max_q_len):
            raise ArgumentError(f"max_q_len is {shown(max_q_len)}; give a Python integer, or None")
        numbers += (("max_q_len", int(max_q_len)),)
    if dropout_p is not None and (probability := finite("dropout_p", dropout_p)):
        numbers += (("dropout_p", probability),)
        if dropout_seed is not None:
            arrays["dropout_seed"] = listed("dropout_seed", dropout_seed)
    if num_splits is not None:
        if not (_is_integer(num_splits) and 0 <= num_splits < 2**16):
            raise ArgumentError(
                f"num_splits is {shown(num_splits)}; give an integer from 1 to 65535, or None"
            )
        numbers += (("num_splits", int(num_splits)),)
    if return_lse:
        numbers += (("return_lse", 1),)
    if return_partials:
        numbers += (("return_partials", 1),)
    return arrays, numbers


def draft_tokens(q: Any, max_q_len: Any) -> int | None:
    """Return 1 or 4, if no sequence has more queries. A quantized cache has quicker kernels then."""
    shape: Any = getattr(q, "shape", ())
    most = shape[1] if len(shape) == 4 else max_q_len
    return None if type(most) is not int or most > 4 else 4 if most > 1 else 1


def _tables(sources: Mapping[str, Source | Captured], tables: Any) -> dict[str, Any]:
    """Return the arrays that the program looks up."""
    if tables is None and all(source.array is not None for source in sources.values()):
        return {key: source.array for key, source in sources.items()}
    if not isinstance(tables := {} if tables is None else tables, (dict, Mapping)):
        raise ArgumentError(f"tables is a {type(tables).__name__}; give a dict from names to arrays")
    names = {source.name for source in sources.values()}
    for name in tables.keys() - names:
        known = ", ".join(sorted(filter(None, names))) or "none"
        raise ArgumentError(f"tables has {name!r}, which no function reads; the named tables are: {known}")
    for source in sources.values():
        if source.array is None and source.name not in tables:
            raise ArgumentError(
                f"a function reads table {source.name!r}; give tables={{{source.name!r}: array}}"
            )
    return {key: tables[each.name] if each.array is None else each.array for key, each in sources.items()}


def block_arrays(key_blocks: Any) -> dict[str, Any]:
    """It is an array, or a tuple of one or two lists, each followed by its counts."""
    if not (isinstance(key_blocks, tuple) and key_blocks and hasattr(key_blocks[0], "shape")):
        return {"key_blocks": listed("key_blocks", key_blocks)}
    if len(key_blocks) not in (2, 4):
        raise ArgumentError(
            f"key_blocks is a tuple of {len(key_blocks)}; give an array, (lists, counts), "
            "or (lists, counts, full lists, full counts)"
        )
    return {name: array for name, array in zip(_BLOCK_ARRAYS, key_blocks) if array is not None}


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


def finite(name: str, value: Any) -> float:
    is_number = type(value) is float or isinstance(value, Real)
    if not (is_number and abs(value) <= _LARGEST_SCALE):
        raise ArgumentError(
            f"{name} is {shown(value)}; give a finite Python number, at most {_LARGEST_SCALE} in size"
        )
    return float(value)


def _offset(name: str, value: Any, arrays: dict[str, Any]) -> Numbers:
    if _is_integer(value):
        return ((name, int(value)),)
    if isinstance(value, Real):
        raise ArgumentError(
            f"{name} is {shown(value)}; give an integer, or an array with one for each sequence"
        )
    arrays[f"{name}s"] = listed(name, value)
    return ()


def _fp8_scale(name: str, label: str, value: Any, arrays: dict[str, Any]) -> Numbers:
    if isinstance(value, Real):
        return ((f"{name}_value", finite(label, value)),)
    arrays[name] = listed(label, value)
    return ()
