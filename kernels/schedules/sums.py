"""Schedules for the programs of a backward pass: they multiply plain arrays and sum, or have no loop."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import product

from attnc.compiler.graph import KEYS, QUERIES, Node, Problem, in_order, unsliced, without_repeats
from attnc.compiler.schedule import Ring, Role, Schedule
from attnc.compiler.targets import Target
from attnc.dialects.axes import EXTENTS, other_axis
from attnc.dtypes import ELEMENT_BYTES
from attnc.runtime.signature import Lists

from .lists import packed_heads_for, shared_rows

Family = Callable[[Problem, Target], Schedule | None]  # None if the program does not fit

OTHER_BYTES = 3072  # barriers, the plan's messages and the vectors
OTHER_REGISTERS = 24
MATH, LOADING = 232, 40  # registers of a thread on Hopper
ON_PAIRS, LAST = ("weights", "sum", "narrow"), ("totals", "finish")
PLAIN = ("scores", *ON_PAIRS, "accumulate")


@dataclass(frozen=True)
class Sizes:
    resident: str
    held: dict[str, int]  # bytes of a row of each resident array
    streamed: dict[str, int]
    vectors: tuple[str, ...]  # the streamed ones
    products: tuple[str, ...]  # by their streamed arrays
    mixes: tuple[Node, ...]
    others: int  # sums and scatters with no accumulator
    added: int  # padded columns of a mix over the resident axis
    reads_tables: bool  # at each pair
    element_bytes: int
    lists: Lists | None  # of streamed blocks
    group: int  # heads that may share a resident tile

    @staticmethod
    def of(problem: Problem) -> Sizes:
        nodes = list(in_order(*without_repeats(problem.roots)))
        streamed = EXTENTS[other_axis(problem.resident)]
        operands = [node for node in nodes if node.op == "operand"]
        held, passing = (
            {x.attrs["array"]: _row_bytes(x) for x in operands if (streamed in x.shape) == side}
            for side in (False, True)
        )
        mixes = tuple(node for node in nodes if node.op == "mix" and streamed not in node.shape)
        added = [output.value.columns for output in problem.outputs if output.adds]
        return Sizes(
            problem.resident,
            held,
            passing,
            tuple(node.attrs["array"] for node in nodes if node.op == "vector" and streamed in node.shape),
            tuple(
                _array(arg) for x in nodes if x.op == "contract" for arg in x.args if streamed in arg.shape
            ),
            mixes,
            len(problem.outputs) + len(problem.scatters) - len(mixes) - len(added),
            sum(columns + -columns % 64 for columns in added),
            any(node.op == "lookup" and node.shape == (QUERIES, KEYS) for node in nodes),
            max((ELEMENT_BYTES[node.attrs["stored"]] for node in operands), default=2),
            (problem.keys if problem.resident == "query" else problem.queries).lists,
            problem.q_heads // problem.kv_heads if problem.resident == "query" else 1,
        )

    def columns(self, unit: int) -> int:
        return sum(mix.columns + -mix.columns % unit for mix in self.mixes)

    @property
    def mixed(self) -> list[str]:
        """The streamed array of each mix."""
        return [_array(mix.args[1]) for mix in self.mixes]

    def counts(self, *wanted: int) -> list[int]:
        """Return those counts of streamed rows that TMA can load as tiles."""
        return [count for count in wanted if not (self.lists and self.lists.block % count)]

    def fills(self, rows: int) -> bool:
        """Whether enough resident rows share their lists to be worth a tile of so many."""
        return not self.lists or 2 * shared_rows(self.lists, self.group) >= rows

    def pair_words(self, streamed_rows: int, weights: int = 0) -> float:
        """The words that a row has live at once: its products, and so many tiles of rounded `weights`."""
        tiles = max(1, len(self.products)) + self.others + self.reads_tables / 2
        return streamed_rows * (tiles + weights * self.element_bytes / 4)

    def rings(
        self, rows: tuple[int, int], room: int, least: int = 2, late: Collection[str] = ()
    ) -> tuple[Ring, ...] | None:
        """Return rings for the loads in `room` bytes, with `least` slots for each streamed array or more.

        An array that a product reads, and a `late` mix a trip after it, needs one more.
        """
        for held_slots, slots in ((2, 3), (2, 2), (1, 3), (1, 2), (1, 1)):
            depths = dict.fromkeys(self.held, held_slots)
            depths |= {x: max(slots, least + (x in late and x in self.products)) for x in self.streamed}
            sizes = {
                x: size * count
                for each, count in zip((self.held, self.streamed), rows)
                for x, size in each.items()
            }
            if sum(sizes[array] * depth for array, depth in depths.items()) + OTHER_BYTES <= room:
                return tuple(Ring((f"load.{array}",), depth) for array, depth in depths.items())
        return None

    def schedule(self, rows: tuple[int, int], *roles: Role, **fields: object) -> Schedule:
        query_rows, key_rows = rows if self.resident == "query" else rows[::-1]
        schedule = Schedule(query_rows, key_rows, roles).replace(**fields)
        return (
            schedule.replace(packed_heads=packed_heads_for(self.lists, schedule, self.group))
            if self.lists
            else schedule
        )

    def loaders(self, registers: int | None) -> tuple[Role, ...]:
        """The role that streams also plans, and so claims the next item no sooner than it must.

        Its copies must not wait behind those of the resident arrays, nor behind a vector's ordinary loads.
        """
        held = tuple(f"load.{array}" for array in self.held)
        vectors = tuple(f"{kind}.{array}" for kind in ("load", "offer") for array in self.vectors)
        others = (
            Role(name, 1, steps, registers) for name, steps in (("held", held), ("vectors", vectors)) if steps
        )
        return Role("load", 1, ("plan", "load"), registers), *others

    def lagging(self) -> tuple[str, ...]:
        """For mixes that are a trip late."""
        return "accumulate", *(f"load.{x}" for x in dict.fromkeys(self.mixed) if x not in self.products)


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
    forms = (_fused,) if sizes.added else (_lagged, _by_rows, _by_columns)
    found = (
        form(sizes, target.smem_bytes) for form in forms if sizes.element_bytes == 2 and sizes.fills(128)
    )
    return next(filter(None, found), None)


def _has_registers(sizes: Sizes, streamed_rows: int, weights: int = 0) -> bool:
    return (sizes.columns(32) + sizes.pair_words(streamed_rows, weights)) / 2 + OTHER_REGISTERS <= MATH


def _in_turns(sizes: Sizes, count: int, steps: tuple[str, ...], *others: Role, **fields: object) -> Schedule:
    """Two warpgroups have 64 rows each. One's work on the pairs runs under the other's MMAs."""
    roles = Role("math", 8, (*steps, *LAST), MATH), *sizes.loaders(LOADING), *others
    return sizes.schedule((128, count), *roles, take_turns=True, **fields)


def _fused(sizes: Sizes, room: int) -> Schedule | None:
    """Both warpgroups put their weights in shared memory, and each then multiplies all of them.

    What reads them there is a trip late, so neither waits for the other.
    """
    count = {64: 128, 128: 64}.get(sizes.added, 0)  # either way, each warpgroup gets 64 x 64 of the product
    weights, contribution = 128 * count * 2, count * sizes.added * 4
    rings = sizes.rings((128, count), room - 2 * weights - contribution, late=sizes.mixed[-1:])
    if not (count and rings and _has_registers(sizes, count) and len(set(sizes.mixed)) == len(sizes.mixes)):
        return None
    last = f"accumulate.{sizes.mixed[-1]}"
    return _in_turns(
        sizes,
        count,
        ("scores", last, *ON_PAIRS, "contribute", "accumulate", "publish", "offer"),
        Role("add", 1, ("add",), LOADING),
        lagging=(last, "contribute", "offer", "add"),
        rings=(*rings, Ring(("publish",), 2)),
    )


def _lagged(sizes: Sizes, room: int) -> Schedule | None:
    """One mix is a trip late, and runs under the work on the next pairs."""
    for count in sizes.counts(128, 96, 64) if len(sizes.mixes) == 1 and sizes.products else ():
        if _has_registers(sizes, count, 1) and (rings := sizes.rings((128, count), room, late=sizes.mixed)):
            return _in_turns(
                sizes, count, ("scores", "accumulate", *ON_PAIRS), rings=rings, lagging=sizes.lagging()
            )
    return None


def _by_rows(sizes: Sizes, room: int) -> Schedule | None:
    """Below 64 streamed rows, shared memory starves the MMAs. Two mixes then do better in a launch each."""
    for count in sizes.counts(128, 96, 64, *((48, 32) if len(sizes.mixes) < 2 else ())):
        if _has_registers(sizes, count) and (rings := sizes.rings((128, count), room)):
            return _in_turns(sizes, count, PLAIN, rings=rings)
    return None


def _by_columns(sizes: Sizes, room: int) -> Schedule | None:
    """One warpgroup cannot hold the accumulator, so a second takes half and is sent the weights."""
    tiles = 2 if sizes.columns(64) > 256 else 1
    if len(sizes.mixes) + sizes.others > 1 or sizes.columns(64) > 512:
        return None
    # With one slot a ring, half a tile can be refilled while the other half is read.
    half = -(-sizes.columns(64) // 128) * 64 if tiles > 1 and sizes.mixes[0].args[1].op == "operand" else None
    for count, least in ((64, 2), (32, 2), (32, 1), (16, 2), (16, 1)):
        if sizes.counts(count) and (rings := sizes.rings((64, count), room - (tiles - 1) * 64 * 128, least)):
            right = [Role("right", 4, ("accumulate.1", "finish.1"), MATH)] * (tiles - 1)
            roles = Role("math", 4, (*PLAIN, *LAST), MATH), *right, *sizes.loaders(LOADING)
            return sizes.schedule((64, count), *roles, rings=rings, column_tiles=tiles, load_columns=half)
    return None


def _blackwell(problem: Problem, target: Target) -> Schedule | None:
    """The tensor cores make the next tile's products, and sum the last one's, while a tile is weighed."""
    sizes = Sizes.of(problem)
    if sizes.added or sizes.element_bytes != 2 or not (sizes.mixes and sizes.products and sizes.fills(128)):
        return None
    for count, slots in product(sizes.counts(64, 32), (2, 1)):
        in_slots = len(sizes.products) * count + len(sizes.mixes) * max(32, count // 2)
        fits = sizes.columns(64) + slots * in_slots <= target.tmem_columns
        fits &= sizes.pair_words(count, len(sizes.mixes) - 1) + OTHER_REGISTERS <= MATH
        if fits and (rings := sizes.rings((128, count), target.smem_bytes, late=sizes.mixed)):
            return sizes.schedule(
                (128, count),
                Role("weights", 4, (*ON_PAIRS, "totals"), MATH),
                Role("finish", 4, ("finish",), 112),
                Role("mma", 1, ("scores", "accumulate"), 80),
                *sizes.loaders(80),
                lagging=sizes.lagging(),
                rings=(*rings, Ring(("scores", "narrow"), slots, space="tmem")),
            )
    return None


def _generic_forms(sizes: Sizes) -> Iterator[tuple[int, int, int]]:
    """Warps, streamed rows, and the fewest slots."""
    counts = sizes.counts(64, 32, 16) or (32, 16)  # otherwise the rows are gathered
    # A list of tokens keeps its place, its length and its holes in registers too.
    others = 2 * OTHER_REGISTERS + 16 * bool(sizes.lists and sizes.lists.follow_rows)
    for least, warps, count in () if sizes.added else product((2, 1), (4, 2, 1), counts):
        if (sizes.columns(32) + sizes.pair_words(count)) / 2 + others <= 248 and (
            warps == 1 or sizes.fills(16 * warps)
        ):
            yield warps, count, least


def _with_mma_sync(sizes: Sizes, warps: int, count: int, rings: tuple[Ring, ...]) -> Schedule:
    roles = Role("math", warps, (*PLAIN, *LAST)), *sizes.loaders(None)
    return sizes.schedule((16 * warps, count), *roles, rings=rings, mma="mma_sync", copies="cp_async")


def _generic(problem: Problem, target: Target) -> Schedule | None:
    sizes = Sizes.of(problem)
    for warps, count, least in _generic_forms(sizes):
        if rings := sizes.rings((16 * warps, count), target.sure_smem_bytes, least):
            return _with_mma_sync(sizes, warps, count, rings)
    return None


def _within_registers(problem: Problem, target: Target) -> Schedule | None:
    """Declines wide sums, so that they are cut by columns. Its tiles may not fit every GPU of the target."""
    return _smallest(problem, target) if Sizes.of(problem).columns(32) <= 256 else None


def _smallest(problem: Problem, target: Target) -> Schedule | None:
    """For one job alone. The passes say what it lacks."""
    sizes = Sizes.of(problem)
    return _with_mma_sync(sizes, 1, 16, ()) if len(sizes.mixes) + sizes.others == 1 else None


def families(target: Target) -> list[Family]:
    """The quickest first."""
    own: dict[str, list[Family]] = {"wgmma": [_hopper], "tcgen05": [_blackwell]}
    return [*own.get(target.mma, []), _generic, _within_registers, _smallest]
