"""Pairs of CTAs that divide the depth of the keys, and queries that lie in tensor memory."""

from itertools import product

import pytest

import attnc
from attnc._mla_spec import LatentEntries, trace_mla
from attnc.commands.verify.latent_scenario import LatentScenario
from attnc.compiler.targets import TARGETS
from attnc.kernels.latent import FORMATS, FORMATS_OF_512
from attnc.kernels.programs import sink_outside_lse

from ..compiler.baselines import BLACKWELL, HALVED, HOLDING, HOPPER, compile_with, with_ring
from ..support.backends import Simulator
from ..support.inputs import dense, latent

CACHES = [cache for cache in (*FORMATS, *FORMATS_OF_512) if cache != "fp8_native"]
WIDENED = [cache for cache in CACHES if cache not in ("bf16", "f16")]


def entries_of(**fields):
    spec = attnc.MLADecode(**fields)
    return LatentEntries(spec, trace_mla(spec), TARGETS["sm_100a"], None)


def is_halved(**fields):
    entries = entries_of(**fields)
    return entries.inputs(entries.main)[2].halve_depth


def test_many_heads_widen_or_gather_each_key_once():
    assert all(is_halved(cache=cache, heads=heads) for cache, heads in product(WIDENED, (33, 128)))
    assert all(is_halved(cache=cache, indices="slots") for cache in CACHES)
    assert not is_halved(cache="fp8_flashmla", heads=32)


def test_a_program_that_cuts_its_keys_unevenly_gets_another_schedule():
    def partial_scores(q, k, v, at):
        return attnc.lang.softmax(q[:, :48] @ k[:, :48].T) @ v

    assert not is_halved(cache="fp8", program=partial_scores)
    assert not is_halved(cache="fp8", head_dim=608, v_head_dim=512)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields", [{}, {"indices": "slots"}, {"indices": "slots", "sinks": True, "program": sink_outside_lse}]
)
@pytest.mark.parametrize("cache", CACHES)
def test_the_default_fits(cache, fields):
    assert "smem_bytes" in entries_of(cache=cache, **fields).ir("allocate-smem")


def listed(q_lens, **fields):
    return LatentScenario(q_lens, [200, 90], indices="slots", listed=100, **fields).arguments()


CALLS = {
    "656 bytes": lambda: latent([200, 0, 65], 2, heads=128, cache="fp8_flashmla"),
    "656 bytes, lists, 64 heads": lambda: listed([2, 2], heads=64, cache="fp8_flashmla"),
    "BF16, lists": lambda: listed([1, 1], heads=130, mask="window", score="alibi", q_offset=120),
    "584 bytes, two caches": lambda: listed([1, 1], heads=128, cache="fp8_flashmla_v4", extra_page_size=5),
    "288 bytes": lambda: latent([200, 70], heads=128, cache="nvfp4_flashmla_v41"),
    "quantized queries": lambda: latent([200, 70], heads=128, cache="fp8_token", quantized_q=True),
    "block scales, pages of 5": lambda: latent([200, 70], heads=100, cache="fp8_block32", page_size=5),
    "one scale, depth 640": lambda: latent([130], 3, heads=48, cache="fp8", depth=640, v_depth=512),
}


@pytest.mark.slow
@pytest.mark.parametrize(("target", "call"), [*product(["sm_100a"], CALLS), ("sm_103a", "656 bytes")])
def test_results(target, call):
    Simulator(target).check(CALLS[call]())


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "ctas"), [(128, 1), (64, 1), (128, 2)])
def test_held_queries_of_an_odd_depth(rows, ctas):
    """The second piece is held, and only some of its columns are multiplied."""
    schedule = with_ring(HOLDING, "narrow", space="smem").replace(query_rows=rows, ctas=ctas)
    kernel = compile_with(schedule.replace(held_columns=128), "sm_100a", depth=80)
    Simulator("sm_100a").check(dense(150, 130, depth=80), kernel=kernel)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: BLACKWELL.replace(held_columns=96), "held_columns is 96; use a multiple of 64"),
        (lambda: BLACKWELL.replace(halve_depth=True), "ctas is 1; use 2 with halve_depth"),
        (lambda: HALVED.replace(query_rows=128), "query_rows is 128; use 64 with halve_depth"),
        (lambda: HALVED.replace(swap_operands=True), "use False with held_columns or halve_depth"),
        (lambda: compile_with(HOPPER.replace(held_columns=64), "sm_90a"), "cannot read tensor memory"),
        (lambda: compile_with(BLACKWELL.replace(held_columns=64), "sm_100a"), "no role runs .*hold.q"),
        (lambda: compile_with(HALVED, "sm_100a", depth=96), "cannot halve columns 0 to 96 of k"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(attnc.Error, match=message):
        make()
