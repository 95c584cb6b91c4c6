"""Masks that interval arithmetic cannot see through cost only their visible tiles."""

import numpy as np
import pytest

import attnc
from attnc.commands.verify.reference import reference
from attnc.commands.verify.scenario import placed
from attnc.commands.verify.variants import user_function
from attnc.compiler.lang.opacity import obstacle
from attnc.compiler.lang.tracing import trace
from attnc.kernels.programs import softmax_attention
from attnc.runtime.simulation import simulating

from ..support.backends import Simulator, assert_same_bits, on_sm_80
from ..support.inputs import dense, sequences

IDS = attnc.table(np.zeros((9, 9), np.int32))


def fine_blocks(*leading):
    """Blocks of 16, in cells of 128 that are empty, full or mixed. Positions may be negative."""
    random = np.random.default_rng(1)
    chance = random.choice([0, 0, 0.02, 0.5, 1], (*leading, 8, 8)).repeat(8, -1).repeat(8, -2)
    blocks = random.random(chance.shape) < chance

    def write(blocks):
        return lambda b, h, i, j: blocks[(*(b, h)[: len(leading)], i // 16, j // 16)]

    return user_function(write, blocks)


def kinds_of(mask, q_len, kv_len):
    visible = mask.plain(0, 0, np.arange(kv_len - q_len, kv_len)[:, None], np.arange(kv_len))
    cells = [[visible[i : i + 128, j : j + 128] for j in range(0, kv_len, 128)] for i in range(0, q_len, 128)]
    return np.array([[int(cell.any()) + int(cell.all()) for cell in row] for row in cells], np.uint8)


def test_the_map_is_exact_and_only_its_tiles_are_loaded():
    backend, (q_len, kv_len) = Simulator("sm_90a"), (300, 812)
    arguments = dense(q_len, kv_len, heads=1) | {"mask": fine_blocks()}
    out, _ = backend.check(arguments)
    kinds = kinds_of(arguments["mask"], q_len, kv_len)
    assert set(kinds.ravel()) == {0, 1, 2}
    np.testing.assert_array_equal(backend.call(arguments, return_tile_map=True)[1], kinds[None, None])

    with simulating(trace=True) as launches:
        kept = attnc.attention(**placed(arguments, np.asarray), tile_map=kinds[None, None], target="sm_90a")
    assert_same_bits(out, kept)
    (launch,) = launches
    assert (
        len(launch.trace.during("cp.async.bulk.tensor")) == len(kinds) + 2 * (kinds > 0).sum(1).clip(1).sum()
    )


@pytest.mark.sample(0, divided=True)
@pytest.mark.parametrize(
    ("leading", "fields"),
    [
        ((), {"heads": 4}),
        ((2,), {"ragged": True, "depth": 256}),
        ((2, 4), {"heads": 4, "kv_heads": 2, "page_size": 16}),
        ((), {"q_offset": [40, -70], "kv_offset": [0, 90]}),
    ],
    ids=["shared", "ragged", "by-head", "offsets"],
)
def test_a_kept_map_gives_the_same_bits(backend, leading, fields):
    arguments = sequences([260, 130], [400, 700], **fields) | {"mask": fine_blocks(*leading), "num_splits": 2}
    out, _ = backend.check(arguments)
    _, tile_map = backend.call(arguments, return_tile_map=True)
    assert tile_map.shape[1] == (4 if len(leading) == 2 else 1)
    assert_same_bits(out, backend.get(backend.call(arguments, tile_map=tile_map)))


@pytest.mark.slow
def test_gradients(backend):
    backend.check_gradients(dense(300, 812, heads=1) | {"mask": fine_blocks()})


@pytest.mark.slow
@on_sm_80
def test_on_sm_80(backend):
    backend.check(dense(200, 500) | {"mask": fine_blocks()})


def test_any_mask_takes_and_returns_a_map(backend):
    arguments = dense(70, 100, mask="causal")
    out, tile_map = backend.call(arguments, return_tile_map=True)
    assert_same_bits(backend.get(out), backend.get(backend.call(arguments, tile_map=tile_map)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"tile_map": np.zeros((1, 1, 2, 4), np.uint8)},
            r"takes u8\[1, 1, 3, 4\], as return_tile_map gave it",
        ),
        ({"tile_map": np.zeros((1, 1, 4, 3), np.uint8).swapaxes(2, 3)}, "contiguous"),
        ({"tile_map": np.zeros((1, 1, 3, 4), np.uint8), "return_tile_map": True}, "drop one"),
    ],
)
def test_bad_maps(options, message):
    with pytest.raises(attnc.Error, match=message):
        attnc.attention(**placed(dense(300, 500) | {"mask": fine_blocks()}, np.asarray), **options)


@pytest.mark.parametrize(
    ("mask", "op"),
    [
        (attnc.masks.sliding_window(100), None),
        (attnc.masks.chunked(80), None),
        (attnc.masks.document(np.zeros((1, 9), np.int32)), None),
        (lambda b, h, i, j: IDS[i // 128, j // 256] > 0, None),
        (lambda b, h, i, j: IDS[i // 128, j // 64] > 0, "lookup"),
        (lambda b, h, i, j: (i - j) % 3 == 0, "mod"),
        (lambda b, h, i, j: abs(IDS[0, i] - IDS[0, j]) < 5, "lookup"),
        (lambda b, h, i, j: i % 100 == j % 100, "mod"),
        (lambda b, h, i, j: (i ^ j) < 64, "xor"),
    ],
)
def test_which_masks_get_a_map(mask, op):
    found = obstacle(trace(softmax_attention, head_dim=64, mask=mask).mask)
    assert (found and found.op) == op


def neighbourhood(b, h, q_idx, kv_idx):
    """The bounds of its two distances are maxima of negated values."""
    down, across = (np.minimum(np.maximum(x, 3), 16) for x in (q_idx // 20, q_idx % 20))
    return (abs(down - kv_idx // 20) <= 3) & (abs(across - kv_idx % 20) <= 3)


@pytest.mark.slow
def test_a_neighbourhood_on_a_grid(backend):
    arguments = dense(400, 400) | {"mask": neighbourhood}
    backend.check(arguments, reference(**arguments))
