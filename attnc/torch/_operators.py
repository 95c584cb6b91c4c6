"""The operators in `torch.ops.attnc`, and the functions that call them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import has_torch_function

from attnc.compiler.lang.sources import tables_given
from attnc.compiler.lang.tracing import is_self_contained, trace
from attnc.kernels.latent import LATENT

from .._attention import attention as plain_attention
from .._captures import captures
from .._mla import mla_decode as plain_mla_decode
from .._spec import checked_out_dtype
from ..dtypes import LONG_NAMES
from ..errors import ArgumentError, Error
from ._packing import Packed, pack, unpack
from ._recording import record, record_program
from ._steps import replay

Options = dict[str, Any]

_NO_BACKWARD = (
    "attnc has no backward pass, so no gradient can flow through its attention; "
    "detach its inputs or use torch.no_grad(), and train with another implementation"
)
_NOT_FUNCTIONAL = ("workspace", "stream", "return_partials")
_ROLES = ("mask", "score", "program")


def attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """`attnc.attention`, as an operator that `torch.compile` and `torch.export` can hold in a graph.

    It takes the same arguments but `workspace`, `stream` and `return_partials`.
    """
    _refuse_side_effects("attention", options, _NOT_FUNCTIONAL)
    return attend(q, k, v, options)


def mla_decode(
    q: Tensor, kv_cache: Tensor, page_table: Tensor, kv_lens: Tensor, *, scale: float, **options: Any
) -> Any:
    """`attnc.mla_decode`, as an operator that `torch.compile` and `torch.export` can hold in a graph.

    It takes the same arguments but `out`, `workspace`, `stream` and `return_partials`.
    """
    _refuse_side_effects("mla_decode", options, ("out", *_NOT_FUNCTIONAL))
    options = {"page_table": page_table, "kv_lens": kv_lens, "scale": scale, **options}
    check_tensors(q=q, kv_cache=kv_cache)
    if _can_call_directly((q, kv_cache), options):
        return plain_mla_decode(q, kv_cache, **_replayed(options))
    out, lse = torch.ops.attnc.mla_decode(q, kv_cache, *_packed((q, kv_cache), options))
    return (out, lse) if options.get("return_lse") else out


def attend(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Any:
    """The options are `attnc.attention`'s, and two of this package's own.

    `recordings` maps "mask", "score" or "program" to a function that is recorded already. `out_order` lists
    the output's axes but the depth as they lie in memory, the outermost first.
    """
    check_tensors(q=q, k=k, v=v)
    if _can_call_directly((q, k, v), options):
        return _run_attention(q, k, v, options)
    out = options.get("out")
    arguments = (q, k, v, *_packed((q, k, v), {name: options[name] for name in options if name != "out"}))
    if out is not None:
        outs = list(out) if isinstance(out, tuple) else [out]
        _check_outs(outs, [q, k, v, *arguments[4]])
        lse = torch.ops.attnc.attention_into(outs, *arguments)
    elif options.get("program") is not None:
        *outs, lse = torch.ops.attnc.program(*arguments)
    else:
        *outs, lse = torch.ops.attnc.attention(*arguments)
    results = (*outs, lse) if options.get("return_lse") else tuple(outs)
    return results if len(results) > 1 else results[0]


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


def _can_call_directly(operands: tuple[Tensor, ...], options: Options) -> bool:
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
            "attnc computes no gradients, and does not run under torch.func's transforms or in forward-mode "
            "differentiation; call it outside of them"
        )
    packed = pack(_recorded(operands, options))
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
        depths, has_sinks = _depths(operands[0], operands[-1]), options.get("sinks") is not None
        recordings.update(record_program(program, score, mask, depths, has_sinks, tables))
    elif score is not None:
        recordings["score"] = record("score", score, tables)
    kept = {name: value for name, value in options.items() if name not in (*_ROLES, "tables")}
    return {**kept, "recordings": recordings}


def _replayed(options: Options) -> Options:
    options = dict(options)
    for role, recording in options.pop("recordings", {}).items():
        options[role], tables = replay(role, recording)
        if tables:
            options["tables"] = {**(options.get("tables") or {}), **tables}
    return options


def _run_attention(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Any:
    options = _replayed(options)
    if _out_order(options):
        options["out"] = tuple(_new_outputs(q, v, options))
    options.pop("out_order", None)
    options.pop("heads_outside", None)
    return plain_attention(q, k, v, **options)


def _out_order(options: Options) -> Any:
    """Programs that the first release exported have `heads_outside` instead."""
    return (0, 2, 1) if options.get("heads_outside") else options.get("out_order")


def _depths(q: Tensor, v: Tensor) -> tuple[int, int]:
    if min(q.ndim, v.ndim) < 3:
        raise ArgumentError(
            f"q and v have {q.ndim} and {v.ndim} axes; give [batch, tokens, heads, depth], "
            "or [total, heads, depth] with cu_seqlens_q"
        )
    return q.shape[-1], v.shape[-1]


def _new_outputs(q: Tensor, v: Tensor, options: Options) -> list[Tensor]:
    """The options hold functions, and not recordings."""
    if options.get("program") is None:
        return [_new_output(q, v.shape[-1:], options)]
    depth, v_depth = map(int, _depths(q, v))
    spec: Options = {"mask": options.get("mask"), "score": options.get("score")}
    spec["sinks"] = options.get("sinks") is not None
    with tables_given(options.get("tables")):
        traced = trace(options["program"], head_dim=depth, v_head_dim=v_depth, **spec)
    statistic = {**options, "out_dtype": "f32"}
    return [_new_output(q, (x.columns,), options if x.columns > 1 else statistic) for x in traced.outputs]


def _new_output(q: Tensor, columns: Sequence[int], options: Options) -> Tensor:
    dtype = _default_out_dtype(q)
    if options.get("out_dtype") is not None:
        dtype = getattr(torch, LONG_NAMES[checked_out_dtype(options["out_dtype"])])
    shape = (*q.shape[:-1], *columns)
    if order := _out_order(options):
        return torch.empty_permuted(shape, (*order, len(order)), dtype=dtype, device=q.device)
    return q.new_empty(shape, dtype=dtype)


def _default_out_dtype(q: Tensor) -> torch.dtype:
    return torch.bfloat16 if q.dtype == torch.float8_e4m3fn else q.dtype


def _fake_lse(q: Tensor, options: Options) -> Tensor:
    # The real call refuses a q of the wrong rank, in better words than a failure here would get.
    shape = (*q.shape[:-3], *q.shape[-2:-1], *q.shape[-3:-2]) if options.get("return_lse") else (0,)
    return q.new_empty(shape, dtype=torch.float32)


def _with_lse(q: Tensor, result: Any) -> tuple[Tensor, Tensor]:
    return result if isinstance(result, tuple) else (result, q.new_empty(0, dtype=torch.float32))


def _attention(q: Tensor, k: Tensor, v: Tensor, *packed: Any) -> tuple[Tensor, Tensor]:
    return _with_lse(q, _run_attention(q, k, v, unpack(*packed)))


def _fake_attention(q: Tensor, k: Tensor, v: Tensor, *packed: Any) -> tuple[Tensor, Tensor]:
    options = unpack(*packed)
    return _new_output(q, v.shape[-1:], options), _fake_lse(q, options)


def _program(q: Tensor, k: Tensor, v: Tensor, *packed: Any) -> list[Tensor]:
    """Return the outputs, and then the LSE, which is empty if it is not asked for."""
    return _listed(q, k, v, unpack(*packed))


def _listed(q: Tensor, k: Tensor, v: Tensor, options: Options) -> list[Tensor]:
    results = _run_attention(q, k, v, options)
    results = list(results) if isinstance(results, tuple) else [results]
    return results if options.get("return_lse") else [*results, _fake_lse(q, options)]


def _fake_program(q: Tensor, k: Tensor, v: Tensor, *packed: Any) -> list[Tensor]:
    options = _replayed(unpack(*packed))
    return [*_new_outputs(q, v, options), _fake_lse(q, options)]


def _attention_into(outs: list[Tensor], q: Tensor, k: Tensor, v: Tensor, *packed: Any) -> Tensor:
    *written, lse = _listed(q, k, v, {**unpack(*packed), "out": tuple(outs)})
    if len(written) != len(outs):
        raise ArgumentError(
            f"the program has {len(written)} outputs, and out has {len(outs)}; give a tuple of them all"
        )
    return lse


def _fake_attention_into(outs: list[Tensor], q: Tensor, k: Tensor, v: Tensor, *packed: Any) -> Tensor:
    return _fake_lse(q, unpack(*packed))


def _mla_decode(q: Tensor, kv_cache: Tensor, *packed: Any) -> tuple[Tensor, Tensor]:
    return _with_lse(q, plain_mla_decode(q, kv_cache, **_replayed(unpack(*packed))))


def _fake_mla_decode(q: Tensor, kv_cache: Tensor, *packed: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty((*q.shape[:-1], LATENT), dtype=_default_out_dtype(q)), _fake_lse(q, unpack(*packed))


# torch.compile traces the backward pass while it compiles the forward one. As an operator, the refusal waits
# until a gradient is really asked for.
@torch.library.custom_op("attnc::refuse_gradient", mutates_args=(), schema="(Tensor gradient) -> Tensor")
def _refuse_gradient(gradient: Tensor) -> Tensor:
    raise Error(_NO_BACKWARD)


_refuse_gradient.register_fake(lambda gradient: gradient.new_empty(()))


def _note_inputs(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    *operands, _, tensors, _, _ = inputs
    ctx.operand_count = len(operands)
    ctx.wanted = [(x.shape, x.dtype, x.device) if x.requires_grad else None for x in (*operands, *tensors)]


def _backward(ctx: Any, first: Any, *others: Tensor) -> tuple[Any, ...]:
    refusal = _refuse_gradient(first if others else first[0])
    gradients = [like and refusal.to(like[2], like[1]).expand(like[0]) for like in ctx.wanted]
    # PyTorch takes an empty list for one of tensors, and wants the same shape back.
    numbers: list[Any] = [[] if needs == [] else None for needs in ctx.needs_input_grad[-2:]]
    return *gradients[: ctx.operand_count], None, gradients[ctx.operand_count :], *numbers


def _define(
    name: str, operands: str, results: str, real: Callable[..., Any], fake: Callable[..., Any]
) -> None:
    schema = f"({operands}, str options, Tensor[] tensors, SymInt[] integers, float[] floats) -> {results}"
    mutated = ("outs",) if "!" in operands else ()
    operator = torch.library.custom_op(f"attnc::{name}", real, mutates_args=mutated, schema=schema)
    operator.register_fake(fake)
    if not mutated:
        operator.register_autograd(_backward, setup_context=_note_inputs)


_QKV = "Tensor q, Tensor k, Tensor v"
_define("attention", _QKV, "(Tensor, Tensor)", _attention, _fake_attention)
_define("program", _QKV, "Tensor[]", _program, _fake_program)
_define("attention_into", f"Tensor(a!)[] outs, {_QKV}", "Tensor", _attention_into, _fake_attention_into)
_define("mla_decode", "Tensor q, Tensor kv_cache", "(Tensor, Tensor)", _mla_decode, _fake_mla_decode)
