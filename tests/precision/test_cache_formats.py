"""e5m2 and 4-bit caches. Block scales differ in every block, token and head, and stale ones are NaN."""

import numpy as np
import pytest

import attnc
from attnc.commands.verify.formats import E2M1
from attnc.kernels.formats import KV_FORMATS
from attnc.runtime.arrays import numpy_dtype

from ..support.backends import assert_same_bits, on_sm_80
from ..support.inputs import sequences

E4M3 = numpy_dtype("e4m3")


def decode(kv_lens, kv_format="nvfp4_trtllm", **fields):
    shapes = {"heads": 4, "kv_heads": 2, "depth": 128, "page_size": 16, "fp8_scales": "head"}
    return sequences([1] * len(kv_lens), kv_lens, **shapes | fields, kv_format=kv_format)


@pytest.mark.either_target
def test_lengths_inside_a_group_of_interleaved_tokens(backend):
    backend.check(decode([129, 2, 0, 19]))


@pytest.mark.memcheck
@pytest.mark.sample(0, divided=True)
@pytest.mark.parametrize("kv_format", KV_FORMATS)
def test_format_with_splits(backend, kv_format):
    backend.check(decode([300, 17], kv_format, sinks=True, fp8_scales="sequence") | {"num_splits": 2})


@pytest.mark.sample(0, divided=True)
@pytest.mark.parametrize(
    "fields",
    [
        {"kv_format": "nvfp4", "depth": 96, "ragged": True},  # scales that fill no whole words
        {"kv_format": "nvfp4", "depth": 64, "dtype": "f16", "page_size": 5, "score": "softcap"},
        {"kv_format": "nvfp4_vllm", "depth": 256, "page_size": 48},
        {"kv_format": "nvfp4_trtllm", "depth": 512, "page_size": 4},
        {"kv_format": "nvfp4", "depth": 192, "v_depth": 128, "dtype": "e4m3"},
        {"kv_format": "nvfp4", "program": "cosine"},
        {"kv_format": "e5m2", "depth": 80, "dtype": "f16"},
    ],
    ids=lambda fields: "-".join(map(str, fields.values())),
)
def test_prefill(backend, fields):
    backend.check(sequences([140, 20], [270, 130], mask="causal", fp8_scales="head", **fields))


@on_sm_80
@pytest.mark.sample(0)
@pytest.mark.parametrize("kv_format", ["nvfp4_vllm", "e5m2"])
def test_without_tma(backend, kv_format):
    backend.check(decode([70, 3], kv_format))


@pytest.mark.either_target
def test_every_code_under_every_scale_is_exact(backend):
    """With one key the weight is 1, so the output is V. Scales run from zero through subnormals to 448."""
    arguments = decode([1] * 8) | {"v_scale": 1.0}
    pages = arguments["page_table"][:, 0]
    scales = np.arange(128, dtype=np.uint8).reshape(8, 2, 8)
    scales[-1, -1, -1] = 0xFE  # -448, in the place of NaN
    codes = np.random.default_rng(0).permuted(np.tile(np.arange(16, dtype=np.uint8), (8, 2, 8, 1)), axis=-1)
    arguments["v"][pages, 0] = (codes[..., ::2] | codes[..., 1::2] << 4).reshape(8, 2, 64)
    for block in range(8):
        arguments["v_block_scale"].view(np.uint8)[pages, block // 2, :, block % 2 * 4] = scales[..., block]
    out, _ = backend.run(arguments)
    right = np.array(E2M1)[codes] * scales.view(E4M3).astype(float)[..., None]
    np.testing.assert_array_equal(out[:, 0, ::2].astype(float), right.reshape(8, 2, 128))


@pytest.mark.sample(1)
@pytest.mark.parametrize("offset", [1, 4])
@pytest.mark.either_target
def test_scales_are_read_in_place_or_copied(backend, offset):
    arguments = decode([40])
    out, _ = backend.run(arguments)
    for name in ("k_block_scale", "v_block_scale"):
        wider = np.full((*arguments[name].shape[:-1], 16), 0xFF, np.uint8)
        wider[..., offset : offset + 8] = arguments[name].view(np.uint8)
        arguments[name] = wider[..., offset : offset + 8]
    assert_same_bits(out, backend.run(arguments)[0])


def by_tokens(pages):
    """Rewrite vLLM's pages, which go by heads, to go by tokens."""
    count, tokens, heads, width = pages.shape
    parts = np.split(pages.swapaxes(1, 2).reshape(count, -1), [tokens * heads * 64], -1)
    moved = (part.reshape(count, heads, tokens, -1).swapaxes(1, 2).reshape(count, -1) for part in parts)
    return np.concatenate(list(moved), -1).reshape(count, tokens, heads, width)


@pytest.mark.slow
def test_vllms_pages_hold_what_the_separate_arrays_do(backend):
    out, _ = backend.run(decode([70, 9]))
    arguments = decode([70, 9], "nvfp4_vllm")
    both = np.concatenate([arguments[name].swapaxes(1, 2) for name in "kv"], 1)  # [pages, 2 heads, page, 72]
    k, v = both[:, :2].swapaxes(1, 2), both[:, 2:].swapaxes(1, 2)
    assert_same_bits(out, backend.run(arguments | {"k": k, "v": v})[0])
    assert_same_bits(out, backend.run(arguments | {"k": by_tokens(k), "v": by_tokens(v)})[0])


def misaligned(array):
    return np.zeros(array.size + 4, np.uint8)[4:].reshape(array.shape)


@pytest.mark.parametrize(
    ("kv_format", "change", "words"),
    [
        ("nvfp4_trtllm", {"cache": None}, "name a 4-bit cache's format"),
        ("nvfp4_trtllm", {"cache": "fp4"}, "name one of these formats: e4m3, e5m2, nvfp4,"),
        ("nvfp4_trtllm", {"k_block_scale": None}, r"k_block_scale is None.*give e4m3\[5, 16, 2, 8\]"),
        ("nvfp4_trtllm", {"v_block_scale": lambda x: x[..., :4]}, r"takes e4m3\[5, 16, 2, 8\], the 'nvfp4_t"),
        ("nvfp4_trtllm", {"k_block_scale": lambda x: x.astype(np.float32)}, r"takes e4m3\[5, 16, 2, 8\]"),
        ("nvfp4_trtllm", {"k_scale": np.ones(3, np.float32)}, r"takes f32\[2\], or one number"),
        ("nvfp4_trtllm", {"k_scale": np.ones((2, 2), np.float32)}, r"takes f32\[1, 2\], or one number"),
        (
            "nvfp4_trtllm",
            {"cache": "nvfp4_vllm"},
            r"k is u8\[5, 16, 2, 64\]; .* takes u8\[pages, 16, 2, 72\]",
        ),
        ("nvfp4_trtllm", {"k": lambda x: x[:, :6]}, "page_size is 6, .* pages of a multiple of 4 tokens"),
        ("nvfp4_trtllm", {"q": lambda x: x.astype(np.float32)}, "convert q to bf16 or f16"),
        ("nvfp4_trtllm", {"fp8_mma": True}, "make q, k and v e4m3"),
        ("e4m3", {"cache": "nvfp4"}, r"is e4m3, and the 'nvfp4' format takes u8\[..., 64\]"),
        ("e4m3", {"k_block_scale": np.ones(2)}, "k_block_scale was given, but this kernel takes none"),
        ("nvfp4_vllm", {"k_block_scale": np.ones(2)}, "holds its own; drop it"),
        ("nvfp4_vllm", {"k": lambda x: np.tile(x, 2)[..., :72]}, "each page must be contiguous"),
        ("nvfp4_vllm", {"v": misaligned}, "its address must be a multiple of 16 bytes"),
    ],
)
def test_refusal(kv_format, change, words):
    arguments = decode([40], kv_format)
    arguments |= {name: new(arguments[name]) if callable(new) else new for name, new in change.items()}
    with pytest.raises(attnc.Error, match=words):
        attnc.attention(**arguments)


@pytest.mark.sample(0, divided=True)
@pytest.mark.parametrize("block_size", [(1, 64), (1, 3)])
@pytest.mark.parametrize(
    "fields", [{}, {"kv_format": "nvfp4"}, {"kv_format": "e4m3", "dtype": "e4m3", "fp8_mma": True}]
)
def test_listed_keys(backend, fields, block_size):
    backend.check(decode([300, 70], **fields, block_size=block_size))


def test_the_operators_output_has_the_formats_depth():
    torch, operators = pytest.importorskip("torch"), pytest.importorskip("attnc.torch")
    k = torch.empty(3, 16, 2, 72, dtype=torch.uint8, device="meta")
    q, pages = (
        torch.empty(1, 1, 4, 128, dtype=torch.float16, device="meta"),
        k.new_empty(1, 3, dtype=torch.int32),
    )
    assert operators.attention(q, k, k, cache="nvfp4_vllm", page_table=pages).shape == q.shape
