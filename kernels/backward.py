"""A program's backward pass, as a chain of programs with their default schedules, and its call's arrays."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Literal, NamedTuple

from attnc.compiler.chain import Chain, Fill, Scratch, Stage, Transposition
from attnc.compiler.gradients.pools import COMPUTES_ON_KEYS, read_of_pool
from attnc.compiler.gradients.stages import Job, Staging, axis_of, rounds, unscaled
from attnc.compiler.gradients.sweep import Gradients, differentiate, gradient_name
from attnc.compiler.gradients.tables import Accumulation, Table, accumulate
from attnc.compiler.gradients.terms import spread
from attnc.compiler.graph import Node, Output, Problem, Scatter, in_order, unsliced
from attnc.compiler.lang.matrices import MIXED_MULTIPLE
from attnc.compiler.targets import Target
from attnc.dialects.axes import EXTENTS
from attnc.errors import ArgumentError
from attnc.runtime.plan import Formula
from attnc.runtime.signature import HAS_WORK, Array, Axis, Declaration, Extent, Lists, Number, Signature

from .schedules.mask_reach import sees_old_keys
from .schedules.row_shares import row_shares_schedule
from .schedules.sums import Family, families, rows_schedule

# Below this many keys, clearing and rounding the queries' sums costs more than the two products saved.
LONG_FROM = 2048
LEAST_KEYS_PER_SM = 512


@dataclass(frozen=True)
class Wanted:
    operands: Mapping[str, Node]  # by array: the program's value for it
    tables: Mapping[str, Table]  # by the array that is read. Several may have one gradient


class Flags(NamedTuple):
    """What sets an entry apart."""

    fused: bool  # one pass makes all the gradients, and adds the queries' to memory in any order
    by_head: bool  # a group's heads are apart in the pass over the queries
    ragged_keys: bool

    @property
    def name(self) -> str:
        return "+".join(["backward", *(name for name, flag in self._asdict().items() if flag)])


def is_pooled(forward: Problem) -> bool:
    """Whether each query lists rows of a pool. Few queries then meet each key, so no pass holds keys."""
    return forward.keys.lists is not None and forward.keys.lists.follow_rows


def backward_rules(forward: Problem, target: Target, deterministic: bool) -> dict[str, Formula]:
    """Return a formula for each of the flags, as `entry_rules` does.

    A work item that takes a whole group is long, so L2 no longer has what its neighbours read; and there may
    be too few of them.
    """
    keys = "(max_kv_len if ragged_keys else max_kv_len * batch)"
    is_long = f"{keys} >= {LONG_FROM} * batch" if sees_old_keys(forward.nodes) else "0"
    are_few = f"{keys} * {forward.kv_heads} < {LEAST_KEYS_PER_SM} * sm_count"
    lists = forward.keys.lists  # a key that none names may be NaN, which a fused pass would multiply by 0
    by_head = "1" if lists and lists.by_head else "0" if is_pooled(forward) else f"{is_long} or {are_few}"
    return {
        "fused": is_long if target.mma == "wgmma" and not (deterministic or lists) else "0",
        "by_head": by_head if forward.q_heads > forward.kv_heads else "0",
        "ragged_keys": "ragged_keys",
    }


def backward_chain(
    forward: Problem, wanted: Wanted, target: Target, deterministic: bool, flags: Flags
) -> Chain:
    forward = forward if flags.ragged_keys else replace(forward, keys=replace(forward.keys, starts=None))
    pools = {x: node for x, node in wanted.operands.items() if is_pooled(forward) and axis_of(node) == "key"}
    read = {node.attrs["array"] for node in wanted.operands.values()}
    gradients = differentiate(forward.outputs, {*read, *wanted.tables}, holds_keys=not is_pooled(forward))
    axes = {"query": forward.queries, "key": forward.keys}
    results: list[Output | Scatter] = []
    before = []
    for array, operand in (each for each in wanted.operands.items() if each[0] not in pools):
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
    tables += [_accumulate_pool(forward, *pool, gradients, deterministic) for pool in pools.items()]
    results += [each for table in tables for each in table.scatters]
    staging = Staging(results, gradients.names, axes, holds_keys=not is_pooled(forward))
    if is_pooled(forward) and any(job.resident == "key" for job in staging.jobs):
        raise ArgumentError(COMPUTES_ON_KEYS)
    packing = _Packing(forward, target)
    if flags.by_head:
        packing.split_groups(staging)
    if flags.fused:
        packing.fuse(staging)
    stages = [stage for jobs in rounds(staging.jobs) for stage in packing.stages(jobs)]
    lists = next((x.problem.queries.lists for x in stages if x.problem.queries.lists), None)
    return Chain(
        (
            *staging.scratch,
            *(_scratch_for(lists, forward.keys) if lists else ()),
            *(each for table in tables for each in table.scratch),
        ),
        (*before, *(each for table in tables for each in table.before)),
        tuple(replace(stage, name=f"{stage.name}{number}") for number, stage in enumerate(stages)),
        tuple(each for table in tables for each in table.after),
        Transposition(_with_transposed_lists(forward), forward.keys) if lists else None,
    )


def _accumulate_pool(
    forward: Problem, array: str, operand: Node, gradients: Gradients, deterministic: bool
) -> Accumulation:
    """Both pools are one operand, whose gradient goes to the pool that each row came from."""
    assert forward.keys.lists is not None
    is_second = array != operand.attrs["array"] if forward.keys.lists.second_pool else None
    gradient = gradients.operands.get(operand.attrs["array"])
    reads = [read_of_pool(array, gradient, is_second)] if gradient else []
    return accumulate(Table(gradient_name(array), operand.attrs["stored"], 4), reads, deterministic)


def _with_transposed_lists(forward: Problem) -> Axis:
    """Return the queries' axis. If the keys are listed, it has the lists that say who listed them."""
    if (given := forward.keys.lists) is None:
        return forward.queries
    entries, counts, starts = (
        tuple(f"{name}_{part}" for name in given.entries) for part in ("users", "user_counts", "user_starts")
    )
    lists = Lists(entries, counts, given.other_block, given.block, given.by_head, starts=starts)
    return replace(forward.queries, lists=lists)


def _scratch_for(lists: Lists, keys: Axis) -> Iterator[Scratch]:
    assert keys.lists is not None
    heads, blocks = f"{keys.lists.entries[0]}_size1", f"cdiv({keys.longest}, {keys.lists.block})"
    for given, entries in zip(keys.lists.entries, lists.entries, strict=True):
        yield Scratch(entries, "i32", ("batch", heads, f"{given}_size2 * {given}_size3"))
    yield from (Scratch(name, "i32", ("batch", heads, blocks)) for name in (*lists.counts, *lists.starts))


class _Packing:
    """Puts as many jobs in a launch as its accumulators hold, since they share their products."""

    def __init__(self, forward: Problem, target: Target) -> None:
        self._forward, self._target, self._group_parts = forward, target, 1

    def _problem(self, jobs: Sequence[Job]) -> Problem:
        written, forward = [job.written for job in jobs], self._forward
        walks = jobs[0].resident if jobs[0].streams else None
        return replace(
            forward,
            queries=_with_transposed_lists(forward) if walks == "key" else forward.queries,
            keys=forward.keys if walks == "query" else replace(forward.keys, lists=None),
            outputs=tuple(each for each in written if isinstance(each, Output)),
            scatters=tuple(each for each in written if isinstance(each, Scatter)),
            resident=jobs[0].resident,
            positive_scale=False,
            group_parts=self._group_parts if jobs[0].resident == "key" and jobs[0].streams else 1,
        )

    def _stage(self, jobs: Sequence[Job], family: Family) -> Stage | None:
        problem = self._problem(jobs)
        schedule = family(problem, self._target)
        return Stage(f"{problem.resident}_sums", problem, schedule) if schedule else None

    def split_groups(self, staging: Staging) -> None:
        self._group_parts = self._forward.q_heads // self._forward.kv_heads
        for job in staging.jobs:
            if job.streams and job.resident == "key" and isinstance(job.written, Output):
                staging.sum_by_parts(job, self._group_parts)

    def fuse(self, staging: Staging) -> None:
        """Let the pass over the queries do the one mix over the keys too, if it has those weights already."""
        over_keys, over_queries = (
            [x for x in staging.jobs if x.streams and x.resident == axis] for axis in EXTENTS
        )
        mixes = [unscaled(job.written.value) for job in (*over_keys, *over_queries)]
        if len(over_keys) != 1 or any(mix.op != "mix" for mix in mixes):
            return
        added = Job(Output("sums", mixes[0], "f32", adds=True), "key", True)
        is_shared = any(mix.args[0] is mixes[0].args[0] for mix in mixes[1:])
        if is_shared and self._stage(_in_turn([*over_queries, added]), families(self._target)[0]):
            staging.add_in_memory(over_keys[0])

    def stages(self, jobs: Sequence[Job]) -> Iterator[Stage]:
        if not jobs[0].streams:
            problem = self._problem(jobs)
            yield Stage(f"{problem.resident}_rows", problem, rows_schedule(problem))
            return
        if scattering := [job for job in jobs if job.scatters_rows]:
            problem = self._problem(scattering)
            yield Stage("key_shares", problem, row_shares_schedule(problem, self._target))
            if not (jobs := [job for job in jobs if not job.scatters_rows]):
                return
        groups: list[tuple[Family, list[Job]]] = []
        if together := self._stage(_in_turn(jobs), families(self._target)[0]):
            yield together
            return
        for job in _in_turn(jobs):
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


def _in_turn(jobs: Sequence[Job]) -> list[Job]:
    """Sums that need fewer products come first, as their MMAs can start sooner."""

    def turn(job: Job) -> tuple[bool, int]:
        return getattr(job.written, "adds", False), sum(x.op == "contract" for x in in_order(*job.roots))

    return sorted(jobs, key=turn)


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


def _shaped_like(array: Array) -> Iterator[Array]:
    """A result has every axis that is declared, so it has an optional one only under a condition."""
    if all(extent.given != "optional" for extent in array.extents):
        yield array
        return
    forms: list[tuple[Literal["always", "never"], str]] = [("always", "=="), ("never", "!=")]
    for given, test in forms:
        extents = tuple(replace(x, given=given) if x.given == "optional" else x for x in array.extents)
        yield replace(array, extents=extents, when=f"{array.argument}_rank {test} {len(extents)}")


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
        for own in _shaped_like(array):
            declarations.append(replace(own, name=name, argument=name, access="write"))
    for table, source in {table: source for source, table in wanted.tables.items()}.items():
        sizes = tuple(Extent(f"{source}_size{axis}") for axis in range(table.rank))
        declarations.append(Array(table.array, table.array, (table.stored,), sizes, "write"))
    # With no queries, the keys' gradients are still zeros that must be written.
    return Signature((*declarations, Number(HAS_WORK, "1")), forward.labels, forward.axes)
