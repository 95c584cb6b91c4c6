import numpy as np
import pytest

import attnc
from attnc import masks, scores

from .traced import KV, Q_OFFSET, B, H, Q, value_of, visible

IDS = np.array([[0, 0, 0, 1, 1, 1, 2, 2, 2], [0, 1, 1, 1, 1, 1, 1, 1, 2]])
BITS = np.array([0b00001, 0b00011, 0b00101, 0b01011, 0b10101], np.int32)
ROW = Q - Q_OFFSET
NUMBERS = np.random.default_rng(0).standard_normal((2, 3, 5, 9)).astype(np.float32)


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (masks.causal(), KV <= Q),
        (masks.sliding_window(2), (Q - 2 <= KV) & (KV <= Q)),
        (masks.sliding_window(None, 1), KV <= Q + 1),
        (masks.sliding_window(1, None), KV >= Q - 1),
        (masks.sliding_window(2**40, 2**31 - 1), KV >= 0),
        (masks.chunked(3), Q // 3 == KV // 3),
        (masks.prefix_lm(6), (KV < 6) | (KV <= Q)),
        (masks.prefix_lm([2, 8]), (np.array([2, 8])[B] > KV) | (KV <= Q)),
        (masks.document(IDS), IDS[B, Q] == IDS[B, KV]),
        (masks.document(IDS[0]), IDS[0, Q] == IDS[0, KV]),
        (masks.tree(BITS), (KV < Q_OFFSET) | (BITS[ROW] >> np.maximum(KV - Q_OFFSET, 0) & 1 == 1)),
        (masks.all_of(masks.causal(), masks.chunked(3)), (KV <= Q) & (Q // 3 == KV // 3)),
        (masks.any_of(masks.sliding_window(0), lambda b, h, q, k: k == h), (KV == Q) | (KV == H)),
        (masks.any_of(), KV < 0),
    ],
)
def test_masks(mask, expected):
    np.testing.assert_array_equal(visible(mask), expected)


@pytest.mark.parametrize(
    ("score", "expected"),
    [
        (scores.softcap(3), 3 * np.tanh(KV / 3)),
        (scores.alibi([1.0, 0.5, 0.25]), KV - 0.5**H * abs(Q - KV)),
        (scores.bias(NUMBERS), KV + NUMBERS),
        (scores.bias(NUMBERS[:, 0]), KV + NUMBERS[:, :1]),
        (scores.bias(NUMBERS[:1, :, :1]), KV + NUMBERS[:1, :, :1]),
        (
            scores.relative(NUMBERS[0, :, 0, :4]),
            KV + np.where((Q >= KV) & (Q - KV < 4), NUMBERS[0, H, 0, Q - KV], 0),
        ),
        (scores.relative(NUMBERS.swapaxes(1, 2)), KV + np.where(Q >= KV, NUMBERS[B, H, ROW, Q - KV], 0)),
    ],
)
def test_scores(score, expected):
    actual = value_of(lambda b, h, q, k: score(k * 1.0, b, h, q, k))
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: masks.sliding_window(-1), "left is -1"),
        (lambda: masks.chunked(0), "size is 0"),
        (lambda: masks.document(NUMBERS[0, 0]), "give integers"),
        (lambda: masks.all_of([masks.causal()]), "each as its own argument"),
        (lambda: masks.all_of(masks.causal), r"all_of got attnc.masks.causal, .*causal\(\)"),
        (lambda: masks.any_of(masks.causal(), masks.chunked), r"any_of got .*chunked\(size\)"),
        (lambda: masks.chunked(2**70), "from 1 to 2"),
        (lambda: masks.all_of(NUMBERS), r"got an array of float32\[2, 3, 5, 9\];"),
        (lambda: scores.softcap(1e39), r"from 1e-37 to 1e\+37"),
        (lambda: scores.softcap(0), "cap is 0"),
        (lambda: scores.alibi(NUMBERS), "4-d"),
        (lambda: scores.bias(NUMBERS[0, 0, 0]), "1 axes"),
        (lambda: attnc.table(np.zeros(3, np.uint32)), "cannot hold uint32"),
        (lambda: attnc.table(name="ids"), "a name, a dtype and a rank"),
        (lambda: attnc.table("ids"), "got a str"),
    ],
)
def test_bad_arguments(build, words):
    with pytest.raises(attnc.Error, match=words):
        build()
