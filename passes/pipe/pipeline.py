"""Software-pipeline key loops: lagging steps work on the previous tile.

Requires: a loop that runs at least once, whose ops all have steps, the lagging ones last.
Ensures:  the first tile's leading steps precede the loop and the last tile's lagging steps follow it.
          In between, the steps of two tiles alternate in the role's order.
Rejects:  a value carried from a lagging step to a leading one.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from attnc.dialects import pipe, tile
from attnc.dialects.control import ForLoop, build_for
from attnc.dialects.creation import before, step_of
from attnc.dialects.diagnostics import error_at
from attnc.dialects.traversal import definer, inputs, ops_in
from attnc.dialects.values import Val, constant_of

from ..analysis.slots import whole_slot
from ..analysis.steps import Steps, streaming_loops
from ..registry import Kernel, register_pass
from ..rewrite import ValueMap, clone, erase_dead_code, replace


@register_pass("pipeline")
def pipeline(kernel: Kernel) -> None:
    for loop in streaming_loops(kernel.module.operation):
        for op in loop.ops:
            if op.name == "arith.constant":
                op.move_before(loop.op)
    for loop in streaming_loops(kernel.module.operation):
        steps = Steps(kernel.schedule)
        if {steps.lag(op) for op in loop.ops} == {0, 1}:
            _Pipeliner(loop, steps).run()
    erase_dead_code(kernel.module.operation)


class _Pipeliner:
    def __init__(self, loop: ForLoop, steps: Steps) -> None:
        self.loop, self.steps = loop, steps
        self.stages = [[op for op in loop.ops if steps.lag(op) == lag] for lag in (0, 1)]
        self.carried_lag = [steps.lag(op) if (op := definer(v)) in loop.ops else 0 for v in loop.yielded]
        late = {value for value, lag in zip(loop.carried, self.carried_lag, strict=True) if lag}
        for op in self.stages[0]:
            if late.intersection(inputs(op)):
                raise error_at(
                    op,
                    f"{step_of(op)} needs a lagging step's result for the previous tile",
                    "help: make it lag too",
                )
        early = {loop.index, *loop.carried, *(value for op in self.stages[0] for value in op.results)} - late
        self.crossing = list(dict.fromkeys(v for op in self.stages[1] for v in inputs(op) if v in early))

    def _advance(self, ops: list[ir.Operation], index: ir.Value, state: Sequence[ir.Value]) -> list[ir.Value]:
        """Run `ops`, of either stage or both. `state` is the carried values, then the crossing ones."""
        loop = self.loop
        carried: ValueMap = dict(zip(loop.carried, state, strict=False))
        crossed = dict(zip(self.crossing, state[len(carried) :], strict=False))
        mappings = [{**carried, loop.index: index}, {**carried, **crossed}]
        for op in ops:
            clone(op, mappings[self.steps.lag(op)])
        ran = {self.steps.lag(op) for op in ops}
        outcomes = zip(loop.yielded, self.carried_lag, state, strict=False)
        updated = [mappings[lag].get(new, new) if lag in ran else old for new, lag, old in outcomes]
        return updated + ([mappings[0][value] for value in self.crossing] if 0 in ran else [])

    def run(self) -> None:
        loop, first = self.loop, constant_of(self.loop.lower)
        if first is None:
            raise error_at(loop.op, "a pipelined loop must count from a constant")
        interleaved = sorted(loop.ops, key=self.steps.position)
        with before(loop.op):
            state = self._advance(self.stages[0], loop.lower, loop.initial)

            def body(index: Val, *carried: Val) -> list[ir.Value]:
                return self._advance(interleaved, index.ssa, [value.ssa for value in carried])

            steady = build_for(first + 1, loop.upper, state, body)
            steady.attributes[tile.STREAM] = loop.op.attributes[tile.STREAM]
            self._release_early()
            results = self._advance(self.stages[1], loop.lower, list(steady.results))
        replace(loop.op, results)

    def _release_early(self) -> None:
        """A slot that only leading steps read, throughout the loop, need not wait for the lagging ones."""
        ops = ops_in(self.loop.op.block)
        read_late = {whole_slot(value) for op in self.stages[1] for value in inputs(op)}
        for op in ops[ops.index(self.loop.op) + 1 :]:
            release = pipe.Release.match(op)
            if release is None:
                break
            if release.slot not in read_late:
                op.move_before(self.loop.op)
