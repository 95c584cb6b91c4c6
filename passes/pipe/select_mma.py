"""Choose the tensor-core instruction for each product.

Ensures: tile.dot is pipe.wgmma or pipe.mma_sync, and pipe.dot_into is pipe.tcgen05_mma, each with its
         instruction shape.
Rejects: shapes, operand places and roles that the instruction does not have.
"""

from __future__ import annotations

from mlir import ir

from attnc.dialects import pipe, tile
from attnc.dialects.creation import before, step_of
from attnc.dialects.diagnostics import error_at
from attnc.dialects.layout import SWIZZLE_BYTES, TMEM_LANES, WARPGROUP_WARPS
from attnc.dialects.types import Slot, element_bytes, element_of, is_slot, shape_of

from ..analysis.registers import launch_registers
from ..registry import Kernel, find, register_pass, roles_of
from ..rewrite import replace

WARP_ROWS, WGMMA_ROWS = 16, 64
MAX_COLUMNS = 256
REGISTERS_FOR_FULL_WIDTH = 168
DEPTH_BYTES = 32  # contracted by one instruction


@register_pass("select-mma")
def select_mma(kernel: Kernel) -> None:
    for role in kernel.roles:
        for dot in find(role.op, tile.Dot):
            is_possible = not dot.left_transposed or (
                kernel.mma != "tcgen05" and element_bytes(dot.a.type) == 2
            )
            problem = "transposes its left operand, which needs 16 bits, and wgmma or mma.sync"
            _require(dot.op, is_possible, problem, "use a second launch")
            if kernel.mma == "tcgen05":
                raise error_at(
                    dot.op,
                    f"{step_of(dot.op)} is used in the role that issues it, "
                    "but its result goes to tensor memory",
                    "help: give MMAs a role of one warp",
                )
            (_select_wgmma if kernel.mma == "wgmma" else _select_mma_sync)(role, dot)
        for product in find(role.op, pipe.DotInto):
            _select_tcgen05(role, product)


def _require(op: ir.Operation, condition: object, problem: str, remedy: str) -> None:
    if not condition:
        raise error_at(op, f"{step_of(op) or 'a product'} {problem}", f"help: {remedy}")


def _instruction_columns(
    dot: tile.Dot | pipe.DotInto, columns: int, unit: int, most: int = MAX_COLUMNS
) -> int:
    _require(
        dot.op,
        is_slot(dot.b.type) and Slot.of(dot.b.type).space == "smem",
        "needs its right operand in shared memory",
        "produce that in another role",
    )
    _require(dot.op, columns % unit == 0, f"has {columns} columns", f"use a multiple of {unit}")
    if columns <= most:
        return columns
    # Instructions start at a group of eight rows of a K-major operand, but at a whole block of another.
    step = unit if dot.transposed else SWIZZLE_BYTES // element_bytes(dot.b.type)
    widths = [width for width in range(step, most + 1, step) if columns % width == 0]
    _require(
        dot.op,
        widths,
        f"has {columns} columns, more than one instruction's {most}",
        f"use a multiple of {step}",
    )
    return widths[-1]


def _instruction_depth(dot: tile.Dot | pipe.DotInto) -> int:
    depth, inner = DEPTH_BYTES // element_bytes(dot.a.type), shape_of(dot.a.type)[not dot.left_transposed]
    _require(dot.op, inner % depth == 0, f"contracts {inner} columns", f"use a multiple of {depth}")
    return depth


def _require_operands(dot: tile.Dot | pipe.DotInto, *widths: int) -> None:
    width = element_bytes(dot.a.type)
    remedy = 'use mma="mma_sync"' if width == 4 else "use fp8_mma=False"
    _require(dot.op, width in widths, f"has FP{8 * width} operands", remedy)


def _select_wgmma(role: pipe.Role, dot: tile.Dot) -> None:
    _require_operands(dot, 1, 2)
    rows, columns = shape_of(dot.value.type)
    aligned = role.warps % WARPGROUP_WARPS == 0 and role.first_warp % WARPGROUP_WARPS == 0
    _require(
        dot.op,
        aligned,
        f"runs in {role.name}, which is not whole warpgroups",
        "give it 4, 8 or 12 warps, and list it first",
    )
    unit = WGMMA_ROWS * role.warps // WARPGROUP_WARPS
    if element_of(dot.a.type) != element_of(dot.b.type):
        _select_swapped(dot, unit)
        return
    _require(dot.op, rows % unit == 0, f"has {rows} rows for {role.warps} warps", f"use a multiple of {unit}")
    # ptxas fits one instruction's operands into the registers of the launch, whatever setmaxnreg gives later.
    is_crowded = launch_registers(roles_of(role.op.parent)) < REGISTERS_FOR_FULL_WIDTH
    shape = [
        WGMMA_ROWS,
        _instruction_columns(dot, columns, 8, MAX_COLUMNS // 2 if is_crowded else MAX_COLUMNS),
        _instruction_depth(dot),
    ]
    with before(dot.op):
        sides = {"transposed": dot.transposed, "left_transposed": dot.left_transposed}
        value = pipe.Wgmma.emit(dot.value.type, *dot.op.operands, **sides, shape=shape)
    replace(dot.op, [value])


def _select_swapped(dot: tile.Dot, unit: int) -> None:
    """wgmma takes its right operand only as it lies in shared memory, but its left one from registers too."""
    rows, columns = shape_of(dot.value.type)
    in_slots = is_slot(dot.a.type) and is_slot(dot.b.type)
    _require(dot.op, in_slots, "widens its values, and has an operand in registers", "give it its own role")
    _require(dot.op, SWIZZLE_BYTES % unit == 0, "widens its values in three warpgroups", "use one or two")
    _require(dot.op, columns % unit == 0, f"has {columns} columns", f"use a multiple of {unit}")
    inner = shape_of(dot.a.type)[1]
    _require(dot.op, inner % 32 == 0, f"contracts {inner} columns", "use a multiple of 32")
    with before(dot.op):
        shape = [WGMMA_ROWS, rows, _instruction_depth(dot)]
        value = pipe.Wgmma.emit(dot.value.type, *dot.op.operands, shape=shape, swapped=True)
    replace(dot.op, [value])


def _select_mma_sync(role: pipe.Role, dot: tile.Dot) -> None:
    _require_operands(dot, 2, 4)
    rows, columns = shape_of(dot.value.type)
    unit = WARP_ROWS * role.warps
    _require(dot.op, rows % unit == 0, f"has {rows} rows for {role.warps} warps", f"use a multiple of {unit}")
    # In registers, TF32's columns are in the order that only a right operand read word by word can follow.
    is_misordered = dot.transposed and element_bytes(dot.a.type) == 4 and not is_slot(dot.a.type)
    _require(dot.op, not is_misordered, "has FP32 queries in registers", "produce them in another role")
    _instruction_columns(dot, columns, 16)  # one ldmatrix feeds two instructions
    shape = [WARP_ROWS, 8, _instruction_depth(dot)]
    with before(dot.op):
        sides = {"transposed": dot.transposed, "left_transposed": dot.left_transposed}
        value = pipe.MmaSync.emit(dot.value.type, *dot.op.operands, **sides, shape=shape)
    replace(dot.op, [value])


def _select_tcgen05(role: pipe.Role, dot: pipe.DotInto) -> None:
    _require_operands(dot, 1, 2)
    rows, columns = shape_of(dot.slot.type)
    _require(
        dot.op,
        role.warps == 1,
        f"runs in {role.name}, which has {role.warps} warps",
        "give MMAs a role of one warp",
    )
    _require(
        dot.op,
        rows in (32 * dot.ctas, 64, TMEM_LANES),
        f"has {rows} rows in each CTA",
        "use 128 or 64, or 32 with one CTA",
    )
    # With fewer than 128 rows, only the weight-stationary instruction uses all the lanes.
    stationary = rows * dot.ctas < TMEM_LANES
    _require(
        dot.op,
        not stationary or columns in (64, 128, 256),
        f"has {rows} rows and {columns} columns",
        "use 64, 128 or 256 columns",
    )
    _require(
        dot.op, dot.ctas == 1 or columns <= MAX_COLUMNS, f"has {columns} columns", "use more column_tiles"
    )
    left = Slot.of(dot.a.type) if is_slot(dot.a.type) else None
    is_folded_operand = rows < TMEM_LANES and left and left.space == "tmem" and not left.plain
    _require(dot.op, not is_folded_operand, f"reads {rows} rows from tensor memory", "pass them through smem")
    _require(dot.op, is_slot(dot.a.type), "has its left operand in registers", "produce that in another role")
    shape = [rows * dot.ctas, _instruction_columns(dot, columns, 16 * dot.ctas), _instruction_depth(dot)]
    with before(dot.op):
        pipe.Tcgen05Mma.build(
            *dot.op.operands,
            transposed=dot.transposed,
            ctas=dot.ctas,
            shape=shape,
            weight_stationary=stationary,
        )
    dot.op.erase()
