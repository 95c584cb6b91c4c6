"""Which entry serves a call, and the default schedule of each entry on each target."""

from __future__ import annotations

from dataclasses import dataclass

from ..compiler.graph import KEYS, Problem, in_order
from ..compiler.schedule import Ring, Role, Schedule
from ..compiler.targets import Target

SOFTMAX = ("weights", "sum", "narrow", "totals")
LOADS = ("load.q", "load.k", "load.v")
WIDENS = ("widen.q", "widen.k", "widen.v")
SHORT_ROWS = 64  # queries are short if those of a whole group of heads fit in this many rows
LONG_ROWS = 128
# Below these cache lengths, the launch that combines splits costs more than splitting saves.
SPLIT_SHORT_FROM, SPLIT_LONG_FROM = 512, 4096


RESCALE_THRESHOLD = 8.0
# Registers of a math, a widening and a loading thread, by the math warpgroups and whether there is widening.
HOPPER_REGISTERS = {
    (1, False): (None, None, None),
    (2, False): (232, None, 40),
    (3, False): (160, None, 32),
    (1, True): (232, 128, 72),
    (2, True): (200, 64, 48),
}


@dataclass(frozen=True)
class Needs:
    depth: int
    value_depth: int
    widens: bool  # some operand is stored narrower than the MMA takes it
    is_f32: bool
    short: bool
    page_size: int | None
    reads_arrays: bool  # which takes registers, in the planner and in the softmax

    @staticmethod
    def of(problem: Problem, short_queries: bool) -> Needs:
        nodes = list(in_order(problem.output))
        operands = [node for node in nodes if node.op == "operand"]
        reads_arrays = any(node.op == "lookup" and node.shape[1] == KEYS for node in nodes)
        depth = max((node.attrs["depth"] for node in operands if node.shape[0] != KEYS), default=1)
        widens = any(node.attrs["stored"] != node.dtype for node in operands)
        return Needs(
            depth,
            problem.output.shape[1],
            widens,
            operands[0].dtype == "f32",
            short_queries,
            problem.page_size,
            reads_arrays,
        )

    @property
    def deepest(self) -> int:
        return max(self.depth, self.value_depth)


def _whole_group(group: int) -> int:
    return min(1 << (group - 1).bit_length(), SHORT_ROWS)


def choose_entry(
    *,
    q_heads: int,
    kv_heads: int,
    batch: int,
    max_q_len: int,
    total_q: int = 0,
    max_kv_len: int,
    sm_count: int,
    num_splits: int | None,
    batch_invariant: bool,
) -> tuple[bool, bool]:
    """Return whether queries are short, and whether keys may be split."""
    rows_per_token, total_q = _whole_group(q_heads // kv_heads), total_q or batch * max_q_len
    if batch_invariant:
        return max_q_len * rows_per_token <= SHORT_ROWS, True
    short = min(max_q_len, total_q // batch) * rows_per_token <= SHORT_ROWS
    if num_splits:
        return short, num_splits > 1
    if short:
        return True, max_kv_len >= SPLIT_SHORT_FROM
    # Few items leave SMs idle, and in a ragged batch one item may have most of the keys.
    may_idle = total_q * q_heads < 2 * sm_count * LONG_ROWS or total_q != batch * max_q_len
    return False, may_idle and max_kv_len >= max(SPLIT_LONG_FROM, 2 * max_q_len)


def default_schedule(
    problem: Problem, target: Target, *, short_queries: bool = False, split_keys: bool = False
) -> Schedule:
    needs = Needs.of(problem, short_queries)
    if needs.is_f32 or target.mma == "mma_sync":
        schedule = generic(needs)
    elif target.mma == "tcgen05":
        schedule = blackwell_pair(needs) if needs.deepest > 192 else blackwell(needs)
    else:
        schedule = hopper(needs)
    # Where some sequences may have few queries, heads share a tile so that the cache is read once.
    group = problem.q_heads // problem.kv_heads
    serves = split_keys or problem.ragged_queries or problem.page_size
    packed_heads = _whole_group(group) if short_queries else min(group & -group, 16) if serves else 1
    return schedule.replace(packed_heads=min(packed_heads, schedule.query_rows), split_keys=split_keys)


def _widener(needs: Needs, registers: int | None, warps: int = 4) -> tuple[Role, ...]:
    return (Role("widen", warps, WIDENS, registers),) if needs.widens else ()


def _loaders(needs: Needs, registers: int | None) -> tuple[Role, ...]:
    """One warp issues a page's copies too slowly to keep up with both K and V."""
    if needs.page_size is None:
        return (Role("load", 1, ("plan", *LOADS), registers),)
    return Role("load", 1, ("plan", "load.q", "load.k"), registers), Role("values", 1, ("load.v",), registers)


def _hopper_tiles(needs: Needs) -> tuple[int, int, int]:
    """Return the math warpgroups, the keys in a tile, and the slots in each ring of K and V."""
    deepest = needs.deepest
    if deepest > 256:
        return (1, 16, 2) if needs.widens else (1, 32, 2) if needs.short else (1, 64, 1)
    if needs.widens:
        return (1 if needs.short or deepest > 128 else 2), (64 if deepest <= 128 else 32), 4
    if needs.short:
        return (1, 128, 6) if deepest <= 64 else (1, 64, 6) if deepest <= 128 else (1, 64, 3)
    if deepest <= 64 and not needs.reads_arrays:
        return 3, 128, 2
    return 2, (80 if deepest > 192 else 96 if needs.value_depth > 128 else 128), 2


def hopper(needs: Needs) -> Schedule:
    """Warpgroups take turns on the tensor cores, and each one's softmax also runs under its own PV.

    Past 256 columns one warpgroup cannot hold the output, so a second takes half and is sent the weights.
    """
    warpgroups, key_rows, slots = _hopper_tiles(needs)
    column_tiles = 2 if needs.value_depth > 256 else 1
    math, widen, load = HOPPER_REGISTERS[warpgroups * column_tiles, needs.widens]
    steps = ("scores", "rescale", "accumulate", *SOFTMAX, "finish")
    others = [Role("right", 4, ("rescale.1", "accumulate.1", "finish.1"), math)] if column_tiles > 1 else []
    return Schedule(
        query_rows=64 * warpgroups,
        key_rows=key_rows,
        column_tiles=column_tiles,
        roles=(
            Role("math", 4 * warpgroups, steps, math),
            *others,
            *_widener(needs, widen),
            *_loaders(needs, load),
        ),
        lagging=("load.v", "widen.v", "rescale", "accumulate"),
        rings=(
            Ring(("load.k", "load.v"), slots),
            Ring(("widen.k", "widen.v", "narrow"), 2),
            Ring(("load.q",), 1 if needs.deepest > 128 or needs.widens else 2),
        ),
        take_turns=True,
        rescale_threshold=RESCALE_THRESHOLD,
    )


def _cache_ring(needs: Needs) -> Ring:
    """K and V share a ring, unless two roles load them."""
    return Ring(("load.k", "load.v"), 2) if needs.page_size else Ring(("load.k", "load.v"), 4, shared=True)


def _blackwell_roles(needs: Needs, row_tiles: int) -> tuple[Role, ...]:
    """P is handed to the MMA before it is summed, which shortens the tensor cores' wait."""
    softmax = ("weights", "narrow", "sum", "totals")
    if row_tiles == 1:
        return (
            Role("softmax", 4, softmax, 208),
            Role("correction", 4, ("rescale", "finish"), 112),
            *_widener(needs, 112),
            Role("mma", 1, ("scores", "accumulate"), 80),
            *_loaders(needs, 80),
        )
    return (
        *(Role(f"softmax{i}", 4, tuple(f"{step}.{i}" for step in softmax), 192) for i in (0, 1)),
        Role("correction", 4, ("rescale", "finish"), 72),
        Role("mma", 1, ("accumulate.0", "scores.0", "accumulate.1", "scores.1"), 56),
        *_loaders(needs, 56),
    )


def blackwell(needs: Needs) -> Schedule:
    """The tensor cores work on one tile of scores while another's softmax runs. P lies over S."""
    row_tiles = 1 if needs.short or needs.widens else 2
    return Schedule(
        query_rows=128,
        key_rows=64 if needs.deepest > 128 else 128,
        row_tiles=row_tiles,
        roles=_blackwell_roles(needs, row_tiles),
        lagging=("accumulate",) if row_tiles == 2 else ("load.v", "widen.v", "accumulate"),
        rings=(
            _cache_ring(needs),
            Ring(("widen.k", "widen.v"), 3, shared=True),
            Ring(("scores", "narrow"), 2 // row_tiles, space="tmem"),
        ),
        aliases=(("narrow", "scores"),),
        rescale_threshold=RESCALE_THRESHOLD,
        polynomial_share=0.125,
    )


def blackwell_pair(needs: Needs) -> Schedule:
    """Two CTAs share each MMA, and each loads half of K and V. Past depth 256, each has only 64 rows."""
    folded = needs.deepest > 256
    weights = Ring(("narrow",), 1 if needs.widens else 2) if folded else Ring(("narrow",), 2, space="tmem")
    return Schedule(
        query_rows=64 if folded else 128,
        key_rows=64 if needs.widens else 128,
        column_tiles=2 if needs.value_depth > 256 else 1,
        load_columns=256,
        ctas=2,
        roles=_blackwell_roles(needs, row_tiles=1),
        lagging=("load.v", "widen.v", "accumulate"),
        rings=(
            _cache_ring(needs),
            Ring(("widen.k", "widen.v"), 4, shared=True),
            Ring(("scores",), 2, space="tmem"),
            weights,
        ),
        aliases=() if folded else (("narrow", "scores"),),
        rescale_threshold=RESCALE_THRESHOLD,
        polynomial_share=0.125,
        work_queue="static",
    )


def generic(needs: Needs) -> Schedule:
    """cp.async and mma.sync, within the shared memory of the smallest target. A warp's K and V share a ring."""
    row_bytes = max(64, needs.deepest) * (4 if needs.is_f32 else 2)
    key_rows = 64 if row_bytes <= 256 and not needs.short else 32 if row_bytes <= 256 else 16
    key_tiles = column_tiles = warps = 1
    math: tuple[Role, ...]
    if needs.value_depth > 256:  # one warp scores, and each of the others holds some of the output's columns
        column_tiles = -(-needs.value_depth // 192)
        outputs = [(f"rescale.{i}", f"accumulate.{i}", f"finish.{i}") for i in range(column_tiles)]
        math = (
            Role("scores", 1, ("scores", *SOFTMAX)),
            *(Role(f"output{i}", 1, s) for i, s in enumerate(outputs)),
        )
    else:
        if not needs.short:
            warps = 4 if needs.deepest <= 256 else 1
        elif row_bytes <= 512 and not needs.widens:  # each warp takes its own keys
            key_tiles = 4
        steps = ("scores", "weights", "sum", "narrow", "rescale", "accumulate", "totals", "finish")
        math = tuple(
            Role(f"math{i}", warps, tuple(f"{step}.{i}" for step in steps)) for i in range(key_tiles)
        )
    slots = 2 if column_tiles > 1 else 3 if row_bytes > 1024 or key_tiles > 1 else 4
    loads = [(f"load.k.{i}", f"load.v.{i}") for i in range(key_tiles)]
    return Schedule(
        query_rows=16 * warps,
        key_rows=key_rows,
        key_tiles=key_tiles,
        column_tiles=column_tiles,
        mma="mma_sync",
        copies="cp_async",
        roles=(
            *math,
            *_widener(needs, None, warps=2),
            Role("load", 2, ("load.q", "load.k", "load.v")),
            Role("plan", 1, ("plan",)),
        ),
        rings=(
            *(Ring(steps, slots, shared=column_tiles == 1) for steps in loads),
            Ring(("widen.k", "widen.v"), 2),
            Ring(("plan",), 1),
        ),
    )
