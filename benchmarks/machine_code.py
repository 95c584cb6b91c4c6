"""Print the length and the mix of the sm_100a softmax loop in each benchmark case's kernel. Needs no GPU.

python benchmarks/machine_code.py [CASE ...]

"Local" counts the kernel's loads and stores of local memory, which ptxas does not always report as spills.
"""

from __future__ import annotations

import re
import sys
from collections import Counter
from dataclasses import replace

import attnc
from attnc.commands.bench.cases import CASES
from attnc.commands.bench.specs import spec_of
from attnc.commands.explain import loops, sass
from attnc.compiler.compiled import Compiled
from attnc.kernels.latent import FORMATS

NAMES = [name for name in CASES if re.fullmatch(r"[PVD][1-7]", name)]
# Each MLA cache format, with the heads of M2 and of M1: tiles of 64 rows where there is room, and of 32.
LATENT = {
    f"MLA-{cache}-{case.q_heads}": replace(case, cache=cache)
    for cache in FORMATS
    for case in (CASES["M2"], CASES["M1"])
}
ALL_CASES = CASES | LATENT
MIX = ("MUFU", "FFMA2", "FADD2", "FMUL2", "F2FP", "FMNMX3", "LDTM", "STTM")


def compiled_entry(name: str, target: str, split: bool) -> Compiled:
    """The entry of a case's kernel that serves the case's queries, with or without split keys."""
    case = ALL_CASES[name]
    queries = "short" if case.is_decode or case.cache else "long"
    return attnc.compile(spec_of(case), target).entries[queries + "+split" * split]


def scores_of_a_thread(entry: Compiled) -> int:
    """A softmax role's 128 threads share the tile."""
    schedule = entry.report.schedule
    assert schedule is not None
    return schedule.query_rows * schedule.key_rows // 128


def main(names: list[str]) -> None:
    columns = ["Case", "Rows", "Scores", "Instructions", "Per score", *(f"`{name}`" for name in MIX), "Local"]
    print("|", " | ".join(columns), "|")
    print("|---" * len(columns) + "|")
    for name in names:
        entry = compiled_entry(name, "sm_100a", split=ALL_CASES[name].is_decode)
        code, scores = sass.code_of(entry.cubin), scores_of_a_thread(entry)
        loop = max(loops.softmax_loops(code), key=Counter.total)
        cells = [name, entry.report.schedule.query_rows, scores, loop.total(), f"{loop.total() / scores:.1f}"]
        cells += [*(sass.count(loop, prefix) for prefix in MIX), sass.local_accesses(code)]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or [*NAMES, *LATENT])
