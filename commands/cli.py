"""The `attnc` command. Each subcommand imports what it needs when it runs, so `--help` is quick."""

from __future__ import annotations

import argparse
import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module

from attnc import __version__
from attnc.errors import Error

from . import parsers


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
    parser.add_argument("--version", action="version", version=f"attnc {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in pkgutil.iter_modules(parsers.__path__):
        import_module(f".{module.name}", parsers.__name__).add(commands)
    return parser
