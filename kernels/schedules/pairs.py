"""The entry for long prefills: two CTAs share each copy of K and V. Only Hopper has it.

Such a call runs at the card's power limit, and half the reads of L2 let the clock rise by about 4%. The pair
waits for the slower of its CTAs and starts later, so short calls would lose 2%.
"""

from __future__ import annotations

from attnc.compiler.graph import Problem
from attnc.compiler.schedule import Schedule
from attnc.compiler.targets import Target

from .footprint import fits
from .hopper import hopper
from .needs import Needs

LEAST_TOKENS = 4096


def pairs_from(problem: Problem, target: Target) -> int | None:
    """Return the length from which a long entry's sequences are paired, if any are."""
    if target.mma != "wgmma" or problem.batch_invariant:
        return None
    needs = Needs.of(problem, short_queries=False)
    is_plain = needs.is_regular and needs.mma_bytes == 2 and needs.has_boxes_of(8)
    is_bound_by_mmas = 64 < needs.deepest <= 256 and not (needs.widens or needs.scores_by_function)
    has_long_items = needs.sees_old_keys and not needs.reads_arrays
    may_mix = problem.queries.starts and problem.page_size  # decodes among its prefills
    if may_mix or not (
        is_plain and is_bound_by_mmas and has_long_items and fits(needs, hopper(needs), target)
    ):
        return None
    # With one head in a tile a pair has twice the tokens, and wastes twice as much along the diagonal.
    return LEAST_TOKENS * (2 if needs.group % 2 and needs.is_masked else 1)


def paired(schedule: Schedule, needs: Needs) -> Schedule:
    return schedule.replace(ctas=2, packed_heads=max(schedule.packed_heads, 2 - needs.group % 2))
