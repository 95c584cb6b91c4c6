"""A term of a gradient, kept in the form that costs a kernel least."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from attnc.dialects.axes import Shape, shape_over

from ..graph import KEYS, QUERIES, Node, in_order
from ..lang.value import Value, apply, as_value, make, where

PAIRS = (QUERIES, KEYS)
Condition = tuple[Node, bool]  # and the value that it must have


def is_data(node: Node) -> bool:
    """Whether it is more than a function of position."""
    return any(each.op in ("operand", "vector", "row", "mix", "reduce", "lse") for each in in_order(node))


def spread(thing: Any, shape: Shape) -> Value:
    value = as_value(thing)
    return value if value.node.shape == shape else make("broadcast", [value], value.node.dtype, shape)


def only_where(conditions: Sequence[Condition], value: Value) -> Value:
    """The conditions on position go outermost, where they make a mask and empty tiles are skipped."""
    for by_data in (True, False):
        tests = [
            Value(node) if holds else ~Value(node) for node, holds in conditions if is_data(node) == by_data
        ]
        if tests:
            value = where(reduce(lambda a, b: a & b, tests), value, 0)
    return value


def total(value: Value, shape: Shape, over: str) -> Value:
    """Sum a value of `shape` over an axis, or over its columns."""
    kept = shape_over(shape) if over == "column" else (QUERIES, 1) if over == "key" else (1, KEYS)
    return make("reduce", [spread(value, shape)], "f32", kept, kind="sum", over=over)


@dataclass(frozen=True)
class Term:
    """`value` times the scalar `factors` where the `conditions` hold, and exactly 0 elsewhere.

    The factors wait until a sum is over. The conditions wait too, so that they also hide the infinities of a
    branch that was not taken. If `shape` has tokens and the term's node does not, it is yet to be summed.
    """

    value: Value
    shape: Shape
    conditions: tuple[Condition, ...] = ()
    factors: tuple[Node, ...] = ()
    ends_late: bool = (
        False  # `value` is a product whose second side is ready last, so new factors join its first
    )

    def times(self, thing: Any) -> Term:
        other = as_value(thing)
        if other.node.shape == (1, 1):
            return replace(self, factors=(*self.factors, other.node))
        if self.ends_late:
            early, late = map(Value, self.value.node.args)
            return replace(self, value=early * other * late)
        return replace(self, value=self.value * other)

    def given(self, *conditions: Condition) -> Term:
        return replace(self, conditions=tuple(dict.fromkeys((*self.conditions, *conditions))))

    @property
    def unscaled(self) -> Value:
        return spread(only_where(self.conditions, self.value), self.shape)

    @property
    def unmasked(self) -> Value:
        if not self.factors:
            return self.value
        return apply("mul", self.value, reduce(lambda a, b: a * b, map(Value, self.factors)))

    @property
    def whole(self) -> Value:
        return spread(only_where(self.conditions, self.unmasked), self.shape)

    def through(self, value: Value) -> Term:
        """Return the term whose value is a linear function of `unscaled`."""
        return Term(value, value.node.shape, (), self.factors)


def added(terms: Sequence[Term]) -> Term:
    """Add terms of one shape. What they have in common still waits."""
    first = terms[0]
    if len(terms) == 1:
        return first
    conditions = tuple(each for each in first.conditions if all(each in term.conditions for term in terms))
    shares_factors = all(term.factors == first.factors for term in terms)
    values = [
        only_where(
            [each for each in term.conditions if each not in conditions],
            term.value if shares_factors else term.unmasked,
        )
        for term in terms
    ]
    return Term(
        reduce(lambda a, b: a + b, values), first.shape, conditions, first.factors if shares_factors else ()
    )
