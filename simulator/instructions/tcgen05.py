"""Blackwell's tensor memory instructions: loads, stores, waits and fences."""

from __future__ import annotations

from functools import cache

import numpy as np

from .. import undefined
from ..errors import IllegalInstruction, OutOfBounds, TensorMemoryFault
from ..lanes import LANE_IDS, WARP_SIZE, Array, Lanes
from ..machine import Warp
from ..operands import Binder, Run, elements
from ..operations import Stream
from ..ordering import DONE, TENSOR, join
from ..tensor_memory import COLUMNS, LANES, lane_groups
from .registry import instruction

# For each shape, the registers of one repeat.
_SHAPES = {"32x32b": 1, "16x64b": 1, "16x128b": 2, "16x256b": 4, "16x32bx2": 1}
_MAX_REGISTERS = 128


def split_address(address: int) -> tuple[int, int]:
    """The lane and the column of a tensor memory address."""
    lane, column = address >> 16, address & 0xFFFF
    if lane >= LANES or column >= COLUMNS:
        raise OutOfBounds(f"tensor memory address {address:#x} is lane {lane}, column {column}")
    return lane, column


@cache
def _fragment_map(shape: str, registers: int, half_offset: int) -> Array:
    """For each register of each thread, its word's place in tensor memory relative to the address."""
    register, thread = np.arange(registers)[:, None], LANE_IDS
    quad, within = thread >> 2, thread & 3
    lane, column = {
        "32x32b": (thread, register),
        "16x64b": (quad + 8 * (thread & 1), (thread >> 1 & 1) + 2 * register),
        "16x128b": (quad + 8 * (register & 1), within + 4 * (register >> 1)),
        "16x256b": (quad + 8 * (register >> 1 & 1), 2 * within + (register & 1) + 8 * (register >> 2)),
        "16x32bx2": (thread & 15, register + (thread >> 4) * half_offset),
    }[shape]
    places: Array = column * LANES + lane
    return places


class _Transfer:
    """What `tcgen05.ld` and `tcgen05.st` have in common."""

    def __init__(self, binder: Binder, direction: str, reduces: bool = False) -> None:
        qualifiers = binder.qualifiers
        binder.sync_aligned()
        qualifiers.need("f32" if reduces else "b32")
        shape = qualifiers.need(*_SHAPES)
        repeats = int(qualifiers.need(*(f"x{1 << power}" for power in range(8)))[1:])
        operands = list(binder.operands(2 + (shape == "16x32bx2") + reduces))
        self.extreme = operands.pop(1) if reduces else ""
        self.registers = operands.pop(0 if direction == "ld" else -1)
        count = _SHAPES[shape] * repeats
        if len(elements(self.registers)) != count or count > _MAX_REGISTERS:
            raise IllegalInstruction(f"{shape}.x{repeats} moves {count} registers; {_MAX_REGISTERS} at most")
        if reduces and (repeats < 2 or shape not in ("32x32b", "16x32bx2")):
            raise IllegalInstruction("a load that reduces has the shape 32x32b or 16x32bx2, and at least .x2")
        self.direction = direction
        self.address = binder.address(operands[0])
        self.lanes = int(shape.partition("x")[0])
        half_offset = binder.constant(operands[1]) if len(operands) > 1 else 0
        self.places = _fragment_map(shape, count, half_offset)
        # The runs of columns that it touches.
        self.runs = [(0, count * WARP_SIZE // self.lanes)]
        if shape == "16x32bx2":
            self.runs = (
                [(0, count), (half_offset, count)] if half_offset >= count else [(0, half_offset + count)]
            )
        self.form = f"tcgen05.{direction}{'.red' * reduces}, {shape}"

    def start(self, warp: Warp, lanes: Lanes) -> Array:
        """Check the access, and return the flat index of each word."""
        warp.grid.forms.add(self.form)
        lane, column = split_address(self.address.uniform(warp, lanes))
        own = warp.number % 4 * WARP_SIZE
        if lane not in range(own, own + WARP_SIZE, self.lanes):
            raise TensorMemoryFault(
                f"warp {warp.number} may touch only tensor memory lanes {own} to {own + WARP_SIZE - 1}, "
                f"{self.lanes} at a time; this starts at lane {lane}"
            )
        access, groups = (
            _stream(warp, self.direction).next_access(warp.place()),
            lane_groups(lane, self.lanes),
        )
        for start, columns in self.runs:
            warp.cta.tensor.access(
                column + start,
                columns,
                groups,
                access,
                warp.clock,
                warp.tensor_clock,
                write=self.direction == "st",
            )
        return self.places + (column * LANES + lane)


def _stream(warp: Warp, direction: str) -> Stream:
    return warp.stream(direction, f"that warp must tcgen05.wait::{direction} and then signal a barrier")


def _complete(warp: Warp, direction: str) -> None:
    stream = _stream(warp, direction)
    warp.clock[DONE, stream.agent.index] = warp.tensor_clock[stream.agent.index] = stream.issued


@instruction("tcgen05.ld")
def load(binder: Binder) -> Run:
    transfer = _Transfer(binder, "ld")
    rows = binder.results(transfer.registers)

    def run(warp: Warp, lanes: Lanes) -> None:
        # The ISA orders uses of these registers after the load even with no wait; only memory needs one.
        tensor, places = warp.cta.tensor, transfer.start(warp, lanes)
        marks = undefined.read_by(tensor.marks.take(places), warp.statement)
        warp.write(rows, lanes, tensor.data.take(places), marks)
        if "tcgen05_wait_ld" in warp.grid.omissions:
            _complete(warp, "ld")

    return run


@instruction("tcgen05.ld.red")
def load_and_reduce(binder: Binder) -> Run:
    """Each thread also gets the extreme of its own values."""
    is_maximum, keeps_nan = binder.qualifiers.need("max", "min") == "max", binder.qualifiers.flag("NaN")
    combine = ((np.fmin, np.fmax), (np.minimum, np.maximum))[keeps_nan][is_maximum]
    transfer = _Transfer(binder, "ld", reduces=True)
    rows = np.concatenate([binder.results(text) for text in (transfer.registers, transfer.extreme)])

    def run(warp: Warp, lanes: Lanes) -> None:
        tensor, places = warp.cta.tensor, transfer.start(warp, lanes)
        words, marks = tensor.data.take(places), tensor.marks.take(places)
        extreme = combine.reduce(words.view(np.float32), axis=0).view(np.uint32)
        all_marks = undefined.read_by(np.vstack([marks, marks.max(0)]), warp.statement)
        warp.write(rows, lanes, np.vstack([words, extreme]), all_marks)
        if "tcgen05_wait_ld" in warp.grid.omissions:
            _complete(warp, "ld")

    return run


@instruction("tcgen05.st")
def store(binder: Binder) -> Run:
    transfer = _Transfer(binder, "st")
    rows = binder.sources(transfer.registers)

    def run(warp: Warp, lanes: Lanes) -> None:
        tensor, places = warp.cta.tensor, transfer.start(warp, lanes)
        marks = warp.marks_of(rows, lanes)
        tensor.data.reshape(-1)[places] = warp.rows.take(rows, 0)
        tensor.marks.reshape(-1)[places] = 0 if marks is None else marks

    return run


@instruction("tcgen05.wait::ld", "tcgen05.wait::st")
def wait(binder: Binder) -> Run:
    binder.sync_aligned()
    direction = "ld" if "wait::ld" in binder.statement.opcode else "st"
    return lambda warp, lanes: _complete(warp, direction)


@instruction("tcgen05.fence::before_thread_sync")
def fence_before(binder: Binder) -> Run:
    return lambda warp, lanes: join(warp.clock[TENSOR], warp.tensor_clock)


@instruction("tcgen05.fence::after_thread_sync")
def fence_after(binder: Binder) -> Run:
    return lambda warp, lanes: join(warp.tensor_clock, warp.clock[TENSOR])
