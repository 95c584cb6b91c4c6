"""Kernels that other compilers generate for real GPUs must give the right results here."""

import pytest

from .foreign import flash_attention
from .foreign.catalog import BUILDERS, foreign_case
from .verification_table import confirmed_by


def check(name, case):
    for options in ({"seed": 1}, {"seed": 2, "policy": "late"}, {"seed": 3, "policy": "early"}):
        result = case.run(**options)
    assert confirmed_by(name) <= result.forms, "docs/verification.md credits this kernel with a form it lacks"


@pytest.mark.parametrize("name", BUILDERS)
def test_triton_and_gluon(name):
    check(name, foreign_case(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", flash_attention.BUILDERS)
def test_flash_attention_4(name):
    check(name, flash_attention.BUILDERS[name]())


def test_the_trace_shows_what_is_in_flight():
    trace = foreign_case("sm100-matmul-specialized").run(trace=True, roles={"mma": range(6, 7)}).trace
    assert trace.overlap("tcgen05.commit", "mma", role="mma") > 0.5
    assert trace.overlap("tcgen05.mma", "tma_load", role="mma") > 0.5
    # The epilogue waits for the last MMA, and the loads all come before that.
    assert trace.during("tcgen05.ld")
    assert trace.overlap("tcgen05.ld", "mma") == trace.overlap("tcgen05.ld", "tma_load") == 0


@pytest.mark.slow
def test_flash_attention_4_overlaps_softmax_with_loads_and_mmas():
    trace = flash_attention.causal(tokens=1024, heads=1).run(trace=True).trace
    assert trace.overlap("ex2", "tma_load", "mma", role="softmax") > 0.5
