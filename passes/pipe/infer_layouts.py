"""Decide which thread holds each element of every tile.

Tiles that meet in an op must agree on who holds a row, so they form one family. An MMA or an access to
tensor memory fixes its family's arrangement; a family with neither gets one that suits its shapes.

Ensures: every tensor type has a layout as its encoding.
Rejects: a tile that its role's threads cannot share out evenly.
"""

from __future__ import annotations

from collections.abc import Callable

from mlir import ir

from attnc.dialects import layout, pipe, tile
from attnc.dialects.attributes import get_attribute
from attnc.dialects.diagnostics import error_at
from attnc.dialects.layout import TMEM_LANES, WARP_LANES, WARPGROUP_WARPS, Layout, Shape
from attnc.dialects.traversal import blocks_of, definer, last_in, walk
from attnc.dialects.types import Slot, element_bits, element_of, is_tile, shape_of, tile_type

from ..registry import Kernel, channels_of, register_pass
from ..rewrite import TERMINATORS, producers

Arrangement = Callable[[Shape, int], Layout]


@register_pass("infer-layouts")
def infer_layouts(kernel: Kernel) -> None:
    for role in kernel.roles:
        ops = walk(role.op)
        channels = channels_of(role.op.parent)
        anchors = {value: arrange for op in ops for value, arrange in _anchors(role, op, channels)}
        for family in _families(ops):
            _assign(role, family, {anchors[value] for value in family if value in anchors})


def _meetings(op: ir.Operation) -> list[list[ir.Value]]:
    if op.name in TERMINATORS:
        return []
    if tile.Transpose.match(op):
        return [[op.result]]
    if get_attribute(op, "swapped"):  # the keys' rows are not the result's
        return [[*op.operands[2:], *op.results], [op.operands[1]]]
    if not op.name.startswith("scf."):
        return [[*op.operands, *op.results]]
    carriers = [list(last_in(block).operands) for block in blocks_of(op)]
    if op.name != "scf.if":
        carriers += [list(op.operands), *(list(block.arguments) for block in blocks_of(op))]
    count = len(op.results)
    return [[value, *(values[i - count] for values in carriers)] for i, value in enumerate(op.results)]


def _families(ops: list[ir.Operation]) -> list[list[ir.Value]]:
    family_of: dict[ir.Value, list[ir.Value]] = {}
    for meeting in (meeting for op in ops for meeting in _meetings(op)):
        families = [family_of.setdefault(value, [value]) for value in meeting if is_tile(value.type)]
        largest = max(families, key=len, default=[])
        for family in families:
            if family_of[family[0]] is not largest:
                largest += family
                family_of.update(dict.fromkeys(family, largest))
    return list({id(family): family for family in family_of.values()}.values())


def _swapped_anchors(mma: pipe.Wgmma | pipe.MmaSync) -> list[tuple[ir.Value, Arrangement]]:
    if element_of(mma.a.type) != element_of(mma.b.type):
        return [(mma.value, layout.swapped_fragments)]
    makers = producers([mma.b]) if is_tile(mma.b.type) else []
    is_nibbles = any(element_bits(op.results[0].type) == 4 for op in makers)
    if is_tile(mma.b.type) and not mma.transposed:
        arrange = layout.columns_on_rows(WARP_LANES, 4) if is_nibbles else layout.columns_on_rows(16, 2)
        return [(mma.value, arrange), (mma.b, arrange)]
    # mma.sync takes the queries from registers, so they can follow the keys' columns in any order.
    is_free = isinstance(mma, pipe.MmaSync) and not any(
        tile.Slice.match(x) or tile.Concat.match(x) for x in makers
    )
    reorders = is_nibbles and is_free and shape_of(mma.b.type)[1] % 128 == 0
    of_keys = layout.nibble_fragments if reorders else layout.mma_fragments
    return [(mma.value, layout.columns_on_rows(16, 1)), (mma.b, of_keys)]


def _anchors(
    role: pipe.Role, op: ir.Operation, channels: dict[str, pipe.Channel]
) -> list[tuple[ir.Value, Arrangement]]:
    if mma := pipe.Wgmma.match(op) or pipe.MmaSync.match(op):
        return _swapped_anchors(mma) if mma.swapped else [(mma.value, layout.mma_fragments)]
    if tile.Transpose.match(op) and is_tile(op.result.type):
        return [(op.result, layout.transposed_fragments)]
    if gather := pipe.Gather.match(op):
        arrange = layout.row_per_lane if gather.by_lanes else layout.blocked
        return [] if Slot.of(gather.slot.type).plain else [(gather.valid, arrange)]  # words take any
    access = pipe.Read.match(op) or pipe.Write.match(op)
    if access is None or access.space != "tmem":
        return []
    run = channels[access.channel].column_run if access.channel in channels else None
    rows = TMEM_LANES if run else shape_of(access.slot.type)[0]
    if (
        role.first_warp % WARPGROUP_WARPS
        or rows not in (32, 64, TMEM_LANES)
        or role.warps * WARP_LANES != TMEM_LANES
    ):
        raise error_at(
            op,
            f"{role.name} has {role.warps} warps from warp {role.first_warp}, "
            f"and {rows} rows in tensor memory",
            f"help: a warp reaches only its quarter of the lanes, so use one warpgroup and {TMEM_LANES} rows",
        )
    if run:
        return [(access.values[0], layout.columns_on_rows(WARP_LANES, run))]
    is_folded = rows < TMEM_LANES and not Slot.of(access.slot.type).plain
    return [(access.values[0], layout.folded_rows(rows) if is_folded else layout.row_per_thread)]


def _is_in_whole_blocks(value: ir.Value) -> bool:
    """Eight lanes of the layout for copies span 64 columns. An MMA's can be cut at any multiple of 8."""
    columns, read = shape_of(value.type)[1], pipe.Read.defining(value)
    return (columns == 1 or columns % 64 == 0) and not (read and Slot.of(read.slot.type).column % 64)


def _assign(role: pipe.Role, family: list[ir.Value], anchored: set[Arrangement]) -> None:
    has_rows, has_columns = (any(shape_of(value.type)[axis] > 1 for value in family) for axis in (0, 1))
    if layout.row_per_lane in anchored and (has_columns or len(anchored) > 1):
        anchored = anchored - {layout.row_per_lane} | {layout.blocked}
    if len(anchored) > 1:
        raise error_at(
            role.op,
            f"{role.name} has tiles that meet, and that its MMAs need in different threads",
            "help: with swapped operands, give keys, values and weights roles of their own",
        )
    by_shape = layout.column_per_thread if has_columns else layout.row_per_thread
    if has_rows and has_columns:
        by_shape = layout.blocked if all(map(_is_in_whole_blocks, family)) else layout.mma_fragments
        packed_rows = {shape_of(value.type)[0] for value in family if element_bits(value.type) == 4}
        if by_shape is layout.blocked and any(rows % (16 * role.warps) == 0 for rows in packed_rows):
            by_shape = layout.widely_blocked
    arrange = anchored.pop() if anchored else by_shape
    for value in family:
        shape = shape_of(value.type)
        chosen = arrange(shape, role.warps)
        if not chosen.covers(shape):
            raise error_at(
                definer(value),
                f"a {shape[0]}x{shape[1]} tile does not divide among the {role.warps} warps of {role.name}",
                "help: change the tile's size or the role's warps",
            )
        read = pipe.Read.defining(value)
        if read and any(
            x.columns and Slot.of(read.slot.type).column % (x.size * x.columns) for x in chosen.warps
        ):
            message = f"column {Slot.of(read.slot.type).column} is not where the warps of {role.name} start"
            raise error_at(read.op, message, "help: use swap_operands=False")
        value.set_type(tile_type(shape, element_of(value.type), chosen))
