"""The operators in `torch.ops.attnc`, and the functions that call them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import has_torch_function

from attnc.compiler.lang.sources import tables_given
from attnc.compiler.lang.tracing import Trace, is_self_contained, trace
from attnc.kernels.formats import KV_FORMATS, find_kv_format
from attnc.kernels.latent import DEPTH, LATENT
from attnc.kernels.programs import softmax_attention

from .._attention import attention as plain_attention
from .._captures import captures
from .._mla import mla_decode as plain_mla_decode
from .._spec import checked_out_dtype
from ..dtypes import LONG_NAMES
from ..errors import ArgumentError, Error
from ._packing import Packed, pack, unpack
from ._recording import record, record_program
from ._scalars import number
from ._steps import replay

Options = dict[str, Any]

OWN_OPTIONS = ("out_order", "heads_outside", "keeps_lse", "deterministic")
QKV_SCHEMA = "Tensor q, Tensor k, Tensor v"
MLA_SCHEMA = "Tensor q, Tensor kv_cache"
PACKED_SCHEMA = "str options, Tensor[] tensors, SymInt[] integers, float[] floats"

_NOT_FUNCTIONAL = ("workspace", "stream", "return_partials")
_ROLES = ("mask", "score", "program")
_REMEMBERED = 256


def attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """`attnc.attention`, as an operator that has gradients and that a graph can hold.

    It takes the same arguments but `workspace`, `stream` and `return_partials`. With `deterministic=True`,
    gradients repeat bit for bit. `dropout_p` draws its seed from PyTorch's generator, unless one is given.
    """
    _refuse_side_effects("attention", options, _NOT_FUNCTIONAL)
    check_tensors(q=q, k=k, v=v)
    is_wide = q.dtype == torch.float32 or k.dtype == torch.float32 or v.dtype == torch.float32
    if is_wide and options.get("page_table") is None and options.get("out") is None:
        q, k, v = autocast(q, k, v)
    if options.get("dropout_p") is not None:
        options.update(dropout(q, "dropout_p", options["dropout_p"], options.get("dropout_seed")))
    return attend(q, k, v, options)


def autocast(*tensors: Tensor) -> list[Tensor]:
    """Round as PyTorch's own attention does under `torch.autocast`."""
    device = tensors[0].device.type
    if device not in ("cpu", "cuda") or not torch.is_autocast_enabled(device):
        return list(tensors)
    dtype = torch.get_autocast_dtype(device)
    castable = (torch.float32, torch.float16, torch.bfloat16)
    return [tensor.to(dtype) if tensor.dtype in castable else tensor for tensor in tensors]


def dropout(q: Tensor, name: str, probability: Any, seed: Any = None) -> Options:
    """Drawn on the device, the seed is new in each replay of a CUDA graph, and checkpointing repeats it."""
    if (probability := number(name, probability)) == 0:
        return {}
    if not 0 < probability <= 1:
        raise ArgumentError(f"{name} is {probability}; give a probability, from 0 to 1")
    if seed is None:
        seed = torch.randint(1 << 62, (2,), device=q.device)
    return {"dropout_p": probability, "dropout_seed": seed}


def mla_decode(
    q: Tensor,
    kv_cache: Tensor,
    page_table: Tensor | None,
    kv_lens: Tensor | None,
    *,
    scale: float,
    **options: Any,
) -> Any:
    """`attnc.mla_decode`, as an operator that `torch.compile` and `torch.export` can hold in a graph.

    It takes the same arguments but `out`, `workspace`, `stream` and `return_partials`. With `indices` it has
    gradients, which repeat bit for bit with `deterministic=True`.
    """
    _refuse_side_effects("mla_decode", options, ("out", *_NOT_FUNCTIONAL))
    options = {"page_table": page_table, "kv_lens": kv_lens, "scale": scale, **options}
    check_tensors(q=q, kv_cache=kv_cache)
    if can_call_directly((q, kv_cache), options):
        return run_mla(q, kv_cache, options)
    packed = _packed((q, kv_cache, _like_values(q, options)), options)
    operator = torch.ops.attnc.mla_decode if options.get("program") is None else torch.ops.attnc.mla_program
    *outs, lse = operator(q, kv_cache, *packed)
    results = (*outs, lse) if options.get("return_lse") else tuple(outs)
    return results if len(results) > 1 else results[0]


def _like_values(q: Tensor, options: Options) -> Tensor:
    """MLA's values are no array of their own."""
    return q[..., : options.get("v_head_dim") or LATENT]


def run_mla(q: Tensor, kv_cache: Tensor, options: Options) -> Any:
    options = replayed(options)
    for name in ("keeps_lse", "deterministic"):
        options.pop(name, None)
    return plain_mla_decode(q, kv_cache, **options)


def mla_facts(q: Tensor, options: Options) -> Facts:
    q = _by_values(q, options)
    return facts_of(q, _like_values(q, options), {**options, "cache": None})


def _by_values(q: Tensor, options: Options) -> Tensor:
    """Quantized rows have more bytes than values."""
    is_quantized = not q.is_floating_point() or (
        options.get("cache") == "fp8_token" and q.element_size() == 1
    )
    return q[..., :DEPTH] if is_quantized else q


def attend(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Any:
    """The options are `attnc.attention`'s, and this package's own.

    `recordings` maps "mask", "score" or "program" to a function that is recorded already. `out_order` lists
    the output's axes but the depth as they lie in memory, the outermost first. `deterministic` is for the
    backward pass, and so is `keeps_lse`, which has an operator return any LSE that there is.
    """
    check_tensors(q=q, k=k, v=v)
    if can_call_directly((q, k, v), options):
        return run_attention(q, k, v, options)
    if options.get("return_tile_map"):
        raise ArgumentError(
            "the operator cannot return a tile map; get one from attnc.attention, and give it as tile_map="
        )
    out = options.get("out")
    arguments = (q, k, v, *_packed((q, k, v), {name: options[name] for name in options if name != "out"}))
    if out is not None:
        outs = list(out) if isinstance(out, tuple) else [out]
        _check_outs(outs, [q, k, v, *arguments[4]])
        lse = _write_into(outs, arguments)
    elif options.get("program") is not None:
        *outs, lse = torch.ops.attnc.program(*arguments)
    else:
        *outs, lse = torch.ops.attnc.attention(*arguments)
    results = (*outs, lse) if options.get("return_lse") else tuple(outs)
    return results if len(results) > 1 else results[0]


def _write_into(outs: list[Tensor], arguments: tuple[Any, ...]) -> Tensor:
    """Return the LSE. No operator writes two tensors, for the reason that `_append.py` gives."""
    if len(outs) == 1:
        return torch.ops.attnc.attention_into(outs[0], *arguments)
    *results, lse = torch.ops.attnc.program(*arguments)
    _check_count(len(results), len(outs))
    for out, result in zip(outs, results):
        if (out.shape, out.dtype) != (result.shape, result.dtype):
            raise ArgumentError(
                f"out is {out.dtype}{list(out.shape)}; give {result.dtype}{list(result.shape)}"
            )
    for out, result in zip(outs, results):
        out.copy_(result)
    return lse


def _check_count(outputs: int, given: int) -> None:
    if outputs != given:
        raise ArgumentError(
            f"the program has {outputs} outputs, and out has {given}; give a tuple of them all"
        )


def _check_outs(outs: list[Any], inputs: list[Tensor]) -> None:
    for out in outs:
        check_tensors(out=out)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*outs, *inputs)):
        raise ArgumentError(
            "out was given, and a tensor requires a gradient, which cannot flow through out=; "
            "drop out, or use torch.no_grad()"
        )


def check_tensors(**tensors: Any) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise ArgumentError(f"{name} is a {type(tensor).__name__}; give a PyTorch tensor")
        if tensor.is_nested:
            raise ArgumentError(
                f"{name} is a nested tensor, which attnc does not take; "
                "give its values and offsets to flash_attn_varlen_func"
            )


def _refuse_side_effects(function: str, options: Options, names: tuple[str, ...]) -> None:
    for name in names:
        value = options.pop(name, None)
        if value is not None and value is not False:
            raise ArgumentError(f"the operator takes no {name}; drop it, or call attnc.{function} instead")


def is_unwatched(operands: tuple[Tensor, ...]) -> bool:
    """The dispatcher costs more than the launch, so calls go around it when nothing is watching."""
    if torch.compiler.is_compiling() or torch._C._is_tracing() or _is_transformed():
        return False
    return type(operands[0]) is Tensor and not (operands[0].is_meta or has_torch_function(operands))


def can_call_directly(operands: tuple[Tensor, ...], options: Options) -> bool:
    if not is_unwatched(operands):
        return False
    if not torch.is_grad_enabled():
        return True
    functions = [options[role] for role in _ROLES if not is_self_contained(options.get(role))]
    captured = captures(*functions) if functions else None
    if functions and captured is None:  # only recording them shows which tensors they read
        return False
    arrays = (*operands, *_tensors_in(options), *(captured.arrays if captured else ()))
    return not any(getattr(array, "requires_grad", False) for array in arrays)


def _is_transformed() -> bool:
    return bool(forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active())


def _packed(operands: tuple[Tensor, ...], options: Options) -> Packed:
    if _is_transformed():  # PyTorch would take a custom operator's tangent to be 0
        raise Error(
            "attnc does not run under torch.func's transforms or in forward-mode differentiation; "
            "call it outside of them, and use torch.autograd.grad or backward()"
        )
    options = _recorded(operands, options)
    if torch.is_grad_enabled() and any(x.requires_grad for x in (*operands, *_tensors_in(options))):
        options["keeps_lse" if "program" in options["recordings"] else "return_lse"] = True
    packed = pack(options)
    # One meta tensor would make PyTorch return the results' memory without running anything.
    if not operands[0].is_meta and any(tensor.is_meta for tensor in (*operands, *packed[1])):
        raise ArgumentError(
            "an argument, or a tensor that a function reads, is on meta; put it on q's device"
        )
    return packed


def _tensors_in(options: Options) -> list[Tensor]:
    tables, out = options.get("tables"), options.get("out")
    values = [*options.values(), *(tables.values() if isinstance(tables, Mapping) else ())]
    values += out if isinstance(out, tuple) else ()
    for _, tensors, _, _ in options.get("recordings", {}).values():
        values += tensors
    return [value for value in values if isinstance(value, Tensor)]


def _recorded(operands: tuple[Tensor, ...], options: Options) -> Options:
    recordings, tables = dict(options.get("recordings", {})), options.get("tables")
    mask, score, program = options.get("mask"), options.get("score"), options.get("program")
    if mask is not None:
        recordings["mask"] = record("mask", mask, tables)
    if program is not None:
        depths, has_sinks = _depths(operands[0], operands[-1], options), options.get("sinks") is not None
        recordings.update(record_program(program, score, mask, depths, has_sinks, tables))
    elif score is not None:
        recordings["score"] = record("score", score, tables)
    kept = {name: value for name, value in options.items() if name not in (*_ROLES, "tables")}
    return {**kept, "recordings": recordings}


def replayed(options: Options) -> Options:
    options = dict(options)
    for role, recording in options.pop("recordings", {}).items():
        options[role], tables = replay(role, recording)
        if tables:
            options["tables"] = {**(options.get("tables") or {}), **tables}
    return options


def run_attention(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Any:
    options = replayed(options)
    if _out_order(options):
        options["out"] = tuple(_new_outputs(q, v, options))
    for name in OWN_OPTIONS:
        options.pop(name, None)
    return plain_attention(q, k, v, **options)


def _out_order(options: Options) -> Any:
    """Programs that the first release exported have `heads_outside` instead."""
    return (0, 2, 1) if options.get("heads_outside") else options.get("out_order")


def _depths(q: Tensor, v: Tensor, options: Options) -> tuple[int, int]:
    if min(q.ndim, v.ndim) < 3:
        raise ArgumentError(
            f"q and v have {q.ndim} and {v.ndim} axes; give [batch, tokens, heads, depth], "
            "or [total, heads, depth] with cu_seqlens_q"
        )
    return q.shape[-1], _value_columns(v, options)[0]


def _value_columns(v: Tensor, options: Options) -> Sequence[int]:
    """The call itself refuses a width that the format does not have."""
    if options.get("cache") not in tuple(KV_FORMATS) or not v.ndim:
        return v.shape[-1:]
    return [find_kv_format(options["cache"]).depth(int(v.shape[-1])) or v.shape[-1]]


def _new_outputs(q: Tensor, v: Tensor, options: Options) -> list[Tensor]:
    """The options hold functions, and not recordings."""
    if options.get("program") is None:
        return [_new_output(q, _value_columns(v, options), options)]
    statistic, outputs = {**options, "out_dtype": "f32"}, _traced(q, v, options).outputs
    return [_new_output(q, (x.columns,), options if x.columns > 1 else statistic) for x in outputs]


def _traced(q: Tensor, v: Tensor, options: Options) -> Trace:
    depth, v_depth = map(int, _depths(q, v, options))
    spec: Options = {"mask": options.get("mask"), "score": options.get("score")}
    spec["sinks"] = options.get("sinks") is not None
    with tables_given(options.get("tables")):
        return trace(options.get("program") or softmax_attention, head_dim=depth, v_head_dim=v_depth, **spec)


class Facts(NamedTuple):
    has_lse: bool
    differentiable: frozenset[str]  # by the names that `kernel.backward` has for them


_facts: dict[tuple[Any, ...], Facts] = {}


def facts_of(q: Tensor, v: Tensor, options: Options) -> Facts:
    """The options hold replayed functions, which never change."""
    key = *map(options.get, _ROLES), options.get("sinks") is None, *map(int, _depths(q, v, options))
    if (facts := _facts.get(key)) is None:
        traced = _traced(q, v, options)
        tables = (each.name for each in traced.sources.values() if each.name and each.size_of_axis is None)
        if len(_facts) >= _REMEMBERED:
            _facts.clear()
        facts = _facts[key] = Facts(
            len(traced.softmaxes) == 1, frozenset(["sinks", *traced.operands, *tables])
        )
    return facts


def _keeping_lse(q: Tensor, v: Tensor, options: Options) -> Options:
    options = replayed(options)
    keeps = options.get("keeps_lse") and facts_of(q, v, options).has_lse
    return {**options, "return_lse": True} if keeps else options


def _new_output(q: Tensor, columns: Sequence[int], options: Options) -> Tensor:
    dtype = _default_out_dtype(q)
    if options.get("out_dtype") is not None:
        dtype = getattr(torch, LONG_NAMES[checked_out_dtype(options["out_dtype"])])
    shape = (*q.shape[:-1], *columns)
    if order := _out_order(options):
        return torch.empty_permuted(shape, (*order, len(order)), dtype=dtype, device=q.device)
    return q.new_empty(shape, dtype=dtype)


def _default_out_dtype(q: Tensor) -> torch.dtype:
    return torch.bfloat16 if q.element_size() == 1 else q.dtype


def _fake_lse(q: Tensor, options: Options) -> Tensor:
    # The real call refuses a q of the wrong rank, in better words than a failure here would get.
    shape = (*q.shape[:-3], *q.shape[-2:-1], *q.shape[-3:-2]) if options.get("return_lse") else (0,)
    return q.new_empty(shape, dtype=torch.float32)


def _with_lse(q: Tensor, result: Any) -> tuple[Tensor, Tensor]:
    return result if isinstance(result, tuple) else (result, q.new_empty(0, dtype=torch.float32))


def _attention(q: Tensor, k: Tensor, v: Tensor, *packed: Any) -> tuple[Tensor, Tensor]:
    return _with_lse(q, run_attention(q, k, v, unpack(*packed)))


def _fake_attention(q: Tensor, k: Tensor, v: Tensor, *packed: Any) -> tuple[Tensor, Tensor]:
    options = unpack(*packed)
    return _new_output(q, _value_columns(v, options), options), _fake_lse(q, options)


def _program(q: Tensor, k: Tensor, v: Tensor, *packed: Any) -> list[Tensor]:
    """Return the outputs, and then the LSE, which is empty if it is not asked for."""
    return _listed(q, k, v, _keeping_lse(q, v, unpack(*packed)))


def _listed(q: Tensor, k: Tensor, v: Tensor, options: Options) -> list[Tensor]:
    results = run_attention(q, k, v, options)
    results = list(results) if isinstance(results, tuple) else [results]
    return results if options.get("return_lse") else [*results, _fake_lse(q, options)]


def _fake_program(q: Tensor, k: Tensor, v: Tensor, *packed: Any) -> list[Tensor]:
    options = _keeping_lse(q, v, unpack(*packed))
    return [*_new_outputs(q, v, options), _fake_lse(q, options)]


def _attention_into(out: Tensor, q: Tensor, k: Tensor, v: Tensor, *packed: Any) -> Tensor:
    *written, lse = _listed(q, k, v, {**unpack(*packed), "out": (out,)})
    _check_count(len(written), 1)
    return lse


def _fake_attention_into(out: Tensor, q: Tensor, k: Tensor, v: Tensor, *packed: Any) -> Tensor:
    return _fake_lse(q, unpack(*packed))


def _mla_decode(q: Tensor, kv_cache: Tensor, *packed: Any) -> tuple[Tensor, Tensor]:
    return _with_lse(q, run_mla(q, kv_cache, unpack(*packed)))


def _fake_mla_decode(q: Tensor, kv_cache: Tensor, *packed: Any) -> tuple[Tensor, Tensor]:
    options = unpack(*packed)
    return _new_output(q, _like_values(q, options).shape[-1:], options), _fake_lse(q, options)


def _keeping_mla_lse(q: Tensor, options: Options) -> Options:
    options = replayed(options)
    keeps = options.get("keeps_lse") and mla_facts(q, options).has_lse
    return {**options, "return_lse": True} if keeps else options


def _mla_program(q: Tensor, kv_cache: Tensor, *packed: Any) -> list[Tensor]:
    options = _keeping_mla_lse(q, unpack(*packed))
    results = run_mla(q, kv_cache, options)
    results = list(results) if isinstance(results, tuple) else [results]
    return results if options.get("return_lse") else [*results, _fake_lse(q, options)]


def _fake_mla_program(q: Tensor, kv_cache: Tensor, *packed: Any) -> list[Tensor]:
    options = _keeping_mla_lse(q, unpack(*packed))
    q = _by_values(q, options)
    return [*_new_outputs(q, _like_values(q, options), options), _fake_lse(q, options)]


def _define(
    name: str, operands: str, results: str, real: Callable[..., Any], fake: Callable[..., Any]
) -> None:
    """`_gradients.py` adds their derivatives."""
    schema, mutated = f"({operands}, {PACKED_SCHEMA}) -> {results}", ("out",) if "!" in operands else ()
    torch.library.custom_op(f"attnc::{name}", real, mutates_args=mutated, schema=schema).register_fake(fake)


_define("attention", QKV_SCHEMA, "(Tensor, Tensor)", _attention, _fake_attention)
_define("program", QKV_SCHEMA, "Tensor[]", _program, _fake_program)
_define("attention_into", f"Tensor(a!) out, {QKV_SCHEMA}", "Tensor", _attention_into, _fake_attention_into)
_define("mla_decode", MLA_SCHEMA, "(Tensor, Tensor)", _mla_decode, _fake_mla_decode)
_define("mla_program", MLA_SCHEMA, "Tensor[]", _mla_program, _fake_mla_program)
