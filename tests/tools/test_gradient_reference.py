"""Every test of a gradient trusts this reference and this rule."""

from dataclasses import replace

import numpy as np
import pytest

from attnc.commands.verify.arithmetic import NumpyArithmetic, numpy_dtype
from attnc.commands.verify.arrays import TorchArrays
from attnc.commands.verify.gradient_accuracy import judge_gradients
from attnc.commands.verify.gradients import (
    count_softmaxes,
    expected_gradients,
    learned_tables,
    random_gradients,
)
from attnc.commands.verify.programs import PROGRAMS
from attnc.commands.verify.scenario import Scenario, expected_for, placed
from attnc.commands.verify.variants import SCORES

OUTPUTS = {PROGRAMS["largest"]: 2, PROGRAMS["statistics"]: 3, PROGRAMS["two values"]: 2}
SMALL = Scenario([3, 2, 1], [4, 1, 0], heads=4, kv_heads=2, depth=16, mask="causal", sinks=True, traps=False)


def forward(arguments):
    """The outputs and the LSE in float64, laid out as a call returns them."""
    program, tokens = getattr(arguments.get("program"), "function", None), arguments["q"].shape[:-2]
    expected = [expected_for(arguments, output=number) for number in range(OUTPUTS.get(program, 1))]
    rows, results = (expected[0].sequences, expected[0].tokens)[-len(tokens) :], []
    for values in (*(each.out for each in expected), expected[0].lse):
        results.append(np.zeros((*tokens, *values.shape[1:])))
        results[-1][rows] = values
    return [*results[:-1], results[-1].swapaxes(-1, -2)]


def drawn_for(arguments):
    *outs, lse = forward(arguments)
    results = [*(out.astype(arguments["q"].dtype) for out in outs), lse.astype(np.float32)]
    return random_gradients(results, arguments["q"])


def moved(arguments, name, step):
    if name in arguments:
        return arguments | {name: arguments[name] + step}
    role = next(role for role in ("score", "program") if role in arguments and name in arguments[role].tables)
    tables = arguments[role].tables | {name: arguments[role].tables[name] + step}
    plain = {"plain": arguments[role].reading(tables)} if role == "score" else {}
    return arguments | {role: replace(arguments[role], tables=tables, **plain)}


@pytest.mark.parametrize(
    "fields",
    [
        {"ragged": True, "q_offset": [2, 0, 0], "kv_offset": 1},
        *({"score": name} for name in SCORES),
        *({"program": name, "sinks": name != "linear"} for name in PROGRAMS),
    ],
    ids=lambda fields: str(next(iter(fields.values()))),
)
def test_gradients_are_the_slopes_of_the_forward_reference(fields):
    arguments, random = replace(SMALL, **fields).arguments(), np.random.default_rng(0)
    *d_outs, d_lse = drawn_for(arguments)
    d_lse *= count_softmaxes(arguments) == 1

    def loss(arguments):
        terms = (np.where(np.isinf(x), 0, x) * d_x for x, d_x in zip(forward(arguments), (*d_outs, d_lse)))
        return sum(term.sum() for term in terms)

    expected = expected_gradients(arguments, d_outs, d_lse)
    assert expected.of.keys() - {"q", "k", "v", "sinks"} == learned_tables(arguments).keys()
    for name, gradient in expected.of.items():
        step = 1e-6 * random.standard_normal(gradient.exact.shape)
        change = (loss(moved(arguments, name, step)) - loss(moved(arguments, name, -step))) / 2
        assert (gradient.exact * step).sum() == pytest.approx(change, rel=1e-5, abs=1e-12), name
        assert np.abs(gradient.baseline - gradient.exact).max() <= 0.1 * np.abs(gradient.exact).max(), name


def test_pytorch_agrees():
    pytest.importorskip("torch")
    arguments = Scenario([20], [30], heads=4, kv_heads=2, mask="causal", sinks=True).arguments()
    d_out, d_lse = drawn_for(arguments)
    put = TorchArrays("cpu").put
    tensors = placed(arguments, put) | {"mask": arguments["mask"]}
    theirs = expected_gradients(tensors, [put(d_out)], put(d_lse))
    for name, ours in expected_gradients(arguments, [d_out], d_lse).of.items():
        np.testing.assert_allclose(theirs.of[name].exact, ours.exact, atol=1e-12)
        errors = [float(abs(each.baseline - each.exact).max()) for each in (ours, theirs.of[name])]
        assert errors[0] == pytest.approx(errors[1], rel=0.5)


def as_a_kernel_would(arguments, d_out, mistake=None):
    """One causal head, with the roundings of a fused backward pass."""

    def rounded(x):
        return NumpyArithmetic().rounded(x, arguments["q"].dtype.name)

    q, k, v, d_out = (x[0, :, 0].astype(np.float64) for x in (*(arguments[name] for name in "qkv"), d_out))
    visible = np.tri(len(q), len(k), len(k) - len(q), dtype=bool)
    terms, sink = np.where(visible, np.exp(q @ k.T / 8), 0), np.exp(arguments["sinks"].astype(np.float64))
    total = terms.sum(-1, keepdims=True) + sink
    mean = (d_out * rounded(rounded(terms) @ v / total)).sum(-1, keepdims=True)
    d_scores = rounded(terms / total * (d_out @ v.T - mean * (mistake != "no mean")))
    found = {"q": d_scores @ k / 8, "k": d_scores.T @ q / 8, "v": rounded(terms / total).T @ d_out}
    found = {name: x[None, :, None].astype(arguments["q"].dtype) for name, x in found.items()}
    rows = slice(0, 32 if mistake == "rows left out" else None)
    return found | {"sinks": -(sink / total * mean)[rows].sum(0).astype(np.float32)}


def one_head(q_len, kv_len, **fields):
    arguments = Scenario([q_len], [kv_len], heads=1, mask="causal", sinks=True, **fields).arguments()
    return arguments, drawn_for(arguments)[0]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("dtype", "mean"), [("bf16", 0), ("f16", 0), ("bf16", 1)])
@pytest.mark.parametrize(("q_len", "kv_len"), [(70, 90), (40, 1), (1, 50)])
def test_a_fused_kernels_roundings_pass(q_len, kv_len, dtype, mean, seed):
    arguments, d_out = one_head(q_len, kv_len, dtype=dtype, seed=seed)
    for name in "kv":
        arguments[name] += numpy_dtype(arguments[name].dtype.name).type(mean)
    verdict = judge_gradients(expected_gradients(arguments, [d_out]), as_a_kernel_would(arguments, d_out))
    assert verdict.passed, str(verdict)


def test_mistakes_fail():
    arguments, d_out = one_head(70, 60)
    expected, right = expected_gradients(arguments, [d_out]), as_a_kernel_would(arguments, d_out)

    def problems(found, wanted=None):
        return str(judge_gradients(expected, found, wanted).problems)

    assert problems(right) == "()"
    assert "d_q is wrong" in problems(as_a_kernel_would(arguments, d_out, "no mean"))
    assert "d_sinks is wrong" in problems(as_a_kernel_would(arguments, d_out, "rows left out"))
    assert "d_k is wrong" in problems(right | {"k": (right["k"] * 1.04).astype(right["k"].dtype)})
    assert "d_v is float32" in problems(right | {"v": right["v"].astype(np.float32)})
    assert "d_k was not asked for" in problems(right, ["q"]) and "d_k is missing" in problems({})
    for stray in (1e-20, np.nan):  # the first query sees no key
        right["q"][0, 0, 0, 0] = stray
        assert "d_q is wrong in 1 of" in problems(right)
