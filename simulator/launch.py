"""Launch a PTX entry on the CPU."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from tqdm import tqdm

from .errors import InvalidLaunch, RegisterBudget, Unsupported
from .lanes import WARP_SIZE, Array
from .machine import Cluster, Dim3, Grid
from .memory import Memory
from .operands import immediate
from .program import Program, load_program
from .ptx import type_bits
from .scheduler import Policy, Scheduler
from .trace import Trace
from .traffic import Traffic

OMISSIONS = {
    "tcgen05_fence": "tcgen05.fence::before_thread_sync and ::after_thread_sync",
    "tcgen05_wait_ld": "tcgen05.wait::ld",
    "wgmma_fence": "wgmma.fence after registers are computed",
    "phase_order": "a wait between one phase of an mbarrier and the next",
    "producer_tail": "a wait for each asynchronous arrival before the CTA exits",
    "peer_start": "a cluster barrier before the first instruction that needs another CTA",
}
_MAX_THREADS = 1024
_MAX_SHARED_BYTES = 232_448
_LESS_SHARED_BYTES = {"sm_120": 101_376, "sm_121": 101_376}
_MAX_CLUSTER = 16
_MAX_GRID = (2**31 - 1, 65535, 65535)
_REGISTERS_PER_SM = 65536
_MAX_REGISTERS = 256
_QUIET_SECONDS = 2


@dataclass(frozen=True)
class Result:
    # Empty unless the launch asked for it.
    trace: Trace
    # The tensor-core, TMA and descriptor forms that ran; see docs/verification.md.
    forms: frozenset[str]
    # Instructions executed, counted once for each warp.
    instructions: int
    _traffic: Traffic | None = field(default=None, repr=False, compare=False)


def launch(
    ptx: str,
    entry: str,
    *,
    grid: Dim3,
    block: Dim3,
    params: Sequence[bytes],
    memory: Memory,
    shared_bytes: int = 0,
    cluster: Dim3 = (1, 1, 1),
    seed: int = 0,
    roles: Mapping[str, range] | None = None,
    trace: bool = False,
    progress: bool = False,
    policy: Policy | None = None,
    registers: int | None = None,
    omissions: Collection[str] = (),
    overlaps: Result | None = None,
) -> Result:
    """Run `entry` to completion, or raise a `SimulationError` at the first fault.

    grid, block, cluster: sizes as for `cuLaunchKernelEx`; the grid counts CTAs.
    params: the bytes of each kernel parameter.
    shared_bytes: dynamic shared memory.
    seed: chooses the order of clusters, of warps and of completions.
    roles: names for ranges of warps, used in messages and in the trace.
    progress: show a bar on a run that takes more than a moment.
    policy: when operations complete. "random"; "early"; or "late", only once no warp can run without them.
        The default is "late" with a trace, which then shows all the overlap that the kernel allows.
    registers: per thread at launch, as ptxas reports. The default is `.maxnreg`, or else the most that fit.
    omissions: keys of `OMISSIONS`, for foreign code that leaves out something the ISA asks for.
    overlaps: the previous launch's result, if this one may start before that ends (a dependent launch).
    """
    program = load_program(ptx, entry)
    policy = policy or ("late" if trace else "random")
    if policy not in ("random", "late", "early"):
        raise InvalidLaunch(f"policy is 'random', 'late' or 'early', not {policy!r}")
    if unknown := set(omissions) - set(OMISSIONS):
        raise InvalidLaunch(f"unknown omissions {sorted(unknown)}; choose from {sorted(OMISSIONS)}")
    if cluster == (1, 1, 1):
        cluster = _dim3(program.entry.directives.get("reqnctapercluster", ()))
    _check_shape(program, grid, block, cluster, shared_bytes)
    memory = memory.copy()
    registers = registers or program.entry.directives.get("maxnreg", (0,))[0]
    state = Grid(
        image=program.image,
        size=grid,
        block=block,
        cluster=cluster,
        parameters=_pack_parameters(program, params),
        memory=memory,
        dynamic_shared_bytes=shared_bytes,
        registers=_registers_at_launch(program, block, registers),
        registers_known=bool(registers),
        roles={warp: name for name, warps in (roles or {}).items() for warp in warps},
        omissions=frozenset(omissions),
        trace=Trace() if trace else None,
        variable_addresses=_map_variables(program, memory),
        traffic=Traffic(entry, overlaps._traffic if overlaps else None),
    )
    chance = random.Random(seed)
    counts = [range(size // each) for size, each in zip(grid, cluster, strict=True)]
    indices = [(x, y, z) for z, y, x in itertools.product(*reversed(counts))]
    if seed:
        chance.shuffle(indices)
    bar = tqdm(
        desc=f"simulating {entry}",
        total=len(indices),
        unit="cluster",
        delay=_QUIET_SECONDS,
        miniters=0,
        leave=False,
        disable=not progress,
    )

    def heartbeat() -> None:
        # A persistent kernel has few clusters, and spends long in each.
        bar.set_postfix_str(f"{state.instructions:,} instructions", refresh=False)
        bar.update(0)

    # GPU arithmetic never traps.
    with bar, np.errstate(all="ignore"):
        for index in indices:
            Scheduler(program, Cluster(state, index), chance, policy).run(heartbeat)
            bar.update()
    state.traffic.check_ended_last()
    return Result(state.trace or Trace(), frozenset(state.forms), state.instructions, state.traffic)


def _dim3(sizes: Sequence[int]) -> Dim3:
    x, y, z = (*sizes, 1, 1, 1)[:3]
    return x, y, z


def _check_shape(program: Program, grid: Dim3, block: Dim3, cluster: Dim3, shared_bytes: int) -> None:
    directives, threads = program.entry.directives, math.prod(block)
    for name, sizes in (("grid", grid), ("block", block), ("cluster", cluster)):
        if len(sizes) != 3 or min(sizes) < 1:
            raise InvalidLaunch(f"{name} must be three positive sizes, not {sizes}")
    if any(size > most for size, most in zip(grid, _MAX_GRID, strict=True)):
        raise InvalidLaunch(f"grid {grid} exceeds {_MAX_GRID}")
    most_threads = min(_MAX_THREADS, math.prod(directives.get("maxntid", (_MAX_THREADS,))))
    if threads > most_threads:
        raise InvalidLaunch(f"block {block} has {threads} threads; this entry allows {most_threads}")
    for directive, name, sizes in (("reqntid", "block", block), ("reqnctapercluster", "cluster", cluster)):
        if directive in directives and _dim3(directives[directive]) != tuple(sizes):
            raise InvalidLaunch(f"{name} is {sizes}, but the entry requires {_dim3(directives[directive])}")
    if math.prod(cluster) > _MAX_CLUSTER or any(
        size % each for size, each in zip(grid, cluster, strict=True)
    ):
        raise InvalidLaunch(f"cluster {cluster} must divide grid {grid} and have at most {_MAX_CLUSTER} CTAs")
    total = program.layout.static_shared_bytes + shared_bytes
    limit = _LESS_SHARED_BYTES.get(program.entry.target.rstrip("af"), _MAX_SHARED_BYTES)
    if shared_bytes < 0 or total > limit:
        raise InvalidLaunch(f"the CTA asks for {total} bytes of shared memory; the limit is {limit}")


def _registers_at_launch(program: Program, block: Dim3, stated: int) -> int:
    threads = -(-math.prod(block) // WARP_SIZE) * WARP_SIZE
    if not stated:
        resident = program.entry.directives.get("minnctapersm", (1,))[0]
        return min(_MAX_REGISTERS, _REGISTERS_PER_SM // (threads * resident) // 8 * 8)
    allotted = -(-stated // 8) * 8
    if allotted * threads > _REGISTERS_PER_SM:
        raise RegisterBudget(f"{threads} threads of {allotted} registers exceed the SM's {_REGISTERS_PER_SM}")
    return allotted


def _pack_parameters(program: Program, params: Sequence[bytes]) -> Array:
    declared = program.entry.parameters
    if len(params) != len(declared):
        raise InvalidLaunch(f"'{program.entry.name}' takes {len(declared)} parameters, not {len(params)}")
    packed = np.zeros(program.layout.parameter_bytes, np.uint8)
    for position, (parameter, value) in enumerate(zip(declared, params, strict=True)):
        if len(value) != parameter.nbytes:
            raise InvalidLaunch(f"parameter {position} has {parameter.nbytes} bytes, not {len(value)}")
        packed[program.layout.offsets[parameter.name] :][: len(value)] = np.frombuffer(value, np.uint8)
    return packed


def _map_variables(program: Program, memory: Memory) -> dict[str, int]:
    addresses = {}
    for variable in program.entry.variables:
        if variable.space not in ("global", "const"):
            continue
        storage = np.zeros(variable.nbytes + variable.alignment, np.uint8)
        data = storage[-storage.ctypes.data % variable.alignment :][: variable.nbytes]
        words = data.view(f"u{type_bits(variable.element_type) // 8}")
        for position, text in enumerate(variable.values):
            value = immediate(text, variable.element_type)
            if value is None:
                raise Unsupported(f"the initializer '{text}' of '{variable.name}' is not a number")
            words[position] = value % (1 << 8 * words.itemsize)
        data.flags.writeable = variable.space == "global"
        addresses[variable.name] = memory.add(data, variable.name)
    return addresses
