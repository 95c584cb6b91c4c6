"""PTX to a cubin, with NVIDIA's assembler."""

from __future__ import annotations

import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from cuda import pathfinder

from attnc.errors import CompileError

from .cache_files import remembered
from .compiled import without_lines


@dataclass(frozen=True)
class Assembled:
    cubin: bytes
    registers: dict[str, int]  # by function
    spills: dict[str, int]  # bytes, by function
    warnings: tuple[str, ...]

    @property
    def spill_bytes(self) -> int:
        return sum(self.spills.values())


def find_tool(name: str, package: str) -> str:
    # Older releases of cuda-pathfinder find only libraries.
    in_packages = getattr(pathfinder, "find_nvidia_binary_utility", shutil.which)
    path: str | None = in_packages(name) or shutil.which(name)
    if path is None:
        raise CompileError(f"{name} was not found; install it with `pip install {package}`")
    return path


def with_safe_negations(ptx: str) -> str:
    """ptxas 13.0 to 13.3 join two integer minima or maxima into a VIMNMX3, and lose an operand's negation.

    They keep a complement and an increment. It is done with any version, as a driver may compile the PTX too.
    """
    extremes = re.findall(r"\b(?:min|max)\.[su]32\s+%r\d+, (\S+), (\S+);", ptx)
    operands = {operand for pair in extremes for operand in pair}
    return re.sub(
        r"\bneg\.s32\s+(%r\d+), (%r\d+);",
        lambda neg: neg.expand(r"not.b32 \1, \2;\n\tadd.s32 \1, \1, 1;") if neg[1] in operands else neg[0],
        ptx,
    )


def _run(tool: str, code: str, target: str) -> bytes:
    """Return the log, a zero byte, and the cubin."""
    with tempfile.TemporaryDirectory(prefix="attnc-") as folder:
        Path(folder, "kernel.ptx").write_text(code)
        command = [tool, f"-arch={target}", "-v", "kernel.ptx", "-o", "kernel.cubin"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        log = done.stdout + done.stderr
        if done.returncode:
            raise _explain(log)
        return log.encode() + b"\0" + Path(folder, "kernel.cubin").read_bytes()


@cache
def _version(tool: str) -> str:
    return subprocess.run([tool, "--version"], capture_output=True, text=True, check=False).stdout


def assemble(ptx: str, target: str) -> Assembled:
    tool, code = find_tool("ptxas", "nvidia-cuda-nvcc"), without_lines(ptx)
    output = remembered("ptxas", _version(tool) + target, code.encode(), lambda: _run(tool, code, target))
    text, _, cubin = output.partition(b"\0")
    log = text.decode()
    used = re.findall(r"Compiling entry function '(\w+)'.*?Used (\d+) registers", log, re.DOTALL)
    spills = re.findall(r"Function properties for (\S+)\s.*?(\d+) bytes spill stores", log, re.DOTALL)
    warnings = tuple(
        line.split(":", 1)[-1].strip() for line in log.splitlines() if re.search("warning|Performance", line)
    )
    registers, spilled = ({name: int(count) for name, count in each} for each in (used, spills))
    return Assembled(cubin, registers, spilled, warnings)


def _explain(log: str) -> CompileError:
    if re.search("[Rr]egister allocation failed|[Ii]nsufficient registers", log):
        return CompileError(
            "a role's tiles do not fit in its registers\n"
            "  help: raise its budget, or use smaller tiles or more warps"
        )
    reason = next((line for line in log.splitlines() if re.search("error|fatal", line)), "it gave no reason")
    return CompileError(
        f"ptxas refused the kernel: {reason.strip()}\n"
        "  help: use ptxas 13.0 or later, or report this as a bug"
    )
