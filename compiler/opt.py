"""attnc-opt: run passes on an .mlir file, and print the result."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from mlir import ir

from attnc.errors import Error

from .pipeline import PASS_NAMES, PASSES, mlir_scope, run_passes

SEPARATOR = "// -----"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="attnc-opt", description=__doc__, allow_abbrev=False)
    parser.add_argument("file", nargs="?", default="-", help="the input; standard input by default")
    parser.add_argument(
        "--split-input-file", action="store_true", help=f"treat parts between `{SEPARATOR}` separately"
    )
    group = parser.add_argument_group("passes, which run in the order given")
    for name in PASS_NAMES:
        doc = (
            sys.modules[PASSES[name].__module__].__doc__ if name in PASSES else "Upstream MLIR's conversions."
        )
        group.add_argument(
            f"--{name}", dest="passes", action="append_const", const=name, help=str(doc).splitlines()[0]
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        text = sys.stdin.read() if options.file == "-" else Path(options.file).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        print(f"attnc-opt: cannot read {options.file}: {error}", file=sys.stderr)
        return 1
    status = lines_before = 0
    with mlir_scope():
        for part in text.split(SEPARATOR) if options.split_input_file else [text]:
            try:
                module = ir.Module.parse("\n" * lines_before + part)
                run_passes(module, options.passes or [])
                print(module, flush=True)
            except (Error, ir.MLIRError) as error:
                print(error, file=sys.stderr, flush=True)
                status = 1
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                # Passes check what a schedule can get wrong, and trust the passes before them for the rest.
                print(
                    f"error: the input is not what the passes require: {error!r}", file=sys.stderr, flush=True
                )
                status = 1
            lines_before += part.count("\n")
    return status


if __name__ == "__main__":
    sys.exit(main())
