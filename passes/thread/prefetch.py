"""Brings a call's lengths, page tables and lists into L2, while the first warp sets up the barriers.

Before its first copy a planner reads a length, and from that an entry of a page table. Otherwise each of
those would be a trip to DRAM of its own.
"""

from __future__ import annotations

from mlir.dialects import nvvm

from attnc.dialects import warp
from attnc.dialects.axes import EXTENTS
from attnc.dialects.control import only_if
from attnc.dialects.layout import WARP_LANES
from attnc.dialects.types import i32
from attnc.dialects.values import Val, constant

from ..registry import Kernel
from .thread import Cta

ENTRIES_A_THREAD = 16  # DRAM is read 64 bytes at a time


def prefetch_indices(kernel: Kernel, cta: Cta) -> None:
    """The first CTA takes the lengths, and each takes the start of the table's row that has its number."""
    axes, own = [kernel.axis(name) for name in EXTENTS], warp.special_register("ctaid.x")
    entry = ((cta.warp - 1) * WARP_LANES + cta.lane) * ENTRIES_A_THREAD

    def prefetch(array: str, indices: list[Val]) -> None:
        inside = [
            index < cta.parameters.number(f"{array}_size{axis}", i32()) for axis, index in enumerate(indices)
        ]
        with only_if(inside[0] & inside[-1]):
            address = cta.parameters.element_address(array, i32(), indices, len(indices))
            nvvm.prefetch(address, cache_level=nvvm.PrefetchCacheLevel.L2)

    with only_if(cta.warp > 0):
        with only_if(own.eq(0)):
            for array in filter(None, (axis.get(field) for axis in axes for field in ("lengths", "starts"))):
                prefetch(array, [entry])
        for table in filter(None, (axis.get("page_table") for axis in axes)):
            prefetch(table, [own, entry])
        lists = kernel.axis(kernel.streamed).get("lists")
        for entries in lists["entries"] if lists and not lists.get("starts") else ():
            prefetch(entries, [own, constant(0), constant(0), entry])
