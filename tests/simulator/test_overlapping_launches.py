"""A launch that starts early must wait before it touches what the earlier ones do."""

import itertools
import re

import numpy as np
import pytest

from attnc.errors import DeviceError
from attnc.simulator import Race

from ..support.inputs import dense
from .foreign.case import aligned
from .handwritten import run, wait
from .own_case import OneCluster

WAIT = "griddepcontrol.wait;"
EXPECT = """
    @first_thread mbarrier.init.shared.b64 [smem+2048], 1;
    @first_thread mbarrier.arrive.expect_tx.shared.b64 _, [smem+2048], {};
"""
FILL = "st.shared.u32 [slot], tid; fence.proxy.async.shared::cta;"
DRAIN = "@first_thread cp.async.bulk.commit_group; @first_thread cp.async.bulk.wait_group 0;"
LOADED = "shared::cluster.global.mbarrier::complete_tx::bytes"

# Each touches just the last row of a tile, which is also `out`.
READS = {
    "ld": "ld.global.u32 %r0, [mine];",
    "cp.async": "cp.async.ca.shared.global [slot], [mine], 4; cp.async.wait_all;",
    "bulk load": f"""{EXPECT.format(128)}
        @first_thread cp.async.bulk.{LOADED} [smem], [out], 128, [smem+2048]; {wait("smem+2048")}""",
    "TMA load": f"""{EXPECT.format(1024)}
        @first_thread cp.async.bulk.tensor.2d.{LOADED} [smem], [map, {{0, 7}}], [smem+2048];
        {wait("smem+2048")}""",
}
WRITES = {
    "st": "st.global.u32 [mine], tid;",
    "red": "red.global.add.u32 [mine], 1;",
    "bulk store": f"""{FILL}
        @first_thread cp.async.bulk.global.shared::cta.bulk_group [out], [smem], 128; {DRAIN}""",
    "TMA store": f"""{FILL}
        @first_thread cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [map, {{0, 7}}], [smem];
        {DRAIN}""",
}
ACCESSES = READS | WRITES


def run_overlapped(*bodies, **options):
    tile, results = aligned(np.zeros((8, 32), np.uint32)), [None]
    for body in bodies:
        run(body, tile=tile, out=tile[7], overlaps=results[-1], results=results, **options)
    return tile[7]


@pytest.mark.parametrize(("earlier", "later"), list(itertools.product(ACCESSES, repeat=2)))
def test_accesses_conflict_if_either_writes(earlier, later):
    run_overlapped(ACCESSES[earlier], WAIT + ACCESSES[later])
    if earlier in READS and later in READS:
        run_overlapped(ACCESSES[earlier], ACCESSES[later] + WAIT)
    else:
        with pytest.raises(Race, match="race on global address"):
            run_overlapped(ACCESSES[earlier], ACCESSES[later] + WAIT)


@pytest.mark.parametrize(("offset", "conflicts"), [(7, False), (8, True), (15, True), (16, False)])
def test_only_shared_bytes_conflict(offset, conflicts):
    bodies = "st.global.u64 [out+8], out;", f"ld.global.u8 %r0, [out+{offset}]; {WAIT}"
    if conflicts:
        with pytest.raises(Race, match="this read is not ordered after the write by 'kernel'"):
            run_overlapped(*bodies)
    else:
        run_overlapped(*bodies)


@pytest.mark.parametrize("seed", range(4))
def test_a_barrier_passes_a_wait_on_to_other_warps(seed):
    store, add = "@first_thread st.global.u32 [out], 5;", "red.global.add.u32 [out], 1;"
    assert run_overlapped(store, f"@first_warp {WAIT} bar.sync 0; {add}", warps=2, seed=seed)[0] == 69
    with pytest.raises(Race, match="race on global address"):
        run_overlapped(store, f"@first_warp {WAIT} {add}", warps=2, seed=seed)


def test_the_launch_before_the_last_may_be_running_too():
    run_overlapped(WRITES["st"], WAIT, WAIT + READS["ld"])
    with pytest.raises(Race, match="race on global address"):
        run_overlapped(WRITES["st"], WAIT, READS["ld"] + WAIT)


def test_some_thread_must_wait():
    with pytest.raises(Race, match="can end before 'kernel'"):
        run_overlapped(WRITES["st"], "ret;")


@pytest.mark.parametrize("function", ["attention", "combine"])
@pytest.mark.parametrize("target", ["sm_100a", "sm_90a"])
def test_own_kernels_need_their_waits(target, function):
    """The attention claims from a counter that is being cleared, and the combine reads partials."""
    arguments = {**dense(130, 300, batch=3, heads=1, mask="causal"), "num_splits": 2}

    def without_waits(ptx):
        before, entry, after = ptx.partition(f".entry {function}(")
        body, *rest = re.split(r"(?=\.entry )", after)
        assert WAIT in body
        return "".join([before, entry, body.replace(WAIT, ""), *rest])

    OneCluster(target, 2).check(arguments)
    with pytest.raises(DeviceError, match="race on global address"):
        OneCluster(target, 2, transform=without_waits).run(arguments)
