"""Race another commit's kernels against this tree's, in turns on one GPU, on the benchmark's forward cases.

python benchmarks/compare_speed.py save COMMIT FOLDER [PATTERN]   # that commit's bundles; needs no GPU
python benchmarks/compare_speed.py race FOLDER [PATTERN]          # exits with 1 if one is wrong, or 2% slower

A bundle holds its kernels and their launch plans, so both sides run in one process, on the same arrays.
PATTERN picks cases by their names.
"""

from __future__ import annotations

import argparse
import re
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from commits import Fields, check_out, forward_cases, read_orders, spec_from, start_in

TARGET, ROUNDS, LEAST_RATIO = "sm_90a", 4, 0.98


def chosen_cases(pattern: str) -> dict[str, Fields]:
    return {name: fields for name, fields in forward_cases() if re.search(pattern, name)}


def bundle_in(folder: Path, case: str) -> Path:
    return folder / case.replace("-", "_")


def save_all(folder: Path) -> None:
    """Runs on the other tree."""
    import attnc

    for name, fields in read_orders().items():
        if spec := spec_from(fields):
            attnc.compile(spec, TARGET).save(bundle_in(folder, name))


def save(commit: str, folder: Path, pattern: str) -> int:
    with tempfile.TemporaryDirectory(prefix="attnc-") as tree:
        check_out(commit, Path(tree))
        return start_in(Path(tree), [__file__, "--save-into", str(folder)], chosen_cases(pattern)).wait()


def contenders(work: Any, fields: Fields, bundle: Path) -> dict[str, Callable[[], Any]]:
    import attnc
    from attnc.commands.bench.specs import tables_of

    tables = {name: work.put(array) for name, array in tables_of(work.case).items()}
    kernels = {"old": attnc.load(bundle), "new": attnc.compile(spec_from(fields), TARGET)}
    return {name: partial(x, *work.arrays, **work.arguments, tables=tables) for name, x in kernels.items()}


def race(folder: Path, pattern: str) -> int:
    import torch

    from attnc.commands.bench.cases import CASES
    from attnc.commands.bench.timing import Graph, time_in_turns
    from attnc.commands.bench.workload import Workload

    cases = {name: x for name, x in chosen_cases(pattern).items() if bundle_in(folder, name).exists()}
    if not cases:
        sys.exit(f"{folder} has no bundle of those cases; write them with `save`")
    print(torch.cuda.get_device_name())
    failed = []
    for name, fields in cases.items():
        work = Workload(CASES[name])
        graphs = {
            side: Graph(call) for side, call in contenders(work, fields, bundle_in(folder, name)).items()
        }
        problems = [
            f"{side}: {x}" for side, each in graphs.items() if (x := work.problem_with(each.result()))
        ]
        old, new = (statistics.median(each) * 1e6 for each in time_in_turns(graphs, ROUNDS).values())
        print(f"{name:10} old {old:7.1f} µs, new {new:7.1f}, ratio {old / new:.3f}", *problems, flush=True)
        failed += [name] * bool(problems or old / new < LEAST_RATIO)
    print(f"wrong or slower: {', '.join(failed) or 'none'}, of {len(cases)} cases")
    return int(bool(failed))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--save-into"]:
        sys.exit(save_all(Path(sys.argv[2])))
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    steps = parser.add_subparsers(required=True)
    for step in (save, race):
        own = steps.add_parser(step.__name__)
        if step is save:
            own.add_argument("commit")
        own.add_argument("folder", type=Path)
        own.add_argument("pattern", nargs="?", default="")
        own.set_defaults(step=step)
    arguments = vars(parser.parse_args())
    sys.exit(arguments.pop("step")(**arguments))
