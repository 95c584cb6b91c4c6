"""Breaking attnc's kernels is noticed."""

from collections import Counter

import pytest

from ..support.inputs import decode, dense, latent
from .mutation import is_caught, mutants_of, without_named_barriers
from .own_case import OwnCase, backward_case
from .redundancy import IMPLIED, explain

LEAST_CAUGHT = {"sm_100a": 0.95, "sm_100a-pair": 0.95, "sm_100a-ws": 0.94, "sm_90a": 0.95}
LEAST_CAUGHT |= {"sm_100a-backward": 0.9, "sm_90a-backward": 0.9}
# docs/verification.md says which they are.
MOST_IMPLIED = {"sm_100a-ws": 2, "sm_100a-halved": 4, "sm_100a-backward": 5, "sm_90a-backward": 5}


def prefill(target, depth, ctas=1):
    """Two calls of one kernel: long rows, where every MMA matters; and enough tiles to lap each ring."""
    long_rows = dense(330, 512, depth=depth, heads=1)
    many_tiles = dense(130, 130, batch=9, depth=depth, heads=1)
    # These rows' maxima jump from tile to tile, so that the output is rescaled.
    long_rows["q"][:, ::16] *= 32
    return OwnCase(target, long_rows, ctas=ctas), OwnCase(target, many_tiles, ctas=ctas)


def latent_decode():
    long_rows, many_tiles = latent([330, 200]), latent([70] * 9)
    long_rows["q"][..., ::4, :] *= 8
    # Among these rows, some maximum jumps in the last tile, whose MMAs are code of their own.
    sharp = latent([256, 256])
    sharp["q"] *= 32
    return [OwnCase("sm_100a", arguments) for arguments in (long_rows, many_tiles, sharp)]


def halved_latent():
    """A list of 656-byte tokens, so the MMAs read both what is widened and what cp.async wrote."""
    calls = [
        latent([400], q_len, heads=128, cache="fp8_flashmla", indices="slots", listed=listed)
        for q_len, listed in ((1, 330), (5, 70))
    ]
    calls[0]["q"][..., ::2, 512:] *= 128  # only the rotary values are not rounded
    return [OwnCase("sm_100a", arguments | {"num_splits": 1}, ctas=2) for arguments in calls]


def swapped_decode():
    """An FP8 cache, which is widened into tensor memory."""
    sharp = decode([600], q_len=16, fp8_scales="tensor")
    sharp["q"] *= 32
    calls = (
        decode([700], q_len=16, fp8_scales="tensor"),
        sharp,
        decode([130] * 5, q_len=2, fp8_scales="tensor"),
    )
    return [OwnCase("sm_100a", arguments) for arguments in calls]


# Each kernel's calls, what its MMAs' form starts with, and how many mutants there are for each in the sample.
KERNELS = {
    "sm_100a": (lambda: prefill("sm_100a", 128), "tcgen05.mma, cta_group::1", 8),
    "sm_100a-pair": (lambda: prefill("sm_100a", 256, ctas=2), "tcgen05.mma, cta_group::2", 40),
    "sm_100a-ws": (latent_decode, "tcgen05.mma.ws", 40),
    "sm_100a-swapped": (swapped_decode, "tcgen05.st, 16x128b", 5),
    "sm_100a-halved": (halved_latent, "tcgen05.mma, cta_group::2, kind::f16, M=128, A in TMEM", 4),
    "sm_90a": (lambda: prefill("sm_90a", 128), "wgmma, ", 8),
    "sm_100a-backward": (lambda: [backward_case("sm_100a")], "tcgen05.mma, cta_group::1", 150),
    "sm_90a-backward": (lambda: [backward_case("sm_90a")], "TMA store, adding FP32", 150),
}
DEAR = ("sm_100a-swapped", "sm_100a-halved", "sm_90a-backward")


def sample(mutants, every):
    """One in `every` of each kind, and every confined cluster barrier."""
    kinds = [[each for each in mutants if each.kind == kind] for kind in sorted({m.kind for m in mutants})]
    chosen = [each for kind in kinds for each in kind[min(every, len(kind)) // 2 :: every]]
    return chosen + [each for each in mutants if "confine" in each.change and each not in chosen]


def check_mutants(kernel, *, sampled):
    """Return the share that is caught. Each survivor must have a reason."""
    build, form, every = KERNELS[kernel]
    # Other tests compile the shallower kernel, but only a deeper one uses every field of a descriptor.
    cases = [backward_case("sm_100a", depth=64)] if sampled and kernel == "sm_100a-backward" else build()
    result = cases[0].run(trace=True)
    assert any(each.startswith(form) for each in result.forms)
    mutants = mutants_of(cases[0], result.trace)
    if sampled:
        mutants = sample(mutants, every)
    assert {"wait", "descriptor"} <= {mutant.kind for mutant in mutants}
    survivors = [
        (str(mutant), explain(mutant, result.trace))
        for mutant in mutants
        if not any(is_caught(case.run, mutant, seeds=[0]) for case in cases)
    ]
    caught = len(mutants) - len(survivors)
    print(f"\n{kernel}: {caught} of {len(mutants)} caught;", Counter(reason for _, reason in survivors))
    print(*(f"  {survivor}: {reason}" for survivor, reason in survivors), sep="\n")
    assert not [survivor for survivor, reason in survivors if not reason]
    assert sum(IMPLIED in reason for _, reason in survivors) <= MOST_IMPLIED.get(kernel, 0)
    return caught / len(mutants)


@pytest.mark.parametrize(
    "kernel", [pytest.param(name, marks=[pytest.mark.slow] * (name in DEAR)) for name in KERNELS]
)
def test_a_sample_of_mutants_is_caught_or_explained(kernel):
    check_mutants(kernel, sampled=True)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", LEAST_CAUGHT)
def test_nearly_all_mutants_are_caught_and_the_rest_explained(kernel):
    assert check_mutants(kernel, sampled=False) >= LEAST_CAUGHT[kernel]


@pytest.mark.slow
def test_warps_that_trade_sums_need_each_of_their_barriers():
    case = halved_latent()[1]
    mutants = without_named_barriers(case, case.run(trace=True).trace)
    assert len(mutants) >= 4
    assert not [str(mutant) for mutant in mutants if not is_caught(case.run, mutant)]
