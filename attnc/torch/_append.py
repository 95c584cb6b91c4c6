"""`attnc.append` for the drop-ins, as an operator where a graph must hold it."""

from __future__ import annotations

import torch
from torch import Tensor

from .._append import run_append
from ._conventions import in_terms_of
from ._operators import is_unwatched

_PLACES = ("slots", "cache_lens", "page_table")


def append(arrays: dict[str, Tensor], interleaved: bool, queries_stay: bool) -> Tensor | None:
    """Return any q, rotated. The arrays have the names of `kernels/append.py`.

    If `queries_stay`, they all have the first new token's position.
    """
    if is_unwatched((arrays["new_k"], arrays["k_cache"])):
        return _run(arrays, interleaved, queries_stay)
    # One operator for each cache. If one wrote two views of a tensor, Inductor would copy the second whole,
    # and in PyTorch 2.11 from the wrong offset.
    keys = {name: array for name, array in arrays.items() if name not in ("k_cache", "new_v", "v_cache")}
    values = {"new_k": arrays["new_v"], **{name: arrays[name] for name in _PLACES if name in arrays}}
    operator = torch.ops.attnc.append
    q = operator(arrays["k_cache"], [*keys.values()], " ".join(keys), "k", interleaved, queries_stay)
    operator(arrays["v_cache"], [*values.values()], " ".join(values), "v", False, False)
    return q if "q" in arrays else None


def _run(arrays: dict[str, Tensor], interleaved: bool, queries_stay: bool) -> Tensor | None:
    numbers = (("queries_stay", 1),) if queries_stay else ()
    return run_append(arrays, numbers, None, interleaved, keys_alone="v_cache" not in arrays)


@torch.library.custom_op(
    "attnc::append",
    mutates_args=("cache",),
    schema="(Tensor(a!) cache, Tensor[] inputs, str names, str side, bool interleaved, bool stay) -> Tensor",
)
def _append(
    cache: Tensor, inputs: list[Tensor], names: str, side: str, interleaved: bool, stay: bool
) -> Tensor:
    arrays = {**dict(zip(names.split(), inputs)), "k_cache": cache}
    q = in_terms_of({"k": side, "k_cache": f"{side}_cache"}, _run, arrays, interleaved, stay)
    return cache.new_empty(0) if q is None else q


@_append.register_fake
def _fake_append(
    cache: Tensor, inputs: list[Tensor], names: str, side: str, interleaved: bool, stay: bool
) -> Tensor:
    q = dict(zip(names.split(), inputs)).get("q")
    return cache.new_empty(0) if q is None else q.new_empty(q.shape)
