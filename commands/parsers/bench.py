"""`attnc bench`."""

from __future__ import annotations

import argparse
import json
import os
from pathlib import Path

from attnc.compiler.targets import TARGETS
from attnc.errors import ArgumentError

from ..bench.cases import CASES, FAMILIES, HOST
from ..bench.lineup import PEERS
from ..bench.results import Run


def add(commands: argparse._SubParsersAction) -> None:
    bench = commands.add_parser("bench", help="time attnc beside FlashAttention, cuDNN and others")
    bench.add_argument(
        "--cases",
        type=_words,
        default=[*CASES, HOST],
        metavar="A,B",
        help=f"any of {FAMILIES} for a family, or of {', '.join(CASES)}, {HOST} (default: all)",
    )
    bench.add_argument(
        "--peers",
        type=_words,
        metavar="A,B",
        help=f"any of {', '.join(PEERS)}, or none (default: on each case, those that may be fastest)",
    )
    bench.add_argument(
        "--also", action="append", default=[], choices=list(TARGETS), help="race this target's kernels too"
    )
    bench.add_argument("--rounds", type=int, default=4, help="turns for each contender (default: 4)")
    bench.add_argument(
        "--jobs",
        type=int,
        default=min(8, (os.cpu_count() or 1) // 3 + 1),
        help="processes in which each library compiles before the timing starts (default: %(default)s)",
    )
    bench.add_argument(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="also write JSON to FILE; with no FILE, print only JSON",
    )
    bench.set_defaults(command=_bench)


def _words(text: str) -> list[str]:
    return [word for word in text.replace(",", " ").split() if word != "none"]


def _bench(arguments: argparse.Namespace) -> int:
    from attnc.tunings import store

    from ..bench.run import bench
    from ..bench.tables import markdown

    os.environ[store.VARIABLE] = store.OFF  # the figures are those of the default schedules

    def save(run: Run) -> None:
        if arguments.json in (None, "-"):
            return
        try:
            Path(arguments.json).write_text(json.dumps(run.to_data(), indent=1) + "\n")
        except OSError as error:
            raise ArgumentError(f"--json: cannot write {arguments.json}: {error.strerror}") from None

    # Saving after each case keeps the figures of a run that is cut short.
    run = bench(
        arguments.cases,
        peers=arguments.peers,
        rounds=arguments.rounds,
        schedules=dict.fromkeys(arguments.also),
        jobs=arguments.jobs,
        on_progress=save,
    )
    print(json.dumps(run.to_data(), indent=1) if arguments.json == "-" else markdown(run))
    save(run)
    return 0 if run.all_right else 1
