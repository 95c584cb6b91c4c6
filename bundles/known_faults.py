"""Faults in the code that earlier releases put in bundles. It still runs, with a warning."""

from __future__ import annotations

import re
import warnings


def admit(name: str, ptx: str, cubin: bytes) -> tuple[str, ...]:
    """Warn of each fault in an entry, and return the checks that the simulator must pass over to run it."""

    def warn(fault: str) -> None:
        warnings.warn(
            f"attnc: the bundle {name} has {fault}; build it again from its spec", RuntimeWarning, 3
        )

    if re.search(rb"release 13\.[0-3],", cubin) and any(map(chains_a_negation, ptx.split(".entry"))):
        warn("a kernel that ptxas before 13.4 may have assembled wrongly, so that it hides the wrong keys")
    before, allocates, _ = ptx.partition("tcgen05.alloc.cta_group::2")
    if not allocates or "barrier.cluster.wait" in before:
        return ()
    warn(
        "an sm_100a kernel that allocates tensor memory before both CTAs of a pair are known to have "
        "started, which may fail on a GPU"
    )
    return ("peer_start",)


def chains_a_negation(function: str) -> bool:
    """Whether a negated integer meets two minima or two maxima in a row. See `ptxas.with_safe_negations`."""
    negated = set(re.findall(r"\bneg\.s32\s+(%r\d+)", function))
    extremes = re.findall(r"\b(min|max)\.s32\s+(%r\d+), (\S+), (\S+);", function)
    made = {(kind, result) for kind, result, *_ in extremes}
    read = {(kind, operand) for kind, _, *operands in extremes for operand in operands}
    return any(
        negated.intersection(operands)
        and ((kind, result) in read or any((kind, x) in made for x in operands))
        for kind, result, *operands in extremes
    )
