"""Latent caches with scales of their own, which Hopper widens in registers for few heads."""

import pytest

import attnc

from ..support.inputs import latent

on_hopper = pytest.mark.parametrize(
    "backend", ["sm_90a", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)


@on_hopper
@pytest.mark.parametrize(
    "cache",
    [
        "fp8_flashmla",
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in ("fp8_flashmla_nope", "fp8_block128", "fp8_token")
        ),
    ],
)
def test_few_heads(backend, cache):
    spec = attnc.MLADecode(heads=16, cache=cache, mask=attnc.masks.causal(), sinks=True)
    kernel = attnc.compile(spec, backend.target)
    backend.check(latent([330, 0, 3], cache=cache), kernel=kernel)
    if backend.target == "sm_90a":
        assert kernel.report.schedule.swap_operands and not kernel.report.warnings
        assert kernel.report.spill_bytes == 0 or not cache.startswith("fp8_flashmla")
