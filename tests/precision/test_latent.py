"""Quantized latent caches with few heads, whose tiles are widened once for swapped products."""

import pytest

import attnc

from ..support.inputs import latent

OTHERS = "fp8", "fp8_block32", "fp8_token", "nvfp4_flashmla_v41"
OTHERS += "fp8_flashmla_nope", "fp8_flashmla_v4", "fp8_flashmla_v41"


@pytest.mark.parametrize("backend", ["sm_90a", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize(
    "cache", ["fp8_flashmla", *(pytest.param(x, marks=pytest.mark.slow) for x in OTHERS)]
)
def test_few_heads(backend, cache):
    depth = 512 if "nope" in cache or "v4" in cache else 576
    spec = attnc.MLADecode(heads=16, cache=cache, head_dim=depth, mask=attnc.masks.causal(), sinks=True)
    kernel = attnc.compile(spec, backend.target)
    backend.check(latent([330, 0, 3], cache=cache), kernel=kernel)
    assert kernel.report.schedule.swap_operands and not kernel.report.warnings
