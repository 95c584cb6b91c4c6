"""Divergence, warp-wide instructions, memory spaces, clusters and the launch call."""

import re
import struct
import sys

import numpy as np
import pytest
from tqdm import tqdm

from attnc.simulator import InvalidLaunch, Memory, Race, encode_tensor_map, launch

from .foreign.case import output_array
from .handwritten import TEMPLATE, TILE, run, wait

LANES = np.arange(32)
STORE = "st.global.u32 [mine], %r0;"


def test_lanes_leave_a_loop_one_by_one_and_meet_again():
    body = """
        mov.u32 %r0, 0; mov.u32 %r1, 0;
        bra test;
    after:
        activemask.b32 %r2;
        popc.b32 %r2, %r2;
        shfl.sync.bfly.b32 %r0, %r0, 1, 31, -1;
        mad.lo.u32 %r0, %r2, 1000, %r0;
        st.global.u32 [mine], %r0;
        ret;
    test:
        setp.ge.u32 %p0, %r1, tid;
        @%p0 bra after;
        add.u32 %r1, %r1, 1;
        add.u32 %r0, %r0, %r1;
        bra test;
    """
    partner = LANES ^ 1
    np.testing.assert_array_equal(run(body), 32000 + partner * (partner + 1) // 2)


def test_a_lane_may_wait_for_another_lane_of_its_warp():
    body = f"""
        @first_thread mbarrier.init.shared.b64 [smem], 31;
        mov.u32 %r0, 1;
        @!first_thread bra others;
        {wait("smem")}
        mov.u32 %r0, 2;
        bra join;
    others:
        mbarrier.arrive.shared.b64 _, [smem];
    join:
        bar.sync 0;
    """
    np.testing.assert_array_equal(run(body + STORE), 1 + (LANES == 0))


def test_scopes_have_their_own_registers_and_labels():
    scope = "{ .reg .b32 %r1; mov.u32 %r1, 5; bra end; mov.u32 %r1, 9; end: add.u32 %r0, %r0, %r1; }"
    body = f"mov.u32 %r0, 0; mov.u32 %r1, 100; {scope} {scope} add.u32 %r0, %r0, %r1;"
    np.testing.assert_array_equal(run(body + STORE), 110)


def test_moves_keep_their_order_when_registers_swap():
    body = """
        mov.u32 %r0, tid; mov.u32 %r1, 7; bar.sync 0;
        mov.u32 %r2, %r0; mov.u32 %r0, %r1; mov.u32 %r1, %r2; bar.sync 0;
        mad.lo.u32 %r0, %r0, 100, %r1;
    """
    np.testing.assert_array_equal(run(body + STORE), 700 + LANES)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("shfl.sync.up.b32 %r0, tid, 3, 0, -1;", np.where(LANES < 3, LANES, LANES - 3)),
        ("shfl.sync.down.b32 %r0, tid, 3, 31, -1;", np.where(LANES > 28, LANES, LANES + 3)),
        ("shfl.sync.idx.b32 %r0, tid, 2, 0x1c1f, -1;", LANES // 4 * 4 + 2),
        ("shfl.sync.up.b32 %r1|%p0, tid, 1, 0x1800, -1; selp.u32 %r0, 1, 0, %p0;", LANES % 8 > 0),
        ("vote.sync.ballot.b32 %r0, !first_thread, -1;", 0xFFFFFFFE),
        ("vote.sync.any.pred %p0, first_thread, -1; selp.u32 %r0, 1, 0, %p0;", 1),
        ("vote.sync.all.pred %p0, first_thread, -1; selp.u32 %r0, 1, 0, %p0;", 0),
        ("redux.sync.add.u32 %r0, tid, -1;", 496),
        ("sub.s32 %r1, 3, tid; redux.sync.min.s32 %r0, %r1, -1;", 2**32 - 28),
        ("shr.u32 %r1, tid, 4; match.any.sync.b32 %r0, %r1, -1;", np.where(LANES < 16, 0xFFFF, 0xFFFF0000)),
        ("elect.sync _|%p0, -1; selp.u32 %r0, 1, 0, %p0;", LANES == 0),
        ("mov.u32 %r0, %lanemask_lt;", (1 << LANES) - 1),
        ("st.shared.u8 [slot], 0x80; ld.shared.s8 %r0, [slot];", 0xFFFFFF80),
        ("st.shared.u32 [slot], -2; ld.shared.s32 %rd0, [slot]; mov.b64 {_, %r0}, %rd0;", 0xFFFFFFFF),
        (
            "cvt.u64.u32 %rd0, slot; cvta.shared.u64 %rd0, %rd0; st.u32 [%rd0], tid;"
            "ld.shared.u32 %r0, [slot];",
            LANES,
        ),
        (".local .align 4 .b8 stack[8]; st.local.u32 [stack+4], tid; ld.local.u32 %r0, [stack+4];", LANES),
        (
            ".shared .align 4 .b8 fixed[4]; st.shared.u32 [fixed], 3; st.shared.u32 [smem], 4;"
            "ld.shared.u32 %r0, [fixed];",
            3,
        ),
        ("st.shared.u32 [smem], 0; atom.shared.add.u32 %r0, [smem], 2;", 2 * LANES),
        ("st.shared.u32 [smem], 0; add.u32 %r1, tid, 1; atom.shared.cas.b32 %r0, [smem], tid, %r1;", LANES),
    ],
)
def test_one_warp(body, expected):
    np.testing.assert_array_equal(run(body + STORE), expected)


def test_a_barrier_reduces_over_its_warps():
    body = "setp.lt.u32 %p0, tid, 40; bar.red.popc.u32 %r0, 1, 64, %p0;"
    np.testing.assert_array_equal(run(body + STORE, warps=2), 40)


def test_an_atomic_counter_hands_out_each_ticket_once_in_an_order_set_by_the_seed():
    body = """
        @!first_thread ret;
        atom.global.add.u32 %r0, [out], 1;
        mad.wide.u32 %rd0, %r0, 4, out;
        st.global.u32 [%rd0+4], %ctaid.x;
    """
    first, again, other = (run(body, ctas=31, seed=seed) for seed in (1, 1, 2))
    assert first[0] == 31 and sorted(first[1:]) == list(range(31))
    assert list(first) == list(again) != list(other)


PEER = """
    mov.u32 %r1, %cluster_ctarank;
    st.shared.u32 [slot], %r1;
    barrier.cluster.arrive; barrier.cluster.wait;
    xor.b32 %r2, %r1, 1;
    mapa.shared::cluster.u32 %r3, slot, %r2;
    ld.shared::cluster.u32 %r0, [%r3];
    mad.wide.u32 mine, %r1, 128, mine;
    st.global.u32 [mine], %r0;
"""


def test_a_cta_reads_its_peer():
    body = PEER + "barrier.cluster.arrive; barrier.cluster.wait;"
    out = run(body, ctas=2, cluster=(2, 1, 1), out=output_array(64, np.uint32))
    np.testing.assert_array_equal(out, [1] * 32 + [0] * 32)


def test_a_cta_may_not_exit_while_its_peer_can_read_it():
    for seed in range(6):
        with pytest.raises(Race, match="exit"):
            run(PEER, ctas=2, cluster=(2, 1, 1), out=output_array(64, np.uint32), seed=seed)


def test_bulk_copies_go_through_shared_memory():
    body = f"""
        st.global.u32 [mine], tid;
        @!first_thread ret;
        mbarrier.init.shared.b64 [smem+512], 1;
        mbarrier.arrive.expect_tx.shared.b64 _, [smem+512], 32;
        cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [smem], [out], 32, [smem+512];
        {wait("smem+512")}
        cp.async.bulk.global.shared::cta.bulk_group [out+96], [smem], 32;
        cp.async.bulk.commit_group;
        cp.async.bulk.wait_group 0;
    """
    np.testing.assert_array_equal(run(body), LANES % 24)


def test_tma_fills_with_zeros_before_the_tensor_too():
    body = f"""
        @first_thread mbarrier.init.shared.b64 [smem+2048], 1;
        @first_thread mbarrier.arrive.expect_tx.shared.b64 _, [smem+2048], 1024;
        @first_thread cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
            [smem], [map, {{-4, -1}}], [smem+2048];
        {wait("smem+2048")}
        ld.shared.u32 %r0, [slot+256];
    """
    np.testing.assert_array_equal(run(body + STORE), [0] * 4 + list(TILE[1, :28]))


def test_completion_is_asynchronous_and_the_policy_decides_when():
    body = f"""
        @first_thread mbarrier.init.shared.b64 [smem+2048], 1;
        @first_thread mbarrier.arrive.expect_tx.shared.b64 _, [smem+2048], 1024;
        @first_thread cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
            [smem], [map, {{0, 0}}], [smem+2048];
        bar.sync 0;
        mbarrier.test_wait.parity.shared.b64 %p0, [smem+2048], 0;
        selp.u32 %r0, 1, 0, %p0;
        {wait("smem+2048")}
        {STORE}
    """
    assert run(body, policy="early")[0] == 1
    assert run(body, policy="late")[0] == 0
    assert {run(body, seed=seed)[0] for seed in range(12)} == {0, 1}


def launch_empty(**changes):
    options = {"entry": "kernel", "grid": (2, 1, 1), "block": (32, 1, 1), "params": [bytes(8), bytes(128)]}
    return launch(TEMPLATE.format(target="sm_90a", body=""), memory=Memory(), **(options | changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"entry": "other"}, "its entries: kernel"),
        ({"params": [bytes(8)]}, "takes 2 parameters"),
        ({"params": [bytes(4), bytes(128)]}, "parameter 0 has 8 bytes"),
        ({"grid": (0, 1, 1)}, "three positive sizes"),
        ({"block": (2048, 1, 1)}, "allows 1024"),
        ({"cluster": (4, 1, 1)}, "must divide"),
        ({"shared_bytes": 232_449}, "limit is 232448"),
        ({"omissions": ["everything"]}, "unknown omissions"),
        ({"policy": "never"}, "policy is"),
    ],
)
def test_a_launch_that_the_driver_would_refuse(changes, message):
    with pytest.raises(InvalidLaunch, match=message):
        launch_empty(**changes)


def test_a_long_run_shows_a_bar_before_its_first_cluster_ends(capsys, monkeypatch):
    monkeypatch.setattr(sys.modules[launch.__module__], "tqdm", eager_tqdm)
    run(
        "mov.u32 %r0, 0; again: bar.sync 0; add.u32 %r0, %r0, 1; setp.lt.u32 %p0, %r0, 300; @%p0 bra again;",
        progress=True,
    )
    assert re.search(r"simulating kernel: .* 0/1 .* instructions", capsys.readouterr().err)


def eager_tqdm(**options):
    return tqdm(**(options | {"delay": 0, "mininterval": 0}))


def test_a_short_run_counts_its_instructions_and_shows_no_bar(capsys):
    assert launch_empty(progress=True).instructions == 2 * 11
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"address": 8}, "multiple of 16"),
        ({"strides": [200]}, "multiples of 16"),
        ({"dims": [64, 0]}, "between 1 and 2"),
        ({"box": [64, 257]}, "between 1 and 256"),
        ({"box": [4, 8]}, "8 bytes is not a multiple"),
        ({"swizzle": 64}, "exceeds the 64-byte swizzle"),
        ({"dims": [1] * 6}, "rank 6"),
    ],
)
def test_a_tensor_map_that_the_driver_would_refuse(changes, message):
    valid = {
        "address": 256,
        "element_bytes": 2,
        "dims": [64, 8],
        "strides": [128],
        "box": [64, 8],
        "swizzle": 128,
    }
    assert len(encode_tensor_map(**valid)) == 128
    with pytest.raises(InvalidLaunch, match=message):
        encode_tensor_map(**(valid | changes))


def test_memory_past_4_gib_is_reached_without_being_copied():
    lazy, memory = np.zeros(2**32 + 4096, np.uint8), Memory()
    memory.map("large", lazy.ctypes.data, lazy.nbytes, writable=True)
    ptx = TEMPLATE.format(target="sm_90a", body="st.global.u32 [mine+4294967296], tid;")
    params = [struct.pack("Q", lazy.ctypes.data), bytes(128)]
    launch(ptx, "kernel", grid=(1, 1, 1), block=(32, 1, 1), params=params, memory=memory)
    np.testing.assert_array_equal(lazy[2**32 :][:128].view(np.uint32), LANES)
