"""Schedules for the programs of a backward pass: they multiply plain arrays and sum, or have no loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product

from attnc.compiler.graph import KEYS, QUERIES, Node, Problem, in_order, unsliced, without_repeats
from attnc.compiler.schedule import Ring, Role, Schedule
from attnc.compiler.targets import Target
from attnc.dialects.axes import EXTENTS, other_axis
from attnc.dtypes import ELEMENT_BYTES

Family = Callable[[Problem, Target], Schedule | None]  # None if the program does not fit

OTHER_BYTES = 3072  # barriers, the plan's messages and the vectors
OTHER_REGISTERS = 24
ON_PAIRS = ("weights", "sum", "narrow")


@dataclass(frozen=True)
class Sizes:
    resident: str
    held: dict[str, int]  # bytes of a row of each resident array
    streamed: dict[str, int]
    vectors: tuple[str, ...]  # the streamed ones
    products: tuple[str, ...]  # by their streamed arrays
    mixes: tuple[Node, ...]
    others: int  # sums and scatters with no accumulator
    reads_tables: bool  # at each pair
    element_bytes: int

    @staticmethod
    def of(problem: Problem) -> Sizes:
        nodes = list(in_order(*without_repeats(problem.roots)))
        streamed = EXTENTS[other_axis(problem.resident)]
        operands = [node for node in nodes if node.op == "operand"]
        held, passing = (
            {x.attrs["array"]: _row_bytes(x) for x in operands if (streamed in x.shape) == side}
            for side in (False, True)
        )
        mixes = tuple(node for node in nodes if node.op == "mix")
        return Sizes(
            problem.resident,
            held,
            passing,
            tuple(node.attrs["array"] for node in nodes if node.op == "vector" and streamed in node.shape),
            tuple(
                _array(arg) for x in nodes if x.op == "contract" for arg in x.args if streamed in arg.shape
            ),
            mixes,
            len(problem.outputs) + len(problem.scatters) - len(mixes),
            any(node.op == "lookup" and node.shape == (QUERIES, KEYS) for node in nodes),
            max((ELEMENT_BYTES[node.attrs["stored"]] for node in operands), default=2),
        )

    def columns(self, unit: int) -> int:
        return sum(mix.columns + -mix.columns % unit for mix in self.mixes)

    def pair_words(self, streamed_rows: int) -> float:
        """The words that are live at once in a row: the products, and all but the last weights."""
        rounded = max(0, len(self.mixes) - 1) * self.element_bytes / 4
        return streamed_rows * (max(1, len(self.products)) + rounded + self.others + self.reads_tables / 2)

    def rings(self, rows: tuple[int, int], room: int, least: int = 2) -> tuple[Ring, ...] | None:
        """Return rings for the loads in `room` bytes, with `least` slots for each streamed array or more."""
        held, passing = rows[0] * sum(self.held.values()), rows[1] * sum(self.streamed.values())
        for held_slots, slots in ((2, 3), (2, 2), (1, 3), (1, 2), (1, 1)):
            if slots >= least and held * held_slots + passing * slots + OTHER_BYTES <= room:
                depths = {**dict.fromkeys(self.held, held_slots), **dict.fromkeys(self.streamed, slots)}
                return tuple(Ring((f"load.{array}",), depth) for array, depth in depths.items())
        return None

    def schedule(self, rows: tuple[int, int], *roles: Role, **fields: object) -> Schedule:
        query_rows, key_rows = rows if self.resident == "query" else rows[::-1]
        return Schedule(query_rows, key_rows, roles).replace(**fields)

    def loaders(self, registers: int | None, warps: int = 1) -> tuple[Role, ...]:
        """A vector is read by ordinary loads, whose wait must not hold up the copies."""
        steps = tuple(f"load.{array}" for array in self.vectors)
        vectors = (Role("vectors", 1, steps, registers),) if steps else ()
        return Role("load", warps, ("load",), registers), *vectors, Role("plan", 1, ("plan",), registers)

    def math_steps(self) -> tuple[str, ...]:
        """Each mix starts as soon as its own weights are ready, and runs under the next one's."""
        names = [_array(mix.args[1]) for mix in self.mixes]
        apart = names[:-1] if len(set(names)) == len(names) and not self.others else []
        early = (f"{kind}.{name}" for name in apart for kind in ("weights", "narrow", "accumulate"))
        return "scores", *early, *ON_PAIRS, "accumulate", "totals", "finish"


def _row_bytes(operand: Node) -> int:
    return (operand.columns + -operand.columns % 64) * ELEMENT_BYTES[operand.attrs["stored"]]


def _array(node: Node) -> str:
    return str(unsliced(node)[0].attrs["array"])


def rows_schedule(problem: Problem) -> Schedule:
    """Memory is the limit, so many small CTAs hide each other's waits."""
    rows = 64 if max(node.columns for node in problem.nodes) <= 64 else 32
    role = Role("rows", 4, ("plan", "totals", "finish"))
    return Schedule(rows, rows, (role,), mma="mma_sync", copies="cp_async", work_queue="none")


def _hopper(problem: Problem, target: Target) -> Schedule | None:
    sizes = Sizes.of(problem)
    if sizes.element_bytes != 2:
        return None
    found = (form(sizes, target.smem_bytes) for form in (_by_rows, _by_mixes, _by_columns))
    return next(filter(None, found), None)


def _by_rows(sizes: Sizes, room: int) -> Schedule | None:
    """Two warpgroups have 64 rows each. One's work on the pairs runs under the other's MMAs."""
    for count in (128, 96, 64, 48, 32):
        registers = (sizes.columns(32) + sizes.pair_words(count)) / 2 + OTHER_REGISTERS
        if registers <= 232 and (rings := sizes.rings((128, count), room)):
            roles = Role("math", 8, sizes.math_steps(), 232), *sizes.loaders(40)
            return sizes.schedule((128, count), *roles, rings=rings)
    return None


def _by_mixes(sizes: Sizes, room: int) -> Schedule | None:
    """Each of two warpgroups has one product and one accumulator, and the first hands its weights on."""
    names = [_array(mix.args[1]) for mix in sizes.mixes]
    if sizes.others or len(set(names)) != 2 or sizes.products != tuple(names[::-1]):
        return None
    first, second = (set(in_order(mix.args[0])) for mix in sizes.mixes)
    handed = {x for node in second - first for x in node.args if x in first and x.shape == (QUERIES, KEYS)}
    handed = {node for node in handed if any(each.op == "contract" for each in in_order(node))}
    for count, slots in product((64, 32), (2, 1)):
        rings = sizes.rings((64, count), room - len(handed) * slots * 64 * count * 4)
        if rings and max(mix.columns for mix in sizes.mixes) <= 256:
            steps = [
                (
                    f"scores.{other}",
                    *(f"{kind}.{own}" for kind in ("weights", "narrow", "accumulate", "finish")),
                )
                for own, other in (names, names[::-1])
            ]
            roles = Role("first", 4, steps[0], 232), Role("second", 4, (*steps[1], "totals"), 232)
            return sizes.schedule(
                (64, count), *roles, *sizes.loaders(40), rings=(*rings, Ring(("weights",), slots))
            )
    return None


def _by_columns(sizes: Sizes, room: int) -> Schedule | None:
    """One warpgroup cannot hold the accumulator, so a second takes half and is sent the weights."""
    tiles = 2 if sizes.columns(64) > 256 else 1
    if len(sizes.mixes) + sizes.others > 1 or sizes.columns(64) > 512:
        return None
    for count, least in ((64, 2), (32, 2), (32, 1), (16, 2), (16, 1)):
        if rings := sizes.rings((64, count), room - (tiles - 1) * 64 * 128, least):
            right = [Role("right", 4, ("accumulate.1", "finish.1"), 232)] * (tiles - 1)
            roles = Role("math", 4, sizes.math_steps(), 232), *right, *sizes.loaders(40)
            return sizes.schedule((64, count), *roles, rings=rings, column_tiles=tiles)
    return None


def _blackwell(problem: Problem, target: Target) -> Schedule | None:
    """The tensor cores make the next tile's products, and sum the last one's, while a tile is weighed."""
    sizes = Sizes.of(problem)
    for count, slots in product((64, 32), (2, 1)):
        in_slots = len(sizes.products) * count + len(sizes.mixes) * max(32, count // 2)
        fits = sizes.columns(64) + slots * in_slots <= target.tmem_columns
        fits &= sizes.pair_words(count) + OTHER_REGISTERS <= 232 and sizes.element_bytes == 2
        if (
            fits
            and sizes.mixes
            and sizes.products
            and (rings := sizes.rings((128, count), target.smem_bytes))
        ):
            return sizes.schedule(
                (128, count),
                Role(
                    "weights", 4, (*(x for x in sizes.math_steps() if x.startswith(ON_PAIRS)), "totals"), 232
                ),
                Role("finish", 4, ("finish",), 112),
                Role("mma", 1, ("scores", "accumulate"), 80),
                *sizes.loaders(80),
                lagging=("accumulate",),
                rings=(*rings, Ring(("scores", "narrow"), slots, space="tmem")),
            )
    return None


def _generic_forms(sizes: Sizes) -> Iterator[tuple[int, int, int]]:
    """Warps, streamed rows, and the fewest slots."""
    for least, warps, count in product((2, 1), (4, 2, 1), (64, 32, 16)):
        if (sizes.columns(32) + sizes.pair_words(count)) / 2 + 2 * OTHER_REGISTERS <= 248:
            yield warps, count, least


def _with_mma_sync(sizes: Sizes, warps: int, count: int, rings: tuple[Ring, ...]) -> Schedule:
    roles = Role("math", warps, sizes.math_steps()), *sizes.loaders(None, warps=2)
    return sizes.schedule((16 * warps, count), *roles, rings=rings, mma="mma_sync", copies="cp_async")


def _generic(problem: Problem, target: Target) -> Schedule | None:
    sizes = Sizes.of(problem)
    for warps, count, least in _generic_forms(sizes):
        if rings := sizes.rings((16 * warps, count), target.smem_bytes, least):
            return _with_mma_sync(sizes, warps, count, rings)
    return None


def _smallest(problem: Problem, target: Target) -> Schedule | None:
    """For one job alone. The passes say what it lacks."""
    sizes = Sizes.of(problem)
    return _with_mma_sync(sizes, 1, 16, ()) if len(sizes.mixes) + sizes.others == 1 else None


def families(target: Target) -> list[Family]:
    """The quickest first."""
    own: dict[str, list[Family]] = {"wgmma": [_hopper], "tcgen05": [_blackwell]}
    return [*own.get(target.mma, []), _generic, _smallest]
