"""Bundles whose plans, in place of a compiler's, show everything that a call bound."""

import hashlib
from unittest import mock

import attnc
from attnc._build import build
from attnc.compiler import cache
from attnc.compiler.compiled import Compiled, Report
from attnc.runtime.plan import Launch, Plan, Scalar, TensorMap

from ..runtime import probe_plan

RANKS = probe_plan.RANKS | {"k_rope": 4, "kv_scales": 4, **{f"table{number}": 3 for number in range(4)}}
RANKS |= {"k_block_scale": 4, "v_block_scale": 4, "q_scale": 3, "k_scale": 2, "v_scale": 2, "out_scale": 3}
NUMBERS = (
    "batch",
    "sm_count",
    "l2_bytes",
    "num_splits",
    "q_offset",
    "kv_offset",
    "has_q_offset",
    "adds_new_keys",
)


def _of_arrays(ranks):
    for name, rank in ranks.items():
        yield Scalar("pointer", name)
        yield from (
            Scalar("i64", f"{name}_{part}{axis}") for part in ("size", "stride") for axis in range(rank)
        )


EVERY_NAME = (
    Scalar("f32", "scale"),
    *(Scalar("i32", name) for name in NUMBERS),
    *(Scalar("pointer", name) for name in ("workspace", "partial_out")),
    *_of_arrays(RANKS),
    TensorMap("k", 1, ("k_size3", "k_size1", "k_size0"), ("16 * k_size1", "32"), (64, 8, 1), 64),
    *(TensorMap("q", 2**n, ("q_size1",), (), (16,), swizzle) for n, swizzle in enumerate((0, 32, 64, 128))),
)
GRADIENT_RANKS = {"d_lse": 3, "d_sinks": 1, **{f"d_table{number}": 3 for number in range(4)}}
GRADIENT_RANKS |= dict.fromkeys(("d_out", "d_q", "d_k", "d_v"), 4)
BACKWARD_NAMES = (*EVERY_NAME, Scalar("i32", "has_d_lse"), *_of_arrays(GRADIENT_RANKS))


def probe(parameters=EVERY_NAME, shared_bytes=100_000):
    launches = (
        Launch("sometimes", ("batch % 2", "2", "3"), 32, 0, (), {}),
        Launch("probe", ("4 * min(sm_count, batch)",), 384, shared_bytes, tuple(parameters), {}, 4, True),
        Launch("last", ("1", "q_size0"), 64, 16, (Scalar("pointer", "out"),), {}, overlaps=True),
    )
    return Plan("256 * (batch % 3) * (2 if lse else 1)", launches)


def build_probes(folder, specs, targets=("sm_90a",), plan=None):
    """Return the loaded kernels, by name."""
    plan = plan or probe()

    def compile_entry(*inputs):
        code = hashlib.sha256(repr((cache.cache_key(*inputs), plan)).encode()).hexdigest()
        return Compiled(f"ptx {code}", f"cubin {code}".encode(), plan, Report(1, 0, 0, 0, {}, inputs[2]))

    def compile_chain(chain, target):
        code, report = cache.chain_key(chain, target), Report(1, 0, 0, 0, {}, None)
        return Compiled(f"ptx {code}", f"cubin {code}".encode(), probe(BACKWARD_NAMES), report)

    stand_ins = {"load_or_compile": compile_entry, "load_or_compile_chain": compile_chain}
    with mock.patch.multiple(cache, load=lambda key: None, **stand_ins):
        return {bundle.name: attnc.load(path) for path, bundle in build(specs, targets, folder, jobs=1)}
