"""Programs that have no softmax."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import attnc
from attnc.commands.verify.scenario import expected_for

from ..support.backends import assert_right
from ..support.inputs import dense

pytestmark = pytest.mark.either_target

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(("q_len", "kv_len"), [(140, 270), (200, 70)])
def test_sigmoid_attention(backend, q_len, kv_len):
    program = runpy.run_path(str(EXAMPLES / "sigmoid_attention.py"))["sigmoid_attention"]
    kernel = backend.compile(q_heads=2, kv_heads=2, head_dim=64, mask=attnc.masks.causal(), program=program)
    arguments = dense(q_len, kv_len, kv_heads=2, mask="causal")
    expected = expected_for(arguments, weights=lambda scores: 1 / (1 + kv_len * np.exp(-scores)))
    assert_right(expected, backend.get(backend.call(arguments, kernel)))


def test_keys_past_the_end_add_nothing_without_a_softmax(backend):
    """With no mask and no -inf in the program, only the compiler keeps a tile's tail out of the sum."""

    @attnc.lang.program
    def squared_attention(q, k, v, at):
        scores = (q @ k.T) * at.scale + 1
        return (scores * scores / at.kv_len) @ v

    kernel = backend.compile(q_heads=2, kv_heads=1, head_dim=64, program=squared_attention)
    arguments = dense(70, 160)
    for name in "kv":
        arguments[name][:, 150:] = np.nan
        arguments[name] = arguments[name][:, :150]
    expected = expected_for(arguments, weights=lambda scores: (scores + 1) ** 2 / 150)
    assert_right(expected, backend.get(backend.call(arguments, kernel)))


@pytest.mark.slow
def test_program_without_a_softmax_adds_its_splits(backend):
    def linear(q, k, v, at):
        return ((q @ k.T) * at.scale) @ v

    arguments = dense(2, 400)
    kernel = backend.compile(q_heads=2, kv_heads=1, head_dim=64, max_q_len=2, program=linear)
    out = backend.get(backend.call(arguments, kernel, num_splits=3))
    assert_right(expected_for(arguments, weights=lambda scores: scores), out)
