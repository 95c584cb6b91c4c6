"""Print the length and the mix of the sm_100a softmax loop in each benchmark case's kernel. Needs no GPU.

python benchmarks/machine_code.py [CASE ...]
"""

from __future__ import annotations

import heapq
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import attnc
from attnc._bench.cases import CASES, Case
from attnc._bench.specs import spec_of
from attnc.compiler.compiled import Compiled
from attnc.compiler.ptxas import find_tool

NAMES = [name for name in CASES if re.fullmatch(r"[PVD]\d", name)]
WINDOW, SOFTCAP = 1024, 50.0
MIX = ("MUFU", "FFMA2", "FADD2", "FMUL2", "F2FP", "FMNMX3", "LDTM", "STTM")
_LINE = re.compile(r"^(?:(\S+):|\s+/\*[0-9a-f]+\*/\s+(@!?U?P\w+\s+)?([\w.]+)([^;]*);)", re.MULTILINE)


def _functions(case: Case) -> dict[str, Callable[..., Any]]:
    """The functions that `attnc bench` uses. Of their arrays, only types and ranks are compiled in."""
    slopes, ids = attnc.table(np.ones(case.q_heads, np.float32)), attnc.table(np.zeros((1, 1), np.int32))

    def causal(b: Any, h: Any, i: Any, j: Any) -> Any:
        return j <= i

    variants: dict[str, dict[str, Callable[..., Any]]] = {
        "window": {"mask": lambda b, h, i, j: (j <= i) & (i - j < WINDOW)},
        "softcap": {"mask": causal, "score": lambda s, b, h, i, j: SOFTCAP * np.tanh(s / SOFTCAP)},
        "alibi": {"mask": causal, "score": lambda s, b, h, i, j: s + slopes[h] * (j - i)},
        "documents": {"mask": lambda b, h, i, j: (j <= i) & (ids[b, i] == ids[b, j])},
    }
    return variants.get(case.variant, {})


def compiled_entry(name: str, target: str, split: bool) -> Compiled:
    """The entry of a case's kernel that serves the case's queries, with or without split keys."""
    case = CASES[name]
    spec = spec_of(case, **_functions(case))
    return attnc.compile(spec, target).entries[("short" if case.is_decode else "long") + "+split" * split]


def disassemble(cubin: bytes) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        command = [find_tool("nvdisasm", "nvidia-cuda-nvdisasm"), "-c", str(path)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


class Instruction(NamedTuple):
    opcode: str
    successors: tuple[int, ...]


def control_flow(sass: str) -> list[Instruction]:
    labels, rows = {}, []
    for label, guard, opcode, operands in _LINE.findall(sass):
        if label:
            labels[label] = len(rows)
        else:
            rows.append((guard, opcode, operands))
    code = []
    for position, (guard, opcode, operands) in enumerate(rows):
        kind = opcode.partition(".")[0]
        targets = (
            [labels[name] for name in re.findall(r"\.L_\w+", operands)] if kind in ("BRA", "BRX") else []
        )
        conditional = guard or (kind == "BRA" and "," in operands)
        falls = position + 1 < len(rows) and (conditional or kind not in ("BRA", "BRX", "EXIT", "RET"))
        code.append(Instruction(opcode, (*targets, *([position + 1] if falls else []))))
    return code


def shortest_cycle(code: list[Instruction], start: int) -> list[int]:
    """The fewest instructions that lead from `start` back to it; none if it is in no loop."""
    previous: dict[int, int] = {}
    queue = [(1, following, start) for following in sorted(code[start].successors)]
    while queue and start not in previous:
        length, position, source = heapq.heappop(queue)
        if position not in previous:
            previous[position] = source
            for following in code[position].successors:
                heapq.heappush(queue, (length + 1, following, position))
    if start not in previous:
        return []
    cycle = [start]
    while previous[cycle[-1]] != start:
        cycle.append(previous[cycle[-1]])
    return cycle


def softmax_loops(sass: str, exponentials: int = 16) -> list[Counter[str]]:
    """The opcodes on the shortest way round each loop that has a straight run of so many exponentials.

    That way skips the mask and the rare rescaling, and finds every barrier open: it is an unmasked tile's.
    """
    code, loops, counted, run = control_flow(sass), [], set[int](), 0
    for position, instruction in enumerate(code):
        run = (run + (instruction.opcode == "MUFU.EX2")) * (instruction.successors == (position + 1,))
        if run == exponentials and position not in counted and (cycle := shortest_cycle(code, position)):
            counted.update(cycle)
            loops.append(Counter(code[each].opcode for each in cycle))
    return loops


def count(loop: Counter[str], prefix: str) -> int:
    return sum(number for opcode, number in loop.items() if f"{opcode}.".startswith(f"{prefix}."))


def scores_loaded(loop: Counter[str]) -> int:
    """How many words of tensor memory a thread loads."""
    widths = {opcode: re.search(r"\.x(\d+)", opcode) for opcode in loop if opcode.startswith("LDTM")}
    return sum(loop[opcode] * (int(width[1]) if width else 1) for opcode, width in widths.items())


def main(names: list[str]) -> None:
    print("| Case | Scores | Instructions | Per score |", " | ".join(f"`{name}`" for name in MIX), "|")
    print("|---" * (4 + len(MIX)) + "|")
    for name in names:
        cubin = compiled_entry(name, "sm_100a", split=CASES[name].is_decode).cubin
        loop = max(softmax_loops(disassemble(cubin)), key=Counter.total)
        scores, total = scores_loaded(loop), loop.total()
        cells = [name, scores, total, f"{total / scores:.1f}", *(count(loop, prefix) for prefix in MIX)]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or NAMES)
