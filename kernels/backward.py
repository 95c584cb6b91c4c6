"""A program's backward pass, as a chain of programs with their default schedules, and its call's arrays."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from attnc.compiler.chain import Chain, Fill, Stage
from attnc.compiler.gradients.stages import Job, Staging, axis_of, rounds, unscaled
from attnc.compiler.gradients.sweep import differentiate, gradient_name
from attnc.compiler.gradients.tables import Table, accumulate
from attnc.compiler.gradients.terms import spread
from attnc.compiler.graph import Node, Output, Problem, Scatter, in_order, unsliced
from attnc.compiler.lang.matrices import MIXED_MULTIPLE
from attnc.compiler.targets import Target
from attnc.runtime.signature import HAS_WORK, Array, Declaration, Extent, Number, Signature

from .schedules.sums import Family, families, rows_schedule


@dataclass(frozen=True)
class Wanted:
    operands: Mapping[str, Node]  # by array: the program's value for it
    tables: Mapping[str, Table]  # by the array that is read. Several may have one gradient


def backward_chain(forward: Problem, wanted: Wanted, target: Target, deterministic: bool) -> Chain:
    gradients = differentiate(forward.outputs, {*wanted.operands, *wanted.tables})
    axes = {"query": forward.queries, "key": forward.keys}
    results: list[Output | Scatter] = []
    before = []
    for array, operand in wanted.operands.items():
        name, stored = gradient_name(array), operand.attrs["stored"]
        results.append(Output(name, gradients.operands.get(array) or spread(0.0, operand.shape).node, stored))
        if starts := axes[axis_of(operand)].starts:
            before.append(Fill(name, stored, 4, outside=starts))
    tables = [
        accumulate(
            table, [read for read in gradients.reads if wanted.tables[read.array] == table], deterministic
        )
        for table in dict.fromkeys(wanted.tables.values())
    ]
    staging = Staging(
        [*results, *(each for table in tables for each in table.scatters)], gradients.names, axes
    )
    stages = [stage for jobs in rounds(staging.jobs) for stage in _Packing(forward, target).stages(jobs)]
    return Chain(
        (*staging.scratch, *(each for table in tables for each in table.scratch)),
        (*before, *(each for table in tables for each in table.before)),
        tuple(replace(stage, name=f"{stage.name}{number}") for number, stage in enumerate(stages)),
        tuple(each for table in tables for each in table.after),
    )


class _Packing:
    """Puts as many jobs in a launch as its accumulators hold, since they share their products."""

    def __init__(self, forward: Problem, target: Target) -> None:
        self._forward, self._target = forward, target

    def _problem(self, jobs: Sequence[Job]) -> Problem:
        written = [job.written for job in jobs]
        return replace(
            self._forward,
            outputs=tuple(each for each in written if isinstance(each, Output)),
            scatters=tuple(each for each in written if isinstance(each, Scatter)),
            resident=jobs[0].resident,
            positive_scale=False,
        )

    def _stage(self, jobs: Sequence[Job], family: Family) -> Stage | None:
        problem = self._problem(jobs)
        schedule = family(problem, self._target)
        return Stage(f"{problem.resident}_sums", problem, schedule) if schedule else None

    def stages(self, jobs: Sequence[Job]) -> Iterator[Stage]:
        if not jobs[0].streams:
            problem = self._problem(jobs)
            yield Stage(f"{problem.resident}_rows", problem, rows_schedule(problem))
            return
        groups: list[tuple[Family, list[Job]]] = []
        # Sums that need fewer products come first, as their MMAs can start sooner.
        for job in sorted(jobs, key=lambda job: sum(x.op == "contract" for x in in_order(*job.roots))):
            family, pieces = self._pieces(job)
            for piece in pieces:
                group = next(
                    (own for kind, own in groups if kind is family and self._stage([*own, piece], kind)), None
                )
                groups.append((family, [piece])) if group is None else group.append(piece)
        yield from filter(None, (self._stage(group, family) for family, group in groups))

    def _pieces(self, job: Job) -> tuple[Family, list[Job]]:
        """Return the quickest family of schedules that can do the job, and the fewest pieces for it to."""
        blocks = (
            -(-job.written.value.columns // MIXED_MULTIPLE) if unscaled(job.written.value).op == "mix" else 1
        )
        for family in families(self._target):
            for count in range(1, blocks + 1):
                pieces = list(_by_columns(job, -(-blocks // count) * MIXED_MULTIPLE)) if count > 1 else [job]
                if all(self._stage([piece], family) for piece in pieces):
                    return family, pieces
        raise AssertionError("the last family takes any job")


def _by_columns(job: Job, width: int) -> Iterator[Job]:
    assert isinstance(job.written, Output)
    whole, mix = job.written.value, unscaled(job.written.value)
    values, first = unsliced(mix.args[1])
    for start in range(0, whole.columns, width):
        columns = min(width, whole.columns - start)
        part = Node("slice", (values,), "f32", (values.shape[0], columns), {"start": first + start})
        piece = replace(mix, args=(mix.args[0], part), shape=(mix.shape[0], columns))
        value = piece if whole is mix else replace(whole, args=(piece, whole.args[1]), shape=piece.shape)
        yield replace(job, written=replace(job.written, value=value, start=start))


def backward_signature(
    forward: Signature, outputs: Sequence[Output], wanted: Wanted, read: Collection[str]
) -> Signature:
    """It takes the forward call's inputs, its results and their gradients. `read` has those that it needs."""

    def is_input(each: Declaration) -> bool:
        return not (isinstance(each, Array) and each.access == "write")

    arrays = {array.name: array for array in forward.arrays}
    declarations = list(takewhile(is_input, forward.declarations))  # the results are declared last
    for output in outputs:
        result, given = replace(arrays[output.array], access="read", remedy=""), gradient_name(output.array)
        declarations.append(replace(result, when="1" if output.array in read else f"has_{output.array}"))
        declarations.append(replace(result, name=given, argument=given, when="1"))
        if output.optional:  # the kernel needs some array to read, and ignores what it holds
            declarations[-1:] = [
                replace(result, name=given, argument=given, when=f"has_{given}"),
                replace(result, name=given, when=f"not has_{given} and has_{output.array}"),
                replace(
                    result,
                    name=given,
                    argument=None,
                    otherwise="0.0",
                    when=f"not (has_{given} or has_{output.array})",
                ),
            ]
    for array in (each for each in forward.arrays if each.name in wanted.operands):
        name = gradient_name(array.name)
        declarations.append(replace(array, name=name, argument=name, access="write"))
    for table, source in {table: source for source, table in wanted.tables.items()}.items():
        sizes = tuple(Extent(f"{source}_size{axis}") for axis in range(table.rank))
        declarations.append(Array(table.array, table.array, (table.stored,), sizes, "write"))
    # With no queries, the keys' gradients are still zeros that must be written.
    return Signature((*declarations, Number(HAS_WORK, "1")), forward.labels, forward.axes)
