"""Latent caches with scales of their own, which a swapped schedule widens in registers."""

from dataclasses import replace

import pytest

import attnc
from attnc.compiler.schedule import Ring, Role, Schedule

from ..support.inputs import latent

# A wgmma's widened values are all in registers at once, so two warpgroups each take half of them.
SWAPPED = Schedule(
    query_rows=16,
    key_rows=64,
    column_tiles=2,
    load_columns=256,
    swap_operands=True,
    packed_heads=16,
    roles=(
        Role("scores", 4, ("widen", "scores", "weights", "narrow", "sum", "totals"), 184),
        Role("left", 4, ("widen.q", "widen.mixed", "rescale", "accumulate", "finish"), 144),
        Role("right", 4, ("widen.mixed.1", "rescale.1", "accumulate.1", "finish.1"), 144),
    ),
    rings=(Ring(("load.k", "load.k_rope"), 4), Ring(("narrow",), 2), Ring(("plan",), 4)),
)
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
    default = attnc.compile(spec, backend.target).report.schedule
    loaders = tuple(replace(role, registers=40) for role in default.roles if role.warps < 4)
    kernel = attnc.compile(spec, backend.target, SWAPPED.replace(roles=(*SWAPPED.roles, *loaders)))
    backend.check(latent([330, 0, 3], cache=cache), kernel=kernel)
    assert not kernel.report.warnings
