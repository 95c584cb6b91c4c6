"""The parts of an attn program, and when each of its ops can run."""

from __future__ import annotations

from mlir import ir

from attnc.dialects import attn, tile
from attnc.dialects.diagnostics import error_at
from attnc.dialects.traversal import blocks_of, ops_in, users
from attnc.dialects.types import WHOLE_SEQUENCE, shape_of
from attnc.dialects.values import Val

from ..registry import find
from ..rewrite import TERMINATORS, clone, reapply_pointwise

Values = dict[ir.Value, Val]


class Program:
    def __init__(self, function: ir.Operation) -> None:
        outputs, mixes = find(function, attn.Output), find(function, attn.Mix)
        if len(outputs) != 1 or len(mixes) != 1:
            raise error_at(
                function,
                f"the program has {len(mixes)} products with values and {len(outputs)} outputs",
                "help: it needs exactly one of each",
            )
        self.output, self.mix = outputs[0], mixes[0]
        self.depth = shape_of(self.mix.mixed.type)[1]
        self.softmax = attn.Softmax.defining(self.mix.weights)
        for softmax in find(function, attn.Softmax):
            if users(softmax.weights) != [self.mix.op]:
                raise error_at(
                    softmax.op,
                    "a softmax must be multiplied by the values and nothing else",
                    "help: move the other operation before the softmax, or after the product",
                )
        logits = self.softmax.scores if self.softmax else self.mix.weights
        self.mask = attn.Mask.defining(logits)
        self.scores = self.mask.scores if self.mask else logits
        self.operands = find(function, attn.Operand)
        self._sort(ops_in(blocks_of(function)[0]))

    def _sort(self, ops: list[ir.Operation]) -> None:
        self.before_keys: list[ir.Operation] = []
        self.per_key: list[ir.Operation] = []
        self.after_keys: list[ir.Operation] = []
        self.from_scores: set[ir.Value] = set()
        structure = {
            view.op for view in (self.output, self.mix, self.softmax, self.mask, *self.operands) if view
        }
        mixed = {self.mix.mixed}
        for op in ops:
            if op in structure or op.name in TERMINATORS:
                continue
            if mixed.intersection(op.operands):
                mixed.add(op.result)
                self.after_keys.append(op)
            elif shape_of(op.result.type)[1] == WHOLE_SEQUENCE:
                self.per_key.append(op)
            else:
                self.before_keys.append(op)
            if attn.Contract.match(op) or self.from_scores.intersection(op.operands):
                self.from_scores.add(op.result)


def translate(ops: list[ir.Operation], values: Values, indices: dict[str, Val]) -> None:
    """Emit pointwise ops of the program on tiles, adding their results to `values`."""
    for op in ops:
        with op.location:
            if index := attn.Index.match(op):
                values[op.result] = indices[index.of]
            elif len(op.operands) or tile.Lookup.match(op):
                values[op.result] = reapply_pointwise(op, [values[value] for value in op.operands])
            else:
                values[op.result] = Val(clone(op, {}).result)
