"""The entry for short decodes: a cluster for each sequence's KV head, with no queue and no second launch."""

from __future__ import annotations

from dataclasses import replace

from attnc.compiler.graph import Problem
from attnc.compiler.schedule import Schedule
from attnc.compiler.targets import Target

from .entries import MOST_CLUSTER_SPLITS, ClusterLimits, whole_group
from .footprint import fits, shrunk
from .hopper import hopper_swapped
from .mask_reach import window_keys
from .needs import Needs
from .swapped import suits_swapping

USUAL_ROWS, MOST_ROWS = 16, 32
FEW_KEY_ROWS = 64
SYSTEM_BYTES = 1024  # of each CTA's shared memory


def _most_queries(needs: Needs) -> int:
    heads = whole_group(needs.group)
    if needs.most_queries and needs.most_queries * heads <= MOST_ROWS:
        return needs.most_queries
    return max(1, USUAL_ROWS // heads)


def cluster_schedule(problem: Problem, target: Target) -> Schedule | None:
    """Several CTAs share an SM, so that one reads while another starts or ends. Only Hopper is measured."""
    if target.mma != "wgmma" or problem.batch_invariant:
        return None
    needs = Needs.of(problem, short_queries=True)
    is_light = needs.deepest <= 128 and whole_group(needs.group) <= MOST_ROWS and not needs.scaled_columns
    if not (is_light and suits_swapping(needs) and needs.has_boxes_of(8)):
        return None
    preferred = hopper_swapped(replace(needs, most_queries=_most_queries(needs)), target)
    # A window seldom starts at a tile's edge, and so reads one tile more. Widened keys take registers.
    if window_keys(problem.nodes) or needs.widens:
        preferred = preferred.replace(key_rows=FEW_KEY_ROWS)
    # A third CTA leaves each thread 56 registers.
    choices = [(3, preferred)] * (preferred.query_rows == 8 and not needs.widens)
    partials = preferred.query_rows * (needs.value_depth + 2) * 4
    for ctas, schedule in (*choices, *((2, each) for each in shrunk(needs, preferred))):
        room = (target.smem_bytes + SYSTEM_BYTES) // ctas - SYSTEM_BYTES - partials
        if fits(needs, schedule, replace(target, smem_bytes=room)):
            return schedule.replace(cluster_splits=MOST_CLUSTER_SPLITS, work_queue="none", ctas_per_sm=ctas)
    return None


def cluster_limits(problem: Problem, target: Target) -> ClusterLimits | None:
    if cluster_schedule(problem, target) is None:
        return None
    return ClusterLimits(_most_queries(Needs.of(problem, short_queries=True)), window_keys(problem.nodes))
