"""Splits that a cluster combines in its shared memory."""

import re
from functools import cache

import pytest

import attnc
from attnc.commands.verify.programs import PROGRAMS
from attnc.kernels.schedules import default_schedule
from attnc.runtime.simulation import simulating

from ..compiler.baselines import BLACKWELL, GENERIC, HOPPER, compile_with
from ..support.backends import Simulator, assert_same_bits
from ..support.defaults import replace_defaults
from ..support.inputs import SERVED, decode, dense, latent, sequences

IN_CLUSTERS = {"cluster_splits": 4, "work_queue": "none"}
CALLS = {
    "one token, and a sequence of no keys": lambda: decode([520, 0]) | {"num_splits": 4},
    "padded queries": lambda: sequences([5, 0, 2], [200, 9, 130], **SERVED) | {"num_splits": 2},
    "more splits than tiles": lambda: decode([3]) | {"num_splits": 4},
    "one split": lambda: decode([70], q_len=3) | {"num_splits": 1},
    "as many as suit": lambda: decode([300]),
}
OTHER_KERNELS = {
    "ragged, with spare clusters": lambda: sequences([0, 35, 1], [9, 140, 300], **SERVED, ragged=True),
    "a group of 3, under a window": lambda: decode([400], q_len=2, heads=6, mask="window"),
    "FP8 cache, ALiBi": lambda: decode([300], fp8_scales="head", score="alibi"),
    "FP32, depth 40": lambda: decode([200], dtype="f32", depth=40),
}


@pytest.fixture
def in_clusters(monkeypatch):
    """Give the one-call forms clusters. Shallow rings leave room for the partials."""

    def use(swapped=False):
        def schedule_for(problem, target, entry):
            default = default_schedule(problem, target, short_queries=True, swapped=swapped)
            rings = [
                attnc.Schedule.Ring(x.steps, x.depth if x.shared else 1, x.shared, x.space)
                for x in default.rings
            ]
            shallow = {"rings": tuple(rings), "lagging": ()} if default.query_rows > 64 else {}
            return default.replace(**IN_CLUSTERS, **shallow)

        replace_defaults(monkeypatch, schedule_for)

    return use


@pytest.mark.slow
@pytest.mark.parametrize("swapped", [False, True])
def test_decode(backend, in_clusters, swapped):
    in_clusters(swapped)
    for arguments in CALLS.values():
        backend.check(arguments())


@pytest.mark.sample(0, divided=True)
@pytest.mark.parametrize("name", OTHER_KERNELS)
def test_other_kernels(backend, in_clusters, name):
    in_clusters()
    backend.check(OTHER_KERNELS[name]() | {"num_splits": 2})


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["sm_90a", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_latent(backend, in_clusters):
    in_clusters(swapped=True)
    backend.check(latent([200], heads=8))


@pytest.mark.sample(0, divided=True)
@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(backend, in_clusters, name):
    in_clusters()
    fields = {"heads": 4, "depth": 64, "sinks": name != "linear", "mask": "causal", "program": name}
    backend.check_program(sequences([3], [300], **fields) | {"num_splits": 2})


@cache
def small_kernel(target="sm_90a", most=16, **fields):
    return compile_with(GENERIC.replace(cluster_splits=most, work_queue="none"), target, **fields)


def launched(kernel, arguments, sm_count):
    """Return the CTAs of the call's one launch, and of each cluster."""
    arrays = [arguments[name] for name in "qkv"]
    with simulating(sm_count=sm_count):
        (packed,) = kernel._rehearse(*arrays, num_splits=arguments.get("num_splits"))
        assert kernel.workspace_bytes(*arrays) == 0
    return packed.grid[0], packed.launch.cluster


@pytest.mark.parametrize(
    ("batch", "keys", "splits", "size"),
    [
        (1, 4096, None, 16),
        (5, 4096, None, 8),
        (1, 600, None, 4),
        (34, 4096, None, 1),
        (1, 9, 3, 2),
        (1, 9, 99, 16),
    ],
)
def test_the_call_chooses_the_cluster(batch, keys, splits, size):
    arguments = dense(1, keys, batch, depth=64, heads=2) | {"num_splits": splits}
    assert launched(small_kernel(), arguments, 132) == (2 * batch * size, size)


def test_the_largest_cluster():
    Simulator("sm_90a").check(dense(1, 530, depth=64, heads=2) | {"num_splits": 16}, kernel=small_kernel())


MUTANTS = {
    "no release": (r"cluster\.arrive\.aligned", "cluster.arrive.relaxed.aligned", "race on shared byte"),
    "no wait for the partials": (
        r"(cluster\.arrive\.aligned;[^;]*)barrier\.cluster\.wait\.aligned;",
        r"\1",
        "Uninit|Race",
    ),
    "no cluster barriers": (r"barrier\.cluster\.[\w.]+;", "", "may not have started"),
    "sent to one CTA": (r"(mapa[\w.:]+\s+%\w+, %\w+,) %\w+;", r"\1 0;", "Uninit|Race"),
}


@pytest.mark.parametrize("name", MUTANTS)
def test_the_simulator_catches(name):
    (pattern, replacement, message), arguments = MUTANTS[name], dense(2, 100, depth=64, heads=2)
    assert re.search(pattern, small_kernel().ptx)
    with (
        simulating(transform=lambda ptx: re.sub(pattern, replacement, ptx)),
        pytest.raises(attnc.Error, match=message),
    ):
        small_kernel()(*(arguments[name] for name in "qkv"), num_splits=2)


@pytest.mark.slow
def test_batch_invariance_keeps_other_sequences_from_choosing():
    kernel, backend = small_kernel(batch_invariant=True), Simulator("sm_90a")
    both = dense(1, 300, 2, depth=64, heads=2)
    alone = {name: value[:1] if name in "qkv" else value for name, value in both.items()}
    assert_same_bits(backend.run(both, kernel)[0][:1], backend.run(alone, kernel)[0])


@pytest.mark.slow
def test_no_cta_of_a_cluster_can_wait_for_tensor_memory():
    report = compile_with(BLACKWELL.replace(**IN_CLUSTERS), "sm_100a").report
    assert 233_472 // (report.smem_bytes + 1024) * report.tmem_columns <= 512


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"cluster_splits": 3}, "1 or 2 or 4 or 8 or 16"),
        ({"cluster_splits": True}, "whole number"),
        ({"work_queue": "dynamic"}, "'none' with cluster_splits"),
        ({"split_keys": True}, "False with cluster_splits"),
        ({"ctas_per_sm": 0}, "whole number from 1 to 8"),
    ],
    ids=str,
)
def test_bad_fields_are_refused(fields, message):
    with pytest.raises(attnc.Error, match=message):
        HOPPER.replace(**IN_CLUSTERS | fields)


@pytest.mark.slow
def test_partials_that_do_not_fit_are_named():
    with pytest.raises(attnc.Error, match=r"the partials of cluster_splits \(132096\)"):
        compile_with(HOPPER.replace(**IN_CLUSTERS), "sm_90a", depth=256)


def test_a_target_with_no_clusters_is_refused():
    with pytest.raises(attnc.Error, match="cluster_splits is 2; use 1 on sm_120a"):
        small_kernel("sm_120a", 2)


def test_partials_are_refused():
    arguments = dense(1, 9, depth=64, heads=2)
    with pytest.raises(attnc.Error, match="does not split keys"):
        small_kernel()(*(arguments[name] for name in "qkv"), num_splits=2, return_partials=True)
