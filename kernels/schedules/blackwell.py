"""Schedules for tcgen05."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from attnc.compiler.schedule import Ring, Role, Schedule

from .needs import Needs, loaders, own_queries, widener
from .swapped import suits_tensor_memory, swapped_in_tensor_memory

RESCALE_THRESHOLD = 8.0
BOX_ROWS = 8  # TMA starts copies of fewer rows too slowly for the memory's rate
MOST_HELD_COLUMNS = 384  # with 64 rows, they fill what an output of 512 and a tile of scores leave


def blackwell_families(needs: Needs) -> Iterator[Callable[[Needs], Schedule]]:
    gathers = not needs.has_boxes_of(BOX_ROWS)
    widens = needs.widens and not needs.is_plain_fp8
    if needs.is_latent and needs.group > 64 and not (gathers or widens):
        yield blackwell_latent_pair
    # Widening is dear enough that a pair which does it once pays even with half of its rows empty.
    can_halve = needs.is_latent and needs.has_even_pieces and not needs.is_plain_fp8
    if can_halve and needs.group > (32 if widens else 64):
        yield blackwell_latent_halves
    if suits_tensor_memory(needs) and not (needs.is_latent and needs.is_plain_fp8):
        yield swapped_in_tensor_memory
    is_deep = needs.deepest > (256 if gathers else 192) and needs.suits_pairs
    family = blackwell_latent if needs.is_latent else blackwell_pair if is_deep else blackwell
    yield (lambda each: gathering(each, family(each))) if gathers else family


def gathering(needs: Needs, schedule: Schedule) -> Schedule:
    """A warpgroup copies rows by cp.async. Where another widens them, only two warps are left to."""
    math = [role for role in schedule.roles if role.name in ("softmax", "correction", "widen", "mma")]
    *warpgroups, mma = math
    if len(warpgroups) > 2:
        if schedule.ctas > 1:  # its softmax has few scores, and its copies have many addresses
            *warpgroups, mma = (replace(x, registers=budget) for x, budget in zip(math, (176, 112, 112, 112)))
        copiers = [Role("load", 2, ("load", "load.v"), mma.registers)]
    else:
        warpgroups = [replace(role, registers=budget) for role, budget in zip(warpgroups, (208, 96))]
        both = [Role("load", 2, ("load",), 128), Role("values", 2, ("load.v",), 128)]
        copiers = [Role("load", 4, ("load",), 128)] if needs.keys_are_values else both
    roles = (*warpgroups, *copiers, mma, Role("plan", 1, ("plan",), mma.registers))
    return schedule.replace(roles=roles, copies="cp_async", rings=(*schedule.rings, Ring(("plan",), 1)))


def _cache_rings(needs: Needs) -> tuple[Ring, ...]:
    """K and V share a ring, unless two roles load them."""
    if needs.page_size or not needs.has_boxes_of(BOX_ROWS):
        return Ring(("load.k",), 2, shared=True), Ring(("load.v",), 2, shared=True)
    return (Ring(("load.k", "load.v"), 4, shared=True),)


def _blackwell_roles(needs: Needs, row_tiles: int) -> tuple[Role, ...]:
    """P is handed to the MMA before it is summed, which shortens the tensor cores' wait."""
    softmax = (*own_queries(needs), "weights", "narrow", "sum", "totals")
    if row_tiles == 1:
        return (
            Role("softmax", 4, softmax, 208 if needs.widens or not needs.is_latent else 240),
            Role("correction", 4, ("rescale", "finish"), 112),
            *widener(needs, 112),
            Role("mma", 1, ("scores", "accumulate"), 80),
            *loaders(needs, 80, share_ring=not needs.page_size),
        )
    load, *values = loaders(needs, 40, share_ring=not needs.page_size)
    # 40 registers do not hold both a loader and a planner that reads arrays.
    planner = (replace(load, steps=load.steps[1:]), Role("plan", 1, ("plan",), 40))
    return (
        Role("correction", 4, ("rescale", "finish"), 72),  # next to the small roles, it makes ptxas spill
        *(Role(f"softmax{i}", 4, tuple(f"{step}.{i}" for step in softmax), 200) for i in (0, 1)),
        Role("mma", 1, ("accumulate.0", "scores.0", "accumulate.1", "scores.1"), 40),
        *(planner if needs.reads_arrays else (load,)),
        *values,
    )


def _polynomial_share(needs: Needs) -> float:
    """More goes to the FMA units where the special functions are estimated to be the limit."""
    return 0.25 if not needs.short and (needs.scores_by_function or needs.deepest <= 64) else 0.125


def blackwell(needs: Needs) -> Schedule:
    """The tensor cores work on one tile of scores while another's softmax runs. P lies over S."""
    is_light = needs.is_regular and not needs.widens and needs.deepest <= 192 and needs.has_boxes_of(BOX_ROWS)
    row_tiles = 2 if is_light and not needs.short else 1
    # With 64 keys a tile, shared memory is the estimated limit. In a pair, a CTA reads half of K and V.
    # Each half of V is padded to 64 columns, so TMEM holds two outputs only to depth 128.
    pairs = row_tiles == 2 and needs.value_depth <= 128 < needs.depth and not needs.page_size
    ctas = 2 if pairs and needs.suits_pairs else 1
    return Schedule(
        query_rows=128,
        key_rows=64 if needs.deepest > 128 else 128,
        row_tiles=row_tiles,
        roles=_blackwell_roles(needs, row_tiles),
        lagging=("accumulate",) if row_tiles == 2 else ("load.v", "widen.v", "accumulate"),
        rings=(
            *_cache_rings(needs),
            Ring(("widen.k", "widen.v"), 3, shared=True),
            Ring(("scores", "narrow") if needs.is_regular else ("scores",), 2 // row_tiles, space="tmem"),
            Ring(("weights",), 2 // row_tiles),  # a correction is used before its slot's next scores come
            *([Ring(("plan",), 1)] if needs.reads_arrays else []),  # or it claims items far ahead
            *([Ring(("totals",), 1)] if needs.computes_queries else []),  # their tiles fill shared memory
        ),
        aliases=(("narrow", "scores"),) if needs.is_regular else (),
        rescale_threshold=RESCALE_THRESHOLD,
        polynomial_share=_polynomial_share(needs),
        ctas=ctas,
        work_queue="static" if ctas > 1 else "dynamic",
    )


def blackwell_pair(needs: Needs) -> Schedule:
    """Two CTAs share each MMA, and each loads half of K and V.

    Past depth 256, each has only 64 rows, and shared memory is the limit. So Q then lies in tensor
    memory, if need be in place of a second tile of scores.
    """
    folded = needs.deepest > 256
    held = min(needs.depth // 64 * 64, MOST_HELD_COLUMNS) if folded and not needs.short else 0
    has_one_slot = held + needs.value_depth + -needs.value_depth % 128 > 768 and not needs.widens
    softmax, *others = _blackwell_roles(needs, row_tiles=1)
    weights = Ring(("narrow",), 1 if needs.widens else 2) if folded else Ring(("narrow",), 2, space="tmem")
    return Schedule(
        query_rows=64 if folded else 128,
        key_rows=64 if needs.widens else 128,
        column_tiles=2 if needs.value_depth > 256 else 1,
        load_columns=256,
        ctas=2,
        held_columns=held,
        roles=(replace(softmax, steps=("hold",) * bool(held) + softmax.steps), *others),
        lagging=("load.v", "widen.v", "accumulate"),
        rings=(
            *_cache_rings(needs),
            Ring(("widen.k", "widen.v"), 4, shared=True),
            Ring(("scores",), 1 if has_one_slot else 2, space="tmem"),
            weights,
        ),
        aliases=() if folded else (("narrow", "scores"),),
        rescale_threshold=RESCALE_THRESHOLD,
        polynomial_share=_polynomial_share(needs),
        work_queue="static",
    )


def blackwell_latent(needs: Needs) -> Schedule:
    """Weight-stationary MMAs of 64 rows; or of 32, for as few heads and tokens or to leave room for widening.

    The cache tile comes in three pieces, so that the first is refilled while the last is still being read.
    """
    widens = needs.widens and not needs.is_plain_fp8
    return Schedule(
        query_rows=32 if widens or needs.group * (needs.most_queries or 2) <= 32 else 64,
        key_rows=64,
        column_tiles=2,
        load_columns=256,
        fp8_mma=needs.is_plain_fp8,
        roles=_blackwell_roles(replace(needs, widens=widens), row_tiles=1),
        lagging=("accumulate",),
        rings=(
            Ring(("load.k",), 4 if needs.is_plain_fp8 else 1 if widens else 2),
            Ring(("widen.k", "widen.k_rope"), 2),
            Ring(("narrow",), 2 if needs.is_plain_fp8 else 1),
            Ring(("scores",), 2, space="tmem"),
        ),
        rescale_threshold=0.0 if needs.is_plain_fp8 else RESCALE_THRESHOLD,
    )


def blackwell_latent_pair(needs: Needs) -> Schedule:
    """Each CTA has 64 heads, half of the keys' rows and half of the values' columns.

    Each tile reads all of Q from shared memory, which is the limit, so tiles are as long as will fit. Keys
    and values take turns on the tensor cores, so one slot for each piece lets the other's be refilled.
    """
    *roles, load = _blackwell_roles(replace(needs, widens=False), row_tiles=1)
    return Schedule(
        query_rows=64,
        key_rows=256 if needs.is_plain_fp8 else 128,
        column_tiles=2,
        load_columns=256,
        ctas=2,
        packed_heads=128,
        fp8_mma=needs.is_plain_fp8,
        roles=(*roles, replace(load, steps=("plan", "load", "load.k.mixed"))),
        lagging=("load.k.mixed", "accumulate"),
        rings=(Ring(("narrow",), 2 if needs.is_plain_fp8 else 1), Ring(("scores",), 2, space="tmem")),
        rescale_threshold=0.0 if needs.is_plain_fp8 else RESCALE_THRESHOLD,
        work_queue="static",
    )


def blackwell_latent_halves(needs: Needs) -> Schedule:
    """Each CTA has 64 heads, and half of every key's columns, so it copies and widens them just once.

    Q lies in tensor memory, and passes through one slot on its way. Another warp loads keys meanwhile.
    """
    gathers = not needs.has_boxes_of(BOX_ROWS)
    queries = (tile.step for tile in needs.tiles if tile.is_resident and tile.step.startswith("load"))
    copiers = Role("keys", 1, ("load",), 112), *loaders(needs, 112)[1:]
    if gathers:
        copiers = (Role("keys", 2, tuple(step for role in copiers for step in role.steps), 112),)
    rings: tuple[Ring, ...] = (Ring(("load.k",), 4),)
    if needs.widens:
        widens_rope = needs.joins_keys or any(tile.step == "widen.k_rope" for tile in needs.tiles)
        rings = (
            Ring(("load.k", "load.k_rope") if widens_rope else ("load.k",), 5, shared=True),
            Ring(("widen.k", "widen.k_rope" if widens_rope else "load.k_rope"), 3),
        )
    return Schedule(
        query_rows=64,
        key_rows=64,
        column_tiles=2,
        load_columns=256,
        ctas=2,
        halve_depth=True,
        packed_heads=128 if needs.group > 64 else 1,
        copies="cp_async" if gathers else "tma",
        roles=(
            Role("softmax", 4, ("widen.q", "hold", "weights", "narrow", "sum", "totals"), 168),
            Role("correction", 4, ("rescale", "finish"), 112),
            *widener(needs, 120),
            *copiers,
            Role("mma", 1, ("scores", "accumulate"), 112),
            Role("load", 1, ("plan", *queries), 112),
        ),
        lagging=("accumulate",),
        rings=(*rings, Ring(("load.q",), 1, shared=True), Ring(("scores",), 1, space="tmem")),
        rescale_threshold=RESCALE_THRESHOLD,
        work_queue="static",
    )
