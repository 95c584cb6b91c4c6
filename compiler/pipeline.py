"""The one pipeline that every kernel goes through."""

from __future__ import annotations

import importlib
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from mlir import ir

from attnc.dialects.attributes import get_attribute
from attnc.dialects.context import new_context, verify
from attnc.errors import ArgumentError
from attnc.passes.registry import PASSES, Kernel
from attnc.passes.thread.lower_to_threads import PLAN_ATTRIBUTE
from attnc.runtime.plan import Plan

from .append import APPEND_FUNCTION, import_append
from .chain import Chain
from .compiled import Compiled, Report
from .graph import MergeProblem, Problem
from .importer import MAIN_FUNCTION, import_problem
from .linking import import_chain, link
from .llvm import TO_LLVM, run_upstream, to_ptx
from .merge import MERGE_FUNCTION, import_merge
from .pieces import AppendProblem
from .ptxas import assemble, with_safe_negations
from .schedule import Schedule
from .targets import Target

# Each pass is the module of its name, in the folder of its level.
LEVELS = {
    "attn": ("map-tiles", "extract-masks", "fold-scales", "tile"),
    "tile": (
        "summarize-masks",
        "bound-loops",
        "split-keys",
        "classify-tiles",
        "schedule-work",
        "lower-sequences",
        "place-accumulators",
        "specialize-warps",
        "order-steps",
    ),
    "pipe": (
        "insert-channels",
        "pipeline",
        "insert-cp-async",
        "insert-tma",
        "read-ahead",
        "swap-operands",
        "select-mma",
        "reduce-in-reads",
        "await-mmas",
        "take-turns",
        "infer-layouts",
        "check-registers",
        "drop-implied-waits",
        "share-claims",
        "allocate-tmem",
        "allocate-smem",
        "lower-channels",
        "idle-warpgroups",
    ),
    "thread": ("lower-to-threads",),
}
UPSTREAM = {"lower-to-llvm": TO_LLVM}
OWN_PASSES = tuple(name for names in LEVELS.values() for name in names)
_LAST_OF_LEVELS = {names[-1] for names in LEVELS.values()}
PASS_NAMES = (*OWN_PASSES, *UPSTREAM)

for _level, _names in LEVELS.items():
    for _name in _names:
        importlib.import_module(f"attnc.passes.{_level}.{_name.replace('-', '_')}")


def run_passes(module: ir.Module, names: Sequence[str]) -> None:
    """LLVM aborts the process on some invalid IR, so each level checks what it hands on."""
    verify(module)
    for name in names:
        if name in UPSTREAM:
            run_upstream(module, UPSTREAM[name])
        else:
            PASSES[name](Kernel(module))
            if name in _LAST_OF_LEVELS or name == names[-1]:
                verify(module)


@contextmanager
def mlir_scope() -> Iterator[None]:
    with new_context(), ir.Location.unknown():
        yield


def ir_after(problem: Problem, target: Target, schedule: Schedule, pass_name: str) -> str:
    if pass_name not in PASS_NAMES:
        raise ArgumentError(f"there is no pass {pass_name!r}; use one of {', '.join(PASS_NAMES)}")
    with mlir_scope():
        module = import_problem(problem, target, schedule)
        run_passes(module, PASS_NAMES[: PASS_NAMES.index(pass_name) + 1])
        return str(module)


def compile_problem(problem: Problem, target: Target, schedule: Schedule) -> Compiled:
    schedule.check_for(target)
    return _compile(
        lambda: _lowered(import_problem(problem, target, schedule)), MAIN_FUNCTION, target, schedule
    )


def compile_merge(problem: MergeProblem, target: Target) -> Compiled:
    return _compile(lambda: _lowered(import_merge(problem, target)), MERGE_FUNCTION, target, None)


def compile_append(problem: AppendProblem, target: Target) -> Compiled:
    return _compile(lambda: _lowered(import_append(problem, target)), APPEND_FUNCTION, target, None)


def compile_chain(chain: Chain, target: Target) -> Compiled:
    def lowered() -> ir.Module:
        return link([(name, _lowered(module), work) for name, module, work in import_chain(chain, target)])

    return _compile(lowered, chain.main.name, target, chain.main.schedule)


def _lowered(module: ir.Module) -> ir.Module:
    run_passes(module, OWN_PASSES)
    return module


def _compile(
    lowered: Callable[[], ir.Module], main_name: str, target: Target, schedule: Schedule | None
) -> Compiled:
    with mlir_scope():
        module = lowered()
        plan = get_attribute(module.operation, PLAN_ATTRIBUTE)
        ptx = re.sub(r"(?m)^\.target \w+", f".target {target.architecture}", to_ptx(module))
    ptx = with_safe_negations(ptx)
    assembled = assemble(ptx, target.architecture)
    tmem_columns = max(launch.pop("tmem_columns") for launch in plan["launches"])
    main = next(launch for launch in plan["launches"] if launch["function"] == main_name)
    roles = {name: end - first for name, (first, end) in main["roles"].items()}
    resources = assembled.registers[main_name], assembled.spill_bytes, main["shared_bytes"], tmem_columns
    return Compiled(
        ptx, assembled.cubin, Plan.from_data(plan), Report(*resources, roles, schedule, assembled.warnings)
    )
