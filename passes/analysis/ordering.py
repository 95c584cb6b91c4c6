"""What happens before what, among a function's roles.

The roles are run against each other with no data: only their channel ops, over work items of assorted
lengths that wrap every ring. Roles repeat with a period shorter than those runs, so an order that holds
throughout them holds always. A role's warps count as one, since all of them wait and all of them signal.

A branch that hands over slots is run both ways, in separate runs (`branches.py`). Of one that only reads and
writes them, both sides run in turn, which covers either.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from mlir import ir

from attnc.dialects import pipe
from attnc.dialects.attributes import get_attribute
from attnc.dialects.control import ForLoop
from attnc.dialects.diagnostics import error_at
from attnc.dialects.traversal import ancestors, blocks_of, last_in, walk
from attnc.dialects.types import Slot, is_slot
from attnc.dialects.values import constant_of

from ..registry import channels_of, find, roles_of
from .branches import Course, courses
from .slots import accessed_slots, as_view

Use = tuple[str, int]  # a channel, and how many of its slots were used before this one
Clock = dict[str, int]
_KINDS = {
    pipe.Acquire.op_name: "acquire",
    pipe.Commit.op_name: "commit",
    pipe.ExpectBytes.op_name: "commit",
    pipe.Wait.op_name: "wait",
    pipe.Release.op_name: "release",
}


_WANTED = {"acquire": "free", "wait": "full"}
_BRANCH_HELP = "help: hand over the same slots in both branches, or branch on one condition in every role"


@dataclass(eq=False)
class Event:
    role: str
    number: int
    kind: str  # one of _KINDS' values, or "access"
    use: Use
    op: ir.Operation
    needs: list[Event] = field(default_factory=list)

    @property
    def channel(self) -> str:
        return self.use[0]


class _Outline:
    """The ops of a function that concern slots, in order. Forks are the branches that take or give one."""

    def __init__(self, function: ir.Operation) -> None:
        leaves = [op for op in walk(function) if _concerns_slots(op)]
        kept = dict.fromkeys(outer for op in leaves for outer in reversed([*ancestors(op)][:-1]))
        self.ops: dict[ir.Block, list[ir.Operation]] = defaultdict(list)
        for op in kept:
            self.ops[op.block].append(op)
        self.loops = {op: ForLoop(op) for op in kept if op.name == "scf.for"}
        changing = {outer for op in leaves if _changes_slots_held(op) for outer in ancestors(op)}
        self.forks = [op for op in kept if op.name == "scf.if" and op in changing]


class _Tracer:
    def __init__(self, role: pipe.Role, trip_counts: list[int], outline: _Outline, course: Course) -> None:
        self.role, self.trip_counts, self.trips = role.name, trip_counts, max(trip_counts)
        self._outline, self._course = outline, course
        self.events: list[Event] = []
        self.taken: Counter[tuple[str, str]] = Counter()
        self.uses: dict[ir.Value, Use | None] = {}
        self._run(role.body, ())

    def _run(self, block: ir.Block, iterations: tuple[int, ...]) -> None:
        for op in self._outline.ops[block]:
            if op.name == "scf.for":
                self._run_loop(self._outline.loops[op], iterations)
            elif op.name == "scf.while":
                for item, trips in enumerate(self.trip_counts):
                    self.trips = trips
                    for inner in blocks_of(op):
                        self._run(inner, (*iterations, item))
                self._run(blocks_of(op)[0], (*iterations, len(self.trip_counts)))
            elif op.name == "scf.if":
                self._run_branch(op, iterations)
            else:
                self._step(op)

    def _run_branch(self, op: ir.Operation, iterations: tuple[int, ...]) -> None:
        sides = blocks_of(op)
        if op in self._outline.forks:
            sides = sides[:1] if self._course(op, iterations) else sides[1:]
        for side in sides:
            self._run(side, iterations)
            self.uses.update(zip(op.results, map(self.uses.get, last_in(side).operands), strict=True))

    def _run_loop(self, loop: ForLoop, iterations: tuple[int, ...]) -> None:
        state = [self.uses.get(value) for value in loop.initial]
        for trip in range(constant_of(loop.lower) or 0, self.trips):
            self.uses.update(zip(loop.carried, state, strict=True))
            self._run(loop.body, (*iterations, trip))
            state = [self.uses.get(value) for value in loop.yielded]
        self.uses.update(zip(loop.op.results, state, strict=True))

    def _step(self, op: ir.Operation) -> None:
        kind = _KINDS.get(op.name, "access")
        if piece := as_view(op):
            self.uses[piece.value] = self.uses.get(piece.source)
            return
        if kind in ("acquire", "wait"):
            channel = Slot.of(op.result.type).channel
            self.uses[op.result] = channel, self.taken[channel, kind]
            self.taken[channel, kind] += not get_attribute(op, "peek")
        for slot in accessed_slots(op) or list(op.results) or list(op.operands):
            use = self.uses[slot]
            assert use is not None
            self.events.append(Event(self.role, len(self.events), kind, use, op))


def _concerns_slots(op: ir.Operation) -> bool:
    return bool(_changes_slots_held(op) or as_view(op) or accessed_slots(op))


def _changes_slots_held(op: ir.Operation) -> bool:
    return op.name in _KINDS or (op.name == "scf.if" and any(is_slot(result.type) for result in op.results))


def orderings(function: ir.Operation) -> list[Ordering]:
    """Return one for each course that the branches may take. A fact must hold in them all."""
    outline = _Outline(function)
    return [Ordering(function, outline, course) for course in courses(outline.forks)]


class Ordering:
    """Raises the error for a deadlock, or for a shared ring whose two ends disagree."""

    def __init__(self, function: ir.Operation, outline: _Outline, course: Course) -> None:
        self._help = [_BRANCH_HELP] if outline.forks else []
        self.depths = {name: channel.depth for name, channel in channels_of(function).items()}
        deepest = max(self.depths.values(), default=1)
        trip_counts = [1, 2, 3, 1, 1, deepest + 2, *[1] * deepest, 2]
        roles = roles_of(function)
        self._traces = [_Tracer(role, trip_counts, outline, course).events for role in roles]
        # A slot needs a release from each role that can wait for it, whether or not it does on this course.
        readers = Counter(name for role in roles for name in {w.channel for w in find(role.op, pipe.Wait)})
        self._connect([event for trace in self._traces for event in trace], readers)
        self.events = self._interleave()

    def _connect(self, events: list[Event], readers: Counter[str]) -> None:
        by_use: dict[tuple[str, Use], list[Event]] = defaultdict(list)
        for event in events:
            by_use[event.kind, event.use].append(event)
        for event in events:
            channel, number = event.use
            if event.kind == "wait":
                event.needs, expected = by_use["commit", event.use], 1
                for acquire in by_use["acquire", event.use]:
                    _check_item(acquire, event)
            elif event.kind == "acquire" and number >= self.depths[channel]:
                event.needs, expected = (
                    by_use["release", (channel, number - self.depths[channel])],
                    readers[channel],
                )
            else:
                continue
            if len(event.needs) != expected:
                raise error_at(
                    event.op,
                    f"deadlock: {event.role} waits for a slot of {channel} that never comes",
                    *self._help,
                )

    def _interleave(self) -> list[Event]:
        done: dict[Event, None] = {}
        waiting = [trace[::-1] for trace in self._traces]
        while any(waiting):
            before = len(done)
            for rest in waiting:
                while rest and all(need in done for need in rest[-1].needs):
                    done[rest.pop()] = None
            if len(done) == before:
                stuck = [rest[-1] for rest in waiting if rest]
                raise error_at(
                    stuck[0].op,
                    "the schedule deadlocks",
                    *(f"{e.role} waits for a {_WANTED[e.kind]} slot of {e.channel}" for e in stuck),
                    "help: deepen one of those rings, or change the order of the steps",
                    *self._help,
                )
        return list(done)

    def clocks(self, counts: Callable[[Event], bool]) -> dict[Event, Clock]:
        """Return how far each role is known to have come at each event, given the waits that count."""
        latest: dict[str, Clock] = defaultdict(dict)
        clocks: dict[Event, Clock] = {}
        for event in self.events:
            clock = {**latest[event.role], event.role: event.number}
            for need in event.needs if counts(event) else ():
                clock.update((role, max(at, clock.get(role, at))) for role, at in clocks[need].items())
            clocks[event] = latest[event.role] = clock
        return clocks


def precedes(first: Event, clock: Clock) -> bool:
    return clock.get(first.role, -1) >= first.number


def _check_item(acquire: Event, wait: Event) -> None:
    made, wanted = (get_attribute(event.op, "item") for event in (acquire, wait))
    if made != wanted:
        raise error_at(
            wait.op,
            f"in the shared ring {wait.channel}, {acquire.role} puts {made} "
            f"where {wait.role} expects {wanted}",
            "help: give the steps the same order and lag in both roles, or rings of their own",
        )
