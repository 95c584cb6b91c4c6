"""attnc's own kernels: their results in every order of events, the forms that they use, and their overlap."""

import pytest

from ..support.defaults import paired_kernel
from ..support.inputs import dense, latent, sequences
from .own_case import OwnCase, backward_case
from .verification_table import listed_forms


def paged(**fields):
    return sequences([1], [2048], **{"depth": 128, "heads": 8, "page_size": 64} | fields)


# One problem for each family of schedules.
FAMILIES = {
    "prefill": lambda: dense(300, 1024, depth=128, heads=1),
    "prefill, depth 64": lambda: dense(300, 1024),
    "prefill, depth 192": lambda: dense(300, 1024, depth=192, v_depth=128, heads=1),
    "prefill, depth 256": lambda: dense(300, 1000, depth=256, heads=1),
    "prefill, depth 512": lambda: dense(130, 1000, depth=512, heads=1),
    "prefill, fp8 mmas": lambda: dense(300, 1024, depth=128, heads=1, dtype="e4m3", fp8_mma=True),
    "decode": paged,
    "decode, nvfp4 cache": lambda: paged(kv_format="nvfp4"),
    "decode, split keys": lambda: paged(page_size=16) | {"num_splits": 2},
    "decode, fp8 cache": lambda: paged(fp8_scales="tensor"),
    "decode, depth 512": lambda: paged(depth=512),
    "mla, 16 heads": lambda: latent([1500]),
    "mla, 128 heads": lambda: latent([1000], heads=128) | {"num_splits": 1},
    "mla, fp8 mmas": lambda: latent([1500], heads=64, cache="fp8_native") | {"num_splits": 1},
    "mla, fp8 mmas on a pair": lambda: latent([2000], heads=128, cache="fp8_native") | {"num_splits": 1},
    "mla, widened on a pair": lambda: latent([1000], heads=100, cache="fp8_flashmla") | {"num_splits": 1},
    "mla, lists on a pair": lambda: (
        latent([1000], heads=128, indices="slots", listed=900) | {"num_splits": 1}
    ),
    "decode, pages of 1": lambda: paged(page_size=1),
    "mla, widened cache": lambda: latent([1000], cache="fp8_flashmla") | {"num_splits": 1},
}
CENTRAL = {"prefill", "prefill, depth 256", "prefill, depth 512", "decode, split keys", "decode, fp8 cache"}
# These Hopper schedules have room for only one slot of what they load, so its reader waits for each copy.
ONE_SLOT = {("sm_90a", "prefill, depth 512"), ("sm_90a", "mla, widened on a pair")}
# Here other warpgroups accumulate. Finishing work as late as it can, the simulator finishes their MMAs before
# the scores that were issued after them, so it takes another order to show them under the softmax.
TWO_ORDERS = {("sm_90a", f"mla, {name}") for name in ("fp8 mmas", "fp8 mmas on a pair", "widened cache")}
# An mma.sync is never in flight.
SYNCHRONOUS = {("sm_90a", "decode, fp8 cache"), ("sm_90a", "decode, nvfp4 cache")}
UNCONFIRMED = "tcgen05.mma.ws", "tcgen05.mma, cta_group::2, kind::f16, M=128, A in TMEM", "st.async"
ORDERS = [{"seed": 1, "policy": "random"}, {"seed": 2, "policy": "random"}, {"seed": 3, "policy": "early"}]


def check(case):
    """Run under every policy, and return the last result, which has a trace."""
    for order in ORDERS:
        case.run(**order)
    result, table = case.run(seed=4, policy="late", trace=True), listed_forms()
    assert result.forms and not result.forms - set(table), "add these to docs/verification.md"
    assert not [form for form in result.forms if table[form] is None and not form.startswith(UNCONFIRMED)]
    return result


def is_paired(family):
    """With tcgen05."""
    *_, heads, depth = FAMILIES[family]()["q"].shape
    return depth in (192, 256, 512) or heads > 64


def assert_overlaps(trace):
    # The first and last key tiles of each row have nothing to overlap with.
    assert max(trace.overlap("ex2", load, "mma") for load in ("tma_load", "cp_async")) >= 0.5


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in CENTRAL else pytest.mark.slow) for name in FAMILIES]
)
@pytest.mark.parametrize("target", ["sm_100a", "sm_90a"])
def test_family(target, family):
    paired = target == "sm_100a" and is_paired(family)
    case = OwnCase(target, FAMILIES[family](), ctas=1 + paired)
    result = check(case)
    assert any("mma, cta_group::2" in form for form in result.forms) == paired
    if (target, family) in TWO_ORDERS:
        assert result.trace.overlap("ex2", "tma_load") >= 0.5
        assert case.run(seed=4, policy="random", trace=True).trace.overlap("ex2", "mma") >= 0.5
    elif (target, family) in SYNCHRONOUS:
        assert any(form.startswith("mma.sync") for form in result.forms)
        assert result.trace.overlap("ex2", "tma_load") >= 0.5
    elif (target, family) in ONE_SLOT:
        assert result.trace.overlap("ex2", "mma") >= 0.5
    else:
        assert_overlaps(result.trace)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_family_on_sm_103a(family):
    assert_overlaps(check(OwnCase("sm_103a", FAMILIES[family](), ctas=1 + is_paired(family))).trace)


@pytest.mark.slow
@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "prefill, fp8 mmas"])
def test_family_on_sm_120a(family):
    """Its MMAs are synchronous, so only loads can be in flight."""
    trace = check(OwnCase("sm_120a", FAMILIES[family]())).trace
    assert max(trace.overlap("ex2", load) for load in ("tma_load", "cp_async")) >= 0.5


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_100a", "sm_103a", "sm_90a"])
def test_backward_pass_that_holds_keys(target):
    assert_overlaps(check(backward_case(target)).trace)


def test_multicast():
    """One pair has three items, so its first CTA must tell the second what it has claimed."""
    kernel = paired_kernel(q_heads=3, kv_heads=1)
    result = check(OwnCase("sm_90a", dense(130, 384, heads=3, kv_heads=1, depth=128), kernel, ctas=2))
    assert {"TMA load, multicast", "st.async"} <= result.forms
    assert_overlaps(result.trace)
