"""attnc's own kernels: the forms that they use, their overlap, and that breaking them is noticed."""

from collections import Counter
from functools import cache

import pytest

from ..support.inputs import dense, sequences
from .mutation import is_caught, mutants_of
from .own_case import OwnCase
from .redundancy import explain
from .verification_table import listed_forms

TARGETS = ("sm_100a", "sm_90a")
# One problem for each family of schedules.
FAMILIES = {
    "prefill": lambda: dense(300, 1024, depth=128, heads=1),
    "prefill, depth 64": lambda: dense(300, 1024),
    "prefill, depth 192": lambda: dense(300, 1024, depth=192, v_depth=128, heads=1),
    "prefill, depth 256": lambda: dense(300, 1024, depth=256, heads=1),
    "decode": lambda: sequences([1], [2048], depth=128, heads=8, page_size=64),
    "decode, fp8 cache": lambda: sequences(
        [1], [2048], depth=128, heads=8, page_size=64, fp8_scales="tensor"
    ),
}
SAMPLED_SHARE = 8


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("target", TARGETS)
def test_forms_are_confirmed_and_softmax_overlaps_loads_and_mmas(target, family):
    result = OwnCase(target, FAMILIES[family]()).run(trace=True)
    table = listed_forms()
    assert result.forms and not result.forms - set(table), "add these to docs/verification.md"
    assert not [form for form in result.forms if table[form] is None and "M=32" not in form]
    # The first and last key tiles of each row have nothing to overlap with.
    assert max(result.trace.overlap("ex2", load, "mma") for load in ("tma_load", "cp_async")) >= 0.5


@cache
def workloads(target):
    """Two calls of one kernel: long rows, where every MMA matters; and enough tiles to lap each ring."""
    long_rows, many_tiles = dense(330, 512, depth=128, heads=1), dense(130, 130, batch=9, depth=128, heads=1)
    # These rows' maxima jump from tile to tile, so that the output is rescaled.
    long_rows["q"][:, ::16] *= 32
    return OwnCase(target, long_rows), OwnCase(target, many_tiles)


@pytest.mark.parametrize("every", [SAMPLED_SHARE, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("target", TARGETS)
def test_mutants_are_caught_or_explained(target, every):
    cases = workloads(target)
    trace = cases[0].run(trace=True).trace
    mutants = mutants_of(cases[0])[::every]
    assert {"wait", "descriptor"} <= {mutant.kind for mutant in mutants}
    survivors = {
        str(mutant): explain(mutant, trace)
        for mutant in mutants
        if not any(is_caught(case.run, mutant, seeds=[0]) for case in cases)
    }
    print(
        f"\n{target}: {len(mutants) - len(survivors)} of {len(mutants)} caught;", Counter(survivors.values())
    )
    assert not [survivor for survivor, reason in survivors.items() if not reason]
