"""Which entry serves a call, and the default schedule of each entry on each target."""

from __future__ import annotations

from collections.abc import Callable

from ...compiler.graph import Problem
from ...compiler.schedule import Schedule
from ...compiler.targets import Target
from .blackwell import blackwell, blackwell_latent, blackwell_pair
from .generic import generic
from .hopper import hopper, hopper_gather, hopper_latent
from .needs import Needs

SHORT_ROWS = 64  # queries are short if those of a whole group of heads fit in this many rows
LONG_ROWS = 128
# Below these cache lengths, the launch that combines splits costs more than splitting saves.
SPLIT_SHORT_FROM, SPLIT_LONG_FROM = 512, 4096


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


def _family(needs: Needs, target: Target) -> Callable[[Needs], Schedule]:
    if needs.is_f32 or target.mma == "mma_sync":
        return generic
    if target.mma == "tcgen05":
        return blackwell_latent if needs.is_latent else blackwell_pair if needs.deepest > 192 else blackwell
    if needs.is_latent:
        return hopper_latent
    has_tiny_boxes = needs.page_size is not None and needs.page_size % 4 != 0
    is_light = needs.short and needs.deepest <= 256 and not needs.widens
    return hopper_gather if has_tiny_boxes and is_light else hopper


def default_schedule(
    problem: Problem, target: Target, *, short_queries: bool = False, split_keys: bool = False
) -> Schedule:
    needs = Needs.of(problem, short_queries)
    schedule = _family(needs, target)(needs)
    # Where some sequences may have few queries, heads share a tile so that the cache is read once.
    group = needs.group
    serves = split_keys or problem.ragged_queries or problem.page_size
    packed_heads = _whole_group(group) if short_queries else min(group & -group, 16) if serves else 1
    return schedule.replace(packed_heads=min(packed_heads, schedule.query_rows), split_keys=split_keys)
