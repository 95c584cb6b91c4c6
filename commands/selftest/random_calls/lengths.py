"""A batch's lengths: near the ends of tiles and pages, often empty, and within a budget of time."""

from __future__ import annotations

from random import Random
from typing import NamedTuple

from ...verify.variants import MOST_TREE_QUERIES, NEED_A_KEY_PER_QUERY
from .options import Draw
from .spec_options import MOST_QUERIES


class Budget(NamedTuple):
    batch: int
    queries: int  # of one sequence
    keys: int
    outputs: int
    cached: int  # elements of K and V
    scores: int


# A small call takes a second or two in the simulator. A large one has more work items than a GPU has SMs.
SMALL = Budget(batch=5, queries=300, keys=900, outputs=1 << 16, cached=1 << 18, scores=1 << 17)
LARGE = Budget(batch=300, queries=5000, keys=20000, outputs=1 << 22, cached=1 << 23, scores=1 << 27)
MOST_BIASES = 1 << 22

Lengths = tuple[list[int], list[int]]  # of the queries, and of the keys


def _length(random: Random, most: int, page_size: int | None = None) -> int:
    length = random.choice((random.randint(1, most), round(most ** random.random())))
    if random.random() < 0.5:
        tile = random.choice((16, 64, 80, 96, 128, page_size or 256))
        length = round(length / tile) * tile + random.choice((-1, 0, 1)) if length > tile / 2 else length
    return min(length, most)


def _lengths(random: Random, batch: int, most: int, equal: bool, page_size: int | None = None) -> list[int]:
    if equal:
        return [0 if random.random() < 0.02 else _length(random, most, page_size)] * batch
    return [0 if random.random() < 0.12 else _length(random, most, page_size) for _ in range(batch)]


def _share_used(draw: Draw, budget: Budget, lengths: Lengths) -> float:
    """Return how much a batch takes of the budget that it is nearest to."""
    (q_lens, kv_lens), batch = lengths, len(lengths[0])
    queries = sum(q_lens) if draw.ragged else batch * max(q_lens)
    keys = sum(kv_lens) if draw.page_size or draw.ragged_keys else batch * max(kv_lens)
    spare_keys = (batch - 1) * (draw.page_size or 0) * draw.large  # the ends of pages cost only their making
    shares = (
        queries * draw.heads * draw.v_depth / budget.outputs,
        queries * draw.heads * draw.depth / budget.cached,
        (keys + spare_keys) * draw.kv_heads * (draw.depth + draw.v_depth) / budget.cached,
        draw.heads * sum(q * kv for q, kv in zip(q_lens, kv_lens)) / budget.scores,
        (draw.score == "bias") * batch * draw.heads * max(q_lens) * max(kv_lens) / MOST_BIASES,
    )
    return float(max(shares))


def draw_lengths(draw: Draw, random: Random) -> Lengths:
    """Take the larger of two, as those that fit a budget lean to being tiny."""
    budget = LARGE if draw.large else SMALL
    batches = [_within(draw, budget, random) for _ in range(2)]
    return max(batches, key=lambda lengths: _share_used(draw, budget, lengths))


def _within(draw: Draw, budget: Budget, random: Random) -> Lengths:
    batch, most_keys = round((budget.batch + 0.49) ** random.random()), budget.keys
    most_queries = min(MOST_QUERIES[draw.queries], budget.queries)
    if draw.mask == "tree":
        most_queries = min(most_queries, MOST_TREE_QUERIES)
    # MLA takes no `q_lens`, and a padded array would be longer than a `max_q_len` of 1.
    equal_queries = random.random() < 0.4 or (not draw.ragged and bool(draw.cache or most_queries == 1))
    equal_keys, attends_itself = random.random() < 0.3, draw.queries == "many" and random.random() < 0.25
    while True:
        q_lens = _lengths(random, batch, most_queries, equal_queries)
        kv_lens = q_lens if attends_itself else _lengths(random, batch, most_keys, equal_keys, draw.page_size)
        if draw.mask in NEED_A_KEY_PER_QUERY:
            kv_lens = list(map(max, q_lens, kv_lens))
        if _share_used(draw, budget, (q_lens, kv_lens)) <= 1:
            return q_lens, kv_lens
        batch, most_queries, most_keys = (
            size if random.random() < 0.7 else max(size * 3 // 4, 1)
            for size in (batch, most_queries, most_keys)
        )
