"""Traced functions mean what they mean in NumPy and PyTorch."""

import copy
import math

import numpy as np
import pytest

import attnc
from attnc import lang
from attnc.compiler import graph

from .traced import KV, KV_LEN, Q_OFFSET, B, H, Q, evaluate, ops, traced, value_of, visible

INTEGER = [
    lambda b, h, q, k: (q - 2 * k) // 3 + (k - q) % 4 - b,
    lambda b, h, q, k: (17 - k) // -(h + 1) + 7 % (k + 1),
    lambda b, h, q, k: (q & k) | (h ^ 5) | ~b,
    lambda b, h, q, k: (1 << k) + (-q >> h),
    lambda b, h, q, k: abs(k - q) ** 3 + q**0,
    lambda b, h, q, k: np.where(q > k, np.minimum(q, 6), np.maximum(k, 7)),
    lambda b, h, q, k: np.clip(k - q, -2, None) + np.clip(k, 1, 3) + np.sign(k - q),
    lambda b, h, q, k: np.fmod(k - q, 3) + np.floor(k) + np.int32(3) * q,
    lambda b, h, q, k: ((k - q) / 2).astype(np.int32),
    lambda b, h, q, k: (q > k) * 3 + (k == 2),
    lambda b, h, q, k: copy.copy(q) + copy.deepcopy([k])[0] + h.copy() + sum(divmod(20, k + 1)),
]
BOOLEAN = [
    lambda b, h, q, k: ~((q >= k) & (k != 2)) | (b == h),
    lambda b, h, q, k: (q > k) * (k > 1) + (k == 8),
    lambda b, h, q, k: np.logical_xor(np.logical_and(k, b), np.logical_not(h)),
    lambda b, h, q, k: np.int64(5) < k,
    lambda b, h, q, k: np.isin(h, [0, 2]) ^ np.isin(k, range(3), invert=True) ^ np.isin(q, np.array([4, 7])),
    lambda b, h, q, k: (True & (q > k)) | False,
    lambda b, h, q, k: np.isinf(np.where(k > q, -math.inf, 0.0)),
]
UFUNCS = "exp exp2 expm1 log log2 log10 log1p sqrt tanh sin cos tan sinh cosh floor ceil rint trunc square"
FLOAT = [
    lambda b, h, q, k: q / (k + 1) - 0.5 * h,
    lambda b, h, q, k: 2 ** (-(h + 1.0)) + 1.5**k + (k + 1.0) ** -2 + k**0.5 + k**1.7,
    lambda b, h, q, k: (k - 4.5) // 2 + (k - 4.5) % 2,
    lambda b, h, q, k: np.logaddexp(q, k / 2) + np.hypot(q, k),
    lambda b, h, q, k: 1e6 * (np.log1p(k * 1e-6) + np.expm1(k * 1e-6)),
    *(lambda b, h, q, k, name=name: getattr(np, name)(k / 7 + 0.1) for name in UFUNCS.split()),
]


@pytest.mark.parametrize(
    ("function", "dtype"),
    [(f, dtype) for fs, dtype in ((INTEGER, np.int32), (BOOLEAN, bool), (FLOAT, np.float32)) for f in fs],
)
def test_numpy_expressions(function, dtype):
    actual = value_of(function)
    assert actual.dtype == dtype
    np.testing.assert_allclose(actual, function(B, H, Q, KV), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "source",
    [
        "torch.where(q >= k, torch.tanh(k / 3), -1.0)",
        "(k - q).abs().clamp(min=1, max=3).float().log2() + torch.clamp_min(k, 4)",
        "torch.sigmoid(k - 4.0) + F.relu(k - 4.0) + F.silu(k - 4.0) + F.softplus(k - 4.0)",
        "torch.erf(k / 4 - 1) + F.gelu(k - 4.0) + F.gelu(k - 4.0, approximate='tanh')",
        "F.logsigmoid(k - 4.0) + torch.special.expit(k / 2)",
        "torch.div(k - q, 2, rounding_mode='trunc') + 10 * torch.div(k - q, 2, rounding_mode='floor')",
        "(k / 2).to(torch.int64) + (q > k).to(k.dtype) + k.to(device=k.device).type_as(q / 2)",
        "(k * 1.0).masked_fill(k > q, -3.0) + k.where(k > 3, 1) + torch.rsqrt(k + 1)",
        "(b.new_ones((), dtype=torch.bool) & (q > k)) * 1 + torch.full_like(k, 2) + torch.zeros_like(k)",
        "torch.exp2(-((h + 1) * 8.0 / 3)) * torch.maximum(q, k) + torch.add(q, k, alpha=2)",
        "ids[b, k] + ids[b][q] + ids[1][k] + ids[0, k] + ids[b, k - 9]",
        "one - k + (k - one) * one / (k + one) + one ** (k / 4) + (one > k)",
        "20 // (one + k) + one % (k + 1)",
        "torch.where(k > 3, one, torch.tensor(0.5)) + (two << h) + (two & k) + (two // (h + 1))",
    ],
)
def test_torch_expressions(source):
    torch = pytest.importorskip("torch")
    ids, one, two = torch.arange(18).reshape(2, 9) ** 2, torch.tensor(1.5), torch.tensor(2)
    names = {"torch": torch, "F": torch.nn.functional, "ids": ids, "one": one, "two": two}
    eager = eval(f"lambda b, h, q, k: {source.replace('[b][q]', '[b, q]')}", names)
    expected = eager(*(torch.tensor(axis) for axis in (B, H, Q, KV)))
    actual = value_of(eval(f"lambda b, h, q, k: {source}", names))
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def test_flex_attention_combinators():
    flex = pytest.importorskip("torch.nn.attention.flex_attention")
    near = flex.or_masks(lambda b, h, q, k: q - k < 2, lambda b, h, q, k: k == 0)
    mask = flex.and_masks(lambda b, h, q, k: q >= k, near, flex.noop_mask)
    np.testing.assert_array_equal(visible(mask), (Q >= KV) & ((Q - KV < 2) | (KV == 0)))


def test_a_table_with_no_axes_is_a_number():
    three = attnc.table(np.array(3))

    def mask(b, h, q, k):
        return (three == 3) & (three + 1 < k) & (np.square(three) != q)

    np.testing.assert_array_equal(visible(mask), KV > 4)
    np.testing.assert_array_equal(mask(B, H, Q, KV), KV > 4)


def test_large_integers_widen():
    actual = value_of(lambda b, h, q, k: k * 2**40)
    np.testing.assert_array_equal(actual, KV.astype(np.int64) << 40)


def test_functions_read_offsets_and_lengths():
    actual = value_of(lambda b, h, q, k: q - lang.q_offset() + 100 * lang.kv_len())
    np.testing.assert_array_equal(actual, Q - Q_OFFSET + 100 * KV_LEN)


@pytest.mark.parametrize("function", INTEGER + BOOLEAN + FLOAT)
def test_arguments_of_an_op_have_one_type(function):
    for node in graph.in_order(*traced(score=lambda s, *position: s + function(*position)).outputs):
        if node.op in graph.NUMERIC_OPS | graph.FLOAT_OPS | graph.BIT_OPS | graph.SHIFT_OPS:
            assert {arg.dtype for arg in node.args} == {node.dtype}
        if node.op in graph.COMPARISONS or node.op == "where":
            assert node.args[-1].dtype == node.args[-2].dtype


def test_no_mask_leaves_no_where():
    assert ops(traced()) == ["operand", "operand", "contract", "scale", "mul", "softmax", "operand", "mix"]
    assert "where" not in ops(traced(mask=lambda b, h, q, k: True))


def test_score_that_ignores_its_input_still_covers_every_pair():
    softmax = traced(score=lambda s, b, h, q, k: 0).outputs[0].args[0]
    assert (softmax.args[0].shape, softmax.args[0].dtype) == ((graph.QUERIES, graph.KEYS), "f32")


def test_fp8_cache_is_scaled_by_kv_head():
    nodes = list(graph.in_order(*traced(kv_dtype="e4m3").outputs))
    scaled = {n.args[0].op: n.args[1] for n in nodes if n.op == "mul" and n.args[1].op == "lookup"}
    assert {op: node.attrs["array"] for op, node in scaled.items()} == {
        "contract": "k_scale",
        "mix": "v_scale",
    }
    assert {tuple(index.op for index in node.args) for node in scaled.values()} == {("batch", "kv_head")}


def test_operands_are_sliced_by_column():
    def latent(q, k, v, at):
        return lang.softmax(q[:, :32] @ k[:, :32].T + q[:, 32:] @ k[:, 16:][:, -32:].T) @ k[:, :32]

    result = traced(latent)
    columns = [(n.attrs["start"], n.shape[1]) for n in graph.in_order(*result.outputs) if n.op == "slice"]
    assert columns == [(0, 32), (0, 32), (32, 32), (32, 32), (0, 32)]
    assert (result.operands, result.outputs[0].shape) == ({"q", "k"}, (graph.QUERIES, 32))


def test_tables_are_compiled_in_by_type_and_rank_only():
    def text(ids):
        return graph.fingerprint(*traced(mask=attnc.masks.document(ids)).outputs)

    assert text(np.zeros(4, np.int32)) == text(np.arange(99, dtype=np.int32)) != text(np.zeros(4, np.int64))


def test_one_array_is_one_table_and_unread_ones_are_dropped():
    ids, unread = attnc.table(np.arange(9) // 3), attnc.table(np.arange(9))

    def mask(b, h, q, k):
        _ = unread[k]
        return ids[q] == ids[k]

    result = traced(mask=mask)
    assert len(result.sources) == 1
    np.testing.assert_array_equal(evaluate(result, result.mask), mask(B, H, Q, KV))


def test_nodes_record_the_authors_line():
    def mask(b, h, q, k):
        return np.abs(q - k) < 3

    assert traced(mask=mask).mask.args[0].line == (__file__, mask.__code__.co_firstlineno + 1)
