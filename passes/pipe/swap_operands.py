"""Compute each product's transpose, if the schedule asks: its right operand is the instruction's left.

An instruction has at least 16, 64 or 128 rows, but as few as 8 columns. So a few queries need no padding, and
keys and values may come from registers or tensor memory. Tiles keep their shapes: only layouts change.

Requires: channels.
Ensures:  products of one element type are `swapped` instructions. A channel of tensor memory whose lanes then
          hold columns has a `column_run`.
Rejects:  shapes, types, operand places and roles that such instructions do not have.
"""

from __future__ import annotations

from mlir import ir

from attnc.dialects import pipe, tile
from attnc.dialects.creation import before, step_of
from attnc.dialects.diagnostics import error_at
from attnc.dialects.layout import SWIZZLE_BYTES, TMEM_LANES, WARPGROUP_WARPS
from attnc.dialects.types import Slot, element_bytes, element_of, is_slot, shape_of

from ..registry import Kernel, channels_of, find, register_pass, roles_of
from ..rewrite import replace
from .select_mma import DEPTH_BYTES, WARP_ROWS, WGMMA_ROWS

Product = tile.Dot | pipe.DotInto


@register_pass("swap-operands")
def swap_operands(kernel: Kernel) -> None:
    for function in kernel.functions if kernel.schedule.get("swap_operands") else ():
        values_run = 4 if find(function, tile.Unpack) else 2  # the quantized values in 16 bits
        for role in roles_of(function):
            for product in find(role.op, pipe.DotInto):
                _in_tensor_memory(role, product, channels_of(function), values_run)
            for dot in find(role.op, tile.Dot) if kernel.mma != "tcgen05" else ():
                if element_of(dot.a.type) == element_of(dot.b.type):
                    _in_registers(role, dot, kernel.mma)


def _require(dot: Product, condition: object, problem: str, remedy: str) -> None:
    if not condition:
        raise error_at(
            dot.op, f"with swapped operands, {step_of(dot.op) or 'a product'} {problem}", f"help: {remedy}"
        )


def _space(value: ir.Value) -> str:
    return Slot.of(value.type).space if is_slot(value.type) else "registers"


def _check(dot: Product, result: ir.Value, row_unit: int, column_unit: int, takes_bytes: bool) -> int:
    """Return how many columns one instruction contracts."""
    (rows, columns), width = shape_of(result.type), element_bytes(dot.a.type)
    _require(dot, dot.ctas == 1, "is shared by a pair", "use ctas=1")
    is_taken = width == 2 or (width == 1 and takes_bytes)
    _require(dot, is_taken, f"has FP{8 * width} operands", "use swap_operands=False")
    _require(dot, _space(dot.a) == "smem", "needs its left operand in smem", "produce that in another role")
    _require(dot, rows % row_unit == 0, f"has {rows} rows", f"use a multiple of {row_unit}")
    remedy = f"use {'key_rows that are ' * dot.transposed}a multiple of {column_unit}"
    _require(dot, columns % column_unit == 0, f"has {columns} columns", remedy)
    if is_slot(dot.b.type) and not dot.transposed:
        first, unit = Slot.of(dot.b.type).column, max(column_unit, SWIZZLE_BYTES // width)
        _require(dot, first % unit == 0, f"reads values from column {first}", f"cut at multiples of {unit}")
    depth, inner = DEPTH_BYTES // width, shape_of(dot.a.type)[1]
    _require(dot, inner % depth == 0, f"contracts {inner} columns", f"use a multiple of {depth}")
    return depth


def _in_registers(role: pipe.Role, dot: tile.Dot, family: str) -> None:
    is_wgmma, rows = family == "wgmma", shape_of(dot.value.type)[0]
    unit = WARPGROUP_WARPS if is_wgmma else 1
    suits = role.warps in (unit, 2 * unit, 4 * unit, 8) and role.first_warp % unit == 0
    remedy = "give it one or two whole warpgroups" if is_wgmma else "give it 1, 2, 4 or 8"
    _require(dot, suits, f"runs in {role.name}, which has {role.warps} warps from {role.first_warp}", remedy)
    # wgmma transposes no bytes.
    takes_bytes = is_wgmma and dot.transposed and is_slot(dot.b.type)
    depth = _check(dot, dot.value, 8, WARP_ROWS * role.warps, takes_bytes)
    kind, shape = (pipe.Wgmma, [WGMMA_ROWS, rows]) if is_wgmma else (pipe.MmaSync, [WARP_ROWS, 8])
    with before(dot.op):
        options = {"transposed": dot.transposed, "shape": [*shape, depth], "swapped": True}
        replace(dot.op, [kind.emit(dot.value.type, *dot.op.operands, **options)])


def _in_tensor_memory(
    role: pipe.Role, dot: pipe.DotInto, channels: dict[str, pipe.Channel], values_run: int
) -> None:
    _require(dot, role.warps == 1, f"runs in {role.warps} warps", "give MMAs a role of one warp")
    _require(dot, is_slot(dot.b.type), "has an operand in registers", "produce that in another role")
    is_held = _space(dot.b) == "tmem"
    depth = _check(dot, dot.slot, 16, TMEM_LANES, takes_bytes=not is_held)
    runs = {Slot.of(dot.slot.type).channel: values_run if is_held and not dot.transposed else 1}
    if is_held:
        keys = shape_of(dot.b.type)[0]
        _require(
            dot, keys == TMEM_LANES or not dot.transposed, f"has {keys} keys in tmem", f"use {TMEM_LANES}"
        )
        runs[Slot.of(dot.b.type).channel] = 0 if dot.transposed else values_run
    for name, run in runs.items():
        is_alike = channels[name].column_run in (None, run)
        _require(dot, is_alike, f"shares the ring {name} with tiles of another layout", "give it its own")
        channels[name].column_run = run
    with before(dot.op):
        shape = [TMEM_LANES, shape_of(dot.slot.type)[0], depth]
        pipe.Tcgen05Mma.build(*dot.op.operands, transposed=dot.transposed, shape=shape, swapped=True)
    dot.op.erase()
