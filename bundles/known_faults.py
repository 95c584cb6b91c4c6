"""Faults in the code that earlier releases put in bundles. It still runs, with a warning."""

from __future__ import annotations

import warnings


def admit(name: str, ptx: str) -> tuple[str, ...]:
    """Warn of each fault in an entry, and return the checks that the simulator must pass over to run it."""
    before, allocates, _ = ptx.partition("tcgen05.alloc.cta_group::2")
    if not allocates or "barrier.cluster.wait" in before:
        return ()
    warnings.warn(
        f"attnc: the bundle {name} has an sm_100a kernel that allocates tensor memory before both CTAs of a "
        "pair are known to have started, which may fail on a GPU; build it again from its spec",
        RuntimeWarning,
        stacklevel=2,
    )
    return ("peer_start",)
