"""The instructions that neither NVGPU nor NVVM has an op for. All inline PTX is here."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir
from mlir.dialects import llvm

from attnc.dialects.types import f32, integer, is_float


def struct_of(types: Sequence[ir.Type]) -> ir.Type:
    return llvm.StructType.get_literal(list(types))


def unpack(struct: ir.Value, types: Sequence[ir.Type]) -> list[ir.Value]:
    return [llvm.extractvalue(type_, struct, [position]) for position, type_ in enumerate(types)]


def _in_place(text: str, updated: Sequence[ir.Value], read: Sequence[ir.Value] = ()) -> list[ir.Value]:
    """`text` calls the updated values $0 onwards; the read ones follow from twice their number."""

    def constraint(value: ir.Value) -> str:
        return "f" if is_float(value.type) else "l" if value.type.width == 64 else "r"

    types = [value.type for value in updated]
    constraints = [
        *(f"={constraint(v)}" for v in updated),
        *map(str, range(len(updated))),
        *map(constraint, read),
    ]
    outcome = llvm.inline_asm(
        struct_of(types), [*updated, *read], text, ",".join(constraints), has_side_effects=True
    )
    return unpack(outcome, types)


def pin(values: Sequence[ir.Value]) -> list[ir.Value]:
    """Keep LLVM from moving what makes or uses `values` across a fence or wait that does not name them."""
    if len(values) == 1:
        return [llvm.inline_asm(values[0].type, values, "", "=r,0", has_side_effects=True)]
    return _in_place("", values)


def wgmma_from_registers(
    accumulators: Sequence[ir.Value],
    steps: Sequence[tuple[Sequence[ir.Value], ir.Value]],
    shape: Sequence[int],
    element: ir.Type,
    *,
    b_is_k_major: bool,
    adds: bool = True,
) -> list[ir.Value]:
    """Each step has four words of A and a descriptor of B. NVVM's op takes A only from shared memory."""
    rows, columns, depth = shape
    kind = "e4m3" if element.width == 8 else element
    name = f"wgmma.mma_async.sync.aligned.m{rows}n{columns}k{depth}.f32.{kind}.{kind}"

    def operands(first: int, count: int) -> str:
        return ", ".join(f"${number}" for number in range(first, first + count))

    count, transposes = len(accumulators), "" if element.width == 8 else f", {int(not b_is_k_major)}"
    lines = [
        f"{name} {{{operands(0, count)}}}, {{{operands(at, 4)}}}, ${at + 4}, "
        f"{int(adds or number > 0)}, 1, 1{transposes};"
        for number, at in enumerate(range(2 * count, 2 * count + 5 * len(steps), 5))
    ]
    return _in_place("\n\t".join(lines), accumulators, [value for a, b in steps for value in (*a, b)])


def load_with_maximum(address: ir.Value, count: int) -> list[ir.Value]:
    """Return so many columns of the thread's lane of tensor memory, then their maximum, or NaN if any is."""
    types, values = [f32()] * (count + 1), ", ".join(f"${number}" for number in range(count))
    text = f"tcgen05.ld.red.sync.aligned.32x32b.x{count}.max.NaN.f32 {{{values}}}, ${count}, [${count + 1}];"
    operands, constraints = [llvm.ptrtoint(integer(32), address)], "=f," * len(types) + "r,~{memory}"
    return unpack(
        llvm.inline_asm(struct_of(types), operands, text, constraints, has_side_effects=True), types
    )


def any_thread(condition: ir.Value, barrier: int, threads: int) -> ir.Value:
    """NVVM's barrier reduces only over a whole CTA."""
    text = f"bar.red.or.pred $0, {barrier}, {threads}, $1;"
    return llvm.inline_asm(integer(1), [condition], text, "=b,b", has_side_effects=True)


def approximate_tanh(value: ir.Value) -> ir.Value:
    return llvm.inline_asm(f32(), [value], "tanh.approx.f32 $0, $1;", "=f,f")


def l2_policy(priority: str) -> ir.Value:
    return llvm.inline_asm(integer(64), [], f"createpolicy.fractional.L2::{priority}.b64 $0;", "=l")


def copy_with_policy(target: ir.Value, source: ir.Value, size: int, read: ir.Value, policy: ir.Value) -> None:
    """Copy `read` of `size` bytes. NVVM's cp.async takes no policy, and only whole vectors can pass L1 by."""
    text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global.L2::cache_hint [$0], [$1], {size}, $2, $3;"
    operands = [llvm.ptrtoint(integer(32), target), source, read, policy]
    llvm.inline_asm(None, operands, text, "r,l,r,l,~{memory}", has_side_effects=True)


def store_and_signal(target: ir.Value, word: ir.Value, barrier: ir.Value) -> None:
    """Store in any CTA of the cluster. A plain store would need a fence that waits for all of memory."""
    text = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [$0], $1, [$2];"
    operands = [llvm.ptrtoint(integer(32), target), word, llvm.ptrtoint(integer(32), barrier)]
    llvm.inline_asm(None, operands, text, "r,r,r,~{memory}", has_side_effects=True)


def with_bit(word: ir.Value, number: int, condition: ir.Value) -> ir.Value:
    """Set a bit if the condition holds. LLVM would take a select for each of its terms, and an addition."""
    return llvm.inline_asm(word.type, [word, condition], f"@$2 or.b32 $0, $0, {1 << number};", "=r,0,b")


def both(first: ir.Value, second: ir.Value) -> ir.Value:
    """LLVM would make a select on this into a select for each condition. ptxas folds it into a comparison."""
    return llvm.inline_asm(integer(1), [first, second], "and.pred $0, $1, $2;", "=b,b,b")
