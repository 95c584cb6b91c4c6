"""Run one cluster to its end, choosing which warp goes next and when each operation completes."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Literal

from .errors import Deadlock, IllegalInstruction, SimulationError
from .exits import check_exit
from .lanes import Lanes, lanes_of, true_lanes
from .machine import Cluster, Path, Warp
from .operations import Operation
from .program import Program, Step
from .special_registers import preset
from .trace import InFlight, Moment

Policy = Literal["random", "late", "early"]

# A loop that polls is interrupted this often, and counts as hung after this long.
_ITERATIONS_PER_TURN = 64
_MAX_IDLE_ITERATIONS = 200_000
_SWITCH_PROBABILITY = 0.3
_TURNS_PER_HEARTBEAT = 256
_LOADS = ("tma_load", "cp_async")


class Scheduler:
    def __init__(self, program: Program, cluster: Cluster, chance: random.Random, policy: Policy) -> None:
        preset(cluster, program.preset_rows)
        self.cluster = cluster
        self.steps = program.steps
        self.chance = chance
        self.policy = policy
        # Uneven speeds let some warps run far ahead of others, which a fair choice would rarely do.
        self.speed = {warp: chance.choice((1, 4, 16)) for warp in cluster.warps}
        self.eagerness = {"late": 0.0, "early": 1.0, "random": chance.choice((0.1, 0.4, 0.8))}[policy]

    def run(self, heartbeat: Callable[[], None]) -> None:
        cluster, chance, turns = self.cluster, self.chance, 0
        while any(cta.running for cta in cluster.ctas):
            turns += 1
            if turns % _TURNS_PER_HEARTBEAT == 0:
                heartbeat()
            if cluster.in_flight and chance.random() < self.eagerness and self._complete_one():
                continue
            ready = [(warp, path) for warp in cluster.warps if warp.paths and (path := self._next_path(warp))]
            if not ready:
                if self._complete_one():
                    continue
                # Lanes wait for their warp to reconverge only while that does not stop the kernel.
                ready = [(warp, path) for warp in cluster.warps for path in warp.paths if _can_run(path)]
                if not ready:
                    raise self._deadlock()
            ((warp, path),) = chance.choices(ready, [self.speed[warp] for warp, _ in ready])
            try:
                self._take_turn(warp, path)
            except SimulationError as error:
                raise error.at(warp.place()) from None
            if cluster.idle_iterations >= _ITERATIONS_PER_TURN:
                self._complete_one()
        while self._complete_one():
            pass

    def _next_path(self, warp: Warp) -> Path | None:
        path = warp.paths[0]
        if len(warp.paths) > 1:
            path = min(warp.paths, key=lambda each: (each.parked, self.steps[each.pc].order))
        return path if _can_run(path) else None

    def _complete_one(self) -> bool:
        in_flight = self.cluster.in_flight
        if not in_flight:
            return False
        candidates = self._wanted() if self.policy == "late" else [self.chance.choice(in_flight)]
        for operation in (*candidates, *in_flight):
            first = operation.stream.queue[0] if operation.stream else operation
            if not first.held:
                self._complete(first)
                return True
        return False

    def _wanted(self) -> list[Operation]:
        """The operations that warps are waiting for, in the order that keeps the most kinds in flight.

        Loads come last, unless one holds up a warp that only feeds others and is not the only load left.
        """
        in_flight = self.cluster.in_flight
        loads = {operation for operation in in_flight if operation.kind in _LOADS}
        ranks: dict[Operation, int] = {}
        for warp in self.cluster.warps:
            feeds_others = not (warp.wgmma and warp.wgmma.issued)
            for wait in (path.wait for path in warp.paths if path.wait):
                wanted = set(wait.wants())
                rank = 1 if not wanted & loads else 0 if feeds_others and loads - wanted else 2
                ranks |= {operation: min(rank, ranks.get(operation, rank)) for operation in wanted}
        return sorted((operation for operation in in_flight if operation in ranks), key=ranks.__getitem__)

    def _complete(self, operation: Operation) -> None:
        self.cluster.in_flight.remove(operation)
        self.cluster.idle_iterations = 0
        if operation.stream:
            operation.stream.queue.popleft()
        operation.done = True
        if operation.finish:
            try:
                operation.finish()
            except SimulationError as error:
                raise error.at(operation.place) from None

    def _take_turn(self, warp: Warp, path: Path) -> None:
        """Run the warp until it blocks or exits, or chance ends its turn."""
        steps, grid = self.steps, warp.grid
        while True:
            step = steps[path.pc]
            warp.statement = step.statement
            if path.wait:
                wait, path.wait = path.wait, None
                if wait.resume:
                    wait.resume()
                path.pc += 1
            else:
                lanes = _guarded(warp, step, path.lanes) if step.guard else path.lanes
                if not lanes.bits:
                    path.pc += 1
                elif step.members and not _converged(warp, step, path, lanes):
                    path.parked = True
                else:
                    grid.instructions += step.length
                    if grid.trace is not None:
                        grid.trace.moments.append(self._moment(warp, step))
                    if step.run is None:
                        if self._branch(warp, step, path, lanes):
                            return
                    else:
                        if step.segment is None:
                            _check_registers(warp, step, lanes)
                        path.wait = step.run(warp, lanes)
                        if path.wait is None:
                            path.pc += 1
            if len(warp.paths) > 1:
                _merge_paths(warp)
                following = self._next_path(warp)
                if following is None:
                    return
                path = following
            elif path.wait or path.parked:
                return
            if step.signals and self.chance.random() < _SWITCH_PROBABILITY:
                return

    def _branch(self, warp: Warp, step: Step, path: Path, lanes: Lanes) -> bool:
        """Move `lanes` to their targets. Returns whether the turn is over."""
        pc, staying = path.pc, path.lanes.bits & ~lanes.bits
        if not step.targets:
            path.pc, path.lanes = pc + 1, lanes_of(staying)
            self._exit(warp, path, lanes)
            return True
        moves = {step.targets[0]: lanes.bits}
        if step.selector:
            _check_registers(warp, step, lanes)
            moves = {}
            for lane, choice in zip(lanes.ids, step.selector.each(warp, lanes), strict=True):
                if choice >= len(step.targets):
                    raise IllegalInstruction(f"index {choice} is past the last branch target")
                moves[step.targets[choice]] = moves.get(step.targets[choice], 0) | 1 << lane
        if staying:
            moves[pc + 1] = moves.get(pc + 1, 0) | staying
        path.pc, bits = moves.popitem()
        path.lanes = lanes_of(bits)
        warp.paths += [Path(target, lanes_of(bits)) for target, bits in moves.items()]
        if min(step.targets) > pc:
            return False
        self.cluster.idle_iterations += 1
        if self.cluster.idle_iterations > _MAX_IDLE_ITERATIONS:
            raise Deadlock(
                f"this loop has run {_MAX_IDLE_ITERATIONS} times and affected nothing but registers\n"
                "  help: clusters run one after another, so none may wait for a later one"
            )
        if self.cluster.idle_iterations % _ITERATIONS_PER_TURN:
            return False
        _merge_paths(warp)
        return True

    def _exit(self, warp: Warp, path: Path, lanes: Lanes) -> None:
        warp.live &= ~lanes.bits
        if not path.lanes.bits:
            warp.paths.remove(path)
        for other in warp.paths:
            other.parked = False
        _merge_paths(warp)
        if warp.live:
            return
        cta = warp.cta
        cta.running -= 1
        for barrier in list(cta.named_barriers):
            cta.settle(barrier)
        self.cluster.settle()
        if not cta.running:
            check_exit(cta)

    def _moment(self, warp: Warp, step: Step) -> Moment:
        in_flight = dict.fromkeys(
            InFlight(each.kind, each.place.role, each.place.warp, each.place.statement.line)
            for each in self.cluster.in_flight
        )
        line = step.statement.line
        return Moment(warp.cta.index, warp.role, warp.number, line, step.opcodes, tuple(in_flight))

    def _deadlock(self) -> SimulationError:
        fault: type[SimulationError] = Deadlock
        stuck: dict[tuple[object, ...], list[Warp]] = {}
        for warp in self.cluster.warps:
            for path in warp.paths:
                if path.wait:
                    reason = path.wait.reason()
                    fault = path.wait.fault if fault is Deadlock else fault
                elif path.parked:
                    reason = f"the other lanes of the warp, in lanes {path.lanes.bits:#010x}"
                statement = self.steps[path.pc].statement
                stuck.setdefault((warp.role, warp.cta.index, reason, statement), []).append(warp)
        lines = ["deadlock: no warp can go on and no operation can complete"]
        for (role, cta, reason_text, where), warps in stuck.items():
            who = f"warp{'s' * (len(warps) > 1)} {', '.join(str(warp.number) for warp in warps)} of CTA {cta}"
            lines += [f"  role '{role}' ({who})" if role else f"  {who}", f"    waits for {reason_text}"]
            lines += [f"    at {where}"]
        return fault("\n".join(lines))


def _can_run(path: Path) -> bool:
    return not path.parked and (path.wait is None or path.wait.ready())


def _guarded(warp: Warp, step: Step, lanes: Lanes) -> Lanes:
    assert step.guard is not None
    row, flip = step.guard
    if warp.marks is not None:
        warp.require_defined(warp.marks_of(row, lanes), "decides whether this instruction runs")
    return lanes_of((true_lanes(warp.rows[row]) ^ flip) & lanes.bits)


def _converged(warp: Warp, step: Step, path: Path, lanes: Lanes) -> bool:
    assert step.members is not None
    members = step.members.at(warp, lanes.first) & warp.live
    if members == lanes.bits:
        return True
    members = 0
    for lane, mask in zip(lanes.ids, step.members.each(warp, lanes), strict=True):
        if not mask >> lane & 1:
            raise IllegalInstruction(f"lane {lane} executes this but is not in its member mask {mask:#x}")
        members |= mask & warp.live
    if members & path.lanes.bits & ~lanes.bits:
        raise IllegalInstruction(
            f"lanes {members:#x} must execute this together, but only {lanes.bits:#x} do"
        )
    return not members & ~lanes.bits


def _check_registers(warp: Warp, step: Step, lanes: Lanes) -> None:
    if warp.marks is not None:
        warp.require_defined(
            warp.marks_of(step.steering, lanes), "is used as an address or a control operand"
        )
    if wgmma := warp.wgmma:
        if wgmma.busy:
            wgmma.check(step.reads, step.writes)
        if len(step.writes):
            wgmma.computed(step.writes)


def _merge_paths(warp: Warp) -> None:
    at: dict[int, Path] = {}
    for path in list(warp.paths):
        if path.wait is None and (first := at.setdefault(path.pc, path)) is not path:
            first.lanes, first.parked = lanes_of(first.lanes.bits | path.lanes.bits), False
            warp.paths.remove(path)
