"""Let a pair of CTAs take its items from the dynamic queue. Both must work on the same one.

Requires: both CTAs reach each claim.
Ensures:  only a pair's first CTA claims, and a channel of one slot carries the number to both.
"""

from __future__ import annotations

from attnc.dialects import pipe, tile
from attnc.dialects.attributes import get_attribute
from attnc.dialects.control import only_if
from attnc.dialects.creation import before
from attnc.dialects.layout import WORD_BYTES
from attnc.dialects.types import Slot, i32

from ..registry import Kernel, find, register_pass, roles_of
from ..rewrite import replace

CHANNEL = "claim"


@register_pass("share-claims")
def share_claims(kernel: Kernel) -> None:
    for function in kernel.functions:
        claims = find(function, tile.Claim)
        if claims and get_attribute(function, "cluster", 1) > 1:
            with before(roles_of(function)[0].op):
                pipe.Channel.build(name=CHANNEL, space="smem", depth=1)
            for claim in claims:
                _share(claim)


def _share(claim: tile.Claim) -> None:
    slot_type = Slot(CHANNEL, "smem").holding((1, 1), i32())
    with before(claim.op):
        free = pipe.Acquire.emit(slot_type)
        pipe.ExpectBytes.build(free, size=WORD_BYTES)
        with only_if(tile.cta_rank().eq(0)):
            pipe.Multicast.build(free, tile.Claim.emit(i32(), array=claim.array))
        full = pipe.Wait.emit(slot_type)
        number = pipe.Read.emit(i32(), full)
        pipe.Release.build(full)
    replace(claim.op, [number.ssa])
