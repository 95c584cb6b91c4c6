"""A maximum that is guessed too high, on the scores that make a close guess fail."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import attnc
from attnc.commands.verify.scenario import expected_for

from ..simulator.own_case import OwnCase
from ..support.inputs import dense
from .test_extreme_scores import with_column

pytestmark = pytest.mark.slow
each_backend = pytest.mark.parametrize(
    "backend", ["sm_90a", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)


@cache
def kernel_for(target, headroom, dtype="bf16", split_keys=False):
    spec = attnc.Attention(q_heads=2, kv_heads=2, head_dim=64, dtype=dtype, sinks=True)
    default = attnc.compile(spec, target).report.schedule
    fields = {"guess_maximum": True, "guess_headroom": headroom, "split_keys": split_keys}
    return attnc.compile(spec, target, default.replace(**fields))


def scores(per_key, **fields):
    return with_column(dense(70, len(per_key), heads=2, kv_heads=2, sinks=True, **fields), per_key)


def rising(rise, tiles=5, **fields):
    return scores(rise * (np.arange(128 * tiles) // 128 - tiles + 1), **fields)


@each_backend
@pytest.mark.parametrize("rise", [0, 12, 34, 38, 100, -100])
@pytest.mark.parametrize("splits", [1, 3])
def test_rises_on_both_sides_of_the_room(backend, rise, splits):
    arguments = rising(abs(rise)) | {"num_splits": splits}
    arguments["k"] = arguments["k"][:, :: -1 if rise < 0 else 1].copy()
    backend.check(arguments, kernel=kernel_for(backend.target, 40.0, split_keys=splits > 1))


@each_backend
@pytest.mark.parametrize("scale", [0.0, 1e-38, -0.125, 4.0])
def test_scales(backend, scale):
    backend.check(rising(0) | {"scale": scale}, kernel=kernel_for(backend.target, 40.0))


@each_backend
@pytest.mark.parametrize("shift", [2048, 2.0**29, 2.0**100])
def test_huge_scores(backend, shift):
    arguments = scores(np.zeros(300)) | {"sinks": np.full(2, -np.inf, np.float32)}
    arguments["q"][..., 1:] = 0
    unshifted = expected_for(arguments)
    shifted = with_column(arguments, np.full(300, shift))
    expected = replace(unshifted, lse=unshifted.lse + shift)
    backend.check(shifted, expected, kernel=kernel_for(backend.target, 40.0))


@each_backend
def test_fp16_weights_ignore_it(backend):
    backend.check(rising(5, dtype="f16"), kernel=kernel_for(backend.target, 40.0, "f16"))


def test_rising_scores_no_longer_fail_the_guess():
    def searches(rise, headroom):
        case = OwnCase("sm_90a", rising(rise, tiles=16), kernel_for("sm_90a", headroom))
        return len(case.run(trace=True).trace.during("max.NaN"))

    assert 0 < searches(1.5, 40.0) <= searches(0, 0.0) < searches(1.5, 0.0) / 2


def test_slowly_rising_scores_are_never_weighed_twice():
    """They pass the whole room twice. A jump, which must fail, shows that the count can tell."""

    def weighings(per_tile):
        case = OwnCase("sm_90a", scores(np.repeat(per_tile, 128)), kernel_for("sm_90a", 40.0))
        return sum("add.rn.f32" in moment.opcodes for moment in case.run(trace=True).trace.during("ex2"))

    tiles = np.arange(24)
    assert weighings(4 * tiles) == weighings(0 * tiles) < weighings(60 * (tiles > 9))
