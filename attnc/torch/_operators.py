"""`attnc::attention` and `attnc::mla_decode`, and the functions that call them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attnc.compiler.lang.tracing import is_self_contained
from attnc.kernels.latent import LATENT

from .._attention import attention as plain_attention
from .._mla import mla_decode as plain_mla_decode
from .._spec import checked_out_dtype
from ..dtypes import LONG_NAMES
from ..errors import ArgumentError, Error
from ._packing import pack, unpack
from ._recording import record, replay

Options = dict[str, Any]

_NO_BACKWARD = (
    "attnc has no backward pass, so no gradient can flow through its attention; "
    "detach its inputs or use torch.no_grad(), and train with another implementation"
)
_NOT_FUNCTIONAL = ("out", "workspace", "stream", "return_partials")
_ROLES = ("mask", "score")


def attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """`attnc.attention`, as an operator that `torch.compile` and `torch.export` can hold in a graph.

    It takes the same arguments but `out`, `workspace`, `stream` and `return_partials`.
    """
    _refuse_side_effects("attention", options)
    return attend(q, k, v, options)


def mla_decode(
    q: Tensor, kv_cache: Tensor, page_table: Tensor, kv_lens: Tensor, *, scale: float, **options: Any
) -> Any:
    """`attnc.mla_decode`, as an operator that `torch.compile` and `torch.export` can hold in a graph.

    It takes the same arguments but `out`, `workspace`, `stream` and `return_partials`.
    """
    _refuse_side_effects("mla_decode", options)
    options = {"page_table": page_table, "kv_lens": kv_lens, "scale": scale, **options}
    check_tensors(q=q, kv_cache=kv_cache)
    if _can_call_directly((q, kv_cache), options):
        return plain_mla_decode(q, kv_cache, **_replayed(options))
    return _call(torch.ops.attnc.mla_decode, (q, kv_cache), options)


def attend(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Any:
    """The options are `attnc.attention`'s, and two of this package's own.

    `recordings` maps "mask" or "score" to a function that is recorded already. `out_order` lists the
    output's axes but the depth as they lie in memory, the outermost first.
    """
    check_tensors(q=q, k=k, v=v)
    if _can_call_directly((q, k, v), options):
        return _run_attention(q, k, v, options)
    return _call(torch.ops.attnc.attention, (q, k, v), options)


def check_tensors(**tensors: Any) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise ArgumentError(f"{name} is a {type(tensor).__name__}; give a PyTorch tensor")
        if tensor.is_nested:
            raise ArgumentError(
                f"{name} is a nested tensor, which attnc does not take; "
                "give its values and offsets to flash_attn_varlen_func"
            )


def _refuse_side_effects(function: str, options: Options) -> None:
    for name in _NOT_FUNCTIONAL:
        value = options.pop(name, None)
        if value is not None and value is not False:
            raise ArgumentError(f"the operator takes no {name}; drop it, or call attnc.{function} instead")


def _can_call_directly(operands: tuple[Tensor, ...], options: Options) -> bool:
    """The dispatcher costs more than the launch, so go around it when nothing is watching."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or _is_transformed():
        return False
    if type(operands[0]) is not Tensor or operands[0].is_meta or torch.overrides.has_torch_function(operands):
        return False
    if not torch.is_grad_enabled():
        return True
    # Only recording a function shows whether a tensor that it captured needs a gradient.
    known = all(is_self_contained(options.get(role)) for role in _ROLES)
    return known and not any(tensor.requires_grad for tensor in (*operands, *_tensors_in(options)))


def _is_transformed() -> bool:
    return bool(forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active())


def _call(operator: Any, operands: tuple[Tensor, ...], options: Options) -> Any:
    if _is_transformed():  # PyTorch would take a custom operator's tangent to be 0
        raise Error(
            "attnc computes no gradients, and does not run under torch.func's transforms or in forward-mode "
            "differentiation; call it outside of them"
        )
    packed = pack(_recorded(options))
    # One meta tensor would make PyTorch return the results' memory without running anything.
    if not operands[0].is_meta and any(tensor.is_meta for tensor in (*operands, *packed[1])):
        raise ArgumentError(
            "an argument, or a tensor that a function reads, is on meta; put it on q's device"
        )
    out, lse = operator(*operands, *packed)
    return (out, lse) if options.get("return_lse") else out


def _tensors_in(options: Options) -> list[Tensor]:
    tables = options.get("tables")
    values = [*options.values(), *(tables.values() if isinstance(tables, Mapping) else ())]
    for _, tensors, _, _ in options.get("recordings", {}).values():
        values += tensors
    return [value for value in values if isinstance(value, Tensor)]


def _recorded(options: Options) -> Options:
    recordings = dict(options.get("recordings", {}))
    for role in _ROLES:
        if options.get(role) is not None:
            recordings[role] = record(role, options[role], options.get("tables"))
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
    out = _attention_out(q, v, options) if _out_order(options) else None
    options = _replayed(options)
    options.pop("out_order", None)
    options.pop("heads_outside", None)
    return plain_attention(q, k, v, **options, out=out)


def _out_order(options: Options) -> Any:
    """Programs that the first release exported have `heads_outside` instead."""
    return (0, 2, 1) if options.get("heads_outside") else options.get("out_order")


def _attention_out(q: Tensor, v: Tensor, options: Options) -> Tensor:
    dtype = _default_out_dtype(q)
    if options.get("out_dtype") is not None:
        dtype = getattr(torch, LONG_NAMES[checked_out_dtype(options["out_dtype"])])
    shape = (*q.shape[:-1], *v.shape[-1:])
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
    return _attention_out(q, v, options), _fake_lse(q, options)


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


def _backward(ctx: Any, out_gradient: Tensor, lse_gradient: Tensor) -> tuple[Any, ...]:
    refusal = _refuse_gradient(out_gradient)
    gradients = [like and refusal.to(like[2], like[1]).expand(like[0]) for like in ctx.wanted]
    # PyTorch takes an empty list for one of tensors, and wants the same shape back.
    numbers: list[Any] = [[] if needs == [] else None for needs in ctx.needs_input_grad[-2:]]
    return *gradients[: ctx.operand_count], None, gradients[ctx.operand_count :], *numbers


def _define(name: str, operands: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    schema = (
        f"({operands}, str options, Tensor[] tensors, SymInt[] integers, float[] floats) -> (Tensor, Tensor)"
    )
    operator = torch.library.custom_op(f"attnc::{name}", real, mutates_args=(), schema=schema)
    operator.register_fake(fake)
    operator.register_autograd(_backward, setup_context=_note_inputs)


_define("attention", "Tensor q, Tensor k, Tensor v", _attention, _fake_attention)
_define("mla_decode", "Tensor q, Tensor kv_cache", _mla_decode, _fake_mla_decode)
