"""Breaking attnc's kernels is noticed."""

from collections import Counter
from functools import cache

import pytest

from ..support.inputs import dense
from .mutation import is_caught, mutants_of
from .own_case import OwnCase
from .redundancy import explain

TARGETS = ("sm_100a", "sm_90a")
SAMPLED_SHARE = 8
LEAST_CAUGHT = 0.95


@cache
def workloads(target):
    """Two calls of one kernel: long rows, where every MMA matters; and enough tiles to lap each ring."""
    long_rows, many_tiles = dense(330, 512, depth=128, heads=1), dense(130, 130, batch=9, depth=128, heads=1)
    # These rows' maxima jump from tile to tile, so that the output is rescaled.
    long_rows["q"][:, ::16] *= 32
    return OwnCase(target, long_rows), OwnCase(target, many_tiles)


def check_mutants(target, every):
    """Run every so many mutants, and return the share that is caught. Each survivor must have a reason."""
    cases = workloads(target)
    trace = cases[0].run(trace=True).trace
    mutants = mutants_of(cases[0])[::every]
    assert {"wait", "descriptor"} <= {mutant.kind for mutant in mutants}
    survivors = [
        (str(mutant), explain(mutant, trace))
        for mutant in mutants
        if not any(is_caught(case.run, mutant, seeds=[0]) for case in cases)
    ]
    caught = len(mutants) - len(survivors)
    print(f"\n{target}: {caught} of {len(mutants)} caught;", Counter(reason for _, reason in survivors))
    print(*(f"  {survivor}: {reason}" for survivor, reason in survivors), sep="\n")
    assert not [survivor for survivor, reason in survivors if not reason]
    return caught / len(mutants)


@pytest.mark.parametrize("target", TARGETS)
def test_a_sample_of_mutants_is_caught_or_explained(target):
    check_mutants(target, SAMPLED_SHARE)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_nearly_all_mutants_are_caught_and_the_rest_explained(target):
    assert check_mutants(target, 1) >= LEAST_CAUGHT
