"""Masks and score functions, built in and written by users, and the offsets that they see."""

import numpy as np
import pytest

import attnc
from attnc.commands.verify.scenario import Scenario, expected_for
from attnc.commands.verify.variants import MASKS, SCORES, Twins, built_in, user_function

from ..support.inputs import dense, fitted

pytestmark = pytest.mark.either_target


@pytest.mark.sample(3)
@pytest.mark.parametrize("mask", MASKS)
def test_masks(backend, mask):
    q_len, kv_len = (530, 900) if backend.on_gpu else (140, 300)
    backend.check(fitted(Scenario([q_len] * 2, [kv_len] * 2, mask=mask)))


@pytest.mark.sample(1)
@pytest.mark.parametrize("score", SCORES)
def test_scores(backend, score):
    backend.check(dense(100, 270, batch=2, score=score))


@pytest.mark.memcheck
def test_mask_score_and_sinks_together(backend):
    backend.check(dense(200, 330, batch=2, depth=128, mask="user-documents", score="alibi", sinks=True))


@pytest.mark.parametrize(
    ("q_offset", "kv_offset"),
    [
        (0, None),
        (-40, None),
        (None, 25),
        (1_000_050, 1_000_000),
        (np.array([0, 90], np.int32), np.array([30, -10], np.int32)),
        (np.array([17, 400], np.int64), 0),
    ],
    ids=["top-left", "negative", "shard", "large", "per-sequence", "int64"],
)
def test_offsets(backend, q_offset, kv_offset):
    backend.check({**dense(100, 200, batch=2, mask="causal"), "q_offset": q_offset, "kv_offset": kv_offset})


def test_division_of_negative_positions_rounds_down(backend):
    backend.check({**dense(100, 200, mask="chunked"), "q_offset": -70, "kv_offset": -130})


def test_table_bound_at_each_call(backend):
    keep = attnc.table(name="keep", dtype="bool", ndim=1)
    kernel = backend.compile(q_heads=2, kv_heads=1, head_dim=64, mask=lambda b, h, i, j: keep[j])
    for kv_len in (90, 200):
        arguments, kept = dense(70, kv_len), np.random.default_rng(kv_len).random(kv_len) < 0.4
        expected = expected_for({**arguments, "mask": lambda b, h, i, j, kept=kept: kept[j]})
        backend.check({**arguments, "tables": {"keep": backend.put(kept)}}, expected, kernel)


@pytest.mark.slow
def test_pytorch_functions_and_captured_tensors(backend):
    torch = pytest.importorskip("torch")
    slopes = np.array([0.05, 0.01], np.float32)

    def build(put):
        captured = torch.as_tensor(put(slopes))
        return lambda s, b, h, i, j: 2 * torch.tanh(s / 2) - captured[h] * torch.abs(i - j)

    def plain(s, b, h, i, j):
        return 2 * np.tanh(s / 2) - slopes[h] * np.abs(i - j)

    backend.check({**dense(100, 150), "score": Twins(build, plain)})


def test_changed_constant_is_not_served_the_old_kernel(backend):
    reach = 20

    def mask(b, h, q_idx, kv_idx):
        return abs(q_idx - kv_idx) <= reach

    arguments = {**dense(70, 100), "mask": built_in(mask, mask)}
    backend.check(arguments)
    reach = 21
    backend.check(arguments)


def test_changed_array_is_read_again(backend):
    keep = np.arange(100) % 2 == 0
    on_device = backend.put(keep.copy())
    table = attnc.table(on_device)
    mask = built_in(lambda b, h, i, j: table[j], lambda b, h, i, j: keep[j])
    arguments = {**dense(70, 100), "mask": mask}
    backend.check(arguments)
    keep[:50] = on_device[:50] = False
    backend.check(arguments)


def test_calls_that_differ_in_one_argument(backend):
    arguments = dense(70, 100, mask="causal")
    other = dense(70, 100, seed=1)
    for change in ({}, {"scale": 0.2}, {"q_offset": 3}, {"k": other["k"]}, {"v": other["v"]}, {"mask": None}):
        backend.check({**arguments, **change})


@pytest.mark.memcheck
def test_index_past_a_table(backend):
    """The GPU clamps the index; on the host it is an error."""
    keep = np.arange(50) % 3 != 0
    mask = user_function(lambda keep: lambda b, h, i, j: keep[j], keep)
    arguments = {**dense(70, 100), "mask": mask}
    if backend.on_gpu:
        clamped = expected_for({**arguments, "mask": lambda b, h, i, j: keep[np.minimum(j, 49)]})
        backend.check(arguments, clamped)
    else:
        with pytest.raises(attnc.Error, match="50"):
            backend.call(arguments)
