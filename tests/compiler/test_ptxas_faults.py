"""Faults that the simulator cannot see. ptxas 13.0 to 13.3 assemble max(a, max(b, -c)) as max(a, b, c)."""

import re
import warnings

import pytest

import attnc
from attnc.bundles.known_faults import admit, chains_a_negation
from attnc.commands.explain import sass
from attnc.compiler.ptxas import with_safe_negations

NEGATION = "neg.s32 \t%r4, %r3;\n"
CHAINS = [
    "max.s32 \t%r5, %r2, %r4;\nmax.s32 \t%r6, %r1, %r5;",
    "min.s32 \t%r5, %r1, %r2;\nmin.s32 \t%r6, %r4, %r5;",
]
CLAMP = "max.s32 \t%r5, %r4, 0;\nmin.s32 \t%r6, %r1, %r5;"


@pytest.mark.parametrize("uses", [*CHAINS, CLAMP])
def test_no_negation_reaches_a_minimum_or_maximum(uses):
    safe = with_safe_negations(NEGATION + uses)
    assert re.sub(r"\s+", " ", safe.removesuffix(uses)) == "not.b32 %r4, %r3; add.s32 %r4, %r4, 1; "


def test_other_negations_stay():
    ptx = f"{NEGATION}and.b32 \t%r5, %r4, %r3;\nmax.s32 \t%r6, %r40, %r5;"
    assert with_safe_negations(ptx) == ptx


@pytest.mark.parametrize("chain", CHAINS)
def test_a_bundle_from_such_an_assembler_warns(chain):
    with pytest.warns(RuntimeWarning, match="bundle old .* before 13.4 .* build it again"):
        admit("old", NEGATION + chain, b"release 13.0, V13.0.88")
    assert not chains_a_negation(with_safe_negations(NEGATION + chain))


@pytest.mark.parametrize(("uses", "release"), [(CHAINS[0], b"13.4"), (CHAINS[0], b"13.10"), (CLAMP, b"13.0")])
def test_other_bundles_do_not(uses, release):
    with warnings.catch_warnings(action="error"):
        assert admit("new", NEGATION + uses, b"release " + release + b", V") == ()


@pytest.mark.slow
@pytest.mark.parametrize("heads", [16, 64])
@pytest.mark.parametrize("cache", ["bf16", "fp8_flashmla"])
def test_a_copy_with_a_policy_has_no_uniform_address(cache, heads):
    """With one, ptxas takes the policy from an odd register, and the instruction is illegal."""
    kernel = attnc.compile(attnc.MLADecode(heads=heads, cache=cache, indices="slots"), "sm_90a")
    copies = re.findall(r"LDGSTS.*desc\[UR(\d+)\]", listing := sass.disassemble(kernel.cubin))
    assert "L2::cache_hint" in kernel.ptx and copies and not any(int(register) % 2 for register in copies)
    assert not re.search(r"LDGSTS\S* \[R\d+\+UR", listing)
