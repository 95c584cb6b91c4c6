"""The state of a running cluster: its CTAs, their warps, and the operations in flight."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from . import undefined
from .barriers import MBarrier, PairStep, Rendezvous
from .collectors import Collectors
from .errors import IllegalInstruction, Misaligned, OutOfBounds, Place, Race, Uninitialized
from .fences import Fences
from .image import Image
from .lanes import WARP_SIZE, Array, Lanes, lanes_of
from .memory import Memory
from .operations import Operation, Stream, Wait
from .ordering import DONE, REACHED, Access, Agents
from .shared_memory import OFFSET_MASK, RANK_SHIFT, SHARED_BASE, SharedMemory
from .tensor_memory import TensorMemory
from .trace import Trace
from .traffic import Traffic
from .warpgroup import Warpgroup, WgmmaRegisters

Dim3 = tuple[int, int, int]
RowIndex = Array | slice | int
STAY_FOR_PEERS = "end with a cluster barrier that is not .relaxed, or have that CTA wait for a later arrival"
_STREAMS_PER_WARP = 6
_SPARE_AGENTS_PER_CTA = 320


@dataclass
class Grid:
    """What all the clusters of a launch share."""

    image: Image
    size: Dim3
    block: Dim3
    cluster: Dim3
    parameters: Array
    memory: Memory
    dynamic_shared_bytes: int
    registers: int
    registers_known: bool
    roles: Mapping[int, str]
    omissions: frozenset[str]
    trace: Trace | None
    variable_addresses: dict[str, int]
    traffic: Traffic
    forms: set[str] = field(default_factory=set)
    instructions: int = 0


class Cluster:
    def __init__(self, grid: Grid, index: Dim3) -> None:
        self.grid = grid
        self.index = index
        size = math.prod(grid.cluster)
        warps = -(-math.prod(grid.block) // WARP_SIZE)
        self.agents = Agents(size * (warps * _STREAMS_PER_WARP + _SPARE_AGENTS_PER_CTA))
        self.overlapped_launch = self.agents.new("execute griddepcontrol.wait")
        self.in_flight: list[Operation] = []
        self.rendezvous: Rendezvous | None = None
        # By the pair's number, the instruction, and how many of those came before.
        self.pair_steps: dict[tuple[int, str, int], PairStep] = {}
        # Loop iterations since anything happened that another warp could see.
        self.idle_iterations = 0
        self.ctas = [Cta(self, rank, warps) for rank in range(size)]
        self.warps = [warp for cta in self.ctas for warp in cta.warps]

    def issue(
        self, kind: str, place: Place, finish: Callable[[], None] | None, stream: Stream | None = None
    ) -> Operation:
        operation = Operation(kind, place, finish, stream)
        self.in_flight.append(operation)
        if stream:
            stream.queue.append(operation)
        return operation

    def settle(self) -> None:
        """Open the cluster barrier if every running warp has arrived."""
        meeting = self.rendezvous
        if meeting and all(warp.agent.index in meeting.arrived for warp in self.warps if warp.live):
            meeting.complete, self.rendezvous = True, None


class Cta:
    def __init__(self, cluster: Cluster, rank: int, warps: int) -> None:
        grid = cluster.grid
        self.cluster = cluster
        self.rank = rank
        width, height, _ = grid.cluster
        self.index_in_cluster: Dim3 = (rank % width, rank // width % height, rank // (width * height))
        x, y, z = (
            outer * size + inner
            for outer, size, inner in zip(cluster.index, grid.cluster, self.index_in_cluster, strict=True)
        )
        self.index: Dim3 = (x, y, z)
        self.shared = SharedMemory(grid.image.layout.static_shared_bytes + grid.dynamic_shared_bytes)
        self.named_barriers: dict[int, Rendezvous] = {}
        self.warpgroups: dict[int, Warpgroup] = {}
        # Per thread of one warp, the registers that `setmaxnreg.dec` has given back.
        self.spare_registers = 0
        self.collectors = Collectors()
        # How often this CTA has reached each instruction that a pair executes together.
        self.pair_steps_reached: Counter[str] = Counter()
        # The last time that each warp of another CTA relied on this one being there.
        self.visits: dict[Warp, Access] = {}
        self.running = warps
        self.warps = [Warp(self, number) for number in range(warps)]

    @property
    def tensor(self) -> TensorMemory:
        # Python 3.11's cached_property takes a lock, which a forked child might inherit held.
        if "tensor" not in vars(self):
            vars(self)["tensor"] = TensorMemory()
        return vars(self)["tensor"]

    def settle(self, barrier: int) -> None:
        """Open a named barrier if enough warps have arrived. A warp always counts as 32 threads."""
        meeting = self.named_barriers[barrier]
        if len(meeting.arrived) * WARP_SIZE >= (meeting.threads or self.running * WARP_SIZE):
            meeting.complete = True
            del self.named_barriers[barrier]


@dataclass(eq=False)
class Path:
    """Lanes of a warp that are at the same instruction."""

    pc: int
    lanes: Lanes
    wait: Wait | None = None
    # Set while the lanes stand at a `.sync` instruction that other lanes have yet to reach.
    parked: bool = False


class Warp:
    def __init__(self, cta: Cta, number: int) -> None:
        self.cta = cta
        self.cluster = cta.cluster
        self.grid = grid = cta.cluster.grid
        self.number = number
        self.role = grid.roles.get(number)
        self.live = (1 << min(WARP_SIZE, math.prod(grid.block) - number * WARP_SIZE)) - 1
        self.paths = [Path(0, lanes_of(self.live))]
        self.statement = grid.image.statements[0]

        # One row of 32 lanes for each 32 bits of register; see `Rows`.
        self.rows: Array = grid.image.initial_rows.copy()
        self.views = (self.rows, self.rows.view(np.int32), self.rows.view(np.float32))
        self.marks: Array | None = None
        self.local = np.full((WARP_SIZE, grid.image.layout.local_bytes), 0xFF, np.uint8)
        self.local_marks = np.full(self.local.shape, undefined.NEVER_WRITTEN, undefined.MARK)
        self.wgmma = WgmmaRegisters(len(self.rows)) if grid.image.uses_wgmma else None
        self.registers = grid.registers
        self.registers_known = grid.registers_known

        self.agent = self.cluster.agents.new("order the two warps with a barrier")
        self.clock = self.cluster.agents.clock()
        self.fences = Fences(self.clock)
        self.tick = 0
        self.advance_clock()
        # What this warp's tcgen05 instructions are ordered after.
        fenced = "tcgen05_fence" not in grid.omissions
        self.tensor_clock: Array = np.zeros_like(self.clock[DONE]) if fenced else self.clock[DONE]
        self.streams: dict[tuple[str, int], Stream] = {}
        self.failed_test: tuple[int, ...] | None = None
        self.cluster_rendezvous: Rendezvous | None = None
        self._started_peers: set[Cta] = set()

    def place(self) -> Place:
        return Place(self.role, self.cta.index, self.number, self.statement)

    def access(self) -> Access:
        return Access(self.agent, self.tick, self.place())

    def advance_clock(self) -> None:
        """Start a new tick, so that later accesses are not covered by what was just released."""
        self.tick += 1
        self.clock[DONE, self.agent.index] = self.clock[REACHED, self.agent.index] = self.tick
        self.cluster.idle_iterations = 0

    def release(self) -> Array:
        """A copy of the clock, for an operation that signals later."""
        clock = self.clock.copy()
        self.advance_clock()
        return clock

    def stream(self, kind: str, remedy: str, lane: int = 0) -> Stream:
        stream = self.streams.get((kind, lane))
        if stream is None:
            stream = self.streams[kind, lane] = Stream(self.cluster.agents.new(remedy))
        return stream

    def write(self, rows: RowIndex, lanes: Lanes, values: Array | int, marks: Array | None = None) -> None:
        """Set registers. The last axis of `values` and `marks` runs over `lanes`."""
        where: RowIndex | tuple[RowIndex, Array | slice] = rows
        if not lanes.full:
            where = (rows[:, None] if isinstance(rows, np.ndarray) else rows, lanes.index)
        self.rows[where] = values
        if marks is not None and self.marks is None:
            self.marks = np.zeros(self.rows.shape, undefined.MARK)
        if self.marks is not None:
            self.marks[where] = 0 if marks is None else marks

    def marks_of(self, rows: RowIndex, lanes: Lanes) -> Array | None:
        if self.marks is None:
            return None
        marks: Array = self.marks[rows][..., lanes.index]
        return marks if np.count_nonzero(marks) else None

    def require_defined(self, marks: Array | None, use: str) -> None:
        if marks is not None:
            raise Uninitialized(
                f"uninitialized data {use}\n  {undefined.origin(marks, self.grid.image.statements)}"
            )

    def touch_global(self, starts: Array, nbytes: int, *, write: bool) -> None:
        waited = bool(self.clock[DONE, self.cluster.overlapped_launch.index])
        self.grid.traffic.record(starts, nbytes, write=write, waited=waited)

    def peer(self, rank: int) -> Cta:
        """Another CTA of the cluster, which this warp must know to have started."""
        ctas = self.cluster.ctas
        if rank >= len(ctas):
            raise OutOfBounds(f"this refers to CTA {rank} of a cluster of {len(ctas)}")
        peer = ctas[rank]
        if peer not in self._started_peers:
            heard = any(self.clock[REACHED, warp.agent.index] for warp in peer.warps)
            if not heard and "peer_start" not in self.grid.omissions:
                raise Race(
                    f"this needs CTA {rank} of the cluster, which may not have started\n"
                    "  help: execute barrier.cluster.arrive and barrier.cluster.wait first"
                )
            self._started_peers.add(peer)
        if not peer.running:
            raise Race(f"this needs CTA {rank} of the cluster, which has exited\n  help: {STAY_FOR_PEERS}")
        return peer

    def visit(self, rank: int) -> Cta:
        """A CTA whose memory this instruction uses. Another than the warp's own must outlast that."""
        if rank == self.cta.rank:
            return self.cta
        peer = self.peer(rank)
        peer.visits[self] = self.access()
        return peer

    def shared_at(self, address: int, *, remote: bool) -> tuple[Cta, int]:
        """The CTA and the offset that a shared address refers to."""
        rank = address >> RANK_SHIFT
        if rank == self.cta.rank:
            return self.cta, address & OFFSET_MASK
        if not remote:
            raise OutOfBounds(f"shared address {address:#x} is not in this CTA's shared memory")
        return self.visit(rank), address & OFFSET_MASK

    def mbarrier(self, cta: Cta, offset: int) -> MBarrier:
        barrier = cta.shared.barriers.get(offset)
        if barrier is None:
            if offset % 8:
                raise Misaligned(f"mbarrier address {offset:#x} is not a multiple of 8")
            cta.shared.check_bounds(offset, offset + 8)
            raise IllegalInstruction(
                f"no mbarrier has been initialized at shared byte {offset - SHARED_BASE}"
            )
        barrier.check_usable(self.clock)
        return barrier
