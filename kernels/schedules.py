"""The default schedule for each kind of problem on each target."""

from __future__ import annotations

from dataclasses import dataclass

from ..compiler.graph import KEYS, Problem, in_order
from ..compiler.schedule import Ring, Role, Schedule
from ..compiler.targets import Target
from ..errors import CompileError

SOFTMAX_STEPS = ("weights", "sum", "narrow", "totals")
LOAD_STEPS = ("plan", "load.q", "load.k", "load.v", "load")


@dataclass(frozen=True)
class Sizes:
    depth: int
    value_depth: int

    @staticmethod
    def of(problem: Problem) -> Sizes:
        nodes = list(in_order(problem.output))
        depth = max(node.attrs["depth"] for node in nodes if node.op == "operand" and node.shape[0] != KEYS)
        return Sizes(depth, problem.output.shape[1])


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
    return False, False


def default_schedule(
    problem: Problem, target: Target, *, short_queries: bool = False, split_keys: bool = False
) -> Schedule:
    sizes = Sizes.of(problem)
    if max(sizes.depth, sizes.value_depth) > 192:
        raise CompileError("depths past 192 have no schedule yet")
    return (blackwell if target.mma == "tcgen05" else hopper)(sizes)


def hopper(sizes: Sizes) -> Schedule:
    """Warpgroups take turns on the tensor cores, and each one's softmax also runs under its own PV."""
    warpgroups, registers, load_registers = (
        (3, 152, 56) if max(sizes.depth, sizes.value_depth) <= 64 else (2, 224, 56)
    )
    return Schedule(
        query_rows=64 * warpgroups,
        key_rows=96 if sizes.value_depth > 128 else 128,
        roles=(
            Role(
                "math",
                4 * warpgroups,
                ("scores", "rescale", "accumulate", *SOFTMAX_STEPS, "finish"),
                registers,
            ),
            Role("load", 1, LOAD_STEPS, load_registers),
        ),
        lagging=("load.v", "rescale", "accumulate"),
        rings=(Ring(("load.k", "load.v"), 2), Ring(("load.q",), 2 if sizes.depth <= 128 else 1)),
        take_turns=True,
    )


def blackwell(sizes: Sizes) -> Schedule:
    """Two query tiles: the tensor cores work on one while the other's softmax runs."""
    deep = max(sizes.depth, sizes.value_depth) > 128
    softmax = ("weights", "narrow", "sum", "totals")
    return Schedule(
        query_rows=128,
        key_rows=64 if deep else 128,
        row_tiles=2,
        roles=(
            *(Role(f"softmax{i}", 4, tuple(f"{step}.{i}" for step in softmax), 192) for i in (0, 1)),
            Role("correction", 4, ("rescale", "finish"), 72),
            Role("mma", 1, ("accumulate.0", "scores.0", "accumulate.1", "scores.1"), 56),
            Role("load", 1, LOAD_STEPS, 56),
        ),
        lagging=("accumulate",),
        rings=(Ring(("load.k", "load.v"), 4, shared=True), Ring(("narrow",), 1, space="tmem")),
        aliases=(("narrow", "scores"),),
        rescale_threshold=8.0,
        polynomial_share=0.125,
    )
