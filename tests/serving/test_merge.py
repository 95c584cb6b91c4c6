"""Combining results over disjoint sets of keys, and a call's own partial results."""

import numpy as np
import pytest

from attnc.commands.verify.arithmetic import numpy_dtype
from attnc.commands.verify.scenario import expected_for

from ..support.backends import assert_right, on_sm_80
from ..support.inputs import decode, dense, sequences

pytestmark = pytest.mark.either_target


def test_merge_of_shards_is_the_whole(backend):
    whole = dense(3, 300, mask="causal", sinks=True)
    parts = [
        backend.call(
            {"q": whole["q"], "k": whole["k"][:, keys], "v": whole["v"][:, keys], "mask": whole["mask"]},
            q_offset=297,
            kv_offset=keys.start,
            return_lse=True,
        )
        for keys in (slice(0, 170), slice(170, 299), slice(299, 300))
    ]
    assert_right(expected_for(whole), *backend.merge(*map(list, zip(*parts)), backend.put(whole["sinks"])))


def random_parts(count, *rows, depth=64, dtype="bfloat16"):
    """`rows` are the batch, if any, the tokens and the heads."""
    random = np.random.default_rng(count)
    outs = random.standard_normal((count, *rows, depth)).astype(numpy_dtype(dtype))
    return outs, 3 * random.standard_normal((count, *rows)).astype(np.float32).swapaxes(-1, -2)


def check_merge(backend, outs, lses, sinks=None):
    """Against float64. A merge computes in FP32, and rounds once to its output's type."""
    out, lse = backend.merge(*(None if x is None else backend.put(x) for x in (outs, lses, sinks)))
    logits = lses.astype(np.float64).swapaxes(-1, -2)
    right_lse = np.logaddexp(np.logaddexp.reduce(logits), -np.inf if sinks is None else sinks)
    weights = np.exp(logits - np.where(right_lse == -np.inf, 0, right_lse))[..., None]
    right = (weights * np.where(weights > 0, outs.astype(np.float64), 0)).sum(0)
    assert (out.dtype, lse.dtype) == (outs.dtype, np.float32)
    half_place = {"bfloat16": 2**-8, "float16": 2**-11, "float32": 2**-24}[outs.dtype.name]
    np.testing.assert_allclose(out.astype(np.float64), right, rtol=half_place, atol=2e-5)
    np.testing.assert_allclose(lse.swapaxes(-1, -2), right_lse, rtol=1e-6, atol=2e-5)
    return out, lse


@pytest.mark.memcheck
@pytest.mark.parametrize("rows", [(2, 5, 3), (37, 2)], ids=["dense", "ragged"])
@pytest.mark.parametrize("count", [1, 3, 70])
def test_counts_and_shapes(backend, count, rows):
    check_merge(backend, *random_parts(count, *rows), np.linspace(-2, 6, rows[-1], dtype=np.float32))


@pytest.mark.sample(1)
@pytest.mark.parametrize(("dtype", "depth"), [("float16", 8), ("float32", 72), ("bfloat16", 512)])
def test_types_and_depths(backend, dtype, depth):
    check_merge(backend, *random_parts(3, 2, 5, 3, depth=depth, dtype=dtype))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: np.moveaxis(np.moveaxis(x[..., :64], 0, 3).copy(), 3, 0),
        lambda x: np.broadcast_to(x[:1, ..., :64], (3, 2, 5, 3, 64)),
        lambda x: x[..., 1:65],
        lambda x: x[..., ::2],
    ],
    ids=["parts-last", "broadcast", "misaligned", "strided-depth"],
)
def test_views(backend, view):
    outs, lses = random_parts(3, 2, 5, 3, depth=128)
    check_merge(backend, view(outs), lses, np.zeros(3, np.float32))


@pytest.mark.parametrize("sink", [None, 1.5])
def test_empty_parts_are_not_read_into_the_result(backend, sink):
    outs, lses = random_parts(3, 2, 5, 3)
    outs[1], lses[1] = np.nan, -np.inf
    outs[:, 0], lses[:, 0] = np.nan, -np.inf
    out, _ = check_merge(backend, outs, lses, None if sink is None else np.full(3, sink, np.float32))
    assert not out[0].any()


def test_lses_far_apart(backend):
    outs, lses = random_parts(3, 2, 5, 3)
    lses[1, 0], lses[2, 1] = 4000, -4000
    check_merge(backend, outs, lses, np.array([0, 9000, -9000], np.float32))


def check_partials(backend, arguments, num_splits):
    out, lse, partials = backend.call(arguments, num_splits=num_splits, return_lse=True, return_partials=True)
    expected, (outs, maxima, sums) = expected_for(arguments), map(backend.get, partials)
    assert_right(expected, backend.get(out), backend.get(lse))
    assert outs.shape == (num_splits, *out.shape) and maxima.shape == sums.shape == (num_splits, *lse.shape)
    assert outs.dtype == maxima.dtype == sums.dtype == np.float32
    np.testing.assert_array_equal(sums == 0, maxima == -np.inf)
    with np.errstate(divide="ignore"):
        lses = backend.put(maxima + np.log(sums))
    sinks = backend.put(arguments["sinks"]) if "sinks" in arguments else None
    assert_right(expected, *backend.merge(partials.out, lses, sinks, out_dtype=out.dtype))
    return sums


@pytest.mark.memcheck
@pytest.mark.parametrize("num_splits", [1, 3, 16])
def test_partials_merge_into_the_calls_result(backend, num_splits):
    sums = check_partials(backend, decode([520, 0, 1], q_len=2), num_splits)
    used = (sums[..., -1] > 0).sum(0)[:, 0].tolist()
    assert used[0] >= min(num_splits, 2) and used[1:] == [0, 1]


@pytest.mark.slow
def test_partials_of_a_ragged_prefill(backend):
    check_partials(backend, sequences([140, 0, 3], [400, 9, 300], mask="causal", ragged=True), 2)


@on_sm_80
def test_partials_and_merge_on_sm_80(backend):
    check_partials(backend, decode([520, 0, 1], q_len=2), 3)


@pytest.mark.parametrize("program", [None, pytest.param("gated", marks=pytest.mark.slow)])
def test_partials_hold_v_scale_and_a_programs_factors(backend, program):
    check_partials(backend, decode([300, 70], fp8_scales="head", program=program), 3)
