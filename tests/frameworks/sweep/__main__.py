"""Compare every architecture of the installed Transformers, tiny and random, with its eager attention.

usage: python -m tests.frameworks.sweep [--device cuda] [--processes N] [model type ...]
"""

import argparse
import importlib
import multiprocessing
import os
import re
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from importlib.metadata import version


def _cause(message):
    """A refusal's first clause, without what differs between models."""
    return re.sub(r"^\w+ has", "the model has", re.split(r"[;,(]", message)[0]).strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="model type")
    parser.add_argument("--device", default="cpu", help="where attention runs; on the CPU, in the simulator")
    parser.add_argument("--processes", type=int, default=1)
    arguments = parser.parse_args()
    # A few default configurations would fetch another.
    os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

    counts = Counter()
    with ProcessPoolExecutor(arguments.processes, multiprocessing.get_context("spawn")) as pool:
        for _ in range(arguments.processes):  # importing takes seconds, so all start on it together
            pool.submit(importlib.import_module, f"{__package__}.compare")
        from .compare import MATCHED, REFUSED, WRONG, compare_quietly
        from .tiny import architectures

        kinds = arguments.kinds or list(architectures())
        for future in as_completed([pool.submit(compare_quietly, kind, arguments.device) for kind in kinds]):
            kind, (verdict, detail) = future.result()
            print(f"{kind}: {verdict}: {detail}", flush=True)
            counts[f"{verdict}: {_cause(detail)}" if verdict == REFUSED else verdict] += 1
            if verdict == MATCHED:
                counts.update(f"{verdict}, with {case}" for case in ("decode", "packed") if case in detail)
    print(f"\nTransformers {version('transformers')}, {len(kinds)} model types")
    for verdict, count in sorted(counts.items()):
        print(f"{count:5} {verdict}")
    return 1 if counts[WRONG] else 0


if __name__ == "__main__":
    sys.exit(main())
