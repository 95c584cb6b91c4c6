"""Instructions that exchange values between the lanes of a warp."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..lanes import LANE_IDS, Array, Lanes, lanes_of, true_lanes
from ..machine import Warp
from ..operands import Binder, Run, Value
from .registry import instruction

_REDUCERS: dict[str, Any] = {
    "add": np.add,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _members(binder: Binder, text: str) -> Value:
    binder.qualifiers.need("sync")
    binder.members = binder.value(text)
    return binder.members


def _teams(members: Value, warp: Warp, lanes: Lanes) -> list[Lanes]:
    """The executing lanes, split by the member mask that each gives."""
    return [lanes_of(mask & lanes.bits) for mask in set(members.each(warp, lanes))]


def _worst_mark(warp: Warp, row: int, lanes: Lanes) -> Array | None:
    marks = warp.marks_of(row, lanes)
    return None if marks is None else marks.max(keepdims=True)


@instruction("shfl")
def shuffle(binder: Binder) -> Run:
    mode = binder.qualifiers.need("up", "down", "bfly", "idx")
    binder.qualifiers.need("b32")
    targets, a, b, c, mask = binder.operands(5)
    _members(binder, mask)
    result, *in_range = (int(binder.results(text.strip())[0]) for text in targets.split("|"))
    source, amount, limits = int(binder.sources(a)[0]), binder.value(b).low, binder.value(c).low
    routes: dict[bytes, tuple[Array, Array]] = {}

    def route(step: Array, limit: Array) -> tuple[Array, Array]:
        segment = limit >> 8 & 31
        bound = (LANE_IDS & segment) | (limit & 31 & ~segment)
        wanted = {
            "up": LANE_IDS - step,
            "down": LANE_IDS + step,
            "bfly": LANE_IDS ^ step,
            "idx": (LANE_IDS & segment) | (step & ~segment),
        }[mode]
        valid = wanted >= bound if mode == "up" else wanted <= bound
        return np.where(valid, wanted, LANE_IDS), valid

    def run(warp: Warp, lanes: Lanes) -> None:
        rows = warp.rows
        key = rows[amount].tobytes() + rows[limits].tobytes()
        if key not in routes:
            routes[key] = route(rows[amount].astype(np.int64) & 31, rows[limits].astype(np.int64))
        origin, valid = routes[key]
        origin = origin[lanes.index]
        marks = None if warp.marks is None else warp.marks[source].take(origin)
        warp.write(result, lanes, rows[source].take(origin), marks)
        if in_range:
            warp.write(in_range[0], lanes, valid[lanes.index])

    return run


@instruction("vote")
def vote(binder: Binder) -> Run:
    mode = binder.qualifiers.need("all", "any", "uni", "ballot")
    binder.qualifiers.need("b32" if mode == "ballot" else "pred")
    target, predicate, mask = binder.operands(3)
    members, result = _members(binder, mask), int(binder.results(target)[0])
    source, flip = int(binder.sources(predicate.lstrip("!"), "pred")[0]), -(predicate[0] == "!")

    def run(warp: Warp, lanes: Lanes) -> None:
        for team in _teams(members, warp, lanes):
            ayes = (true_lanes(warp.rows[source]) ^ flip) & team.bits
            outcome = {
                "all": ayes == team.bits,
                "any": ayes != 0,
                "uni": ayes in (0, team.bits),
                "ballot": ayes,
            }
            warp.write(result, team, int(outcome[mode]), _worst_mark(warp, source, team))

    return run


@instruction("redux")
def reduce_across_lanes(binder: Binder) -> Run:
    name = binder.qualifiers.need(*_REDUCERS)
    kind = binder.qualifiers.need("u32", "s32", "b32", "f32")
    reducer, absolute = _REDUCERS[name], binder.qualifiers.flag("abs")
    if binder.qualifiers.flag("NaN"):
        reducer = np.minimum if name == "min" else np.maximum
    dtype = np.dtype({"s32": np.int32, "f32": np.float32}.get(kind, np.uint32))
    target, operand, mask = binder.operands(3)
    members, result = _members(binder, mask), int(binder.results(target)[0])
    source = int(binder.sources(operand, kind)[0])

    def run(warp: Warp, lanes: Lanes) -> None:
        for team in _teams(members, warp, lanes):
            values = warp.rows[source][team.index].view(dtype)
            total = reducer.reduce(np.abs(values) if absolute else values, dtype=dtype, keepdims=True)
            warp.write(result, team, total.view(np.uint32), _worst_mark(warp, source, team))

    return run


@instruction("match.any")
def match_any(binder: Binder) -> Run:
    kind = binder.qualifiers.need("b32", "b64")
    target, operand, mask = binder.operands(3)
    members, result, source = (
        _members(binder, mask),
        int(binder.results(target)[0]),
        binder.value(operand, kind),
    )

    def run(warp: Warp, lanes: Lanes) -> None:
        for team in _teams(members, warp, lanes):
            values = source.array(warp, team)
            warp.write(result, team, (values[:, None] == values) @ (1 << LANE_IDS[team.index]))

    return run


@instruction("elect")
def elect(binder: Binder) -> Run:
    targets, mask = binder.operands(2)
    members = _members(binder, mask)
    leader, elected = (int(binder.results(text.strip())[0]) for text in targets.split("|"))
    is_lane = np.eye(len(LANE_IDS), dtype=np.uint32)

    def run(warp: Warp, lanes: Lanes) -> None:
        for team in _teams(members, warp, lanes):
            warp.write(leader, team, team.first)
            warp.write(elected, team, is_lane[team.first][team.index])

    return run


@instruction("activemask")
def active_mask(binder: Binder) -> Run:
    binder.qualifiers.need("b32")
    result = binder.results(*binder.operands(1))
    return lambda warp, lanes: warp.write(result, lanes, lanes.bits)
