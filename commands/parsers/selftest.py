"""`attnc selftest`."""

from __future__ import annotations

import argparse
import math
import os
import random
from pathlib import Path

from attnc.errors import ArgumentError


def add(commands: argparse._SubParsersAction) -> None:
    selftest = commands.add_parser("selftest", help="check results on this GPU, and print a report for a bug")
    selftest.add_argument("--device", type=int, default=0, help="the GPU's number (default: 0)")
    what = selftest.add_mutually_exclusive_group()
    what.add_argument("--only", default="", metavar="TEXT", help="run the checks whose names hold TEXT")
    what.add_argument(
        "--random", type=float, metavar="MINUTES", help="check random calls for so long instead"
    )
    what.add_argument("--replay", metavar="SEED", help="check the random call that a failure names")
    selftest.add_argument(
        "--report", type=Path, metavar="FILE", help="time some workloads too, and write all of it to FILE"
    )
    selftest.add_argument("--seed", type=int, help="the first spec of --random (default: any)")
    selftest.add_argument("--jobs", type=int, help="the processes of --random (default: most of the cores)")
    selftest.add_argument(
        "--simulate", metavar="TARGET", help="run random calls in the simulator, not on a GPU"
    )
    selftest.set_defaults(command=_selftest)


def _selftest(arguments: argparse.Namespace) -> int:
    for name in ("seed", "jobs", "simulate"):
        is_used = arguments.random is not None or (name == "simulate" and arguments.replay is not None)
        if getattr(arguments, name) is not None and not is_used:
            raise ArgumentError(f"--{name} is for random calls; add --random MINUTES, or drop it")
    if arguments.report and (arguments.random is not None or arguments.replay is not None):
        raise ArgumentError("--report is for the fixed checks; drop it, or drop --random and --replay")
    if arguments.random is not None:
        return 0 if _search(arguments) else 1
    if arguments.replay is not None:
        from ..selftest.random_calls.options import Seed
        from ..selftest.random_calls.run import replay

        return 0 if replay(Seed.parse(arguments.replay), arguments.device, arguments.simulate) else 1
    from ..selftest.run import selftest

    return 0 if selftest(arguments.device, arguments.only, arguments.report) else 1


def _search(arguments: argparse.Namespace) -> bool:
    from ..selftest.random_calls.run import search

    seed = random.randrange(10**8) if arguments.seed is None else arguments.seed
    jobs = min(max(len(os.sched_getaffinity(0)) - 2, 1), 14) if arguments.jobs is None else arguments.jobs
    if not 0 < arguments.random < math.inf:
        raise ArgumentError(f"--random is {arguments.random:g}; give a number of minutes above 0")
    for name, value, least in (("seed", seed, 0), ("jobs", jobs, 1)):
        if value < least:
            raise ArgumentError(f"--{name} is {value}; give {least} or more")
    return search(seed, arguments.random, jobs, arguments.device, arguments.simulate)
