"""Split one program into a program for each warp role.

Requires: every op with an effect has a step, and the schedule gives each step to a role.
Ensures:  the function holds only channels and pipe.role ops. Each role has its own steps, its own copy of
          the control flow around them, and its own copy of the ops without a step that they need.
          Values cross by pipe.send and pipe.receive; the scalars of one block travel together.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from mlir import ir

from attnc.dialects import pipe
from attnc.dialects.attributes import attributes_of
from attnc.dialects.creation import create, in_step, inside, step_of
from attnc.dialects.diagnostics import error_at
from attnc.dialects.traversal import blocks_of, last_in, ops_in
from attnc.dialects.types import i32, is_float, is_slot, is_tile
from attnc.dialects.values import Val

from ..analysis.liveness import Liveness, control_operands, is_shared_control
from ..analysis.steps import Steps
from ..registry import Kernel, find, register_pass, roles_of
from ..rewrite import TERMINATORS, ValueMap, clone


@dataclass
class _Link:
    name: str
    sender: str
    values: list[ir.Value] = field(default_factory=list)
    receivers: set[str] = field(default_factory=set)


@register_pass("specialize-warps")
def specialize_warps(kernel: Kernel) -> None:
    for function in kernel.functions:
        if not roles_of(function):
            _specialize(kernel, function)


def _specialize(kernel: Kernel, function: ir.Operation) -> None:
    body, steps = blocks_of(function)[0], Steps(kernel.schedule)
    channels = {channel.op for channel in find(function, pipe.Channel)}
    *originals, end = (op for op in ops_in(body) if op not in channels)
    liveness = Liveness(body, steps, channels)
    links: list[_Link] = []
    _gather_links(body, steps, liveness, links)
    first_warp = 0
    for role in kernel.schedule.roles:
        with ir.InsertionPoint(end), function.location:
            place = {"first_warp": first_warp, "warps": role["warps"], "registers": role.get("registers")}
            built = pipe.Role.build(name=role["name"], **place)
            with inside(built.op.regions[0].blocks.append()):
                _RoleCopier(role["name"], liveness, links).copy(originals)
                create("gpu.yield")
        first_warp += role["warps"]
    for op in reversed(originals):
        op.erase()


def _gather_links(block: ir.Block, steps: Steps, liveness: Liveness, links: list[_Link]) -> None:
    messages: dict[str, _Link] = {}
    for op in ops_in(block):
        if is_shared_control(op):
            for inner in blocks_of(op):
                _gather_links(inner, steps, liveness, links)
        for value in (value for value in op.results if value in liveness.receivers):
            if is_slot(value.type) or not (is_tile(value.type) or value.type.width <= 32):
                raise error_at(op, f"a value of type {value.type} cannot cross from one role to another")
            step, sender = str(step_of(op)), steps.role(op)
            link = None if is_tile(value.type) else messages.get(sender)
            if link is None:
                namesakes = sum(other.name.split("#")[0].rstrip(".") == step for other in links)
                link = _Link(f"{step}.#{namesakes}" if namesakes else step, sender)
                links.append(link)
            # A receiver's later scalars may depend on this value, so they cannot join its earlier ones.
            messages = {
                role: open_ for role, open_ in messages.items() if role not in liveness.receivers[value]
            }
            if not is_tile(value.type):
                messages[sender] = link
            link.values.append(value)
            link.receivers |= liveness.receivers[value]


class _RoleCopier:
    def __init__(self, role: str, liveness: Liveness, links: list[_Link]) -> None:
        self.role, self.liveness, self.links = role, liveness, links
        self.mapping: ValueMap = {}

    def copy(self, ops: list[ir.Operation]) -> None:
        for op in (op for op in ops if op.name not in TERMINATORS):
            with op.location:
                if op in self.liveness.ops[self.role]:
                    self._copy_control(op) if is_shared_control(op) else clone(op, self.mapping)
                results = list(op.results)
                for link in self.links:
                    if link.sender == self.role and link.values[-1] in results:
                        with in_step(step_of(op)):
                            pipe.Send.build(*(_pack(self.mapping[v]) for v in link.values), link=link.name)
                    elif self.role in link.receivers and link.values[0] in results:
                        self._receive(link)

    def _receive(self, link: _Link) -> None:
        types = [value.type if is_tile(value.type) else i32() for value in link.values]
        received = pipe.Receive.build(link=link.name, results=types).values
        self.mapping.update(
            (old, _unpack(new, old.type)) for old, new in zip(link.values, received, strict=True)
        )

    def _copy_control(self, op: ir.Operation) -> None:
        kept = [i for i in range(len(op.results)) if (op, i) in self.liveness.carried[self.role]]
        leading = [] if op.name == "scf.while" else control_operands(op)
        initial = [] if op.name == "scf.if" else [op.operands[len(leading) + i] for i in kept]
        operands = [self.mapping[value] for value in leading + initial]
        copy = create(
            op.name, operands, [op.results[i].type for i in kept], attributes_of(op), len(op.regions)
        )
        for number, block in enumerate(blocks_of(op)):
            arguments = _keep(list(block.arguments), kept, len(op.results)) if op.name != "scf.if" else []
            new_block = copy.regions[number].blocks.append(*(argument.type for argument in arguments))
            self.mapping.update(zip(arguments, new_block.arguments, strict=True))
            end = last_in(block)
            with inside(new_block):
                self.copy(ops_in(block))
                create(end.name, [self.mapping[v] for v in _keep(list(end.operands), kept, len(op.results))])
        self.mapping.update(zip((op.results[i] for i in kept), copy.results, strict=True))


def _keep(values: list[ir.Value], kept: list[int], carried: int) -> list[ir.Value]:
    """Keep what precedes the carried values (an index, or a condition), and the carried ones in `kept`."""
    leading = len(values) - carried
    return values[:leading] + [values[leading + i] for i in kept]


def _pack(value: ir.Value) -> Val:
    if is_tile(value.type):
        return Val(value)
    return Val(value).bitcast(i32()) if is_float(value.type) else Val(value).to(i32())


def _unpack(value: ir.Value, type_: ir.Type) -> ir.Value:
    if is_tile(type_):
        return value
    return (Val(value).bitcast(type_) if is_float(type_) else Val(value).to(type_)).ssa
