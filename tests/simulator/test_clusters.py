"""What CTAs of a cluster must know of each other, and what a relaxed signal does not tell them."""

import numpy as np
import pytest

from attnc.simulator import Deadlock, IllegalInstruction, OutOfBounds, Race, TensorMemoryFault

from .foreign.case import output_array
from .handwritten import run, wait

ORDERS = [{"seed": seed, "policy": policy} for seed in range(3) for policy in ("random", "early", "late")]
MEET, MEET_RELAXED = (f"barrier.cluster.arrive{order}; barrier.cluster.wait;" for order in ("", ".relaxed"))
PRELUDE = """
    .reg .b32 rank, theirs; .reg .pred even;
    mov.u32 rank, %cluster_ctarank;
    setp.eq.u32 even, rank, 0;
    xor.b32 %r0, rank, 1;
    mapa.shared::cluster.u32 theirs, base, %r0;
    mad.wide.u32 mine, rank, 128, mine;
"""
INIT = "@first_thread mbarrier.init.shared.b64 [smem+512], 1;"
INIT_FENCE = "fence.mbarrier_init.release.cluster;"
ARRIVE = "@first_thread mbarrier.arrive.shared::cluster.b64 _, [theirs+512];"
ALLOCATE = "tcgen05.alloc.cta_group::2.sync.aligned.shared::cta.b32 [smem], 32; ld.shared.u32 tmem, [smem];"
RELINQUISH = "tcgen05.relinquish_alloc_permit.cta_group::2.sync.aligned;"
USE = "tcgen05.st.sync.aligned.32x32b.x1.b32 [tmem], {tid}; tcgen05.wait::st.sync.aligned;"
FREE = "tcgen05.dealloc.cta_group::2.sync.aligned.b32 tmem, 32;"
COMMIT = "tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.b64 [smem+512];"
WRITE, READ = "st.shared.u32 [smem+64], 7;", "ld.shared::cluster.u32 %r1, [theirs+64];"
# The even CTA writes the odd one's memory, and then a flag there, for which that one polls.
FLAG = f"""
    st.shared.u32 [smem+128], 0; {MEET}
    @even st.shared::cluster.u32 [theirs+64], 7;
    @even SIGNAL [theirs+128], 1;
    @even bra done;
poll: OBSERVE %r2, [smem+128]; setp.eq.u32 %p0, %r2, 0; @%p0 bra poll;
    ACQUIRE ld.shared.u32 %r1, [smem+64];
done:
"""


def run_pair(body, **options):
    body = f"{PRELUDE} {body} st.global.u32 [mine], 1;"
    return run(body, ctas=2, cluster=(2, 1, 1), out=output_array(64, np.uint32), **options)


def flag(signal, observe, before="", after=""):
    body = FLAG.replace("@even SIGNAL", f"{before} @even {signal}.shared::cluster.u32")
    return body.replace("OBSERVE", f"{observe}.shared.u32").replace("ACQUIRE", after)


def hand_over(arrive, observe, before="", after=""):
    signal = ARRIVE.replace("arrive", f"arrive.{arrive}.cluster")
    waits = wait("smem+512").replace("parity", f"parity.{observe}.cluster")
    return f"{INIT} {MEET} {WRITE} {before} {signal} {waits} {after} {READ} {MEET}"


RIGHT = {
    "tensor memory": f"{MEET_RELAXED} {ALLOCATE} {RELINQUISH} {USE} {MEET} {FREE}",
    "tcgen05.fence needs no release": (
        f"{MEET} {ALLOCATE} {USE} tcgen05.fence::before_thread_sync; {MEET_RELAXED} {FREE}"
    ),
    "an mbarrier in place of the last barrier": (
        f"{INIT} {MEET} {ALLOCATE} {USE} {ARRIVE} {wait('smem+512')} {FREE}"
    ),
    "a barrier after an arrival": f"{INIT} {MEET} {ARRIVE} {MEET}",
    "fenced initialization": f"{INIT} {INIT_FENCE} {MEET_RELAXED} {ARRIVE} {wait('smem+512')}",
    "a full fence covers it too": f"{INIT} fence.acq_rel.cluster; {MEET_RELAXED} {ARRIVE} {wait('smem+512')}",
    "fenced data": f"{WRITE} fence.acq_rel.cluster; {MEET_RELAXED} {READ} {MEET}",
    "release and acquire": hand_over("release", "acquire"),
    "fences around an mbarrier": hand_over(
        "relaxed", "relaxed", "fence.release.cluster;", "fence.acquire.cluster;"
    ),
    "a flag": flag("st.release.cluster", "ld.acquire.cluster"),
    "fences around a flag": flag("st.volatile", "ld.volatile", "membar.gl;", "membar.gl;"),
}
UNSTARTED, EXITED = (Race, "may not have started"), (Race, "may have exited|has exited")
UNORDERED = (Race, "race on shared byte|exits while")
UNINITIALIZED = (Race, "not ordered after its initialization(.|\n)*fence.mbarrier_init")
WRONG = {
    "early allocation": (f"{ALLOCATE} {MEET} {FREE}", *UNSTARTED),
    "allocation after only an arrival": (
        f"barrier.cluster.arrive; {ALLOCATE} barrier.cluster.wait; {FREE}",
        *UNSTARTED,
    ),
    "allocation after a CTA barrier": (f"bar.sync 0; {ALLOCATE} {MEET} {FREE}", *UNSTARTED),
    "early relinquishing": (f"{RELINQUISH} {MEET}", *UNSTARTED),
    "early store": (f"st.shared::cluster.u32 [theirs], 1; {MEET}", *UNSTARTED),
    "early atomic": (f"red.shared::cluster.add.u32 [theirs], 1; {MEET}", *UNSTARTED),
    "early commit": (f"{INIT} @first_thread {COMMIT} {wait('smem+512')} {MEET}", *UNSTARTED),
    "unawaited arrival": (f"{INIT} {MEET} {ARRIVE} bar.sync 0;", *EXITED),
    "a relaxed barrier after an arrival": (f"{INIT} {MEET} {ARRIVE} {MEET_RELAXED}", *EXITED),
    "unawaited store": (f"{MEET} st.shared::cluster.u32 [theirs], 1;", *EXITED),
    "unawaited volatile load": (f"{WRITE} {MEET} {READ.replace('ld', 'ld.volatile')}", *EXITED),
    "unawaited commit": (f"{INIT} {MEET} @first_thread {COMMIT} {wait('smem+512')}", *EXITED),
    "a CTA barrier before freeing": (f"{MEET} {ALLOCATE} {USE} bar.sync 0; {FREE}", Race, "deallocation"),
    "a relaxed barrier before freeing": (
        f"{MEET} {ALLOCATE} {USE} {MEET_RELAXED} {FREE}",
        Race,
        "deallocation",
    ),
    "allocation as a barrier": (f"{MEET} {WRITE} {ALLOCATE} {READ} {MEET} {FREE}", *UNORDERED),
    "freeing as a barrier": (f"{MEET} {ALLOCATE} {WRITE} {FREE} {READ} {MEET}", *UNORDERED),
    "freeing on both sides of a barrier": (
        f"{MEET} {ALLOCATE} @even {FREE} {MEET} @!even {FREE}",
        Deadlock,
        "its peer CTA to execute tcgen05.dealloc",
    ),
    "one CTA relinquishes": (f"{MEET} @even {RELINQUISH} {MEET}", Deadlock, "relinquish_alloc_permit"),
    "unequal allocations": (
        f"{MEET} selp.u32 %r3, 32, 64, even; {ALLOCATE.replace(', 32', ', %r3')}",
        TensorMemoryFault,
        "other operands than the peer",
    ),
    "a growing allocation": (
        f"{MEET} {ALLOCATE} {ALLOCATE.replace(', 32', ', 64')}",
        TensorMemoryFault,
        "64 columns follows one of 32",
    ),
    "mixed groups": (
        f"{MEET} {ALLOCATE} {MEET} {FREE} ret; {COMMIT.replace('::2', '::1')}",
        IllegalInstruction,
        "cta_group::1 after cta_group::2",
    ),
    "unfenced initialization": (f"{INIT} {MEET_RELAXED} {ARRIVE} {wait('smem+512')}", *UNINITIALIZED),
    "a fence too early": (f"{INIT_FENCE} {INIT} {MEET_RELAXED} {ARRIVE} {wait('smem+512')}", *UNINITIALIZED),
    "a fence for one CTA": (
        f"{INIT} fence.acq_rel.cta; {MEET_RELAXED} {ARRIVE} {wait('smem+512')}",
        *UNINITIALIZED,
    ),
    "data behind fence.mbarrier_init": (
        f"{WRITE} {INIT} {INIT_FENCE} {MEET_RELAXED} {READ} {MEET}",
        *UNORDERED,
    ),
    "data after its fence": (f"fence.acq_rel.cluster; {WRITE} {MEET_RELAXED} {READ} {MEET}", *UNORDERED),
    "a relaxed arrival": (hand_over("relaxed", "acquire"), *UNORDERED),
    "a relaxed wait": (hand_over("release", "relaxed"), *UNORDERED),
    "a relaxed flag": (flag("st.relaxed.cluster", "ld.acquire.cluster"), *UNORDERED),
    "a relaxed poll": (flag("st.release.cluster", "ld.volatile"), *UNORDERED),
    "waiting on the peer's mbarrier": (
        f"{INIT} {MEET} {wait('theirs+512', 1).replace('.shared', '.shared::cluster')} {MEET}",
        OutOfBounds,
        "not in this CTA's shared memory",
    ),
}


@pytest.mark.parametrize("name", RIGHT)
def test_right_kernel(name):
    for order in ORDERS:
        np.testing.assert_array_equal(run_pair(RIGHT[name], **order), 1)


@pytest.mark.parametrize("name", WRONG)
def test_fault_is_reported_in_every_order(name):
    body, fault, message = WRONG[name]
    for order in ORDERS:
        with pytest.raises(fault, match=message):
            run_pair(body, **order)


def test_an_omission_passes_only_the_start():
    np.testing.assert_array_equal(run_pair(WRONG["early allocation"][0], omissions=["peer_start"]), 1)
    with pytest.raises(Race, match="deallocation"):
        run_pair(f"{ALLOCATE} {USE} {FREE}", omissions=["peer_start"])


def test_a_pair_needs_two_ctas():
    with pytest.raises(IllegalInstruction, match="even number of CTAs"):
        run(ALLOCATE)
