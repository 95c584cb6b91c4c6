"""attnc.append writes each format's bytes to the slots that it is given, and nothing anywhere else."""

import ml_dtypes
import numpy as np
import pytest

import attnc
from attnc.kernels.formats import KV_FORMATS
from attnc.kernels.latent import FORMATS, FORMATS_OF_512
from attnc.runtime.arrays import numpy_dtype

from ..support.backends import assert_same_bits, on_sm_80

PAGES, PAGE_SIZE, HEADS = 3, 8, 3
SLOTS = np.array([17, -1, 0, 23, 5, -1, 6])
KEPT = SLOTS >= 0
SMALL = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}


def normal(*shape, dtype="bf16", seed=0):
    """Its sizes differ from block to block, so that a scale in the wrong place shows."""
    random = np.random.default_rng([seed, *shape])
    sizes = np.exp(2 * random.standard_normal((*shape[:-1], -(-shape[-1] // 16)))).repeat(16, -1)
    return (random.standard_normal(shape) * sizes[..., : shape[-1]]).astype(numpy_dtype(dtype))


def junk(*shape, dtype="u8"):
    kind = numpy_dtype(dtype)
    data = np.random.default_rng(shape).integers(1, 60, (*shape[:-1], shape[-1] * kind.itemsize), np.uint8)
    return data.view(kind)


def append(backend, *arrays, **options):
    """Run on the back end's copies, and bring what it wrote back to the NumPy arrays."""
    given = dict(enumerate(arrays)) | options
    placed = {name: backend.put(x) if isinstance(x, np.ndarray) else x for name, x in given.items()}
    keywords = {name: placed[name] for name in options} | backend.options
    with backend.surroundings():
        q = attnc.append(*(placed[number] for number in range(len(arrays))), **keywords)
    for name in given.keys() & {2, 3, "k_block_scale", "v_block_scale"}:
        if given[name] is not None:
            given[name][...] = backend.get(placed[name])
    return None if q is None else backend.get(q)


def written(cache, rows, slots=SLOTS):
    after = cache.copy()
    after[slots[slots >= 0] // cache.shape[1], slots[slots >= 0] % cache.shape[1]] = rows[slots >= 0]
    return after


def rounded(values, dtype):
    largest = float(ml_dtypes.finfo(SMALL[dtype]).max)
    return values.astype(np.float32).clip(-largest, largest).astype(SMALL[dtype])


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("dtype", "stored", "depth", "v_depth"),
    [("bf16", "bf16", 64, 64), ("f32", "f16", 72, 40), ("f16", "f16", 60, 7), ("e4m3", "e4m3", 32, 32)],
)
def test_tokens_go_to_their_slots_and_padding_nowhere(backend, dtype, stored, depth, v_depth):
    fused = normal(len(SLOTS), HEADS, depth + v_depth, dtype=dtype)
    fused[~KEPT] = np.nan
    new, whole = np.split(fused, [depth], -1), junk(PAGES, HEADS, PAGE_SIZE, depth + v_depth, dtype=stored)
    expected = written(whole.swapaxes(1, 2), fused.astype(whole.dtype))
    append(backend, *new, *np.split(whole.swapaxes(1, 2), [depth], -1), SLOTS)
    assert_same_bits(whole.swapaxes(1, 2), expected)


def check_fp8(backend, stored):
    """Every value that the type holds, each midpoint between two, and their neighbours."""
    held = np.unique(
        np.nan_to_num(
            np.arange(256, dtype=np.uint8).view(SMALL[stored]).astype(np.float32), posinf=0, neginf=0
        )
    )
    edges = np.concatenate([held, (held[1:] + held[:-1]) / 2, [-0.0, 1e9, -np.inf, np.inf, 1e-30]]).astype(
        np.float32
    )
    edges = np.concatenate([edges, np.nextafter(edges, np.float32(9)), np.nextafter(edges, np.float32(-9))])
    k = np.resize(edges, (len(SLOTS), HEADS, 128))[::-1].copy()
    k[KEPT] = np.resize(edges, k[KEPT].shape)
    v, scales = normal(*k.shape, dtype="f32"), np.array([0.3, 7.0, 1e-3], np.float32)
    v[0, 0, 5] = np.nan
    caches = [junk(PAGES, PAGE_SIZE, HEADS, 128).view(SMALL[stored]) for _ in "kv"]
    expected = [written(x, rounded(y, stored)) for x, y in zip(caches, (k, v / scales[:, None]))]
    append(backend, k, v, *caches, SLOTS.astype(np.int32), v_scale=scales)
    np.testing.assert_array_equal(np.float32(caches), np.float32(expected))
    append(backend, v, v, *caches, SLOTS, k_scale=0.3)
    np.testing.assert_array_equal(
        caches[0][2, 1, 1].astype(np.float32), rounded(v[0, 1] / np.float32(0.3), stored).astype(np.float32)
    )


@pytest.mark.sample(1)
@pytest.mark.parametrize("stored", ["e4m3", "e5m2"])
def test_fp8_rounds_to_nearest_and_saturates(backend, stored):
    check_fp8(backend, stored)


@pytest.mark.slow
@on_sm_80
def test_fp8_needs_no_instruction_for_it(backend):
    check_fp8(backend, "e4m3")


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", [name for name, form in KV_FORMATS.items() if form.block])
def test_nvfp4_gets_the_bytes_of_quantize(backend, name):
    old = [normal(PAGES, PAGE_SIZE, HEADS, 64, seed=seed) for seed in (1, 2)]
    new = [normal(len(SLOTS), HEADS, 64, seed=seed) for seed in (1, 2)]
    new[0][0, 0, :16], new[0][0, 1, :16], new[1][2, 2, 3], new[1][3, 0, :16] = 0, 1e-7, 1e5, np.nan
    scales = {"k_scale": 0.37, "v_scale": np.float32([0.5, 0.01, 3])}
    cache, expected = (attnc.quantize(name, k=k, v=v, **scales) for k, v in (old, map(written, old, new)))
    append(backend, *new, cache["k"], cache["v"], SLOTS, **{x: cache[x] for x in cache if x not in "kv"})
    for part in cache.keys() - {"cache", *scales}:
        assert_same_bits(cache[part], expected[part])


@pytest.mark.sample(1)
@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_latent_formats_get_the_bytes_of_pack_mla_cache(backend, name, is_split):
    tokens, options = normal(len(SLOTS), 576), {"k_scale": 0.3} if FORMATS[name].has_one_scale else {}
    tokens[0, :130], tokens[2, 7] = 0, np.inf
    rows, scales = attnc.pack_mla_cache(tokens, name, kv_scale=options.get("k_scale"))
    caches = [junk(PAGES, PAGE_SIZE, rows.shape[-1] * rows.itemsize).view(rows.dtype)]
    if FORMATS[name].has_scale_array:
        caches.append(
            options.setdefault("k_block_scale", junk(PAGES, PAGE_SIZE, scales.shape[-1], dtype="f32"))
        )
    expected = [written(cache, new) for cache, new in zip(caches, (rows, scales))]
    new = (tokens[:, :512], tokens[:, None, 512:]) if is_split else (tokens, None)
    append(backend, *new, caches[0], None, SLOTS, cache=None if is_split else name, **options)
    for got, wanted in zip(caches, expected):
        assert_same_bits(got, wanted)


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("name", "depth"), [*((name, 512) for name in FORMATS_OF_512), ("fp8_block128", 320), ("fp8_block32", 96)]
)
def test_other_latent_shapes(backend, name, depth):
    """Some formats are packed only by whole pages."""
    tokens, slots = normal(PAGES, PAGE_SIZE, depth), np.random.default_rng(0).permutation(PAGES * PAGE_SIZE)
    tokens[0, 0, :130], tokens[1, 2, 7] = 0, np.inf
    rows, scales = attnc.pack_mla_cache(tokens, name)
    cache, options = np.zeros_like(rows), {} if scales is None else {"k_block_scale": np.zeros_like(scales)}
    append(backend, tokens.reshape(-1, depth)[slots], None, cache, None, slots, cache=name, **options)
    for got, wanted in zip((cache, *options.values()), (rows, scales)):
        assert_same_bits(got, wanted)


def turned(x, angles, interleaved):
    """Rotate the leading columns of [..., heads, depth], as complex numbers."""
    half, x = angles.shape[-1], x.astype(np.float64)
    real, imaginary = (
        (slice(0, 2 * half, 2), slice(1, 2 * half, 2))
        if interleaved
        else (slice(half), slice(half, 2 * half))
    )
    product = (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * angles[..., None, :])
    x[..., real], x[..., imaginary] = product.real, product.imag
    return x


def assert_rounds_to(got, exact):
    np.testing.assert_allclose(got.astype(np.float64), exact, rtol=2**-8, atol=1e-4)


@pytest.mark.sample(1)
@pytest.mark.parametrize(("interleaved", "half"), [(False, 32), (True, 32), (False, 10), (True, 3)])
def test_keys_and_queries_rotate_by_their_positions(backend, interleaved, half):
    q, k, v = (normal(len(SLOTS), heads, 64, seed=seed) for seed, heads in enumerate((6, HEADS, HEADS)))
    angles, positions = np.random.default_rng(0).uniform(0, 6, (40, half)), np.array([3, 0, 39, 0, 7, 1, 20])
    caches = [junk(PAGES, PAGE_SIZE, HEADS, 64, dtype="bf16") for _ in "kv"]
    keys = written(caches[0].astype(np.float64), turned(k, angles[positions], interleaved))
    values, (cos, sin) = written(caches[1], v), np.float32([np.cos(angles), np.sin(angles)])
    rotation = {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": interleaved}
    rotated = append(backend, k, v, *caches, SLOTS, q=q, positions=positions, **rotation)
    assert_rounds_to(rotated, turned(q, angles[positions], interleaved))
    assert_rounds_to(caches[0], keys)
    assert_same_bits(caches[1], values)


@pytest.mark.sample(0)
@pytest.mark.parametrize("depth", [576, 192])
def test_latent_tokens_follow_their_sequences_and_rotate_their_last_columns(backend, depth):
    q, tokens, cache = normal(2, 3, 2, depth), normal(2, 3, 576), junk(PAGES, PAGE_SIZE, 576, dtype="bf16")
    lengths, table = np.array([7, 2]), np.array([[2, 0], [1, -1]])
    angles = np.random.default_rng(0).uniform(0, 6, (10, 32))
    own, wanted, exact = (
        angles[lengths[:, None] + np.arange(3)],
        q.astype(np.float64),
        tokens.astype(np.float64),
    )
    wanted[..., -64:] = turned(q[..., -64:], own, False)
    exact[..., 512:] = turned(tokens[:, :, None, 512:], own, False)[:, :, 0]
    expected = written(cache.astype(np.float64), exact.reshape(6, -1), np.array([23, 0, 1, 10, 11, 12]))
    cos, sin = np.float32([np.cos(angles), np.sin(angles)])
    options = {"cache_lens": lengths, "page_table": table, "rotary_cos": cos, "rotary_sin": sin, "q": q}
    assert_rounds_to(append(backend, tokens, None, cache, None, **options), wanted)
    assert_rounds_to(cache, expected)


def test_slots_outside_the_cache_write_nothing_on_a_device(backend, monkeypatch):
    monkeypatch.setattr("attnc._append._inspect", None)  # as on a GPU
    k, v = (normal(len(SLOTS), HEADS, 64, seed=seed) for seed in (1, 2))
    caches = [junk(PAGES, PAGE_SIZE, HEADS, 64, dtype="bf16") for _ in "kv"]
    expected = [written(cache, new, np.array([-1] * 6 + [3])) for cache, new in zip(caches, (k, v))]
    append(backend, k, v, *caches, np.array([24, 2**31 - 1, -(2**31), -2, -1, 1000, 3]))
    append(backend, k[:0], v[:0], *caches, SLOTS[:0])
    append(backend, k, v, caches[0][:0], caches[1][:0], SLOTS)
    for got, wanted in zip(caches, expected):
        assert_same_bits(got, wanted)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"slots": None}, "slots is None"),
        ({"slots": [0, 1, 2, 3, 4, 5, 24]}, "slots makes 24 the slot of token 6; the cache has 24"),
        ({"slots": [0, 1, 2, -1, -1, 5, 1]}, "1 the slot of token 6; an earlier token has it too"),
        ({"slots": [0, 1]}, r"slots is i64\[2\]; this kernel takes i32\[7\]"),
        ({"cache_lens": [1]}, "cache_lens was given, but slots"),
        ({"v": None}, "v is None"),
        ({"v": normal(6, HEADS, 64)}, r"v is bf16\[6, 3, 64\]"),
        ({"k": normal(7, HEADS, 32)}, r"k_cache is bf16\[3, 8, 3, 64\]; this kernel takes"),
        ({"k": normal(7, HEADS, 64, dtype="f64")}, "k is f64.*convert it"),
        ({"k_scale": 2.0}, "k_scale was given, but nothing is divided by it"),
        ({"cache": "int4"}, "name one of these formats"),
        ({"cache": "nvfp4"}, r"takes u8\[3, 8, 3, 32\]|takes u8\[pages"),
        ({"k_cache": junk(PAGES, PAGE_SIZE, HEADS, 64)}, "name its format with cache="),
        (
            {"k_cache": junk(PAGES, PAGE_SIZE, HEADS, 64, dtype="bf16")[::-1]},
            "k_cache cannot be written where",
        ),
        ({"q": normal(7, 2, 64)}, "rotating needs both"),
        ({"rotary_cos": normal(4, 8), "rotary_sin": normal(4, 8)}, "give positions"),
        ({"rotary_cos": normal(4, 40), "rotary_sin": normal(4, 40), "positions": SLOTS}, "1 to 32 columns"),
        ({"v_cache": None}, "no format's shape"),
    ],
)
def test_a_refused_call_leaves_the_cache_alone(change, message):
    caches = {f"{side}_cache": junk(PAGES, PAGE_SIZE, HEADS, 64, dtype="bf16") for side in "kv"}
    arguments = {"k": normal(7, HEADS, 64), "v": normal(7, HEADS, 64), "slots": SLOTS, **caches} | change
    with pytest.raises(attnc.Error, match=message):
        attnc.append(**arguments)
    for cache in caches.values():
        assert_same_bits(cache, junk(*cache.shape, dtype="bf16"))
