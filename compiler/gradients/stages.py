"""Cuts gradients into jobs, each of which a program can do in one pass over one axis, or in none.

Whatever a pass needs at every pair of a query and a key is put in an array first. So a pass only multiplies
arrays, works on the pairs, and sums; and all the work on columns is done where there is no loop.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from attnc.dialects.axes import EXTENTS, other_axis, shape_over
from attnc.runtime.signature import Axis

from ..chain import Scratch
from ..graph import KEYS, Node, Output, Scatter, in_order, unsliced, without_repeats
from ..lang.matrices import CONTRACTED_MULTIPLE, MIXED_MULTIPLE
from ..lang.value import Value
from .terms import PAIRS, is_data, spread


@dataclass(frozen=True)
class Job:
    written: Output | Scatter
    resident: str
    streams: bool

    @property
    def roots(self) -> tuple[Node, ...]:
        return self.written.value, *getattr(self.written, "indices", ())

    @property
    def scatters_rows(self) -> bool:
        """Those of the streamed keys."""
        return self.resident == "query" and self.written.value.shape[0] == KEYS

    @property
    def reads(self) -> set[str]:
        return {node.attrs["array"] for node in in_order(*self.roots) if "array" in node.attrs}


def is_carried(node: Node) -> bool:
    return node.op in ("mix", "lse") or (node.op == "reduce" and node.attrs["over"] != "column")


def axis_of(node: Node) -> str:
    return "key" if KEYS in node.shape else "query"


def unscaled(node: Node) -> Node:
    """Leave out a scalar factor that is not computed from columns."""
    return (
        node.args[0]
        if node.op == "mul" and node.args[1].shape == (1, 1) and not is_data(node.args[1])
        else node
    )


class Staging:
    """The jobs, and the arrays that they pass on."""

    def __init__(
        self,
        results: Sequence[Output | Scatter],
        names: Mapping[Node, str],
        axes: Mapping[str, Axis],
        holds_keys: bool = True,
    ) -> None:
        """Unless a pass `holds_keys`, those that hold queries scatter their shares of the mixes over them."""
        self._holds_keys = holds_keys
        self.jobs: list[Job] = []
        self.scratch: list[Scratch] = []
        self._axes, self._new, self._stored = axes, dict[Node, Node](), dict[tuple[Node, str], Node]()
        nodes = [*names, *(node for each in results for node in Job(each, "", False).roots)]
        same = dict(zip(nodes, without_repeats(nodes)))
        self._names = {same[node]: name for node, name in names.items()}
        results = [_rewritten(each, same) for each in results]
        roots = [node for each in results for node in Job(each, "", False).roots]
        uses = Counter([*roots, *(arg for node in in_order(*roots) for arg in node.args)])
        # A sum that only makes a result is stored straight from its accumulator.
        direct = {
            node
            for each in results
            if isinstance(each, Output) and uses[each.value] == 1
            for node in [unscaled(each.value)]
            if node.op == "mix" and uses[node] == 1
        }
        if not holds_keys:
            direct.update(node for node in in_order(*roots) if node.op == "mix" and KEYS in node.shape)
        for node in in_order(*roots):
            rebuilt = replace(node, args=tuple(self._arguments(node)))
            self._new[node] = (
                self._store(node, rebuilt, "f32") if is_carried(node) and node not in direct else rebuilt
            )
        self.jobs += [self._job(each) for each in results]

    def add_in_memory(self, job: Job) -> None:
        """Have the other axis's pass add up a job's mix, in an array that is cleared first."""
        mix = unscaled(whole := job.written.value)
        read = self._store(mix, spread(0.0, mix.shape).node, "f32")
        value = read if whole is mix else replace(whole, args=(read, whole.args[1]))
        added = Output(read.attrs["array"], mix, "f32", adds=True)
        rounded = Job(replace(job.written, value=value), job.resident, False)
        self._replace(job, Job(added, other_axis(job.resident), True), rounded)

    def sum_by_parts(self, job: Job, parts: int) -> None:
        """Have each part of a group's heads write its own sum for a job, and add those up afterwards."""
        assert isinstance(job.written, Output)
        value, stored, name = job.written.value, job.written.stored, f"{job.written.array}_parts"
        batch, tokens, heads = self._sizes(job.resident)
        if value.columns == 1:
            self.scratch.append(Scratch(name, stored, (batch, heads, tokens, str(parts))))
            attrs = {"array": name, "heads_first": True, "optional": False}
            own = [Node("vector", (), "f32", value.shape, {**attrs, "part": part}) for part in range(parts)]
        else:  # it is read as if the parts were more columns
            self.scratch.append(Scratch(name, stored, (batch, tokens, heads, str(parts), str(value.columns))))
            attrs = {"array": name, "stored": stored, "block": None}
            every = Node("operand", (), "f32", (value.shape[0], parts * value.columns), attrs)
            own = [
                Node("slice", (every,), "f32", value.shape, {"start": n * value.columns})
                for n in range(parts)
            ]
        total = replace(job.written, value=reduce(operator.add, map(Value, own)).node)
        self._replace(
            job, replace(job, written=replace(job.written, array=name)), Job(total, job.resident, False)
        )

    def _replace(self, job: Job, *others: Job) -> None:
        self.jobs = [*(each for each in self.jobs if each is not job), *others]

    def _sizes(self, resident: str) -> tuple[str, str, str]:
        """The batch, tokens and heads of an array with a row for each token."""
        axis = self._axes[resident]
        return f"{axis.holder}_size0", f"{axis.holder}_size1", str(axis.heads)

    def _job(self, result: Output | Scatter) -> Job:
        if result.value.shape != PAIRS:
            written = _rewritten(result, self._new)
            if KEYS in result.value.shape and not self._holds_keys:
                return Job(written, "query", True)
            return Job(written, axis_of(result.value), is_carried(unscaled(written.value)))
        assert isinstance(result, Scatter)
        written = _rewritten(result, {node: self._at_pairs(node) for node in (result.value, *result.indices)})
        # A thread holds many elements of few rows, so those of one address should lie along a row.
        by_query = any(node.op == "query" for node in in_order(*result.indices))
        return Job(written, "query" if by_query or not self._holds_keys else "key", True)

    def _arguments(self, node: Node) -> Iterator[Node]:
        for arg in node.args:
            if "rounded" in node.attrs and arg.columns > 1:
                yield self._as_operand(arg, node.attrs["rounded"])
            else:
                yield self._at_pairs(arg) if node.shape == PAIRS or is_carried(node) else self._new[arg]

    def _as_operand(self, node: Node, rounded: str) -> Node:
        (whole, start), end = unsliced(new := self._new[node]), unsliced(new)[1] + new.columns
        is_aligned = not (start % MIXED_MULTIPLE or (end % CONTRACTED_MULTIPLE and end < whole.columns))
        is_plain = whole.op == "operand" and whole.attrs["stored"] == rounded
        return new if is_plain and is_aligned else self._store(node, new, rounded)

    def _at_pairs(self, node: Node) -> Node:
        new = self._new[node]
        if node.shape == PAIRS or new.op == "vector" or not is_data(new):
            return new
        if node.dtype != "f32":
            return replace(node, args=tuple(map(self._at_pairs, node.args)))
        return self._store(node, new, "f32")

    def _store(self, original: Node, value: Node, stored: str) -> Node:
        """Have a job write `value` to a new array, and return what reads it there."""
        if (original, stored) not in self._stored:
            name, (batch, tokens, heads) = self._name(original), self._sizes(axis_of(value))
            shape = shape_over([EXTENTS[axis_of(value)]], value.columns)
            if value.columns == 1:
                self.scratch.append(Scratch(name, stored, (batch, heads, tokens)))
                read = Node(
                    "vector", (), "f32", shape, {"array": name, "heads_first": True, "optional": False}
                )
            else:
                self.scratch.append(Scratch(name, stored, (batch, tokens, heads, str(value.columns))))
                read = Node("operand", (), "f32", shape, {"array": name, "stored": stored, "block": None})
            output = Output(name, spread(Value(value), shape).node, stored, heads_first=value.columns == 1)
            self.jobs.append(Job(output, axis_of(value), is_carried(value)))
            self._stored[original, stored] = read
        return self._stored[original, stored]

    def _name(self, node: Node) -> str:
        taken, name = {each.array for each in self.scratch}, self._names.get(node)
        return name if name and name not in taken else f"{name or 'staged'}{len(taken)}"


def _rewritten(written: Output | Scatter, new: Mapping[Node, Node]) -> Output | Scatter:
    if isinstance(written, Scatter):
        return replace(
            written, value=new[written.value], indices=tuple(new[each] for each in written.indices)
        )
    return replace(written, value=new[written.value])


def rounds(jobs: Sequence[Job]) -> Iterator[list[Job]]:
    """Yield the jobs that may share a launch. Passes wait for as long as other jobs can run, to be fewer."""
    waiting, reads = list(jobs), {id(job): job.reads for job in jobs}
    while waiting:
        unwritten = {job.written.array for job in waiting}
        ready = [job for job in waiting if unwritten.isdisjoint(reads[id(job)])]
        awaited = {array for job in waiting if job.streams for array in reads[id(job)]}
        by_rows = [job for job in ready if not job.streams]
        chosen = by_rows or [job for job in ready if job.written.array in awaited] or ready
        waiting = [job for job in waiting if not any(job is each for each in chosen)]
        for resident in EXTENTS:
            if own := [job for job in chosen if job.resident == resident]:
                yield own
