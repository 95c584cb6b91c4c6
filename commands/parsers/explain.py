"""`attnc explain`."""

from __future__ import annotations

import argparse
from pathlib import Path

from attnc.compiler.targets import DEFAULT_TARGET, TARGETS


def add(commands: argparse._SubParsersAction) -> None:
    explain = commands.add_parser("explain", help="show a kernel's roles, memory, instructions and cycles")
    explain.add_argument("specs", metavar="SPECS", help="specs.py, or specs.py:name for one of its specs")
    explain.add_argument("--target", choices=TARGETS, default=DEFAULT_TARGET, help="(default: %(default)s)")
    explain.add_argument("--entry", help="an entry's name (default: the one that a large batch gets)")
    explain.add_argument("--backward", action="store_true", help="the backward pass, launch by launch")
    explain.add_argument("--launch", metavar="NAME", help="only this launch of the backward pass")
    explain.add_argument(
        "--q-len", type=int, metavar="N", help="queries in a sequence (default: the most that fit)"
    )
    explain.add_argument("--kv-len", type=int, metavar="N", help="keys in a sequence (default: 8192)")
    explain.add_argument(
        "--head", type=int, default=0, metavar="N", help="whose mask is classed (default: 0)"
    )
    explain.add_argument("--tables", metavar="FILE", help="an .npz file with the mask's named tables")
    explain.add_argument(
        "--html",
        nargs="?",
        const="",
        metavar="FILE",
        help="also draw one spec, on a page that needs no other file (default: NAME.html)",
    )
    explain.set_defaults(command=_explain)


def _explain(arguments: argparse.Namespace) -> int:
    from ..needs_compiler import require_compiler
    from ..spec_files import load_spec, load_specs

    require_compiler("attnc explain")
    from ..explain import page_file
    from ..explain.explanation import Request, explain, explain_backward
    from ..explain.page import page_of
    from ..explain.tables import load_tables
    from ..explain.text import text_of

    specs = load_specs(arguments.specs) if arguments.html is None else dict([load_spec(arguments.specs)])
    tables = {} if arguments.tables is None else load_tables(arguments.tables)
    place = arguments.q_len, arguments.kv_len, arguments.head
    request = Request(arguments.target, arguments.entry, *place, tables, arguments.launch)
    is_backward = arguments.backward or request.launch or (request.entry or "").startswith("backward")
    for number, (name, spec) in enumerate(specs.items()):
        path = None if arguments.html is None else page_file.checked(Path(arguments.html or f"{name}.html"))
        launches = explain_backward(name, spec, request) if is_backward else [explain(name, spec, request)]
        for count, found in enumerate(launches):
            print("\n\n" * (number + count > 0) + text_of(found, is_first=not count), flush=True)
        if path:
            page_file.write(path, page_of(found))
            print(f"\nWrote {path}")
    return 0
