"""Functions of hundreds of operations give the right result, and longer ones are refused."""

import functools
import operator

import numpy as np
import pytest

import attnc
from attnc._spec import trace_spec
from attnc.commands.verify.variants import built_in
from attnc.runtime.simulation import simulating

from ..support.backends import Simulator
from ..support.inputs import dense

RANDOM = np.random.default_rng(0)


def diagonals(count):
    return lambda b, h, i, j: functools.reduce(operator.or_, (i - j == 3 * n - 40 for n in range(count)))


def scrambled(b, h, i, j):
    x = i - j
    for n in range(120):
        x = (x * 3 + n) & 1023
    return (x > 300) & (j <= i)


def visible_keys(backend, mask, q_len=70, kv_len=150):
    """With equal scores the LSE is the log of the number of visible keys, so one wrong key shows."""
    arguments = dense(q_len, kv_len, heads=1)
    arguments["q"][...] = 0
    _, lse = backend.check({**arguments, "mask": built_in(mask, mask)})
    expected = mask(0, 0, np.arange(kv_len - q_len, kv_len)[:, None], np.arange(kv_len)).sum(1)
    np.testing.assert_array_equal(np.rint(np.exp(lse[0, 0])), expected)


@pytest.mark.slow
def test_a_row_of_products_in_a_score(backend):
    left, right = RANDOM.standard_normal((2, 150, 26)).astype(np.float32) / 3
    on_device = [attnc.table(backend.put(array)) for array in (left, right)]
    score = built_in(
        lambda s, b, h, i, j: s + np.dot(on_device[0][i], on_device[1][j]),
        lambda s, b, h, i, j: s + (left[i] * right[j]).sum(-1),
    )
    backend.check({**dense(70, 150, heads=1), "score": score})


@pytest.mark.slow
def test_a_mask_of_500_terms(backend):
    visible_keys(backend, diagonals(500))


def test_a_mask_with_too_much_arithmetic_to_bound():
    visible_keys(Simulator("sm_90a"), scrambled)


@pytest.mark.slow
def test_short_conjuncts_of_a_long_mask_still_skip_tiles():
    def instructions(q_offset):
        with simulating() as results:
            attnc.attention(
                *(arguments[name] for name in "qkv"),
                mask=scrambled,
                q_offset=q_offset,
                num_splits=1,
                target="sm_90a",
            )
        return sum(result.instructions for result in results)

    arguments = dense(70, 700, heads=1)
    assert instructions(0) < instructions(630) / 2


@pytest.mark.slow
def test_more_rows_than_are_bounded(backend):
    ids = RANDOM.integers(0, 40, (150, 20)).astype(np.int32)
    table = attnc.table(backend.put(ids))
    mask = built_in(
        lambda b, h, i, j: (table[i] == table[j]).any(-1), lambda b, h, i, j: (ids[i] == ids[j]).any(-1)
    )
    backend.check({**dense(70, 150, heads=1), "mask": mask})


@pytest.mark.parametrize("terms", [1400, 10**9])
def test_past_the_limit_a_table_is_advised(terms):
    with pytest.raises(
        attnc.Error, match=r"(?s)test_long_functions.py:\d+: .*4,096 operations.*attnc\.table"
    ):
        trace_spec(attnc.Attention(mask=diagonals(terms)))
