"""The launches of a backward entry."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from attnc.compiler.chain import Chain, Stage
from attnc.compiler.compiled import Compiled, Report
from attnc.compiler.ptxas import assemble
from attnc.compiler.targets import Target

from .structure import Structure

_LEAST_TMEM_COLUMNS = 32  # they are allocated in powers of two


class Launch(NamedTuple):
    name: str
    work: str
    threads: int
    registers: int
    spill_bytes: int
    smem_bytes: int


def launches_of(chain: Chain, compiled: Compiled, target: Target) -> list[Launch]:
    assembled, works = assemble(compiled.ptx, target.architecture), dict(_works(chain))
    return [
        Launch(
            name := each.function,
            works.get(name, "prepares the next launch"),
            each.threads,
            assembled.registers[name],
            assembled.spills[name],
            each.shared_bytes,
        )
        for each in compiled.plan.launches
    ]


def _works(chain: Chain) -> Iterator[tuple[str, str]]:
    yield "clear", f"clears {', '.join(fill.array for fill in chain.before)}"
    yield "round", f"rounds {', '.join(fill.array for fill in chain.after)}"
    yield "transpose_lists", "lists the queries of each block of keys"
    for stage in chain.stages:
        problem, schedule = stage.problem, stage.schedule
        arrays = dict.fromkeys([*(x.array for x in problem.outputs), *(x.array for x in problem.scatters)])
        tiles = [f"{schedule.query_rows} queries", f"{schedule.key_rows} keys"]
        held, streamed = tiles if problem.resident == "query" else tiles[::-1]
        yield stage.name, f"{held}{f' by {streamed}' * (stage.name in chain.passes)}: {', '.join(arrays)}"


def report_of(stage: Stage, launch: Launch, structure: Structure, entry: Report) -> Report:
    """An entry's own report is that of one of its launches."""
    used = max((region.end for region in structure.tmem), default=0)
    return replace(
        entry,
        registers=launch.registers,
        spill_bytes=launch.spill_bytes,
        smem_bytes=launch.smem_bytes,
        tmem_columns=used and max(_LEAST_TMEM_COLUMNS, 1 << (used - 1).bit_length()),
        roles={role.name: len(role.warps) for role in structure.roles},
        schedule=stage.schedule,
    )
