"""The kernels of an engine's layers, which are all compiled as it starts."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import Any

import torch

from attnc.kernels.schedules.entries import SMALLEST_POSITIVE_SCALE, Variant

from .._kernel import uncompiled
from .._precompile import precompile
from .._targets import best_target, target_for
from ..runtime.arrays import HOST


def runs_on(capability: Any) -> bool:
    return best_target((capability.major, capability.minor)) is not None


def kernel_for(spec: Any, device: torch.device) -> Any:
    """Layers with one spec share a kernel."""
    number = (
        HOST
        if device.type == "cpu"
        else torch.cuda.current_device()
        if device.index is None
        else device.index
    )
    return _kernel(spec, target_for(number, None).name)


_kernel = cache(uncompiled)


def compile_together(kernels: Iterable[tuple[Any, float]]) -> None:
    """Compile each entry that a kernel can need with its scale, so that no request waits for one."""
    wanted = []
    for kernel, scale in dict.fromkeys(kernels):
        entries = kernel._entries
        needed = (scale >= SMALLEST_POSITIVE_SCALE, entries.main.ragged_keys)
        variants = map(Variant.named, entries)
        wanted += [(entries, each) for each in variants if (each.positive_scale, each.ragged_keys) == needed]
    precompile([entries.inputs(variant) for entries, variant in wanted])
    for entries, variant in wanted:
        entries.compiled(variant)
