"""`attnc selftest`."""

from __future__ import annotations

import argparse


def add(commands: argparse._SubParsersAction) -> None:
    selftest = commands.add_parser("selftest", help="check results on this GPU, and print a report for a bug")
    selftest.add_argument("--device", type=int, default=0, help="the GPU's number (default: 0)")
    selftest.add_argument("--only", default="", metavar="TEXT", help="run the checks whose names hold TEXT")
    selftest.set_defaults(command=_selftest)


def _selftest(arguments: argparse.Namespace) -> int:
    from ..selftest.run import selftest

    return 0 if selftest(arguments.device, arguments.only) else 1
