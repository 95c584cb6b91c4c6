"""The `attnc` command. Each subcommand imports what it needs when it runs, so `--help` is quick."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from ._bench.cases import CASES, HOST, PEERS
from ._bench.results import Run
from .errors import ArgumentError, Error


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0 on success, 1 if a result was wrong, and 2 if the command could not run."""
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.command(arguments))
    except Error as error:
        print(f"attnc: error: {error}", file=sys.stderr)
        return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="attnc", description="Compile attention to Hopper and Blackwell cubins."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    selftest = commands.add_parser("selftest", help="check results on this GPU, and print a report for a bug")
    selftest.add_argument("--device", type=int, default=0, help="the GPU's number (default: 0)")
    selftest.add_argument("--only", default="", metavar="TEXT", help="run the checks whose names hold TEXT")
    selftest.set_defaults(command=_selftest)

    bench = commands.add_parser("bench", help="time attnc beside cuDNN, FlexAttention and others")
    bench.add_argument(
        "--cases",
        type=_words,
        default=[*CASES, HOST],
        metavar="A,B",
        help=f"P, V, D or M for a family, or any of {', '.join(CASES)}, {HOST} (default: all)",
    )
    bench.add_argument(
        "--peers",
        type=_words,
        default=list(PEERS),
        metavar="A,B",
        help=f"any of {', '.join(PEERS)}, or none (default: all)",
    )
    bench.add_argument("--rounds", type=int, default=3, help="turns for each contender (default: 3)")
    bench.add_argument(
        "--jobs",
        type=int,
        default=min(12, (os.cpu_count() or 1) * 3 // 4),
        help="processes that compile before the timing starts (default: %(default)s)",
    )
    bench.add_argument(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="also write JSON to FILE; with no FILE, print only JSON",
    )
    bench.set_defaults(command=_bench)
    return parser


def _words(text: str) -> list[str]:
    return [word for word in text.replace(",", " ").split() if word != "none"]


def _selftest(arguments: argparse.Namespace) -> int:
    from ._selftest.run import selftest

    return 0 if selftest(arguments.device, arguments.only) else 1


def _bench(arguments: argparse.Namespace) -> int:
    from ._bench.run import bench
    from ._bench.tables import markdown

    def save(run: Run) -> None:
        if arguments.json in (None, "-"):
            return
        try:
            Path(arguments.json).write_text(json.dumps(run.to_data(), indent=1) + "\n")
        except OSError as error:
            raise ArgumentError(f"--json: cannot write {arguments.json}: {error.strerror}") from None

    # Saving after each case keeps the figures of a run that is cut short.
    run = bench(
        arguments.cases, peers=arguments.peers, rounds=arguments.rounds, jobs=arguments.jobs, on_progress=save
    )
    print(json.dumps(run.to_data(), indent=1) if arguments.json == "-" else markdown(run))
    save(run)
    return 0 if run.all_right else 1
