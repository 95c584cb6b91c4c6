"""Lay out shared memory: rings, a cluster's partials, then barriers.

Ensures: SMEM channels have offsets and strides, all channels have barriers, and functions have a size.
         A role whose rows span warps has room to exchange partial results.
         What is left goes to roles that store accumulators, to transpose them in.
Rejects: more bytes than the target has.
"""

from __future__ import annotations

import math

from mlir import ir

from attnc.dialects import pipe, tile
from attnc.dialects.attributes import get_attribute, set_attribute
from attnc.dialects.diagnostics import error_at
from attnc.dialects.layout import (
    SWIZZLE_BYTES,
    SWIZZLE_PERIOD,
    VECTOR_BYTES,
    WARP_LANES,
    WORD_BYTES,
    extent,
    round_up,
)
from attnc.dialects.types import element_bytes, is_tile, layout_of, scalar, shape_of

from ..analysis.cluster_splits import CLUSTER_SIZES
from ..analysis.slots import slot_sizes
from ..registry import Kernel, channels_of, find, register_pass, roles_of

BARRIER_BYTES = 8
SYSTEM_BYTES = 1024  # of each CTA
LAST_NAMED_BARRIER = 15


@register_pass("allocate-smem")
def allocate_smem(kernel: Kernel) -> None:
    for function in kernel.functions:
        _allocate(kernel, function)


def _exchanged_words(role: pipe.Role) -> int:
    """Return how many values a thread must show other warps, to reduce rows that span them or add halves."""
    spanning = (
        reduction.value
        for reduction in find(role.op, tile.Reduce)
        if is_tile(reduction.value.type)
        and shape_of(reduction.value.type)[1] == 1
        and any(digit.columns for digit in layout_of(reduction.source.type).warps)
    )
    halves = (read.values[0] for read in find(role.op, pipe.Read) if read.adds_halves)
    return max((extent(layout_of(value.type).registers) for value in (*spanning, *halves)), default=0)


def _transposes_stores(role: pipe.Role) -> bool:
    """Only a role with wgmmas is sure to run where stmatrix exists."""
    tiles = (store.value.type for store in find(role.op, tile.Store) if is_tile(store.value.type))
    return bool(find(role.op, pipe.Wgmma)) and any(
        layout_of(type_).splits_vectors(element_bytes(type_)) for type_ in tiles
    )


def _size(array: tile.Scratch) -> int:
    return round_up(math.prod(map(int, array.sizes)) * element_bytes(scalar(array.stored)), VECTOR_BYTES)


def _share(kernel: Kernel, ctas: int) -> int:
    """What each of so many CTAs on one SM may have."""
    return int(kernel.target.smem_bytes + SYSTEM_BYTES) // ctas - SYSTEM_BYTES


def _allocate(kernel: Kernel, function: ir.Operation) -> None:
    channels, sizes, used = list(channels_of(function).values()), slot_sizes(function), 0
    is_clustered, ctas = get_attribute(function, CLUSTER_SIZES), get_attribute(function, "ctas_per_sm", 1)
    rings = [channel for channel in channels if channel.space == "smem"]
    # A swizzled tile must start where the pattern does. Its size is whole periods, so such tiles go first.
    for ring in sorted(rings, key=lambda ring: sizes[ring.name] % SWIZZLE_PERIOD != 0):
        ring.offset, ring.stride = used, round_up(sizes[ring.name], VECTOR_BYTES)
        used += ring.stride * ring.depth
    partials = [array for array in kernel.find(tile.Scratch) if array.in_cluster and is_clustered]
    for array in partials:
        array.offset = used
        used += _size(array)
    barrier = LAST_NAMED_BARRIER  # warpgroups take turns on the first ones
    for role in roles_of(function):
        if words := _exchanged_words(role):
            role.exchange = {"offset": used, "barrier": barrier}
            used, barrier = used + words * role.warps * WARP_LANES * WORD_BYTES, barrier - 1
    for channel in channels:
        channel.barriers = used
        used += 2 * channel.depth * BARRIER_BYTES
    if get_attribute(function, "tmem_columns"):
        set_attribute(function, "tmem_address", used)
        used += VECTOR_BYTES
    most = _share(kernel, ctas)
    excess = used - most
    if excess > 0:
        rings.sort(key=lambda ring: -ring.depth * ring.stride)
        cuts = ((ring.name, (ring.depth * ring.stride - excess) // ring.stride) for ring in rings)
        fits = next((f"{name} with {depth} slots would fit" for name, depth in cuts if depth > 0), None)
        live = [f"{ring.name} ({ring.depth} x {ring.stride})" for ring in rings]
        if partials:
            live.append(f"the partials of cluster_splits ({sum(map(_size, partials))})")
        raise error_at(
            rings[0].op,
            f"SMEM needs {used} bytes; {kernel.target.name} has {most}"
            + f" for each of {ctas} CTAs on an SM" * (ctas > 1),
            "live together: " + ", ".join(live),
            f"help: {fits or f'free {excess} bytes with smaller tiles or shallower rings'}",
        )
    for role in filter(_transposes_stores, roles_of(function)):
        start = round_up(used, SWIZZLE_BYTES)
        if (end := start + role.warps * WARP_LANES * VECTOR_BYTES) <= most:
            role.staging, used = start, end
    if is_clustered and (columns := get_attribute(function, "tmem_columns")):
        # A CTA that waited for tensor memory would hold up its cluster, whose CTAs hold some on other SMs.
        used = max(used, _share(kernel, kernel.target.tmem_columns // columns + 1) + VECTOR_BYTES)
    set_attribute(function, "smem_bytes", used)
