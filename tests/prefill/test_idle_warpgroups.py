"""A warpgroup with no rows does no mathematics, and that changes no bit."""

import pytest

import attnc
from attnc.runtime.simulation import simulating

from ..support.backends import assert_same_bits
from ..support.inputs import dense, sequences

pytestmark = pytest.mark.slow


def kernels(depth):
    spec = attnc.Attention(q_heads=2, kv_heads=1, head_dim=depth, mask=attnc.masks.causal())
    default = attnc.compile(spec, "sm_90a").report.schedule
    return [attnc.compile(spec, "sm_90a", default.replace(idle_warpgroups=each)) for each in (True, False)]


@pytest.mark.parametrize(("depth", "q_len", "busy"), [(128, 64, 1), (128, 65, 2), (64, 3, 1), (64, 128, 2)])
def test_only_warpgroups_with_rows_multiply(depth, q_len, busy):
    arguments, outs, warps = dense(q_len, 200, depth=depth, heads=2, kv_heads=1), [], []
    for kernel in kernels(depth):
        with simulating(trace=True) as results:
            outs.append(kernel(*(arguments[name] for name in "qkv")))
        moments = results[-1].trace.moments
        warps.append({x.warp for x in moments if any(name.startswith("wgmma") for name in x.opcodes)})
    assert warps[0] == set(range(4 * busy)) and len(warps[1]) == kernel.report.roles["math"]
    assert_same_bits(*outs)


@pytest.mark.parametrize("backend", ["sm_90a", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_padding_is_still_written(backend):
    backend.check(sequences([2, 140], [150, 140], depth=64, heads=2, kv_heads=1, mask="causal"))
