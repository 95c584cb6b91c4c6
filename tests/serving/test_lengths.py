"""Sequences of different lengths in one batch: padded with NaN, or ragged."""

import numpy as np
import pytest

import attnc
from attnc.commands.verify.scenario import Scenario, expected_for

from ..support.backends import assert_right
from ..support.inputs import SERVED, dense, fitted, sequences

pytestmark = pytest.mark.either_target

layouts = pytest.mark.parametrize("ragged", [False, True], ids=["padded", "ragged"])


@layouts
@pytest.mark.memcheck
def test_unequal_lengths(backend, ragged):
    backend.check(sequences([130, 1, 64], [200, 129, 63], mask="causal", ragged=ragged))


@layouts
def test_empty_sequences(backend, ragged):
    backend.check(sequences([0, 70, 20, 0, 5, 0], [0, 90, 0, 30, 5, 0], mask="causal", ragged=ragged))


@layouts
@pytest.mark.sample(1)
@pytest.mark.parametrize("edge", [64, 128, 256])
def test_tails_with_no_mask(backend, ragged, edge):
    backend.check(sequences([edge - 1, edge, edge + 1], [edge + 1, edge - 1, edge], ragged=ragged))


@pytest.mark.parametrize(
    ("q_lens", "num_splits"), [([3, 0, 1], 3), ([300, 0, 129], None)], ids=["decode", "prefill"]
)
def test_rows_past_q_lens_are_cleared(backend, q_lens, num_splits):
    """Whole tiles are padding too, and a sink does not reach the padding's LSE."""
    out, lse = backend.check({**sequences(q_lens, [300, 40, 0], **SERVED), "num_splits": num_splits})
    for sequence, q_len in enumerate(q_lens):
        assert not out[sequence, q_len:].any() and (lse[sequence, :, q_len:] == -np.inf).all()


def test_chunked_prefill_over_a_cached_prefix_is_the_whole_prefill(backend):
    whole = sequences([300], [300], mask="causal", page_size=16)
    chunks = [
        backend.run({**whole, "q": whole["q"][:, start:stop], "kv_lens": np.array([stop], np.int32)})
        for start, stop in ((0, 130), (130, 299), (299, 300))
    ]
    outs, lses = zip(*chunks)
    assert_right(expected_for(whole), np.concatenate(outs, axis=1), np.concatenate(lses, axis=2))


def test_infinity_past_a_length(backend):
    arguments = sequences([70, 70], [30, 140], mask="causal")
    for name in "kv":
        arguments[name][np.isnan(arguments[name])] = np.inf
    backend.check(arguments)


def test_next_ragged_sequence_is_not_read(backend):
    arguments = sequences([70, 9, 70], [100, 50, 100], mask="causal", ragged=True)
    clean, _ = backend.check(arguments)
    arguments["k"][100:150] = arguments["v"][100:150] = np.nan
    out, _ = backend.run(arguments)
    others = np.r_[0:70, 79:149]
    np.testing.assert_array_equal(out[others].view(np.uint16), clean[others].view(np.uint16))


@layouts
@pytest.mark.sample(1)
def test_int64_lengths(backend, ragged):
    arguments = sequences([70, 3], [90, 140], mask="causal", ragged=ragged)
    backend.check({name: x.astype(np.int64) if "lens" in name else x for name, x in arguments.items()})


@layouts
@pytest.mark.sample(1, divided=True)
@pytest.mark.parametrize("mask", ["prefix-lm", "document", "user-local-indices"])
def test_functions_see_each_sequences_own_offsets(backend, ragged, mask):
    backend.check(fitted(Scenario([100, 7, 66], [250, 40, 66], mask=mask, score="bias", ragged=ragged)))


def test_prefill_and_decode_in_one_call(backend):
    backend.check(sequences([1, 140, 1, 2], [300, 140, 17, 260], mask="causal", ragged=True, page_size=16))


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("kv_lens", [40, 9000]),
        ("q_lens", [-3, 9000]),
        ("cu_seqlens_q", [0, 90, 20]),
        ("cu_seqlens_k", [0, 9000, 80]),
    ],
)
def test_bad_lengths(backend, name, values):
    """On the host they are an error. A GPU cannot report them, but it must not fault."""
    good = sequences([70, 70], [40, 40], mask="causal", ragged=name.startswith("cu_"))
    bad = {**good, name: np.array(values, np.int32)}
    if backend.on_gpu:
        backend.run(bad)
        backend.check(dense(70, 40, mask="causal"))
    else:
        with pytest.raises(attnc.Error, match=name):
            backend.call(bad)


@layouts
def test_lengths_without_the_new_tokens(backend, ragged):
    q_lens, kv_lens = np.array([3, 0, 2], np.int32), np.array([131, 40, 2], np.int32)
    arguments = sequences(list(q_lens), list(kv_lens), mask="causal", page_size=16, ragged=ragged)
    expected = expected_for(arguments)
    del arguments["kv_lens"]
    backend.check({**arguments, "cache_lens": kv_lens - q_lens}, expected)


def test_lengths_without_the_new_tokens_are_checked():
    arguments = sequences([3], [32], page_size=16)
    with pytest.raises(attnc.Error, match="kv_lens was given, but so was cache_lens"):
        attnc.attention(**arguments, cache_lens=[29], target="sm_90a")
    held = arguments["page_table"].shape[1] * 16
    del arguments["kv_lens"]
    with pytest.raises(attnc.Error, match=rf"cache_lens\[0\] is {held - 2}; with the new tokens"):
        attnc.attention(**arguments, cache_lens=[held - 2], target="sm_90a")
