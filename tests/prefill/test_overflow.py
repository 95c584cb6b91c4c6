"""On host arrays, a value that is too large for the type that it is rounded to is an error if it matters."""

import ml_dtypes
import numpy as np
import pytest

import attnc
from attnc.lang import relu

Q, V = np.random.default_rng(0).standard_normal((2, 1, 32, 1, 64)).astype(np.float16)
LARGE = 6 * Q


def squared(q, k, v, at):
    return (relu((q @ k.T) * at.scale) ** 2 @ v) / 1e4


def scaled_first(q, k, v, at):
    return (relu((q @ k.T) * at.scale) ** 2 / 1e4) @ v


def compiled(program=squared, target="sm_90a", **fields):
    spec = attnc.Attention(
        **{"q_heads": 1, "kv_heads": 1, "head_dim": 64, "dtype": "f16", **fields}, program=program
    )
    return attnc.compile(spec, target)


def assert_right(out, q, k, v):
    q, k, v = (array[0, :, 0].astype(np.float64) for array in (q, k, v))
    expected = np.maximum(q @ k.T / 8, 0) ** 2 @ v / 1e4
    np.testing.assert_allclose(out[0, :, 0].astype(np.float64), expected, atol=0.01 * abs(expected).max())


@pytest.mark.parametrize(
    "target", ["sm_90a", *(pytest.param(t, marks=pytest.mark.slow) for t in ("sm_100a", "sm_80"))]
)
def test_weights(target):
    with pytest.raises(attnc.Error, match=r"the weights.*FP16, which ends at 65504.*weights / 1e4.*BF16"):
        compiled(target=target)(LARGE, LARGE, V)


@pytest.mark.slow
def test_the_remedies_for_weights_work():
    assert_right(compiled(scaled_first)(LARGE, LARGE, V), LARGE, LARGE, V)
    q, v = LARGE.astype(ml_dtypes.bfloat16), V.astype(ml_dtypes.bfloat16)
    assert_right(compiled(dtype="bf16")(q, q, v), q, q, v)


def test_the_output():
    q, v = 4 * Q, np.full_like(V, 60000)
    with pytest.raises(attnc.Error, match="the output overflows FP16.*out_dtype='f32'"):
        compiled()(q, q, v)


@pytest.mark.slow
def test_the_remedy_for_the_output_works():
    q, v = 4 * Q, np.full_like(V, 60000)
    assert_right(compiled(out_dtype="f32")(q, q, v), q, q, v)


@pytest.mark.slow
def test_a_merge_into_a_narrower_type():
    parts, lses = np.full((2, 1, 1, 1, 64), 1e5, np.float32), np.zeros((2, 1, 1, 1), np.float32)
    with pytest.raises(attnc.Error, match=r"the output overflows FP16.*1e\+05"):
        attnc.merge(parts, lses, out_dtype="f16")


def test_padding_may_overflow():
    q = Q.copy()
    q[:, 20:] *= 1000
    out = compiled()(q, q, V, q_lens=[20], kv_lens=[20])
    assert_right(out[:, :20], Q[:, :20], Q[:, :20], V[:, :20])
    assert not out[:, 20:].any()


@pytest.mark.parametrize("name", ["q", "v"])
@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_inputs_that_are_not_finite_are_passed_on(name, value):
    arrays = {"q": Q.copy(), "k": Q, "v": V.copy()}
    arrays[name][0, 3, 0, 5] = value
    assert not np.isfinite(compiled()(**arrays)).all()
