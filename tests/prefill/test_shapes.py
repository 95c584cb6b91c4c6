"""Types, lengths, groups and depths."""

import numpy as np
import pytest

import attnc
from attnc.commands.verify.scenario import expected_for, placed
from attnc.runtime.simulation import simulating

from ..support.backends import assert_right, assert_same_bits
from ..support.inputs import dense


@pytest.mark.memcheck
@pytest.mark.parametrize(("dtype", "mask"), [("bf16", "causal"), ("f16", None)])
def test_depth_128(backend, dtype, mask):
    backend.check(dense(300, 430, depth=128, dtype=dtype, mask=mask))


def test_result_is_allocated_like_the_input(backend):
    arguments = dense(70, 90, batch=2)
    out = backend.get(backend.call(arguments))
    assert out.shape == (2, 70, 2, 64) and out.dtype == arguments["q"].dtype
    assert_right(expected_for(arguments), out)
    assert_same_bits(out, backend.run(arguments)[0])


@pytest.mark.sample(8)
@pytest.mark.parametrize("mask", [None, "causal"])
@pytest.mark.parametrize("length", [edge + step for edge in (64, 128, 192, 256, 384) for step in (-1, 0, 1)])
@pytest.mark.parametrize("axis", ["queries", "keys"])
def test_tails(backend, axis, length, mask):
    """Each array is a slice of a longer one, whose next tokens are NaN."""
    q_len, kv_len = (length, 150) if axis == "queries" else (100, length)
    arguments = dense(q_len + 2, kv_len + 2, mask=mask)
    for name in "qkv":
        arguments[name][:, -2:] = np.nan
        arguments[name] = arguments[name][:, :-2]
    backend.check(arguments)


@pytest.mark.memcheck
@pytest.mark.parametrize(("q_len", "kv_len"), [(1, 1), (1, 200), (200, 1), (7, 9)])
def test_tiny_lengths(backend, q_len, kv_len):
    backend.check(dense(q_len, kv_len, batch=2))


def test_rings_wrap_many_times(backend):
    backend.check(dense(100, 1700))


def test_work_outnumbers_the_multiprocessors(backend):
    batch, tokens = (40, 700) if backend.on_gpu else (3, 270)
    backend.check(dense(tokens, tokens, batch=batch, mask="causal"), rows=range(0, tokens, 3))


@pytest.mark.sample(1, divided=True)
@pytest.mark.parametrize(
    ("heads", "kv_heads"), [(2, 2), (6, 2), (8, 2), (5, 1), (6, 1), (7, 1), (12, 1), (16, 1), (71, 1)]
)
def test_groups(backend, heads, kv_heads):
    q_len = 150 if backend.on_gpu or heads < 8 else 70
    backend.check(dense(q_len, q_len + 30, heads=heads, kv_heads=kv_heads, mask="user-per-head", sinks=True))


@pytest.mark.sample(1, divided=True)
@pytest.mark.parametrize("depth", [8, 16, 24, 32, 40, 56, 72, 80, 96, 104, 120, 136, 160, 184, 192])
def test_depths(backend, depth):
    backend.check(dense(140, 270, depth=depth, dtype="f16" if depth % 16 else "bf16", mask="causal"))


@pytest.mark.slow
def test_depth_192_with_values_of_128(backend):
    backend.check(dense(140, 270, depth=192, v_depth=128, mask="causal"))


@pytest.mark.memcheck
@pytest.mark.sample(1, divided=True)
@pytest.mark.parametrize(
    ("depth", "v_depth"), [(64, 128), (128, 64), (40, 192), (96, 8), (72, 88), (192, 40)]
)
def test_values_of_another_depth(backend, depth, v_depth):
    backend.check(dense(140, 270, depth=depth, v_depth=v_depth))


def test_compiled_kernel_serves_any_lengths(backend):
    kernel = backend.compile(q_heads=2, kv_heads=1, head_dim=64)
    for batch, q_len, kv_len in ((1, 130, 70), (2, 66, 140)):
        backend.check(dense(q_len, kv_len, batch=batch), kernel=kernel)


@pytest.mark.parametrize(("batch", "tokens", "launches"), [(1, 700, 1), (1, 800, 2), (2, 200, 2)])
def test_a_short_sequence_alone_needs_no_queue_for_its_second_wave(batch, tokens, launches):
    """Two heads in tiles of 192 queries make 8, 10 and 8 items, for four SMs."""
    arguments = dense(tokens, tokens, batch, mask="causal")
    with simulating(sm_count=4, progress=False) as results:
        out = attnc.attention(**placed(arguments, np.asarray), target="sm_90a")
    assert_right(expected_for(arguments), out)
    assert len(results) == launches
