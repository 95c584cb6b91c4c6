"""The values that a warp starts with: special registers, and the addresses of variables."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

from .lanes import ALL_LANES, LANE_IDS, WARP_SIZE, Array
from .machine import Cluster, Warp
from .shared_memory import RANK_SHIFT

SPECIAL_REGISTER = re.compile(
    r"%(?:n?(?:tid|ctaid|clusterid)|cluster_n?ctaid)\.[xyz]"
    r"|%(?:laneid|warpid|cluster_n?ctarank|lanemask_(?:eq|lt|le|gt|ge)|dynamic_smem_size)"
)
# Variables whose address depends on the CTA or on the launch are preset like special registers.
ADDRESS_OF = "&"
HIGH_HALF = ":high"


def preset(cluster: Cluster, rows: Mapping[str, int]) -> None:
    for warp in cluster.warps:
        for name, row in rows.items():
            warp.rows[row] = _value(name, warp)


def _value(name: str, warp: Warp) -> Array | int:
    grid, cta = warp.grid, warp.cta
    if name.startswith(ADDRESS_OF):
        variable = name[1:].removesuffix(HIGH_HALF)
        if variable in grid.variable_addresses:
            return grid.variable_addresses[variable] >> (32 if name.endswith(HIGH_HALF) else 0) & ALL_LANES
        return cta.rank << RANK_SHIFT | grid.image.layout.offsets[variable]
    family, _, axis = name[1:].partition(".")
    if axis:
        thread = warp.number * WARP_SIZE + LANE_IDS
        width, height, _ = grid.block
        vectors: dict[str, tuple[Array | int, ...]] = {
            "tid": (thread % width, thread // width % height, thread // (width * height)),
            "ntid": grid.block,
            "ctaid": cta.index,
            "nctaid": grid.size,
            "clusterid": cta.cluster.index,
            "nclusterid": tuple(size // each for size, each in zip(grid.size, grid.cluster, strict=True)),
            "cluster_ctaid": cta.index_in_cluster,
            "cluster_nctaid": grid.cluster,
        }
        return vectors[family]["xyz".index(axis)]
    own = 1 << LANE_IDS
    scalars: dict[str, Array | int] = {
        "laneid": LANE_IDS,
        "warpid": warp.number,
        "cluster_ctarank": cta.rank,
        "cluster_nctarank": math.prod(grid.cluster),
        "dynamic_smem_size": grid.dynamic_shared_bytes,
        "lanemask_eq": own,
        "lanemask_lt": own - 1,
        "lanemask_le": 2 * own - 1,
        "lanemask_gt": ALL_LANES - (2 * own - 1),
        "lanemask_ge": ALL_LANES - (own - 1),
    }
    return scalars[family]
