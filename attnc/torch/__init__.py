"""attnc as PyTorch operators, and drop-ins for other libraries' attention. See docs/frameworks.md."""

from .._extras import require

require("torch", "2.10")

from . import (
    _gradients,  # noqa: F401 (it registers the operators' derivatives)
    fa3,
    fa4,
)
from ._flash import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from ._flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata
from ._flash_packed import (
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from ._flex import flex_attention
from ._merge import merge
from ._operators import attention, mla_decode
from ._sdpa import scaled_dot_product_attention

__all__ = [
    "attention",
    "fa3",
    "fa4",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "flex_attention",
    "get_mla_metadata",
    "merge",
    "mla_decode",
    "scaled_dot_product_attention",
]
