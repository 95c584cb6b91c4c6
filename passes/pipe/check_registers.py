"""Refuse register budgets that cannot work, before ptxas spills or gives up.

Requires: layouts.
Rejects:  roles of one warpgroup with different budgets; budgets that the SM does not have; and a role whose
          tiles alone fill its budget. Only tiles that must be whole in registers are counted.
"""

from __future__ import annotations

from mlir import ir

from attnc.dialects import pipe
from attnc.dialects.creation import step_of
from attnc.dialects.diagnostics import error_at
from attnc.dialects.layout import WARP_LANES, WARPGROUP_WARPS, WORD_BYTES, extent, round_up
from attnc.dialects.traversal import definer, walk
from attnc.dialects.types import element_bytes, is_tile, layout_of, shape_of

from ..analysis.registers import (
    MOST_REGISTERS,
    REGISTER_UNIT,
    budget_groups,
    launch_registers,
    launched_warps,
)
from ..analysis.steps import streaming_loops
from ..registry import Kernel, register_pass, roles_of

SPARE_REGISTERS = 16  # the fewest that addresses, counters and temporaries get by on


@register_pass("check-registers")
def check_registers(kernel: Kernel) -> None:
    for function in kernel.functions:
        if roles := roles_of(function):
            _check_budgets(roles)
            for role in roles:
                _check_tiles(role, role.registers or launch_registers(roles))


def _check_budgets(roles: list[pipe.Role]) -> None:
    groups, warps, have = budget_groups(roles), launched_warps(roles), launch_registers(roles)
    for (first, *_), _ in groups:
        if first.first_warp % WARPGROUP_WARPS:
            raise error_at(
                first.op,
                f"{first.name} shares a warpgroup with a role that has another register budget",
                "help: give them the same budget",
            )
    want = sum((first.registers or have) * (end - first.first_warp) for (first, *_), end in groups)
    if want > have * warps:
        raise error_at(
            roles[0].op,
            f"the roles need {want * WARP_LANES} registers; "
            f"{warps} warps are launched with {have * warps * WARP_LANES}",
            "budgets: " + ", ".join(f"{role.name} ({role.warps} warps x {role.registers})" for role in roles),
            f"help: make the warpgroups' budgets average {have} or less",
        )


def _registers(value: ir.Value) -> int:
    if not is_tile(value.type) or 1 in shape_of(value.type):
        return 0
    return extent(layout_of(value.type).registers) * element_bytes(value.type) // WORD_BYTES


def _arrives_whole(op: ir.Operation) -> bool:
    if mma := pipe.Wgmma.match(op) or pipe.MmaSync.match(op):
        return mma.accumulator is None
    read = pipe.Read.match(op)
    return read is not None and not read.streamed


def _check_tiles(role: pipe.Role, budget: int) -> None:
    for loop in streaming_loops(role.op):
        fresh = [op.results[0] for op in walk(loop.op) if _arrives_whole(op)]
        live = [value for value in (*loop.yielded, *sorted(fresh, key=_registers)[-1:]) if _registers(value)]
        need = sum(map(_registers, live)) + SPARE_REGISTERS
        if need > budget:
            raise error_at(
                loop.op,
                f"{role.name} needs at least {need} registers a thread; it has {budget}",
                "live together: " + ", ".join(f"{_name(value)} ({_registers(value)})" for value in live),
                f"help: free {need - budget} with fewer key_rows, more column_tiles or more warps"
                + (f", or give it {round_up(need, REGISTER_UNIT)}" if need <= MOST_REGISTERS else ""),
            )


def _name(value: ir.Value) -> str:
    op = definer(value)
    if op is not None and pipe.WgmmaResult.match(op):
        return _name(op.operands[0])
    return (step_of(op) if op is not None else None) or "a carried tile"
