"""The entries for small calls: a cluster for each work item, with no queue and no second launch.

Several CTAs share an SM, so that one works while another starts or ends. Only Hopper has them, as only there
were they measured.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from attnc.compiler.graph import Problem
from attnc.compiler.schedule import Ring, Schedule
from attnc.compiler.targets import Target

from .entries import CLUSTER_LONG_ROWS, MOST_CLUSTER_SPLITS, ClusterLimits, whole_group
from .footprint import fits, shrunk
from .hopper import hopper, hopper_swapped
from .mask_reach import window_keys
from .needs import Needs
from .swapped import suits_swapping

USUAL_ROWS, MOST_ROWS = 16, 32
FEW_KEY_ROWS = 64
_IN_CLUSTERS: dict[str, Any] = {"cluster_splits": MOST_CLUSTER_SPLITS, "work_queue": "none"}
SYSTEM_BYTES = 1024  # of each CTA's shared memory


def _most_queries(needs: Needs) -> int:
    heads = whole_group(needs.group)
    if needs.most_queries and needs.most_queries * heads <= MOST_ROWS:
        return needs.most_queries
    return max(1, USUAL_ROWS // heads)


def cluster_schedule(problem: Problem, needs: Needs, target: Target) -> Schedule | None:
    if target.mma != "wgmma" or problem.batch_invariant:
        return None
    return _for_decode(problem, needs, target) if needs.short else _for_prefill(problem, needs)


def _for_prefill(problem: Problem, needs: Needs) -> Schedule | None:
    """Two CTAs with one softmax's partials fill an SM's shared memory, and nearly its registers."""
    softmaxes = sum(node.op == "softmax" for node in problem.nodes)
    is_plain = needs.is_regular and softmaxes == 1 and not needs.row_values and needs.mma_bytes == 2
    does_more = needs.widens or needs.computes_queries or needs.joins_outputs or needs.keys_are_values
    is_light = needs.deepest <= 128 and needs.has_boxes_of(8) and not needs.reads_arrays
    if problem.queries.starts or does_more or not (is_plain and is_light):
        return None
    return hopper(replace(needs, short=True)).replace(
        query_rows=CLUSTER_LONG_ROWS,
        key_rows=FEW_KEY_ROWS,
        rings=(Ring(("load.k", "load.v"), 2), Ring(("load.q", "plan"), 1)),
        evict_first_mib=0,
        box_rows=None,
        ctas_per_sm=2,
        **_IN_CLUSTERS,
    )


def _for_decode(problem: Problem, needs: Needs, target: Target) -> Schedule | None:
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
            return schedule.replace(ctas_per_sm=ctas, **_IN_CLUSTERS)
    return None


def cluster_limits(problem: Problem, target: Target) -> ClusterLimits | None:
    """`problem` is that of a long entry, which may map its tiles."""
    if target.mma != "wgmma":
        return None
    decode = replace(problem, maps_tiles=False)
    short, long = Needs.of(decode, short_queries=True), Needs.of(problem, short_queries=False)
    queries = _most_queries(short) if cluster_schedule(decode, short, target) else 0
    return ClusterLimits(queries, window_keys(problem.nodes), bool(cluster_schedule(problem, long, target)))
