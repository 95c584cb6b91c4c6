"""`attnc.append` for the drop-ins, as an operator where a graph must hold it."""

from __future__ import annotations

import torch
from torch import Tensor

from .._append import run_append
from ._operators import is_unwatched


def append(arrays: dict[str, Tensor], interleaved: bool, queries_stay: bool) -> Tensor | None:
    """Return any q, rotated. The arrays have the names of `kernels/append.py`.

    If `queries_stay`, they all have the first new token's position.
    """
    if is_unwatched((arrays["new_k"], arrays["k_cache"])):
        return _run(arrays, interleaved, queries_stay)
    names = [name for name in arrays if name not in ("k_cache", "v_cache")]
    caches, inputs = (arrays["k_cache"], arrays["v_cache"]), [arrays[name] for name in names]
    q = torch.ops.attnc.append(*caches, inputs, " ".join(names), interleaved, queries_stay)
    return q if "q" in arrays else None


def _run(arrays: dict[str, Tensor], interleaved: bool, queries_stay: bool) -> Tensor | None:
    return run_append(arrays, (("queries_stay", 1),) if queries_stay else (), None, interleaved)


@torch.library.custom_op(
    "attnc::append",
    mutates_args=("k_cache", "v_cache"),
    schema="(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor[] inputs, str names, bool interleaved, bool stay)"
    " -> Tensor",
)
def _append(
    k_cache: Tensor, v_cache: Tensor, inputs: list[Tensor], names: str, interleaved: bool, stay: bool
) -> Tensor:
    q = _run({**dict(zip(names.split(), inputs)), "k_cache": k_cache, "v_cache": v_cache}, interleaved, stay)
    return k_cache.new_empty(0) if q is None else q


@_append.register_fake
def _fake_append(
    k_cache: Tensor, v_cache: Tensor, inputs: list[Tensor], names: str, interleaved: bool, stay: bool
) -> Tensor:
    q = dict(zip(names.split(), inputs)).get("q")
    return k_cache.new_empty(0) if q is None else q.new_empty(q.shape)
