"""Joins the modules of a chain's programs into one, after each has been through the passes by itself."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce

from mlir import ir

from attnc.dialects import tile
from attnc.dialects.attributes import get_attribute, set_attribute
from attnc.dialects.traversal import blocks_of, ops_in
from attnc.passes.thread.lower_to_threads import PLAN_ATTRIBUTE

from .chain import Chain
from .fills import import_fills
from .importer import MAIN_FUNCTION, import_problem
from .targets import Target
from .transposed_lists import import_transposition

Part = tuple[str, ir.Module, str]  # a name, a module, and a formula that is 1 if a call has work for it


def import_chain(chain: Chain, target: Target) -> Iterator[Part]:
    """Each module declares the chain's scratch first, so all find it in the same place."""
    parts: list[Part] = []
    for stage in chain.stages:
        stage.schedule.check_for(target)
        axis = stage.problem.queries if stage.problem.resident == "query" else stage.problem.keys
        has_work = f"(1 if batch > 0 and {axis.capacity} > 0 else 0)"
        parts.append((stage.name, import_problem(stage.problem, target, stage.schedule), has_work))
    before, after = (
        [(name, import_fills(MAIN_FUNCTION, fills, target), "1")] if fills else []
        for name, fills in (("clear", chain.before), ("round", chain.after))
    )
    if chain.transposition:
        module = import_transposition(MAIN_FUNCTION, chain.transposition, target)
        before.append(("transpose_lists", module, "(1 if batch > 0 else 0)"))
    for part in (*before, *parts, *after):
        with ir.InsertionPoint(ops_in(part[1].body)[0]):
            for each in chain.scratch:
                tile.Scratch.build(array=each.array, stored=each.stored, sizes=list(each.sizes))
        yield part


def link(parts: Sequence[Part]) -> ir.Module:
    """The parts have been lowered to threads. Their own scratch may overlap, as they run one at a time."""
    linked, launches, sizes = parts[0][1], [], []
    functions = blocks_of(ops_in(linked.body)[0])[0]
    for name, module, has_work in parts:

        def renamed(function: str, name: str = name) -> str:
            return name if function == MAIN_FUNCTION else f"{name}_{function}"

        plan = get_attribute(module.operation, PLAN_ATTRIBUTE)
        sizes.append(plan["workspace_bytes"])
        for launch in plan["launches"]:
            grid = [f"({launch['grid'][0]}) * {has_work}", *launch["grid"][1:]]
            launches.append({**launch, "function": renamed(launch["function"]), "grid": grid})
        for function in ops_in(blocks_of(ops_in(module.body)[0])[0]):
            if function.name == "llvm.func":
                set_attribute(function, "sym_name", renamed(get_attribute(function, "sym_name")))
                functions.append(function)
    size = reduce(lambda a, b: f"max({a}, {b})", dict.fromkeys(sizes))
    set_attribute(linked.operation, PLAN_ATTRIBUTE, {"workspace_bytes": size, "launches": launches})
    return linked
