"""How an SM's registers are shared among a function's warps."""

from __future__ import annotations

from itertools import groupby

from attnc.dialects import pipe
from attnc.dialects.attributes import get_attribute
from attnc.dialects.layout import WARP_LANES, WARPGROUP_WARPS, round_up

SM_REGISTERS = 65_536
REGISTER_UNIT = 8
MOST_REGISTERS = 255


def launched_warps(roles: list[pipe.Role]) -> int:
    """setmaxnreg is executed by whole warpgroups, so budgets may add idle warps."""
    warps: int = max(role.first_warp + role.warps for role in roles)
    return round_up(warps, WARPGROUP_WARPS) if any(role.registers for role in roles) else warps


def launch_registers(roles: list[pipe.Role]) -> int:
    """Each quarter of an SM has its own registers, and takes every fourth warp."""
    warps: int = launched_warps(roles) * get_attribute(roles[0].op.parent, "ctas_per_sm", 1)
    threads = round_up(warps, WARPGROUP_WARPS) * WARP_LANES
    return min(SM_REGISTERS // threads // REGISTER_UNIT * REGISTER_UNIT, MOST_REGISTERS)


def budget_groups(roles: list[pipe.Role]) -> list[tuple[list[pipe.Role], int]]:
    """Return each run of roles that have one budget, with the warp at which the next run starts."""
    groups = [list(group) for _, group in groupby(roles, key=lambda role: role.registers)]
    ends = [*(group[0].first_warp for group in groups[1:]), launched_warps(roles)]
    return list(zip(groups, ends, strict=True))
