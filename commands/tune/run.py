"""The ways to run `attnc tune`: prepare kernels for another host, time them, or estimate their cycles."""

from __future__ import annotations

import sys
from contextlib import closing
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from attnc.compiler import cache
from attnc.compiler.schedule import Schedule
from attnc.errors import ArgumentError
from attnc.tunings import identity, store
from attnc.tunings.record import Record

from ..needs_compiler import require_compiler
from ..worker import Worker
from .compiling import Compilers, keep, prepared_kernels
from .gradient_trials import GradientTrials
from .job import Job
from .judges import Estimator, Stopwatch, check_default
from .moves import Move, moves_from
from .report import describe, ranking
from .search import Candidate, Search
from .trials import Trials


def _say(progress: str) -> None:
    print(f"attnc tune: {progress}", file=sys.stderr, flush=True)


def _title(job: Job) -> str:
    launch = f", launch {job.launches[0]}," if job.launches else ""
    return f"{job.name}, entry {job.entry}{launch} on {job.target.name}, {job.workload}"


def _trials(job: Job) -> type[Trials | GradientTrials]:
    return GradientTrials if job.launches else Trials


def _new_search(job: Job) -> Search:
    # Otherwise a cached default would win, with every other schedule counted as refused.
    require_compiler("attnc tune, without --prepared,")
    _say(f"compiling for {_title(job)}")
    return Search(job.subject.compile(job.default))


def _moves(job: Job, folder: Path | None, schedule: Schedule) -> list[Move]:
    """An earlier winner defends its place, so that tuning again cannot lose it by chance."""
    moves = moves_from(schedule, job)
    if schedule == job.default:
        found = store.latest(store.read_all(folder), *job.identity)
        if found and found[1].schedule:
            return [Move("the stored schedule", (found[1].schedule,)), *moves]
    return moves


def prepare(job: Job, folder: Path, most: int, processes: int) -> None:
    search = _new_search(job)
    if not keep(job, search.default.kernel, folder):
        raise ArgumentError(f"--prepare: cannot write to {folder}; choose another folder")
    if job.launches:  # the trials make the backward call's inputs with it
        cache.store(job.forward.key(job.forward_default), job.forward.compile(job.forward_default), folder)
    with closing(Compilers(job, processes)) as compilers:
        search.spread(partial(_moves, job, store.store_folder()), compilers.compile, most)
    if not all(keep(job, each.kernel, folder) for each in search.candidates):
        raise ArgumentError(f"--prepare: cannot write every kernel to {folder}; free some space")
    print(f"{folder} holds {len(search.candidates)} kernels for {_title(job)}.")
    print(f"Copy it to the GPU's host, and give the same spec and workload there with --prepared {folder}.")


def tune(job: Job, folder: Path, prepared: Path | None, most: int, processes: int, gpu: str) -> bool:
    """Return whether every candidate that ran was right."""
    job.tables()  # refuses a missing one before anything is compiled
    store.check_writable(folder)
    kernels = prepared_kernels(job, prepared) if prepared else []
    search = Search(kernels[0]) if prepared else _new_search(job)
    environment = {"ATTNC_CACHE_DIR": str(prepared)} if prepared else {}
    with closing(Worker(_trials(job), job.request, "cuda", environment=environment)) as trials:
        check_default(trials, search.default)
        stopwatch = Stopwatch(trials, search, _say)
        if prepared:
            stopwatch.rate([each for kernel in kernels[1:] if (each := search.add(kernel))])
        else:
            with closing(Compilers(job, processes)) as compilers:
                search.climb(partial(_moves, job, folder), compilers.compile, stopwatch, most)
        winner, verdict = stopwatch.winner()
    print(f"{_title(job)}, timed on {gpu}\n\n{ranking(search, 'Time / default')}\n")
    _conclude(job, folder, winner, f"timed on {gpu}: {verdict}")
    return not any(each.fault for each in search.candidates)


def estimate(job: Job, folder: Path | None, most: int, processes: int) -> bool:
    """Like `tune`, with the cycle model for a GPU. Nothing is stored unless there is a `folder`."""
    require_compiler("attnc tune --estimate")
    from ..explain.cycles import card_for

    card = card_for(job.target)
    job.tables()
    if folder:
        store.check_writable(folder)
    search = _new_search(job)
    with closing(Compilers(job, processes)) as compilers:
        estimator = Estimator(compilers, search, job.held_length)
        search.climb(partial(_moves, job, folder), compilers.compile, estimator, most)
    with closing(Worker(_trials(job), job.request, None)) as simulator:
        winner, verdict = estimator.winner(simulator)
    print(f"{_title(job)}, estimated from the {card.name}'s published rates; nothing was timed\n")
    print(f"{ranking(search, 'Estimated cycles / default')}\n")
    _conclude(job, folder, winner, f"an estimate, not a measurement: {verdict}")
    return not any(each.fault for each in search.candidates)


def _conclude(job: Job, folder: Path | None, winner: Candidate | None, verdict: str) -> None:
    if winner:
        keep(job, winner.kernel)  # this host may be unable to compile it
        print(f"The winner is {describe(winner.schedule, job.default)} ({verdict}).")
    else:
        print(f"The default stays ({verdict}).")
    if folder is None:
        print("Nothing is stored on an estimate, unless --store names a folder.")
        return
    record = Record(
        identity.key_of(*job.identity),
        identity.samples_of(job.problem),
        winner.schedule if winner else None,
        job.default,
        datetime.now(UTC),
        {"job": _title(job), "verdict": verdict},
    )
    print(f"Stored in {store.add(folder, record, f'{job.name}-{job.target.name}-{job.entry}')}")
    if folder != store.store_folder():
        print(f"To use it, set {store.VARIABLE}={folder}")
