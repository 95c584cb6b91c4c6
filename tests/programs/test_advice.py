"""What cannot be streamed is refused, and the advice gives the right result."""

import numpy as np
import pytest

import attnc
from attnc.commands.verify.programs import ProgramTwins
from attnc.commands.verify.scenario import expected_for
from attnc.lang import clamp, exp, inf, relu, softmax, where

from ..support.backends import assert_right
from ..support.inputs import sequences

pytestmark = pytest.mark.slow


def scores_of(q, k, at):
    return where(at.visible, at.score((q @ k.T) * at.scale), -inf)


def refused(backend, program, words):
    """Return the arguments without the program, and its result in float64."""
    arguments = sequences([70, 9], [100, 30], mask="causal")
    with pytest.raises(attnc.Error, match=words):
        backend.call(arguments, program=program)
    twins = ProgramTwins(lambda q, k, v, at, tables: program(q, k, v, at), {})
    return arguments, expected_for(arguments | {"program": twins})


def test_a_function_of_the_weights_takes_the_lse_of_a_first_call(backend):
    def clipped(weights):
        return clamp(1.1 * weights - 0.01, 0.0, 1.0)

    def in_one(q, k, v, at):
        return clipped(softmax(scores_of(q, k, at))) @ v

    def second(q, k, v, at):
        return clipped(exp(scores_of(q, k, at) - lse[at.batch, at.head, at.query - at.q_offset])) @ v

    arguments, expected = refused(backend, in_one, r"get the LSE from a first call.*exp\(scores - lse\[")
    lse = attnc.table(backend.call(arguments, return_lse=True)[1])
    assert_right(expected, backend.get(backend.call(arguments, program=second)))


def test_a_function_of_a_reduction_reads_it_from_a_first_call(backend):
    def highest(q, k, v, at):
        scores = scores_of(q, k, at)
        return np.max(scores, -1, keepdims=True)

    def near_top(q, k, v, at, top):
        return relu(scores_of(q, k, at) - top + 2) @ v

    def second(q, k, v, at):
        return near_top(q, k, v, at, tops[at.batch, at.query - at.q_offset, at.head, 0])

    arguments, expected = refused(
        backend, lambda *given: near_top(*given, highest(*given)), "return it from a first call"
    )
    tops = attnc.table(backend.call(arguments, program=highest))
    assert_right(expected, backend.get(backend.call(arguments, program=second)))
