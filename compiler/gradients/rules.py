"""The derivative of each elementwise op."""

from __future__ import annotations

import math
from collections.abc import Callable

from ..lang import functions
from ..lang.value import Value, constant_of, where
from .terms import Term

LARGEST = 3e38

# From the gradient of the result, the result and the arguments, to a term for each argument.
Rule = Callable[..., tuple[Term | None, ...]]


def _finite(power: Value) -> Value:
    """Where a power overflows and its function does not, as in a sigmoid, the gradient that comes is 0."""
    return functions.minimum(power, LARGEST)


def _chosen(term: Term, own: Value, other: Value, wins: Value) -> Term:
    """Ties share the gradient, as in PyTorch's `maximum`. A constant takes all of it, as in its `relu`."""
    if constant_of(other) is not None:
        return term.given((wins.node, True))
    return term.times(where(wins, 1.0, where(own == other, 0.5, 0.0)))


def _where(term: Term, _: Value, condition: Value, a: Value, b: Value) -> tuple[Term | None, ...]:
    if (known := constant_of(condition)) is not None:
        return (None, term, None) if known else (None, None, term)
    return None, term.given((condition.node, True)), term.given((condition.node, False))


def _power(term: Term, y: Value, base: Value, exponent: Value) -> tuple[Term, Term]:
    by_base = term.times(exponent).times(functions.power(base, exponent - 1.0))
    by_exponent = term.times(y).times(functions.log(base))
    return by_base.given(((exponent != 0).node, True)), by_exponent.given(((base != 0).node, True))


RULES: dict[str, Rule] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, g.times(-1.0)),
    "neg": lambda g, y, x: (g.times(-1.0),),
    "mul": lambda g, y, a, b: (g.times(b), g.times(a)),
    "div": lambda g, y, a, b: (g.times(1.0 / b), g.times(y).times(-1.0 / b)),
    "mod": lambda g, y, a, b: (g, g.times(-(a // b))),
    "max": lambda g, y, a, b: (_chosen(g, a, b, a > b), _chosen(g, b, a, b > a)),
    "min": lambda g, y, a, b: (_chosen(g, a, b, a < b), _chosen(g, b, a, b < a)),
    "abs": lambda g, y, x: (g.times(functions.sign(x)),),
    "exp": lambda g, y, x: (g.times(_finite(y)),),
    "exp2": lambda g, y, x: (g.times(_finite(y)).times(math.log(2)),),
    "log": lambda g, y, x: (g.times(1.0 / x),),
    "log2": lambda g, y, x: (g.times(1.0 / x).times(1 / math.log(2)),),
    "tanh": lambda g, y, x: (g.times(1.0 - y * y),),
    "sqrt": lambda g, y, x: (g.times(functions.rsqrt(x)).times(0.5),),
    "rsqrt": lambda g, y, x: (g.times(y * y * y).times(-0.5),),
    "sin": lambda g, y, x: (g.times(functions.cos(x)),),
    "cos": lambda g, y, x: (g.times(functions.sin(x)).times(-1.0),),
    "pow": _power,
    "where": _where,
}
STEPS = frozenset({"floor", "ceil", "round", "floordiv", "detach"})  # their derivative is 0
