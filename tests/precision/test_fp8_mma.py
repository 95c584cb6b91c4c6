"""Both products in FP8, and e4m3 outputs. No scale is a power of two."""

import re

import numpy as np
import pytest

import attnc
from attnc.commands.explain import loops, sass
from attnc.commands.verify.scenario import expected_for

from ..support.backends import assert_right, on_sm_80
from ..support.inputs import sequences

FP8 = {"dtype": "e4m3", "fp8_mma": True, "fp8_scales": "sequence"}
SHAPES = {"heads": 4, "kv_heads": 2, "depth": 128, "mask": "causal"}


def decode(kv_len, change=None):
    """One unsplit query. `change` edits q, k and v as floats."""
    arguments = sequences([1], [kv_len], **SHAPES, dtype="f32")
    floats = {name: arguments[name] for name in "qkv"}
    if change:
        change(**floats)
    return arguments | attnc.quantize("e4m3", **floats) | {"fp8_mma": True, "num_splits": 1}


def with_added_scores(scores):
    def change(q, k, v):
        q[..., 0], k[0, :, :, 0] = 16, scores[:, None] * 128**0.5 / 16

    return change


def common_mean(q, k, v):
    v += 3


def needle(q, k, v):
    """An early key has about nine tenths of its rows' weight."""
    common_mean(q, k, v)
    q[:] = q[:, :, :1]
    k[0, 5], v[0, 5] = q[0, 0, 0] * (np.log(k.shape[1]) + 2.7) * 128**0.5 / (q[0, 0, 0] ** 2).sum(), -4


@pytest.mark.memcheck
@pytest.mark.sample(1)
@pytest.mark.parametrize("scales_by", ["query heads", "KV heads"])
def test_prefill(backend, scales_by):
    arguments = sequences([140, 3], [270, 130], **SHAPES, **FP8, seed=int(scales_by == "KV heads"))
    assert arguments["q_scale"].shape == (2, 2 if scales_by == "KV heads" else 4)
    backend.check(arguments)


@pytest.mark.sample(0, divided=True)
@pytest.mark.parametrize("q_lens", [[1, 2], [140, 20]])
@pytest.mark.parametrize(
    "fields",
    [
        {"depth": 256, "page_size": 5, "sinks": True},
        {"depth": 64, "ragged": True, "score": "softcap"},
        {"depth": 192, "v_depth": 128, "page_size": 16, "score": "alibi"},
        {"depth": 48, "v_depth": 208, "mask": "window", "out_dtype": "e4m3"},
        {"mask": None, "sinks": True},
        {"kv_heads": 1},
        {"heads": 16, "kv_heads": 1, "mask": "window", "ragged": True, "depth": 64},
        {"mask": None, "depth": 64, "ragged": True},
        {"program": "gated"},
        {"program": "differential"},
        {"program": "cosine"},
    ],
    ids=lambda fields: "-".join(map(str, fields.values())),
)
def test_with_other_options(backend, fields, q_lens):
    check = backend.check_program if "program" in fields else backend.check
    check(sequences(q_lens, [270, 130], **SHAPES | FP8 | fields) | {"num_splits": 2})


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
def test_every_mma_is_in_fp8(target):
    spec = attnc.Attention(q_heads=4, kv_heads=2, dtype="e4m3", fp8_mma=True, mask=attnc.masks.causal())
    kernel = attnc.compile(spec, target)
    mmas = set(re.findall(r"(?:wgmma\.mma_async|tcgen05\.mma)\S+", kernel.ptx))
    assert mmas and all("e4m3.e4m3" in mma or "f8f6f4" in mma for mma in mmas)
    assert not kernel.report.warnings
    # On Hopper, three tiles of sums leave no room for two row numbers, which wait outside the key loop.
    assert kernel.report.spill_bytes == {"sm_90a": 8, "sm_100a": 0}[target]
    code = sass.main_function(sass.disassemble(kernel.cubin))
    assert not [at for loop in loops.key_loops(code) for at in loop.body if code[at].kind in sass.LOCAL]


# Under a stale maximum, weights would grow past e4m3's 448.
@pytest.mark.sample(1)
@pytest.mark.parametrize("rise", [0.7, 3.0, 6.5])
@pytest.mark.either_target
def test_maximum_that_rises_on_every_tile(backend, rise):
    backend.check(decode(640, with_added_scores(rise * (np.arange(640) // 128))))


@pytest.mark.either_target
def test_small_weights_are_kept(backend):
    """The other keys have a third of the weight between them, and each would round to 0 beside a 1."""

    def change(q, k, v):
        q[:], v[:] = 0, 1
        with_added_scores(np.where(np.arange(640) == 0, 7.2, 0.0))(q, k, v)

    out, _ = backend.run(decode(640, change))
    np.testing.assert_allclose(out.astype(float), 1, atol=0.03)


@pytest.mark.sample(1)
@pytest.mark.parametrize("factors", [[1, -1, 0, 1], [-1, -1, -1, -1]])
@pytest.mark.either_target
def test_negative_and_zero_scales(backend, factors):
    arguments = decode(150)
    backend.check(arguments | {"q_scale": arguments["q_scale"] * np.float32(factors)})


@pytest.mark.slow
@pytest.mark.parametrize("change", [common_mean, needle])
def test_long_sums(backend, change):
    """From 8,192 keys, one FP8 wgmma's sum would drop every further term."""
    backend.check(decode(2**17 if backend.on_gpu else 2**13, change))


@pytest.mark.slow
def test_a_lazy_schedule_changes_nothing(backend):
    spec = attnc.Attention(q_heads=4, kv_heads=2, dtype="e4m3", fp8_mma=True, mask=attnc.masks.causal())
    lazy = attnc.compile(spec, backend.target).report.schedule.replace(
        rescale_threshold=8.0, guess_maximum=True
    )
    arguments = decode(640, with_added_scores(3.0 * (np.arange(640) // 128)))
    backend.check(arguments, kernel=attnc.compile(spec, backend.target, lazy))


@pytest.mark.sample(0, divided=True)
@pytest.mark.parametrize("num_splits", [1, 3])
def test_e4m3_output_saturates(backend, num_splits):
    arguments = sequences([5], [200], out_dtype="e4m3") | {"num_splits": num_splits}
    arguments["out_scale"] = np.float32([0.03, 3e-4])
    out, lse = backend.run(arguments)
    assert abs(out[:, :, 1].astype(float)).max() == 448
    assert_right(expected_for(arguments), out, lse)


@pytest.mark.slow
@on_sm_80
@pytest.mark.parametrize("num_splits", [1, 2])
def test_e4m3_output_needs_no_instruction_for_it(backend, num_splits):
    """With one key, the output is its value: here every 16th FP16, which has all of e4m3's ties."""
    arguments = sequences([1] * 8, [1] * 8, depth=256, heads=2, kv_heads=2, dtype="f16", out_dtype="e4m3")
    bits = np.arange(arguments["v"].size, dtype=np.uint16) * 16
    values = bits.view(np.float16).reshape(arguments["v"].shape)
    arguments |= {"q": 0 * arguments["q"], "v": values, "out_scale": 1.0, "num_splits": num_splits}
    out = backend.run(arguments)[0]
    expected = values.astype(np.float32).clip(-448, 448).astype(out.dtype).astype(np.float32)
    finite = np.isfinite(values)
    np.testing.assert_array_equal(out.astype(np.float32)[finite], expected[finite])
    assert np.isnan(out.astype(np.float32)[np.isnan(values)]).all()


@pytest.mark.parametrize(
    ("fields", "target", "words"),
    [
        ({"dtype": "bf16", "kv_dtype": "e4m3"}, "sm_90a", "q is bf16 and k is e4m3; make q, k and v e4m3"),
        ({"kv_dtype": "e5m2"}, "sm_90a", "q is e4m3 and k is e5m2"),
        ({"v_head_dim": 272}, "sm_90a", "to depth 256, and this is 272"),
        ({}, "sm_80", "no FP8 MMAs for sm_80"),
        ({"backward": True}, "sm_90a", "has no gradients"),
        (
            {"fp8_mma": False, "dtype": "bf16", "out_dtype": "e4m3", "backward": True},
            "sm_90a",
            "no gradients",
        ),
    ],
)
def test_refusal(fields, target, words):
    with pytest.raises(attnc.Error, match=words):
        attnc.compile(attnc.Attention(**{"dtype": "e4m3", "fp8_mma": True} | fields), target)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"q_scale": np.ones((1, 3), np.float32)}, r"takes f32\[1, 4\], or one number"),
        (
            {"v_scale": np.ones((1, 1, 2), np.float32)},
            r"v_scale is f32\[1, 1, 2\]; this kernel takes f32\[1, 2\]",
        ),
        ({"out_scale": 2.0}, "out_scale is for an e4m3 output, and this one is bf16"),
    ],
)
def test_scale_of_another_shape(change, words):
    with pytest.raises(attnc.Error, match=words):
        attnc.attention(**{name: x for name, x in decode(9).items() if name != "mask"} | change)
