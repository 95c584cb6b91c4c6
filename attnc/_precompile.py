"""Fills the kernel cache from several processes.

They are not `multiprocessing`'s, which a server's daemon may not start, and which run its main module again.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from attnc.compiler import cache

from ._entry_set import Inputs

_MOST_PROCESSES = 16
_COMPILE = """
import pickle, sys
from attnc.compiler import cache
cache.load_or_compile(*pickle.load(sys.stdin.buffer))
"""


def precompile(work: Sequence[Inputs]) -> None:
    """It reports no failure. Whoever then loads that entry compiles it, and meets the error."""
    missing = [
        each for key, each in {cache.cache_key(*x): x for x in work}.items() if cache.load(key) is None
    ]
    processes = min(len(missing), len(os.sched_getaffinity(0)), _MOST_PROCESSES)
    if processes > 1:
        with ThreadPoolExecutor(processes) as pool:
            list(pool.map(_compile_apart, missing))


def _compile_apart(inputs: Inputs) -> None:
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, "-P", "-c", _COMPILE]
    subprocess.run(command, input=pickle.dumps(inputs), env=environment, capture_output=True, check=False)
