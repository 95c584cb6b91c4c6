"""The reverse sweep over a program's graph.

Its results are whole-sequence mathematics again, but with sums over the queries too, and with no regard yet
for what one pass can stream. The call's results are read as arrays, and the rest is computed again.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

from attnc.dialects.axes import columns_of

from ..graph import KEYS, QUERIES, Node, Output, in_order, without_repeats
from ..lang import functions
from ..lang.value import Value, constant, constant_of, make, where
from .rules import RULES, STEPS
from .terms import PAIRS, Condition, Term, added, only_where, spread, total

LOG2_E = math.log2(math.e)
TIE = 2.0**-20  # two programs may round one score differently by this much


@dataclass(frozen=True)
class Read:
    """A table's gradient has `term` added where the program read it."""

    array: str
    term: Term
    indices: tuple[Node, ...]
    by_rows: bool


@dataclass
class Gradients:
    operands: dict[str, Node] = field(default_factory=dict)  # by array. One that is absent is zeros
    reads: list[Read] = field(default_factory=list)
    names: dict[Node, str] = field(default_factory=dict)  # for the arrays that will hold some values


def gradient_name(array: str) -> str:
    return f"d_{array}"


def differentiate(outputs: Sequence[Output], wanted: Collection[str], holds_keys: bool = True) -> Gradients:
    """`wanted` names arrays that the program reads. Each output `x` has its gradient in the array `d_x`.

    Unless some pass `holds_keys`, what is the same for all queries is left to a table's scatter to sum.
    """
    values = without_repeats([output.value for output in outputs])
    outputs = [replace(output, value=value) for output, value in zip(outputs, values)]
    return _Sweep(outputs, wanted, holds_keys).run()


def _array_like(output: Output, array: str, optional: bool = False) -> Value:
    if output.value.columns == 1:
        layout = {"heads_first": output.heads_first, "optional": optional}
        return make("vector", (), "f32", (QUERIES, 1), array=array, **layout)
    return make(
        "operand", (), "f32", (QUERIES, output.value.columns), array=array, stored=output.stored, block=None
    )


def _is_over_keys(node: Node) -> bool:
    return node.op == "mix" or (node.op == "reduce" and node.attrs["over"] == "key")


def _softmax_of(node: Node) -> tuple[Node | None, Node | None]:
    """Return the softmax that a sum over the keys weighs by, and any factor that goes with it."""
    weights = node.args[0]
    if weights.op == "softmax":
        return weights, None
    for own, other in (weights.args, weights.args[::-1]) if weights.op == "mul" else ():
        if own.op == "softmax":
            return own, other
    return None, None


class _Sweep:
    def __init__(self, outputs: Sequence[Output], wanted: Collection[str], holds_keys: bool) -> None:
        self._outputs, self._found, self._holds_keys = outputs, Gradients(), holds_keys
        self._nodes = list(in_order(*(output.value for output in outputs)))
        self._needed: set[Node] = set()
        for node in self._nodes:
            is_moved = node.attrs.get("array") in wanted or not self._needed.isdisjoint(node.args)
            if is_moved and node.dtype == "f32" and node.op not in STEPS:
                self._needed.add(node)
        self._terms: dict[Node, list[Term]] = defaultdict(list)
        self._inner: dict[Node, list[Value]] = defaultdict(list)  # by softmax: what its sums add to `delta`
        self._weights: dict[Node, Term] = {}
        self._shifts: dict[Node, Value] = {}
        self._again: dict[Node, Value] = {}
        self._compute_again()

    def _compute_again(self) -> None:
        """Write each value with no running softmax in it, and with what the call returned read back."""
        saved = {output.value: _array_like(output, output.array) for output in self._outputs}
        lses = {node.args[0]: value for node, value in saved.items() if node.op == "lse"}
        for node in self._nodes:
            value = Value(replace(node, args=tuple(self._again[arg].node for arg in node.args)))
            if node.op == "detach":
                value = self._again[node.args[0]]
            elif node.op == "softmax":
                self._weigh(node, lses[node] if node in lses else make("lse", [value], "f32", (QUERIES, 1)))
            elif node.op == "lse" or (_is_over_keys(node) and node.attrs.get("kind") != "max"):
                value = saved[node] if node in saved else self._summed_again(node, value)
            self._again[node] = value

    def _weigh(self, softmax: Node, lse: Value) -> None:
        """A row that saw no key has an LSE of -inf, and -inf minus itself is NaN."""
        shift = self._shifts[softmax] = where(lse == -math.inf, 0.0, lse * LOG2_E)
        self._found.names[shift.node] = "log_sum"
        scores, conditions = self._unmasked(softmax.args[0])
        self._weights[softmax] = Term(functions.exp2(self._again[scores] * LOG2_E - shift), PAIRS, conditions)

    def _unmasked(self, scores: Node) -> tuple[Node, tuple[Condition, ...]]:
        conditions: list[Condition] = []
        while scores.op == "where" and -math.inf in (
            hidden := [constant_of(Value(x)) for x in scores.args[1:]]
        ):
            holds = hidden[1] == -math.inf
            conditions.append((self._again[scores.args[0]].node, holds))
            scores = scores.args[1 if holds else 2]
        return scores, tuple(conditions)

    def _weights_of(self, node: Node) -> Term:
        """Of a sum over the keys."""
        softmax, factor = _softmax_of(node)
        if softmax is None:
            return Term(self._again[node.args[0]], PAIRS)
        return self._weights[softmax] if factor is None else self._weights[softmax].times(self._again[factor])

    def _summed_again(self, node: Node, plain: Value) -> Value:
        if node.op == "lse":
            return plain
        return Value(replace(plain.node, args=(self._weights_of(node).whole.node, *plain.node.args[1:])))

    def run(self) -> Gradients:
        self._scaled = self._scaled_outputs()
        for output in self._outputs:
            given = _array_like(output, gradient_name(output.array), output.optional)
            self._pass_to(output.value, Term(given, given.node.shape))
        for node in reversed(self._nodes):
            if node.op == "softmax" and node in self._needed:
                self._softmax(node)
                continue
            terms = self._terms.pop(node, [])
            for shape in dict.fromkeys(term.shape for term in terms):
                self._step(node, added([term for term in terms if term.shape == shape]))
        return self._found

    def _scaled_outputs(self) -> dict[Node, Output]:
        """Return the values of which an output is a multiple, and that nothing else uses."""
        uses = Counter(arg for node in self._nodes for arg in node.args)
        uses.update(output.value for output in self._outputs)
        found = {output.value: output for output in self._outputs if uses[output.value] == 1}
        for node in reversed(self._nodes):
            scaled = node.args[: {"mul": 2, "div": 1}.get(node.op, 0)] if node in found else ()
            found.update((arg, found[node]) for arg in scaled if uses[arg] == 1)
        return found

    def _pass_to(self, node: Node, term: Term | None) -> None:
        """Sum over the axes that `node` was broadcast along. A table's scatter sums over the last tokens."""
        if term is None or node not in self._needed:
            return
        if term.shape == PAIRS and node.shape != PAIRS and (self._holds_keys or KEYS not in node.shape):
            term = term.through(total(term.unscaled, PAIRS, "query" if KEYS in node.shape else "key"))
        elif columns_of(term.shape) > 1 and node.columns == 1:
            term = term.through(total(term.unscaled, term.shape, "column"))
        self._terms[node].append(term)

    def _step(self, node: Node, term: Term) -> None:
        arguments = [self._again[arg] for arg in node.args]
        terms: Sequence[Term | None] = ()
        match node.op:
            case "operand":
                self._found.operands[node.attrs["array"]] = term.whole.node
            case "lookup" | "row":
                indices = tuple(argument.node for argument in arguments)
                self._found.reads.append(Read(node.attrs["array"], term, indices, node.op == "row"))
            case "lse":
                self._inner[node.args[0]].append(-term.whole)
            case "contract":
                terms = [term.through(_mix(node, term.unscaled, other)) for other in arguments[::-1]]
            case "slice":
                terms = [term.through(_padded(term.unscaled, node.attrs["start"], node.args[0].columns))]
            case "concat":
                ends = accumulate(arg.columns for arg in node.args)
                terms = [
                    term.through(_columns(term.unscaled, end - x.columns, end))
                    for x, end in zip(node.args, ends)
                ]
            case "reduce" if node.attrs["kind"] == "max":
                terms = [self._to_largest(node, term)]
            case "reduce" if node.attrs["over"] == "column":
                terms = [replace(term, shape=_with_columns(term, node.args[0].columns))]
            case "reduce" | "mix":
                self._sum_over_keys(node, term)
            case _:
                terms = RULES[node.op](term, self._again[node], *arguments)
        for arg, own in zip(node.args, terms):
            self._pass_to(arg, own)

    def _to_largest(self, node: Node, term: Term) -> Term:
        """Ties share the gradient, as in PyTorch's `amax`."""
        over, largest = node.attrs["over"], self._again[node]
        shape = PAIRS if over == "key" else node.args[0].shape
        source, conditions = self._unmasked(node.args[0]) if over == "key" else (node.args[0], ())
        is_largest = (self._again[source] >= largest - abs(largest) * TIE) & (largest > -math.inf)
        conditions = (*conditions, (is_largest.node, True))
        ties = total(only_where(conditions, constant(1.0)), shape, over)
        shape = PAIRS if over == "key" else _with_columns(term, node.args[0].columns)
        return Term(term.unscaled / functions.maximum(ties, 1.0), shape, conditions, term.factors)

    def _sum_over_keys(self, node: Node, term: Term) -> None:
        (softmax, factor), weights, given = _softmax_of(node), self._weights_of(node), term.unscaled
        if node.op == "mix":
            by_values = term.through(_mix(node, weights.unscaled, given))
            self._pass_to(node.args[1], replace(by_values, factors=(*term.factors, *weights.factors)))
            given = make(
                "contract", [given, self._again[node.args[1]]], "f32", PAIRS, rounded=node.attrs["rounded"]
            )
        by_weights = Term(given, PAIRS, (), term.factors)
        if softmax is None:
            self._pass_to(node.args[0], by_weights)
            return
        if factor is not None:
            own = self._weights[softmax]
            self._pass_to(factor, by_weights.times(own.value).given(*own.conditions))
        self._pass_to(softmax, by_weights if factor is None else by_weights.times(self._again[factor]))
        if output := self._scaled.get(node):  # the factor moves from one side to the other
            product = _array_like(output, gradient_name(output.array)) * _array_like(output, output.array)
        else:
            product = term.whole * self._again[node]
        has_columns = product.node.columns > 1
        self._inner[softmax].append(total(product, product.node.shape, "column") if has_columns else product)

    def _softmax(self, node: Node) -> None:
        """dS = P (dP - delta). Delta sums P dP over the keys, and its sums' results give it with no pass."""
        if not self._inner[node]:
            return
        delta = sum(self._inner[node][1:], self._inner[node][0])
        self._found.names[delta.node] = "delta"
        weights, terms = self._weights[node], self._terms.pop(node, [])
        centred = added(terms).whole - delta if terms else -delta
        self._pass_to(self._unmasked(node.args[0])[0], replace(weights.times(centred), ends_late=True))
        for sink in node.args[1:]:
            share = functions.exp2(self._again[sink] * LOG2_E - self._shifts[node])
            self._pass_to(sink, Term(-share * delta, (QUERIES, 1)))


def _mix(product: Node, weights: Value, values: Value) -> Value:
    rows = KEYS if values.node.shape[0] == QUERIES else QUERIES
    return make(
        "mix", [weights, values], "f32", (rows, values.node.columns), rounded=product.attrs["rounded"]
    )


def _with_columns(term: Term, columns: int) -> tuple[int, int]:
    return KEYS if KEYS in term.shape else QUERIES, columns


def _columns(value: Value, start: int, end: int) -> Value:
    if end - start == value.node.columns:
        return value
    return make("slice", [value], "f32", (value.node.shape[0], end - start), start=start)


def _padded(value: Value, start: int, columns: int) -> Value:
    rows = value.node.shape[0]
    before, after = (
        [spread(0.0, (rows, n))] if n else [] for n in (start, columns - start - value.node.columns)
    )
    return make("concat", [*before, value, *after], "f32", (rows, columns))
