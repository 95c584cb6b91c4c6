"""The default schedule of each entry on each target."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from attnc.compiler.graph import Problem
from attnc.compiler.lang.opacity import depends_on, is_marked
from attnc.compiler.schedule import Schedule
from attnc.compiler.targets import Target

from .blackwell import blackwell_families
from .clusters import cluster_schedule
from .entries import LONG_ROWS, whole_group
from .footprint import fits, shrunk
from .fp8 import blackwell_fp8, hopper_fp8
from .generic import generic, smallest
from .hopper import (
    hopper,
    hopper_gather,
    hopper_latent,
    hopper_latent_fp8,
    hopper_swapped,
    hopper_widened_latent,
    swaps_on_hopper,
    widens_halves,
)
from .invariance import PAGE_SIZES, Arithmetic, row_by_row
from .lists import packed_heads_for, shared_rows, walking
from .needs import Needs
from .pairs import paired
from .swapped import (
    suits_swapping,
    suits_wgmma,
    swapped_in_registers,
    swapped_in_tensor_memory,
    swapped_latent,
    swapped_quantized,
)
from .synchronous import synchronous_families


def _families(needs: Needs, target: Target) -> Iterator[Callable[[Needs], Schedule]]:
    """The quickest first."""
    if suits_swapping(needs) and target.mma == "mma_sync":
        yield partial(swapped_in_registers, target=target)
    if suits_wgmma(needs) and target.mma == "wgmma":
        yield swapped_latent if needs.is_latent else partial(swapped_quantized, target=target)
    if target.mma == "wgmma" and swaps_on_hopper(needs):
        yield partial(hopper_swapped, target=target)
    if needs.is_f32 or "cp.async.bulk" not in target.instructions:
        return
    if target.mma == "mma_sync":
        yield from synchronous_families(needs)
    elif needs.has_fp8_weights:
        yield blackwell_fp8 if target.tmem_columns else hopper_fp8
    elif target.tmem_columns:
        yield from blackwell_families(needs)
    elif needs.is_latent:
        if widens_halves(needs) and fits(needs, hopper_widened_latent(needs), target):
            yield hopper_widened_latent
        yield hopper_latent_fp8 if needs.is_plain_fp8 else hopper_latent
    elif needs.value_depth <= 256 or (max(needs.widths) > 64 and not needs.joins_outputs):
        is_light = needs.short and needs.deepest <= 256 and not needs.widens
        yield hopper_gather if is_light and not needs.has_boxes_of(4) else hopper


def _unshared(schedule: Schedule) -> Schedule:
    """A shared ring must be filled and read in one order, by the same roles, as in regular programs."""
    rings = (replace(ring, shared=False, depth=2) if ring.shared else ring for ring in schedule.rings)
    return schedule.replace(rings=tuple(rings), lagging=tuple(x for x in schedule.lagging if x != "widen.v"))


def _widens(schedule: Schedule) -> bool:
    return any(step.startswith("widen") for role in schedule.roles for step in role.steps)


def _candidates(needs: Needs, target: Target, key_rows: int | None = None) -> Iterator[tuple[Schedule, bool]]:
    """Yield schedules, the quickest first, and whether each fits."""
    with_widener = replace(needs, widens=needs.widens or needs.computes_queries)
    families = [
        (family, each) for family in _families(needs, target) for each in dict.fromkeys([needs, with_widener])
    ]
    for family, each in (*families, (generic, with_widener), (smallest, with_widener)):
        preferred = family(each) if each.is_regular else _unshared(family(each))
        if each != with_widener and not _widens(preferred):
            continue  # its math roles cannot compute the queries
        for smaller in shrunk(each, preferred.replace(key_rows=key_rows) if key_rows else preferred):
            schedule = walking(needs.lists, smaller) if needs.lists else smaller
            yield schedule or smaller, bool(schedule and fits(each, schedule, target))


def _first_that_fits(needs: Needs, target: Target) -> Schedule:
    for schedule, does_fit in _candidates(needs, target):
        if does_fit:
            return schedule
    return schedule  # the passes say what it lacks


def _token_invariant(needs: Needs, target: Target) -> Schedule:
    """Take the quickest arithmetic that long queries can have on every layout of the keys."""

    def by_arithmetic(needs: Needs, key_rows: int | None = None) -> dict[Arithmetic, Schedule]:
        fitting = [schedule for schedule, does_fit in _candidates(needs, target, key_rows) if does_fit]
        found: dict[Arithmetic, Schedule] = {}
        for schedule in fitting:
            found.setdefault(Arithmetic.of(schedule, target), schedule)
        return found

    long = replace(needs, short=False, most_queries=None)
    page_sizes = [needs.page_size] if needs.is_latent else PAGE_SIZES
    first, *others = (by_arithmetic(replace(long, page_size=size)) for size in page_sizes)
    common = next((each for each in first if all(each in other for other in others)), None)
    if common is None:
        return row_by_row(_first_that_fits(long, target))
    # FP8 sums are added to the output at another point in a short entry's loop.
    has_own = needs.short and not needs.has_fp8_weights
    own = by_arithmetic(replace(long, short=True, keeps_order=True), common.key_rows) if has_own else {}
    return row_by_row(own.get(common) or by_arithmetic(long)[common])


def _swapped(needs: Needs, target: Target) -> Schedule:
    preferred = (
        swapped_in_tensor_memory(needs) if target.tmem_columns else swapped_in_registers(needs, target)
    )
    least = preferred.replace(rings=tuple(replace(ring, depth=1) for ring in preferred.rings))
    return next((each for each in shrunk(needs, preferred) if fits(needs, each, target)), least)


def _for_blocks(wide: Schedule, rows: int, needs: Needs, target: Target) -> Schedule:
    """Only so many rows share a list, and a tile should not be half empty."""

    def height(schedule: Schedule) -> int:
        return schedule.query_rows * schedule.row_tiles

    narrow = _first_that_fits(replace(needs, short=True), target).replace(evict_first_mib=0, box_rows=None)
    if wide.mma and not narrow.mma:
        return narrow
    if height(wide) < 2 * rows:
        return wide
    # With mma.sync, the tile for few queries is one warp's, and there are sizes between the two.
    others = (each for each, does_fit in _candidates(needs, target) if does_fit and each.mma and wide.mma)
    return next((each for each in others if height(narrow) < height(each) < 2 * rows), narrow)


def default_schedule(
    problem: Problem,
    target: Target,
    *,
    short_queries: bool = False,
    split_keys: bool = False,
    in_clusters: bool = False,
    in_pairs: bool = False,
    swapped: bool = False,
) -> Schedule:
    """With `swapped`, return the schedule that swaps operands, even where that is not the default."""
    needs = Needs.of(problem, short_queries)
    by_token, lists = problem.batch_invariant == "tokens", needs.lists
    schedule = (_token_invariant if by_token else _first_that_fits)(needs, target)
    if in_clusters:
        schedule = cluster_schedule(problem, needs, target) or schedule
    elif swapped:
        schedule = _swapped(needs, target)
    elif lists and not short_queries and not by_token:
        schedule = _for_blocks(schedule, shared_rows(lists, needs.group), needs, target)
    # Where some sequences may have few queries, heads share a tile so that the cache is read once.
    # With fewer tokens in each, fewer tiles are partial too, which pays when masking one reads arrays.
    group = needs.group
    packs = split_keys or problem.queries.starts or problem.page_size or needs.reads_arrays
    packed_heads = whole_group(group) if short_queries else min(group & -group, 16) if packs else 1
    if problem.maps_tiles and any(is_marked(x) and depends_on(x, "head") for x in problem.nodes):
        packed_heads = 1  # a tile of several heads would be visited if any of them needs it
    shares = split_keys and short_queries and needs.sees_old_keys and not problem.batch_invariant
    # The test for idle warpgroups costs items of a few tiles 2%. It pays where last tiles are often short.
    is_often_short = bool(problem.queries.starts) or schedule.query_rows > LONG_ROWS
    idles = schedule.idle_warpgroups and is_often_short
    schedule = schedule.replace(
        packed_heads=min(packed_heads, schedule.query_rows)
        if schedule.packed_heads == 1
        else schedule.packed_heads,
        share_gap=(3 if needs.is_latent else 1) if shares and not lists else None,
        split_keys=split_keys,
        # Gathering tiny pages a tile ahead is faster on an H200, but can be slower on an H100.
        prefetch_indices=target.mma == "wgmma" and short_queries and bool(lists or schedule.copies == "tma"),
        # A decode among prefills leaves the tensor cores to other SMs only if its spare warpgroups idle.
        two_queues=bool(idles and problem.queries.starts and problem.page_size and not lists),
        idle_warpgroups=idles,
        last_keys_first=needs.scores_by_position and not by_token,
        polynomial_share=0.0 if target.exponentials_a_cycle > 16 else schedule.polynomial_share,
    )
    schedule = paired(schedule, needs) if in_pairs else schedule
    return schedule.replace(packed_heads=packed_heads_for(lists, schedule, group)) if lists else schedule
