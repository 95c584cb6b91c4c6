"""Which ops touch which channels."""

from __future__ import annotations

from mlir import ir

from attnc.dialects import pipe, tile
from attnc.dialects.attributes import get_attribute
from attnc.dialects.declare import Op
from attnc.dialects.traversal import definer, walk
from attnc.dialects.types import Slot, is_slot

_ACCESSES = (
    pipe.Read,
    pipe.Write,
    pipe.Fill,
    pipe.Gather,
    pipe.CopyTransposed,
    pipe.MmaSync,
    pipe.TmaLoad,
    pipe.TmaAdd,
    pipe.Multicast,
    pipe.DotInto,
    pipe.Tcgen05Mma,
    pipe.Wgmma,
    tile.Dot,
    tile.Pick,
    tile.Add,
)
_ACCESS_NAMES = {kind.op_name for kind in _ACCESSES}


def whole_slot(value: ir.Value) -> ir.Value:
    while view := as_view(definer(value)):
        value = view.source
    return value


def as_view(op: ir.Operation | None) -> tile.Slice | tile.Transpose | tile.Unpack | None:
    """An op that gives another view of the same slot."""
    view = tile.Slice.match(op) or tile.Transpose.match(op) or tile.Unpack.match(op)
    return view if view and is_slot(view.source.type) else None


def accessed_slots(op: ir.Operation) -> list[ir.Value]:
    """Return the slots whose contents `op` reads or writes."""
    return [value for value in op.operands if is_slot(value.type)] if op.name in _ACCESS_NAMES else []


class ChannelUses:
    """The channels whose slots each kind of op in `root` reads or writes."""

    def __init__(self, root: ir.Operation) -> None:
        self._uses = {
            (op.name, Slot.of(slot.type).channel) for op in walk(root) for slot in accessed_slots(op)
        }

    def by(self, *kinds: type[Op]) -> set[str]:
        names = {kind.op_name for kind in kinds}
        return {channel for name, channel in self._uses if name in names}


def slot_sizes(function: ir.Operation) -> dict[str, int]:
    """Return each channel's largest slot: bytes of SMEM, or columns of TMEM."""
    sizes: dict[str, int] = {}
    for op in walk(function):
        if acquire := pipe.Acquire.match(op):
            sizes[acquire.channel] = max(sizes.get(acquire.channel, 0), pipe.slot_size(acquire.slot.type))
    return sizes


def paired_channels(function: ir.Operation) -> set[str]:
    """Return the channels that an MMA of a CTA pair reads or writes, in both CTAs at once."""
    mmas = (op for op in walk(function) if op.name in _ACCESS_NAMES and get_attribute(op, "ctas", 1) > 1)
    return {Slot.of(slot.type).channel for op in mmas for slot in accessed_slots(op)}
