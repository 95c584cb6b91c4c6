"""Instructions that touch memory, other lanes or other warps. Importing a module registers its decoders."""

from . import (
    copies,
    load_store,
    mbarrier,
    synchronization,
    tcgen05,
    tcgen05_mma,
    tensor_allocation,
    warp_matrix,
    warp_wide,
    wgmma,
)
from .registry import decode_instruction

__all__ = [
    "copies",
    "decode_instruction",
    "load_store",
    "mbarrier",
    "synchronization",
    "tcgen05",
    "tcgen05_mma",
    "tensor_allocation",
    "warp_matrix",
    "warp_wide",
    "wgmma",
]
