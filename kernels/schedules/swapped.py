"""Schedules for few queries, with keys on the MMAs' rows."""

from __future__ import annotations

from dataclasses import replace

from attnc.compiler.schedule import Ring, Role, Schedule
from attnc.compiler.targets import Target

from .entries import whole_group
from .lists import SCALES
from .needs import Needs, loaders, widener

RESCALE_THRESHOLD = 8.0
# On an H100, evict-first loads save a few microseconds, and slow a long stream by 3%. Here the two are even.
EVICT_FIRST_MIB = 256
TILE_BYTES = 16 << 10
# Registers of the softmax, the correction, the roles that widen keys and values, and the rest.
TMEM_REGISTERS: dict[str, tuple[int | None, ...]] = {
    "few rows": (112, 80, 96, 136, 56),
    "64 rows": (248, 96, None, 104, 64),  # one role widens both, which leaves more for the softmax
    "cp.async": (120, 80, 88, 88, 104),
}


def _widens_in_place(needs: Needs, on_tmem: bool = False) -> bool:
    """Columns that are cut or joined in registers would cross warps. Nibbles need a warp of 32 columns."""
    is_too_narrow = needs.has_4_bit_values and needs.value_depth % 128 and not on_tmem
    moves_columns = needs.joins_operands or needs.computes_queries or is_too_narrow
    return needs.is_regular and not (moves_columns or needs.joins_keys)


def _can_swap(needs: Needs, on_tmem: bool = False) -> bool:
    has_other_mmas = needs.is_f32 or needs.has_fp8_weights
    # Unpadded queries of so few rows do not divide among the warps that hold the output.
    joins = needs.joins_outputs or (needs.joins_odd_queries and not on_tmem)
    return needs.short and _widens_in_place(needs, on_tmem) and not (has_other_mmas or joins)


def suits_swapping(needs: Needs, on_tmem: bool = False) -> bool:
    return _can_swap(needs, on_tmem) and not needs.lists


def _queries_of_a_tile(needs: Needs) -> int | None:
    """The most that may read the same keys."""
    return needs.lists.other_block if needs.lists else needs.most_queries


def suits_tensor_memory(needs: Needs) -> bool:
    """A thread widens values of 32 keys. It has registers for one scale of each, if they are copied ahead."""
    # With nibbles its four columns are adjacent, and so share a block. A latent cache has too many of those.
    copies_scales = any(tile.is_plain for tile in needs.tiles)
    shared = 16 if needs.has_4_bit_values and copies_scales and needs.deepest <= 256 else 128
    has_few_scales = not needs.scaled_columns or (needs.scaled_columns >= shared and needs.has_boxes_of(8))
    return suits_swapping(needs, on_tmem=True) and needs.has_narrow_keys and has_few_scales


def suits_wgmma(needs: Needs) -> bool:
    """Widening through shared memory limits a quantized cache. But each tile of rows widens it again."""
    most, queries = 16 if needs.is_latent else 32, _queries_of_a_tile(needs)
    has_few_rows = queries is not None and whole_group(needs.group) * queries <= most
    is_light = needs.is_latent and not needs.is_plain_fp8 or needs.deepest <= 256
    can_load = needs.is_latent if needs.lists else needs.has_boxes_of(8)
    # A latent cache is widened into shared memory, where its parts can be joined.
    can_swap = _can_swap(replace(needs, joins_keys=False) if needs.is_latent else needs)
    return needs.has_narrow_keys and has_few_rows and is_light and can_load and can_swap


def _rows(needs: Needs, least: int, most: int, tokens: int) -> int:
    """Enough for all of a sequence's queries. Unless the spec limits those, there may be `tokens`."""
    rows = whole_group(needs.group) * (_queries_of_a_tile(needs) or tokens)
    return min(max(1 << (rows - 1).bit_length(), least), most)


def swapped_in_registers(needs: Needs, target: Target) -> Schedule:
    """Some warps each score 16 keys at a time. Others each hold some columns of the output.

    Each widens its own keys or values, which then need no second trip through shared memory.
    """
    is_deep = needs.deepest > 256
    # wgmma holds all of its left operand in registers at once, and mma.sync only 16 columns.
    is_wgmma = target.mma == "wgmma" and not (is_deep and needs.widens)
    row_bytes = max(
        tile.columns * tile.element_bytes for tile in needs.tiles if tile.step.startswith("load.k")
    )
    key_rows = min(max(1 << int(TILE_BYTES // row_bytes).bit_length() - 1, 64 if is_wgmma else 32), 128)
    # An SM has four tensor cores, and a deep key's two products are about equal.
    outputs = 2 if is_deep and not (is_wgmma or needs.widens) else 4
    gathers = "cp.async.bulk" not in target.instructions or not needs.has_boxes_of(4)
    copiers = Role("load", 2, ("load", "load.v")), Role("plan", 1, ("plan",))
    with_queries = replace(needs, widens=needs.widens or needs.computes_queries)
    apart = () if _widens_in_place(needs) else widener(with_queries, None)
    keys, values = ((), ()) if apart else (("widen",), ("widen.q", "widen.mixed"))
    return Schedule(
        query_rows=_rows(needs, 8, 16 if is_deep else 32, tokens=4),
        key_rows=min(key_rows, 64) if apart else key_rows,
        swap_operands=True,
        mma=None if is_wgmma else "mma_sync",
        copies="cp_async" if gathers else "tma",
        roles=(
            Role("scores", min(4, key_rows // 16), (*keys, "scores", "weights", "narrow", "sum", "totals")),
            Role("output", outputs, (*values, "rescale", "accumulate", "finish")),
            *apart,
            *(copiers if gathers else loaders(needs, None)),
        ),
        rings=(
            Ring(("load.k", "load.k_rope"), 4 if needs.keys_are_values else 3),
            Ring(("load.v",), 3 if is_wgmma else 2),
            *(Ring((tile.step,), 4) for tile in needs.tiles if tile.is_plain),
            Ring(("narrow",), 2),
            Ring(("plan",), 1 if gathers else 4),
        ),
        rescale_threshold=RESCALE_THRESHOLD,
    )


def swapped_quantized(needs: Needs, target: Target) -> Schedule:
    """On Hopper, issuing the conversions is the limit. So with 8 rows, each SM has two CTAs to issue from.

    mma.sync starts before a whole tile is widened, and lets nibbles stay in the order in which they widen.
    """
    schedule = swapped_in_registers(needs, target).replace(late_fences=True)
    (scores, output, *others), scales = schedule.roles, [tile for tile in needs.tiles if tile.is_plain]
    is_small = schedule.query_rows == 8 and needs.deepest <= 128
    if not needs.has_4_bit_values:
        two_ctas = {"mma": "mma_sync", "ctas_per_sm": 2, "key_rows": 128 if needs.deepest <= 64 else 64}
        return schedule.replace(**two_ctas) if is_small else schedule
    if needs.value_depth % 128:
        return schedule
    if not (is_small and len(scales) == 2):
        return schedule.replace(mma="mma_sync")
    copiers = [replace(role, registers=48) for role in others if role.name != SCALES]
    copiers += [Role(f"{SCALES}{number}", 1, (tile.step,), 48) for number, tile in enumerate(scales)]
    return schedule.replace(
        mma="mma_sync",
        ctas_per_sm=2,
        roles=(replace(scores, registers=88), replace(output, registers=104), *copiers),
        rings=tuple(replace(x, depth=2) if x.steps[0] in ("load.k", "load.v") else x for x in schedule.rings),
    )


def swapped_latent(needs: Needs) -> Schedule:
    """Two warpgroups widen each tile once, for both products. They are the limit, so they never fence."""
    copiers, scales = loaders(needs, 56), [tile for tile in needs.tiles if tile.is_plain]
    # Only the keys' ring has room to run far ahead. Rotary columns that are widened leave their slot early.
    widens_rope = any(tile.step == "widen.k_rope" for tile in needs.tiles)
    return Schedule(
        query_rows=_rows(needs, 8, 16, tokens=1),
        key_rows=64,
        column_tiles=2,
        load_columns=256,
        swap_operands=True,
        late_fences=True,
        roles=(
            Role("scores", 4, ("scores", "weights", "narrow", "sum", "totals"), 96),
            Role("output", 4, ("rescale", "accumulate", "finish"), 120),
            Role("widen", 8, ("widen",), 96),
            *copiers,
        ),
        rings=(
            Ring(("load.k",), 3, shared=True),
            Ring(("load.k_rope",), 1 if widens_rope else 2),
            Ring(("widen.k", "widen.k_rope"), 2),
            *(Ring((tile.step,), 4 if tile.columns * tile.element_bytes <= 40 else 2) for tile in scales),
            Ring(("load.q", "narrow"), 1),
            Ring(("plan",), 4),
        ),
        rescale_threshold=RESCALE_THRESHOLD,
        evict_first_mib=EVICT_FIRST_MIB,
    )


def swapped_in_tensor_memory(needs: Needs) -> Schedule:
    """One warpgroup widens keys into tensor memory, 128 columns at a time, and another values."""
    gathers, is_deep = not needs.has_boxes_of(8), needs.deepest > 256
    rows = _rows(needs, 16, 32 if is_deep or gathers else 64, tokens=64)
    kind = "cp.async" if gathers else "64 rows" if rows > 32 else "few rows"
    softmax, correction, keys, values, others = TMEM_REGISTERS[kind]
    copiers = Role("load", 2, ("load", "load.v"), others), Role("plan", 1, ("plan",), others)
    small = copiers if gathers else loaders(needs, others)
    # Issuing so many small MMAs takes most of a scheduler's time, so two warps share that if two remain.
    mmas = [Role("scores", 1, ("scores",), others), Role("mma", 1, ("accumulate",), others)]
    if sum(role.warps for role in small) > 2:
        mmas = [Role("mma", 1, ("scores", "accumulate"), others)]
    wideners = [Role("widen", 4, ("widen", "widen.mixed"), values)]
    if keys:
        wideners = [
            Role("widen_keys", 4, ("widen",), keys),
            Role("widen_values", 4, ("widen.mixed",), values),
        ]
    widened = ("widen.k", "widen.k_rope"), ("widen.k.mixed", "widen.v")
    return Schedule(
        query_rows=rows,
        key_rows=128,
        column_tiles=-(-max(needs.widths, default=1) // 128),
        load_columns=128,
        swap_operands=True,
        copies="cp_async" if gathers else "tma",
        roles=(
            Role("softmax", 4, ("weights", "narrow", "sum", "totals"), softmax),
            Role("correction", 4, ("rescale", "finish"), correction),
            *wideners,
            *mmas,
            *small,
        ),
        lagging=("load.v", "accumulate") if len(mmas) == 1 and needs.is_regular else (),
        rings=(
            Ring(("load.k", "load.k_rope", "load.v"), 2 if needs.deepest > 128 else 4),
            *(
                Ring(steps, 2, shared=True, space="tmem")
                for steps in widened
                if _widens_in_place(needs, on_tmem=True)
            ),
            Ring(("scores",), 2, space="tmem"),
            Ring(("narrow",), 2),
            Ring(("plan",), 1 if gathers else 4),
        ),
        rescale_threshold=RESCALE_THRESHOLD,
    )
