"""A schedule: the choices that make one program fast on one GPU, as plain data.

docs/schedules.md explains its fields and names the steps. Those that are released keep working.
"""

from __future__ import annotations

import dataclasses
import re
from dataclasses import KW_ONLY, dataclass
from typing import Any, NoReturn

from attnc.dialects.steps import KINDS, best_match
from attnc.errors import ArgumentError, shown

from .targets import Target

_STEP_NAME = re.compile(rf"({'|'.join(KINDS)})(\.(#?\d+|[a-z]\w*))*", re.ASCII)
MAX_WARPS = 32
MAX_RING_DEPTH = 16
MAX_CTAS_PER_SM = 8
# Lazily rescaled weights reach 2^threshold, and FP16 ends at 2^16.
MAX_RESCALE_THRESHOLD = 15.0
MAX_GUESS_HEADROOM = 48.0  # rounding may double it, and weights far below the largest must not underflow


def _refuse(field: str, value: object, remedy: str) -> NoReturn:
    raise ArgumentError(f"the schedule's {field} is {shown(value)}; use {remedy}")


def _check_count(field: str, value: object, most: int, unit: int = 1, least: int = 1) -> None:
    if type(value) is not int or not least <= value <= most or value % unit:
        _refuse(
            field,
            value,
            f"a {f'multiple of {unit}' if unit > 1 else 'whole number'} from {max(least, unit)} to {most}",
        )


def _check_choice(field: str, value: object, *choices: object) -> None:
    if getattr(value, "shape", ()) or value not in choices:
        _refuse(field, value, " or ".join(map(repr, choices)))


def _check_items(field: str, items: object, kind: type, description: str) -> None:
    if not isinstance(items, tuple) or not all(isinstance(item, kind) for item in items):
        _refuse(field, items, f"a tuple of {description}")


def _check_steps(field: str, steps: tuple[str, ...]) -> None:
    _check_items(field, steps, str, "step names")
    for step in steps:
        if not _STEP_NAME.fullmatch(step):
            raise ArgumentError(
                f"the schedule's {field} has {step!r}, which is no step; use one of {', '.join(KINDS)}, "
                "optionally with an array or a number, as in load.k or scores.0"
            )


@dataclass(frozen=True)
class Role:
    """Some warps, and the steps that they run, in order."""

    name: str
    warps: int
    steps: tuple[str, ...]
    registers: int | None = None  # for each thread; None keeps what the launch gives

    def __post_init__(self) -> None:
        _check_count(f"warps of {self.name}", self.warps, MAX_WARPS)
        _check_steps(f"steps of {self.name}", self.steps)
        if self.registers is not None:
            _check_count(f"registers of {self.name}", self.registers, 256, unit=8, least=24)


@dataclass(frozen=True)
class Ring:
    """How the results of some steps are buffered on their way to another role."""

    steps: tuple[str, ...]
    depth: int
    shared: bool = False  # one ring for all of them, or one each
    space: str = "smem"

    def __post_init__(self) -> None:
        _check_steps("ring steps", self.steps)
        _check_count(f"ring depth for {self.steps}", self.depth, MAX_RING_DEPTH)
        _check_choice("ring space", self.space, "smem", "tmem")


@dataclass(frozen=True)
class Schedule:
    query_rows: int
    key_rows: int
    roles: tuple[Role, ...]
    row_tiles: int = 1
    key_tiles: int = 1
    column_tiles: int = 1
    load_columns: int | None = None
    ctas: int = 1
    split_keys: bool = False
    split_tiles: int = 1
    share_gap: int | None = None
    fp8_mma: bool = False
    mma: str | None = None  # None: the target's own
    copies: str = "tma"
    box_rows: int | None = None
    evict_first_mib: int = 0
    packed_heads: int = 1
    lagging: tuple[str, ...] = ()
    rings: tuple[Ring, ...] = ()
    aliases: tuple[tuple[str, ...], ...] = ()  # (guest, host): the first may lie over the second
    take_turns: bool = False
    rescale_threshold: float = 0.0
    guess_maximum: bool = False
    polynomial_share: float = 0.0
    last_keys_first: bool = False
    tile_order: str = "heavy_first"
    work_queue: str = "dynamic"
    _: KW_ONLY  # the fields above are released, in that order
    two_queues: bool = False
    cluster_splits: int = 1
    ctas_per_sm: int = 1
    prefetch_indices: bool = False
    swap_operands: bool = False
    idle_warpgroups: bool = False
    late_fences: bool = False
    guess_headroom: float = 0.0
    held_columns: int = 0
    halve_depth: bool = False

    def __post_init__(self) -> None:
        _check_choice("swap_operands", self.swap_operands, False, True)
        _check_count("query_rows", self.query_rows, 256, unit=8 if self.swap_operands else 16)
        _check_count("key_rows", self.key_rows, 256, unit=16)
        _check_count("row_tiles", self.row_tiles, 4)
        _check_count("key_tiles", self.key_tiles, 8)
        _check_count("ctas", self.ctas, 2)
        if self.load_columns is not None:
            _check_count("load_columns", self.load_columns, 1024, unit=64)
        if self.box_rows is not None:
            _check_count("box_rows", self.box_rows, 256, unit=8)
        _check_count("evict_first_mib", self.evict_first_mib, 1024, least=0)
        _check_choice("split_keys", self.split_keys, False, True)
        _check_count("split_tiles", self.split_tiles, 1024)
        if self.share_gap is not None:
            _check_count("share_gap", self.share_gap, 64, least=0)
        _check_choice("fp8_mma", self.fp8_mma, False, True)
        _check_choice("mma", self.mma, None, "mma_sync")
        _check_choice("copies", self.copies, "tma", "cp_async")
        if self.ctas > 1 and self.work_queue == "none":
            _refuse("work_queue", self.work_queue, '"dynamic" or "static" with two CTAs')
        _check_count("column_tiles", self.column_tiles, 4)
        _check_count("packed_heads", self.packed_heads, self.query_rows * self.ctas)
        if self.query_rows % self.packed_heads and self.packed_heads != self.query_rows * self.ctas:
            _refuse("packed_heads", self.packed_heads, f"a divisor of query_rows, which is {self.query_rows}")
        _check_steps("lagging", self.lagging)
        _check_items("rings", self.rings, Ring, "Schedule.Ring")
        _check_items("aliases", self.aliases, tuple, "pairs of step names")
        if any(len(alias) != 2 for alias in self.aliases):
            _refuse("aliases", self.aliases, "pairs of step names")
        _check_steps("aliases", sum(self.aliases, ()))
        for field, most in (
            ("rescale_threshold", MAX_RESCALE_THRESHOLD),
            ("guess_headroom", MAX_GUESS_HEADROOM),
            ("polynomial_share", 1.0),
        ):
            value = getattr(self, field)
            if not isinstance(value, int | float) or not 0 <= value <= most:
                _refuse(field, value, f"a number from 0 to {most}")
        _check_choice("guess_maximum", self.guess_maximum, False, True)
        if self.guess_maximum and not self.rescale_threshold:
            _refuse("rescale_threshold", self.rescale_threshold, "a positive one with guess_maximum")
        _check_choice("take_turns", self.take_turns, False, True)
        _check_choice("late_fences", self.late_fences, False, True)
        _check_choice("idle_warpgroups", self.idle_warpgroups, False, True)
        _check_choice("last_keys_first", self.last_keys_first, False, True)
        _check_choice("tile_order", self.tile_order, "heavy_first", "by_head")
        _check_choice("work_queue", self.work_queue, "dynamic", "static", "none")
        _check_choice("two_queues", self.two_queues, False, True)
        _check_count("ctas_per_sm", self.ctas_per_sm, MAX_CTAS_PER_SM)
        _check_choice("prefetch_indices", self.prefetch_indices, False, True)
        self._check_cluster_splits()
        self._check_held()
        self._check_roles()

    def _check_cluster_splits(self) -> None:
        _check_count("cluster_splits", self.cluster_splits, 16)
        _check_choice("cluster_splits", self.cluster_splits, 1, 2, 4, 8, 16)
        for field, only in (("work_queue", "none"), ("split_keys", False)):
            if self.cluster_splits > 1 and getattr(self, field) != only:
                _refuse(field, getattr(self, field), f"{only!r} with cluster_splits")

    def _check_held(self) -> None:
        _check_count("held_columns", self.held_columns, 1024, least=0)
        _check_choice("halve_depth", self.halve_depth, False, True)
        if self.held_columns:
            _check_count("held_columns", self.held_columns, 1024, unit=128 if self.fp8_mma else 64)
        if self.swap_operands and (self.held_columns or self.halve_depth):
            _refuse("swap_operands", self.swap_operands, "False with held_columns or halve_depth")
        halving = ("ctas", 2), ("query_rows", 64), ("held_columns", 0), ("fp8_mma", False)
        for field, only in halving if self.halve_depth else ():
            if getattr(self, field) != only:
                _refuse(field, getattr(self, field), f"{only!r} with halve_depth")

    def _check_roles(self) -> None:
        _check_items("roles", self.roles, Role, "Schedule.Role")
        _check_count("total of warps", sum(role.warps for role in self.roles), MAX_WARPS)
        for kind, names in (
            ("role", [role.name for role in self.roles]),
            ("step", [step for role in self.roles for step in role.steps]),
        ):
            if repeated := sorted({name for name in names if names.count(name) > 1}):
                raise ArgumentError(f"the schedule lists the {kind} {repeated[0]!r} twice; list it once")

    def check_for(self, target: Target) -> None:
        if self.fp8_mma and self.rescale_threshold and target.mma == "tcgen05":
            # A row's largest weight would no longer be exactly 1, and e4m3 would round it by up to 6%.
            _refuse("rescale_threshold", self.rescale_threshold, f"0 with fp8_mma on {target.name}")
        for field, off in (("held_columns", 0), ("halve_depth", False)):
            if getattr(self, field) and (self.mma or target.mma) != "tcgen05":
                _refuse(field, getattr(self, field), f"{off!r} with MMAs that cannot read tensor memory")
        if self.swap_operands and self.ctas > 1 and (self.mma or target.mma) == "tcgen05":
            _refuse("ctas", self.ctas, f"1 with swap_operands on {target.name}")
        budgets = tuple(role.registers for role in self.roles if role.registers)
        for instruction, field, value, only in (
            ("cp.async.bulk", "copies", self.copies, "cp_async"),
            ("cluster", "ctas", self.ctas, 1),
            ("cluster", "cluster_splits", self.cluster_splits, 1),
            ("setmaxnreg", "registers", budgets or None, None),
        ):
            if instruction not in target.instructions and value != only:
                _refuse(field, value, f"{only!r} on {target.name}")

    def ring_for(self, step: str) -> Ring | None:
        rings = {name: ring for ring in self.rings for name in ring.steps}
        return rings.get(best_match(rings, step) or "")

    def replace(self, **fields: Any) -> Schedule:
        known = [field.name for field in dataclasses.fields(self)]
        if unknown := sorted(fields.keys() - set(known)):
            raise ArgumentError(f"a schedule has no field {unknown[0]!r}; it has {', '.join(known)}")
        return dataclasses.replace(self, **fields)

    @staticmethod
    def from_data(data: dict[str, Any]) -> Schedule:
        """Invert `dataclasses.asdict`, also after a trip through JSON."""
        fields = _with_tuples(data)
        fields["roles"] = tuple(Role(**role) for role in fields["roles"])
        fields["rings"] = tuple(Ring(**ring) for ring in fields["rings"])
        return Schedule(**fields)


Schedule.Role, Schedule.Ring = Role, Ring  # type: ignore[attr-defined]


def _with_tuples(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _with_tuples(item) for key, item in data.items()}
    return tuple(map(_with_tuples, data)) if isinstance(data, list | tuple) else data
