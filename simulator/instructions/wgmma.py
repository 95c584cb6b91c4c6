"""Hopper's warpgroup MMA.

The product is computed at issue. The registers then belong to the group until `wgmma.wait_group` retires it,
and shared memory counts as being read until then, so no correct kernel can tell the difference.
"""

from __future__ import annotations

import re
from functools import cache

import numpy as np

from .. import undefined
from ..errors import IllegalInstruction, MissingFence
from ..lanes import Array, Lanes
from ..machine import Warp
from ..matrices import K_BYTES, Factor, SharedMatrix, shared_matrix
from ..operands import Binder, Run, elements
from ..operations import Stream, Wait, wait_for
from ..ordering import DONE, REACHED, Access, join
from ..ptx import type_bits
from ..warpgroup import WARPS_PER_GROUP, CommitGroup, SharedOperands, Warpgroup, WgmmaRegisters
from .registry import instruction
from .warp_matrix import INPUT_TYPES, accumulator_fragment, fragment_factor, fragment_product

_ROWS = 64
_ROWS_PER_WARP = _ROWS // WARPS_PER_GROUP
_FP8_SUM_BITS = 13  # after the leading one
_LEAST_E4M3_EXPONENT, _NO_EXPONENT = -6, -200


def _state(warp: Warp) -> tuple[WgmmaRegisters, Warpgroup]:
    assert warp.wgmma is not None
    number, warpgroups = warp.number // WARPS_PER_GROUP, warp.cta.warpgroups
    if number not in warpgroups:
        if (number + 1) * WARPS_PER_GROUP > len(warp.cta.warps):
            raise IllegalInstruction(
                f"wgmma needs a whole warpgroup, but the CTA has {len(warp.cta.warps)} warps"
            )
        agent = warp.cluster.agents.new("the warpgroup must wgmma.commit_group and wgmma.wait_group first")
        warpgroups[number] = Warpgroup(Stream(agent))
    return warp.wgmma, warpgroups[number]


def _open_group(warp: Warp, kind: str) -> CommitGroup:
    registers, warpgroup = _state(warp)
    number = registers.committed + 1
    if number not in warpgroup.groups:
        operation = warp.cluster.issue(kind, warp.place(), None, warpgroup.stream)
        operation.held = True
        warpgroup.groups[number] = CommitGroup(operation, np.zeros_like(warp.clock[REACHED]))
    return warpgroup.groups[number]


def _shared_factors(warp: Warp, descriptors: tuple[int, ...], matrices: list[SharedMatrix]) -> list[Factor]:
    registers, warpgroup = _state(warp)
    shared = warp.cta.shared
    for matrix in matrices:
        shared.check_read(matrix.cells.footprint, warp.clock, async_proxy=True)
    registers.issued += 1
    operands = warpgroup.operands.get(registers.issued)
    if operands is None:
        access = Access(warpgroup.stream.agent, registers.committed + 1, warp.place())
        for matrix in matrices:
            shared.reads.record(matrix.cells.footprint, access)
            warp.grid.forms.add(matrix.form)
        factors = [matrix.load(shared, warp.statement) for matrix in matrices]
        operands = warpgroup.operands[registers.issued] = SharedOperands(descriptors, factors)
    if operands.descriptors != descriptors:
        raise IllegalInstruction("the warps of a warpgroup give this wgmma different descriptors")
    operands.users += 1
    if operands.users == WARPS_PER_GROUP:
        del warpgroup.operands[registers.issued]
    return operands.factors


def _check_fenced(registers: WgmmaRegisters, inputs: list[Array], accumulates: bool) -> None:
    if not registers.fenced_once:
        raise MissingFence("a warpgroup's first wgmma needs a wgmma.fence before it")
    if any(np.count_nonzero(registers.unfenced.take(rows)) for rows in inputs):
        raise MissingFence("this wgmma uses registers that were computed after the last wgmma.fence")
    if not accumulates and not registers.fenced_since_wait:
        raise MissingFence("this wgmma takes over registers for a new result, with no wgmma.fence before it")


def _short_sum(a: Array, b: Array, earlier: Array) -> Array:
    """Add as an H100 does for e4m3: every term, and then their sum, is cut to the top bits of the largest."""

    def exponents(values: Array, least: int = _NO_EXPONENT) -> Array:
        return np.where(values == 0, _NO_EXPONENT, np.maximum(np.frexp(values)[1] - 1, least))

    def cut(values: Array, top: Array) -> Array:
        return np.ldexp(np.trunc(np.ldexp(values, _FP8_SUM_BITS - top)), top - _FP8_SUM_BITS)

    rows, columns = _accumulator_places(len(b))
    with np.errstate(invalid="ignore", over="ignore"):
        scales = exponents(a, _LEAST_E4M3_EXPONENT)[rows] + exponents(b, _LEAST_E4M3_EXPONENT)[columns]
        top = np.maximum(scales.max(-1), exponents(earlier))
        total = cut(a[rows] * b[columns], top[..., None]).sum(-1) + cut(earlier, top)
        return cut(total, exponents(total)).astype(np.float32)


@cache
def _accumulator_places(columns: int) -> list[Array]:
    return [accumulator_fragment(index) for index in np.indices((_ROWS_PER_WARP, columns))]


@instruction("wgmma.mma_async")
def multiply(binder: Binder) -> Run:
    qualifiers = binder.qualifiers
    binder.sync_aligned()
    shape = qualifiers.matching(r"m64n\d+k\d+") or qualifiers.need("m64nNkK")
    _, columns, depth = map(int, re.findall(r"\d+", shape))
    qualifiers.need("f32")
    a_type, b_type = qualifiers.need(*INPUT_TYPES), qualifiers.need(*INPUT_TYPES)
    bits, in_registers = type_bits(a_type), binder.operands(6, 8)[1][0] == "{"
    d_text, a_text, b_text, use_d, *flags = binder.operands(6 + (bits == 16) * (2 - in_registers))
    scale_a, scale_b, *transposes = map(binder.constant, flags)
    transpose_a, transpose_b = [0, 0, *transposes][-2:]
    # The accumulators may be in flight from the previous wgmma, so they bypass the usual check.
    d = binder.rows.array(binder.cells(text, "f32")[0] for text in elements(d_text))
    a = binder.sources(a_text) if in_registers else np.zeros(0, np.intp)
    descriptors = [binder.value(text, "b64") for text in (a_text, b_text)[in_registers:]]
    layouts = [(_ROWS, a_type, bool(transpose_a)), (columns, b_type, bool(transpose_b))][in_registers:]
    accumulate = binder.value(use_d, "pred")
    if (
        columns % 8
        or not 8 <= columns <= 256
        or depth * bits != 8 * K_BYTES
        or (a_type != b_type and bits != 8)
    ):
        raise IllegalInstruction(f"wgmma has no shape {shape} for {a_type} and {b_type}")
    if len(d) != columns // 2 or len(a) != 4 * in_registers:
        raise IllegalInstruction(
            f"{shape} takes {columns // 2} accumulators, and 4 registers or a descriptor as A"
        )
    if {scale_a, scale_b} - {1, -1} or {transpose_a, transpose_b} - {0, 1}:
        raise IllegalInstruction("the scales of A and B are 1 or -1, and their transposes 0 or 1")
    form = f"wgmma, {bits}-bit, A in {'registers' if in_registers else 'SMEM'}" + ", transposed" * transpose_a

    def run(warp: Warp, lanes: Lanes) -> None:
        registers, _ = _state(warp)
        warp.grid.forms.add(form)
        accumulates = bool(accumulate.uniform(warp, lanes))
        if "wgmma_fence" not in warp.grid.omissions:
            _check_fenced(registers, [a, d] if accumulates else [a], accumulates)
        _open_group(warp, "mma")
        values = tuple(descriptor.uniform(warp, lanes) for descriptor in descriptors)
        matrices = [
            shared_matrix(value, "wgmma", *layout) for value, layout in zip(values, layouts, strict=True)
        ]
        *shared_a, right = _shared_factors(warp, values, matrices)
        if in_registers:
            left = fragment_factor(warp, a, 2, a_type)
        else:
            first = warp.number % WARPS_PER_GROUP * _ROWS_PER_WARP
            own, whole = slice(first, first + _ROWS_PER_WARP), shared_a[0]
            left = Factor(whole.values[own], None if whole.marks is None else whole.marks[own])
        if scale_a != scale_b:
            left = left._replace(values=-left.values)
        product, marks = fragment_product(left, right)
        earlier = warp.rows.take(d, 0).view(np.float32) if accumulates else np.zeros_like(product)
        product += earlier
        if a_type == b_type == "e4m3":
            product = np.where(np.isfinite(product), _short_sum(left.values, right.values, earlier), product)
        if accumulates:
            marks = undefined.either(marks, warp.marks_of(d, lanes))
        warp.write(d, lanes, product.view(np.uint32), marks)
        group = registers.newest = registers.committed + 1
        registers.result_of[d] = registers.operand_of[d] = registers.operand_of[a] = group
        registers.unfenced[d] = False
        registers.statements[group] = warp.statement

    return run


@instruction("wgmma.fence")
def fence(binder: Binder) -> Run:
    binder.sync_aligned()

    def run(warp: Warp, lanes: Lanes) -> None:
        registers, _ = _state(warp)
        registers.unfenced[:] = False
        registers.fenced_once = registers.fenced_since_wait = True

    return run


@instruction("wgmma.commit_group")
def commit(binder: Binder) -> Run:
    binder.sync_aligned()
    binder.signals = True

    def run(warp: Warp, lanes: Lanes) -> None:
        group = _open_group(warp, "commit")
        _state(warp)[0].committed += 1
        join(group.reached, warp.clock[REACHED])
        warp.advance_clock()
        group.commits += 1
        group.operation.held = group.commits < WARPS_PER_GROUP

    return run


@instruction("wgmma.wait_group")
def wait(binder: Binder) -> Run:
    binder.sync_aligned()
    keep = binder.constant(*binder.operands(1))

    def run(warp: Warp, lanes: Lanes) -> Wait | None:
        registers, warpgroup = _state(warp)
        number = registers.committed - keep
        if number <= registers.retired:
            return None
        group = warpgroup.groups[number]

        def resume() -> None:
            # A group belongs to the whole warpgroup, so one thread may release its buffers for all.
            registers.retired, registers.fenced_since_wait = number, False
            known = warp.clock[DONE, warpgroup.stream.agent.index]
            warp.clock[DONE, warpgroup.stream.agent.index] = max(known, number)
            join(warp.clock[REACHED], group.reached)

        return wait_for(
            [group.operation], "a wgmma group that the rest of its warpgroup has not committed", resume
        )

    return run
