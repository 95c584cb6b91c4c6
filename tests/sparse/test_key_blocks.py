"""Lists of blocks. They have holes, repeats and wild entries, and every key that none names is NaN."""

import numpy as np
import pytest

import attnc
from attnc._kernel import uncompiled
from attnc.commands.verify.scenario import expected_for, first_sequence
from attnc.kernels import backward

from ..support.backends import assert_same_bits, on_sm_80
from ..support.inputs import sequences

TILES, GATHERED = (128, 128), (1, 5)
forms = pytest.mark.parametrize("block_size", [TILES, GATHERED], ids=["tiles", "gathered"])


def listed(block_size, kv_lens=(700, 300), **fields):
    q_len, count = (200, 4) if block_size[0] > 1 else (3, 30)
    fields = {"listed": count, "mask": "causal", "block_size": block_size} | fields
    return sequences([q_len] * len(kv_lens), kv_lens, **fields)


@forms
@pytest.mark.sample(1)
@pytest.mark.memcheck
def test_only_listed_keys_count(backend, block_size):
    backend.check(arguments := listed(block_size))
    lists = arguments["key_blocks"]
    for nothing in (np.full_like(lists, -1), np.full_like(lists, 1000), lists[..., :0]):
        out, lse = backend.check(arguments | {"key_blocks": nothing})
        assert not out.any() and (lse == -np.inf).all()


@pytest.mark.slow
@forms
def test_a_repeated_block_counts_again(backend, block_size):
    arguments = listed(block_size)
    _, once = backend.run(arguments)
    _, twice = backend.check(arguments | {"key_blocks": np.tile(arguments["key_blocks"], 2).astype(np.int64)})
    np.testing.assert_allclose(twice, once + np.log(2), atol=1e-4)


@pytest.mark.slow
@forms
def test_entries_after_long_runs_of_holes(backend, block_size):
    arguments = listed(block_size)
    lists = np.full((*arguments["key_blocks"].shape[:3], 900), -1, np.int32)
    lists[..., [0, 33, 255, 300]] = arguments["key_blocks"][..., :4]
    backend.check(arguments | {"key_blocks": lists})


@pytest.mark.sample(0, divided=True)
@pytest.mark.parametrize(
    "block_size", [(64, 64), (1, 64), (100, 32), (300, 256), (16, 1), (192, 48), (1, 1)], ids=str
)
def test_block_sizes(backend, block_size):
    backend.check(listed(block_size, listed=max(3, 200 // block_size[1]), heads=6, kv_heads=2))


@forms
@pytest.mark.sample(0, divided=True)
@pytest.mark.parametrize(
    "fields",
    [
        {"heads": 4, "kv_heads": 2, "list_heads": 4},
        {"heads": 4, "kv_heads": 2, "list_heads": 2, "page_size": 48, "sinks": True},
        {"ragged": True, "score": "alibi", "kv_offset": 7, "q_offset": 500},
        {"fp8_scales": "head", "depth": 128, "mask": None},
        {"depth": 256, "mask": "document"},
        {"depth": 512, "mask": None},
    ],
    ids=lambda fields: "-".join(fields),
)
def test_with_other_options_and_splits(backend, block_size, fields):
    backend.check(listed(block_size, **fields) | {"num_splits": 3})


@pytest.mark.parametrize(
    ("target", "fields"),
    [
        ("sm_90a", {"dtype": "e4m3", "fp8_mma": True, "head_dim": 64, "block_size": (128, 16)}),
        ("sm_90a", {"dtype": "e4m3", "fp8_mma": True, "head_dim": 256, "block_size": GATHERED}),
        ("sm_100a", {"head_dim": 512, "block_size": (1, 16)}),
    ],
)
def test_the_passes_take_the_default_for_small_blocks(target, fields):
    assert "llvm.func @attention" in uncompiled(attnc.Attention(**fields), target).entries.ir(
        "lower-to-threads"
    )


@pytest.mark.slow
@pytest.mark.parametrize("depth", [64, 256])
@pytest.mark.parametrize("block_size", [(128, 16), GATHERED], ids=str)
def test_small_blocks_in_fp8_mmas(backend, block_size, depth):
    fields = {"dtype": "e4m3", "fp8_mma": True, "fp8_scales": "head", "depth": depth}
    backend.check(listed(block_size, listed=20, **fields))


@pytest.mark.slow
def test_deep_heads_in_blocks_too_small_for_a_pair(backend):
    backend.check(listed((1, 16), listed=8, depth=512))


@pytest.mark.slow
@on_sm_80
@pytest.mark.parametrize("block_size", [TILES, GATHERED, (1, 64)], ids=str)
def test_on_sm_80(backend, block_size):
    backend.check(listed(block_size, page_size=16) | {"num_splits": 2})


@pytest.mark.slow
@forms
def test_counts_and_full_blocks(backend, block_size):
    arguments, random = listed(block_size, kv_offset=400), np.random.default_rng(0)
    lists = arguments["key_blocks"]
    counts = random.integers(-1, lists.shape[3] + 2, (2, *lists.shape[:3]), np.int32)
    backend.check(arguments | {"key_blocks": (lists, counts[0], lists[..., ::-1].copy(), counts[1])})


@pytest.mark.slow
def test_batch_invariance_ignores_the_padding_of_lists(backend):
    arguments = listed(GATHERED, listed=220) | {"batch_invariant": True}
    alone = first_sequence(arguments)
    alone["key_blocks"] = np.pad(alone["key_blocks"], [(0, 0)] * 3 + [(0, 500)], constant_values=-1)
    assert_same_bits(backend.run(arguments)[0][:1], backend.run(alone)[0])


def test_the_reference_is_attention_under_the_lists_mask():
    arguments = listed((16, 8), listed=9, traps=False, mask=None, list_heads=2)
    lists = arguments.pop("key_blocks")

    def mask(b, h, q_idx, kv_idx):
        return (lists[b, h, q_idx // 16] == kv_idx[..., None] // 8).any(-1)

    by_lists = expected_for(arguments | {"key_blocks": lists})
    np.testing.assert_allclose(by_lists.out, expected_for(arguments | {"mask": mask, "q_offset": 0}).out)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"block_size": None}, "go together"),
        ({"key_blocks": None}, "go together"),
        ({"block_size": (128, 0)}, "block_size is"),
        ({"block_size": (1, 2, 3)}, "block_size is"),
        ({"key_blocks": np.zeros((2, 1, 2, 4), np.float32)}, r"key_blocks is f32.*takes i32"),
        ({"key_blocks": np.zeros((3, 1, 2, 4), np.int32)}, r"takes i32\[2, "),
        ({"key_blocks": np.zeros((2, 3, 2, 4), np.int32)}, "with 1 heads"),
        ({"key_blocks": np.zeros((2, 1, 1, 4), np.int32)}, "200 queries are 2 blocks of 128"),
        ({"key_blocks": (np.zeros((2, 1, 2, 4), np.int32),) * 3}, "tuple of 3"),
        ({"key_blocks": np.zeros((2, 1, 2, 4), np.int32), "block_size": (128, 2**28)}, "at most"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(attnc.Error, match=message):
        attnc.attention(**listed(TILES, mask=None) | change)


@pytest.mark.either_target
def test_gradients_go_only_to_listed_keys(backend):
    arguments = listed(TILES, kv_lens=(500,))
    found = backend.check_gradients(arguments)
    assert not found["k"][np.isnan(arguments["k"].astype(np.float32))].any()


@pytest.mark.either_target
def test_no_gradient_to_a_block_that_a_whole_group_leaves_out(backend, monkeypatch):
    monkeypatch.setattr(backward, "LEAST_KEYS_PER_SM", 0)  # one work item then streams all the group's heads
    arguments = sequences([3], [192], heads=2, kv_heads=1)
    lists = np.int32([[[[0], [2], [0]]]])
    found = backend.check_gradients(arguments | {"key_blocks": lists, "block_size": (1, 64)})
    assert not found["k"][0, 64:128].any() and not found["v"][0, 64:128].any()


@pytest.mark.sample(0, divided=True)
@pytest.mark.parametrize(
    ("block_size", "fields"),
    [
        (TILES, {"list_heads": 4, "ragged": True}),
        (GATHERED, {"sinks": True}),
        ((64, 64), {"list_heads": 2, "score": "relative"}),
        ((1, 64), {"list_heads": 2}),
        ((100, 48), {"depth": 128}),
        ((300, 256), {"list_heads": 4, "program": "rotated"}),
    ],
    ids=str,
)
def test_gradients_of_any_blocks(backend, block_size, fields):
    backend.check_gradients(listed(block_size, heads=4, kv_heads=2, **fields))
