"""The folder of tuned schedules, which every kernel without a schedule of its own consults.

Files are only ever added, and their names mean nothing. So nothing is lost by tuning again, and two stores
are merged by copying. With nothing stored, a lookup costs one failed or empty listing.
"""

from __future__ import annotations

import contextlib
import os
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from attnc.errors import ArgumentError, Error

if TYPE_CHECKING:
    from attnc.compiler.chain import Chain
    from attnc.compiler.graph import Problem
    from attnc.compiler.schedule import Schedule
    from attnc.compiler.targets import Target

    from .record import Record

VARIABLE, OFF = "ATTNC_TUNING_DIR", "off"
_LARGEST_FILE = 1 << 20


class TuningWarning(UserWarning):
    """A stored schedule is damaged, is out of date, or no longer compiles."""


def store_folder() -> Path | None:
    """It lies with user data, as unlike the kernel cache it cannot be made again without a GPU."""
    if folder := os.environ.get(VARIABLE):
        return None if folder == OFF else Path(os.path.expanduser(folder))
    return Path(os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share"), "attnc", "tuning")


def find(problem: Problem, target: Target, entry_name: str) -> Schedule | None:
    """Return the entry's tuned schedule, which is known to compile; or None, which leaves the default."""
    records = read_all(store_folder())
    found = latest(records, problem, target, entry_name)
    if found is None and "+pairs" in entry_name:  # earlier releases stored such a call's winner without it
        entry_name = entry_name.replace("+pairs", "")
        found = latest(records, problem, target, entry_name)
    if found is None or (schedule := found[1].schedule) is None:
        return None
    from attnc.compiler import cache

    if not _compiles([found[0]], lambda: cache.load_or_compile(problem, target, schedule)):
        return None
    _warn_if_stale(*found, default_for(problem, target, entry_name))
    return schedule


def tuned_chain(problem: Problem, target: Target, entry_name: str, default: Chain) -> Chain:
    """Like `find`, for each launch of one of `problem`'s backward entries."""
    records = read_all(store_folder())
    found = {
        x: latest(records, problem, target, entry_name, default.passes[x].problem) for x in default.passes
    }
    winners = {name: each for name, each in found.items() if each and each[1].schedule}
    if not winners:
        return default
    from attnc.compiler import cache

    chain = default.scheduled({name: x.schedule for name, (_, x) in winners.items() if x.schedule})
    if not _compiles(
        [path for path, _ in winners.values()], lambda: cache.load_or_compile_chain(chain, target)
    ):
        return default
    for name, each in winners.items():
        _warn_if_stale(*each, default.passes[name].schedule)
    return chain


def _compiles(paths: list[Path], compile: Callable[[], object]) -> bool:
    try:
        compile()  # the caller then finds it in the cache
    except Error as error:
        files = " or ".join(map(str, paths))
        _warn(f"the schedule in {files} cannot be compiled, so the default is used; tune again.\n{error}")
        return False
    return True


def _warn_if_stale(path: Path, record: Record, default: Schedule) -> None:
    if default not in (record.default, record.schedule):
        _warn(
            f"the schedule in {path} is used, but the default has changed since it won, and may now be "
            "faster; tune again, or delete the file"
        )


def default_for(problem: Problem, target: Target, entry_name: str) -> Schedule:
    from attnc.kernels.schedules import default_schedule
    from attnc.kernels.schedules.entries import Variant

    entry = Variant.named(entry_name)
    return default_schedule(
        problem,
        target,
        short_queries=entry.short_queries,
        split_keys=entry.split_keys,
        in_clusters=entry.in_clusters,
        in_pairs=entry.in_pairs,
    )


def latest(
    records: dict[Path, Record],
    problem: Problem,
    target: Target,
    entry_name: str,
    stage: Problem | None = None,
) -> tuple[Path, Record] | None:
    if not records:
        return None
    from .identity import agree, key_of, samples_of

    key = key_of(problem, target, entry_name, stage)
    alike = [(path, record) for path, record in records.items() if record.key == key]
    samples = samples_of(problem) if alike else ()
    same = [(path, record) for path, record in alike if agree(record.samples, samples)]
    return max(same, key=lambda found: (found[1].date, found[0].name), default=None)


def read_all(folder: Path | None) -> dict[Path, Record]:
    """Return the records that can be read, and warn of each that cannot."""
    if folder is None:
        return {}
    try:
        names = sorted(name for name in os.listdir(folder) if name.endswith(".json") and name[0] != ".")
    except FileNotFoundError:
        return {}
    except OSError as error:
        _warn(
            f"tuned schedules are not used, as {folder} cannot be listed ({error.strerror}); see {VARIABLE}"
        )
        return {}
    records = {}
    for path in (folder / name for name in names):
        try:
            records[path] = _read(path)
        except (OSError, Error) as error:
            _warn(f"{path} is skipped: {error}. Tune again and delete it, or move it out of that folder")
    return records


def _read(path: Path) -> Record:
    from .record import Record

    if not path.is_file() or path.stat().st_size > _LARGEST_FILE:
        raise ArgumentError("`attnc tune` did not write it")
    return Record.from_text(path.read_bytes())


def check_writable(folder: Path) -> None:
    """Refuse a folder before minutes are spent on what would go into it."""
    with _writing(folder) as partial:
        partial.touch()


def add(folder: Path, record: Record, label: str) -> Path:
    stem = re.sub(r"[^\w+]+", "-", label)[:100]
    path = folder / f"{stem}-{record.date:%Y%m%d-%H%M%S}-{os.urandom(3).hex()}.json"
    with _writing(folder) as partial:
        partial.write_text(record.to_text())
        partial.replace(path)
    return path


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[Path]:
    partial = folder / f"{os.urandom(8).hex()}.partial"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield partial
    except OSError as error:
        raise ArgumentError(
            f"cannot write to {folder}: {error.strerror}; choose another with --store"
        ) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _warn(message: str) -> None:
    warnings.warn(f"attnc: {message}", TuningWarning, stacklevel=2)
