"""What the drop-ins share: other libraries' depths, layouts and refusals."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._spec import DEPTH_MULTIPLE
from ..errors import ArgumentError
from ._operators import Options, attend, check_tensors
from ._operators import autocast as autocast


def refuse(name: str, lack: str, remedy: str) -> ArgumentError:
    return ArgumentError(f"{name} is not supported, as attnc {lack}; {remedy}")


def in_terms_of(names: Mapping[str, str], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function`. If it refuses one of attnc's arguments in `names`, say the drop-in's name for it."""
    try:
        return function(*args, **kwargs)
    except ArgumentError as error:
        subject = rf"(?<![\w.'])({'|'.join(names)})(?=\[\d|'s | (is|has|holds|makes|was|cannot)\b)"
        error.args = (re.sub(subject, lambda found: names[found[1]], str(error)),)
        raise


def check_rank(rank: int, axes: str, **tensors: Any) -> None:
    check_tensors(**tensors)
    for name, tensor in tensors.items():
        if tensor.ndim != rank:
            raise ArgumentError(f"{name} has {tensor.ndim} axes; give {axes}")


def lse_with_infinity(lse: Tensor) -> Tensor:
    """FlashAttention-2 and FlashMLA give a row with no visible key an LSE of +inf."""
    return lse.nan_to_num(nan=torch.nan, posinf=torch.inf, neginf=torch.inf)


def attend_any_depth(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Any:
    """Pad depths with zeros to what the kernels take, which changes no score."""
    multiple = DEPTH_MULTIPLE * (2 if k.element_size() == 1 else 1)
    depth, v_depth = q.shape[-1], v.shape[-1]
    if (depth % multiple or depth == 0) and depth == k.shape[-1]:
        if options.get("scale") is None:
            options = {**options, "scale": max(depth, 1) ** -0.5}
        q, k = _padded(q, multiple), _padded(k, multiple)
    if v_depth % multiple == 0:
        return attend(q, k, v, options)
    result = attend(q, k, _padded(v, multiple), options)
    out = (result[0] if options.get("return_lse") else result)[..., :v_depth].clone()
    return (out, result[1]) if options.get("return_lse") else out


def _padded(tensor: Tensor, multiple: int) -> Tensor:
    depth = tensor.shape[-1]
    return torch.nn.functional.pad(tensor, (0, -depth % multiple if depth else multiple))


def memory_order(tensor: Tensor, expanded_inside: bool = False) -> list[int]:
    """Return the axes but the last, the outermost first, as `torch.empty_like` would lay them out.

    An expanded axis keeps its place, unless `expanded_inside`. Dynamo cannot sort by symbolic keys.
    """
    sizes, strides, order = tensor.shape, tensor.stride(), list(range(tensor.ndim - 1))
    places = [axis for axis in order if expanded_inside or strides[axis] != 0]
    for end in range(len(places) - 1, 0, -1):
        for left, right in zip(places[:end], places[1:]):
            a, b = order[left], order[right]
            if strides[a] < strides[b] or (strides[a] == strides[b] and sizes[a] < sizes[b]):
                order[left], order[right] = b, a
    return order


def attend_heads_first(query: Tensor, key: Tensor, value: Tensor, options: Options, order: list[int]) -> Any:
    """Take and return `[batch, heads, tokens, depth]`. `order` is the output's `memory_order`."""
    options = {**options, "out_order": [(0, 2, 1)[axis] for axis in order]}
    operands = [tensor.transpose(1, 2) for tensor in (query, key, value)]
    result = in_terms_of({"q": "query", "k": "key", "v": "value"}, attend_any_depth, *operands, options)
    return (result[0].transpose(1, 2), result[1]) if options.get("return_lse") else result.transpose(1, 2)
