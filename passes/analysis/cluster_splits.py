"""How many CTAs of a cluster divide one item's keys, where their shared memory holds the partials.

The host decides, from the shapes, so a CTA finds its keys with no look at the other sequences.
"""

from __future__ import annotations

from attnc.dialects import tile, warp
from attnc.dialects.layout import WARP_LANES
from attnc.dialects.values import Val, constant

from ..registry import Kernel
from .splits import SMALLEST_SPLIT, Split
from .work import most_items, streamed_capacity

# On a function: {"most": a power of two, "chosen": a formula}. It is launched in clusters of the chosen size.
CLUSTER_SIZES = "cluster_sizes"


def cluster_sizes(most: int) -> list[int]:
    """The largest first."""
    return [most >> shift for shift in range(most.bit_length())]


def cluster_size(kernel: Kernel, work: tile.Work) -> str:
    """A formula: as many as have an SM each, rounded down to a power of two."""
    spare = f"sm_count // max(1, {most_items(kernel, work)})"
    suiting = f"min({spare}, {streamed_capacity(kernel, work)} // {SMALLEST_SPLIT})"
    wanted = "num_splits" if kernel.problem.get("batch_invariant") else f"(num_splits or {suiting})"
    choices = (f"{size} if {wanted} >= {size} else " for size in cluster_sizes(work.cluster_splits)[:-1])
    return f"({''.join(choices)}1)"


def own_split(size: str) -> tuple[Val, Split]:
    """Return the CTA's item, and its split of that. Written with shifts, these take no division."""
    cta, bits = warp.special_register("ctaid.x"), tile.argument(size).apply("math.cttz").min(WARP_LANES - 1)
    splits = constant(1) << bits
    rank = cta & (splits - 1)
    return cta >> bits, Split(rank, splits, constant(0), rank, rank + 1, splits)
