"""A launch plan whose parameters show what a call bound, in place of a compiled kernel's."""

import struct
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from attnc.runtime.plan import Launch, Plan, Scalar, TensorMap

RANKS = {
    **dict.fromkeys(["q", "k", "v", "out"], 4),
    "lse": 3,
    "parts": 5,
    "part_lses": 4,
    **dict.fromkeys(["page_table", "table0", "table1"], 2),
    **dict.fromkeys(["q_lens", "kv_lens", "q_offsets", "kv_offsets", "cu_seqlens_q", "cu_seqlens_k"], 1),
    **dict.fromkeys(["sinks", "q_scale", "k_scale", "v_scale"], 1),
}
SCALARS = {
    **dict.fromkeys(["batch", "sm_count", "l2_bytes", "num_splits"], "i32"),
    **dict.fromkeys(["q_offset", "kv_offset", "has_q_offset"], "i32"),
    "scale": "f32",
    **dict.fromkeys([*RANKS, "workspace", "partial_out", "partial_max", "partial_sum"], "pointer"),
    **{f"{name}_size{axis}": "i32" for name, rank in RANKS.items() for axis in range(rank)},
    **{f"{name}_stride{axis}": "i64" for name, rank in RANKS.items() for axis in range(rank)},
}
CODES = {"i32": "i", "i64": "q", "f32": "f", "pointer": "Q"}
SIZES = [struct.calcsize(CODES[kind]) for kind in SCALARS.values()] + [128]
K_MAP = TensorMap(
    "k",
    2,
    ("k_size3", "k_size1", "k_size2", "k_size0"),
    ("2 * k_stride1", "2 * k_stride2", "2 * k_stride0"),
    (64, 128, 1, 1),
    128,
)


def compiled(cluster=1, overlaps=False, workspace_bytes="0", cubin=b"cubin", earlier=()):
    """`earlier` has the grids of launches that come first."""
    parameters = (*(Scalar(kind, name) for name, kind in SCALARS.items()), K_MAP)
    grid = (f"min(sm_count, {cluster} * out_size0)", "1", "1")
    launch = Launch("probe", grid, 384, 200_000, parameters, {"load": (0, 1)}, cluster, overlaps)
    launches = (*(Launch("probe", (ctas,), 384, 200_000, parameters, {}) for ctas in earlier), launch)
    return SimpleNamespace(ptx="ptx", cubin=cubin, plan=Plan(workspace_bytes, launches))


def unpack(params):
    values = {
        name: struct.unpack(CODES[kind], data)[0] for (name, kind), data in zip(SCALARS.items(), params)
    }
    for name, rank in RANKS.items():
        values[f"{name}_sizes"] = tuple(values[f"{name}_size{axis}"] for axis in range(rank))
        values[f"{name}_strides"] = tuple(values[f"{name}_stride{axis}"] for axis in range(rank))
    return SimpleNamespace(**values, k_map=params[-1])


def normal(*shape, dtype=ml_dtypes.bfloat16):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


def qkv(batch=2, tokens=5, keys=7, heads=4, kv_heads=2, depth=64):
    return (
        normal(batch, tokens, heads, depth),
        normal(batch, keys, kv_heads, depth),
        normal(batch, keys, kv_heads, depth),
    )
