"""Schedules for wgmma."""

from __future__ import annotations

from dataclasses import replace

from attnc.compiler.schedule import Ring, Role, Schedule
from attnc.compiler.targets import Target

from .entries import whole_group
from .needs import SOFTMAX, Needs, loaders, own_queries, widener
from .swapped import EVICT_FIRST_MIB, suits_swapping, swapped_in_registers

# A guess is judged by a sum of up to 64 weights, so it needs more room than one weight does.
RESCALE_THRESHOLD = 12.0
# Without it, scores that rise along the keys fail a guess in most tiles, and prefill is 12% slower.
GUESS_HEADROOM = 40.0
# Registers of a math, a widening and a loading thread, by the math warpgroups and whether there is widening.
HOPPER_REGISTERS = {
    (1, False): (None, None, None),
    (2, False): (224, None, 56),
    (3, False): (160, None, 32),
    (1, True): (232, 128, 72),
    (2, True): (200, 64, 48),
}
_UNLAGGED_STEPS = ("scores", "weights", "narrow", "rescale", "accumulate", "sum", "totals", "finish")


def _hopper_tiles(needs: Needs) -> tuple[int, int, int]:
    """Return the math warpgroups, the keys in a tile, and the slots in each ring of K and V."""
    deepest = needs.deepest
    if deepest > 256:
        # Values that are scored too are held from their scores until their product, which is a tile later.
        has_one_slot = not (needs.short or needs.keys_are_values)
        return (1, 16, 2) if needs.widens else (1, 64, 1) if has_one_slot else (1, 32, 2)
    if needs.widens and needs.short and deepest <= 128:
        return 1, 128, 2
    if needs.widens:
        return (1 if needs.short or deepest > 128 else 2), (64 if deepest <= 128 else 32), 4
    if needs.short:
        return (1, 128, 3) if deepest <= 64 else (1, 64, 3) if deepest <= 128 else (1, 64, 2)
    if deepest <= 64 and not needs.reads_arrays:
        return 3, 128, 2
    return 2, (80 if deepest > 192 else 96 if needs.value_depth > 128 else 128), 2


def _cache_rings(needs: Needs, slots: int) -> tuple[Ring, ...]:
    """An H100's DRAM is quickest with 64 KB in flight on each SM, and an H200's with 96. TMA is given 80."""
    if slots == 3 and needs.deepest > 64 and needs.has_boxes_of(4):
        return Ring(("load.k",), 2), Ring(("load.v",), slots)
    return (Ring(("load.k", "load.v"), slots),)


def hopper(needs: Needs) -> Schedule:
    """Warpgroups take turns on the tensor cores, so one's softmax runs under another's MMAs.

    Past 256 columns one warpgroup cannot hold the output, so a second takes half and is sent the weights.
    """
    warpgroups, key_rows, slots = _hopper_tiles(needs)
    column_tiles = 2 if needs.value_depth > 256 else 1
    math, widen, load = HOPPER_REGISTERS[warpgroups * column_tiles, needs.widens]
    # The output alone may take 128 registers, and queries that are computed stay in registers too.
    if warpgroups == 2 and not needs.widens and (needs.value_depth > 192 or needs.computes_queries):
        math, load = 232, 40
    steps = (*own_queries(needs), "scores", "rescale", "accumulate", *SOFTMAX, "finish")
    wideners = widener(needs, widen)
    if needs.has_4_bit_values and needs.short and needs.deepest <= 128 and needs.is_regular:
        # With a third of the bytes, widening is the limit. One warpgroup works while the other waits.
        math, wideners = 200, (Role("widen", 4, ("widen",), 120), Role("widen_v", 4, ("widen.v",), 120))
    others = [Role("right", 4, ("rescale.1", "accumulate.1", "finish.1"), math)] if column_tiles > 1 else []
    return Schedule(
        query_rows=64 * warpgroups,
        key_rows=key_rows,
        column_tiles=column_tiles,
        # With one slot a ring, half a tile can be refilled while the other half is read.
        load_columns=-(-needs.value_depth // 128) * 64
        if column_tiles > 1 and slots == 1 and needs.is_regular
        else None,
        roles=(
            Role("math", 4 * warpgroups, steps, math),
            *others,
            *wideners,
            *loaders(needs, load),
        ),
        lagging=("load.v", "widen.v", "rescale", "accumulate"),
        rings=(
            *_cache_rings(needs, slots),
            Ring(("widen.k", "widen.v", "narrow"), 2),
            Ring(("load.q",), 1 if needs.deepest > 128 or needs.widens else 2),
        ),
        take_turns=True,
        idle_warpgroups=warpgroups > 1,
        rescale_threshold=RESCALE_THRESHOLD,
        # A guess starts only when PV is over, so it pays only if another warpgroup has MMAs to fill the gap.
        guess_maximum=warpgroups > 1,
        guess_headroom=GUESS_HEADROOM if warpgroups > 1 else 0.0,
        evict_first_mib=EVICT_FIRST_MIB if needs.short else 0,
        box_rows=16 if needs.short and not needs.keys_are_values else None,
    )


def swaps_on_hopper(needs: Needs) -> bool:
    """With few rows a swapped item starts and ends sooner, and a long one reads as fast."""
    has_few_rows = needs.most_queries is not None and whole_group(needs.group) * needs.most_queries <= 16
    is_light = needs.deepest <= 128 and not needs.widens and needs.has_boxes_of(8)
    return has_few_rows and is_light and suits_swapping(needs)


def hopper_swapped(needs: Needs, target: Target) -> Schedule:
    schedule = swapped_in_registers(needs, target)
    return schedule if needs.widens else schedule.replace(evict_first_mib=EVICT_FIRST_MIB, box_rows=16)


def hopper_gather(needs: Needs) -> Schedule:
    """TMA starts about one copy in 18 ns on an H100, too few for the tiniest pages. cp.async keeps up."""
    schedule = hopper(needs)
    return schedule.replace(
        copies="cp_async",
        roles=(
            replace(schedule.roles[0], registers=232),
            Role("load", 2, ("load",), 120),
            Role("values", 2, ("load.v",), 120),
            Role("plan", 1, ("plan",), 120),
        ),
    )


def hopper_latent(needs: Needs) -> Schedule:
    """Only two tiles of the cache fit, so nothing lags: a tile is released as soon as it can be."""
    return hopper(needs).replace(
        key_rows=32 if needs.widens else 64,
        load_columns=256 if needs.widens else None,
        lagging=(),
        roles=tuple(_without_lag(role) for role in hopper(needs).roles),
        rings=(
            Ring(("load.k", "load.k_rope"), 3 if needs.widens else 2),
            Ring(("widen.k", "widen.k_rope"), 2),
            Ring(("load.q",), 1),
        ),
    )


def widens_halves(needs: Needs) -> bool:
    """Rotary columns that are widened too would be a third piece, for which there is no room."""
    widened = [tile.columns for tile in needs.tiles if tile.step.startswith("widen.k")]
    return widened == [needs.value_depth] and not needs.is_plain_fp8


def hopper_widened_latent(needs: Needs) -> Schedule:
    """Each tile's scores read all of Q from shared memory, so 32 keys take nearly as long as 64.

    One and a half widened tiles of 64 fit. The other half waits in the widening role's registers, and goes to
    the warpgroup that scores, whose product with the weights is the first to end.
    """
    return hopper_latent(needs).replace(
        key_rows=64,
        late_fences=True,
        roles=(
            Role("math", 4, _UNLAGGED_STEPS, 208),
            Role("left", 4, ("rescale.0", "accumulate.0", "finish.0"), 160),
            *widener(needs, 88),
            *loaders(needs, 56),
        ),
        rings=(
            Ring(("load.q", "load.k", "load.k_rope", "widen.k.#1"), 1),
            *(Ring((tile.step,), 1) for tile in needs.tiles if tile.is_plain),
            Ring(("widen.k",), 2),
        ),
    )


def hopper_latent_fp8(needs: Needs) -> Schedule:
    """One warpgroup scores in FP8. Two more each widen half of the values in registers, and sum them."""
    outputs = [(f"rescale.{i}", f"accumulate.{i}", f"finish.{i}") for i in range(2)]
    return Schedule(
        query_rows=64,
        key_rows=64,
        column_tiles=2,
        fp8_mma=True,
        evict_first_mib=EVICT_FIRST_MIB,
        roles=(
            Role("scores", 4, ("scores", "weights", "narrow", "sum", "totals"), 96),
            *(Role(f"output{i}", 4, steps, 192) for i, steps in enumerate(outputs)),
            *loaders(needs, 32),
        ),
        rings=(Ring(("load.k",), 4), Ring(("narrow",), 2)),
        rescale_threshold=RESCALE_THRESHOLD,
        guess_maximum=True,
    )


def _without_lag(role: Role) -> Role:
    return replace(role, steps=_UNLAGGED_STEPS) if "scores" in role.steps else role
