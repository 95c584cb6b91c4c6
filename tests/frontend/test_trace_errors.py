"""What cannot be compiled is refused with the author's line and a remedy."""

import functools
import math
import operator
import pickle

import numpy as np
import pytest

import attnc
from attnc.errors import TraceError
from attnc.lang import exp, softmax, where

from .traced import traced

ARRAY = np.zeros((3, 3))
TABLE, FLAG = attnc.table(ARRAY), attnc.table(np.array(0))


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
        (lambda b, h, q, k: TABLE[q] == TABLE[k], "a row of 3 values is used as one"),
        (lambda b, h, q, k: TABLE[q], "2 axes is used with 1"),
        (lambda b, h, q, k: TABLE[q] > k, "a row of 3 values is used as one"),
        (lambda b, h, q, k: TABLE[b, q, k] > 0, "2 axes is used with 3"),
        (lambda b, h, q, k: TABLE[q / 2, k] > 0, "by a float"),
        (lambda b, h, q, k: TABLE[:, k] > 0, "by slice"),
        (lambda b, h, q, k: q > ARRAY, "2 axes is used with 0"),
        (lambda b, h, q, k: q > 0.5 & k, "parentheses"),
        (lambda b, h, q, k: q // 0 > k, "division by zero"),
        (lambda b, h, q, k: q > 2**70, "does not fit"),
        (lambda b, h, q, k: np.cumsum(q) > k, "`cumsum` cannot"),
        (lambda b, h, q, k: q.flatten() > k, "no attribute 'flatten'"),
        (lambda b, h, q, k: (q == k) | (h in {0}), "no hash(?s:.*)isin"),
        (lambda b, h, q, k: {0: True}.get(h, False), "no hash"),
        (lambda b, h, q, k: (b, h) in {(0, 0)}, "no hash"),
        (lambda b, h, q, k: len({q, k}) == 1, "no hash"),
        (lambda b, h, q, k: functools.cache(abs)(h) > 0, "no hash"),
        (lambda b, h, q, k: TABLE[q] in {0}, "no hash"),
        (lambda b, h, q, k: FLAG in {0}, "no hash"),
        (lambda b, h, q, k: h in [0, 1], "`in`(?s:.*)isin"),
        (lambda b, h, q, k: h not in (0, 1), "`in`"),
        (lambda b, h, q, k: h in range(2), "`in`"),
        (lambda b, h, q, k: h in np.arange(2), "truth value|NumPy array"),
        (lambda b, h, q, k: h in TABLE, "`in`"),
        (lambda b, h, q, k: k in TABLE[q], "`in`"),
        (lambda b, h, q, k: [0, 1].index(h) > 0, "truth value"),
        (lambda b, h, q, k: any(TABLE[q] > k), r"\.any\(-1\)"),
        (lambda b, h, q, k: q > k if FLAG else q < k, "table's contents"),
        (lambda b, h, q, k: k < len(q), "no length"),
        (lambda b, h, q, k: k < len(TABLE), "a table has no len"),
        (lambda b, h, q, k: [*q][0] > k, "cannot be iterated"),
        (lambda b, h, q, k: q[0] > k, "cannot be indexed by 0"),
        (lambda b, h, q, k: operator.index(q) > k, "not a Python integer"),
        (lambda b, h, q, k: math.isnan(q), "`math` module"),
        (lambda b, h, q, k: complex(q) == 0, "not a Python number"),
        (lambda b, h, q, k: round(q / 3, 1) > k, "whole number"),
        (lambda b, h, q, k: f"head{h}" == "head0", "become text"),
        (lambda b, h, q, k: str(h) == "0", "become text"),
        (lambda b, h, q, k: pickle.dumps(h) == b"", "pickle"),
        (lambda b, h, q, k: np.array_equal(h, 0), "`array_equal` cannot"),
        (lambda b, h, q, k: np.max(q - k, 0) > 0, "no axis to reduce(?s:.*)maximum"),
        (lambda b, h, q, k: (q > k).any(), "no axis to reduce"),
        (lambda b, h, q, k: TABLE[q].sum(1) > k, "no axis 1"),
        (lambda b, h, q, k: (TABLE[q] + TABLE[k, :2]).sum() > k, "rows of 2 and 3"),
        (lambda b, h, q, k: TABLE[q] @ TABLE[k, :1] > k, "rows of 3 and 1"),
        (lambda b, h, q, k: (TABLE[q] + 1)[h] > k, "index the table first"),
        (lambda b, h, q, k: attnc.table(np.ones((1, 1, 2)))[q].any(), "3 axes is used with 1"),
        (lambda b, h, q, k: attnc.table(np.ones((1, 129)))[q].any(), "129 values.*limit is 128"),
        (lambda b, h, q, k: attnc.table(name="t", dtype="i32", ndim=2)[q].any(), "row_length="),
        (lambda b, h, q, k: TABLE[q](), "a partly indexed table is not callable"),
        (lambda b, h, q, k: q > "k", "used as a number"),
    ],
)
def test_masks(mask, words):
    assert_refused(mask, words, mask=mask)


@pytest.mark.parametrize(
    "source",
    ["h in torch.arange(2)", "torch.tensor(h) > 0", "torch.as_tensor([h, q]).any()", "torch.max(q, 0) > k"],
)
def test_torch_masks(source):
    mask = eval(f"lambda b, h, q, k: {source}", {"torch": pytest.importorskip("torch")})
    with pytest.raises(TraceError, match="^<string>:1: error: "):
        traced(mask=mask)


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
        (lambda q, k, v, at: q @ k.T, "no entry for each key", {}),
        (lambda q, k, v, at: q * 2, "does not depend on the keys", {}),
        (lambda q, k, v, at: softmax(softmax(q @ k.T)) @ v, "second pass", {}),
        (lambda q, k, v, at: exp(softmax(q @ k.T)) @ v, "`exp` cannot use it at each key", {}),
        (lambda q, k, v, at: softmax(q @ k.T) @ ARRAY, "by a whole table(?s:.*)before the call", {}),
        (lambda q, k, v, at: q.chunk(2, -1), "slice the columns", {}),
        (lambda q, k, v, at: (q @ k.T).cumsum(-1) @ v, "only sum over the keys", {}),
        (lambda q, k, v, at: np.einsum("hqd,hkd->hqk", q, k), "one head of one sequence", {}),
        (lambda q, k, v, at: {"out": softmax(q @ k.T) @ v}, "a tuple of them", {}),
        (lambda q, k, v, at: at.position, "a program's `at` has no attribute", {}),
        (lambda q, k, v, at: softmax(q @ k) @ v, r"q @ k\.T", {}),
        (lambda q, k, v, at: softmax(q[:, :32] @ k.T) @ v, "32 deep", {}),
        (lambda q, k, v, at: softmax(q @ k.T) @ v[:, :12], "multiples of 8", {}),
        (lambda q, k, v, at: softmax(q @ k.T) @ v[:4], "only by columns", {}),
        (lambda q, k, v, at: softmax(q @ k.T, sink=at.key) @ v, "depends on the key", {}),
        (lambda q, k, v, at: softmax(q) @ v, r"not \[queries, keys\]", {}),
        (lambda q, k, v, at: where(at.key > 0, (q @ k.T) @ v, 0), "do not broadcast", {}),
    ],
)
def test_programs(program, words, options):
    assert_refused(program, words, program=program, **options)
