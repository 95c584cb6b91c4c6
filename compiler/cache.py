"""The on-disk cache of compiled entries.

An entry is one file that names no path and needs neither MLIR nor ptxas to read, so the folder can be moved
to another machine.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attnc.errors import CompileError, Error
from attnc.runtime import plan
from attnc.runtime.locks import ForkSafeLock

from .cache_files import cache_folder, read, write
from .compiled import Compiled, Report
from .graph import MergeProblem, Problem, fingerprint
from .pieces import AppendProblem
from .startup import numpy_deferred, without_collection
from .targets import Target

if TYPE_CHECKING:
    from .chain import Chain
    from .schedule import Schedule

_COMPILER_PACKAGES = ("compiler", "dialects", "passes")
# The passes are Python on one MLIR library, so compiling two kernels at once gains nothing.
compiling = ForkSafeLock()


@cache
def compiler_digest() -> str:
    """Hash the compiler's sources, without importing them, so that an edit never meets an old kernel."""
    digest = hashlib.sha256(Path(plan.__file__).read_bytes())
    for package in _COMPILER_PACKAGES:
        spec = find_spec(f"..{package}", __package__)
        assert spec is not None and spec.submodule_search_locations
        root = Path(next(iter(spec.submodule_search_locations)))
        for name in sorted(path.relative_to(root).as_posix() for path in root.rglob("*.py")):
            digest.update(f"\0{package}/{name}\0".encode() + (root / name).read_bytes())
    return digest.hexdigest()


def cache_key(problem: Problem, target: Target, schedule: Schedule) -> str:
    written = [
        {**vars(each), "value": None, "indices": None} for each in (*problem.outputs, *problem.scatters)
    ]
    others = asdict(replace(problem, outputs=(), scatters=(), most_queries=None))
    return _key(fingerprint(*problem.roots), written, others, asdict(target), asdict(schedule))


def _key(*inputs: object) -> str:
    return hashlib.sha256(json.dumps([compiler_digest(), *inputs], sort_keys=True).encode()).hexdigest()


def _path(key: str, folder: Path | None) -> Path:
    return (folder or cache_folder()) / f"{key}.kernel"


def load(key: str, folder: Path | None = None) -> Compiled | None:
    payload = read(_path(key, folder))
    if payload is None:
        return None
    text, _, cubin = payload.partition(b"\n")
    try:
        header = json.loads(text)
        return Compiled(
            header["ptx"], cubin, plan.Plan.from_data(header["plan"]), Report.from_data(header["report"])
        )
    except (ValueError, KeyError, TypeError, Error):
        return None


def store(key: str, compiled: Compiled, folder: Path | None = None) -> None:
    header = {"ptx": compiled.ptx, "plan": asdict(compiled.plan), "report": asdict(compiled.report)}
    write(_path(key, folder), json.dumps(header).encode() + b"\n" + compiled.cubin)


def import_pipeline() -> Any:
    try:
        with without_collection(), numpy_deferred():
            from . import pipeline
    except ImportError as error:
        raise CompileError(
            f"the compiler cannot be imported ({error}), and {cache_folder()} does not hold the kernel; "
            "install attnc's dependencies, or fill ATTNC_CACHE_DIR with this same version of attnc"
        ) from error
    return pipeline


def _load_or_store(key: str, build: Callable[[], Compiled]) -> Compiled:
    compiled = load(key)
    if compiled is None:
        with without_collection():
            compiled = build()
        store(key, compiled)
    return compiled


def load_or_compile(problem: Problem, target: Target, schedule: Schedule) -> Compiled:
    key = cache_key(problem, target, schedule)
    return _load_or_store(key, lambda: import_pipeline().compile_problem(problem, target, schedule))


def chain_key(chain: Chain, target: Target) -> str:
    stages = [[stage.name, cache_key(stage.problem, target, stage.schedule)] for stage in chain.stages]
    fills = [
        [[repr(replace(fill, factor=None)), fill.factor and fingerprint(fill.factor)] for fill in each]
        for each in (chain.before, chain.after)
    ]
    return _key(stages, fills, repr((chain.scratch, chain.transposition)), asdict(target))


def load_or_compile_chain(chain: Chain, target: Target) -> Compiled:
    return _load_or_store(chain_key(chain, target), lambda: import_pipeline().compile_chain(chain, target))


def load_or_compile_merge(problem: MergeProblem, target: Target) -> Compiled:
    key = _key("merge", asdict(problem), asdict(target))
    return _load_or_store(key, lambda: import_pipeline().compile_merge(problem, target))


def load_or_compile_append(problem: AppendProblem, target: Target) -> Compiled:
    key = _key("append", asdict(problem), asdict(target))
    return _load_or_store(key, lambda: import_pipeline().compile_append(problem, target))
