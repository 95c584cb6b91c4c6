"""FP32 and FP8 inputs, and the output's type."""

import numpy as np
import pytest

from ..support.inputs import decode, dense


@pytest.mark.memcheck
@pytest.mark.sample(1)
@pytest.mark.parametrize("dtype", ["f32", "e4m3"])
def test_prefill(backend, dtype):
    scales = "head" if dtype == "e4m3" else None
    backend.check(dense(140, 270, heads=4, kv_heads=2, mask="causal", dtype=dtype, fp8_scales=scales))


@pytest.mark.sample(1)
@pytest.mark.parametrize("dtype", ["f32", "e4m3"])
def test_decode(backend, dtype):
    backend.check({**decode([300, 0, 17], dtype=dtype), "num_splits": 2})


@pytest.mark.slow
def test_fp32_has_more_range_than_fp16(backend):
    arguments = dense(140, 270, heads=4, kv_heads=2, mask="causal", dtype="f32")
    backend.check(
        arguments | {name: arguments[name] * factor for name, factor in zip("qkv", (1e-9, 1e9, 1e20))}
    )


@pytest.mark.slow
def test_negative_q_scale(backend):
    arguments = dense(140, 270, heads=4, kv_heads=2, mask="causal", dtype="e4m3", fp8_scales="head")
    arguments["q_scale"][::2] *= -1
    backend.check(arguments)


@pytest.mark.sample(1, divided=True)
@pytest.mark.parametrize(("dtype", "out_dtype"), [("bf16", "f32"), ("bf16", "f16"), ("f16", "bf16")])
def test_output_type(backend, dtype, out_dtype):
    out, _ = backend.check(dense(140, 270, mask="causal", dtype=dtype, out_dtype=out_dtype))
    as_input = out.astype(dense(1, 1, dtype=dtype)["q"].dtype).astype(np.float32)
    assert out_dtype == "bf16" or (as_input != out).mean() > 0.5, "it was first rounded to the input's type"
