"""Print the length and the mix of the sm_100a softmax loop in each benchmark case's kernel. Needs no GPU.

python benchmarks/machine_code.py [CASE ...]

"Local" counts the kernel's loads and stores of local memory, which ptxas does not always report as spills.
"""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

import attnc
from attnc.commands.bench.cases import CASES, Case
from attnc.commands.bench.specs import spec_of
from attnc.commands.explain import loops, sass
from attnc.compiler.compiled import Compiled
from attnc.runtime.latent import FORMATS

NAMES = [name for name in CASES if re.fullmatch(r"[PVD]\d", name)]
# Each MLA cache format, with the heads of M2 and of M1: tiles of 64 rows where there is room, and of 32.
LATENT = {
    f"MLA-{cache}-{case.q_heads}": replace(case, cache=cache)
    for cache in FORMATS
    for case in (CASES["M2"], CASES["M1"])
}
ALL_CASES = CASES | LATENT
WINDOW, SOFTCAP, DOCUMENT_TOKENS = 1024, 50.0, 1500
MIX = ("MUFU", "FFMA2", "FADD2", "FMUL2", "F2FP", "FMNMX3", "LDTM", "STTM")


def _functions(case: Case) -> dict[str, Callable[..., Any]]:
    """The functions that `attnc bench` uses. Of their arrays, only types and ranks are compiled in."""
    slopes = attnc.table(np.ones(case.q_heads, np.float32))
    ids = attnc.table(np.arange(case.q_len, dtype=np.int32)[None] // DOCUMENT_TOKENS)

    def causal(b: Any, h: Any, i: Any, j: Any) -> Any:
        return j <= i

    variants: dict[str, dict[str, Callable[..., Any]]] = {
        "window": {"mask": lambda b, h, i, j: (j <= i) & (i - j < WINDOW)},
        "softcap": {"mask": causal, "score": lambda s, b, h, i, j: SOFTCAP * np.tanh(s / SOFTCAP)},
        "alibi": {"mask": causal, "score": lambda s, b, h, i, j: s + slopes[h] * (j - i)},
        "documents": {"mask": lambda b, h, i, j: (j <= i) & (ids[b, i] == ids[b, j])},
    }
    return variants.get(case.variant, {})


def spec_for(case: Case) -> attnc.Attention | attnc.MLADecode:
    return spec_of(case, **_functions(case))


def compiled_entry(name: str, target: str, split: bool) -> Compiled:
    """The entry of a case's kernel that serves the case's queries, with or without split keys."""
    case = ALL_CASES[name]
    queries = "short" if case.is_decode or case.cache else "long"
    return attnc.compile(spec_for(case), target).entries[queries + "+split" * split]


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
