"""The default schedule of each entry on each target."""

from __future__ import annotations

from collections.abc import Callable

from attnc.compiler.graph import Problem
from attnc.compiler.schedule import Schedule
from attnc.compiler.targets import Target

from .blackwell import blackwell, blackwell_latent, blackwell_pair
from .entries import whole_group
from .generic import generic
from .hopper import hopper, hopper_gather, hopper_latent, hopper_latent_fp8
from .needs import Needs


def _family(needs: Needs, target: Target) -> Callable[[Needs], Schedule]:
    if needs.is_f32 or target.mma == "mma_sync":
        return generic
    if target.mma == "tcgen05":
        return blackwell_latent if needs.is_latent else blackwell_pair if needs.deepest > 192 else blackwell
    if needs.is_latent:
        return hopper_latent_fp8 if needs.is_plain_fp8 else hopper_latent
    has_tiny_boxes = needs.page_size is not None and needs.page_size % 4 != 0
    is_light = needs.short and needs.deepest <= 256 and not needs.widens
    return hopper_gather if has_tiny_boxes and is_light else hopper


def default_schedule(
    problem: Problem, target: Target, *, short_queries: bool = False, split_keys: bool = False
) -> Schedule:
    needs = Needs.of(problem, short_queries)
    schedule = _family(needs, target)(needs)
    # Where some sequences may have few queries, heads share a tile so that the cache is read once.
    # With fewer tokens in each, fewer tiles are partial too, which pays when masking one reads arrays.
    group = needs.group
    packs = split_keys or problem.ragged_queries or problem.page_size or needs.reads_arrays
    packed_heads = whole_group(group) if short_queries else min(group & -group, 16) if packs else 1
    shares = split_keys and short_queries and needs.sees_old_keys and not problem.batch_invariant
    return schedule.replace(
        packed_heads=min(packed_heads, schedule.query_rows),
        share_gap=(3 if needs.is_latent else 1) if shares else None,
        split_keys=split_keys,
        last_keys_first=needs.scores_by_position,
    )
