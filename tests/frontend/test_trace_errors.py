"""What cannot be compiled is refused with the author's line and a remedy."""

import math

import numpy as np
import pytest

import attnc
from attnc.errors import TraceError
from attnc.lang import exp, softmax, where

from .traced import traced

ARRAY = np.zeros((3, 3))
TABLE = attnc.table(ARRAY)


def assert_refused(function, words, **options):
    with pytest.raises(TraceError, match=words) as caught:
        traced(**options)
    assert str(caught.value).startswith(f"{__file__}:{function.__code__.co_firstlineno}: error: ")
    assert "help: " in str(caught.value)


@pytest.mark.parametrize(
    ("mask", "words"),
    [
        (lambda b, h, q, k: q > k if q > 3 else q < k, "no truth value"),
        (lambda b, h, q, k: q > k and k > 0, "no truth value"),
        (lambda b, h, q, k: 0 <= q - k < 8, "no truth value"),
        (lambda b, h, q, k: math.exp(q) > k, "`math` module"),
        (lambda b, h, q, k: q - k, "i32, not a boolean"),
        (lambda b, h, q, k: None, "returns a NoneType"),
        (lambda q, k: q > k, r"mask\(b, h, q_idx, kv_idx\)"),
        (lambda b, h, q, k: [1, 2][h] > k, "attnc.table"),
        (lambda b, h, q, k: ARRAY[q, k] > 0, "attnc.table"),
        (lambda b, h, q, k: TABLE[q] == TABLE[k], "2 axes is used with 1"),
        (lambda b, h, q, k: TABLE[q] > k, "2 axes is used with 1"),
        (lambda b, h, q, k: TABLE[b, q, k] > 0, "2 axes is used with 3"),
        (lambda b, h, q, k: TABLE[q / 2, k] > 0, "by a float"),
        (lambda b, h, q, k: TABLE[:, k] > 0, "by slice"),
        (lambda b, h, q, k: q > ARRAY, "2 axes is used with 0"),
        (lambda b, h, q, k: q > 0.5 & k, "parentheses"),
        (lambda b, h, q, k: q // 0 > k, "division by zero"),
        (lambda b, h, q, k: q > 2**70, "does not fit"),
        (lambda b, h, q, k: np.cumsum(q) > k, "`cumsum` cannot"),
        (lambda b, h, q, k: q.unsqueeze(0) > k, "no attribute 'unsqueeze'"),
        (lambda b, h, q, k: q > "k", "used as a number"),
    ],
)
def test_masks(mask, words):
    assert_refused(mask, words, mask=mask)


def test_boolean_score():
    def score(s, b, h, q, k):
        return q > k

    assert_refused(score, "belongs in mask=", score=score)


@pytest.mark.parametrize(
    ("program", "words", "options"),
    [
        (lambda q, k, v, at: softmax(q @ k.T) @ v, "ignores the spec's mask", {"mask": attnc.masks.causal()}),
        (lambda q, k, v, at: softmax(q @ k.T) @ v, "spec's score", {"score": attnc.scores.softcap(1)}),
        (lambda q, k, v, at: softmax(q @ k.T) @ v, "ignores the spec's sinks", {"sinks": True}),
        (lambda q, k, v, at: q @ k.T, "0 times", {}),
        (lambda q, k, v, at: (q @ k.T) @ v + (q @ k.T) @ v, "2 times", {}),
        (lambda q, k, v, at: (softmax(q @ k.T) * 2) @ v, "only be multiplied by v", {}),
        (lambda q, k, v, at: softmax(softmax(q @ k.T)) @ v, "only be multiplied by v", {}),
        (lambda q, k, v, at: softmax(q @ k.T) @ ARRAY, r"by an array of float64\[3, 3\]\n", {}),
        (lambda q, k, v, at: at.position, "a program's `at` has no attribute", {}),
        (lambda q, k, v, at: softmax(q @ k) @ v, r"q @ k\.T", {}),
        (lambda q, k, v, at: softmax((q * 2) @ k.T) @ v, "only be sliced", {}),
        (lambda q, k, v, at: softmax(q[:, :32] @ k.T) @ v, "32 deep", {}),
        (lambda q, k, v, at: softmax(q @ k.T) @ v[:, :12], "multiples of 8", {}),
        (lambda q, k, v, at: softmax(q @ k.T) @ v[:4], "only by columns", {}),
        (lambda q, k, v, at: softmax(q @ k.T, sink=at.key) @ v, "depends on the key", {}),
        (lambda q, k, v, at: exp(at.key) @ v, r"not \[queries, keys\]", {}),
        (lambda q, k, v, at: where(at.key > 0, (q @ k.T) @ v, 0), "do not broadcast", {}),
    ],
)
def test_programs(program, words, options):
    assert_refused(program, words, program=program, **options)
