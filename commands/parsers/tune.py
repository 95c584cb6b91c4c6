"""`attnc tune`."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from attnc.errors import ArgumentError, DeviceError


def add(commands: argparse._SubParsersAction) -> None:
    tune = commands.add_parser("tune", help="search for a faster schedule, and store it for later calls")
    tune.add_argument("spec", nargs="?", metavar="SPECS.py[:NAME]", help="the spec to tune")
    work = tune.add_argument_group("the workload")
    work.add_argument("--batch", type=int, default=1, metavar="N", help="sequences (default: 1)")
    work.add_argument(
        "--kv-len", type=_lengths, metavar="N[,N...]", help="keys in each; several repeat along the batch"
    )
    work.add_argument(
        "--q-len", type=int, metavar="N", help="queries in each (default: --kv-len, or the spec's max_q_len)"
    )
    work.add_argument(
        "--table", type=_table, action="append", default=[], metavar="NAME=FILE.npy", help="a named table"
    )
    work.add_argument("--backward", action="store_true", help="tune each loop of the backward pass instead")
    work.add_argument("--launch", metavar="NAME", help="only this launch of the backward pass")
    search = tune.add_argument_group("the search")
    search.add_argument(
        "--candidates", type=_count, default=64, metavar="N", help="the most kernels to try (default: 64)"
    )
    search.add_argument(
        "--jobs",
        type=_count,
        default=min(16, len(os.sched_getaffinity(0))),
        metavar="N",
        help="processes that compile (default: %(default)s)",
    )
    search.add_argument("--target", help="(default: the GPU's)")
    search.add_argument("--sm-count", type=_count, metavar="N", help="of the GPU that is not here")
    search.add_argument(
        "--store", type=Path, metavar="DIR", help="where winners go (default: ATTNC_TUNING_DIR)"
    )
    mode = tune.add_argument_group("other ways to run").add_mutually_exclusive_group()
    mode.add_argument("--prepare", type=Path, metavar="DIR", help="only compile, into DIR; needs no GPU")
    mode.add_argument(
        "--prepared", type=Path, metavar="DIR", help="only time what DIR holds; needs no compiler"
    )
    mode.add_argument("--estimate", action="store_true", help="rank by estimated cycles; needs no GPU")
    mode.add_argument("--list", action="store_true", help="print what is stored")
    tune.set_defaults(command=_tune)


def _count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= 4096:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 4096")
    return int(text)


def _lengths(text: str) -> tuple[int, ...]:
    if not all(part.strip().isdecimal() for part in text.split(",")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a length, or lengths with commas between them")
    return tuple(map(int, text.split(",")))


def _table(text: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    if not (name and path):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=FILE.npy")
    return name, path


def _tune(arguments: argparse.Namespace) -> int:
    from attnc._targets import target_for
    from attnc.compiler.targets import TARGETS, find_target
    from attnc.runtime.driver import open_gpu
    from attnc.tunings import store

    from ..tune import run
    from ..tune.job import Job, Request
    from ..tune.judges import WrongDefault
    from ..tune.report import listing

    folder = arguments.store or store.store_folder()
    if arguments.list:
        print(listing(store.read_all(folder)) or f"Nothing is stored{f' in {folder}' if folder else ''}.")
        return 0
    if arguments.spec is None or arguments.kv_len is None:
        raise ArgumentError(
            "give a spec and a workload, as in `attnc tune specs.py:prefill --batch 4 --kv-len 8192`"
        )

    def jobs_on(target: str, sm_count: int) -> list[Job]:
        backward = arguments.backward or arguments.launch is not None, arguments.launch
        shapes = (arguments.batch, arguments.q_len, arguments.kv_len)
        return Job(
            Request(arguments.spec, *shapes, target, sm_count, dict(arguments.table), *backward)
        ).each()

    effort = arguments.candidates, arguments.jobs
    if arguments.prepare or arguments.estimate:
        if arguments.target is None:
            raise ArgumentError(f"name the other GPU's --target, one of {', '.join(TARGETS)}")
        jobs = jobs_on(arguments.target, arguments.sm_count or find_target(arguments.target).sm_count)
        if arguments.estimate:
            return int(False in [run.estimate(job, arguments.store, *effort) for job in jobs])
        for job in jobs:
            run.prepare(job, arguments.prepare, *effort)
        return 0

    if folder is None:
        raise ArgumentError(
            f"{store.VARIABLE} is {store.OFF}; unset it, or say with --store where the winner goes"
        )
    try:
        gpu = open_gpu(0)
    except DeviceError as error:
        raise DeviceError(f"timing needs a GPU, which --prepare and --estimate do not: {error}") from None
    target = target_for(gpu.number, arguments.target)
    if not target.runs_on(gpu.capability):
        raise DeviceError(f"{target.name} does not run on {gpu}; drop --target, or use --prepare")
    jobs = jobs_on(target.name, gpu.sm_count)
    try:
        return int(False in [run.tune(job, folder, arguments.prepared, *effort, gpu.name) for job in jobs])
    except WrongDefault as error:
        print(f"attnc: {error}", file=sys.stderr)
        return 1
