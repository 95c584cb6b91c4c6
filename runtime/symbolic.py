"""Runs the binding of a call on sizes that write down what is done to them.

Each size has its present value, so the code takes the branches that it would. What is written down is Python
that does the same arithmetic for other values, and returns False where they would take another branch.
"""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

from .formulas import FUNCTIONS, Names, evaluator, parse
from .plan import Formula

_VARIABLE = re.compile(r"\bs\d+\b")
_WORD = re.compile(r"(?<![\w.])[a-z][a-z0-9_]*")


def _arithmetic(sign: str, compute: Callable[[Any, Any], Any], reflected: bool = False) -> Any:
    def method(self: Size, other: Any) -> Any:
        if not isinstance(other, (Size, int, float)):
            return NotImplemented
        left, right = (other, self) if reflected else (self, other)
        value, texts = compute(value_of(left), value_of(right)), (text_of(left), text_of(right))
        if sign == "==" and texts[0] == texts[1]:
            return True
        if (sign, text_of(other)) in (("*", "1"), ("+", "0")):
            return self
        return self.script.computed(f" {sign} ".join(texts), value)

    return method


class Size:
    """It is no `int`, so that nothing can read its value unseen."""

    __slots__ = ("script", "text", "value")

    def __init__(self, script: Script, text: str, value: Any) -> None:
        self.script, self.text, self.value = script, text, value

    __add__, __radd__ = _arithmetic("+", operator.add), _arithmetic("+", operator.add, True)
    __sub__, __rsub__ = _arithmetic("-", operator.sub), _arithmetic("-", operator.sub, True)
    __mul__, __rmul__ = _arithmetic("*", operator.mul), _arithmetic("*", operator.mul, True)
    __mod__, __rmod__ = _arithmetic("%", operator.mod), _arithmetic("%", operator.mod, True)
    __floordiv__ = _arithmetic("//", operator.floordiv)
    __rfloordiv__ = _arithmetic("//", operator.floordiv, True)
    __lt__, __le__ = _arithmetic("<", operator.lt), _arithmetic("<=", operator.le)
    __gt__, __ge__ = _arithmetic(">", operator.gt), _arithmetic(">=", operator.ge)
    __eq__ = _arithmetic("==", operator.eq)

    def __neg__(self) -> Any:
        return 0 - self

    def __bool__(self) -> bool:
        self.script.require(self.text if self.value else f"not {self.text}")
        return bool(self.value)

    def pinned(self) -> Any:
        """Return the value, which every later call must then have too."""
        self.script.require(f"{self.text} == {self.value!r}")
        return self.value

    __index__ = pinned

    def __hash__(self) -> int:
        return hash(self.pinned())


def value_of(number: Any) -> Any:
    return number.value if isinstance(number, Size) else number


def text_of(number: Any) -> str:
    if isinstance(number, Size):
        return number.text
    return f"({number!r})" if number < 0 else repr(number)


class Script:
    def __init__(self) -> None:
        self._steps: dict[tuple[str, bool], Size | None] = {}  # by expression, and whether it is a condition
        self._count = 0

    def unknown(self, value: Any) -> Size:
        self._count += 1
        return Size(self, f"s{self._count}", value)

    def computed(self, expression: str, value: Any) -> Size:
        size = self._steps.get((expression, False))
        if size is None:
            size = self._steps[expression, False] = self.unknown(value)
        return size

    def require(self, condition: str) -> None:
        self._steps[condition, True] = None

    def evaluate(self, formulas: Sequence[Formula], names: Names) -> tuple[Any, ...]:
        """A formula is written down whole, so that its own branches bind no later call."""
        return tuple(self._formula(formula, names) for formula in formulas)

    def _formula(self, formula: Formula, names: Names) -> Any:
        tree, used = parse(formula)
        read = {name: names.get(name, 0) for name in used}
        if isinstance(tree, ast.Name):
            return read[tree.id]
        (value,) = evaluator(formula)({name: value_of(each) for name, each in read.items()})
        if not any(isinstance(each, Size) for each in read.values()):
            return value
        text = _WORD.sub(
            lambda word: text_of(read[word[0]]) if word[0] in read else word[0], ast.unparse(tree)
        )
        return self.computed(text, value)

    def lines(self, later: Iterable[str]) -> list[str]:
        """Return the conditions, with the steps that they or the `later` lines need."""
        needed, lines = set(_VARIABLE.findall(" ".join(later))), []
        for (expression, _), size in reversed(self._steps.items()):
            if size is None or size.text in needed:
                needed.update(_VARIABLE.findall(expression))
                step = (
                    f"if not ({expression}): return False" if size is None else f"{size.text} = {expression}"
                )
                lines.append(step)
        return lines[::-1]


def define(parameters: str, lines: Iterable[str], values: Sequence[Any]) -> Callable[..., Any]:
    """Return the function with this body, in which `_0` and so on are `values`."""
    return _maker(parameters, "\n        ".join(lines), len(values))(*values)  # type: ignore[no-any-return]


@lru_cache(maxsize=256)
def _maker(parameters: str, body: str, count: int) -> Any:
    values = ", ".join(f"_{index}" for index in range(count))
    source = f"def make({values}):\n    def made({parameters}):\n        {body}\n    return made"
    scope: dict[str, Any] = dict(FUNCTIONS)
    exec(compile(source, "<attnc call>", "exec"), scope)
    return scope["make"]


class Held(list[Any]):
    """The values that generated code reads. Calling it adds one, and returns its name there."""

    def __call__(self, value: Any) -> str:
        self.append(value)
        return f"_{len(self) - 1}"
