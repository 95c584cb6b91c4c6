"""The on-disk cache of compiled entries.

An entry is one file that names no path and needs neither MLIR nor ptxas to read, so the folder can be moved
to another machine. It is renamed into place when complete, and checksummed. Whatever goes wrong with the
cache, the kernel is compiled again.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Callable
from dataclasses import asdict, fields
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attnc.errors import CompileError, Error
from attnc.runtime import plan

from .compiled import Compiled, Report
from .graph import MergeProblem, Problem, fingerprint
from .startup import numpy_deferred, without_collection
from .targets import Target

if TYPE_CHECKING:
    from .schedule import Schedule

_MAGIC = b"attnc kernel 1\n"
_DIGEST_BYTES = hashlib.sha256().digest_size
_COMPILER_PACKAGES = ("compiler", "dialects", "passes")
_SECONDS_UNTIL_ABANDONED = 3600


def cache_folder() -> Path:
    if folder := os.environ.get("ATTNC_CACHE_DIR"):
        return Path(os.path.expanduser(folder))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "attnc")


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
    described = {field.name: getattr(problem, field.name) for field in fields(problem)}
    described["output"] = fingerprint(problem.output)
    return _key(described, asdict(target), asdict(schedule))


def _key(*inputs: object) -> str:
    return hashlib.sha256(json.dumps([compiler_digest(), *inputs], sort_keys=True).encode()).hexdigest()


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def load(key: str, folder: Path | None = None) -> Compiled | None:
    try:
        data = ((folder or cache_folder()) / f"{key}.kernel").read_bytes()
    except OSError:
        return None
    payload = data[len(_MAGIC) + _DIGEST_BYTES :]
    if not data.startswith(_MAGIC + _checksum(key, payload)):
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
    payload = json.dumps(header).encode() + b"\n" + compiled.cubin
    folder = folder or cache_folder()
    partial = folder / f"{key}.{os.urandom(8).hex()}.partial"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(_MAGIC + _checksum(key, payload) + payload)
        partial.replace(folder / f"{key}.kernel")
        for leftover in folder.glob("*.partial"):
            if time.time() - leftover.stat().st_mtime > _SECONDS_UNTIL_ABANDONED:
                leftover.unlink()
    except OSError:  # a read-only or full disk costs only the next process's time
        with contextlib.suppress(OSError):
            partial.unlink()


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


def load_or_compile_merge(problem: MergeProblem, target: Target) -> Compiled:
    key = _key("merge", asdict(problem), asdict(target))
    return _load_or_store(key, lambda: import_pipeline().compile_merge(problem, target))
