"""`attnc::attention_backward` and `attnc::mla_backward`, and how autograd reaches them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .._attention import attention_backward
from .._mla import mla_backward
from ..errors import Error
from ._operators import (
    MLA_SCHEMA,
    OWN_OPTIONS,
    PACKED_SCHEMA,
    QKV_SCHEMA,
    Options,
    facts_of,
    mla_facts,
    replayed,
    run_attention,
    run_mla,
)
from ._packing import unpack
from ._steps import table_name

_OF_THE_FORWARD_CALL = (*OWN_OPTIONS, "return_lse", "num_splits", "tile_map")
_OF_ATTENTION, _OF_MLA = ("q", "k", "v"), ("q", "kv_cache")


@lru_cache(maxsize=1024)
def _gradient_names(
    operands: tuple[str, ...], text: str, tensors: int, integers: int, floats: int
) -> list[list[str]]:
    """Return what the kernel calls each operand and each packed tensor. Several functions may read one."""
    names: list[list[str]] = [*([name] for name in operands), *([] for _ in range(tensors))]
    options = unpack(text, names[len(operands) :], [0] * integers, [0.0] * floats)
    for name in ("sinks", "extra_kv_cache"):
        if isinstance(options.get(name), list):
            options[name].append(name)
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
    inputs, names = (q, k, v, *leaves[0]), _gradient_names(_OF_ATTENTION, text, *map(len, leaves))
    options = replayed(unpack(text, *leaves))
    facts = facts_of(q, v, options)
    if facts.has_lse and lse.ndim == 1:  # it was exported with no need for gradients
        lse = run_attention(q, k, v, {**options, "return_lse": True})[-1]
    found: dict[str, Any] = {}
    if asked := [name for number in wanted for name in names[number] if name in facts.differentiable]:
        gradients = attention_backward(
            tuple(d_outs), q, k, v, tuple(outs), lse if facts.has_lse else None, d_lse,
            wanted=asked, **_for_backward(options),
        )  # fmt: skip
        found = gradients._asdict() | gradients.tables
    return [_total([found.get(name) for name in names[number]], inputs[number]) for number in wanted]


def _mla_backward(
    d_outs: list[Tensor],
    d_lse: Tensor | None,
    outs: list[Tensor],
    lse: Tensor,
    wanted: list[int],
    q: Tensor,
    kv_cache: Tensor,
    text: str,
    *leaves: Any,
) -> list[Tensor]:
    inputs, names = (q, kv_cache, *leaves[0]), _gradient_names(_OF_MLA, text, *map(len, leaves))
    options = replayed(unpack(text, *leaves))
    if options.get("indices") is None:
        raise Error(
            "without indices, mla_decode reads a paged cache, which has no gradients; use torch.no_grad(), "
            "or train with attnc.torch.attention on the decompressed keys and values"
        )
    facts = mla_facts(q, options)
    if facts.has_lse and lse.ndim == 1:
        lse = run_mla(q, kv_cache, {**options, "return_lse": True})[-1]
    found: dict[str, Any] = {}
    known = {*facts.differentiable, "q", "kv_cache", "extra_kv_cache"}
    if asked := [name for number in wanted for name in names[number] if name in known]:
        gradients = mla_backward(
            tuple(d_outs), q, kv_cache, out=tuple(outs), lse=lse if facts.has_lse else None, d_lse=d_lse,
            wanted=asked, **_for_backward(options),
        )  # fmt: skip
        found = gradients._asdict() | gradients.tables
    return [_total([found.get(name) for name in names[number]], inputs[number]) for number in wanted]


def _for_backward(options: Options) -> Options:
    deterministic = bool(options.get("deterministic")) or torch.are_deterministic_algorithms_enabled()
    kept = {name: value for name, value in options.items() if name not in _OF_THE_FORWARD_CALL}
    return {**kept, "deterministic": deterministic}


def _total(terms: list[Tensor | None], like: Tensor) -> Tensor:
    first, *others = [term for term in terms if term is not None] or [like.new_zeros(like.shape)]
    return sum(others, first).to(like.device, like.dtype)


def _fake_backward(*arguments: Any) -> list[Tensor]:
    wanted, *operands, _, tensors, _, _ = arguments[4:]
    return [(like := (*operands, *tensors)[number]).new_empty(like.shape) for number in wanted]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    *operands, ctx.text, tensors, ctx.integers, ctx.floats = inputs
    ctx.operands = _OF_ATTENTION if len(operands) == len(_OF_ATTENTION) else _OF_MLA
    names = _gradient_names(ctx.operands, ctx.text, len(tensors), len(ctx.integers), len(ctx.floats))
    ctx.wanted = [n for n, tensor in enumerate((*operands, *tensors)) if tensor.requires_grad and names[n]]
    ctx.result_count = len(output)
    ctx.save_for_backward(*output, *operands, *tensors)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, d_results: Sequence[Tensor | None]) -> tuple[Any, ...]:
    saved, (*d_outs, d_lse), count = ctx.saved_tensors, d_results, len(ctx.operands)
    (*outs, lse), inputs = saved[: ctx.result_count], saved[ctx.result_count :]
    operator = torch.ops.attnc.mla_backward if ctx.operands == _OF_MLA else torch.ops.attnc.attention_backward
    found = operator(
        [torch.zeros_like(out) if d_out is None else d_out for out, d_out in zip(outs, d_outs, strict=True)],
        d_lse if lse.ndim > 1 else None,
        outs, lse, ctx.wanted, *inputs[:count], ctx.text, inputs[count:], ctx.integers, ctx.floats,
    ) if ctx.wanted else []  # fmt: skip
    by_number = dict(zip(ctx.wanted, found, strict=True))
    gradients = [by_number.get(number) for number in range(len(inputs))]
    # PyTorch takes an empty list for one of tensors, and wants the same shape back.
    numbers: list[Any] = [[] if needs == [] else None for needs in ctx.needs_input_grad[-2:]]
    return *gradients[:count], None, gradients[count:], *numbers


def _backward_of_pair(ctx: Any, *d_results: Tensor | None) -> tuple[Any, ...]:
    return _backward(ctx, d_results)


def _refuse_second_derivative(*_: Any) -> Any:
    raise Error("attnc has no second derivatives; differentiate its attention once, without create_graph")


def _register() -> None:
    """A refusal is the operator's own, so under torch.compile it waits until a gradient is asked for."""
    own = "Tensor[] d_outs, Tensor? d_lse, Tensor[] outs, Tensor lse, int[] wanted"
    for name, real, operands, plain, with_program in (
        ("attention_backward", _attention_backward, QKV_SCHEMA, "attention", "program"),
        ("mla_backward", _mla_backward, MLA_SCHEMA, "mla_decode", "mla_program"),
    ):
        schema = f"({own}, {operands}, {PACKED_SCHEMA}) -> Tensor[]"
        operator = torch.library.custom_op(f"attnc::{name}", real, mutates_args=(), schema=schema)
        operator.register_fake(_fake_backward)
        operator.register_autograd(_refuse_second_derivative)
        torch.library.register_autograd(f"attnc::{plain}", _backward_of_pair, setup_context=_save)
        torch.library.register_autograd(f"attnc::{with_program}", _backward, setup_context=_save)


_register()
