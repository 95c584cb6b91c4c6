"""Dropout: its generator's statistics, and that kernels apply those very factors, forward and backward."""

import math

import numpy as np
import pytest

import attnc
from attnc.commands.verify.dropout import dropout_factors
from attnc.commands.verify.programs import PROGRAMS
from attnc.commands.verify.scenario import Scenario

from ..support.backends import assert_same_bits
from ..support.inputs import decode, dense, sequences

ROWS, COLUMNS = 256, 512
DROPPING = {"mask": "causal", "dropout_p": 0.3}


def standardized(p, seed=(0, 0), batch=0, head=0):
    positions = np.array([[head]]), np.arange(ROWS)[:, None], np.arange(COLUMNS)
    return (dropout_factors(p, np.array(seed), batch, *positions) - 1) * math.sqrt((1 - p) / p)


def assert_normal(values):
    """Among 130,000 independent normal values, the largest passes 5.6 once in 400 times."""
    __tracebackhide__ = True
    assert np.abs(values).max() < 5.6
    assert abs(values.std() - 1) < 4 / math.sqrt(values.size)


def at_every_shift(first, second):
    return np.fft.irfft2(np.fft.rfft2(first) * np.fft.rfft2(second).conj()).ravel() / math.sqrt(first.size)


@pytest.mark.parametrize("p", [0.1, 0.5, 0.83])
def test_factors_have_a_mean_of_one_and_no_pattern(p):
    factors = standardized(p)
    assert abs(factors.mean()) * math.sqrt(factors.size) < 4
    factors /= factors.std()
    assert_normal(at_every_shift(factors, factors)[1:])
    for axis, length in enumerate(factors.shape):
        assert_normal(factors.sum(axis) / math.sqrt(length))


def test_no_two_rows_or_columns_are_related():
    """With one multiplication fewer, some are. Only with even odds are their products' sums near normal."""
    for lines in (standardized(0.5), standardized(0.5).T):
        assert_normal((lines @ lines.T)[np.triu_indices(len(lines), 1)] / math.sqrt(lines.shape[1]))


@pytest.mark.parametrize(
    "other", [{"seed": (1, 0)}, {"seed": (0, 1)}, {"seed": (1 << 40, 0)}, {"batch": 1}, {"head": 1}], ids=str
)
def test_seeds_sequences_and_heads_are_unrelated(other):
    assert_normal(at_every_shift(standardized(0.5), standardized(0.5, **other)))


def test_a_seed_keeps_its_meaning():
    kept = dropout_factors(0.5, np.array([1, 2]), 3, np.array([4]), np.array([5]), np.arange(32)) > 0
    assert "".join(map(str, kept.astype(int))) == "01101011001110011101000101010100"


@pytest.mark.slow
def test_forward_and_backward_drop_the_same_weights(backend):
    scenario = Scenario([70, 130], [150, 130], q_offset=[80, -2], kv_offset=[1, 0], **DROPPING)
    backend.check(scenario.arguments())
    backend.check_gradients(scenario, through_lse=True)


@pytest.mark.parametrize("backend", ["sm_90a", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_the_probability_is_given_at_each_call(backend):
    kernel = backend.compile(q_heads=2, kv_heads=1, head_dim=64, mask=attnc.masks.causal(), dropout=True)
    arguments = dense(70, 150, **DROPPING)
    backend.check(arguments | {"dropout_p": 0.9}, kernel=kernel)
    assert not backend.run(arguments | {"dropout_p": 1}, kernel)[0].any()
    backend.check(dense(70, 150, mask="causal"), kernel=kernel)


@pytest.mark.slow
def test_any_tiling_drops_the_same_weights(backend):
    backend.check(decode([300, 77], q_len=2, dropout_p=0.3) | {"num_splits": 3})
    backend.check_gradients(
        Scenario([70, 3], [70, 200], heads=6, kv_heads=2, ragged=True, sinks=True, **DROPPING)
    )


@pytest.mark.slow
@pytest.mark.sample(1, divided=True)
@pytest.mark.parametrize("program", sorted(PROGRAMS.keys() - {"statistics"}))
def test_programs(backend, program):
    arguments = sequences([70], [140], program=program, **DROPPING)
    backend.check_program(arguments)
    backend.check_gradients(arguments)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_100a", "sm_90a"])
def test_the_factors_take_no_registers(target):
    spec = attnc.Attention(q_heads=2, kv_heads=1, head_dim=128, mask=attnc.masks.causal(), dropout=True)
    assert attnc.compile(spec, target).report.spill_bytes == 0


@pytest.mark.gpu
def test_a_graph_reads_the_seed_at_each_replay(gpu):
    arguments = dense(70, 150, **DROPPING)
    seed = gpu.put(arguments["dropout_seed"])
    given = arguments | {name: gpu.put(arguments[name]) for name in "qkv"} | {"dropout_seed": seed}
    gpu.call(given)
    with gpu.torch.cuda.graph(graph := gpu.torch.cuda.CUDAGraph()):
        out = gpu.call(given)
    seed += 1
    graph.replay()
    assert_same_bits(gpu.get(out), gpu.run(arguments | {"dropout_seed": seed.cpu().numpy()})[0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dropout_p": 1.5}, "dropout_p is not a probability"),
        ({"dropout_p": -0.1}, "dropout_p is not a probability"),
        ({"dropout_p": math.nan}, "dropout_p is nan"),
        ({"dropout_p": "0.1"}, "dropout_p is '0.1'"),
        ({"dropout_seed": None}, "give dropout_seed too"),
        ({"dropout_seed": np.int32([1, 2])}, r"dropout_seed is i32\[2\]; this kernel takes i64\[2\]"),
        (
            {"program": lambda q, k, v, at: (q @ k.T).max(-1, keepdims=True)},
            "multiplies no weights by values",
        ),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(attnc.Error, match=message):
        attnc.attention(**dense(8, 8, dropout_p=0.5) | changes)


def test_a_kernel_without_dropout_refuses_it():
    kernel = attnc.compile(attnc.Attention(q_heads=2, kv_heads=1, head_dim=64, mask=attnc.masks.causal()))
    with pytest.raises(attnc.Error, match="compile it with dropout=True"):
        kernel(**dense(8, 8, dropout_p=0.5))
