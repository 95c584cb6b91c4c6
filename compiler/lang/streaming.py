"""Keeps a program to one pass over the keys.

A value is *late* if it needs every key, as a softmax's weights and a sum over the keys do. Weights that are
late can still be streamed if they are a sum of terms, each of them a softmax, times a factor that is not
late, times a late one that is the same for every key. The last moves outside the sum.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from ..graph import KEYS, QUERIES, Node, in_order
from . import functions
from .lines import trace_error
from .value import Value, apply, cast, constant, constant_of, describe_shape, known_columns, make, where

MOST_TERMS = 8
_TWO_CALLS = (
    "multiply or divide by it instead, or apply it after `@ v`; or return it from a first call, "
    "and read it as a table in a second"
)
_WEIGHTS_AGAIN = (
    "get the LSE from a first call, and in a second write the weights as "
    "exp(scores - lse[at.batch, at.head, at.query - at.q_offset]), where lse is a table"
)


class _Term(NamedTuple):
    """The product of those that are not None."""

    softmax: Value | None = None
    by_key: Value | None = None
    by_query: Value | None = None


def is_carried(node: Node) -> bool:
    """Whether it reduces over the keys."""
    return node.op in ("softmax", "mix") or (node.op == "reduce" and node.attrs["over"] == "key")


def late_nodes(*roots: Node) -> set[Node]:
    late: set[Node] = set()
    for node in in_order(*roots, stop=is_carried):
        if is_carried(node) or not late.isdisjoint(node.args):
            late.add(node)
    return late


def require_early(value: Value, subject: str) -> None:
    if late := late_nodes(value.node):
        has_weights = any(node.op == "softmax" for node in late)
        raise trace_error(
            f"{subject} depends on a result over all the keys, which would take a second pass over them",
            _WEIGHTS_AGAIN if has_weights else "return that result from a first call, and read it as a table",
        )


def softmax(scores: Value, sink: Value | None) -> Value:
    node = scores.node
    if sink is None and node.op == "sub" and KEYS not in node.args[1].shape and late_nodes(node.args[1]):
        scores = Value(node.args[0])  # as in s - s.max(), which changes nothing
    arguments = [scores] if sink is None else [scores, sink]
    for argument in arguments:
        require_early(argument, "a softmax's argument")
    return make("softmax", arguments, "f32", (QUERIES, KEYS))


def lse(weights: Value) -> Value:
    return make("lse", [weights], "f32", (QUERIES, 1))


def summed(weights: Value, add_up: Callable[[Value], Value]) -> Value:
    """`add_up` is linear, sums over the keys, and takes only what the graph allows."""
    late = late_nodes(weights.node)
    if not late:
        return add_up(weights)
    terms: dict[Node, list[_Term]] = {}
    for node in in_order(
        weights.node, stop=lambda node: node not in late or KEYS not in node.shape or is_carried(node)
    ):
        terms[node] = _gathered(_terms_of(node, late, terms), node)
    sums = []
    for term in terms[weights.node] or [_Term(by_key=constant(0.0))]:
        inside = _times(term.softmax, term.by_key)
        sums.append(_times(add_up(constant(1.0) if inside is None else inside), term.by_query))
    return reduce(lambda a, b: apply("add", a, b), sums)  # type: ignore[return-value]


def _times(a: Value | None, b: Value | None) -> Value | None:
    return b if a is None else a if b is None else apply("mul", a, b)


def _or_one(factor: Value | None) -> Value:
    return constant(1.0) if factor is None else factor


def _terms_of(node: Node, late: set[Node], known: dict[Node, list[_Term]]) -> list[_Term]:
    value = Value(node)
    if KEYS not in node.shape:
        return [] if constant_of(value) == 0 else [_Term(by_query=value)]
    if node not in late:
        return [_Term(by_key=value)]
    if node.op == "softmax":
        return [_Term(value)]
    first, *others = (known[arg] for arg in node.args)
    if node.op in ("add", "sub", "neg"):
        negated = [term._replace(by_query=-_or_one(term.by_query)) for term in [first, *others][-1]]
        return negated if node.op == "neg" else first + (others[0] if node.op == "add" else negated)
    if node.op == "mul" and not all(
        any(term.softmax is not None for term in side) for side in (first, *others)
    ):
        return [_Term(*map(_times, a, b)) for a in first for b in others[0]]
    if node.op == "div" and len(others[0]) == 1 and others[0][0].softmax is None:
        inverse = [None if factor is None else 1.0 / factor for factor in others[0][0]]
        return [_Term(*map(_times, term, inverse)) for term in first]
    if node.op == "where" and not (node.args[0] in late and KEYS in node.args[0].shape):
        condition = Value(node.args[0])
        return [_only(kept, term) for kept, terms in zip((condition, ~condition), others) for term in terms]
    if node.op == "exp" and (shifted := node.args[0]).op == "sub":
        scores, shift = map(Value, shifted.args)
        if scores.node not in late and KEYS not in shift.node.shape:  # a softmax written by hand
            weights = softmax(scores, None)
            return [_Term(weights, by_query=functions.exp(lse(weights) - shift))]
    if not any(arg.op == "softmax" for arg in in_order(node, stop=is_carried)):
        subject, remedy = "a result over all the keys is complete only after the last one", _TWO_CALLS
    else:
        subject, remedy = "a softmax is complete only after the last key", _WEIGHTS_AGAIN
    raise trace_error(f"{subject}, so `{node.op}` cannot use it at each key", remedy, node.line)


def _only(condition: Value, term: _Term) -> _Term:
    if KEYS in condition.node.shape:
        return term._replace(by_key=where(condition, _or_one(term.by_key), 0.0))
    return term._replace(by_query=where(condition, _or_one(term.by_query), 0.0))


def _gathered(terms: list[_Term], node: Node) -> list[_Term]:
    """Add up the terms that differ only in their factors by key."""
    found: dict[tuple[Node | None, ...], _Term] = {}
    for term in terms:
        key = tuple(None if part is None else part.node for part in (term.softmax, term.by_query))
        if key in found:
            term = term._replace(by_key=_or_one(found[key].by_key) + _or_one(term.by_key))
        found[key] = term
    if len(found) > MOST_TERMS:
        message = f"these weights make {len(found)} sums over the keys, and the limit is {MOST_TERMS}"
        raise trace_error(message, "make several calls", node.line)
    return list(found.values())


def as_output(result: Value, line: tuple[str, int]) -> Value:
    if KEYS in result.node.shape or result.transposed:
        raise trace_error(
            f"the program returns {describe_shape(result.node.shape, result.transposed)}, "
            "and an output has a row for each query, with no entry for each key",
            "return weights @ v, or a reduction such as x.sum(-1, keepdims=True)",
            line,
        )
    known_columns(result)
    return cast(result, "f32")


def check_reads_keys(nodes: list[Node], line: tuple[str, int]) -> None:
    if not any(map(is_carried, nodes)):
        raise trace_error("the program's result does not depend on the keys", "return weights @ v", line)


def is_mergeable(output: Node) -> bool:
    """Whether results over disjoint keys merge by their LSEs: it is a softmax's mix, times early factors."""
    late = late_nodes(output)
    while output.op in ("mul", "div") and sum(arg in late for arg in output.args) == 1:
        if output.op == "div" and output.args[1] in late:
            return False
        output = next(arg for arg in output.args if arg in late)
    return output.op == "mix" and bool(late_nodes(output.args[0]))
