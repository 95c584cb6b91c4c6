"""`attnc.quantize`, against readers that share no code with it."""

import ml_dtypes
import numpy as np
import pytest

import attnc
from attnc.commands.verify.formats import block_scaled
from attnc.kernels.formats import KV_FORMATS

VALUES = np.random.default_rng(0).standard_normal((3, 8, 2, 64), np.float32)


def read_back(name, written):
    stored = written[name]
    if KV_FORMATS[written["cache"]].block:
        stored = block_scaled(name, stored, written.get(f"{name}_block_scale"), written["cache"])
    return stored.astype(float) * np.asarray(written[f"{name}_scale"])[..., None]


@pytest.mark.parametrize("scale", [None, 0.37, np.float32([0.02, 0.3])])
@pytest.mark.parametrize("cache", KV_FORMATS)
def test_round_trip(cache, scale):
    written = attnc.quantize(cache, k=VALUES, v=-VALUES, k_scale=scale, v_scale=scale)
    error = {"e4m3": 0.03, "e5m2": 0.06}.get(cache, 0.11)
    for name, right in (("k", VALUES), ("v", -VALUES)):
        assert np.linalg.norm(read_back(name, written) - right) < error * np.linalg.norm(right)


def test_e2m1_rounds_to_the_nearest_and_ties_to_even():
    values = np.full((97, 1, 32), 6, np.float32)
    values[:, 0, 1] = np.arange(-48, 49) / 8
    written = attnc.quantize("nvfp4", k=values, k_scale=1.0)
    np.testing.assert_array_equal(
        read_back("k", written), values.astype(ml_dtypes.float4_e2m1fn).astype(float)
    )
    assert (written["k"][:, 0, 0] & 15 == 7).all()  # the even column is in the low half


def test_zeros_nan_and_values_past_the_range():
    values = np.float32([0, 1e-9, 1e9, np.inf, np.nan]).repeat(32).reshape(5, 1, 32)
    found = read_back("k", attnc.quantize("nvfp4", k=values, k_scale=1.0))
    np.testing.assert_array_equal(found[:, 0, 0], [0, 0, 6 * 448, 6 * 448, np.nan])
    assert attnc.quantize("nvfp4", k=values)["k_scale"] == pytest.approx(1e9 / 6 / 448)


@pytest.mark.parametrize("cache", KV_FORMATS)
def test_pytorch_writes_the_same_bytes(cache):
    torch = pytest.importorskip("torch")
    tensors = attnc.quantize(cache, **dict.fromkeys("qkv", torch.from_numpy(VALUES)))
    for name, array in attnc.quantize(cache, **dict.fromkeys("qkv", VALUES)).items():
        if np.ndim(array):
            np.testing.assert_array_equal(tensors[name].view(torch.uint8).numpy(), array.view(np.uint8))


@pytest.mark.parametrize("cache", KV_FORMATS)
def test_no_pages(cache):
    assert attnc.quantize(cache, v=VALUES[:0])["v"].shape == (0, 8, 2, KV_FORMATS[cache].width(64))


def test_mla_formats():
    tokens = VALUES.reshape(-1)[: 4 * 576].reshape(1, 4, 576)
    assert attnc.quantize("fp8_flashmla", kv_cache=tokens).keys() == {"cache", "kv_cache"}
    written = attnc.quantize("fp8_native", q=tokens, kv_cache=tokens)
    assert (
        written["q"].tobytes() == written["kv_cache"].tobytes() and written["q_scale"] == written["kv_scale"]
    )


@pytest.mark.parametrize(
    ("cache", "arguments", "words"),
    [
        ("nvfp4", {"k": VALUES[..., :48]}, "a depth that is a multiple of 32"),
        ("nvfp4_trtllm", {"v": VALUES[:, :6]}, "pages, a multiple of 4 tokens, heads"),
        ("nvfp4_vllm_linear", {"k": VALUES[0]}, "pages, page_size, heads"),
        ("e4m3", {"k": VALUES.astype(np.int32)}, "give floats"),
        ("e4m3", {"k": [1.0]}, "k is a list"),
        ("e4m3", {"k": VALUES, "k_scale": np.float32([1, 0])}, "k_scale is 0.0, which FP32 cannot divide by"),
        ("e4m3", {"k": VALUES, "k_scale": np.ones(5, np.float32)}, r"of shape \[2\], or of shape \[3, 2\]"),
        ("e4m3", {"v_scale": 1.0}, "v_scale was given without v"),
        ("fp8", {"kv_cache": VALUES, "k": VALUES}, "a call of its own"),
        ("fp8", {"kv_cache": VALUES, "q": VALUES}, "takes it in bf16"),
    ],
)
def test_refusal(cache, arguments, words):
    with pytest.raises(attnc.Error, match=words):
        attnc.quantize(cache, **arguments)
