"""`attnc build`."""

from __future__ import annotations

import argparse
import os
from typing import TYPE_CHECKING

from attnc.compiler.targets import TARGETS
from attnc.errors import ArgumentError

if TYPE_CHECKING:
    from attnc.bundles.contents import Bundle

_DEFAULT_TARGETS = ("sm_100a", "sm_90a")
_MOST_DEFAULT_JOBS = 16


def add(commands: argparse._SubParsersAction) -> None:
    build = commands.add_parser("build", help="compile a file's specs into bundles, for attnc.load and for C")
    build.add_argument("specs", metavar="specs.py[:NAME]", help="every spec at its top level, or one of them")
    build.add_argument(
        "--target",
        action="append",
        choices=list(TARGETS),
        help=f"may be repeated (default: {' and '.join(_DEFAULT_TARGETS)})",
    )
    build.add_argument("-o", "--output", required=True, metavar="DIR", help="each bundle goes in DIR/<name>")
    build.add_argument(
        "-j",
        "--jobs",
        type=int,
        default=min(_MOST_DEFAULT_JOBS, len(os.sched_getaffinity(0))),
        help="processes that compile (default: %(default)s)",
    )
    build.set_defaults(command=_build)


def _build(arguments: argparse.Namespace) -> int:
    from attnc._build import build

    from ..spec_files import load_specs

    if arguments.jobs < 1:
        raise ArgumentError(f"--jobs is {arguments.jobs}; use 1 or more")
    specs = load_specs(arguments.specs)
    for path, bundle in build(specs, arguments.target or _DEFAULT_TARGETS, arguments.output, arguments.jobs):
        print(
            f"{path}: {_counts(bundle)}"
            + (f"; backward, {_counts(bundle.backward)}" if bundle.backward else "")
        )
    return 0


def _counts(bundle: Bundle) -> str:
    return ", ".join(
        f"{len(each.entries)} {'entries' if each.entries[1:] else 'entry'} for {target}"
        for target, each in bundle.builds.items()
    )
