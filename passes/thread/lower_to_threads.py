"""Rewrite each function as the code of one thread, in scf, arith, LLVM and NVVM ops.

Requires: layouts, allocated memory, and barriers in place of channels.
Ensures:  the module holds one gpu.module, and a `plan` attribute that says how to launch its kernels.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from mlir import ir
from mlir.dialects import llvm, nvvm

from attnc.dialects import pipe, tile, warp
from attnc.dialects.attributes import get_attribute, set_attribute
from attnc.dialects.control import only_if
from attnc.dialects.creation import create, inside
from attnc.dialects.layout import SWIZZLE_PERIOD, WARP_LANES
from attnc.dialects.traversal import blocks_of, ops_in, walk
from attnc.dialects.types import i32
from attnc.dialects.values import Val, constant

from ..analysis.cluster_splits import CLUSTER_SIZES, cluster_sizes
from ..analysis.registers import budget_groups, launch_registers, launched_warps
from ..registry import Kernel, channels_of, find, register_pass, roles_of
from . import cluster_memory
from .blocks import lower_block
from .parameters import SHARED_SPACE, Parameters, Workspace, pointer_type
from .prefetch import prefetch_indices
from .slots import barrier_pointer, shared_pointer, tensor_pointer
from .synchronization import cta_group
from .thread import Cta, Thread

PLAN_ATTRIBUTE = "attn.plan"
SHARED_SYMBOL = "shared_memory"


@register_pass("lower-to-threads")
def lower_to_threads(kernel: Kernel) -> None:
    originals = ops_in(kernel.module.body)
    workspace = Workspace([array for array in kernel.find(tile.Scratch) if not array.in_cluster])
    chip = kernel.target.get("llvm_chip") or kernel.target.name
    target = ir.Attribute.parse(f'#nvvm.target<O = 3, chip = "{chip}", features = "+ptx88">')
    with inside(kernel.module.body):
        module = create("gpu.module", attributes={"sym_name": "kernels", "targets": [target]}, regions=1)
    with inside(module.regions[0].blocks.append()):
        llvm.GlobalOp(
            ir.Type.parse("!llvm.array<0 x i8>"),
            SHARED_SYMBOL,
            ir.Attribute.parse("#llvm.linkage<external>"),
            addr_space=SHARED_SPACE,
            alignment=SWIZZLE_PERIOD,
        )
        launches = [
            launch
            for function in kernel.functions
            for launch in _for_each_cluster_size(function, _lower_function(kernel, function, workspace))
        ]
    plan = {"workspace_bytes": workspace.size, "launches": launches}
    set_attribute(kernel.module.operation, PLAN_ATTRIBUTE, plan)
    for op in originals:
        op.erase()


def _lower_function(kernel: Kernel, function: ir.Operation, workspace: Workspace) -> dict[str, Any]:
    roles, name = roles_of(function), get_attribute(function, "sym_name")
    warps = launched_warps(roles)
    attributes = {
        "sym_name": name,
        "gpu.kernel": ir.UnitAttr.get(),
        "nvvm.kernel": ir.UnitAttr.get(),
        "nvvm.reqntid": ir.DenseI32ArrayAttr.get([warps * WARP_LANES, 1, 1]),
        # With none given, ptxas spills to fit more CTAs.
        "nvvm.minctasm": ir.IntegerAttr.get(i32(), get_attribute(function, "ctas_per_sm", 1)),
    }
    if ctas := get_attribute(function, "cluster"):
        attributes["nvvm.cluster_dim"] = ir.DenseI32ArrayAttr.get([ctas, 1, 1])
    with function.location:
        lowered = create("llvm.func", attributes=attributes, regions=1)
        entry = lowered.regions[0].blocks.append()
        parameters = Parameters(entry, workspace)
        with inside(entry):
            _emit_body(kernel, function, roles, parameters)
    _hoist_variables(lowered)
    signature = ", ".join(str(argument.type) for argument in entry.arguments)
    set_attribute(lowered, "function_type", ir.Type.parse(f"!llvm.func<void ({signature})>"))
    set_attribute(lowered, "arg_attrs", parameters.argument_attributes())
    return {
        "function": name,
        "grid": [*map(workspace.resolve, get_attribute(function, "grid", ["1"])), "1", "1"][:3],
        "threads": warps * WARP_LANES,
        "shared_bytes": get_attribute(function, "smem_bytes", 0),
        "tmem_columns": get_attribute(function, "tmem_columns", 0),
        "cluster": get_attribute(function, "cluster", 1),
        "overlaps": _overlaps(kernel, function),
        "parameters": parameters.described,
        "roles": {role.name: [role.first_warp, role.first_warp + role.warps] for role in roles},
    }


def _for_each_cluster_size(function: ir.Operation, launch: dict[str, Any]) -> list[dict[str, Any]]:
    """Where a call chooses the size, each has a launch, and the others' grids are empty."""
    sizes, (clusters, *rest) = get_attribute(function, CLUSTER_SIZES), launch["grid"]
    if sizes is None:
        return [launch]
    grids = {
        size: f"{clusters} * {size} if {sizes['chosen']} == {size} else 0"
        for size in cluster_sizes(sizes["most"])
    }
    return [{**launch, "cluster": size, "grid": [grid, *rest]} for size, grid in grids.items()]


def _hoist_variables(function: ir.Operation) -> None:
    """LLVM keeps a variable in a register only if the entry block allocates it."""
    first = ops_in(blocks_of(function)[0])[0]
    for variable in (op for op in walk(function) if op.name == "llvm.alloca"):
        variable.operands[0].owner.move_before(first)
        variable.move_before(first)


def _emit_body(
    kernel: Kernel, function: ir.Operation, roles: list[pipe.Role], parameters: Parameters
) -> None:
    thread_id = warp.special_register("tid.x")
    # Through a shuffle, ptxas can tell that the warp's number is uniform, and keeps it in a uniform register.
    own_warp = warp.from_lane(thread_id // WARP_LANES, 0)
    smem = Val(llvm.ptrtoint(i32(), llvm.mlir_addressof(pointer_type(SHARED_SPACE), SHARED_SYMBOL)))
    ctas = get_attribute(function, "cluster", 1)
    sizes = get_attribute(function, CLUSTER_SIZES)
    arrays = {array.array: array for array in kernel.find(tile.Scratch) if array.in_cluster and sizes}
    lane = thread_id % WARP_LANES
    cta = Cta(parameters, channels_of(function), kernel.target, ctas, smem, None, own_warp, lane, arrays)
    cta.is_token_invariant = kernel.problem.get("batch_invariant") == "tokens"
    if kernel.schedule.get("prefetch_indices") and cta.channels:
        prefetch_indices(kernel, cta)
    has_peers = parameters.number(sizes["chosen"], i32()) > 1 if sizes else None
    if has_peers is not None:
        with only_if(has_peers):
            cluster_memory.announce_start()
    if any(
        _overlaps(kernel, later) for later in kernel.functions[kernel.functions.index(function) + 1 :][:1]
    ):
        nvvm.griddepcontrol(nvvm.GridDepActionKind.launch_dependents)
    with only_if(thread_id.eq(0)):
        last_of_setup = constant(0).ssa.owner
        _initialize_barriers(cta, find(function, pipe.BarrierInit))

    columns = get_attribute(function, "tmem_columns")
    if columns:
        cta.tmem = _allocate_tmem(cta, columns, get_attribute(function, "tmem_address"))
    elif cta.channels:
        _sync_all(ctas)
    _dispatch(cta, roles, has_peers)
    if columns:
        _sync_tmem_users(ctas)
        with only_if(own_warp.eq(0)):
            nvvm.tcgen05_dealloc(tensor_pointer(cta, 0), constant(columns).ssa, group=cta_group(ctas))
    elif ctas > 1:
        _sync_all(ctas)  # no CTA may leave while another can still arrive at its barriers
    if _overlaps(kernel, function):  # later launches wait only for this one, so it must be the last to end
        with only_if((thread_id | warp.special_register("ctaid.x") | warp.special_register("ctaid.y")).eq(0)):
            nvvm.griddepcontrol(nvvm.GridDepActionKind.wait)
    create("llvm.return")
    with ir.InsertionPoint(last_of_setup):
        for tensor_map in parameters.tensor_maps():
            nvvm.prefetch(tensor_map, tensormap=True)


def _overlaps(kernel: Kernel, function: ir.Operation) -> bool:
    return bool(get_attribute(function, "overlaps")) and "griddepcontrol" in kernel.target.get(
        "instructions", ()
    )


def _initialize_barriers(cta: Cta, barriers: list[pipe.BarrierInit]) -> None:
    for init in barriers:
        for index in range(cta.channels[init.channel].depth):
            nvvm.mbarrier_init(
                barrier_pointer(cta, init.channel, init.side, index), constant(init.arrivals).ssa
            )
    if cta.ctas > 1:
        nvvm.fence_mbarrier_init()
    if barriers and cta.has("cp.async.bulk"):  # TMA and MMAs arrive through the async proxy
        nvvm.fence_proxy(nvvm.ProxyKind.async_shared, space=nvvm.SharedSpace.shared_cta)


def _allocate_tmem(cta: Cta, columns: int, address_offset: int) -> Val:
    address = shared_pointer(cta, address_offset)
    if cta.ctas > 1:
        # A pair's allocation writes to the peer's shared memory, so the peer must have started. The barriers
        # are all that it must see, and fence.mbarrier_init has released those.
        warp.reconverge()
        nvvm.cluster_arrive_relaxed(aligned=True)
        nvvm.cluster_wait(aligned=True)
    with only_if(cta.warp.eq(0)):
        nvvm.tcgen05_alloc(address, constant(columns).ssa, group=cta_group(cta.ctas))
        nvvm.tcgen05_relinquish_alloc_permit(group=cta_group(cta.ctas))
    _sync_tmem_users(ctas=1)
    return warp.from_lane(Val(llvm.load(i32(), address)), 0)


def _sync_all(ctas: int) -> None:
    warp.reconverge()
    if ctas > 1:
        nvvm.cluster_arrive(aligned=True)
        nvvm.cluster_wait(aligned=True)
    else:
        nvvm.barrier0()


def _sync_tmem_users(ctas: int) -> None:
    nvvm.tcgen05_fence(nvvm.Tcgen05FenceKind.BEFORE_THREAD_SYNC)
    _sync_all(ctas)
    nvvm.tcgen05_fence(nvvm.Tcgen05FenceKind.AFTER_THREAD_SYNC)


def _dispatch(cta: Cta, roles: list[pipe.Role], has_peers: Val | None) -> None:
    """ptxas honours setmaxnreg only where each budget has its own branch of one if-else chain."""

    def run_role(role: pipe.Role) -> None:
        with nullcontext() if has_peers is None else cluster_memory.barriers_around(cta, role, has_peers):
            lower_block(Thread(cta, role), role.body)

    def run_group(group: list[pipe.Role], end: int) -> None:
        if budget := group[0].registers:
            actions = nvvm.SetMaxRegisterAction
            nvvm.setmaxregister(
                budget, actions.increase if budget >= launch_registers(roles) else actions.decrease
            )
        branches: list[tuple[int, Callable[[], None]]] = [
            (role.first_warp + role.warps, partial(run_role, role)) for role in group
        ]
        if has_peers is not None and branches[-1][0] < end:
            branches.append((end, partial(cluster_memory.pass_barriers, has_peers)))
        _chain(cta, branches)

    _chain(cta, [(end, partial(run_group, group, end)) for group, end in budget_groups(roles)])


def _chain(cta: Cta, branches: list[tuple[int, Callable[[], None]]]) -> None:
    """Run the first branch whose end is past this warp."""
    if branches:
        (end, first), *rest = branches
        choice = create("scf.if", [cta.warp < end], regions=2)
        for region, emit in zip(choice.regions, (first, lambda: _chain(cta, rest)), strict=True):
            with inside(region.blocks.append()):
                emit()
                create("scf.yield")
