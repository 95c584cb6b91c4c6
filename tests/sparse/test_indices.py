"""Lists of tokens. They have holes, repeats and wild entries, and every token that none names is NaN."""

import numpy as np
import pytest

import attnc
from attnc._kernel import uncompiled
from attnc.commands.verify.latent import dequantized
from attnc.commands.verify.latent_scenario import LatentScenario
from attnc.commands.verify.scenario import placed
from attnc.kernels.latent import FORMATS, FORMATS_OF_512

from ..support.backends import on_sm_80


def listed(q_lens=(2, 2), num_splits=2, **fields):
    scenario = LatentScenario(q_lens, [200, 90], **{"indices": "slots", "listed": 100} | fields)
    return scenario.arguments() | {"num_splits": num_splits}


@pytest.mark.sample(1, divided=True)
@pytest.mark.memcheck
@pytest.mark.parametrize("cache", ["bf16", "fp8_flashmla"])
def test_only_listed_tokens_count(backend, cache):
    arguments = listed(cache=cache)
    backend.check(arguments)
    lists = arguments["indices"]
    backend.check(
        arguments | {"index_lens": np.int32([[0, 37], [999, 64]]), "indices": lists.astype(np.int64)}
    )
    for nothing in (np.full_like(lists, -1), np.full_like(lists, 10**6), lists[..., :0]):
        out, lse = backend.check(arguments | {"indices": nothing})
        assert not out.any() and (lse == -np.inf).all()


@pytest.mark.sample(0, divided=True)
@pytest.mark.parametrize("cache", [*FORMATS, *FORMATS_OF_512])
def test_a_second_cache_with_sinks_and_lengths(backend, cache):
    backend.check(listed(cache=cache, extra_page_size=5, sinks=True, index_lens=True))


@pytest.mark.sample(0, divided=True)
@pytest.mark.parametrize("heads", [1, 24, 64, 128, 130])
def test_any_number_of_heads(backend, heads):
    backend.check(listed(heads=heads, num_splits=None))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["sm_90a", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("cache", ["fp8_token", "fp8_flashmla", *FORMATS_OF_512])
@pytest.mark.parametrize("second", [{}, {"extra_page_size": 5}], ids=["one cache", "two"])
def test_widened_halves_wrap_their_rings(backend, cache, second):
    backend.check(listed(cache=cache, heads=64, listed=330, num_splits=1, index_lens=True, **second))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["sm_90a", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize(("cache", "heads"), [("bf16", 64), ("fp8_flashmla", 16), ("fp8_flashmla", 64)])
@pytest.mark.parametrize("indices", ["slots", "positions"])
def test_rows_that_are_found_tiles_ahead(backend, cache, heads, indices):
    """With one token a sequence, they also leave L2 first."""
    backend.check(listed((1, 1), 1, cache=cache, heads=heads, indices=indices, listed=330, index_lens=True))


def test_hopper_scores_64_widened_keys_at_a_time():
    spec = attnc.MLADecode(heads=128, cache="fp8_flashmla", indices="slots")
    entries = uncompiled(spec, "sm_90a")._entries
    assert entries.inputs(entries.main)[2].key_rows == 64


@pytest.mark.sample(0, divided=True)
@pytest.mark.parametrize("indices", ["slots", "positions"])
def test_functions_see_the_keys_positions_in_a_ragged_prefill(backend, indices):
    options = {"mask": "window", "score": "alibi", "page_size": 48, "q_offset": 120, "index_lens": True}
    backend.check(listed((9, 3), indices=indices, ragged=True, **options))


@pytest.mark.slow
@on_sm_80
def test_on_sm_80(backend):
    backend.check(listed(cache="fp8_flashmla_v4", extra_page_size=2))


@pytest.mark.sample(0, divided=True)
@pytest.mark.parametrize(
    "fields",
    [
        {"depth": 320, "v_depth": 256},
        {"depth": 288, "v_depth": 256, "cache": "fp8_block64"},
        {"depth": 512, "cache": "fp8_native"},
        {"depth": 512, "v_depth": 448},
        {"cache": "fp8_flashmla_v4", "heads": 128},
        {"cache": "fp8_flashmla_v41_split", "page_size": 7},
        {"cache": "nvfp4_flashmla_v41_split", "page_size": 7},
        {"cache": "nvfp4_flashmla_v41", "heads": 128},
    ],
    ids=lambda fields: "-".join(map(str, fields.values())),
)
@pytest.mark.parametrize("indices", [None, "slots"])
def test_other_shapes(backend, fields, indices):
    backend.check(listed(**fields, indices=indices))


@pytest.mark.parametrize("cache", [name for name in FORMATS_OF_512 if name.startswith("fp8")])
def test_formats_of_512_round_trip(cache):
    random = np.random.default_rng(0)
    values = random.standard_normal((3, 5, 512)) * random.uniform(0.1, 9, (3, 5, 16)).repeat(32, -1)
    values[0, 0] = 0
    rows, scale = attnc.pack_mla_cache(values, cache)
    assert scale is None and rows.shape == (3, 5, 584 if cache.endswith("v4") else 528)
    assert rows.strides[0] % 16 == 0
    np.testing.assert_allclose(dequantized(rows, cache), values, 2**-4, abs(values).max() / 448 * 2**-9)
    torch = pytest.importorskip("torch")
    np.testing.assert_array_equal(attnc.pack_mla_cache(torch.from_numpy(values), cache)[0].numpy(), rows)


@pytest.mark.parametrize("cache", ["nvfp4_flashmla_v41", "nvfp4_flashmla_v41_split"])
def test_bytes_of_a_page_of_288(cache):
    token = np.tile([6, -0.5], 256) * np.repeat([1, 3], 256)
    values = np.float32([token, -2 * token])
    page, _ = attnc.pack_mla_cache(values, cache)
    codes, scales = [b"\x97" * 256, b"\x1f" * 256], [b"\x38" * 16 + b"\x44" * 16, b"\x40" * 16 + b"\x4c" * 16]
    parts = [*codes, *scales] if cache.endswith("split") else [codes[0], scales[0], codes[1], scales[1]]
    assert page.shape == (2, 288) and page.tobytes() == b"".join(parts)
    np.testing.assert_array_equal(dequantized(page, cache), values)
    torch = pytest.importorskip("torch")
    np.testing.assert_array_equal(attnc.pack_mla_cache(torch.from_numpy(values), cache)[0].numpy(), page)


def test_bytes_of_a_page_of_584():
    token = np.concatenate([np.repeat([448, -896, 225, 448, 448, 448, 448], 64), np.full(64, 6)])
    page, _ = attnc.pack_mla_cache(np.float32([token, 2 * token]), "fp8_flashmla_v4")
    latent = b"\x7e" * 64 + b"\xfe" * 64 + b"\x76" * 64 + b"\x7e" * 256
    scales = bytes([127, 128, 127, 127, 127, 127, 127, 0, 128, 129, 128, 128, 128, 128, 128, 0])
    assert page.tobytes() == latent + b"\xc0\x40" * 64 + latent + b"\x40\x41" * 64 + scales


@pytest.mark.parametrize(
    ("fields", "name", "change", "message"),
    [
        ({}, "indices", lambda lists: lists[:, :1], r"indices is i32\[2, 1, 100\]; .*i32\[2, 2, n\]"),
        ({}, "indices", lambda lists: lists.astype(np.float32), "indices is f32"),
        ({}, "index_lens", lambda _: np.zeros(3, np.int32), r"index_lens is i32\[3\]"),
        ({}, "extra_indices", lambda _: np.zeros((2, 2, 4), np.int32), "extra_indices was given"),
        ({}, "v_head_dim", lambda _: 100, "v_head_dim is 100"),
        ({"extra_page_size": 4}, "extra_indices", lambda _: None, "extra_indices is None"),
        ({"extra_page_size": 4}, "indices", lambda _: None, "give indices too"),
        ({"extra_page_size": 4}, "extra_kv_cache", lambda rows: rows[..., :512], "extra_kv_cache is bf16"),
        ({"depth": 320, "v_depth": 256}, "v_head_dim", lambda _: None, "with v_head_dim="),
        ({"cache": "fp8_flashmla_v41"}, "cache", lambda _: None, "name one with cache=: .*v41_split"),
        ({"cache": "fp8_flashmla_v4"}, "kv_cache", lambda rows: rows[:, ::2], "page must be contiguous"),
        ({"cache": "fp8_flashmla_v4"}, "cache", lambda _: "fp8_flashmla", "q is 512 deep"),
    ],
)
def test_bad_input(fields, name, change, message):
    arguments = placed(listed(**fields), np.asarray)
    with pytest.raises(attnc.Error, match=message):
        attnc.mla_decode(**arguments | {name: change(arguments.get(name))})
