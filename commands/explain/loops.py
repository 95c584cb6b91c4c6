"""The key loops in a function's machine code, and what one trip round each executes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from .sass import Code, Mix, count, is_one_of

BARRIER_WAIT = "SYNCS.PHASECHK"
# Only a role's outer loop and its key loop both wait for other roles and signal them.
WAITS = (BARRIER_WAIT, "LDS")  # before Hopper, a wait polls shared memory
SIGNALS = ("SYNCS.ARRIVE", "UTCBAR", "ARRIVES", "ATOMS.ARRIVE")
MMAS = ("UTCHMMA", "UTCQMMA", "HGMMA", "QGMMA", "HMMA")
COPIES = ("UTMALDG", "UTMAREDG", "LDGSTS")
EXPONENTIAL = "MUFU.EX2"
MOST_CORRECTIONS = 8  # rescaling takes an exponential for each of a thread's rows

Edges = Mapping[int, Sequence[int]]


class Loop(NamedTuple):
    header: int
    body: frozenset[int]


class _Way(NamedTuple):
    """From an instruction on to its loop's header. The least is the best."""

    undone: int  # minus the work that it does
    length: int
    following: int


def _reach(edges: Edges, start: int) -> set[int]:
    found, pending = set[int](), [start]
    while pending:
        new = set(edges[pending.pop()]) - found
        found |= new
        pending += new
    return found


def _outer_loops(code: Code, region: frozenset[int]) -> Iterator[frozenset[int]]:
    forward, backward = defaultdict[int, list[int]](list), defaultdict[int, list[int]](list)
    for position in region:
        for successor in region.intersection(code[position].successors):
            forward[position].append(successor)
            backward[successor].append(position)
    seen = set[int]()
    for start in sorted(
        {target for position in region for target in forward[position] if target <= position}
    ):
        if start not in seen and (body := _reach(forward, start) & _reach(backward, start)):
            seen |= body
            yield frozenset(body)


def key_loops(code: Code, region: frozenset[int] | None = None) -> list[Loop]:
    """The innermost loops that wait and signal, among the instructions at `region`."""
    loops: list[Loop] = []
    for body in _outer_loops(code, frozenset(range(len(code))) if region is None else region):
        opcodes = Counter(code[position].opcode for position in body)
        if count(opcodes, *WAITS) and count(opcodes, *SIGNALS):
            outside = (instruction for position, instruction in enumerate(code) if position not in body)
            entries = body.intersection(target for each in outside for target in each.successors)
            header = min(entries or body)
            loops += key_loops(code, body - {header}) or [Loop(header, body)]
    return loops


def trip(code: Code, loop: Loop) -> Mix:
    """The shortest way round that issues every MMA, copy, wait and signal, and weighs the scores.

    That way skips the mask and the rare rescaling, and finds every barrier open: it is a full tile's.
    """
    ways = _ways_round(code, loop)
    most_work = min(way.undone for way in ways[loop.header].values())
    lengths = {done: way.length for done, way in ways[loop.header].items() if way.undone == most_work}
    # A guessed maximum gives the weights two branches, a quick one and a careful one, and the control flow
    # alone allows neither, either or both. One of them has nearly half of the optional exponentials.
    optional = max(lengths) - min(lengths)
    are_weights = optional > max(MOST_CORRECTIONS, min(lengths) // 2)  # a swapped thread has many rows
    needed = min(lengths) + (0.4 * optional if are_weights else 0)
    remaining = min((done for done in lengths if done >= needed), key=lengths.__getitem__)
    path = [loop.header]
    while (following := ways[path[-1]][remaining].following) != loop.header:
        remaining -= is_one_of(code[path[-1]].opcode, EXPONENTIAL)
        path.append(following)
    return Counter(code[position].opcode for position in path)


def _ways_round(code: Code, loop: Loop) -> dict[int, dict[int, _Way]]:
    """For each instruction, the best way on that has each number of exponentials."""
    spinning = frozenset[int]().union(*_outer_loops(code, loop.body - {loop.header}))
    best: dict[int, dict[int, _Way]] = {}
    entered, stack = {loop.header}, [loop.header]
    while stack:
        instruction = code[stack[-1]]
        onward = [position for position in instruction.successors if position in loop.body]
        if fresh := [position for position in onward if position not in entered]:
            entered.add(fresh[0])
            stack.append(fresh[0])
            continue
        position = stack.pop()
        first_tries = () if position in spinning else (BARRIER_WAIT,)
        works = is_one_of(instruction.opcode, *SIGNALS, *MMAS, *COPIES, *first_tries)
        # A successor that is still on the stack closes an inner loop, which is run once.
        ways = [
            (done, way._replace(following=each))
            for each in onward
            for done, way in best.get(each, {}).items()
        ]
        ways += [(0, _Way(0, 0, loop.header))] if loop.header in onward else []
        here = best[position] = {}
        for done, way in sorted(ways):
            longer = _Way(way.undone - works, way.length + 1, way.following)
            here.setdefault(done + is_one_of(instruction.opcode, EXPONENTIAL), longer)
    return best


def softmax_loops(code: Code) -> list[Mix]:
    """A trip round each key loop that has exponentials."""
    return [mix for loop in key_loops(code) if count(mix := trip(code, loop), EXPONENTIAL)]
