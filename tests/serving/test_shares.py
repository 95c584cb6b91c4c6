"""Equal shares of a batch's keys for all CTAs, across the ends of sequences."""

from collections import Counter

import numpy as np
import pytest

import attnc
from attnc import masks
from attnc._entries import Entries
from attnc._spec import trace_spec
from attnc.commands.verify.scenario import placed
from attnc.compiler.targets import TARGETS
from attnc.runtime.simulation import simulating

from ..support.backends import assert_same_bits
from ..support.inputs import SERVED, awkward_length, decode, latent, sequences

pytestmark = pytest.mark.either_target

UNEQUAL = [1200, 0, 130, 64, 520]


def unequal_latent(kv_lens, **fields):
    return latent(kv_lens, **fields) | {"num_splits": None}


def tiles_of_each_cta(arguments, sm_count):
    kernel = attnc.compile(attnc.MLADecode(heads=16, mask=masks.causal(), sinks=True), "sm_90a")
    given = placed(arguments, np.asarray)
    arrays = [given.pop(name) for name in ("q", "kv_cache", "page_table", "kv_lens")]
    with simulating(trace=True, sm_count=sm_count) as results:
        kernel(*arrays, scale=given["scale"], sinks=given["sinks"])
    copies = Counter(each.cta for result in results for each in result.trace.during("cp.async.bulk.tensor"))
    return sorted(count // 9 for count in copies.values())  # a tile of Q or of the cache is nine boxes


def test_unequal_sequences_load_the_ctas_equally():
    """33 tiles and 4 gaps of 3 make shares of 12, with a Q to load too. The first sequence alone has 19."""
    loads = tiles_of_each_cta(unequal_latent(UNEQUAL, heads=16), sm_count=4)
    assert len(loads) == 4 and max(loads) <= 13


def test_equal_sequences_that_fill_the_wave_are_not_split():
    assert tiles_of_each_cta(unequal_latent([256] * 4, heads=16), sm_count=4) == [5] * 4


@pytest.mark.memcheck
def test_latent_shares(backend):
    kv_lens = [*UNEQUAL, *range(100, 9000, 257)] if backend.on_gpu else UNEQUAL
    arguments = unequal_latent(kv_lens)
    first, _ = backend.check(arguments)
    if backend.on_gpu:
        assert_same_bits(first, backend.run(arguments)[0])


@pytest.mark.sample(2)
@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("draw", range(6))
def test_random_lengths(backend, random_for, draw, ragged):
    """Shares end at the starts and ends of sequences, and in the gaps between them."""
    random = random_for(draw)
    batch, longest = (random.randint(5, 70), 6400) if backend.on_gpu else (random.randint(2, 5), 400)
    kv_lens = [4 * longest, *(awkward_length(random, longest) - 1 for _ in range(batch))]
    random.shuffle(kv_lens)
    if not backend.on_gpu:
        backend.sm_count = random.choice((4, 6, 11))  # of 11, one belongs to no team
    backend.check(decode(kv_lens, ragged=ragged))


@pytest.mark.sample(1)
@pytest.mark.parametrize("ragged", [False, True])
def test_unequal_numbers_of_queries(backend, ragged):
    """Padded, they keep their teams. Ragged, they go by the queue."""
    scale = 20 if backend.on_gpu else 1
    backend.check(sequences([2, 0, 1, 1], [scale * n for n in (1300, 70, 200, 3)], **SERVED, ragged=ragged))


def test_a_share_past_the_first_32_sequences(backend):
    backend.check(decode([1] * 33 + [60000 if backend.on_gpu else 4000, 5], kv_heads=1))


@pytest.mark.sample(1)
@pytest.mark.parametrize("mask", ["window", "document"])
def test_a_mask_that_leaves_shares_empty(backend, mask):
    """No default asks for this, but any schedule must be right."""
    arguments = decode([20000, 300, 4000] if backend.on_gpu else [1500, 200], mask=mask)
    fields = {"q_heads": 8, "kv_heads": 2, "head_dim": 128, "page_size": 16, "max_q_len": 1, "sinks": True}
    spec = attnc.Attention(**fields, mask=placed(arguments, backend.put)["mask"])
    schedule = attnc.compile(spec, backend.target).report.schedule.replace(share_gap=0)
    backend.check(arguments, kernel=attnc.compile(spec, backend.target, schedule))


IDS = np.zeros(8, np.int32)


@pytest.mark.parametrize(
    ("mask", "has_shares"),
    [
        (None, True),
        (masks.causal(), True),
        (masks.prefix_lm(5), True),
        (masks.tree(IDS), True),
        (lambda b, h, q_idx, kv_idx: q_idx - kv_idx >= 0, True),
        (masks.sliding_window(100), False),
        (masks.chunked(64), False),
        (masks.all_of(masks.causal(), masks.document(IDS)), False),
        (lambda b, h, q_idx, kv_idx: (kv_idx < 4) | (q_idx - kv_idx < 100), False),
    ],
)
def test_defaults_share_only_if_a_sequence_costs_as_its_length(mask, has_shares):
    spec = attnc.Attention(page_size=16, max_q_len=1, mask=mask)
    entries = Entries(spec, trace_spec(spec), TARGETS["sm_90a"], None)
    assert (entries.inputs(entries.main)[2].share_gap is not None) == has_shares
