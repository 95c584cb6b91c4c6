"""`attnc::attention_backward`, and the formulas through which autograd reaches it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .._attention import attention_backward
from ..errors import Error
from ._operators import OWN_OPTIONS, PACKED_SCHEMA, QKV_SCHEMA, facts_of, replayed, run_attention
from ._packing import unpack
from ._steps import table_name

_OF_THE_FORWARD_CALL = (*OWN_OPTIONS, "return_lse", "num_splits", "tile_map")


@lru_cache(maxsize=1024)
def _gradient_names(text: str, tensors: int, integers: int, floats: int) -> list[list[str]]:
    """Return what the kernel calls q, k, v and each packed tensor. Several functions may read one."""
    names: list[list[str]] = [["q"], ["k"], ["v"], *([] for _ in range(tensors))]
    options = unpack(text, names[3:], [0] * integers, [0.0] * floats)
    if isinstance(options.get("sinks"), list):
        options["sinks"].append("sinks")
    for role, (_, tables, _, _) in options.get("recordings", {}).items():
        for position, own in enumerate(tables if role != "mask" else ()):
            own.append(table_name(role, position))
    return names


def _attention_backward(
    d_outs: list[Tensor],
    d_lse: Tensor | None,
    outs: list[Tensor],
    lse: Tensor,
    wanted: list[int],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    text: str,
    *leaves: Any,
) -> list[Tensor]:
    """`wanted` counts among q, k, v and the packed tensors."""
    inputs, names = (q, k, v, *leaves[0]), _gradient_names(text, *map(len, leaves))
    options = replayed(unpack(text, *leaves))
    facts = facts_of(q, v, options)
    if facts.has_lse and lse.ndim == 1:  # it was exported with no need for gradients
        lse = run_attention(q, k, v, {**options, "return_lse": True})[-1]
    deterministic = bool(options.get("deterministic")) or torch.are_deterministic_algorithms_enabled()
    found: dict[str, Any] = {}
    if asked := [name for number in wanted for name in names[number] if name in facts.differentiable]:
        gradients = attention_backward(
            tuple(d_outs), q, k, v, tuple(outs), lse if facts.has_lse else None, d_lse,
            wanted=asked,
            deterministic=deterministic,
            **{name: value for name, value in options.items() if name not in _OF_THE_FORWARD_CALL},
        )  # fmt: skip
        found = gradients._asdict() | gradients.tables
    return [_total([found.get(name) for name in names[number]], inputs[number]) for number in wanted]


def _total(terms: list[Tensor | None], like: Tensor) -> Tensor:
    first, *others = [term for term in terms if term is not None] or [like.new_zeros(like.shape)]
    return sum(others, first).to(like.device, like.dtype)


def _fake_attention_backward(*arguments: Any) -> list[Tensor]:
    wanted, q, k, v, _, tensors, _, _ = arguments[4:]
    return [(like := (q, k, v, *tensors)[number]).new_empty(like.shape) for number in wanted]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    *operands, ctx.text, tensors, ctx.integers, ctx.floats = inputs
    names = _gradient_names(ctx.text, len(tensors), len(ctx.integers), len(ctx.floats))
    ctx.wanted = [n for n, tensor in enumerate((*operands, *tensors)) if tensor.requires_grad and names[n]]
    ctx.result_count = len(output)
    ctx.save_for_backward(*output, *operands, *tensors)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, d_results: Sequence[Tensor | None]) -> tuple[Any, ...]:
    saved, (*d_outs, d_lse) = ctx.saved_tensors, d_results
    (*outs, lse), inputs = saved[: ctx.result_count], saved[ctx.result_count :]
    found = torch.ops.attnc.attention_backward(
        [torch.zeros_like(out) if d_out is None else d_out for out, d_out in zip(outs, d_outs, strict=True)],
        d_lse if lse.ndim > 1 else None,
        outs, lse, ctx.wanted, *inputs[:3], ctx.text, inputs[3:], ctx.integers, ctx.floats,
    ) if ctx.wanted else []  # fmt: skip
    by_number = dict(zip(ctx.wanted, found, strict=True))
    gradients = [by_number.get(number) for number in range(len(inputs))]
    return _as_the_inputs(ctx, gradients[:3], gradients[3:])


def _as_the_inputs(ctx: Any, of_operands: list[Any], of_tensors: list[Any]) -> tuple[Any, ...]:
    # PyTorch takes an empty list for one of tensors, and wants the same shape back.
    numbers: list[Any] = [[] if needs == [] else None for needs in ctx.needs_input_grad[-2:]]
    return *of_operands, None, of_tensors, *numbers


def _refuse_second_derivative(*_: Any) -> Any:
    raise Error("attnc has no second derivatives; differentiate its attention once, without create_graph")


# torch.compile traces the backward pass while it compiles the forward one. As an operator, the refusal waits
# until a gradient is really asked for.
@torch.library.custom_op("attnc::refuse_gradient", mutates_args=(), schema="(Tensor gradient) -> Tensor")
def _refuse_gradient(gradient: Tensor) -> Tensor:
    raise Error(
        "mla_decode reads a paged cache, which has no gradients; use torch.no_grad(), "
        "and train with attnc.torch.attention on the decompressed keys and values"
    )


def _note_decode(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    q, kv_cache, _, tensors, _, _ = inputs
    ctx.wanted = [(x.shape, x.dtype, x.device) if x.requires_grad else None for x in (q, kv_cache, *tensors)]


def _backward_of_decode(ctx: Any, d_out: Tensor, *_: Tensor) -> tuple[Any, ...]:
    refusal = _refuse_gradient(d_out)
    gradients = [like and refusal.to(like[2], like[1]).expand(like[0]) for like in ctx.wanted]
    return _as_the_inputs(ctx, gradients[:2], gradients[2:])


def _register() -> None:
    own = "Tensor[] d_outs, Tensor? d_lse, Tensor[] outs, Tensor lse, int[] wanted"
    schema = f"({own}, {QKV_SCHEMA}, {PACKED_SCHEMA}) -> Tensor[]"
    operator = torch.library.custom_op(
        "attnc::attention_backward", _attention_backward, mutates_args=(), schema=schema
    )
    operator.register_fake(_fake_attention_backward)
    operator.register_autograd(_refuse_second_derivative)
    _refuse_gradient.register_fake(lambda gradient: gradient.new_empty(()))
    register = torch.library.register_autograd
    register("attnc::attention", lambda ctx, *d_results: _backward(ctx, d_results), setup_context=_save)
    register("attnc::program", _backward, setup_context=_save)
    register("attnc::mla_decode", _backward_of_decode, setup_context=_note_decode)
    register("attnc::mla_program", lambda ctx, d: _backward_of_decode(ctx, *d), setup_context=_note_decode)


_register()
