"""Parse PTX text into the statements of one entry. Operands stay text until an instruction binds them."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np

from .errors import InvalidLaunch, Unsupported
from .statements import Scope, Statement

SMALL_FLOATS: dict[str, Any] = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}
_COMMENT = re.compile(r'"[^"\n]*"|//[^\n]*|/\*.*?\*/', re.DOTALL)
_FILE = re.compile(r'^\s*\.file\s+(\d+)\s+"([^"]*)"(?:\s+"([^"]*)")?', re.MULTILINE)
_BODY_ITEM = re.compile(
    r"\s*(?:(?P<brace>[{}])|\.loc\s+(?P<file>\d+)\s+(?P<line>\d+)[^\n]*"
    r"|(?P<label>[\w$%]+)\s*:(?!:)|(?P<statement>[^;]*);)"
)
_INSTRUCTION = re.compile(r"(?:@\s*(!?\s*[\w$%]+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s][^,]*")
_VARIABLE = re.compile(
    r"\.(?P<space>shared|global|const|local|param)\s+(?P<attributes>(?:\.\w+\s*(?:\d+\s+)?)+)"
    r"(?P<name>[\w$%]+)\s*(?:\[(?P<count>\d*)\])?\s*(?:=\s*\{?(?P<values>[^};]*))?"
)
_MODULE_VARIABLE = re.compile(
    r"^[ \t]*(?:\.(?:extern|visible|weak)\s+)*(\.(?:shared|global|const)\s[^;]*);", re.MULTILINE
)


@dataclass
class Variable:
    name: str
    space: str
    alignment: int
    element_type: str
    nbytes: int
    values: list[str]


@dataclass
class Entry:
    name: str
    target: str
    parameters: list[Variable]
    variables: list[Variable]
    directives: dict[str, tuple[int, ...]]
    statements: list[Statement] = field(default_factory=list)
    labelled: set[int] = field(default_factory=set)


def type_bits(name: str) -> int:
    """The width of a PTX type such as `u8`, `bf16x2` or `pred`."""
    if name == "pred":
        return 1
    element, _, count = name.partition("x")
    bits = 8 if element in ("e4m3", "e5m2") else int(element.lstrip("bfstu"))
    return bits * int(count or 1)


def split_operands(text: str) -> tuple[str, ...]:
    return tuple(operand.strip() for operand in _OPERAND.findall(text))


def parse(ptx: str, name: str) -> Entry:
    text = _COMMENT.sub(lambda found: found[0] if found[0][0] == '"' else "\n" * found[0].count("\n"), ptx)
    header = re.search(rf"\.entry\s+{re.escape(name)}(?![\w$])\s*(?:\(([^)]*)\))?([^{{]*)\{{", text)
    if header is None:
        names = ", ".join(re.findall(r"\.entry\s+([\w$]+)", text)) or "none"
        raise InvalidLaunch(f"the PTX has no entry '{name}'; its entries: {names}")
    target = re.search(r"\.target\s+(\w+)", text)
    entry = Entry(
        name=name,
        target=target[1] if target else "",
        parameters=[_variable(item) for item in (header[1] or "").split(",") if item.strip()],
        # Declarations at the margin belong to the module; indented ones belong to some entry's body.
        variables=[_variable(found[1]) for found in _MODULE_VARIABLE.finditer(text) if found[0][0] == "."],
        directives={
            directive: tuple(int(number) for number in re.findall(r"\d+", numbers))
            for directive, numbers in re.findall(r"\.(\w+)([\d\s,]*)", header[2])
        },
    )
    files = {
        number: f"{first}/{second}" if second else first for number, first, second in _FILE.findall(text)
    }
    _parse_body(text, header.end(), entry, files)
    return entry


def _variable(text: str) -> Variable:
    found = _VARIABLE.search(text)
    element = found and re.search(r"\.([bfsu]\d+)\b", found["attributes"])
    if not found or not element:
        raise Unsupported(f"cannot read the declaration '{text.strip()}'")
    element_bytes = type_bits(element[1]) // 8
    # In `.param .u64 .ptr .align 1 p`, the alignment is that of the memory pointed to.
    alignment = re.search(r"\.align\s+(\d+)", found["attributes"].partition(".ptr")[0])
    values = [value.strip() for value in (found["values"] or "").split(",") if value.strip()]
    count = 1 if found["count"] is None else int(found["count"] or len(values))
    return Variable(
        found["name"],
        found["space"],
        int(alignment[1]) if alignment else element_bytes,
        element[1],
        count * element_bytes,
        values,
    )


def _parse_body(text: str, position: int, entry: Entry, files: dict[str, str]) -> None:
    scope = Scope(None, 0)
    scopes = 0
    line, counted = 1, 0
    source = None
    label = ""
    while item := _BODY_ITEM.match(text, position):
        position = item.end()
        if item["brace"] == "{":
            scopes += 1
            scope = Scope(scope, scopes)
        elif item["brace"]:
            if scope.parent is None:
                # Falling off the end of an entry returns from it.
                entry.statements.append(
                    Statement(len(entry.statements), line, "}", source, scope, None, "ret")
                )
                return
            scope = scope.parent
        elif item["file"]:
            known = item["file"] in files and item["line"] != "0"
            source = f"{files[item['file']]}:{item['line']}" if known else None
        elif item["label"]:
            label = item["label"]
            scope.labels[label] = len(entry.statements)
            if not label.startswith("$L__tmp"):  # Debug information only; nothing branches there.
                entry.labelled.add(len(entry.statements))
        elif item["statement"]:
            line += text.count("\n", counted, item.start("statement"))
            counted = item.start("statement")
            statement = Statement(len(entry.statements), line, item["statement"], source, scope)
            if statement.text[0] == ".":
                _declare(statement, entry, label)
            else:
                entry.statements.append(_instruction(statement))
    raise Unsupported(f"the body of '{entry.name}' does not end")


def _instruction(statement: Statement) -> Statement:
    found = _INSTRUCTION.fullmatch(statement.text)
    if found is None:
        raise Unsupported("cannot read this statement", statement)
    statement.guard = found[1] and found[1].replace(" ", "")
    statement.opcode = found[2]
    statement.operands = split_operands(found[3])
    return statement


def _declare(statement: Statement, entry: Entry, label: str) -> None:
    directive = re.split(r"[\s.]", statement.text[1:], maxsplit=1)[0]
    scope = statement.scope
    if directive == "reg" and (found := re.fullmatch(r"\.reg\s*\.(\w+)\s+([^.]*)", statement.text)):
        for name in found[2].split(","):
            prefix, ranged, count = name.strip().rstrip(">").partition("<")
            if ranged:
                scope.register_ranges[prefix] = (type_bits(found[1]), int(count))
            else:
                scope.registers[prefix] = type_bits(found[1])
    elif directive == "branchtargets":
        scope.branch_tables[label] = statement.text.replace(",", " ").split()[1:]
    elif directive in ("shared", "local"):
        variable = _variable(statement.text)
        entry.variables = [other for other in entry.variables if other.name != variable.name] + [variable]
    elif directive != "pragma":
        raise Unsupported("unknown directive", statement)
