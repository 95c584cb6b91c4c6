"""Give a warpgroup whose rows are all past the sequence's end a path with no mathematics.

It still waits, releases and takes its turns, so the other warps see no difference. They have the tensor cores
to themselves, so a tile with few rows in use ends sooner.

Requires: barriers in place of channels.
Ensures:  no tile.rows_in_use is left. Where a role's warpgroups each have rows of their own, and it sends
          nothing to other roles, the rest of that op's block is under an scf.if. The other side has only its
          barriers, and the scalars and control flow that they need.
"""

from __future__ import annotations

from mlir import ir

from attnc.dialects import pipe, tile, warp
from attnc.dialects.control import unlikely
from attnc.dialects.creation import before, create, in_step, inside
from attnc.dialects.layout import WARP_LANES, WARPGROUP_WARPS
from attnc.dialects.traversal import blocks_of, inputs, ops_in, walk
from attnc.dialects.types import element_of, is_tile, shape_of
from attnc.dialects.values import Val

from ..registry import Kernel, find, register_pass
from ..rewrite import TERMINATORS, ValueMap, clone, erase_dead_code, replace

WARPGROUP_ROWS = 64
# llvm.store keeps the counts of slots.
_NEEDED = (pipe.BarrierWait.op_name, pipe.BarrierArrive.op_name, pipe.Turn.op_name, "llvm.store")


@register_pass("idle-warpgroups")
def idle_warpgroups(kernel: Kernel) -> None:
    for role in kernel.roles:
        for marker in find(role.op, tile.RowsInUse):
            if _may_idle(role):
                _branch(role, marker)
            marker.op.erase()
            erase_dead_code(role.op)


def _may_idle(role: pipe.Role) -> bool:
    warpgroups, mmas = role.warps // WARPGROUP_WARPS, find(role.op, pipe.Wgmma)
    has_own_rows = all(
        not mma.swapped and shape_of(mma.value.type)[0] == warpgroups * WARPGROUP_ROWS for mma in mmas
    )
    sends = any(arrive.side == "full" for arrive in find(role.op, pipe.BarrierArrive))
    return warpgroups > 1 and bool(mmas) and has_own_rows and not (sends or find(role.op, tile.AwaitCluster))


def _branch(role: pipe.Role, marker: tile.RowsInUse) -> None:
    *ops, end = ops_in(marker.op.block)
    rest = ops[ops.index(marker.op) + 1 :]
    leaving = [value for value in end.operands if any(value in op.results for op in rest)]
    with before(end), in_step(None):
        own_warp = warp.from_lane(warp.special_register("tid.x") // WARP_LANES, 0) - role.first_warp
        is_idle = own_warp // WARPGROUP_WARPS * WARPGROUP_ROWS >= Val(marker.count)
        branch = create("scf.if", [unlikely(is_idle)], [value.type for value in leaving], regions=2)
    for old, new in zip(leaving, branch.results, strict=True):
        end.replace_uses_of_with(old, new)
    idle, busy = (region.blocks.append() for region in branch.regions)
    copies: ValueMap = {}
    with inside(idle):
        for op in rest:
            clone(op, copies)
        create("scf.yield", [copies[value] for value in leaving])
    with inside(busy):
        last = create("scf.yield", leaving)
    for op in rest:
        op.move_before(last)
    _keep_barriers(idle)


def _keep_barriers(block: ir.Block) -> None:
    """What is made of tiles becomes poison, which only loops still carry, and LLVM removes."""
    for op in ops_in(block):
        if op.name in TERMINATORS:
            continue
        if any(inner.name in _NEEDED for inner in walk(op)):
            for inner_block in blocks_of(op):
                _keep_barriers(inner_block)
        elif pipe.WgmmaWait.match(op) or any(
            is_tile(x.type) for inner in walk(op) for x in (*inputs(inner), *inner.results)
        ):
            with before(op):
                replace(op, [_poison(value.type) for value in op.results])


def _poison(type_: ir.Type) -> Val:
    scalar = Val(create("ub.poison", results=[element_of(type_)]).result)
    return tile.Broadcast.emit(type_, scalar) if is_tile(type_) else scalar
