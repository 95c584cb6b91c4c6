"""Each kind of fault, provoked by one change to a small kernel that is otherwise right."""

import numpy as np
import pytest

from attnc.simulator import (
    Deadlock,
    IllegalInstruction,
    InvalidLaunch,
    Misaligned,
    MissingFence,
    OutOfBounds,
    Race,
    RegisterBudget,
    TensorMemoryFault,
    Uninitialized,
    Unsupported,
)

from .handwritten import TILE, run, wait, without

SEEDS = range(6)
LANES = np.arange(32)

HAND_OVER = f"""
    @first_thread mbarrier.init.shared.b64 [smem+512], 32;
    bar.sync 0;
    @!first_warp bra consumer;
    .loc 1 7 0
    st.shared.u32 [slot], tid;
    mbarrier.arrive.shared.b64 _, [smem+512];
    ret;
consumer:
    .loc 1 12 0
    {wait("smem+512")}
    ld.shared.u32 %r0, [slot];
    st.global.u32 [mine], %r0;
"""
ROLES = {"producer": range(1), "consumer": range(1, 2)}

TMA_LOAD = f"""
    @first_thread mbarrier.init.shared.b64 [smem+2048], 1;
    @first_thread mbarrier.arrive.expect_tx.shared.b64 _, [smem+2048], 1024;
    @first_thread cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
        [smem], [map, {{0, 0}}], [smem+2048];
    {wait("smem+2048")}
    ld.shared.u32 %r0, [slot+128];
    st.global.u32 [mine], %r0;
"""

TMA_STORE = """
    st.shared.u32 [slot], tid;
    fence.proxy.async.shared::cta;
    @first_thread cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [map, {0, 7}], [smem];
    @first_thread cp.async.bulk.commit_group;
    @first_thread cp.async.bulk.wait_group.read 0;
"""

CP_ASYNC = """
    st.global.u32 [mine], tid;
    cp.async.ca.shared.global [slot], [mine], 4;
    cp.async.commit_group;
    cp.async.wait_group 0;
    ld.shared.u32 %r0, [slot];
    add.u32 %r0, %r0, 1;
    st.global.u32 [mine], %r0;
"""

# Fills 16 KiB with bf16 ones, so that any MMA of depth 16 on them gives 16.
ONES = """
    mov.b32 %r0, 0x3f803f80;
    mad.lo.u32 %r1, tid, 16, base;
    add.u32 %r2, base, 16384;
fill:
    st.shared.v4.b32 [%r1], {%r0, %r0, %r0, %r0};
    mad.lo.u32 %r1, %ntid.x, 16, %r1;
    setp.lt.u32 %p0, %r1, %r2;
    @%p0 bra fill;
    fence.proxy.async;
    bar.sync 0;
    shr.u32 %r1, base, 4;
"""

WGMMA = f"""{ONES}
    mov.b64 %rd0, {{%r1, 0x40000040}};
    wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {{%r4, %r5, %r6, %r7}},
        {{%r0, %r0, %r0, %r0}}, %rd0, 0, 1, 1, 0;
    wgmma.commit_group.sync.aligned;
    mov.b32 %r8, %r4;
    // in flight
    wgmma.wait_group.sync.aligned 0;
    cvt.rni.u32.f32 %r9, %r8;
    st.global.u32 [mine], %r9;
"""

ALLOCATE = """
    @first_warp tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [smem+20000], 32;
    bar.sync 1;
    ld.shared.u32 tmem, [smem+20000];
    and.b32 %r15, warp, 3;
    mad.lo.u32 %r15, %r15, 0x200000, tmem;
"""
FREE = """
    bar.sync 2;
    @first_warp tcgen05.dealloc.cta_group::1.sync.aligned.b32 tmem, 32;
"""

# Warps 0 to 3 write, and warps 4 to 7 read the same lanes.
TMEM_HAND_OVER = f"""{ALLOCATE}
    setp.lt.u32 %p1, warp, 4;
    @%p1 tcgen05.st.sync.aligned.32x32b.x1.b32 [%r15], {{tid}};
    tcgen05.wait::st.sync.aligned;
    tcgen05.fence::before_thread_sync;
    bar.sync 3;
    tcgen05.fence::after_thread_sync;
    tcgen05.ld.sync.aligned.32x32b.x1.b32 {{%r0}}, [%r15];
    tcgen05.wait::ld.sync.aligned;
    st.global.u32 [mine], %r0;
{FREE}"""

TCGEN05_MMA = f"""
    @first_thread mbarrier.init.shared.b64 [smem+20008], 1;
{ALLOCATE}{ONES}
    mov.b64 %rd0, {{%r1, 0x40004040}};
    @first_thread tcgen05.mma.cta_group::1.kind::f16 [tmem], %rd0, %rd0, 0x08040490, 0;
    @first_thread tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [smem+20008];
    // in flight
    {wait("smem+20008")}
    tcgen05.fence::after_thread_sync;
    tcgen05.ld.sync.aligned.32x32b.x1.b32 {{%r4}}, [%r15+15];
    tcgen05.wait::ld.sync.aligned;
    cvt.rni.u32.f32 %r9, %r4;
    st.global.u32 [mine], %r9;
{FREE}"""

REGISTERS = """
    setp.lt.u32 %p0, warp, 4;
    @%p0 setmaxnreg.dec.sync.aligned.u32 40;
    @!%p0 setmaxnreg.inc.sync.aligned.u32 232;
    st.global.u32 [mine], 1;
"""

KERNELS = {
    "hand-over": (HAND_OVER, {"warps": 2}, np.r_[0 * LANES, LANES]),
    "tma load": (TMA_LOAD, {}, TILE[1]),
    "tma store": (TMA_STORE, {}, 0),
    "cp.async": (CP_ASYNC, {}, LANES + 1),
    "wgmma": (WGMMA, {"warps": 4, "target": "sm_90a"}, 16),
    "tmem": (TMEM_HAND_OVER, {"warps": 8}, np.arange(256) % 128),
    "tcgen05.mma": (TCGEN05_MMA, {"warps": 4}, 16),
    "registers": (REGISTERS, {"warps": 12}, 1),
}


@pytest.mark.parametrize("name", KERNELS)
def test_the_unchanged_kernels_are_right(name):
    body, options, expected = KERNELS[name]
    for seed in SEEDS:
        np.testing.assert_array_equal(run(body, seed=seed, **options), expected)


@pytest.mark.parametrize(
    ("name", "deleted", "fault", "message"),
    [
        ("hand-over", "mbarrier.arrive", Deadlock, "lacks 32 of 32 arrivals"),
        ("hand-over", "try_wait", (Race, Uninitialized), "race on shared byte 0|uninitialized"),
        ("hand-over", "bar.sync", (Race, IllegalInstruction), "initializ"),
        ("tma load", "try_wait", Race, "wait on the mbarrier at shared byte 2048"),
        ("tma load", "expect_tx", Deadlock, "lacks 1 of 1 arrivals"),
        ("tma store", "fence.proxy", MissingFence, "fence.proxy.async"),
        ("tma store", "commit_group", Race, "exits while this may still be using"),
        ("tma store", "wait_group", Race, "exits while this may still be using"),
        ("cp.async", "commit_group", Race, "cp.async.wait_group"),
        ("cp.async", "wait_group", Race, "cp.async.wait_group"),
        ("wgmma", "fence.proxy", MissingFence, "fence.proxy.async"),
        ("wgmma", "bar.sync", (Race, Uninitialized), "race on shared byte|uninitialized"),
        ("wgmma", "wgmma.fence", MissingFence, "wgmma.fence"),
        ("wgmma", "commit_group", Race, "wgmma.commit_group and wgmma.wait_group"),
        ("wgmma", "wait_group", Race, "reads an accumulator"),
        ("tmem", "wait::st", Race, "tcgen05.wait::st"),
        ("tmem", "wait::ld", Race, "deallocation is not ordered after the read"),
        ("tmem", "before_thread_sync", MissingFence, "before_thread_sync"),
        ("tmem", "after_thread_sync", MissingFence, "after_thread_sync"),
        ("tmem", "dealloc", TensorMemoryFault, "32 columns still allocated"),
        ("tcgen05.mma", "fence.proxy", MissingFence, "fence.proxy.async"),
        ("tcgen05.mma", "tcgen05.commit", Deadlock, "lacks 1 of 1 arrivals"),
        ("tcgen05.mma", "try_wait", (Race, Uninitialized), "tcgen05.commit|uninitialized"),
        ("tcgen05.mma", "after_thread_sync", MissingFence, "after_thread_sync"),
        ("registers", "setmaxnreg.dec", RegisterBudget, "2048 more registers, with 0 free"),
    ],
)
def test_deleting_a_line_is_caught_under_every_seed(name, deleted, fault, message):
    body, options, _ = KERNELS[name]
    for seed in SEEDS:
        with pytest.raises(fault, match=message):
            run(without(body, deleted), seed=seed, **options)


@pytest.mark.parametrize(
    ("name", "old", "new", "fault", "message"),
    [
        ("hand-over", "[smem+512], 32", "[smem+512], 31", IllegalInstruction, "expects 31 more"),
        ("hand-over", "[slot], tid", "[smem+512], tid", (IllegalInstruction, Deadlock), "overwritten|lacks"),
        ("tma load", "], 1024", "], 2048", Deadlock, "1024 bytes"),
        ("tma load", "[smem], [map", "[smem+64], [map", Misaligned, "multiple of 128"),
        ("tma load", "[smem], [map", "[smem+32256], [map", OutOfBounds, "CTA's 32768 bytes"),
        ("tma load", "{0, 0}", "{1, 0}", Misaligned, "multiple of 16 bytes"),
        ("tma load", "[map,", "[out,", IllegalInstruction, "encode_tensor_map"),
        ("tma store", "{0, 7}", "{0, 6}", Uninitialized, "stored to global memory"),
        (
            "tma store",
            "@first_thread cp.async.bulk.wait",
            "@!first_thread cp.async.bulk.wait",
            Race,
            "thread that",
        ),
        ("wgmma", "// in flight", "add.f32 %r10, %r8, %r8;", Race, "reads an accumulator"),
        ("wgmma", "// in flight", "add.u32 %r0, %r1, 1;", Race, "overwrites a register"),
        ("wgmma", "// in flight", "st.shared.u32 [slot], tid;", Race, "race on shared byte"),
        (
            "wgmma",
            "fence.sync.aligned;",
            "fence.sync.aligned; or.b32 %r0, %r0, 0;",
            MissingFence,
            "computed after",
        ),
        ("wgmma", "0x40000040", "0x40020040", Unsupported, "base offset"),
        ("tmem", "%r15, warp, 3", "%r15, warp, 1", TensorMemoryFault, "may touch only tensor memory lanes"),
        ("tmem", "{%r0}, [%r15]", "{%r0}, [%r15+32]", OutOfBounds, "not all allocated"),
        ("tmem", "{%r0}, [%r15]", "{%r0}, [%r15+1]", Uninitialized, "first read at PTX line .*tcgen05.ld"),
        ("tmem", "tmem, 32", "tmem, 64", TensorMemoryFault, "not an allocation"),
        ("tcgen05.mma", "// in flight", "st.shared.u32 [slot], tid;", Race, "race on shared byte"),
        ("tcgen05.mma", "0x08040490, 0", "0x08040490, 1", Uninitialized, "first read at .*tcgen05.mma"),
        ("tcgen05.mma", "0x08040490", "0x08040494", Unsupported, "bits 0x4 are reserved or not modelled"),
        ("tcgen05.mma", "0x08040490", "0x06040490", IllegalInstruction, "no shape M = 96"),
        ("tcgen05.mma", "0x40004040", "0x40000040", IllegalInstruction, "bits 46 to 48"),
        ("registers", "232", "240", RegisterBudget, "the CTA has 168 for each of its 384 threads"),
        ("registers", "232", "230", RegisterBudget, "multiple of 8"),
    ],
)
def test_changing_an_operand_is_caught_under_every_seed(name, old, new, fault, message):
    body, options, _ = KERNELS[name]
    assert body.count(old) == 1
    for seed in SEEDS:
        with pytest.raises(fault, match=message):
            run(body.replace(old, new), seed=seed, **options)


@pytest.mark.parametrize(
    ("body", "fault", "message"),
    [
        ("st.global.u32 [mine+4], tid;", OutOfBounds, "byte 128 of 'out', which has 128"),
        ("ld.global.u32 %r0, [mine+-4];", OutOfBounds, "byte -4 of 'out'"),
        ("ld.global.u64 %rd0, [out+4];", Misaligned, "multiple of 8"),
        ("ld.shared.u32 %r0, [slot+32768];", OutOfBounds, "CTA's 32768 bytes"),
        ("ld.shared.u32 %r0, [slot+2];", Misaligned, "multiple of 4"),
        ("ld.shared.u32 %r0, [slot]; ld.shared.u32 %r1, [%r0];", Uninitialized, "as an address"),
        ("ld.shared.u32 %r0, [slot]; setp.eq.u32 %p0, %r0, 0; @%p0 ret;", Uninitialized, "decides whether"),
        ("bar.sync 1, 64;", Deadlock, "32 of 64 threads"),
        ("@first_thread bar.sync 0;", IllegalInstruction, "must execute this together"),
        ("trap;", IllegalInstruction, "trapped"),
        ("frobnicate.b32 %r0, %r1;", Unsupported, r"unknown instruction\n.*frobnicate.b32 %r0, %r1"),
        ("prmt.b32.f4e %r0, %r1, %r2, 0;", Unsupported, r"unknown qualifier .f4e\n.*prmt.b32.f4e"),
        ("mov.u32 %r0, %clock;", Unsupported, "unknown operand '%clock'"),
        ("wgmma.fence.sync.aligned;", IllegalInstruction, "does not exist on sm_100a"),
    ],
)
def test_a_faulty_line(body, fault, message):
    with pytest.raises(fault, match=message):
        run(body)


def test_only_later_targets_reduce_as_they_load():
    body = f"""{ALLOCATE}
        cvt.rn.f32.u32 %r1, tid;
        mov.b32 %r2, 0f42000000;
        tcgen05.st.sync.aligned.32x32b.x2.b32 [%r15], {{%r1, %r2}};
        tcgen05.wait::st.sync.aligned;
        tcgen05.ld.red.sync.aligned.32x32b.x2.max.f32 {{%r3, %r4}}, %r0, [%r15];
        tcgen05.wait::ld.sync.aligned;
        st.global.u32 [mine], %r0;
    {FREE}"""
    found = run(body, warps=4, target="sm_103a").view(np.float32)
    np.testing.assert_array_equal(found, np.maximum(np.arange(128), 32))
    with pytest.raises(IllegalInstruction, match=r"tcgen05\.ld\.red does not exist on sm_100a"):
        run(body, warps=4)
    with pytest.raises(Uninitialized):
        run(body.replace("%r0, [%r15]", "%r0, [%r15+1]"), warps=4, target="sm_103a")


def test_sm_120a_has_less_shared_memory():
    run("", target="sm_120a", shared_bytes=101_376)
    with pytest.raises(InvalidLaunch, match="the limit is 101376"):
        run("", target="sm_120a", shared_bytes=101_377)


def test_a_loop_that_waits_for_nothing_ends_as_a_deadlock():
    with pytest.raises(Deadlock, match="this loop has run"):
        run("spin: bra spin;")


def test_a_write_to_read_only_memory():
    out = np.zeros(32, np.uint32)
    out.flags.writeable = False
    with pytest.raises(OutOfBounds, match="'out', which is read-only"):
        run("st.global.u32 [mine], tid;", out=out)


def test_a_report_names_both_roles_with_their_ptx_and_python_lines():
    body = without(without(HAND_OVER, "try_wait"), "st.global")
    for seed in SEEDS:
        with pytest.raises(Race) as raised:
            run(body, warps=2, roles=ROLES, seed=seed)
        error, report = raised.value, str(raised.value)
        assert (error.role, error.python_line) in (
            ("producer", "example.py:7"),
            ("consumer", "example.py:12"),
        )
        assert f"PTX line {error.ptx_line} (from {error.python_line})" in report.splitlines()[-1]
        for part in ("'producer'", "'consumer'", "st.shared.u32 [slot], tid", "ld.shared.u32 %r0, [slot]"):
            assert part in report


def test_a_deadlock_says_who_waits_on_what():
    with pytest.raises(Deadlock) as raised:
        run(without(HAND_OVER, "mbarrier.arrive"), warps=2, roles=ROLES)
    _, who, what, where = str(raised.value).splitlines()
    assert "role 'consumer' (warp 1 " in who
    assert "the mbarrier at shared byte 512: in phase 0" in what
    assert "(from example.py:12): mbarrier.try_wait" in where


def test_a_producer_may_not_lap_its_consumer():
    arrive = "mbarrier.arrive.shared.b64 _, [smem+512];"
    for seed in SEEDS:
        with pytest.raises(Race, match="not ordered after any wait for phase 0"):
            run(HAND_OVER.replace(arrive, arrive * 2), warps=2, seed=seed)


def test_a_phase_may_not_overtake_one_of_its_waiters():
    arrive = "mbarrier.arrive.shared.b64 _, [smem+512];"
    for seed in SEEDS:
        with pytest.raises((Race, Deadlock), match="before the previous phase is seen|in phase 2"):
            run(HAND_OVER.replace(arrive, arrive + wait("smem+512") + arrive), warps=2, seed=seed)


def test_a_phase_must_count_every_copy():
    copy = TMA_LOAD[TMA_LOAD.index("@first_thread cp.async") : TMA_LOAD.index("{ .reg")]
    with pytest.raises(Race, match="expect_tx must count"):
        run(TMA_LOAD.replace(copy, copy + copy.replace("[smem]", "[smem+1024]")), policy="late")


def test_uninitialized_data_that_is_discarded_is_harmless():
    body = """
        setp.lt.u32 %p0, tid, 16;
        @%p0 st.shared.u32 [slot], tid;
        ld.shared.u32 %r0, [slot];
        add.u32 %r0, %r0, 1;
        selp.u32 %r1, %r0, 0, %p0;
        st.global.u32 [mine], %r1;
    """
    np.testing.assert_array_equal(run(body), np.where(LANES < 16, LANES + 1, 0))
    with pytest.raises(Uninitialized, match="first read at .*ld.shared"):
        run(body.replace("[mine], %r1", "[mine], %r0"))


def test_omissions_pass_only_what_they_name():
    unfenced = without(without(TMEM_HAND_OVER, "before_thread_sync"), "after_thread_sync")
    np.testing.assert_array_equal(run(unfenced, warps=8, omissions=["tcgen05_fence"]), np.arange(256) % 128)
    with pytest.raises(Race, match="wait::st"):
        run(without(unfenced, "wait::st"), warps=8, omissions=["tcgen05_fence"])


@pytest.mark.parametrize(
    ("name", "deleted", "omission"),
    [("wgmma", "wgmma.fence", "wgmma_fence"), ("tmem", "wait::ld", "tcgen05_wait_ld")],
)
def test_an_omission_passes_its_deleted_line(name, deleted, omission):
    body, options, expected = KERNELS[name]
    np.testing.assert_array_equal(run(without(body, deleted), omissions=[omission], **options), expected)


def test_a_cta_may_not_exit_before_a_commit_arrives():
    commit = "@first_thread tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [smem];"
    body = f"@first_thread mbarrier.init.shared.b64 [smem], 1; {commit} st.global.u32 [mine], 1;"
    for policy in ("early", "late"):
        np.testing.assert_array_equal(run(body + wait("smem"), policy=policy), 1)
        np.testing.assert_array_equal(run(body, policy=policy, omissions=["producer_tail"]), 1)
        with pytest.raises(Race, match="exits while this may still arrive on the mbarrier at shared byte 0"):
            run(body, policy=policy)


def test_phases_that_nobody_waits_for_can_be_passed():
    body = "@first_thread mbarrier.init.shared.b64 [smem], 32;" + "mbarrier.arrive.shared.b64 _, [smem];" * 2
    with pytest.raises(Race, match="any wait for phase 0"):
        run(body)
    np.testing.assert_array_equal(run(body + "st.global.u32 [mine], 1;", omissions=["phase_order"]), 1)
