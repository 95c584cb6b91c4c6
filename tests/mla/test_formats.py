"""Each cache format against float64. Every input has NaN in the values and scales past each length."""

import numpy as np
import pytest

from attnc.commands.verify.scenario import expected_for
from attnc.kernels.latent import FORMATS

from ..support.backends import assert_same_bits
from ..support.inputs import latent


def inside_wider_rows(array, before):
    wider = np.zeros((*array.shape[:-1], array.shape[-1] + 32), array.dtype)
    view = wider[..., before : before + array.shape[-1]]
    view[:] = array
    return view


@pytest.mark.memcheck
@pytest.mark.sample(1)
@pytest.mark.parametrize("cache", FORMATS)
def test_format(backend, cache):
    arguments = latent([193, 1], cache=cache)
    del arguments["cache"]  # it is read off the arrays
    backend.check(arguments, expected_for(arguments | {"cache": cache}, backend.target))


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["bf16", "fp8_token", "fp8_flashmla"])
def test_views(backend, cache):
    """Rows that start 16 elements in are read in place, and rows that start 1 in are copied."""
    arguments = latent([70], cache=cache)
    out, _ = backend.check(arguments)
    if np.ndim(arguments.get("kv_scale")) == 3:
        arguments["kv_scale"] = inside_wider_rows(arguments["kv_scale"], 3)
    for before in (16, 1):
        rows = inside_wider_rows(arguments["kv_cache"], before)[:, :, None]
        assert_same_bits(out, backend.run(arguments | {"kv_cache": rows})[0])


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["fp8_block32", "fp8_token", "fp8_flashmla"])
def test_scales_of_very_different_sizes(backend, cache):
    def shrink(arguments):
        arguments["kv_cache"][:, ::3] *= 1e-6
        arguments["kv_cache"][:, 1::3, :128] = 0

    backend.check(latent([150], cache=cache, change=shrink))


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["fp8_block32", "fp8_token", "fp8_flashmla"])
def test_empty_pool(backend, cache):
    arguments = latent([0, 0], cache=cache)
    backend.check(
        arguments | {name: arguments[name][:0] for name in {"kv_cache", "kv_scale"} & set(arguments)}
    )


def test_native_scales_as_a_number_and_for_each_head(backend):
    arguments = latent([150, 3], cache="fp8_native")
    q_scale = (arguments["q_scale"] * np.linspace(0.5, 1.5, 16)).astype(np.float32)
    backend.check(arguments | {"q_scale": q_scale, "kv_scale": 0.7 * float(arguments["kv_scale"])})


def with_added_scores(scores):
    """Make one rotary column add `scores` to the keys of the first sequence."""

    def change(arguments):
        keys = np.arange(len(scores))
        arguments["q"][..., 575] = 64
        rows = arguments["page_table"][0, keys // 64], keys % 64, 575
        arguments["kv_cache"][rows] = scores / (64 * arguments["scale"])

    return change


# With a lazy rescale, weights grow past 1 while the maximum creeps up, and e4m3 ends at 448 = e^6.1.
@pytest.mark.sample(2)
@pytest.mark.parametrize("cache", ["bf16", "fp8_native"])
@pytest.mark.parametrize("rise", [0.7, 3.0, 6.5])
def test_maximum_that_rises_on_every_tile(backend, cache, rise):
    scores = rise * (np.arange(640) // 64)
    backend.check(latent([640], cache=cache, change=with_added_scores(scores)))


@pytest.mark.sample(1)
@pytest.mark.parametrize("cache", ["bf16", "fp8_native"])
def test_maximum_on_the_last_key(backend, cache):
    scores = np.where(np.arange(257) == 256, 12.0, 0.0)
    backend.check(latent([257], cache=cache, change=with_added_scores(scores)))


def test_native_scores_that_one_latent_column_dominates(backend):
    """Hopper's FP8 MMAs blur the columns after it, so there too only the rule for FP8 MMAs holds."""

    def enlarge(arguments):
        arguments["q"][..., 0], arguments["kv_cache"][..., 0] = 30, 20

    arguments = latent([300], cache="fp8_native", change=enlarge)
    backend.check(arguments, expected_for(arguments, "sm_100a"))


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["fp8_native", "fp8_flashmla"])
@pytest.mark.parametrize("num_splits", [2, None])
def test_128k_keys(gpu, cache, num_splits):
    def bias(arguments):  # a sum that keeps growing shows an accumulator that is short of FP32
        arguments["kv_cache"][..., :512] += 1

    gpu.check(latent([2**17], cache=cache, change=bias) | {"num_splits": num_splits})
