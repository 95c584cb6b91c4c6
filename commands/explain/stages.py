"""An entry's IR at each point of the pipeline."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from mlir import ir

from attnc.compiler import pipeline
from attnc.compiler.graph import Problem
from attnc.compiler.importer import MAIN_FUNCTION, import_problem
from attnc.compiler.schedule import Schedule
from attnc.compiler.targets import Target
from attnc.dialects.attributes import get_attribute
from attnc.passes.registry import PASSES, Kernel

TRACED = "traced"  # the stage before the first pass


class Inputs(NamedTuple):
    problem: Problem
    target: Target
    schedule: Schedule


class Lowering:
    """A module on its way through the passes."""

    def __init__(self, inputs: Inputs) -> None:
        self.module, self._done = import_problem(*inputs), 0

    def run_until(self, pass_name: str) -> ir.Operation:
        """Return the main function as that pass would get it."""
        stop = pipeline.PASS_NAMES.index(pass_name)
        pipeline.run_passes(self.module, pipeline.PASS_NAMES[self._done : stop])
        self._done = stop
        functions = Kernel(self.module).functions
        return next(op for op in functions if get_attribute(op, "sym_name") == MAIN_FUNCTION)


@contextmanager
def lowering(inputs: Inputs) -> Iterator[Lowering]:
    with pipeline.mlir_scope():
        yield Lowering(inputs)


def texts(inputs: Inputs) -> dict[str, str]:
    """The traced program, then the IR after each pass."""
    with pipeline.mlir_scope():
        module = import_problem(*inputs)
        stages = {TRACED: str(module)}
        for name in pipeline.PASS_NAMES:
            pipeline.run_passes(module, [name])
            stages[name] = str(module)
    return stages


def contract(stage: str) -> str:
    """What a pass says of itself. The first line is a summary."""
    if stage == TRACED:
        return "Whole-sequence mathematics, as it was traced from Python."
    if stage in pipeline.UPSTREAM:
        return "Convert to the LLVM dialect with MLIR's own passes."
    return (sys.modules[PASSES[stage].__module__].__doc__ or "").strip()
