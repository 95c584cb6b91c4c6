"""The machine code of a kernel's main function, as a graph of instructions."""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from attnc.compiler.importer import MAIN_FUNCTION
from attnc.compiler.ptxas import find_tool
from attnc.errors import CompileError

LOCAL = ("LDL", "STL")
_LINE = re.compile(r"^(?:(\S+):|\s+/\*[0-9a-f]+\*/\s+(?:@(!?U?P\w+)\s+)?([\w.]+)([^;]*);)", re.MULTILINE)
_JUMPS = ("BRA", "BRX", "CALL")  # on sm_80, a far branch is a call to a label
_SECTION = re.compile(r"^\s*\.section\s+([^,\s]+).*$", re.MULTILINE)


class Instruction(NamedTuple):
    opcode: str
    guard: str  # the predicate under which it runs, if any
    operands: tuple[str, ...]
    jumps: tuple[int, ...]
    following: int | None  # where it goes if it does not jump

    @property
    def kind(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def successors(self) -> tuple[int, ...]:
        return self.jumps if self.following is None else (*self.jumps, self.following)


Code = list[Instruction]
Mix = Counter[str]  # instructions, by their whole opcodes


def disassemble(cubin: bytes) -> str:
    with tempfile.TemporaryDirectory(prefix="attnc-") as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        command = [find_tool("nvdisasm", "nvidia-cuda-nvdisasm"), "-c", str(path)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise CompileError(
            f"nvdisasm cannot read the kernel ({done.stderr.strip()}); "
            "install one as new as ptxas with `pip install --upgrade nvidia-cuda-nvdisasm`"
        )
    return done.stdout


def main_function(listing: str, name: str = MAIN_FUNCTION) -> Code:
    """Leave out the cubin's other functions, which summarize masks and combine splits."""
    _, *pieces = _SECTION.split(listing)
    labels, rows = dict[str, int](), list[list[str]]()
    for label, *row in _LINE.findall(dict(zip(pieces[::2], pieces[1::2]))[f".text.{name}"]):
        if label:
            labels[label] = len(rows)
        else:
            rows.append(row)
    code = []
    for position, (guard, opcode, text) in enumerate(rows):
        kind, operands = opcode.partition(".")[0], tuple(word.strip() for word in text.split(","))
        jumps = tuple(labels[name] for name in re.findall(r"\.L_\w+", text)) if kind in _JUMPS else ()
        conditional = guard or (kind == "BRA" and len(operands) > 1)
        falls = position + 1 < len(rows) and (conditional or kind not in ("BRA", "BRX", "EXIT", "RET"))
        code.append(Instruction(opcode, guard, operands, jumps, position + 1 if falls else None))
    return code


def code_of(cubin: bytes, function: str = MAIN_FUNCTION) -> Code:
    return main_function(disassemble(cubin), function)


def is_one_of(opcode: str, *prefixes: str) -> bool:
    """`MUFU` covers `MUFU.EX2`, but `FADD` does not cover `FADD2`."""
    return f"{opcode}.".startswith(tuple(f"{prefix}." for prefix in prefixes))


def count(mix: Mix, *prefixes: str) -> int:
    return sum(number for opcode, number in mix.items() if is_one_of(opcode, *prefixes))


def tmem_words_loaded(mix: Mix) -> int:
    """By each thread. In a softmax loop these are its scores."""

    def words(opcode: str) -> int:
        repeats, shape = re.search(r"\.x(\d+)", opcode), re.search(r"\.16dp(\d+)bit", opcode)
        return (int(repeats[1]) if repeats else 1) * (max(1, int(shape[1]) // 64) if shape else 1)

    return sum(mix[opcode] * words(opcode) for opcode in mix if is_one_of(opcode, "LDTM"))


def local_accesses(code: Code) -> int:
    """Spills, and also variables that LLVM left in memory, which ptxas does not count as spills."""
    return sum(instruction.kind in LOCAL for instruction in code)
