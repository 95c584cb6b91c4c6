"""Which instructions a warp can reach.

Machine code has no names of roles. It branches on the warp's number, so following the few instructions that
compute and compare that number finds each role's code.
"""

from __future__ import annotations

import operator
import re

from attnc.dialects.layout import WARP_LANES

from .sass import Code, Instruction, is_one_of

Known = dict[str, int]  # registers and predicates that hold the same known value on every way here

_FIXED = {"RZ": 0, "URZ": 0, "PT": 1, "UPT": 1}
_PREDICATE = re.compile(r"U?P[\dT]")
_REGISTER = re.compile(r"(U?R)(\d+)")
_COMPARISONS = {name: getattr(operator, name.lower()) for name in ("LT", "LE", "GT", "GE", "EQ", "NE")}


def reachable(code: Code, warp: int) -> frozenset[int]:
    states: dict[int, Known] = {0: {"SR_TID.X": warp * WARP_LANES}}
    pending = [0]
    while pending:
        instruction, before = code[position := pending.pop()], states[position]
        after = _execute(instruction, before)
        for successor in _successors(instruction, before):
            old = states.get(successor)
            new = after if old is None else dict(old.items() & after.items())
            if new != old:
                states[successor] = new
                pending.append(successor)
    return frozenset(states)


def _value(operand: str, known: Known) -> int | None:
    name = operand.removesuffix(".reuse")
    if name.startswith("!"):
        return None if (value := _value(name[1:], known)) is None else 1 - value
    return int(name, 16) if name.startswith("0x") else _FIXED.get(name, known.get(name))


def _successors(instruction: Instruction, known: Known) -> tuple[int, ...]:
    if instruction.kind not in ("BRA", "EXIT") or instruction.following is None:
        return instruction.successors
    conditions = [_value(name, known) for name in (instruction.guard, *instruction.operands[:-1]) if name]
    if 0 in conditions:
        return (instruction.following,)
    return instruction.successors if None in conditions else instruction.jumps


def _execute(instruction: Instruction, known: Known) -> Known:
    written = _written(instruction)
    after = {name: value for name, value in known.items() if name not in written}
    if written and not instruction.guard and (result := _result(instruction, known)) is not None:
        after[instruction.operands[instruction.kind == "SHFL"]] = result
    return after


def _written(instruction: Instruction) -> set[str]:
    """Perhaps more than it writes: forgetting is safe."""
    if instruction.kind == "BRA":
        return set()
    first, *others = instruction.operands
    written = {first, *(name for name in others[:2] if _PREDICATE.fullmatch(name))}
    has_two_results = _PREDICATE.fullmatch(first) and instruction.kind in ("SHFL", "LOP3", "ULOP3", "ELECT")
    if register := _REGISTER.fullmatch(others[0] if has_two_results else first):
        is_wide = re.search(r"\.(64|WIDE)|^CS2R", instruction.opcode)
        width = 256 if re.search(r"MMA|^LDTM", instruction.opcode) else 2 if is_wide else 1
        width = 4 if re.search(r"\.128|^LDSM", instruction.opcode) else width
        written |= {f"{register[1]}{int(register[2]) + offset}" for offset in range(width)}
    return written - _FIXED.keys()


def _result(instruction: Instruction, known: Known) -> int | None:
    opcode, values = instruction.opcode, [_value(operand, known) for operand in instruction.operands]
    if instruction.kind in ("S2R", "MOV", "UMOV", "R2UR"):
        return values[-1]
    if is_one_of(opcode, "SHFL.IDX"):  # the warp's number is the same in every lane
        return values[2]
    match opcode.removeprefix("U").split("."), values[1:]:
        case ["IMAD", *_], [0, 0, source] if "WIDE" not in opcode:
            return source
        case ["SHF", "R", _, "HI"], [0, int(shift), int(source)] if shift >= 5:  # which drops the lane
            return source >> shift
        case ["ISETP", test, *_, "AND"], [1, int(a), int(b), 1] if test in _COMPARISONS:
            return int(_COMPARISONS[test](a, b))
        case ["PLOP3", "LUT"], [1, int(a), int(b), int(c), int(table), _]:
            return table >> (4 * a + 2 * b + c) & 1
    return None
