"""The schedules that are one change away from a given one. The compiler decides which of them are legal."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

from attnc.compiler.schedule import MAX_RING_DEPTH, MAX_WARPS, Ring, Role, Schedule
from attnc.dialects.axes import other_axis
from attnc.errors import ArgumentError
from attnc.kernels.schedules import default_schedule
from attnc.kernels.schedules.entries import Variant, whole_group
from attnc.kernels.schedules.needs import Needs
from attnc.tunings.store import default_for

from .job import Job

Fields = dict[str, Any]
# What a change is called, and its forms. A later form gives something up, in case the earlier do not fit.
Change = tuple[str, list[Fields]]

# The entry decides the first, the second changes the accuracy rule, and the others need roles of their own.
_FIXED: tuple[str, ...] = ("split_keys", "fp8_mma", "key_tiles", "column_tiles", "swap_operands")
_FIXED += ("held_columns", "halve_depth")
_WITH_RULES = ("query_rows", "key_rows", "row_tiles", "ctas", "packed_heads", "load_columns", "split_tiles")
_VALUES: dict[str, tuple[Any, ...]] = {
    "tile_order": ("heavy_first", "by_head"),
    "work_queue": ("dynamic", "static"),
    "polynomial_share": (0.0, 0.25, 0.125, 0.375),
    "rescale_threshold": (0.0, 8.0),
    "box_rows": (None, 16),
    "evict_first_mib": (0, 1024),
}
# The others mean nothing without a running maximum, or splits.
_OF_A_LAUNCH = ("take_turns", "last_keys_first", "tile_order", "work_queue")
_IN_ORDER = ("scores", "weights", "narrow", "rescale", "accumulate", "sum", "totals", "finish")
_LAGGED = ("scores", "rescale", "accumulate", "weights", "sum", "narrow", "totals", "finish")
_LAGGING = ("load.v", "widen.v", "rescale", "accumulate")
_SM_REGISTERS, _WARP_LANES, _WARPGROUP_WARPS, _REGISTER_UNIT = 65_536, 32, 4, 8
_FEWEST_REGISTERS, _MOST_REGISTERS = 24, 248


@dataclass(frozen=True)
class Move:
    name: str
    schedules: tuple[Schedule, ...]  # the first that compiles is taken


def moves_from(schedule: Schedule, job: Job) -> list[Move]:
    """Take one of each kind in turn, so that a short search still tries every kind."""
    kinds = [_key_rows, _query_rows, _single_fields, _rings, _packed_heads, _ctas, _lagging, _registers]
    kinds += [_row_tiles, _pieces, _other_defaults]
    if job.launches:
        kinds = [_streamed_rows, _fields_of_a_launch, _rings, _registers, _nothing_late]
    changes = [change for turn in zip_longest(*(kind(schedule, job) for kind in kinds)) for change in turn]
    moves, seen = [], {schedule}
    for name, forms in filter(None, changes):
        schedules = tuple(dict.fromkeys(_valid(schedule, forms, job)))
        if schedules and schedules[0] not in seen:
            seen.add(schedules[0])
            moves.append(Move(name, schedules))
    return moves


def _valid(schedule: Schedule, forms: Iterable[Fields], job: Job) -> Iterator[Schedule]:
    for fields in forms:
        try:
            changed = schedule.replace(**fields)
            changed.check_for(job.target)
        except ArgumentError:
            continue
        yield changed


def _mma(schedule: Schedule, job: Job) -> str:
    return schedule.mma or job.target.mma


def _kind(step: str) -> str:
    return step.partition(".")[0]


def _single_fields(schedule: Schedule, job: Job) -> Iterator[Change]:
    """A switch or a count that has no rule here is still flipped, or doubled and halved."""
    for name in (
        field.name for field in dataclasses.fields(schedule) if field.name not in _FIXED + _WITH_RULES
    ):
        now = getattr(schedule, name)
        guesses: tuple[Any, ...]
        guesses = (not now,) if type(now) is bool else (2 * now or 1, now // 2) if type(now) is int else ()
        if name == "guess_headroom" and schedule.guess_maximum:
            guesses = (0.0, 40.0)
        for value in _VALUES.get(name, guesses):
            # A guess needs a threshold.
            needed = {"guess_maximum": False} if (name, value) == ("rescale_threshold", 0) else {}
            yield f"{name}={value!r}", [{name: value, **needed}]


def _key_rows(schedule: Schedule, job: Job) -> Iterator[Change]:
    now = schedule.key_rows
    step = 32 if _mma(schedule, job) == "tcgen05" else 16
    for rows in dict.fromkeys(
        (now + step, now - step, 2 * now, now // 2, now + 2 * step, now - 2 * step, now + 3 * step)
    ):
        if rows < 16:
            continue
        # The rings of K and V keep their bytes.
        scaled = _with_depths(schedule, _holds_keys, times=now / rows)
        forms = (
            [{"rings": scaled}, {}]
            if rows < now
            else [{}, {"rings": _one_query_slot(schedule)}, {"rings": scaled}]
        )
        yield f"key_rows={rows}", [{"key_rows": rows, **form} for form in forms]


def _holds_keys(ring: Ring) -> bool:
    return any(step.startswith(("load.k", "load.v", "widen.k", "widen.v")) for step in ring.steps)


def steps_in_use(ring: Ring, schedule: Schedule) -> tuple[str, ...]:
    """A default names rings for steps that only some programs have."""
    kinds = {_kind(step) for role in schedule.roles for step in role.steps}
    return tuple(step for step in ring.steps if _kind(step) in kinds)


def _with_depths(schedule: Schedule, chosen: Callable[[Ring], bool], times: float) -> tuple[Ring, ...]:
    return tuple(
        replace(ring, depth=min(max(int(ring.depth * times), 1), MAX_RING_DEPTH))
        if chosen(ring) and steps_in_use(ring, schedule)[:1] == ring.steps[:1]
        else ring
        for ring in schedule.rings
    )


def _one_query_slot(schedule: Schedule) -> tuple[Ring, ...]:
    return _with_depths(schedule, lambda ring: "load.q" in ring.steps, times=0)


def _computes(role: Role) -> bool:
    """Whether the role's threads hold rows of a tile, except with tcgen05."""
    return any(_kind(step) in _IN_ORDER for step in role.steps)


def _query_rows(schedule: Schedule, job: Job) -> Iterator[Change]:
    """With wgmma and mma.sync, more rows take more warps, which must share the registers."""
    now, mma = schedule.query_rows, _mma(schedule, job)
    for rows in (
        (now + 64, now - 64, now + 128)
        if mma == "wgmma" and not schedule.swap_operands
        else (2 * now, now // 2)
    ):
        roles: tuple[Role, ...] | None = schedule.roles
        if mma != "tcgen05" and not schedule.swap_operands:
            warps = [role.warps * rows // now if _computes(role) else role.warps for role in schedule.roles]
            if min(warps) < 1 or sum(warps) > MAX_WARPS:
                continue
            roles = tuple(replace(role, warps=count) for role, count in zip(schedule.roles, warps))
        if mma == "wgmma" and roles and not schedule.swap_operands:
            roles = _budgeted(roles, 32) or _budgeted(roles, _FEWEST_REGISTERS)
        if roles:
            fields = {
                "query_rows": rows,
                "roles": roles,
                "packed_heads": min(schedule.packed_heads, rows & -rows),
            }
            narrower = [{**fields, "key_rows": keys} for keys in (96, 64, 32) if keys < schedule.key_rows]
            one_slot = {**fields, "rings": _one_query_slot(schedule)}
            yield f"query_rows={rows}", [fields, one_slot, *narrower]


def _budgeted(roles: tuple[Role, ...], last: int) -> tuple[Role, ...] | None:
    """Give the last warpgroup `last` registers a thread, and the roles that have the most the rest."""
    groups = -(-sum(role.warps for role in roles) // _WARPGROUP_WARPS)
    launch = _SM_REGISTERS // (groups * _WARPGROUP_WARPS * _WARP_LANES) // _REGISTER_UNIT * _REGISTER_UNIT
    if launch >= _MOST_REGISTERS:
        return tuple(replace(role, registers=None) for role in roles)
    most = max(role.registers or 0 for role in roles)
    budgets: list[int | None] = []  # None for those that take the rest
    start, spent, takers = 0, last * _WARPGROUP_WARPS, 0
    for role in roles:
        if start >= (groups - 1) * _WARPGROUP_WARPS:
            budgets.append(last)
        elif (role.registers or 0) == most and _computes(role):
            budgets.append(None)
            takers += role.warps
        else:
            budgets.append(role.registers or 64)
            spent += (role.registers or 64) * role.warps
        start += role.warps
    rest = (launch * groups * _WARPGROUP_WARPS - spent) // max(takers, 1) // _REGISTER_UNIT * _REGISTER_UNIT
    if not takers or rest < last:
        return None
    return tuple(
        replace(role, registers=own or min(rest, _MOST_REGISTERS)) for role, own in zip(roles, budgets)
    )


def _registers(schedule: Schedule, job: Job) -> Iterator[Change]:
    if now := schedule.roles[-1].registers:
        for last in (now - 16, now + 16, now - 32):
            if last >= _FEWEST_REGISTERS and (roles := _budgeted(schedule.roles, last)):
                yield f"registers of {roles[-1].name}={last}", [{"roles": roles}]


def _row_tiles(schedule: Schedule, job: Job) -> Iterator[Change]:
    """Either the same roles run one more part, or roles and steps that are numbered for a part go with it."""
    if schedule.key_tiles * schedule.column_tiles > 1:
        return
    now = schedule.row_tiles
    if now == 1:
        narrower = [{"row_tiles": 2, "key_rows": keys} for keys in (64, 32) if keys < schedule.key_rows]
        yield "row_tiles=2", [{"row_tiles": 2}, *narrower]
        return
    kept = [[step for step in role.steps if not step.endswith(f".{now - 1}")] for role in schedule.roles]
    roles = tuple(replace(role, steps=tuple(steps)) for role, steps in zip(schedule.roles, kept) if steps)
    fields = {"row_tiles": now - 1, "roles": _budgeted(roles, (roles[-1].registers or 0) + 32) or roles}
    deeper = _with_depths(schedule, lambda ring: ring.space == "tmem", times=2)
    yield f"row_tiles={now - 1}", [{**fields, "rings": deeper}, fields]


def _rings(schedule: Schedule, job: Job) -> Iterator[Change]:
    used = {ring: steps for ring in schedule.rings if (steps := steps_in_use(ring, schedule))}
    streams_keys = job.subject.problem.resident == "query"
    of_keys = [
        ring for ring, steps in used.items() if streams_keys and _holds_keys(replace(ring, steps=steps))
    ]
    changes: list[tuple[Ring, Fields]] = [
        *((ring, {"depth": ring.depth + step}) for step in (1, -1) for ring in used),
        *((ring, {"depth": ring.depth + 2}) for ring in of_keys),
        *((ring, _other_sharing(ring)) for ring in of_keys if len(ring.steps) > 1),
    ]
    for ring, fields in changes:
        if 0 < fields["depth"] <= MAX_RING_DEPTH:
            rings = tuple(replace(ring, **fields) if each is ring else each for each in schedule.rings)
            forms = [rings, *([_one_query_slot(schedule.replace(rings=rings))] if ring in of_keys else [])]
            yield f"ring of {used[ring][0]}: {fields}", [{"rings": form} for form in forms]


def _other_sharing(ring: Ring) -> Fields:
    """Sharing lets a ring have an odd number of slots."""
    return {"shared": not ring.shared, "depth": -(-ring.depth // 2) if ring.shared else 2 * ring.depth + 1}


def _packed_heads(schedule: Schedule, job: Job) -> Iterator[Change]:
    most = whole_group(job.problem.q_heads // job.problem.kv_heads)
    for heads in (most, 2 * schedule.packed_heads, schedule.packed_heads // 2, 1):
        if heads <= most:
            yield f"packed_heads={heads}", [{"packed_heads": heads}]


def _ctas(schedule: Schedule, job: Job) -> Iterator[Change]:
    ctas = 3 - schedule.ctas
    yield f"ctas={ctas}", [{"ctas": ctas, "work_queue": "dynamic"}]


def _reordered(roles: tuple[Role, ...], order: tuple[str, ...]) -> tuple[Role, ...]:
    def place(step: str) -> int:
        return order.index(_kind(step)) if _kind(step) in order else len(order)

    return tuple(replace(role, steps=tuple(sorted(role.steps, key=place))) for role in roles)


def _lagging(schedule: Schedule, job: Job) -> Iterator[Change]:
    now = schedule.lagging
    if not now:
        yield "lagging", [{"lagging": _LAGGING, "roles": _reordered(schedule.roles, _LAGGED)}]
        return
    yield "no lagging", [{"lagging": (), "roles": _reordered(schedule.roles, _IN_ORDER)}]
    loads = _LAGGING[:2]
    if loads[0] in now:
        yield "load.v does not lag", [{"lagging": tuple(step for step in now if step not in loads)}]
    else:
        yield "load.v lags", [{"lagging": (*loads, *(step for step in now if step not in loads))}]
    other = {"sum": "narrow", "narrow": "sum"}
    roles = tuple(
        replace(
            role,
            steps=tuple(
                step.replace(_kind(step), other.get(_kind(step), _kind(step))) for step in role.steps
            ),
        )
        for role in schedule.roles
    )
    yield "sum and narrow swapped", [{"roles": roles}]


def _pieces(schedule: Schedule, job: Job) -> Iterator[Change]:
    if schedule.split_keys:
        for tiles in (2 * schedule.split_tiles, 4 * schedule.split_tiles, schedule.split_tiles // 2):
            yield f"split_tiles={tiles}", [{"split_tiles": tiles}]
    if Needs.of(job.problem, False).deepest > 256:
        for columns in (None, 256, 128):
            yield f"load_columns={columns}", [{"load_columns": columns}]


def _other_defaults(schedule: Schedule, job: Job) -> Iterator[Change]:
    """The defaults of related problems have roles that no single change reaches."""
    if schedule != job.default:
        return
    length = "long" if Variant.named(job.entry).short_queries else "short"
    others = {f"the default for {length} queries": default_for(job.problem, job.target, length)}
    if length == "long" and not schedule.swap_operands:
        others["swapped operands"] = default_schedule(
            job.problem, job.target, short_queries=True, swapped=True
        )
    if job.problem.page_size:
        for size in (1, 128):
            problem = replace(job.problem, keys=replace(job.problem.keys, page_size=size))
            others[f"the default for pages of {size}"] = default_for(problem, job.target, job.entry)
    for name, other in others.items():
        own = {
            "split_keys": schedule.split_keys,
            "packed_heads": min(schedule.packed_heads, other.query_rows),
        }
        yield name, [{field.name: getattr(other, field.name) for field in dataclasses.fields(other)} | own]


def _streamed_rows(schedule: Schedule, job: Job) -> Iterator[Change]:
    """Of a backward launch, which may stream either axis."""
    field = f"{other_axis(job.subject.problem.resident)}_rows"
    now, step = getattr(schedule, field), 32 if _mma(schedule, job) == "tcgen05" else 16
    shallower = tuple(replace(ring, depth=max(ring.depth - 1, 1)) for ring in schedule.rings)
    for rows in dict.fromkeys((now - 32, now + 32, now - step, now + step, 2 * now, now // 2)):
        yield f"{field}={rows}", [{field: rows}, *([{field: rows, "rings": shallower}] * (rows > now))]


def _fields_of_a_launch(schedule: Schedule, job: Job) -> Iterator[Change]:
    return (change for change in _single_fields(schedule, job) if change[0].startswith(_OF_A_LAUNCH))


def _nothing_late(schedule: Schedule, job: Job) -> Iterator[Change]:
    if schedule.lagging and not any(output.adds for output in job.subject.problem.outputs):
        yield "no lagging", [{"lagging": (), "roles": _reordered(schedule.roles, _IN_ORDER)}]
