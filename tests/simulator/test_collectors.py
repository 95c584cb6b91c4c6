"""An MMA may take an operand from a collector buffer only if the buffer holds that operand."""

import numpy as np
import pytest

from attnc.simulator import IllegalInstruction, Race

from .handwritten import run, wait
from .test_faults import ALLOCATE, FREE, ONES

COMMIT = "@first_thread tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [smem+20008];"


def mma(usage, a="%rd0", b="%rd0"):
    """`usage` is a buffer and its action, or "a" or "b" for an MMA of that kind with no qualifier."""
    stationary, qualifier = ".ws" * (usage[0] == "b"), f".collector::{usage}" * ("::" in usage)
    opcode = f"tcgen05.mma{stationary}.cta_group::1.kind::f16{qualifier}"
    return f"@first_thread {opcode} [tmem], {a}, {b}, 0x08100490, 0;"


def multiply(*steps, parity=0):
    body = f"""
        @first_thread mbarrier.init.shared.b64 [smem+20008], 1;
        {ALLOCATE.replace("], 32", "], 64")}{ONES}
        mov.b64 %rd0, {{%r1, 0x40004040}};
        add.u64 %rd1, %rd0, 2;
        {" ".join(steps)} {COMMIT} {wait("smem+20008", parity)}
        tcgen05.fence::after_thread_sync;
        tcgen05.ld.sync.aligned.32x32b.x1.b32 {{%r4}}, [%r15];
        tcgen05.wait::ld.sync.aligned;
        cvt.rni.u32.f32 %r9, %r4;
        st.global.u32 [mine], %r9;
        {FREE.replace("tmem, 32", "tmem, 64")}"""
    return run(body, warps=4)


@pytest.mark.parametrize(
    "steps",
    [
        [mma("a::fill"), mma("a::use", b="%rd1"), mma("a::lastuse")],
        [mma("a::fill"), mma("a::fill", a="%rd1"), mma("a::use", a="%rd1")],
        [mma("b1::fill"), mma("b2::fill", b="%rd1"), mma("b"), mma("b1::lastuse", a="%rd1")],
    ],
)
def test_reuse(steps):
    np.testing.assert_array_equal(multiply(*steps), 16)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([mma("a::use")], "buffer is empty"),
        ([mma("b0::lastuse")], "buffer is empty"),
        ([mma("b0::fill"), mma("b1::use")], "buffer is empty"),
        ([mma("a::fill"), mma("a::lastuse"), mma("a::use")], "buffer is empty"),
        ([mma("a::fill"), mma("a::discard"), mma("a::use")], "buffer is empty"),
        ([mma("a::fill"), mma("a"), mma("a::use")], "buffer is empty"),
        ([mma("b0::fill"), mma("b"), mma("b0::use")], "buffer is empty"),
        ([mma("a::fill"), mma("a::use", a="%rd1")], "another operand"),
        ([mma("b3::fill"), mma("b3::lastuse", b="%rd1")], "another operand"),
        ([mma("a::fill"), mma("a::use").replace("0x08100490", "0x08100010")], "another operand"),
        ([mma("a::fill").replace("a::fill", "b0::fill")], "without .ws has no collector::b0"),
        ([mma("b0::fill").replace("b0::fill", "a::fill")], "with .ws has no collector::a"),
    ],
)
def test_wrong_reuse(steps, message):
    with pytest.raises(IllegalInstruction, match=message):
        multiply(*steps)


def test_an_operand_may_not_change_between_its_fill_and_its_use():
    overwrite = "@first_thread st.shared.u32 [smem], 0; fence.proxy.async; bar.sync 3;"
    with pytest.raises(Race, match="changed in memory since its collector buffer was filled"):
        multiply(mma("a::fill"), COMMIT, wait("smem+20008"), overwrite, mma("a::use"), parity=1)
