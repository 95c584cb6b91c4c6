"""Break a kernel's PTX in one place at a time, to measure what the simulator notices."""

import itertools
import re
from collections import Counter
from dataclasses import dataclass

from attnc.simulator import SimulationError

STATEMENT = re.compile(
    r"(?P<guard>@!?%?\w+\s+)?(?<![\w.%$])(?P<opcode>[a-z][\w:]*\.[\w.:]+)(?P<operands>[^;]*);"
)
COMMENT = re.compile(r"//[^\n]*")
OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s][^,]*")
DELETED = {
    "wait": ("wgmma.wait_group", "tcgen05.wait", "cp.async.wait", "cp.async.bulk.wait_group"),
    "commit": ("wgmma.commit_group", "tcgen05.commit", "cp.async.commit_group", "cp.async.bulk.commit_group"),
    "fence": ("wgmma.fence", "tcgen05.fence", "fence."),
}
# One bit of each field.
MATRIX_FIELDS = {"start address": 1 << 1, "stride offset": 1 << 37, "swizzle": 1 << 63}
LEADING_OFFSET = 1 << 22
INSTRUCTION_FIELDS = {
    "N": 1 << 18,
    "M": 3 << 26,
    "types": 0b1001 << 7,
    "negation": 1 << 13,
    "B major": 1 << 16,
}


@dataclass(frozen=True)
class Mutant:
    kind: str
    change: str
    line: int
    opcode: str
    ptx: str

    def __str__(self):
        return f"line {self.line}: {self.change} {self.opcode}"


def operands_of(statement):
    return [operand.strip() for operand in OPERAND.findall(statement["operands"])]


def with_operand(statement, position, bits, operation, amount):
    """The statement, reading one operand through an `xor` or an `add`."""
    operands = operands_of(statement)
    register, offset = re.fullmatch(r"\[?\s*([^+\s\]]+)\s*(\+[^\]]*)?\]?", operands[position]).groups("")
    operands[position] = f"[mutated{offset}]" if operands[position][0] == "[" else "mutated"
    kind = f"{'b' if operation == 'xor' else 'u'}{bits}"
    return (
        f"{{ .reg .b{bits} mutated; {operation}.{kind} mutated, {register}, {amount:#x}; "
        f"{statement['guard'] or ''}{statement['opcode']} {', '.join(operands)}; }}"
    )


def descriptor_positions(statement):
    return [position for position in (1, 2) if operands_of(statement)[position][0] not in "[{"]


def corruptions(statement):
    """Every way to corrupt an MMA, a tensor memory access or a copy that adds."""
    opcode, operands = statement["opcode"], operands_of(statement)
    if opcode.startswith(("wgmma.mma_async", "tcgen05.mma")):
        for position, (field, bit) in itertools.product(
            descriptor_positions(statement), MATRIX_FIELDS.items()
        ):
            change = f"corrupt the {field} of {'DAB'[position]} in"
            yield "descriptor", change, with_operand(statement, position, 64, "xor", bit)
    if opcode.startswith("wgmma.mma_async") and len(operands) == 8 and operands[6] == "1":
        yield (
            "descriptor",
            "stop transposing A in",
            f"{opcode} {', '.join([*operands[:6], '0', operands[7]])};",
        )
    if opcode.startswith("cp.reduce.async.bulk.tensor"):
        yield "reduction", "store in place of", statement[0].replace("cp.reduce", "cp").replace(".add", "")
    if opcode.startswith("tcgen05.mma"):
        for field, bits in INSTRUCTION_FIELDS.items():
            yield "descriptor", f"corrupt the {field} of", with_operand(statement, 3, 32, "xor", bits)
        yield "collector", "reuse an operand in", with_reuse(statement)
    if opcode.startswith(("tcgen05.mma", "tcgen05.ld", "tcgen05.st")):
        for position in (position for position, operand in enumerate(operands) if operand[0] == "["):
            for axis, amount in (("columns", 8), ("lanes", 32 << 16)):
                change = f"shift the {axis} of operand {position} of"
                yield "tmem offset", change, with_operand(statement, position, 32, "add", amount)


def protocol_changes(statement):
    """Every way to make one statement wrong about its peer CTA."""
    opcode, text = statement["opcode"], statement[0]
    if opcode.startswith("barrier.cluster.arrive") and "relaxed" not in opcode:
        yield "relax", text.replace(".arrive", ".arrive.relaxed")
    if opcode.startswith("tcgen05") and "cta_group::2" in opcode and ".mma" not in opcode:
        yield "narrow the group of", text.replace("cta_group::2", "cta_group::1")
    if opcode.startswith("tcgen05.commit") and "multicast" in opcode:
        yield "leave the peer out of", with_operand(statement, 1, 16, "xor", 2)
    if opcode.startswith("bar.red"):  # it is as wrong about the warps that share its rows
        result, *_, condition = operands_of(statement)
        yield "confine to its warp", f"vote.sync.any.pred {result}, {condition}, -1;"
    if opcode.startswith("mbarrier.arrive.shared::cluster"):
        yield "delete", ""


def with_reuse(statement):
    opcode = statement["opcode"]
    plain = opcode.partition(".collector")[0]
    return statement[0].replace(opcode, f"{plain}.collector::{'b0' if '.ws' in opcode else 'a'}::use")


def mutants(ptx, executed):
    """Mutants of the statements on the `executed` lines.

    Each wait, commit and fence is deleted. Each MMA and tensor memory access gets one corruption, and as they
    are unrolled many times, taking the corruptions in rotation covers them all. Each cluster
    barrier becomes a CTA barrier.
    """
    ptx = COMMENT.sub("", ptx)
    turns, leading, arrival = {}, [], None

    def replaced(*edits):
        text = ptx
        for statement, replacement in reversed(edits):
            lines = "\n" * (statement[0].count("\n") - replacement.count("\n"))
            text = text[: statement.start()] + replacement + lines + text[statement.end() :]
        return text

    line, counted = 1, 0
    for statement in STATEMENT.finditer(ptx):
        line, counted = line + ptx.count("\n", counted, statement.start()), statement.start()
        opcode = statement["opcode"]
        if line not in executed:
            continue
        if opcode.startswith(("mbarrier.try_wait", "mbarrier.test_wait")):
            passes = f"{statement['guard'] or ''}mov.pred {operands_of(statement)[0]}, 1;"
            yield Mutant("wait", "delete", line, opcode, replaced((statement, passes)))
        for kind in (kind for kind, prefixes in DELETED.items() if opcode.startswith(prefixes)):
            yield Mutant(kind, "delete", line, opcode, replaced((statement, "")))
        if choices := list(corruptions(statement)):
            family = tuple(change for _, change, _ in choices)
            kind, change, replacement = choices[
                next(turns.setdefault(family, itertools.count())) % len(choices)
            ]
            yield Mutant(kind, change, line, opcode, replaced((statement, replacement)))
        for change, replacement in protocol_changes(statement):
            yield Mutant("cluster", change, line, opcode, replaced((statement, replacement)))
        if opcode.startswith("barrier.cluster.arrive"):
            arrival = statement
        if opcode.startswith("barrier.cluster.wait"):
            confined = replaced((arrival, ""), (statement, "bar.sync 0;"))
            yield Mutant("cluster", "confine to its CTA", line, opcode, confined)
        if opcode.startswith(("wgmma.mma_async", "tcgen05.mma")):
            leading.append((statement, with_operand(statement, 2, 64, "xor", LEADING_OFFSET)))
    # Only a wide MN-major operand uses this field, so one mutant changes it everywhere.
    if leading:
        yield Mutant("descriptor", "corrupt the leading offset of B in", 0, "every MMA", replaced(*leading))


def is_caught(run, mutant, seeds=(0, 1, 2)):
    """`run(ptx, seed=...)` raises `SimulationError` on a fault, and `AssertionError` on a wrong result."""
    try:
        for seed in seeds:
            run(mutant.ptx, seed=seed)
    except SimulationError as error:
        # A mutant that cannot even be decoded says nothing about the checks, unless that is the check.
        assert error.place or not error.statement or "one cta_group" in error.message, (
            f"{mutant} is malformed: {error}"
        )
        return True
    except AssertionError:
        return True
    return False


def mutants_of(case, trace):
    executed = {moment.ptx_line for moment in trace.moments}
    return list(mutants(case.ptx, executed))


def without_named_barriers(case, trace):
    """Delete each barrier of one role's warps that lies in the key loop, and so runs the most often."""
    counts, lines = Counter(moment.ptx_line for moment in trace.moments), case.ptx.split("\n")
    named = [at for at, line in enumerate(lines) if re.search(r"(bar|barrier)\.sync.*,", line)]
    most = max(counts[at + 1] for at in named)
    return [
        Mutant("barrier", "delete", at + 1, "bar.sync", "\n".join([*lines[:at], "", *lines[at + 1 :]]))
        for at in named
        if counts[at + 1] == most
    ]
