"""The interval analysis skips only empty tiles and masks every partial one. For built-ins it is exact."""

import operator

import numpy as np
import pytest

from attnc import masks, table
from attnc.commands.verify.variants import built_in
from attnc.runtime.simulation import simulating

from ..support.backends import Simulator
from ..support.inputs import awkward_length, dense
from .baselines import GENERIC, compile_with

# Small tiles, so that a problem has many of each class.
ROWS, KEYS = GENERIC.query_rows, GENERIC.key_rows
BINARY = (operator.add, operator.sub, np.minimum, np.maximum)
WITH_CONSTANT = {
    operator.mul: (-3, 2, 5),
    operator.floordiv: (3, 16, 50),
    operator.mod: (7, 64, 100),
    operator.rshift: (1, 5),
    operator.and_: (31, 96),
    operator.xor: (5, 64),
    operator.add: (-70, 33),
}
COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)


def draw_integer(random, depth, leaf):
    """A function of the query's and the key's positions."""
    if depth == 0:
        return lambda i, j: (i, j)[leaf]
    a, b = draw_integer(random, depth - 1, leaf), draw_integer(random, depth - 1, random.randrange(2))
    binary, (scalar, constants) = random.choice(BINARY), random.choice(list(WITH_CONSTANT.items()))
    constant = random.choice(constants)
    return random.choice(
        [
            lambda i, j: binary(a(i, j), b(i, j)),
            lambda i, j: scalar(a(i, j), constant),
            lambda i, j: abs(a(i, j) - 100),
            lambda i, j: np.where(b(i, j) < 120, a(i, j), constant),
        ]
    )


def draw_condition(random):
    compare, (a, b) = random.choice(COMPARISONS), (draw_integer(random, 2, leaf) for leaf in (0, 1))
    return lambda i, j: compare(a(i, j), b(i, j))


def tiles_of(visible):
    padded = np.pad(visible, [(0, -size % unit) for size, unit in zip(visible.shape, (ROWS, KEYS))])
    return padded.reshape(-1, ROWS, padded.shape[1] // KEYS, KEYS)


def visible_pairs(mask, q_len, kv_len):
    return mask(0, 0, np.arange(kv_len - q_len, kv_len)[:, None], np.arange(kv_len))


def draw_mask(random, q_len, kv_len):
    """Draw until there are empty, partial and full tiles."""
    while True:
        join, parts = (
            random.choice((operator.and_, operator.or_, operator.xor)),
            [draw_condition(random) for _ in range(2)],
        )

        def mask(b, h, i, j, join=join, parts=parts):
            return join(parts[0](i, j), ~parts[1](i, j))

        shares = tiles_of(visible_pairs(mask, q_len, kv_len)).mean((1, 3))
        if all(kind.mean() > 0.1 for kind in (shares == 0, shares == 1, shares % 1 > 0)):
            return mask


@pytest.mark.parametrize(
    "draw", [0, 1, *(pytest.param(draw, marks=pytest.mark.slow) for draw in range(2, 10))]
)
def test_classes_are_conservative_for_random_functions(random_for, draw):
    q_len, kv_len = 200, 290
    mask = draw_mask(random_for(draw), q_len, kv_len)
    # With equal scores the LSE is the log of the number of visible keys, so one wrong key shows.
    arguments = dense(q_len, kv_len, heads=1)
    arguments["q"][...] = 0
    kernel = compile_with(GENERIC, "sm_90a", heads=1, mask=mask)
    _, lse = Simulator("sm_90a").check({**arguments, "mask": built_in(mask, mask)}, kernel=kernel)
    np.testing.assert_array_equal(np.rint(np.exp(lse[0, 0])), visible_pairs(mask, q_len, kv_len).sum(1))


@pytest.mark.parametrize(
    "mask",
    [
        pytest.param(masks.sliding_window(70, 20), id="window"),
        pytest.param(masks.causal(), id="causal", marks=pytest.mark.slow),
        pytest.param(masks.chunked(80), id="chunked", marks=pytest.mark.slow),
        pytest.param(masks.prefix_lm(100), id="prefix", marks=pytest.mark.slow),
    ],
)
def test_built_ins_load_exactly_the_tiles_with_a_visible_key(random_for, mask):
    kernel, random = compile_with(GENERIC, "sm_90a", heads=1, mask=mask), random_for(0)
    for _ in range(3):
        q_len, kv_len = sorted(awkward_length(random, 300) for _ in range(2))
        arguments = dense(q_len, kv_len, heads=1)
        with simulating(trace=True) as results:
            kernel(*(arguments[name] for name in "qkv"))
        loads = sum(len(result.trace.during("cp.async.bulk.tensor")) for result in results)
        needed = tiles_of(visible_pairs(mask, q_len, kv_len)).any((1, 3))
        # One load of Q for each row of tiles, and one each of K and V for each tile.
        assert loads == len(needed) + 2 * needed.sum(), (q_len, kv_len)


@pytest.mark.parametrize(
    ("rows", "keys"),
    [
        (ROWS // 2, KEYS),
        *(pytest.param(*sizes, marks=pytest.mark.slow) for sizes in [(ROWS + 7, KEYS - 5), (9, 7)]),
    ],
)
def test_a_table_of_blocks_classes_the_tiles_that_span_few_of_them(random_for, rows, keys):
    q_len, kv_len, random = 200, 290, random_for(0)
    blocks = table(np.array([[random.random() < 0.4 for _ in range(50)] for _ in range(50)]))

    def mask(b, h, i, j):
        return blocks[(i - (kv_len - q_len)) // rows, j // keys]

    arguments, visible = dense(q_len, kv_len, heads=1), visible_pairs(mask, q_len, kv_len)
    kernel = compile_with(GENERIC, "sm_90a", heads=1, mask=mask)
    with simulating(trace=True) as results:
        _, lse = kernel(np.zeros_like(arguments["q"]), arguments["k"], arguments["v"], return_lse=True)
    np.testing.assert_array_equal(np.rint(np.exp(lse[0, 0])), visible.sum(1))
    if keys == KEYS:
        loads = sum(len(result.trace.during("cp.async.bulk.tensor")) for result in results)
        needed = tiles_of(visible).any((1, 3))
        assert loads == len(needed) + 2 * needed.sum(1).clip(1).sum()
