"""An e4m3 cache under 16-bit queries. No scale is a power of two."""

import numpy as np
import pytest

from ..support.inputs import dense, sequences


@pytest.mark.memcheck
@pytest.mark.sample(1)
@pytest.mark.parametrize("scales", ["tensor", "head"])
def test_paged_decode(backend, scales):
    backend.check(
        sequences([1, 1], [300, 17], heads=4, kv_heads=2, depth=128, page_size=16, fp8_scales=scales)
    )


@pytest.mark.sample(1)
@pytest.mark.parametrize("page_size", [None, 16])
@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_prefill(backend, dtype, page_size):
    fields = {"kv_heads": 2, "dtype": dtype, "page_size": page_size, "mask": "causal", "fp8_scales": "head"}
    backend.check(sequences([140, 20], [270, 130], **fields))


@pytest.mark.slow
def test_score_function_sees_dequantized_scores(backend):
    backend.check(dense(2, 200, score="softcap", sinks=True, fp8_scales="tensor"))


def test_every_finite_code_is_widened_exactly(backend):
    """With one key the weight is 1, so the output is V."""
    arguments = sequences([1], [1], heads=4, kv_heads=2, depth=128, page_size=16, fp8_scales="tensor")
    codes = np.arange(256, dtype=np.uint8).view(arguments["v"].dtype).reshape(2, 128).copy()
    codes[np.isnan(codes)] = 0
    arguments["v"][arguments["page_table"][0, 0], 0] = codes
    out, _ = backend.check({**arguments, "v_scale": 1.0})
    np.testing.assert_array_equal(out[0, 0, ::2].astype(np.float32), codes.astype(np.float32))
