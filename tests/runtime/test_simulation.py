"""A plan and hand-written PTX run in the real simulator, through the public call."""

from types import SimpleNamespace

import numpy as np
import pytest

import attnc
from attnc.compiler import cache
from attnc.runtime.plan import Launch, Plan, Scalar, TensorMap

from .probe_plan import qkv

# Each thread copies one word, and the tensor map only has to arrive.
PTX = """
.version 8.8
.target sm_90a
.address_size 64
.visible .entry copy(.param .u64 source, .param .align 64 .b8 map[128], .param .u64 destination) {
    .reg .b32 %r<4>;
    .reg .b64 %rd<4>;
    ld.param.u64 %rd1, [source];
    ld.param.u64 %rd2, [destination];
    mov.u32 %r1, %tid.x;
    mov.u32 %r2, %ctaid.x;
    mad.lo.s32 %r1, %r2, 32, %r1;
    mul.wide.u32 %rd3, %r1, 4;
    add.s64 %rd1, %rd1, %rd3;
    add.s64 %rd2, %rd2, %rd3;
    ld.global.b32 %r3, [%rd1];
    st.global.b32 [%rd2], %r3;
    ret;
}
"""
ROWS = "q_size0 * q_size1 * q_size2"


def kernel_that_copies(monkeypatch, *moves):
    tensor_map = TensorMap("k", 2, ("k_size3", "k_size1"), ("2 * k_stride1",), (64, 8), 128)
    launches = tuple(
        Launch("copy", (ROWS, "1", "1"), 32, 0, (Scalar("pointer", a), tensor_map, Scalar("pointer", b)), {})
        for a, b in moves
    )
    compiled = SimpleNamespace(ptx=PTX, cubin=b"", plan=Plan(f"{ROWS} * 128", launches))
    monkeypatch.setattr(cache, "load_or_compile", lambda *inputs: compiled)
    return attnc.compile(attnc.Attention(q_heads=4, kv_heads=2, head_dim=64))


def test_launches_run_in_order(monkeypatch):
    q, k, v = qkv()
    out = kernel_that_copies(monkeypatch, ("q", "workspace"), ("workspace", "out"))(q, k, v)
    np.testing.assert_array_equal(out, q)


def test_inputs_are_read_only(monkeypatch):
    with pytest.raises(attnc.Error, match="'q', which is read-only"):
        kernel_that_copies(monkeypatch, ("q", "q"))(*qkv())
