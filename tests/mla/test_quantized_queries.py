"""Queries of 640 bytes, each with a scale of its own."""

import numpy as np
import pytest

import attnc
from attnc.commands.verify.latent_scenario import LatentScenario, packed
from attnc.commands.verify.scenario import expected_for

SERVED = {"cache": "fp8_token", "mask": "causal", "sinks": True}


def unequal(q_lens, kv_lens, **fields):
    """Rows of different sizes, so that taking a neighbour's scale shows."""
    arguments = LatentScenario(q_lens, kv_lens, **SERVED | fields).unpacked()
    arguments["q"] *= np.random.default_rng(0).uniform(0.2, 1.5, (*arguments["q"].shape[:-1], 1))
    return arguments


@pytest.mark.slow
@pytest.mark.parametrize(
    ("q_lens", "fields"),
    [([2, 2], {}), ([3, 1], {"ragged": True, "heads": 128, "q_offset": 70}), ([1, 1], {"v_depth": 256})],
)
def test_each_row_has_its_scale(backend, q_lens, fields):
    arguments = packed(unequal(q_lens, [150, 9], **fields), quantized_q=True) | {"num_splits": 1}
    backend.check(arguments, expected_for(arguments, lse_of_rounded=True))  # the scaled keys are rounded


@pytest.mark.slow
def test_a_tokens_heads_may_share_one(backend):
    arguments = packed(unequal([2, 2], [150, 9]), quantized_q=True) | {"num_splits": 1}
    arguments["q_scale"] = arguments["q_scale"][..., 0]
    expected = expected_for(arguments)
    del arguments["cache"]  # it is read off the arrays
    backend.check(arguments, expected)


@pytest.mark.slow
def test_a_program_sees_their_values(backend):
    def program(q, k, v, at):
        scores = attnc.lang.where(at.visible, (q @ k.T) * at.scale, -np.inf)
        return attnc.lang.softmax(scores, sink=at.sink) @ v

    arguments = packed(unequal([1], [150]), quantized_q=True) | {"num_splits": 1}
    backend.check(arguments | {"program": program}, expected_for(arguments))


def test_quantize_writes_them():
    plain = unequal([2], [5])
    written = attnc.quantize("fp8_token", q=plain["q"], kv_cache=np.nan_to_num(plain["kv_cache"]))
    assert (written["q"].shape, written["q_scale"].shape) == ((1, 2, 16, 640), (1, 2, 16))
    exact, quantized = (expected_for(packed(plain) | each).out for each in ({}, written))
    assert 0 < np.abs(exact - quantized).max() < 0.1 * np.abs(exact).max()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q_scale": None}, "give q_scale, an array"),
        ({"q_scale": 0.5}, "give q_scale, an array"),
        ({"q_scale": np.ones((1, 3), np.float32)}, r"q_scale is f32\[1, 3\]"),
        ({"cache": "fp8"}, "go with the 'fp8_token' format"),
    ],
)
def test_refusals(change, message):
    arguments = packed(unequal([2], [5], mask=None), quantized_q=True)
    with pytest.raises(attnc.Error, match=message):
        attnc.mla_decode(**arguments | change)
