"""Which target a GPU gets, and that its default schedules fit that GPU."""

from itertools import product

import pytest

import attnc
from attnc._entries import Entries
from attnc._mla_spec import LatentEntries, trace_mla
from attnc._spec import trace_spec
from attnc._targets import best_target
from attnc.compiler.targets import TARGETS
from attnc.kernels.latent import FORMATS
from attnc.kernels.schedules.footprint import fits
from attnc.kernels.schedules.needs import Needs

SMALLEST = 99 << 10  # of an RTX 4090 or 5090


@pytest.mark.parametrize(
    ("capability", "name"),
    [
        *(((8, minor), "sm_80") for minor in (0, 6, 9)),
        ((9, 0), "sm_90a"),
        ((10, 0), "sm_100a"),
        ((10, 3), "sm_103a"),
        ((11, 0), "sm_80"),
        ((12, 0), "sm_120a"),
        ((12, 1), "sm_80"),
    ],
)
def test_each_gpu_gets_its_target(capability, name):
    assert best_target(capability).name == name


def entries_of(spec, target):
    if isinstance(spec, attnc.MLADecode):
        return LatentEntries(spec, trace_mla(spec), TARGETS[target], None)
    return Entries(spec, trace_spec(spec), TARGETS[target], None)


def specs():
    types = [("bf16", None), ("bf16", "e4m3"), ("e4m3", None), ("f32", None)]
    for (dtype, kv_dtype), depth, max_q_len in product(types, (64, 128, 256, 512), (None, 1)):
        if (dtype, depth) != ("f32", 512):
            yield attnc.Attention(head_dim=depth, dtype=dtype, kv_dtype=kv_dtype, max_q_len=max_q_len)
    yield from (attnc.MLADecode(cache=cache, heads=heads) for cache in FORMATS for heads in (16, 128))


@pytest.mark.parametrize("target", ["sm_80", "sm_120a"])
def test_defaults_are_estimated_to_fit_the_smallest_gpu(target):
    assert TARGETS[target].sure_smem_bytes == SMALLEST
    for entries in (entries_of(spec, target) for spec in specs()):
        problem, _, schedule = entries.inputs(entries.main)
        assert fits(Needs.of(problem, entries.main.short_queries), schedule, TARGETS[target]), schedule


@pytest.mark.slow
@pytest.mark.parametrize("spec", [*specs(), attnc.Attention(head_dim=512, dtype="f32")])
@pytest.mark.parametrize("target", ["sm_80", "sm_120a"])
def test_defaults_fit_the_smallest_gpu(target, spec):
    allocated = entries_of(spec, target).ir("allocate-smem")
    _, *used = (int(text.split()[0]) for text in allocated.split(" smem_bytes = ")[1:])
    assert 0 < max(used) <= SMALLEST


@pytest.mark.parametrize("spec", [attnc.Attention(), attnc.Attention(max_q_len=1), attnc.MLADecode()])
def test_hopper_can_stand_in_for_sm_120a(spec):
    real, stand_in = (entries_of(spec, target) for target in ("sm_120a", "sm_120a_on_sm_90a"))
    assert real.inputs(real.main)[2] == stand_in.inputs(stand_in.main)[2]
    assert [TARGETS["sm_120a_on_sm_90a"].runs_on(each) for each in ((9, 0), (12, 0))] == [True, False]


@pytest.mark.parametrize("target", ["sm_80", "sm_120a"])
@pytest.mark.parametrize("queries", [16, 64, 128])
def test_a_tile_of_mma_sync_is_as_tall_as_a_listed_block(target, queries):
    entries = entries_of(attnc.Attention(q_heads=1, kv_heads=1, block_size=(queries, 128)), target)
    assert entries.inputs(entries.main)[2].query_rows == min(queries, 64 if target == "sm_80" else 128)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "depth"), [("bf16", 128), ("bf16", 256), ("bf16", 512), ("f32", 256)])
def test_the_backward_pass_fits_the_smallest_gpu(dtype, depth):
    spec = attnc.Attention(q_heads=1, kv_heads=1, head_dim=depth, dtype=dtype, backward=True)
    entry = next(iter(attnc.compile(spec, "sm_80").backward_entries.values()))
    assert 0 < max(launch.shared_bytes for launch in entry.plan.launches) <= SMALLEST
