"""Paged caches. Unused pages and slots hold NaN, and unused entries of the table hold junk."""

import numpy as np
import pytest

import attnc
from attnc.commands.verify.scenario import expected_for

from ..support.inputs import sequences

queries = pytest.mark.parametrize("q_len", [1, 70], ids=["decode", "prefill"])


def paged(q_len, kv_lens, page_size=16, **fields):
    return sequences([q_len] * len(kv_lens), kv_lens, page_size=page_size, mask="causal", **fields)


@queries
@pytest.mark.memcheck
def test_lengths_around_page_and_tile_ends(backend, q_len):
    backend.check(paged(q_len, [15, 16, 17, 0, 127, 128, 129, 1]))


@queries
@pytest.mark.sample(1, divided=True)
@pytest.mark.parametrize("page_size", [1, 5, 8, 48, 128, 200, 1024])
def test_page_sizes(backend, q_len, page_size):
    edge = page_size if page_size < 1024 or backend.on_gpu else 100
    backend.check(paged(q_len, [300, edge + 1, edge], page_size))


@queries
@pytest.mark.sample(1)
def test_pages_shared_by_sequences(backend, q_len):
    arguments = paged(q_len, [150, 100])
    arguments["page_table"][1, :4] = arguments["page_table"][0, :4]
    backend.check(arguments)


def test_int64_table(backend):
    arguments = paged(1, [150, 100])
    backend.check(arguments | {name: arguments[name].astype(np.int64) for name in ("page_table", "kv_lens")})


@queries
@pytest.mark.sample(1)
def test_keys_and_values_in_one_pool(backend, q_len):
    arguments = paged(q_len, [150, 100])
    pool = np.stack([arguments["k"], arguments["v"]], axis=1)
    backend.check({**arguments, "k": pool[:, 0], "v": pool[:, 1]})


@queries
@pytest.mark.sample(1)
def test_pool_past_four_gibibytes(backend, q_len):
    arguments = paged(q_len, [150, 100])
    expected = expected_for(arguments)
    first, used = 2**31 // (2 * 16 * 64) + 3, len(arguments["k"])
    pool = backend.empty((first + used, 2, 16, 1, 64), arguments["k"].dtype)
    for side, name in enumerate("kv"):
        pool[first:, side] = backend.put(arguments[name])
        arguments[name] = pool[:, side]
    table = arguments["page_table"]
    table[(table >= 0) & (table < used)] += first
    backend.check(arguments, expected)


@queries
@pytest.mark.sample(1)
def test_window_reads_only_its_pages(backend, q_len):
    arguments = sequences([q_len], [1500], page_size=16, mask="window")
    expected = expected_for(arguments)
    old_pages = arguments["page_table"][0, : 1024 // 16]
    arguments["k"][old_pages] = arguments["v"][old_pages] = np.nan
    backend.check(arguments, expected)


@queries
@pytest.mark.memcheck
@pytest.mark.parametrize(("name", "value"), [("page_table", 10**6), ("page_table", -1), ("kv_lens", 10**6)])
def test_bad_indices(backend, q_len, name, value):
    """On the host they are an error. On a GPU they must not fault, nor harm another sequence."""
    arguments = paged(q_len, [150, 100])
    expected = expected_for(arguments)
    arguments[name].flat[0] = value
    if backend.on_gpu:
        backend.check(arguments, expected.only(expected.sequences == 1))
    else:
        with pytest.raises(attnc.Error, match=name):
            backend.call(arguments)
