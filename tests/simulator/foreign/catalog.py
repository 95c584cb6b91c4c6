"""The Triton and Gluon kernels by name. docs/verification.md cites these names."""

from functools import cache, partial

import numpy as np
from ml_dtypes import float8_e4m3fn, float8_e5m2

from .gluon_kernels import (
    async_wgmma,
    gathered_matmul,
    load_maximum,
    multicast,
    pair_matmul,
    tmem_copy,
    tmem_round_trip,
)
from .triton_kernels import attention, matmul, pointer_matmul, ragged_copy, scalar_math, tile_copy, tile_sum

BUILDERS = {}
for arch in (90, 100):
    for name, builder in {
        "matmul": partial(matmul, arch),
        "matmul-mn-f16": partial(matmul, arch, np.float16, a_major="M", b_major="N"),
        "matmul-m64": partial(matmul, arch, m=64),
        "matmul-swizzle64": partial(matmul, arch, n=32, step=32, b_major="N"),
        "matmul-swizzle32": partial(matmul, arch, n=16, step=16, b_major="N"),
        "matmul-e4m3": partial(matmul, arch, float8_e4m3fn, step=128),
        "matmul-e5m2-m64-swizzle64": partial(matmul, arch, float8_e5m2, m=64, step=64),
        "matmul-tf32": partial(matmul, arch, np.float32, step=32),
        "cp-async": partial(pointer_matmul, arch),
        "cp-async-mbarrier": partial(gathered_matmul, arch, 128),
        "attention": partial(attention, arch),
        "attention-e4m3": partial(attention, arch, float8_e4m3fn),
        "multicast": partial(multicast, arch),
        "copy-ragged": partial(ragged_copy, arch),
        "scalar-math": partial(scalar_math, arch),
    }.items():
        BUILDERS[f"sm{arch}-{name}"] = builder

BUILDERS |= {
    "sm90-async-wgmma": async_wgmma,
    "sm90-copy-sum": partial(tile_sum, 90),
    "sm90-attention-2-warpgroups": partial(attention, 90, num_warps=8),
    "sm90-mma-sync": partial(pointer_matmul, 90, m=32),
    "sm90-mma-sync-tf32": partial(pointer_matmul, 90, np.float32, m=16, n=32),
    "sm90-mma-sync-e4m3": partial(pointer_matmul, 90, float8_e4m3fn, m=32),
    "sm100-matmul-e4m3-n": partial(matmul, 100, float8_e4m3fn, step=128, b_major="N"),
    "sm100-matmul-specialized": partial(matmul, 100, specialize=True),
    "sm100-attention-m64": partial(attention, 100, m=64, tokens=128),
    "sm100-attention-specialized": partial(attention, 100, specialize=True),
    "sm100-pair-m256": partial(pair_matmul, 256, "K"),
    "sm100-pair-m256-tmem": partial(pair_matmul, 256, "N", a_in_tmem=True),
    "sm100-pair-m128": partial(pair_matmul, 128, "N"),
    "sm100-pair-m128-e4m3": partial(pair_matmul, 128, "N", in_fp8=True),
    "sm100-tmem-copy": tmem_copy,
    "sm103-load-maximum": load_maximum,
    "sm100-copy-rank2": partial(tile_copy, 100, 2, 16),
    "sm100-copy-rank3": partial(tile_copy, 100, 3, 32),
    "sm100-copy-rank4": partial(tile_copy, 100, 4, 64),
    "sm100-copy-rank5": partial(tile_copy, 100, 5, 128),
}
for shape in ("16x64b", "16x128b", "16x256b"):
    BUILDERS[f"sm100-ld-{shape}"] = partial(tmem_round_trip, "32x32b", shape)
    BUILDERS[f"sm100-st-{shape}"] = partial(tmem_round_trip, shape, "32x32b")


@cache
def foreign_case(name):
    return BUILDERS[name]()
