"""Calls with little or nothing to do, and tiles that must not be loaded."""

import numpy as np
import pytest

from attnc.commands.verify.scenario import expected_for
from attnc.commands.verify.variants import MASKS, Extents, documents, user_function, window

from ..support.inputs import dense

# No tile is longer, so a key this far from every visible one lies in an empty tile.
LONGEST_TILE = 256


@pytest.mark.memcheck
@pytest.mark.parametrize("mask", [None, "causal"])
def test_no_keys(backend, mask):
    out, lse = backend.check(dense(130, 0, mask=mask))
    assert not out.any() and (lse == -np.inf).all()


def test_no_keys_but_sinks(backend):
    arguments = dense(70, 0, sinks=True)
    out, lse = backend.check(arguments)
    assert not out.any()
    np.testing.assert_allclose(lse[0, :, 0], arguments["sinks"], atol=1e-5)


def test_no_queries(backend):
    out, lse = backend.run(dense(0, 50))
    assert out.shape == (1, 0, 2, 64) and lse.shape == (1, 2, 0)


def test_no_sequences(backend):
    out, lse = backend.run({name: array[:0] for name, array in dense(70, 50).items()})
    assert out.shape == (0, 70, 2, 64) and lse.shape == (0, 2, 70)


@pytest.mark.memcheck
@pytest.mark.parametrize(("q_len", "kv_len"), [(130, 100), (256, 128), (600, 40)])
def test_more_queries_than_keys_under_a_causal_mask(backend, q_len, kv_len):
    """Query tiles that share a CTA have zero, one or unequal trip counts."""
    _, lse = backend.check(dense(q_len, kv_len, mask="causal"))
    assert (lse == -np.inf).sum() == 2 * (q_len - kv_len)


def test_every_tile_masked(backend):
    arguments = dense(200, 300, mask="causal")
    arguments["k"][:] = arguments["v"][:] = np.nan
    blind = expected_for({**dense(200, 300, mask="causal"), "q_offset": -1000})
    out, _ = backend.check({**arguments, "q_offset": -1000}, blind)
    assert not out.any()


def test_later_queries_see_nothing(backend):
    _, lse = backend.check({**dense(400, 20), "mask": window(100, 0), "q_offset": 0})
    assert (lse[0, 0] == -np.inf).sum() == 280


def by_name(name):
    return MASKS[name](Extents(np.array([100]), np.array([1500]), 2, np.random.default_rng(0)))


def ids(*runs):
    return np.concatenate([np.full(length, value, np.int32) for value, length in runs])[None]


def own_documents(array):
    return user_function(lambda ids: lambda b, h, i, j: (j <= i) & (ids[b, i] == ids[b, j]), array)


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("mask", "q_offset"),
    [
        pytest.param(by_name("causal"), 50, id="causal"),
        pytest.param(by_name("window"), 700, id="window"),
        pytest.param(by_name("chunked"), 700, id="chunked"),
        pytest.param(by_name("any-of"), 1400, id="hole"),
        pytest.param(by_name("user-per-head"), 700, id="user-window"),
        pytest.param(documents(ids((0, 100), (1, 1100), (0, 300))), 1400, id="document-with-a-hole"),
        pytest.param(own_documents(ids((0, 600), (1, 600), (2, 300))), 1400, id="user-documents"),
    ],
)
def test_empty_tiles_are_not_loaded(backend, mask, q_offset):
    """A weight of 0 times NaN is NaN, so masking a loaded tile's scores would not hide it."""
    arguments = {**dense(100, 1500), "mask": mask, "q_offset": q_offset}
    expected = expected_for(arguments)
    heads, queries, keys = np.ogrid[:2, q_offset : q_offset + 100, :1500]
    seen = mask.plain(0, heads, queries, keys).any(axis=(0, 1))
    far = np.convolve(seen, np.ones(2 * LONGEST_TILE + 1), "same") == 0
    assert far.sum() > 2 * LONGEST_TILE
    arguments["k"][:, far] = arguments["v"][:, far] = np.nan
    backend.check(arguments, expected)


def test_each_query_tile_stops_at_its_own_diagonal(backend):
    arguments = dense(600, 600, mask="causal")
    early = expected_for(arguments, rows=range(128))
    arguments["v"][:, 2 * LONGEST_TILE :] = np.nan
    backend.check(arguments, early)
