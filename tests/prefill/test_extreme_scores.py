"""Scores far from zero, maxima that keep rising, unusual scales, and sinks."""

from dataclasses import replace

import numpy as np
import pytest

from attnc.commands.verify.scenario import expected_for
from attnc.commands.verify.variants import additive

from ..support.inputs import dense

SCALE = 1 / 8  # the default at depth 64


def with_column(arguments, per_key):
    """Add `per_key` to every query's scaled scores, through the first column of Q and K."""
    arguments["q"][..., 0] = 1 / SCALE
    arguments["k"][..., 0] = np.reshape(per_key, (-1, 1))
    return arguments


@pytest.mark.parametrize("shift", [-2048, 2048])
def test_all_scores_huge(backend, shift):
    """Softmax ignores a common shift. The baseline does not, so the tolerance comes from unshifted scores."""
    unshifted = expected_for(with_column(dense(100, 300, mask="causal"), 0))
    arguments = with_column(dense(100, 300, mask="causal"), shift)
    backend.check(arguments, replace(unshifted, lse=unshifted.lse + shift))


@pytest.mark.parametrize("rise", [2, 5, 12, 100])
def test_maximum_rises_on_every_tile(backend, rise):
    """The rises lie on both sides of the threshold of lazy rescaling. The last scores are near 0."""
    backend.check(with_column(dense(70, 640), rise * (np.arange(640) // 128 - 4)))


@pytest.mark.parametrize("rise", [5, 12, 200, -200])
def test_maximum_changes_only_on_the_last_tile(backend, rise):
    scores = np.where(np.arange(400) < 390, -rise, 0)
    backend.check(with_column(dense(70, 400), scores - scores.max()))


def test_maximum_rises_in_one_row_only(backend):
    arguments = with_column(dense(70, 400), np.where(np.arange(400) < 260, -40, 0))
    arguments["q"][:, np.arange(70) != 37, :, 0] = 0
    backend.check(arguments)


def test_rising_maximum_does_not_overflow_fp16_weights(backend):
    arguments = dense(70, 640, depth=128, dtype="f16")
    backend.check({**with_column(arguments, 5 * (np.arange(640) // 128 - 4)), "scale": SCALE})


@pytest.mark.sample(2)
@pytest.mark.parametrize("key", [0, 134, 135, 142, 143, 299])
def test_nan_score_is_not_lost(backend, key):
    """Whether its exponential is the hardware's or a polynomial, and its tile's maximum found or guessed."""
    arguments = dense(300, 300, mask="causal")
    arguments["k"][0, key] = np.nan
    out, lse = backend.run(arguments)
    sees_it = np.arange(300) >= key
    assert (np.isnan(out.astype(np.float32)) == sees_it[:, None, None]).all()
    assert (np.isnan(lse) == sees_it).all()


def test_many_weights_just_under_the_threshold(backend):
    """No one of them is too large for a guessed maximum, but their sum is."""
    backend.check(with_column(dense(70, 512, dtype="f16"), np.where(np.arange(512) < 256, -7, 0)))


def test_low_scores_after_tiles_with_no_visible_key(backend):
    """A row that has seen nothing has no maximum to guess from."""
    bias = np.full((70, 400), -500.0)
    bias[::2, :256] = -np.inf
    expected = expected_for(biased(bias + 500))
    backend.check(biased(bias), replace(expected, lse=expected.lse - 500))


@pytest.mark.parametrize("scale", [1e-11, 1e-13, 1e-30])
def test_alibi_with_a_tiny_scale(backend, scale):
    backend.check({**dense(70, 200, score="alibi"), "scale": scale})


@pytest.mark.parametrize("scale", [-0.125, 0.0, 1e-6, 0.5])
def test_scales(backend, scale):
    backend.check({**dense(150, 140, mask="causal"), "scale": scale})


def biased(bias, **fields):
    return {**dense(*bias.shape, **fields), "score": additive(bias.astype(np.float32)), "q_offset": 0}


def test_score_function_returns_minus_infinity(backend):
    bias = np.where(np.random.default_rng(0).random((100, 300)) < 0.3, -np.inf, 0)
    bias[10:20] = bias[20:40, :260] = bias[40:60, 100:] = -np.inf
    _, lse = backend.check(biased(bias))
    assert (lse[..., 10:20] == -np.inf).all()


@pytest.mark.parametrize("penalty", [-1e4, -1e9, -1e30, np.finfo(np.float32).min / 2])
def test_additive_mask_covers_the_first_tiles(backend, penalty):
    bias = np.zeros((70, 300))
    bias[:, :260] = penalty
    backend.check(biased(bias))


def test_no_finite_score_stands_for_masked(backend):
    """The visible keys share the weight equally, however low their scores."""
    bias = np.where(np.tri(100, 200, 50, dtype=bool), -(2.0**110), -np.inf)
    backend.check(biased(bias))


@pytest.mark.parametrize("keys", [1, 128, 300])
def test_sink_is_counted_once(backend, keys):
    arguments = dense(70, keys, sinks=True)
    arguments["q"][:], arguments["v"][:] = 0, 1
    out, lse = backend.check(arguments)
    total = keys + np.exp(arguments["sinks"].astype(np.float64))
    np.testing.assert_allclose(out[0, 0, :, 0].astype(np.float64), keys / total, rtol=2**-7)
    np.testing.assert_allclose(lse[0, :, 0], np.log(total), atol=1e-2)


@pytest.mark.parametrize("sinks", [(200.0, -200.0), (-np.inf, 12.0)])
def test_sinks_far_from_the_scores(backend, sinks):
    backend.check({**dense(70, 200), "sinks": np.array(sinks, np.float32)})


def test_sinks_are_not_scaled(backend):
    backend.check({**dense(70, 200, sinks=True), "scale": 0.03})
