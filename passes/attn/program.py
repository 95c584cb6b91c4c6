"""The parts of an attn program, and where each runs: before the streaming loop, in it, or after."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from mlir import ir

from attnc.dialects import attn, tile
from attnc.dialects.axes import EXTENTS, columns_of, other_axis
from attnc.dialects.diagnostics import error_at
from attnc.dialects.traversal import blocks_of, definer, ops_in, users
from attnc.dialects.types import shape_of

from ..registry import find
from ..rewrite import TERMINATORS, producers
from .states import Contribution, Mix, RowMaximum, RowShares, RowSum, Scattered, Softmax, State, Sum


def width_of(value: ir.Value) -> int:
    return columns_of(shape_of(value.type))


def unsliced(value: ir.Value) -> tuple[ir.Value, int]:
    """Return what `value` is some columns of, and the first of them."""
    start = 0
    while piece := tile.Slice.defining(value):
        value, start = piece.source, start + piece.start
    return value, start


def array_of(value: ir.Value) -> str:
    """What steps call a value with columns: the first array that it is made from."""
    ops = producers([value])
    reads: list[attn.Operand | attn.Row] = [
        *filter(None, map(attn.Operand.match, ops)),
        *filter(None, map(attn.Row.match, ops)),
    ]
    return str(reads[0].array)


def contractions(op: ir.Operation | None) -> list[attn.Contract]:
    """Return the terms of a contraction, or of a sum of nothing else: an MMA adds them for free."""
    terms, pending = [], [op]
    while pending:
        op = pending.pop()
        if contract := attn.Contract.match(op):
            terms.append(contract)
        elif op is not None and op.name == "arith.addf" and all(len(users(x)) == 1 for x in op.operands):
            pending += [definer(value) for value in reversed(list(op.operands))]
        else:
            return []
    return terms


class Program:
    def __init__(self, function: ir.Operation, resident: str) -> None:
        self.resident, self.streamed = EXTENTS[resident], EXTENTS[other_axis(resident)]
        outputs, self.operands = find(function, attn.Output), find(function, attn.Operand)
        self.outputs = [output for output in outputs if not output.adds]
        added = {definer(output.value): output for output in outputs if output.adds}
        self.data: set[ir.Value] = set()  # what is not just a function of position
        self.late: set[ir.Value] = set()  # what is known only after the loop
        self.states: list[State] = []
        self.before: list[ir.Operation] = []  # the functions of resident positions
        self.per_pair: list[ir.Operation] = []  # what varies along the streamed axis, and has no columns
        self._weights: dict[ir.Value, tuple[Softmax, ir.Value | None]] = {}  # a softmax's, times a factor
        self.row_scatters: list[attn.Scatter] = []  # those after the loop
        self.row_shares, shared = self._find_row_shares(function)
        for op in (op for op in ops_in(blocks_of(function)[0]) if op not in shared):
            if op in added:
                self.states.append(Contribution(added[op]))
            elif (scatter := attn.Scatter.match(op)) and self.streamed in shape_of(scatter.value.type):
                self.states.append(Scattered(scatter))
            elif scatter:
                self.row_scatters.append(scatter)
            elif op.name not in TERMINATORS and not (attn.Output.match(op) or attn.Mask.match(op)):
                self._sort(op)
        self.products = {op: terms for op in self.per_pair if (terms := contractions(op))}
        for inner in {
            definer(x) for op, terms in self.products.items() if len(terms) > 1 for x in op.operands
        }:
            self.per_pair.remove(inner)
            del self.products[inner]
        self._check_outputs()
        self._name_steps()

    def _find_row_shares(self, function: ir.Operation) -> tuple[RowShares | None, set[ir.Operation]]:
        """Also return its own ops, which have no place before, in or after the loop's work on pairs."""
        scatters = [x for x in find(function, attn.Scatter) if shape_of(x.value.type)[0] == self.streamed]
        if not (scatters := [scatter for scatter in scatters if width_of(scatter.value) > 1]):
            return None, set()
        self.states.append(state := RowShares(scatters))
        own = {op for op in state.ops if self.streamed in shape_of(op.result.type)}
        return state, {*own, *(each.op for each in scatters), *(each.op for each in state.mixes)}

    def _sort(self, op: ir.Operation) -> None:
        value, shape = op.result, shape_of(op.result.type)
        if attn.Operand.match(op) or attn.Row.match(op) or not self.data.isdisjoint(op.operands):
            self.data.add(value)
        weights = [each for each in op.operands if each in self._weights]
        if self.streamed in shape and not self.late.isdisjoint(op.operands):
            raise error_at(op, "this needs a reduction's result at each step of it", "help: make two calls")
        if softmax := attn.Softmax.match(op):
            self.states.append(state := Softmax(softmax))
            self._weights[value] = state, None
        elif attn.Lse.match(op):
            self._weights[op.operands[0]][0].lses.append(value)
            self.late.add(value)
        elif self._is_carried(op):
            self._carry(op)
        elif op.name == "arith.mulf" and len(weights) == 1 and self._weights[weights[0]][1] is None:
            self._weights[value] = self._weights[weights[0]][0], op.operands[op.operands[0] == weights[0]]
        elif weights:
            raise error_at(
                op,
                "a softmax can only be multiplied by one factor, and summed",
                "help: move the other operation before the softmax, or after the sum",
            )
        elif not self.late.isdisjoint(op.operands):
            self.late.add(value)
        elif width_of(value) == 1 and self.streamed in shape:
            self.per_pair.append(op)
        elif width_of(value) == 1 and value not in self.data:
            self.before.append(op)

    def _is_carried(self, op: ir.Operation) -> bool:
        reduction = attn.Reduce.match(op)
        if not (attn.Mix.match(op) or (reduction and reduction.over != "column")):
            return False
        if self.resident not in shape_of(op.result.type):
            raise error_at(op, "this reduces over the resident axis", "help: make the other axis resident")
        return True

    def _carry(self, op: ir.Operation) -> None:
        softmax, factor = self._weights.get(op.operands[0], (None, op.operands[0]))
        state: State
        if mix := attn.Mix.match(op):
            state = Mix(mix, softmax, factor)
        elif attn.Reduce(op).kind == "sum":
            state = RowSum(op, softmax, factor)
        elif softmax is None:
            state = RowMaximum(op)
        else:
            raise error_at(op, "a softmax's weights can only be summed", "help: take the scores' maximum")
        self.states.append(state)
        self.late.add(op.result)

    def _check_outputs(self) -> None:
        for output in self.outputs:
            if self.streamed in shape_of(output.value.type):
                raise error_at(output.op, "an output cannot have the streamed axis", "help: reduce over it")
            if output.partials:
                (softmax,), (mix,) = self.softmaxes, self.mixes
                mix.result, mix.partials, softmax.partials = (
                    output.value,
                    output.partials[:1],
                    output.partials[1:],
                )

    def _name_steps(self) -> None:
        """Label the products and the states, where there are several."""
        streamed_sides = {op: array_of(self.sides(terms[0])[1]) for op, terms in self.products.items()}
        self.product_labels = dict(zip(streamed_sides, _labels(streamed_sides.values())))
        named = [state for state in self.states if not (isinstance(state, Softmax) and state.members)]
        names = (array_of(x.values) if isinstance(x, (Mix, Contribution)) else x.kind for x in named)
        for state, label in zip(named, _labels(names)):
            state.label = label
        self.pair_labels: dict[ir.Operation, str] = {}
        for number, state in enumerate(self.states):
            state.partials = state.partials or [f"partial{number}_{part}" for part in state.parts]
            if isinstance(state, Softmax) and state.members:
                state.label = state.members[0].label
            if state.label:
                found = producers(state.inputs, stop=lambda value: definer(value) in self.pair_labels)
                self.pair_labels.update(dict.fromkeys(found, state.label))
                for op in self.per_pair:  # so that what they read need not stay in registers for a later step
                    read = [x for x in op.operands if x in self.data]
                    if read and all(definer(x) in self.pair_labels for x in read) and op not in self.products:
                        self.pair_labels.setdefault(op, state.label)

    @property
    def softmaxes(self) -> list[Softmax]:
        return [state for state in self.states if isinstance(state, Softmax)]

    @property
    def mixes(self) -> list[Mix]:
        return [state for state in self.states if isinstance(state, Mix)]

    @property
    def mixes_keys(self) -> bool:
        """Whether one array is both contracted with the resident rows, and mixed."""
        keys = {array_of(self.sides(term)[1]) for terms in self.products.values() for term in terms}
        return any(array_of(mix.values) in keys for mix in self.mixes)

    @property
    def contributions(self) -> list[Contribution]:
        return [state for state in self.states if isinstance(state, Contribution)]

    @property
    def sums(self) -> list[Sum]:
        """The states that have a value: not the softmaxes, nor those that are kept in memory."""
        return [state for state in self.states if isinstance(state, Sum)]

    @property
    def reduced_before(self) -> list[ir.Value]:
        """The values with no columns that the loop reads, and that are reduced from the resident rows'."""
        read = (value for op in self.per_pair if op not in self.products for value in op.operands)
        found = (
            x for x in read if x in self.data and width_of(x) == 1 and self.streamed not in shape_of(x.type)
        )
        return list(dict.fromkeys(found))

    @property
    def step_words(self) -> set[str]:
        labels = [*self.product_labels.values(), *(state.label for state in self.states)]
        arrays = {
            read.array for op in self.data if (read := attn.Operand.defining(op) or attn.Row.defining(op))
        }
        arrays.update(vector.array for vector in map(attn.Vector.match, self.per_pair) if vector)
        return arrays | {label[1:] for label in labels if label}

    def sides(self, contract: attn.Contract) -> tuple[ir.Value, ir.Value]:
        """Return the resident operand, and the streamed one."""
        sides = contract.queries, contract.keys
        return sides if shape_of(sides[0].type)[0] == self.resident else (sides[1], sides[0])

    def after(self, roots: Iterable[ir.Value]) -> list[ir.Operation]:
        """Return the ops between the states and `roots`."""
        finals = {value for state in self.sums for value in (state.op.result, state.result)}
        finals.update(lse for softmax in self.softmaxes for lse in softmax.lses)
        return producers(roots, stop=finals.__contains__)


def _labels(names: Iterable[str]) -> list[str]:
    """What a step's name ends with: nothing for an only one, else ".v", ".v2" and so on."""
    seen: Counter[str] = Counter()
    labels = []
    for name in names:
        seen[name] += 1
        labels.append(f".{name}{seen[name] if seen[name] > 1 else ''}")
    return labels if len(labels) > 1 else [""] * len(labels)
