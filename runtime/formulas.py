"""Turns a plan's formulas into one Python function. Plans come from files, so their text is checked first."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from attnc.errors import CompileError

from .plan import Formula

Names = Mapping[str, Any]
SCRIPT = "_script"  # among names of which some are unknowns, the `symbolic.Script` that takes their formulas

FUNCTIONS = {"min": min, "max": max, "cdiv": lambda a, b: -(-a // b)}
_SYNTAX = (
    *(ast.Expression, ast.Name, ast.Load, ast.Constant, ast.Call, ast.IfExp),
    *(ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Mod, ast.Div),
    *(ast.UnaryOp, ast.USub, ast.Not, ast.BoolOp, ast.And, ast.Or),
    *(ast.Compare, ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE),
)
NAME = re.compile(r"[a-z][a-z0-9_]*")


def _refusal(formula: object, reason: str) -> CompileError:
    return CompileError(f"the launch plan's formula {formula!r} {reason}; compile the kernel again")


@lru_cache(maxsize=4096)
def parse(formula: Formula) -> tuple[ast.expr, frozenset[str]]:
    """Return the tree of `formula`, which holds only arithmetic, and the names that it reads."""
    try:
        tree = ast.parse(str(formula).strip(), mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise _refusal(formula, "is not an expression") from None
    callees, used = set(), set()
    for node in ast.walk(tree):
        if not isinstance(node, _SYNTAX):
            raise _refusal(formula, f"uses {type(node).__name__}, which formulas may not")
        if isinstance(node, ast.Constant) and not isinstance(node.value, (int, float)):
            raise _refusal(formula, f"holds {node.value!r}, which is not a number")
        if isinstance(node, ast.Call):
            if not (isinstance(node.func, ast.Name) and node.func.id in FUNCTIONS):
                raise _refusal(formula, f"calls something other than {', '.join(FUNCTIONS)}")
            if len(node.args) < 2 or (node.func.id == "cdiv" and len(node.args) > 2):
                raise _refusal(formula, f"gives {node.func.id} {len(node.args)} arguments")
            callees.add(node.func)
        if isinstance(node, ast.Name) and node not in callees:
            if not NAME.fullmatch(node.id) or node.id in FUNCTIONS:
                raise _refusal(formula, f"reads {node.id}, which no call binds")
            used.add(node.id)
    return tree.body, frozenset(used)


@lru_cache(maxsize=4096)
def evaluator(formula: Formula) -> Callable[[Names], tuple[Any, ...]]:
    return compile_formulas([formula])


def compile_formulas(formulas: Sequence[Formula]) -> Callable[[Names], tuple[Any, ...]]:
    """Return a function from a call's names to the value of each formula. A name that is absent is 0."""
    expressions = {formula: ast.unparse(parse(formula)[0]) for formula in dict.fromkeys(formulas)}
    used = {name for formula in expressions for name in parse(formula)[1]}
    lines = ["def evaluate(_names):", "_get = _names.get"]
    lines.append(f"if {SCRIPT!r} in _names: return _names[{SCRIPT!r}].evaluate(_formulas, _names)")
    lines += [f"{name} = _get({name!r}, 0)" for name in sorted(used)]
    lines.append(f"return ({''.join(f'({expressions[formula]}),' for formula in formulas)})")
    scope: dict[str, Any] = {"__builtins__": {}, "_formulas": tuple(formulas), **FUNCTIONS}
    exec("\n    ".join(lines), scope)
    evaluate: Callable[[Names], tuple[Any, ...]] = scope["evaluate"]
    return evaluate
