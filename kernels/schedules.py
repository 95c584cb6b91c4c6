"""The default schedule for each kind of problem on each target."""

from __future__ import annotations

from dataclasses import dataclass

from ..compiler.graph import KEYS, Problem, in_order
from ..compiler.schedule import Ring, Role, Schedule
from ..compiler.targets import Target
from ..errors import CompileError

SOFTMAX = ("weights", "sum", "narrow", "totals")
LOADS = ("plan", "load.q", "load.k", "load.v")
SHORT_ROWS = 64  # queries are short if those of a whole group of heads fit in this many rows


@dataclass(frozen=True)
class Sizes:
    depth: int
    value_depth: int
    group: int
    widens: bool  # the cache is narrower than the MMA's operands

    @staticmethod
    def of(problem: Problem) -> Sizes:
        operands = [node for node in in_order(problem.output) if node.op == "operand"]
        depth = max((node.attrs["depth"] for node in operands if node.shape[0] != KEYS), default=1)
        widens = any(node.attrs["stored"] != node.dtype for node in operands)
        return Sizes(depth, problem.output.shape[1], problem.q_heads // problem.kv_heads, widens)

    @property
    def deepest(self) -> int:
        return max(self.depth, self.value_depth)


def _packed(group: int) -> int:
    return min(1 << (group - 1).bit_length(), SHORT_ROWS)


def choose_entry(
    *,
    q_heads: int,
    kv_heads: int,
    batch: int,
    max_q_len: int,
    max_kv_len: int,
    sm_count: int,
    num_splits: int | None,
    batch_invariant: bool,
) -> tuple[bool, bool]:
    """Return whether queries are short, and whether keys are split."""
    return max_q_len * _packed(q_heads // kv_heads) <= SHORT_ROWS and not batch_invariant, False


def default_schedule(
    problem: Problem, target: Target, *, short_queries: bool = False, split_keys: bool = False
) -> Schedule:
    sizes = Sizes.of(problem)
    if target.mma == "tcgen05":
        schedule = blackwell(sizes, short_queries)
    elif sizes.value_depth > 256 or sizes.depth > 256:
        schedule = hopper_split_columns(sizes)
    else:
        schedule = hopper(sizes, short_queries)
    return schedule.replace(packed_heads=_packed(sizes.group) if short_queries else 1)


def _feeders(sizes: Sizes, registers: int | None, widen_registers: int | None) -> tuple[Role, ...]:
    widen = (Role("widen", 4, ("widen.k", "widen.v"), widen_registers),) if sizes.widens else ()
    return *widen, Role("load", 1, LOADS, registers)


def hopper(sizes: Sizes, short_queries: bool) -> Schedule:
    """Warpgroups take turns on the tensor cores, and each one's softmax also runs under its own PV."""
    math = ("scores", "rescale", "accumulate", *SOFTMAX, "finish")
    if short_queries or (sizes.widens and sizes.deepest > 128):
        warpgroups, registers, key_rows, depth = 1, (None, None, None), 128 if sizes.deepest <= 128 else 64, 3
        if sizes.widens:
            registers, depth = (232, 88, 152), 2
    elif sizes.widens:
        warpgroups, registers, key_rows, depth = 2, (192, 56, 72), 64, 2
    elif sizes.deepest <= 64:
        warpgroups, registers, key_rows, depth = 3, (152, 56, None), 128, 2
    else:
        warpgroups, registers, depth = 2, (224, 56, None), 2
        key_rows = 80 if sizes.deepest > 192 else 96 if sizes.value_depth > 128 else 128
    return Schedule(
        query_rows=64 * warpgroups,
        key_rows=key_rows,
        roles=(Role("math", 4 * warpgroups, math, registers[0]), *_feeders(sizes, *registers[1:])),
        lagging=("load.v", "widen.v", "rescale", "accumulate"),
        rings=(
            Ring(("load.k", "load.v", "widen"), depth),
            Ring(("load.q",), 2 if sizes.depth <= 128 and not sizes.widens else 1),
        ),
        take_turns=True,
    )


def hopper_split_columns(sizes: Sizes) -> Schedule:
    """One warpgroup cannot hold the output, so a second takes half of its columns and is sent the weights."""
    registers = (192, 192, 56, 72) if sizes.widens else (224, 224, 56, None)
    return Schedule(
        query_rows=64,
        key_rows=32,
        column_tiles=2,
        roles=(
            Role("left", 4, ("scores", "rescale.0", "accumulate.0", *SOFTMAX, "finish.0"), registers[0]),
            Role("right", 4, ("rescale.1", "accumulate.1", "finish.1"), registers[1]),
            *_feeders(sizes, *registers[2:]),
        ),
        lagging=("load.v", "widen.v", "rescale", "accumulate"),
        rings=(Ring(("load.k", "load.v", "narrow"), 2),),
    )


def blackwell(sizes: Sizes, short_queries: bool) -> Schedule:
    """The tensor cores work on one tile of scores while another's softmax runs."""
    if sizes.deepest > 256:
        raise CompileError("depths past 256 have no schedule yet")
    two_tiles = sizes.deepest <= 192 and not (short_queries or sizes.widens)
    softmax = ("weights", "narrow", "sum", "totals")
    if two_tiles:
        softmaxes = [Role(f"softmax{i}", 4, tuple(f"{step}.{i}" for step in softmax), 192) for i in (0, 1)]
        mma, registers = ("accumulate.0", "scores.0", "accumulate.1", "scores.1"), (80, 48)
    else:
        softmaxes = [Role("softmax", 4, softmax, 224)]
        mma, registers = ("scores", "accumulate"), (112, 64)
    *widen, load = _feeders(sizes, registers[1], 112)
    score_slots = 1 if two_tiles else 2
    return Schedule(
        query_rows=128,
        key_rows=64 if sizes.deepest > 128 else 128,
        row_tiles=len(softmaxes),
        roles=(
            *softmaxes,
            Role("correction", 4, ("rescale", "finish"), registers[0]),
            *widen,
            Role("mma", 1, mma, registers[1]),
            load,
        ),
        lagging=("accumulate",) if two_tiles else ("load.v", "widen.v", "accumulate"),
        rings=(
            Ring(("load.k", "load.v"), 4, shared=True),
            Ring(("widen.k", "widen.v"), 2, shared=True),
            Ring(("scores",), score_slots, space="tmem"),
            Ring(("narrow",), score_slots, space="tmem"),
        ),
        aliases=(("narrow", "scores"),),
        rescale_threshold=8.0,
        polynomial_share=0.125,
    )
