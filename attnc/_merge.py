"""Combines attention's results over disjoint sets of keys."""

from __future__ import annotations

from functools import cache as remembered
from typing import Any

from attnc.compiler import cache
from attnc.compiler.graph import MergeProblem
from attnc.compiler.targets import Target
from attnc.kernels.signatures import merge_signature
from attnc.runtime.arrays import HOST, Layout, describe_device
from attnc.runtime.entry import Entry
from attnc.runtime.executor import Executor
from attnc.runtime.frameworks import FRAMEWORKS, describe, stream_handle

from ._arguments import listed
from ._spec import DEPTH_MULTIPLE, LARGEST_DEPTH, checked_out_dtype
from ._targets import target_for
from ._untraced import untraced
from .dtypes import OUTPUT_DTYPES
from .errors import ArgumentError


@untraced
def merge(
    outs: Any,
    lses: Any,
    sinks: Any = None,
    *,
    out_dtype: Any = None,
    stream: Any = None,
    target: str | None = None,
) -> Any:
    """Return the `(out, lse)` of attention over all the keys, from those over disjoint sets of them.

    `outs` and `lses` are sequences of `attention`'s results, or arrays with one more, leading, axis. `sinks`
    are counted once, so the parts must have been computed without them.
    """
    arrays = {"parts": _stacked("outs", outs, stream), "part_lses": _stacked("lses", lses, stream)}
    if sinks is not None:
        arrays["sinks"] = listed("sinks", sinks)
    parts = describe("outs", arrays["parts"])
    _check_parts(parts)
    out_dtype = parts.dtype if out_dtype is None else checked_out_dtype(out_dtype, OUTPUT_DTYPES)
    problem = MergeProblem(parts.shape[-1], parts.dtype, out_dtype, sinks is not None)
    return _executor(problem, len(parts.shape) == 4, target_for(parts.device, target)).run(
        arrays, (), stream, None
    )


def _stacked(name: str, parts: Any, stream: Any) -> Any:
    if not isinstance(parts, (list, tuple)):
        return parts
    if not parts:
        raise ArgumentError(f"{name} is empty; give at least one part")
    first, *others = [describe(f"{name}[{index}]", part) for index, part in enumerate(parts)]
    framework = FRAMEWORKS[type(parts[0])]
    for index, other in enumerate(others, 1):
        alike = (other.shape, other.dtype, other.device) == (first.shape, first.dtype, first.device)
        if not alike or type(FRAMEWORKS[type(parts[index])]) is not type(framework):
            raise ArgumentError(
                f"{name}[{index}] is {_in_full(parts[index], other)} and {name}[0] is "
                f"{_in_full(parts[0], first)}; give parts of one shape, type, device and framework"
            )
    if stream is None or first.device == HOST:
        return framework.stack(parts)
    with framework.on_stream(stream_handle(stream), first.device):
        return framework.stack(parts)


def _in_full(array: Any, layout: Layout) -> str:
    return f"a {type(array).__name__} of {layout} on {describe_device(layout.device)}"


def _check_parts(parts: Layout) -> None:
    if len(parts.shape) not in (4, 5) or not parts.shape[0]:
        remedy = "give one or more parts, each [batch, tokens, heads, depth] or [total, heads, depth]"
    elif parts.dtype not in OUTPUT_DTYPES:
        remedy = f"convert it to one of {', '.join(OUTPUT_DTYPES)}"
    elif parts.shape[-1] % DEPTH_MULTIPLE or not 0 < parts.shape[-1] <= LARGEST_DEPTH:
        remedy = f"pad or split its depth to a multiple of {DEPTH_MULTIPLE} up to {LARGEST_DEPTH}"
    else:
        return
    raise ArgumentError(f"outs is {parts}; {remedy}")


@remembered
def _executor(problem: MergeProblem, ragged: bool, target: Target) -> Executor:
    signature = merge_signature(ragged, problem.dtype, problem.depth, problem.out_dtype, problem.sinks)

    @remembered
    def entry() -> Entry:
        with cache.compiling:
            compiled = cache.load_or_compile_merge(problem, target)
        return Entry(compiled.ptx, compiled.cubin, compiled.plan, signature, target)

    return Executor(signature, lambda call, sm_count: entry(), target)
