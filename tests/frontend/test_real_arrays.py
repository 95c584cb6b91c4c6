"""A function written with attnc.lang also runs on real arrays, so that a dense reference can use it."""

from types import SimpleNamespace

import numpy as np
import pytest

import attnc
from attnc import lang
from attnc.kernels.programs import softmax_attention

from .traced import KV, B, H, Q, value_of

UNARY = "exp exp2 log log2 tanh sigmoid relu sqrt rsqrt sin cos floor ceil"
SLOPES = attnc.table(np.float32([1, 0.5, 0.25]))
FUNCTIONS = [
    *(lambda b, h, q, k, name=name: getattr(lang, name)(k + 1) for name in UNARY.split()),
    *(lambda b, h, q, k, name=name: getattr(lang, name)(k / 3 + 0.1) for name in UNARY.split()),
    lambda b, h, q, k: lang.where(q >= k, k / 2, -lang.inf),
    lambda b, h, q, k: lang.where(k % 2, 1, 0) + lang.where(True, q, 0.5),
    lambda b, h, q, k: (
        lang.minimum(q, 5.5) + lang.maximum(2, k) + lang.relu(k - q) + lang.sigmoid(200.0 * (k - q))
    ),
    lambda b, h, q, k: lang.clamp(k, 1, q) + lang.clamp(k, max=3) + lang.clamp(x=k, min=h),
    lambda b, h, q, k: attnc.scores.softcap(2)(k * 1.0, b, h, q, k) * SLOPES[h],
]


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_arrays_give_what_tracing_gives(framework):
    module = pytest.importorskip(framework)
    positions = [module.asarray(axis.copy()) for axis in (B, H, Q, KV)]
    for function in FUNCTIONS:
        actual, expected = function(*positions), value_of(function)
        assert type(actual) is type(positions[0])
        assert np.asarray(actual).dtype.kind == expected.dtype.kind
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


def test_numbers_give_what_tracing_gives():
    for function in FUNCTIONS:
        assert function(1, 2, 5, 3) == pytest.approx(value_of(function)[1, 2, 1, 3], rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("framework", ["numpy", "torch"])
@pytest.mark.parametrize("sink", [None, 0.3])
def test_a_program_is_its_own_float64_reference(framework, sink):
    module = pytest.importorskip(framework)
    q, k, v = np.random.default_rng(0).standard_normal((3, 6, 8))
    visible = np.tri(6, k=-1, dtype=bool)
    at = SimpleNamespace(scale=0.1, score=lambda s: s, visible=visible, sink=sink)
    weights = np.exp(q @ k.T * 0.1) * visible
    total = weights.sum(-1, keepdims=True) + (1e-300 if sink is None else np.exp(sink))
    actual = softmax_attention(*map(module.asarray, (q, k, v)), at)
    np.testing.assert_allclose(actual, weights / total @ v, rtol=1e-12)


def test_tensors_under_torch_compile():
    torch = pytest.importorskip("torch")
    pytest.importorskip("attnc.torch")
    x = torch.linspace(-2, 2, 5)
    compiled = torch.compile(lambda x: lang.where(x > 0, lang.exp(x), 0.5), fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x), torch.where(x > 0, x.exp(), 0.5))


def test_lengths_have_no_value_outside_a_kernel():
    with pytest.raises(attnc.Error, match=r"numbers for q_len\(\)"):
        lang.where(lang.kv_len() > KV, 1, 0)
