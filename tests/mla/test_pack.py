"""`pack_mla_cache` writes the bytes that docs/mla.md gives, which the reference reads on its own."""

import ml_dtypes
import numpy as np
import pytest

import attnc
from attnc.commands.verify.latent import dequantized
from attnc.kernels.latent import FORMATS

E4M3, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16
LAYOUTS = {
    "bf16": (BF16, 576, None),
    "f16": (np.float16, 576, None),
    "fp8": (E4M3, 576, ()),
    "fp8_native": (E4M3, 576, ()),
    "fp8_block32": (E4M3, 576, (3, 5, 18)),
    "fp8_block64": (E4M3, 576, (3, 5, 9)),
    "fp8_block128": (E4M3, 576, (3, 5, 5)),
    "fp8_token": (np.uint8, 640, (3, 5, 1)),
    "fp8_flashmla": (np.uint8, 656, None),
}


def tokens():
    random = np.random.default_rng(0)
    values = random.standard_normal((3, 5, 576)) * random.uniform(0.1, 9, (3, 5, 18)).repeat(32, -1)
    values[0, 0] = 0
    return values.astype(BF16)


@pytest.mark.parametrize("cache", FORMATS)
def test_round_trip(cache):
    values, (dtype, width, scales) = tokens(), LAYOUTS[cache]
    kv_cache, kv_scale = attnc.pack_mla_cache(values, cache)
    assert (kv_cache.dtype, kv_cache.shape) == (dtype, (3, 5, width))
    assert (None if kv_scale is None else kv_scale.shape) == scales
    # Half of e4m3's last place, and half of its smallest step under the largest scale.
    step = float(abs(values).max()) / 448 * 2**-10
    np.testing.assert_allclose(dequantized(kv_cache, cache, kv_scale), values.astype(float), 2**-4, step)


def test_bytes_of_mixed_rows():
    values = np.concatenate([np.repeat([448, -896, 224, 1344], 128), np.full(64, 6)]).astype(BF16)
    row, _ = attnc.pack_mla_cache(values, "fp8_flashmla")
    latent = b"\x7e" * 128 + b"\xfe" * 128 + b"\x7e" * 256
    assert row.tobytes() == latent + np.array([1, 2, 0.5, 3], "<f4").tobytes() + b"\xc0\x40" * 64
    row, scale = attnc.pack_mla_cache(values, "fp8_token")
    assert scale.tolist() == [3] and row.tobytes()[384:] == b"\x7e" * 128 + b"\x00\x40" * 64


@pytest.mark.parametrize("cache", FORMATS)
def test_pytorch_writes_the_same_bytes(cache):
    torch = pytest.importorskip("torch")
    values = tokens()
    tensors = attnc.pack_mla_cache(torch.from_numpy(values.astype(np.float32)).bfloat16(), cache)
    for tensor, array in zip(tensors, attnc.pack_mla_cache(values, cache)):
        written = None if tensor is None else tensor.reshape(-1).view(torch.uint8).numpy().tobytes()
        assert written == (None if array is None else array.tobytes())


def test_given_scale_is_kept_and_values_saturate():
    kv_cache, kv_scale = attnc.pack_mla_cache(np.full((2, 576), -1000, BF16), "fp8", kv_scale=0.3)
    assert kv_scale == 0.3 and (kv_cache.astype(float) == -448).all()


def test_unused_slots_do_not_spoil_the_scale():
    values = tokens()
    _, clean = attnc.pack_mla_cache(values, "fp8")
    values[0, 0, :2] = np.nan, np.inf
    assert attnc.pack_mla_cache(values, "fp8")[1] == clean


@pytest.mark.parametrize("cache", FORMATS)
def test_no_tokens(cache):
    assert attnc.pack_mla_cache(np.zeros((0, 576), BF16), cache)[0].shape == (0, LAYOUTS[cache][1])


@pytest.mark.parametrize(
    ("values", "cache", "kv_scale", "message"),
    [
        ([0.0] * 576, "fp8", None, "values is a list"),
        (np.zeros(512, BF16), "fp8_token", None, r"values is bf16\[512\].*576"),
        (np.zeros(576, np.int32), "fp8", None, "values is i32"),
        (np.zeros(576, BF16), "int4", None, "cache is 'int4'.*fp8_flashmla"),
        (np.zeros(576, BF16), "fp8_token", 1.0, "kv_scale was given"),
        (np.zeros(576, BF16), "fp8", 0.0, "kv_scale is 0.0"),
        (np.zeros(576, BF16), "fp8", 1e-50, "kv_scale is 1e-50, which FP32"),
        (np.zeros(576, BF16), "fp8", -1e39, r"kv_scale is -1e\+39, which FP32"),
        (np.zeros(576, BF16), "fp8", 10**400, "kv_scale is an integer of 1329 bits"),
        (np.zeros(576, BF16), "fp8", np.float16(0), "kv_scale is 0.0"),
        (np.zeros(576, BF16), "fp8", np.zeros(1, np.float32), "kv_scale is 0.0"),
        (np.zeros(576, BF16), "fp8", np.array(np.nan), "kv_scale is nan"),
        (np.zeros(576, BF16), "fp8", np.array([np.inf]), "kv_scale is inf"),
        (np.zeros(576, BF16), "fp8", np.ones(3), r"kv_scale is .*\[3\]"),
    ],
)
def test_bad_input(values, cache, kv_scale, message):
    with pytest.raises(attnc.Error, match=message):
        attnc.pack_mla_cache(values, cache, kv_scale=kv_scale)
