"""Every numerical test trusts the reference and the accuracy rule, so these test them."""

import math

import ml_dtypes
import numpy as np
import pytest

from attnc.commands.verify.accuracy import judge
from attnc.commands.verify.arithmetic import TF32, arithmetic_for
from attnc.commands.verify.reference import reference

BF16 = ml_dtypes.bfloat16


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(BF16)


def causal(b, h, q_idx, kv_idx):
    return kv_idx <= q_idx


def perfect(expected, q):
    """The reference's own result, rounded and laid out as a dense call returns it."""
    batch, tokens, heads, _ = q.shape
    lse = expected.lse.reshape(batch, tokens, heads).swapaxes(1, 2)
    return expected.out.reshape(batch, tokens, heads, -1).astype(q.dtype), lse.astype(np.float32)


@pytest.fixture
def arrays():
    return normal(0, 2, 40, 4, 16), normal(1, 2, 36, 2, 16), normal(2, 2, 36, 2, 8)


def test_matches_attention_written_as_loops(arrays):
    q, k, v = (x.astype(np.float64) for x in arrays)
    sinks, q_offset, kv_offset = np.array([0.5, -1.0, 2.0, 0.0]), np.array([3, -2]), 1

    def mask(b, h, q_idx, kv_idx):
        return (kv_idx <= q_idx) & ((kv_idx + b + h) % 3 != 0)

    def score(s, b, h, q_idx, kv_idx):
        return s + 0.1 * (h + 1) * (kv_idx - q_idx)

    expected = reference(
        *arrays, mask=mask, score=score, scale=0.3, sinks=sinks, q_offset=q_offset, kv_offset=kv_offset
    )
    assert len(expected.tokens) == 80
    for row, (b, i) in enumerate(zip(expected.sequences, expected.tokens)):
        for h in range(4):
            terms = {
                j: math.exp(score(0.3 * q[b, i, h] @ k[b, j, h // 2], b, h, q_offset[b] + i, kv_offset + j))
                for j in range(36)
                if mask(b, h, q_offset[b] + i, kv_offset + j)
            }
            total = sum(terms.values()) + math.exp(sinks[h])
            out = sum(term / total * v[b, j, h // 2] for j, term in terms.items())
            np.testing.assert_allclose(expected.out[row, h], out, atol=1e-12)
            assert expected.lse[row, h] == pytest.approx(math.log(total))


def test_causal_is_aligned_to_the_last_key(arrays):
    expected = reference(*arrays, mask=causal)
    blind = expected.tokens < 4
    assert (expected.lse[blind] == -np.inf).all() and not expected.out[blind].any()
    assert np.isfinite(expected.lse[~blind]).all()


def test_ragged_paged_and_scaled_storage_mean_the_same_as_dense(arrays):
    q, k, v = arrays
    q_lens, kv_lens = np.array([40, 7]), np.array([36, 10])
    dense = reference(q, k, v, q_lens=q_lens, kv_lens=kv_lens, mask=causal)

    packed = [np.concatenate([x[0], x[1, :n]]) for x, n in ((q, 7), (k, 10), (v, 10))]
    offsets = {"cu_seqlens_q": np.array([0, 40, 47]), "cu_seqlens_k": np.array([0, 36, 46])}
    np.testing.assert_array_equal(reference(*packed, **offsets, mask=causal).out, dense.out)

    pools = [x.reshape(18, 4, *x.shape[2:])[::-1] * BF16(2) for x in (k, v)]
    table = np.arange(18)[::-1].reshape(2, 9)
    paged = reference(
        q,
        *pools,
        q_lens=q_lens,
        kv_lens=kv_lens,
        page_table=table,
        k_scale=0.5,
        v_scale=[0.5, 0.5],
        mask=causal,
    )
    np.testing.assert_array_equal(paged.out, dense.out)


def test_pytorch_route_agrees_with_numpy_and_with_pytorch_itself(arrays):
    torch = pytest.importorskip("torch")
    tensors = [torch.from_numpy(x.astype(np.float32)).bfloat16() for x in arrays]
    ours, numpy_route = reference(*tensors, mask=causal), reference(*arrays, mask=causal)
    for name in ("out", "lse", "baseline"):
        np.testing.assert_allclose(getattr(ours, name), getattr(numpy_route, name), atol=1e-12)

    q, k, v = (x.transpose(1, 2).repeat_interleave(4 // x.shape[2], 1) for x in tensors)
    expected = reference(*tensors)
    exact = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double())
    np.testing.assert_allclose(expected.out, exact.transpose(1, 2).flatten(0, 1), atol=1e-12)
    plain = ((q @ k.transpose(2, 3) * 0.25).softmax(-1) @ v).transpose(1, 2).flatten(0, 1)
    assert (expected.baseline == plain.double().numpy()).mean() > 0.99


def test_accepts_the_rounded_reference(arrays):
    expected = reference(*arrays, mask=causal)
    verdict = judge(expected, *perfect(expected, arrays[0]))
    assert verdict.passed and 0 < verdict.error < verdict.allowed < 0.05
    assert f"of {verdict.allowed:.1e} + 1 ULP allowed" in str(verdict)


@pytest.mark.parametrize(
    ("name", "index", "change"),
    [
        ("out", np.s_[:], lambda x: 0),
        ("out", np.s_[1, 30, 2, 5], lambda x: x + 0.06),
        ("out", np.s_[1, 30, 2, 5], lambda x: np.nan),
        ("out", np.s_[0, 0, 0, 0], lambda x: 1e-6),  # a row that sees no key
        ("lse", np.s_[1, 2, 30], lambda x: x + 0.012),
        ("lse", np.s_[1, 2, 30], lambda x: np.nan),
        ("lse", np.s_[0, 0, 0], lambda x: -1e30),
    ],
)
def test_rejects_a_wrong_result(arrays, name, index, change):
    expected = reference(*arrays, mask=causal)
    result = dict(zip(("out", "lse"), perfect(expected, arrays[0])))
    result[name][index] = change(result[name][index])
    assert f"{name} is wrong" in str(judge(expected, **result))


def test_rejects_inputs_on_which_zeros_would_pass(arrays):
    q, k, v = arrays
    expected = reference(q + BF16(60), k, v, score=lambda s, b, h, q_idx, kv_idx: s + 1e5)
    assert "prove nothing" in str(judge(expected, *perfect(expected, q)))


def test_tf32_keeps_ten_bits_of_fraction():
    values = np.array([1 + 2**-10, 1 + 2**-12, -1 - 3 * 2**-12, 2.0**100, -np.inf])
    right = [1 + 2**-10, 1, -1 - 2**-10, 2.0**100, -np.inf]
    assert arithmetic_for(values).rounded(values, TF32).tolist() == right
    tensor = pytest.importorskip("torch").from_numpy(values)
    assert arithmetic_for(tensor).rounded(tensor, TF32).tolist() == right


def test_fp32_inputs_are_held_to_tf32():
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 40, 2, 64)).astype(np.float32)
    expected = reference(q, k, v)
    assert 1e-5 < np.abs(expected.baseline - expected.out).max() < 2e-3
    assert judge(expected, *perfect(expected, q)).passed
    assert not judge(expected, *perfect(reference(*(x.astype(BF16) for x in (q, k, v))), q)).passed


def test_fp8_queries_are_scaled_by_head(arrays):
    q, k, v = (x.astype(ml_dtypes.float8_e4m3fn) for x in arrays)
    scales = np.array([0.5, 1, 2, 4])
    scaled = reference((q.astype(np.float64) * scales[:, None]).astype(np.float16), k, v)
    expected = reference(q, k, v, q_scale=scales)
    np.testing.assert_array_equal([expected.out, expected.baseline], [scaled.out, scaled.baseline])


def test_rows_past_q_lens_must_be_cleared(arrays):
    expected = reference(*arrays, q_lens=np.array([40, 7]), q_offset=0)
    out, lse = perfect(reference(*arrays, q_offset=0), arrays[0])
    assert judge(expected, out, lse).problems == ("out is not 0 past q_lens", "lse is not -inf past q_lens")
    out[1, 7:], lse[1, :, 7:] = 0, -np.inf
    assert judge(expected, out, lse).passed
