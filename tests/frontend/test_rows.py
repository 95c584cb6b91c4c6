"""Reductions over a table's short last axis mean what they mean on whole arrays."""

import numpy as np
import pytest

import attnc
from attnc import lang

from .traced import KV, B, H, Q, value_of

RANDOM = np.random.default_rng(0)
CHOSEN = RANDOM.integers(0, 5, (9, 3)).astype(np.int32)
LEFT, RIGHT = RANDOM.standard_normal((2, 2, 9, 4)).astype(np.float32)
ARRAYS = {"chosen": CHOSEN, "left": LEFT, "right": RIGHT, "few": np.int32([1, 6]), "none": CHOSEN[:, :0]}


def function(source, module, wrap):
    names = {name: wrap(array) for name, array in ARRAYS.items()}
    return eval(f"lambda b, h, q, k: {source}", {**names, "xp": module, "lang": lang})


@pytest.mark.parametrize("framework", ["numpy", "torch"])
@pytest.mark.parametrize(
    "source",
    [
        "(chosen[q // 2] == (k // 2)[..., None]).any(-1)",
        "xp.any(chosen[q] > chosen[k] + 2, -1)",
        "xp.all(chosen[q] != h[..., None], axis=-1) & chosen[k].all(-1)",
        "(chosen[q] == chosen[k]).sum(-1) + xp.sum(chosen[q, 1:] * 2, -1)",
        "(few == k[..., None]).any(-1) | (k[..., None] - few == 1).any(-1)",
        "xp.exp(-((left[b, q] - right[b, k]) ** 2).sum(-1) / 4)",
        "lang.where(left[b, q] > 0, lang.tanh(right[b, k]), 0.5).mean(-1)",
        "(left[b, q] / abs(left[b, q]).sum(-1, keepdims=True))[..., 2]",
        "xp.amax(left[b, q] * right[b, k], -1) - xp.amin(right[b, k], -1)",
        "left[0, chosen[k], 1].sum(-1) + chosen[q][..., :1].squeeze(-1)",
        "none[q].sum(-1) + none[q].all(-1) + 2 * none[q].any(-1)",
    ],
)
def test_rows(source, framework):
    module = pytest.importorskip(framework)
    actual = value_of(function(source, module, attnc.table if module is np else module.tensor))
    np.testing.assert_allclose(
        actual * 1, function(source, np, np.asarray)(B, H, Q, KV) * 1, rtol=1e-5, atol=1e-6
    )


@pytest.mark.parametrize("framework", ["numpy", "torch"])
@pytest.mark.parametrize("product", ["xp.dot({}, {})", "{}.dot({})", "{} @ {}", "xp.inner({}, {})"])
def test_dot(product, framework):
    module = pytest.importorskip(framework)
    source = product.format("left[b, q]", "right[b][k]")
    actual = value_of(function(source, module, attnc.table if module is np else module.tensor))
    np.testing.assert_allclose(actual, (LEFT[B, Q] * RIGHT[B, KV]).sum(-1), rtol=1e-5, atol=1e-6)


def test_a_number_meets_a_row_with_no_new_axis():
    chosen = attnc.table(CHOSEN)
    actual = value_of(lambda b, h, q, k: (chosen[q] == k).any() * chosen[k].max(-1))
    np.testing.assert_array_equal(actual, (CHOSEN[Q] == KV[..., None]).any(-1) * CHOSEN[KV].max(-1))
