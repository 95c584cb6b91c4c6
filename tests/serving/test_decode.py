"""A few queries over a long cache, with the keys split among CTAs."""

import numpy as np
import pytest

from attnc.commands.verify.scenario import Scenario, placed
from attnc.commands.verify.variants import MASKS, SCORES

from ..support.backends import assert_same_bits
from ..support.inputs import decode, dense, fitted, sequences

pytestmark = pytest.mark.either_target


@pytest.mark.memcheck
@pytest.mark.parametrize("num_splits", [None, 1, 3, 16])
def test_splits_with_sinks_and_empty_sequences(backend, num_splits):
    """The short sequences leave most splits empty."""
    backend.check({**decode([520, 0, 1]), "num_splits": num_splits})


@pytest.mark.sample(2)
@pytest.mark.parametrize("kv_len", [edge + step for edge in (128, 256, 512) for step in (-1, 0, 1)])
def test_lengths_around_split_ends(backend, kv_len):
    backend.check({**decode([kv_len]), "num_splits": 2})


@pytest.mark.sample(1)
@pytest.mark.parametrize("q_len", [2, 5, 8, 17, 33])
def test_several_query_tokens(backend, q_len):
    backend.check({**decode([300, 3], q_len), "num_splits": 2})


@pytest.mark.sample(1)
@pytest.mark.parametrize("batch", [1, 3, 5, 7, 67, 75])
def test_equal_lengths_that_do_not_fill_the_last_wave(backend, batch):
    if batch > 7 and not backend.on_gpu:
        pytest.skip("the simulated GPU has a few SMs, which the small batches cover")
    backend.check(decode([9000 if backend.on_gpu else 530] * batch))


@pytest.mark.sample(1)
@pytest.mark.parametrize("num_splits", [4, 5, 32, 33, 37])
def test_counts_of_splits_around_a_round_of_the_combine(backend, num_splits):
    backend.check({**decode([64 * num_splits + 3]), "num_splits": num_splits})


@pytest.mark.sample(1)
@pytest.mark.parametrize("num_splits", [2, 4, 5, 9])
@pytest.mark.parametrize("depth", [72, 200, 512])
def test_strips_of_each_width_in_the_combine(backend, depth, num_splits):
    """Of 40 rows, up to 4 splits go in the widest strips, and up to 10 in strips of 128 columns."""
    backend.check({**decode([64 * num_splits + 3], q_len=5, depth=depth), "num_splits": num_splits})


@pytest.mark.parametrize("ragged", [False, True])
def test_split_sequences_past_the_first_32(backend, ragged):
    """The combine looks at a warp's worth of sequences at a time."""
    backend.check(decode([1] * 32 + [0, 2, 1500, 5], kv_heads=1, ragged=ragged))


def test_partial_rows_are_counted_past_the_first_32_sequences(backend):
    """With batch invariance both long sequences are split, however few SMs there are."""
    backend.check({**decode([1100] + [1] * 32 + [1200], kv_heads=1), "batch_invariant": True})


def test_dense_cache_with_no_visible_key(backend):
    arguments = {**dense(1, 400, batch=2, mask="causal"), "q_offset": np.array([-1, 350], np.int32)}
    _, lse = backend.check({**arguments, "num_splits": 3})
    assert (lse[0] == -np.inf).all()


@pytest.mark.sample(1, divided=True)
@pytest.mark.parametrize("group", [1, 3, 5, 6, 7, 12, 16, pytest.param(71, marks=pytest.mark.slow)])
def test_groups(backend, group):
    arguments = sequences([2, 2], [300, 40], heads=2 * group, kv_heads=2, mask="user-per-head", sinks=True)
    backend.check({**arguments, "num_splits": 2})


@pytest.mark.sample(1, divided=True)
@pytest.mark.parametrize(("kind", "name"), [*(("mask", m) for m in MASKS), *(("score", s) for s in SCORES)])
def test_functions_with_splits_and_packed_heads(backend, kind, name):
    arguments = fitted(Scenario([5, 5], [420, 131], heads=6, kv_heads=2, **{kind: name}))
    backend.check({**arguments, "num_splits": 3})


def test_sink_is_counted_once(backend):
    arguments = decode([600])
    arguments["q"][:], arguments["v"][~np.isnan(arguments["v"])] = 0, 1
    out, _ = backend.check({**arguments, "num_splits": 4})
    right = 600 / (600 + np.exp(arguments["sinks"].astype(np.float64)))
    np.testing.assert_allclose(out[0, 0, :, 0].astype(np.float64), right, rtol=2**-7)


def test_splits_with_very_different_maxima(backend):
    arguments = dense(1, 600, mask="causal")
    arguments["q"][..., 0] = 8
    arguments["k"][0, :, 0, 0] = np.where((np.arange(600) // 200) == 1, 0, -300)
    backend.check({**arguments, "num_splits": 4})


@pytest.mark.parametrize("byte", [0x00, 0x7F, 0xFF])
def test_dirty_workspace(backend, byte):
    arguments = {**decode([400, 0]), "num_splits": 3}
    on_device = placed(arguments, backend.put)
    kernel = backend.compile(
        q_heads=8, kv_heads=2, head_dim=128, page_size=16, max_q_len=1, mask=on_device.pop("mask"), sinks=True
    )
    size = kernel.workspace_bytes(**on_device)
    memory = backend.put(np.full(size + 4096, byte, np.uint8))
    backend.check({**arguments, "workspace": memory[:size]}, kernel=kernel)
    memory = backend.get(memory)
    assert (memory[:size] != byte).any() and (memory[size:] == byte).all()


def test_split_call_gives_the_same_bits(backend):
    arguments = decode([9000, 3000, 77]) if backend.on_gpu else {**decode([520]), "num_splits": 4}
    first, _ = backend.check(arguments)
    assert_same_bits(first, backend.run(arguments)[0])


def test_batch_invariant_bits_ignore_the_other_sequences(backend):
    kv_lens = [5000, 20000, 3, *[700] * 60] if backend.on_gpu else [520, 3, 260]
    together = {**decode(kv_lens), "batch_invariant": True}
    alone = together | {name: together[name][:1] for name in ("q", "kv_lens", "page_table")}
    alone["page_table"] = alone["page_table"][:, : -(-kv_lens[0] // 16)].copy()
    for among_others, by_itself in zip(backend.check(together), backend.check(alone)):
        assert_same_bits(among_others[:1], by_itself)


def test_batch_invariant_bits_ignore_a_prefill_in_the_batch(backend):
    fields = {"mask": "causal", "ragged": True, "page_size": 16}
    together = {**sequences([1, 140], [400, 140], **fields), "batch_invariant": True}
    alone = together | {name: together[name][:1] for name in ("q", "kv_lens", "page_table")}
    alone["cu_seqlens_q"] = together["cu_seqlens_q"][:2]
    assert_same_bits(backend.check(together)[0][:1], backend.check(alone)[0])
