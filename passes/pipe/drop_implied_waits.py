"""Prove that the roles cannot deadlock, and find the rings whose slots are always free in time.

Only handovers of tensor memory count as evidence: they alone carry the fences and commits that order it.
That also covers rings in shared memory that see only ordinary reads and writes, which need no fence.

Ensures: a channel is `self_timed` if every release already precedes the acquire that would wait for it.
Rejects: a deadlock, and a shared ring that is filled and read in different orders.
"""

from __future__ import annotations

from attnc.dialects import pipe

from ..analysis.ordering import Ordering, orderings, precedes
from ..analysis.slots import ChannelUses
from ..registry import Kernel, channels_of, register_pass


@register_pass("drop-implied-waits")
def drop_implied_waits(kernel: Kernel) -> None:
    for function in kernel.functions:
        runs, channels = orderings(function), channels_of(function)
        in_tmem = [name for name, channel in channels.items() if channel.space == "tmem"]
        evidence = {(name, kind) for name in in_tmem for kind in ("acquire", "wait")}
        asynchronous = ChannelUses(function).by(
            pipe.TmaLoad, pipe.TmaAdd, pipe.Gather, pipe.Tcgen05Mma, pipe.Wgmma
        )
        ordinary = [name for name in channels if in_tmem and name not in {*in_tmem, *asynchronous}]
        for name in (*in_tmem, *ordinary):
            if all(_is_implied(ordering, name, evidence - {(name, "acquire")}) for ordering in runs):
                channels[name].self_timed = True
                evidence.discard((name, "acquire"))


def _is_implied(ordering: Ordering, channel: str, evidence: set[tuple[str, str]]) -> bool:
    clocks = ordering.clocks(lambda event: (event.channel, event.kind) in evidence)
    acquires = (event for event in ordering.events if (event.channel, event.kind) == (channel, "acquire"))
    return all(precedes(release, clocks[acquire]) for acquire in acquires for release in acquire.needs)
